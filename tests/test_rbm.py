"""The RBM for tables and alignments, as its users meet it."""

import pickle
import signal
import typing
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import typing_extensions
from hypothesis import given
from hypothesis import strategies as st
from route_spy import spy_on_routes
from sklearn.base import clone

from fastrbm import RBM, BernoulliRBM, interop, load, plots
from fastrbm.data import sequences
from fastrbm.data.schema import Schema
from fastrbm.errors import UnseenValueWarning
from fastrbm.runtime.devices import CPU
from fastrbm.training import loop
from fastrbm_kernels.job import UPDATES

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
QUICK = {"n_components": 4, "n_iter": 2, "random_state": 0}


def animals(rows=600, seed=0):
    random = np.random.default_rng(seed)
    kind = random.choice(3, rows, p=[0.6, 0.3, 0.1])
    return pd.DataFrame(
        {
            "kind": np.array(["cat", "dog", "horse"])[kind],
            "kilos": np.array([4, 25, 500])[kind] * random.lognormal(0, 0.2, rows),
            "ridden": (kind == 2) ^ (random.random(rows) < 0.02),
            "copies": random.choice(3, rows, p=[0.25, 0.5, 0.25]),
            "days": random.normal(1e6 + 1000 * kind, 300).round().astype(int),
        }
    )


def family(rows=400, seed=0):
    """Sites 1 and 6 vary together, and the others apart."""
    random = np.random.default_rng(seed)
    letters = random.choice(list("ACDEK-"), (rows, 10))
    letters[:, [1, 6]] = np.array([list("DK"), list("KD"), list("WW")])[random.integers(3, size=rows)]
    return ["".join(row) for row in letters]


TABLE = animals()
HOLES = np.random.default_rng(1).random(TABLE.shape) < 0.15
HOLED = TABLE.mask(HOLES)


@pytest.fixture(scope="module")
def model():
    return RBM(12, n_iter=500, random_state=0).fit(HOLED)


@pytest.fixture(scope="module")
def proteins():
    return RBM(8, n_iter=200, random_state=0).fit(family())


def test_kinds_come_from_types_and_values_unless_they_are_given(model):
    assert list(model.kinds_.values()) == ["categorical", "gaussian", "binary", "categorical", "gaussian"]
    assert len(model.unit_names_) == model.components_.shape[1] == 11 and model.n_features_in_ == 5
    assert RBM(columns={"copies": "gaussian"}, **QUICK).fit(TABLE).kinds_["copies"] == "gaussian"
    assert set(RBM(columns="categorical", **QUICK).fit(TABLE[:30].to_numpy()).kinds_.values()) == {"categorical"}
    kind_units = [name.startswith("kind=") for name in model.unit_names_]
    np.testing.assert_allclose(model.components_[:, kind_units].sum(1), 0, atol=2e-3)


@pytest.mark.parametrize("n_steps", [None, 50], ids=["exact", "chains"])
def test_samples_are_in_the_datas_own_names_categories_and_units(model, n_steps):
    samples = model.sample(4000, n_steps=n_steps, random_state=0)
    assert list(samples) == list(TABLE) and (samples.days % 1 == 0).all() and (samples.kilos >= 0).all()
    for name in ("kind", "copies"):
        shares = [frame[name].value_counts(normalize=True).sort_index() for frame in (samples, TABLE)]
        np.testing.assert_allclose(*shares, atol=0.04)
    medians = [frame.groupby("kind")[["kilos", "days"]].median() for frame in (samples, TABLE)]
    np.testing.assert_allclose(medians[0].kilos, medians[1].kilos, rtol=0.25)
    np.testing.assert_allclose(medians[0].days, medians[1].days, atol=150)


def test_types_survive_in_samples():
    table = TABLE.astype({"kind": "category", "kilos": "float32", "copies": "Int8"})
    assert RBM(**QUICK).fit(table).sample(3).dtypes.equals(table.dtypes)
    assert RBM(**QUICK).fit(TABLE[["kilos", "copies"]].to_numpy()).sample(3).shape == (3, 2)


def test_given_values_choose_the_group(model):
    horses = model.sample(300, given={"kind": "horse", "days": 1_002_000}, random_state=0)
    assert set(horses.kind) == {"horse"} and set(horses.days) == {1_002_000} and horses.kilos.median() > 300
    for bad, message in (({"kind": "yak"}, "has not seen 'yak'"), ({"colour": 1}, "no column")):
        with pytest.raises(ValueError, match=message):
            model.sample(given=bad)


def test_imputing_beats_the_columns_means_and_leaves_the_other_cells(model):
    holed = HOLED.set_axis(HOLED.index[::-1] + 5).assign(note="kept")[["note", *TABLE.columns[::-1]]]
    filled = model.impute(holed, random_state=0)
    assert filled.index.equals(holed.index) and filled.dtypes.equals(holed.dtypes) and filled.notna().all(axis=None)
    pd.testing.assert_frame_equal(filled.mask(holed.isna()), holed)
    assert (filled.kind.to_numpy() == TABLE.kind)[HOLES[:, 0]].mean() > 0.93
    assert (filled.days.to_numpy() - TABLE.days)[HOLES[:, 4]].std() < 0.55 * TABLE.days.std()


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, "", "  "])
def test_every_kind_of_gap_is_missing(model, gap):
    rows = TABLE[:3].astype(object)
    rows.iloc[0, :2] = gap
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(
            model.log_likelihood(rows), model.log_likelihood(TABLE[:3].mask(rows.isin([gap]) | rows.isna()))
        )


def test_a_new_value_counts_as_missing_with_one_warning_and_is_not_overwritten(model):
    rows = TABLE[:4].assign(kind="yak", copies=7)
    with pytest.warns(UnseenValueWarning, match="'yak' in column 'kind'") as caught:
        scores = model.log_likelihood(rows)
    assert len(caught) == 1
    np.testing.assert_array_equal(scores, model.log_likelihood(rows.assign(kind=None, copies=None)))
    with pytest.warns(UnseenValueWarning):
        pd.testing.assert_frame_equal(model.impute(rows), rows)


@pytest.mark.parametrize(
    ("name", "grid"), [("kilos", np.sinh(np.linspace(-9, 12, 20_000))), ("days", np.linspace(0.99e6, 1.01e6, 2000))]
)
def test_the_likelihood_is_a_density_in_the_datas_units(model, name, grid):
    rows = pd.DataFrame({column: np.nan for column in TABLE} | {name: grid})
    assert np.trapezoid(np.exp(model.log_likelihood(rows)), grid) == pytest.approx(1, abs=2e-3)


@given(st.lists(st.floats(-1e9, 1e9), min_size=12, max_size=40, unique=True))
def test_a_columns_numbers_come_back_from_their_codes(values):
    frame = pd.DataFrame({"x": values})
    schema = Schema.from_dict(Schema.like(frame, "gaussian").to_dict())
    np.testing.assert_allclose(
        schema.table(schema.cells_of(schema.encode(frame))).x, values, atol=1e-3 * np.ptp(values) + 1e-100
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["ACGT", "ACG"], "Sequence 1 has 3 letters"),
        (TABLE.assign(name=[f"animal {n}" for n in range(600)]), "'name' .* free text or identifiers"),
        (TABLE.assign(id=range(1, 601)), "'id' numbers the rows"),
        (TABLE.assign(size=[f"{n % 40}.5 mm" for n in range(600)]), "'size' holds numbers with a unit"),
        (TABLE.assign(size=["#DIV/0!", *[1, 2, 3] * 199, 1, 2]), "'size' holds '#DIV/0!' among its numbers"),
        (TABLE.assign(nothing=None), "Every cell of column 'nothing' is missing"),
        (TABLE.assign(born=pd.Timestamp(0)), "'born' has the type datetime"),
        (TABLE.assign(kilos=np.inf), "'kilos' contains infinity"),
        (TABLE.set_axis(list("aabcd"), axis=1), "Two columns are named 'a'"),
        (TABLE[:0], "no rows"),
    ],
)
def test_bad_data_are_named_and_leave_the_model_as_it_was(data, message):
    model = RBM(**QUICK).fit(TABLE)
    with pytest.raises(ValueError, match=message):
        model.fit(data)
    assert list(model.sample()) == list(TABLE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": "words"}, "columns must be"),
        ({"columns": {"weight": "gaussian"}}, "'weight', which X lacks"),
        ({"columns": {"kind": "gaussian"}}, "cannot be gaussian"),
        ({"columns": {"kind": "binary"}}, "cannot be binary"),
        ({"identity": 80}, "identity must be"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        RBM(**settings, **QUICK).fit(TABLE)


def test_binary_columns_alone_are_a_bernoulli_rbm():
    rows = np.random.default_rng(0).random((90, 20)) < 0.4
    np.testing.assert_array_equal(RBM(**QUICK).fit(rows).components_, BernoulliRBM(**QUICK).fit(rows).components_)


@pytest.mark.parametrize(
    "setting", [{"n_temperatures": 3}, {"l1": 1e-3, "beta": 0.5}, {"precision": "highest"}], ids=str
)
def test_bernoulli_rbms_settings_and_streams_work_for_a_table(setting):
    model = RBM(8, n_iter=100, random_state=0, **setting).fit(HOLED, validation=animals(50, seed=2))
    untrained = RBM(1, n_iter=1, learning_rate=1e-9, random_state=0).fit(HOLED)
    assert min(model.score(TABLE), model.partial_fit(HOLED).score(TABLE)) > untrained.score(TABLE) + 0.5


def test_columns_that_all_move_together_do_not_diverge():
    random = np.random.default_rng(0)
    rows = random.normal(size=(400, 1)) + 0.1 * random.normal(size=(400, 120))
    model = RBM(128, n_iter=60, random_state=0).fit(rows)
    holed = np.where(random.random(rows.shape) < 0.5, np.nan, rows)[:50]
    assert (
        model.diagnostics_["collapses"] == 0 and np.std(model.impute(holed, random_state=0) - rows[:50]) < 0.4
    )  # the means give 1


@pytest.mark.parametrize("data", [HOLED, family()], ids=["table", "alignment"])
def test_a_model_is_saved_pickled_and_resumed_whole(data, tmp_path, monkeypatch):
    unfitted = RBM(6, n_iter=6, random_state=0, columns={"copies": "gaussian"} if data is HOLED else "auto")
    unbroken, calls = clone(unfitted).fit(data), iter(range(10**6))
    monkeypatch.setattr(loop, "steps_between_waits", lambda *_: 3)
    spy_on_routes(
        monkeypatch, lambda job, _: job.operation == UPDATES and next(calls) == 4 and signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        unfitted.fit(data, checkpoint=tmp_path / "model")
    for other in (load(tmp_path / "model").resume(data), pickle.loads(pickle.dumps(unbroken))):
        assert other.get_params() == unbroken.get_params()
        np.testing.assert_array_equal(other.transform(data), unbroken.transform(data))
        assert str(other.sample(5, random_state=0)) == str(unbroken.sample(5, random_state=0))


def test_tensors_come_back_as_tensors():
    rows = torch.tensor(HOLED[["kilos", "copies"]].to_numpy(), dtype=torch.float32)
    filled = RBM(**QUICK).fit(rows).impute(rows)
    assert (
        filled.dtype == torch.float32
        and torch.equal(filled[~rows.isnan()], rows[~rows.isnan()])
        and filled.isfinite().all()
    )


def test_an_alignment_gives_its_coupled_sites_and_its_mutations(proteins):
    couplings = proteins.couplings()
    assert couplings.stack().idxmax() == (1, 6) and np.allclose(couplings, couplings.T)
    assert np.mean([sequence[1] + sequence[6] in ("DK", "KD", "WW") for sequence in proteins.sample(500)]) > 0.7
    wild, mutant = "ADAAAAKAAA", "ADAAAADAAA"
    effects = proteins.mutation_effects(wild)
    assert effects.loc[6, "K"] == 0 and effects.loc[6, "D"] < -2
    assert effects.loc[6, "D"] == pytest.approx(np.diff(proteins.log_likelihood([wild, mutant]))[0], abs=1e-3)
    assert proteins.impute(["aWaa.aXaaa"]) == ["aWaa.aWaaa"]
    assert len(plots.sheet(plots.drawings(proteins)).axes) == 10


@pytest.mark.parametrize(
    ("rows", "alphabet"),
    [
        (["ACGTACGTAN", "acgt-cgtac"], "-ACGT"),
        (["ACGU"], "-ACGU"),
        (["MKNX" + "A" * 9], "-ACDEFGHIKLMNPQRSTVWY"),
        (["0110", "2?11"], "012"),
    ],
)
def test_the_alphabet_is_recognised(rows, alphabet):
    assert Schema.like(rows, "auto").alphabet == alphabet


@given(st.lists(st.text("AC", min_size=5, max_size=5), min_size=1, max_size=30))
def test_a_sequence_counts_as_one_over_its_neighbours(rows):
    schema = Schema.like(rows, "auto")
    codes = schema.encode(rows)
    distinct, weights = sequences.reweighted(codes, None, schema.units, 0.8, CPU)
    shared = (distinct[:, None] == codes).sum(2)
    np.testing.assert_allclose(weights, (shared == 5).sum(1) / (shared >= 4).sum(1))


def test_a_thousand_copies_of_one_sequence_count_once():
    rows = family(200) + ["WWWWWWWWWW"] * 1000
    shares = [
        np.mean([s[0] == "W" for s in RBM(4, n_iter=100, identity=identity, random_state=0).fit(rows).sample(500)])
        for identity in (0.8, None)
    ]
    assert shares[0] < 0.1 and shares[1] > 0.7


def test_a_potts_model_goes_to_rbms_and_back(proteins, model, monkeypatch):
    monkeypatch.setattr(typing, "override", typing_extensions.override, raising=False)  # rbms expects Python 3.12
    pytest.importorskip("rbms")
    theirs, rows = interop.to_rbms(proteins), family(20, seed=3)
    energies = theirs.compute_energy_visibles(torch.from_numpy(proteins._schema.encode(rows)))
    np.testing.assert_allclose(energies, proteins.free_energy(rows), atol=1e-4)
    back = interop.from_rbms(theirs)
    np.testing.assert_allclose(back.log_likelihood(rows), proteins.log_likelihood(rows), atol=1e-4)
    assert back.log_partition("annealed", n_steps=200).value == pytest.approx(proteins.log_partition().value, abs=0.2)
    with pytest.raises(ValueError, match="same categories"):
        interop.to_rbms(model)
