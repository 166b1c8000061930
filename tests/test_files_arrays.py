"""The formats that hold arrays."""

import gzip
import pickle

import h5py
import idx2numpy
import numpy as np
import pytest
import scipy.io
from scipy import sparse

from fastrbm.files import LazyRows, Preprocessing, read_table

IMAGES = np.random.default_rng(0).integers(0, 256, (7, 3, 3), dtype=np.uint8)
ROWS = IMAGES.reshape(7, 9)


def save_hdf5(path, array):
    with h5py.File(path, "w") as file:
        file["group/images"], file["labels"] = array, np.arange(7)


def save_matlab_73(path, array):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("title", data=np.ones((4, 2), np.uint16)).attrs["MATLAB_class"] = np.bytes_("char")
        if sparse.issparse(array):
            group = file.create_group("x")
            group["data"], group["ir"], group["jc"] = array.data, array.indices, array.indptr
            group.attrs["MATLAB_sparse"] = array.shape[0]
        else:
            file.create_dataset("x", data=array.T).attrs["MATLAB_class"] = np.bytes_("uint8")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


SAVERS = {
    "c.npy": np.save,
    "fortran.npy": lambda path, array: np.save(path, np.asfortranarray(array)),
    "big_endian.npy": lambda path, array: np.save(path, array.astype(">f4")),
    "x.npz": lambda path, array: np.savez(path, x=array, y=np.arange(7), notes=np.array([{}, {}])),
    "x.h5": save_hdf5,
    "v5.mat": lambda path, array: scipy.io.savemat(path, {"x": array, "y": np.arange(7), "title": "digits"}),
    "v73.mat": save_matlab_73,
    "idx.gz": lambda path, array: path.write_bytes(gzip.compress(idx2numpy.convert_to_string(array.astype("i2")))),
}


@pytest.mark.parametrize("array", [ROWS, IMAGES], ids=["rows", "images"])
@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_same_rows(tmp_path, name, array):
    SAVERS[name](tmp_path / name, array)
    table = read_table(tmp_path / name)
    assert (table.shape, table.image_shape) == ((7, 9), (3, 3) if array is IMAGES else None)
    assert table.values.dtype.isnative
    np.testing.assert_array_equal(table.values[2:5], ROWS[2:5])
    scaled = Preprocessing.choose(table, binary_model=True, scale=255).apply(table)
    np.testing.assert_allclose(scaled[5:100], ROWS[5:] / 255, rtol=1e-6)


@pytest.mark.parametrize("name", ["v5.mat", "v73.mat"])
def test_matlab_images_stacked_along_the_last_axis(tmp_path, name):
    SAVERS[name](tmp_path / name, np.moveaxis(IMAGES, 0, -1))
    np.testing.assert_array_equal(read_table(tmp_path / name).values[1:], ROWS[1:])


@pytest.mark.parametrize(("name", "kind"), [("c.npy", np.memmap), ("x.h5", h5py.Dataset)])
def test_files_on_disk_stay_there(tmp_path, name, kind):
    SAVERS[name](tmp_path / name, ROWS)
    table = read_table(tmp_path / name)
    assert isinstance(Preprocessing.choose(table, binary_model=False).apply(table), kind)
    lazy = Preprocessing.choose(table, binary_model=True, drop=[0], binarize=127).apply(table)
    assert isinstance(lazy, LazyRows)
    assert (lazy.shape, lazy.ndim, lazy.dtype) == ((7, 8), 2, np.uint8)
    np.testing.assert_array_equal(lazy[3:], ROWS[3:, 1:] > 127)


@pytest.mark.parametrize(
    ("name", "save"), [("x.npz", sparse.save_npz), *((n, SAVERS[n]) for n in ("v5.mat", "v73.mat"))]
)
def test_sparse_matrices_stay_sparse(tmp_path, name, save):
    save(tmp_path / name, sparse.csc_matrix(np.triu(ROWS).astype(float)))
    np.testing.assert_array_equal(read_table(tmp_path / name).values.toarray(), np.triu(ROWS))


def test_several_variables_need_a_choice_that_is_remembered(tmp_path):
    path = tmp_path / "splits.npz"
    np.savez(path, test=ROWS[:5], train=ROWS[5:])
    with pytest.raises(ValueError, match=r"test \(5x9\), train \(2x9\).*--variable train.*--scale 255"):
        read_table(path)
    with pytest.raises(ValueError, match="no numeric array 'valid'"):
        read_table(path, variable="valid")
    options = Preprocessing.choose(read_table(path, variable="train"), binary_model=False).read_options
    np.testing.assert_array_equal(read_table(path, **options).values, ROWS[5:])
    np.testing.assert_array_equal(read_table(path, **options, variable="test").values, ROWS[:5])


@pytest.mark.parametrize("first", [0, 1])
def test_later_libsvm_files_keep_the_width_and_numbering(tmp_path, first):
    (tmp_path / "train").write_text(f"-1\r\n+1 {first}:1 {first + 3}:0.5 \r\n")
    (tmp_path / "test").write_text(f"+1 {first + 1}:1\n")
    table = read_table(tmp_path / "train")
    steps = Preprocessing.choose(table, binary_model=True)
    assert steps.apply(table).toarray().tolist() == [[0, 0, 0, 0], [1, 0, 0, 0.5]]
    assert steps.apply(read_table(tmp_path / "test", **steps.read_options)).toarray().tolist() == [[0, 1, 0, 0]]


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: np.save(path, np.array([{}, {}])), "never unpickled"),
        (lambda path: path.write_bytes(pickle.dumps(ROWS)), "pickles are never loaded"),
        (lambda path: np.save(path, ROWS * 1j), "not real numbers"),
        (lambda path: np.save(path, ROWS[:0]), "no rows"),
        (lambda path: path.write_bytes(idx2numpy.convert_to_string(ROWS)[:-1]), "cut short"),
        (lambda path: np.save(path, [[1, 2], [3, np.nan]]), "row 1, column 1 holds 'nan'"),
    ],
)
def test_refusals_name_the_cause(tmp_path, save, message):
    save(tmp_path / "x.npy")
    with pytest.raises(ValueError, match=message):
        Preprocessing.choose(read_table(tmp_path / "x.npy"), binary_model=False)


def test_a_missing_file_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.csv"):
        read_table(tmp_path / "absent.csv")
