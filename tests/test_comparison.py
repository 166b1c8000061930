"""`compare` agrees with plain NumPy and SciPy, tells bad samples from good ones, and takes awkward input."""

import json
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib.image import imread
from scipy import sparse, stats
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from torch.utils.data import TensorDataset

from fastrbm import compare, comparison, plots
from fastrbm.data import sources

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CENTRES = np.random.default_rng(0).uniform(0.05, 0.95, (5, 60))


def populations(rows, seed, among=5):
    random = np.random.default_rng(seed)
    return (random.random((rows, 60)) < CENTRES[random.integers(among, size=rows)]).astype(np.uint8)


DATA = populations(900, 1)
GOOD = populations(600, 2)


def values(result):
    return {name: figure["value"] for name, figure in result.to_dict().items()}


def plain_figures(samples, data, metric):
    upper = np.triu_indices(data.shape[1], 1)
    made, real = (np.cov(side.T, bias=True)[upper] for side in (samples, data))
    pca = PCA(4, svd_solver="full").fit(data)
    made_points, real_points = pca.transform(samples), pca.transform(data)
    gaps = [stats.wasserstein_distance(a, b) / b.std() for a, b in zip(made_points.T, real_points.T, strict=True)]
    nearest = cdist(samples, data, metric).min(1)
    return {
        "frequency_correlation": stats.pearsonr(samples.mean(0), data.mean(0))[0],
        "frequency_gap": np.abs(samples.mean(0) - data.mean(0)).max(),
        "pair_correlation": stats.pearsonr(made, real)[0],
        "pair_slope": np.linalg.lstsq(real[:, None], made)[0][0],
        "component_spread": np.sqrt(made_points.var(0).sum() / real_points.var(0).sum()),
        "component_distance": np.mean(gaps),
        "nearest_distance": nearest.mean(),
        "copies": np.mean(nearest == 0),
    }


@pytest.mark.parametrize("chunk", [2**19, 1000])
@pytest.mark.parametrize("binary", [True, False])
def test_the_figures_are_those_of_numpy_and_scipy(binary, chunk, monkeypatch):
    monkeypatch.setitem(sources.CHUNK_VALUES, "cpu", chunk)
    rows, metric = populations(500, 3).astype(float), "cityblock" if binary else "euclidean"
    if not binary:  # the offset would cost a careless sum its digits
        rows = (rows + np.random.default_rng(0).normal(1e4, 0.3, rows.shape)).astype(np.float32).astype(float)
    samples, data = rows[:220], np.concatenate([rows[200:], rows[-3:]])
    result = compare(samples, data)
    assert values(result) == pytest.approx(plain_figures(samples, data, metric), rel=1e-6)
    others = (cdist(data, data, metric) + np.diag(np.full(len(data), np.inf))).min(1)
    np.testing.assert_allclose(result.distances.data, others, rtol=1e-6)
    np.testing.assert_allclose(result.explained_variance, PCA(4).fit(data).explained_variance_ratio_, rtol=1e-5)
    assert result.nearest_distance.baseline == pytest.approx(others.mean())
    assert (result.binary, result.copies) == (binary, (20 / 220, 6 / 303))


@pytest.mark.parametrize("count", [30, 400])
def test_baselines_are_what_perfect_samples_get(count):
    results = [compare(populations(count, 100 + seed), populations(900, seed), random_state=seed) for seed in range(12)]
    for name in ("frequency_gap", "pair_correlation", "component_spread", "component_distance", "nearest_distance"):
        value, baseline = np.mean([getattr(result, name) for result in results], axis=0)
        assert value == pytest.approx(baseline, rel=0.25), name


def test_components_that_fit_noise_mislead_the_baseline_as_much():
    noise = np.random.default_rng(0).random((200, 500)) < 0.5
    value, baseline = compare(noise[:100], noise[100:]).component_spread
    assert value < 0.5 and baseline < 0.5


def test_each_kind_of_bad_sample_gets_its_bad_figure():
    random, good = np.random.default_rng(0), compare(GOOD, DATA)
    assert good.pair_correlation.value > 0.85 and good.component_distance.value < 0.15 and good.copies == (0, 0)
    independent = compare(random.permuted(DATA, axis=0), DATA)
    assert independent.frequency_gap.value == 0 and abs(independent.pair_correlation.value) < 0.1
    assert independent.component_spread.value < 0.5 and independent.pair_correlation.baseline > 0.8
    one_mode = compare(populations(600, 2, among=1), DATA)
    assert one_mode.component_distance.value > 5 * one_mode.component_distance.baseline
    assert one_mode.frequency_gap.value > 3 * one_mode.frequency_gap.baseline
    noisy = compare(GOOD ^ (random.random(GOOD.shape) < 0.15), DATA)
    assert noisy.pair_slope.value == pytest.approx(0.7**2, abs=0.06)
    assert noisy.nearest_distance.value > noisy.nearest_distance.baseline + 2 > good.nearest_distance.value + 1.5
    assert compare(DATA[:300], DATA).copies == (1, 0)
    nearly_copied = compare(DATA[:60] ^ np.eye(60, dtype=np.uint8), DATA)
    assert (nearly_copied.copies.value, nearly_copied.nearest_distance.value) == (0, 1)


def test_weights_count_as_repeats_and_a_row_of_no_weight_is_not_data():
    counts = np.random.default_rng(0).integers(0, 4, len(DATA))
    samples = np.concatenate([GOOD, DATA[counts == 0][:50]])
    weighted = compare(samples, DATA, data_weight=counts * 1e-3)
    assert values(weighted) == pytest.approx(values(compare(samples, DATA.repeat(counts, axis=0))))
    assert weighted.copies == (0, 0)


def test_a_subset_keeps_the_heavy_rows(monkeypatch):
    monkeypatch.setattr(comparison, "MOST_ROWS", 100)
    result = compare(DATA[:2], DATA, data_weight=np.r_[1e6, 1e6, np.ones(898)])
    assert result.pair_slope.value == pytest.approx(1, abs=0.1)


def test_every_kind_of_input_gives_the_same_figures(tmp_path):
    samples, data = GOOD[:80], DATA[:120]
    expected = compare(samples, data).to_dict()
    np.save(tmp_path / "data.npy", data)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        kinds = [data > 0, data.tolist(), pd.DataFrame(data), sparse.csr_matrix(data), 2.0 * data - 1]
        kinds += [torch.tensor(data).bfloat16(), TensorDataset(torch.tensor(data)), iter([data[:50], data[50:]])]
        kinds += [
            np.load(tmp_path / "data.npy", mmap_mode="r"),
            file.create_dataset("images", data=data.reshape(-1, 6, 10)),
        ]
        for kind in kinds:
            assert compare(samples, kind).to_dict() == expected, type(kind)
    assert compare(sparse.csr_matrix(2 * samples.astype(int) - 1), data).to_dict() == expected


def test_large_data_use_seeded_subsets_but_every_row_is_searched(monkeypatch):
    for name, limit in {"MOST_ROWS": 300, "MOST_COLUMNS": 20, "MOST_QUERIES": 40}.items():
        monkeypatch.setattr(comparison, name, limit)
    data = np.pad(DATA, ((0, 0), (0, 500)))  # the constant columns must not crowd out the others
    result = compare(data[300:], data)
    assert (len(result.projections.samples), len(result.covariances.data), len(result.distances.data)) == (300, 190, 40)
    assert result.copies.value == 1 and result.pair_correlation.value > 0.8
    np.testing.assert_allclose(result.frequencies.data, data.mean(0))
    assert (
        result.to_dict() == compare(data[300:], data).to_dict() != compare(data[300:], data, random_state=1).to_dict()
    )


def test_wide_sparse_data_are_never_dense_at_once(monkeypatch):
    monkeypatch.setattr(comparison, "QUERY_VALUES", 2**18)
    monkeypatch.setattr(comparison, "MOST_COLUMNS", 200)
    data = sparse.random(1000, 30_000, density=1e-3, format="csr", rng=0) > 0
    tracemalloc.start()
    try:
        result = compare(data[:100], data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.copies.value == 1 and peak < 4 * 1000 * 30_000 / 4


AWKWARD = {
    "one cell": ([[1]], [[1]]),
    "constant": (np.full((7, 3), 0.1), np.full((9, 3), 0.1)),
    "collapsed": (np.zeros((5, 60)), DATA[:50]),
    "one column": (GOOD[:9, :1], DATA[:9, :1]),
    "equal components": (np.eye(100), np.eye(100)),
    "extreme": (GOOD[:9, :3] * 3e38, DATA[:9, :3] * -1e-38),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_input_gives_valid_json_and_a_picture(name, tmp_path):
    result = compare(*AWKWARD[name])
    json.dumps(result.to_dict(), allow_nan=False)
    plots.comparison(result).savefig(tmp_path / "picture.png", dpi=30)
    assert imread(tmp_path / "picture.png").std() > 0.02


def test_what_is_undefined_is_none():
    assert compare([[0, 1]], [[1, 1]]).nearest_distance == (1, None)
    constant = compare(*AWKWARD["constant"])
    assert constant.frequency_correlation == constant.pair_slope == constant.component_distance == (None, None)
    collapsed = compare(*AWKWARD["collapsed"])
    assert (collapsed.pair_correlation.value, collapsed.pair_slope.value, collapsed.component_spread.value) == (
        None,
        0,
        0,
    )
    assert str(constant).splitlines()[1].split() == ["frequency", "correlation", "-", "-"]


@settings(max_examples=100)
@given(st.data(), st.integers(1, 6), st.sampled_from([(0, 1), (-1, 1), (0, 0.1, -7.5, 1e6)]))
def test_any_small_input_has_sound_figures(source, width, levels):
    rows = arrays(float, st.tuples(st.integers(1, 9), st.just(width)), elements=st.sampled_from(levels))
    samples, data = source.draw(rows), source.draw(rows)
    result = compare(samples, data)
    json.dumps(result.to_dict(), allow_nan=False)
    assert result.copies.value == np.mean([row in data.tolist() for row in samples.tolist()])
    assert all(-1 <= number <= 1 for number in result.pair_correlation if number is not None)
    for name, value in values(compare(data[::-1], data)).items():
        perfect = 0 if name.endswith(("gap", "distance")) else 1
        assert value is None or value == pytest.approx(perfect, abs=1e-6), name


def test_the_picture_shows_the_results_own_numbers():
    result = compare(GOOD[:200], DATA[:200])
    frequencies, pairs, nearest, leading, _, table = plots.comparison(result).axes
    for axes, sides in ((frequencies, result.frequencies), (pairs, result.covariances)):
        np.testing.assert_array_equal(axes.collections[0].get_offsets(), np.c_[sides.data, sides.samples])
    shares, edges, _ = nearest.patches[1].get_data()
    assert shares @ (edges[1:] - 0.5) == pytest.approx(result.nearest_distance.value)
    drawn = np.sort(leading.collections[0].get_offsets(), axis=0)
    np.testing.assert_array_equal(drawn, np.sort(np.concatenate(result.projections)[:, :2], axis=0))
    assert str(result) in table.texts[0].get_text()
    with pytest.raises(TypeError, match="fastrbm.compare"):
        plots.comparison(GOOD)


@pytest.mark.parametrize(
    ("samples", "data", "options", "message"),
    [
        (GOOD[:, :5], DATA, {}, "samples has 5 features, but data has 60"),
        (GOOD[0], DATA, {}, "samples must be a 2D array"),
        (GOOD, DATA[:0], {}, "data has 0 sample"),
        ([[0, np.nan]], [[0, 1]], {}, "samples contains NaN at row 0, column 1"),
        ([[0, 1]], [[0, 1], [np.inf, 1]], {}, "data contains infinity at row 1"),
        (pd.DataFrame({"a": [0], "b": [1]}), pd.DataFrame({"b": [1], "a": [0]}), {}, "other columns"),
        (GOOD, DATA, {"n_components": 0}, "n_components must be"),
        (GOOD, DATA, {"data_weight": [1, 2]}, "data_weight must be a vector"),
        (GOOD, DATA, {"data_weight": -np.ones(900)}, "data_weight must be finite and not negative"),
    ],
)
def test_bad_input_is_refused(samples, data, options, message):
    with pytest.raises(ValueError, match=message):
        compare(samples, data, **options)
