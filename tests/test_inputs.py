"""Every kind of input, good and bad."""

import time
import tracemalloc

import h5py
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluLayer, ReluRBM
from fastrbm.data import feed, shuffle, spool
from fastrbm.data.feed import Feed
from fastrbm.data.shuffle import Batching
from fastrbm.data.sources import open_source

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
BITS = (np.random.default_rng(0).random((101, 12)) < 0.4).astype(np.float32)
CPU = torch.device("cpu")


class Rows(IterableDataset):
    def __iter__(self):
        return iter(BITS)


def on_disk(folder, values):
    np.save(folder / "rows.npy", values)
    return np.load(folder / "rows.npy", mmap_mode="r")


def in_hdf5(folder, values):
    with h5py.File(folder / "rows.h5", "w") as file:
        file["rows"] = values
    return h5py.File(folder / "rows.h5")["rows"]


KINDS = {
    "float64": lambda folder: BITS.astype(np.float64),
    "bool": lambda folder: BITS > 0,
    "int64": lambda folder: BITS.astype(np.int64),
    "big-endian": lambda folder: BITS.astype(">f4"),
    "column-major": lambda folder: np.asfortranarray(BITS),
    "reversed twice": lambda folder: BITS[::-1].copy()[::-1],
    "list": lambda folder: BITS.tolist(),
    "data frame": lambda folder: pd.DataFrame(BITS),
    "tensor": lambda folder: torch.tensor(BITS, requires_grad=True),
    "bfloat16": lambda folder: torch.tensor(BITS).bfloat16(),
    "jax": lambda folder: jnp.asarray(BITS),
    "sparse": lambda folder: scipy.sparse.coo_array(BITS),
    "memory map": lambda folder: on_disk(folder, BITS.astype(np.uint8)),
    "hdf5 images": lambda folder: in_hdf5(folder, BITS.reshape(-1, 3, 4)),
    "dataset": lambda folder: TensorDataset(torch.tensor(BITS).view(-1, 1, 3, 4), torch.arange(101)),
    "iterable dataset": lambda folder: Rows(),
    "loader": lambda folder: DataLoader(TensorDataset(torch.tensor(BITS)), batch_size=7, shuffle=True),
}


@pytest.mark.parametrize("estimator", [ReluRBM, BernoulliRBM])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_input_gives_the_same_model(estimator, kind, tmp_path):
    data = KINDS[kind](tmp_path)
    expected, model = (estimator(5, n_iter=2, batch_size=20, random_state=0).fit(rows) for rows in (BITS, data))
    np.testing.assert_allclose(model.components_, expected.components_, atol=1e-4 if torch.cuda.is_available() else 0)
    features = model.transform(data)
    assert type(features) is (type(data) if kind in ("tensor", "bfloat16", "jax") else np.ndarray)
    np.testing.assert_allclose(features, expected.transform(BITS), atol=1e-3)


@pytest.mark.parametrize("estimator", [ReluRBM, BernoulliRBM])
def test_inputs_are_never_modified_and_rows_are_independent(estimator):
    data = torch.tensor(BITS)
    model = estimator(12, n_iter=2, random_state=0).fit(data).partial_fit(data)
    for method in ("transform", "inverse_transform", "score", "gibbs", "impute", "score_samples"):
        getattr(model, method, len)(data)
    assert np.array_equal(data, BITS)
    torch.testing.assert_close(model.transform(data[5:6]), model.transform(data)[5:6])


def test_lowered_precision_in_the_caller_does_not_reach_transform():
    model = ReluRBM(5, n_iter=1, random_state=0).fit(BITS)
    with torch.autocast("cuda" if torch.cuda.is_available() else "cpu"):
        inside = model.transform(BITS)
    np.testing.assert_array_equal(inside, model.transform(BITS))


def spoiled(value):
    data = BITS.astype(np.float64)
    data[77, 3] = value
    return data


@pytest.mark.parametrize("make", [ReluRBM, BernoulliRBM, lambda n, **k: DeepBeliefNetwork([n, 2], **k)])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (spoiled(-np.inf), "infinity at row 77, column 3"),
        (spoiled(1e60), "float32"),
        (scipy.sparse.csr_array(spoiled(np.inf)), "infinity at row 77"),
        (BITS[:0], "no rows"),
        (BITS[0], "2D"),
        (BITS.reshape(-1, 3, 4), "reshape"),
        (BITS.astype(complex), "[Cc]omplex"),
        (np.ma.masked_equal(BITS, 1), "masked"),
        ([["a", "b"]], "string|real numbers"),
    ],
)
def test_bad_data_are_refused_and_the_old_model_stays(make, data, message):
    model = make(4, n_iter=1, random_state=0).fit(BITS)
    before = model.transform(BITS)
    for method in (model.fit, model.partial_fit, model.transform):
        with pytest.raises(ValueError, match=message):
            method(data)
    np.testing.assert_array_equal(model.transform(BITS), before)


@pytest.mark.parametrize("model", [ReluRBM(4), DeepBeliefNetwork([4, 2]), DeepBeliefNetwork([BernoulliRBM(4)])])
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_a_model_that_cannot_sum_out_a_missing_cell_names_it(model, container):
    with pytest.raises(ValueError, match="NaN at row 77, column 3"):
        model.fit(container(spoiled(np.nan)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ReluRBM(0), "n_components"),
        (ReluRBM(2.5), "n_components"),
        (ReluRBM(batch_size=-1), "batch_size"),
        (ReluRBM(n_iter="many"), "n_iter"),
        (ReluRBM(rule="best"), "rule"),
        (ReluRBM(rule="constant"), "learning_rate"),
        (ReluRBM(learning_rate=0.1), "computes its own step"),
        (ReluRBM(positive_slope=2), "positive_slope=1"),
        (ReluRBM(rule="published", negative_slope=1), "differ"),
        (ReluRBM(precision="low"), "precision"),
        (ReluRBM(device="cuda:99"), "CUDA"),
        (ReluRBM(device="tpu"), "device"),
        (ReluRBM(distributed=True), "torchrun"),
        (ReluRBM(random_state=-1), "[Ss]eed|random_state"),
        (BernoulliRBM(beta=0), "beta"),
        (BernoulliRBM(beta=lambda done: 2 * done), "beta schedule"),
        (BernoulliRBM(learning_rate=float("nan")), "learning_rate"),
        (BernoulliRBM(l1=-1), "l1"),
        (BernoulliRBM(n_chains=0), "n_chains"),
        (ReluLayer(), "requires y"),
        (DeepBeliefNetwork([]), "empty"),
        (DeepBeliefNetwork([4, -1]), "n_components"),
        (DeepBeliefNetwork([4, BernoulliRBM(3)]), "cannot follow"),
    ],
)
def test_impossible_settings_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(BITS)
    assert not model.__sklearn_is_fitted__()


def test_wrong_widths_ranges_and_weights_are_refused():
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        BernoulliRBM(3).fit(BITS * 255)
    model = ReluRBM(3, n_iter=1).fit(BITS)
    for method in (
        model.transform,
        model.partial_fit,
        model.inverse_transform,
        lambda X: model.fit(BITS, validation=X),
    ):
        with pytest.raises(ValueError, match="5 features"):
            method(BITS[:, :5])
    for weights in (np.ones(3), -np.ones(101), np.zeros(101)):
        with pytest.raises(ValueError, match="sample_weight"):
            model.fit(BITS, sample_weight=weights)


@pytest.mark.parametrize(
    ("model", "cure"), [(ReluRBM(10**6), "n_components"), (BernoulliRBM(2, n_chains=10**8), "n_chains")]
)
def test_a_job_too_large_is_refused_at_once(model, cure):
    data, start = scipy.sparse.csr_array((10**6, 10**6)), time.process_time()
    with pytest.raises(MemoryError, match=f"GiB.*Lower {cure}"):
        model.fit(data)
    assert time.process_time() - start < 30  # reading the data would take hours


def test_a_wide_sparse_matrix_is_never_made_dense(monkeypatch):
    monkeypatch.setattr(shuffle, "WINDOW_VALUES", 2**19)
    data = scipy.sparse.random_array((2000, 20_000), density=1e-3, rng=0, dtype=np.float32, format="csr")
    ReluRBM(4, n_iter=1).fit(data[:64])  # compiling is not counted
    tracemalloc.start()
    features = ReluRBM(4, n_iter=1, random_state=0).fit(data).transform(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert features.shape == (2000, 4) and peak < 2000 * 20_000 * 4 / 5


def batches_of(source, batch_size, epoch=0, **options):
    batching, step, batches = Batching(source.rows, -(-source.rows // batch_size)), 0, []
    rows = Feed([source], batching, CPU, (0,), **options)
    while step < batching.steps:
        data, order, steps = rows.segment(epoch, step, 3)
        batches, step = batches + [data[0][part, 0].long().tolist() for part in order.tensor_split(steps)], step + steps
    rows.close()
    return batches


@given(st.integers(1, 3000), st.integers(1, 300), st.booleans(), st.integers(1, 3))
def test_an_epoch_uses_every_row_once_in_near_equal_batches(rows, batch_size, from_disk, ranks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shuffle, "WINDOW_VALUES", 400)
        patch.setattr(shuffle, "BLOCKS_PER_WINDOW", 50)
        numbers = np.arange(rows, dtype=np.float32)[:, None]
        source = open_source(numbers.view(np.memmap) if from_disk else numbers)
        batches = batches_of(source, batch_size)
        shares = [batches_of(source, batch_size, share=(rank, ranks)) for rank in range(ranks)]
    assert sorted(sum(batches, [])) == list(range(rows))
    assert max(map(len, batches)) <= min(batch_size, min(map(len, batches)) + 1)
    assert [sorted(sum(parts, [])) for parts in zip(*shares, strict=True)] == list(map(sorted, batches))


@given(st.lists(st.sampled_from([0, 0.5, 1, 7]), min_size=1, max_size=50).filter(any))
def test_rows_are_drawn_in_proportion_to_their_weights(weights):
    weights = np.array(weights, float)
    drawn = sum(batches_of(open_source(np.arange(len(weights), dtype=float)[:, None]), 8, weights=weights), [])
    counts = np.bincount(drawn, minlength=len(weights))
    assert np.abs(counts - weights / weights.sum() * len(weights)).max() < 1 and not counts[weights == 0].any()


def test_a_file_sorted_by_class_is_mixed_in_every_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "WINDOW_VALUES", 4096)
    classes = np.repeat(np.arange(10, dtype=np.uint8), 10_000)[:, None]
    counts = np.array(
        [np.bincount(batch, minlength=10) for batch in batches_of(open_source(on_disk(tmp_path, classes)), 200)]
    )
    assert counts.std() < 1.1 * np.sqrt(200 * 0.1 * 0.9)  # what a full shuffle gives


@pytest.mark.parametrize("kind", ["memory map", "hdf5 images", "sparse", "loader"])
def test_streaming_gives_the_model_of_resident_data(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "WINDOW_VALUES", 500)
    monkeypatch.setattr(shuffle, "BLOCKS_PER_WINDOW", 10)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 1000)
    data = KINDS[kind](tmp_path)
    whole = feed.make_resident(open_source(data), CPU, computed=True)
    resident = ReluRBM(5, n_iter=3, batch_size=10, random_state=0).fit(whole)
    monkeypatch.setattr(feed, "free_bytes", lambda device: 0)
    streamed = ReluRBM(5, n_iter=3, batch_size=10, random_state=0).fit(data)
    np.testing.assert_array_equal(streamed.components_, resident.components_)


def test_bytes_stay_bytes_on_the_device(tmp_path):
    device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    assert feed.make_resident(open_source(on_disk(tmp_path, BITS.astype(np.uint8))), device).tensor.dtype == torch.uint8


def test_training_is_unmoved_by_the_callers_modes():
    expected, model = (ReluRBM(5, n_iter=1, random_state=0) for _ in range(2))
    with torch.inference_mode(), torch.autocast("cuda" if torch.cuda.is_available() else "cpu"):
        model.fit(BITS)
    np.testing.assert_array_equal(model.partial_fit(BITS).components_, expected.fit(BITS).partial_fit(BITS).components_)


def test_no_tensor_is_made_on_the_callers_default_device(tmp_path):
    """A "meta" tensor has no values, so using one fails as using one on the wrong device would."""
    dataset = TensorDataset(torch.tensor(BITS))

    def results():
        model = BernoulliRBM(5, beta=lambda done: 0.5, n_temperatures=2, n_iter=2, random_state=0, device="cpu")
        model.fit(dataset, sample_weight=np.arange(101)).set_params(n_chains=40).partial_fit(BITS)
        model.save(tmp_path / "model")
        stack = DeepBeliefNetwork([5, 3], n_iter=1, random_state=0, device="cpu").fit(BITS).partial_fit(BITS)
        layer = ReluLayer(n_iter=1, random_state=0, device="cpu").fit(BITS, BITS[:, 0])
        return [
            model.sample(3, n_steps=2, n_temperatures=2),
            model.impute(np.where(BITS, np.nan, 0)),
            model.log_partition("annealed", n_steps=200).value,
            stack.fine_tune_classifier(BITS, BITS[:, 0], n_iter=1).history_,
            layer.predict(BITS),
        ]

    expected = results()
    with torch.device("meta"):
        found = results()
    np.testing.assert_equal(found, expected)


def test_validation_columns_must_match():
    frame = pd.DataFrame(BITS).add_prefix("c")
    with pytest.raises(ValueError, match="another order"):
        ReluRBM(3).fit(frame, validation=frame.iloc[:, ::-1])


@given(
    density=st.sampled_from([0, 0.002, 0.1, 0.5]),
    dtype=st.sampled_from([bool, np.int32, np.float32, np.float64]),
    kind=st.sampled_from([BernoulliRBM, ReluRBM]),
)
def test_the_features_of_sparse_rows_are_those_of_dense_ones(density, dtype, kind):
    random = np.random.default_rng(0)
    model = kind.from_parameters(random.normal(size=(40, 7)), np.zeros(40), random.normal(size=7))
    dense = ((random.random((50, 40)) < density) * random.random((50, 40)) ** (np.dtype(dtype).kind == "f")).astype(
        dtype
    )
    features, expected = model.transform(scipy.sparse.csc_array(dense)), model.transform(dense)
    assert features.dtype == expected.dtype
    np.testing.assert_allclose(features, expected, atol=1e-5)


@pytest.mark.parametrize("value", [2.0, np.inf])
def test_a_bad_cell_of_sparse_rows_is_named(value):
    model = BernoulliRBM.from_parameters(np.ones((40, 7)), np.zeros(40), np.zeros(7))
    with pytest.raises(ValueError, match="row 3, column 5"):
        model.transform(scipy.sparse.csr_array(([value], ([3], [5])), shape=(9, 40)))
