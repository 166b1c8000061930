"""Choosing, storing, repeating and undoing the preprocessing."""

import json

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets

from fastrbm.files import Preprocessing, Table

RANDOM = np.random.default_rng(0)
BITS = RANDOM.integers(0, 2, (200, 8))
REALS = RANDOM.normal(size=(200, 8))
PIXELS = RANDOM.integers(0, 256, (200, 8)) * BITS
CLASSES = RANDOM.integers(0, 10, 200)


def table(values, columns=None):
    return Table("data", values if sparse.issparse(values) else np.array(values), columns and tuple(columns))


def choose(source, binary_model=False, **options):
    """The preprocessing as it comes back from a model file."""
    steps = Preprocessing.choose(source, binary_model=binary_model, **options)
    loaded = Preprocessing.from_dict(json.loads(json.dumps(steps.to_dict(), allow_nan=False)))
    assert loaded == steps
    return loaded


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
@pytest.mark.parametrize(
    ("scale", "expected"),
    [("minmax", [[0, 0, 1], [1, 0, 0]]), ("standard", [[-1, 0, 1], [1, 0, -1]]), ("2", [[0, 2.5, 1], [2, 2.5, -3]])],
)
def test_scaling_is_applied_and_undone(container, scale, expected):
    values = [[0, 5, 2], [4, 5, -6]]
    source = table(container(values))
    steps = choose(source, scale=scale)
    scaled = steps.apply(source)[:]
    scaled = scaled.toarray() if sparse.issparse(scaled) else scaled
    assert (scaled.tolist(), scaled.dtype) == (expected, np.float32)
    assert steps.restore(scaled).tolist() == values


def test_sparse_input_stays_sparse_while_zero_stays_zero():
    source = table(sparse.csr_matrix([[0, 9, 2], [4, 0, 0]]))
    result = choose(source, True, drop=[0], scale=10, binarize=0.5).apply(source)
    assert (result.nnz, result.toarray().tolist()) == (1, [[1, 0], [0, 0]])
    assert source.values.toarray().tolist() == [[0, 9, 2], [4, 0, 0]]


def test_spins_are_binary_for_the_binary_model_only():
    source = table(2 * BITS - 1)
    steps = choose(source, True)
    bits = steps.apply(source)
    assert (bits.tolist(), bits.dtype) == (BITS.tolist(), np.uint8)
    assert steps.restore(bits).tolist() == source.values.tolist()
    assert choose(source).apply(source) is source.values


def test_later_values_beyond_the_training_range():
    assert choose(table([[0], [4]]), True, scale="minmax").apply(table([[-1], [1], [9]])).tolist() == [[0], [0.25], [1]]
    with pytest.raises(ValueError, match="0 to 255.*units of the training file"):
        choose(table(BITS), True).apply(table(BITS * 255))


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (PIXELS, {}, "--scale 255"),
        ([[-1, 0], [1, 1]], {}, "-1 to 1.*--scale minmax or --binarize 0"),
        (PIXELS, {"scale": "standard"}, "after scaling"),
        (np.c_[CLASSES, PIXELS], {}, "--drop 0.*--keep 0.*--scale 255"),
        (BITS, {"scale": 0}, "positive number"),
        (BITS, {"drop": ["8"]}, "--drop 8 matches no column.*0 to 7"),
        (BITS, {"drop": [range(8)]}, "leaves no column"),
        (BITS, {"drop": [1], "keep": [1]}, "both --drop and --keep"),
    ],
)
def test_refusals_name_the_option(values, options, message):
    with pytest.raises(ValueError, match=message):
        choose(table(values), True, **options)


def test_drop_takes_names_positions_and_ranges():
    assert choose(table(BITS, "abcdefgh"), drop=["A", "2-3", range(5, 6), -1]).columns == ("b", "e", "g")


@pytest.mark.parametrize(
    ("values", "columns"),
    [([[9, 1, 2]], ["label", "a", "b"]), ([[2, 7, 1]], "Bza"), ([[9, 1, 2]], None), ([[1, 2]], None)],
)
def test_later_columns_are_matched_by_name_or_else_position(values, columns):
    steps = choose(table([[5, 3, 4]], ["label", "a", "b"]), drop="label")
    assert steps.apply(table(values, columns)).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (table([[1, 2]], "ac"), "needs the columns 'b'"),
        (table([[1]]), "1 columns.* 2"),
        (table([[1, 2, 3]], "aba"), "repeat"),
    ],
)
def test_later_columns_that_do_not_match(later, message):
    with pytest.raises(ValueError, match=message):
        choose(table([[3, 4]], "ab")).apply(later)


@pytest.mark.parametrize(
    ("source", "argument"),
    [
        (table(BITS[:, :3], ["a", "Class", "b"]), "Class"),
        (table(BITS[:, :3], ["Unnamed: 0", "a", "user_id"]), "0,user_id"),
        (table(np.c_[CLASSES, PIXELS], ["digit", *(f"p{n}" for n in range(8))]), "digit"),
        (table(np.c_[np.arange(200), CLASSES, BITS]), "0,1"),
        (table(np.c_[2 * BITS - 1, BITS[:, 0]]), "8"),
        (table(np.c_[REALS, np.sort(CLASSES)]), "8"),
        (table(np.column_stack(datasets.load_iris(return_X_y=True))), "4"),
    ],
)
def test_labels_are_refused_until_dropped_or_kept(source, argument):
    with pytest.raises(ValueError, match=f"--drop {argument} .*--keep {argument}"):
        choose(source)
    assert choose(source, keep=[argument]).apply(source) is source.values
    assert choose(source, drop=[argument]).apply(source).shape[1] == source.shape[1] - len(argument.split(","))


@pytest.mark.parametrize(
    "source",
    [
        *map(table, [BITS, REALS, PIXELS, RANDOM.poisson(np.arange(1, 9) ** 2, (200, 8))]),
        table(np.c_[BITS[:, 0], RANDOM.random((200, 8)) < 0.02]),
        table(np.c_[RANDOM.integers(0, 3, (200, 8)), np.zeros(200)]),
        table(np.c_[CLASSES, REALS[:, :4]], ["rooms", "width", "humid", "body mass index", "class_1"]),
        *(table(load().data) for load in (datasets.load_digits, datasets.load_wine, datasets.load_diabetes)),
    ],
)
def test_ordinary_columns_raise_no_alarm(source):
    assert choose(source).apply(source) is source.values


def test_bytes_stay_bytes_once_row_numbers_are_dropped():
    source = table(np.c_[np.arange(1000, 1200), PIXELS])
    result = choose(source, drop=[0]).apply(source)
    assert (result.tolist(), result.dtype) == (PIXELS.tolist(), np.uint8)
