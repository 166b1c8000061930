"""Text tables, as people save them."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fastrbm.files import Preprocessing, read_table, text, write_table

CLEAN = "height,weight,age\n1.75,70.5,31\n1.5,-1234.25,45\n1.8,82,27\n"
VALUES = [[1.75, 70.5, 31], [1.5, -1234.25, 45], [1.8, 82, 27]]
NAMES = ("height", "weight", "age")
BODY = CLEAN.split("\n", 1)[1]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read


def model_input(table, **options):
    return Preprocessing.choose(table, binary_model=False, **options).apply(table).tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n  \n,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   ").replace("\n", " \n "),
        "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
        CLEAN.replace("-1234.25", '"-1,234.25"'),
        EUROPEAN,
        EUROPEAN.replace(";", " "),
        EUROPEAN.replace("1234", "1.234"),
        "sep=;\n" + EUROPEAN,
        'Survey of 12" dolls,,\nYear,2024\n\n' + CLEAN,
        "body,body,time\n" + CLEAN,
        CLEAN.replace("age\n", "age\nm,kg,years\n"),
        "# made by a script\n# " + CLEAN.replace(",", " ") + "# the end\n",
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_saved_forms_read_like_the_clean_table(read, content):
    table = read(content)
    assert (model_input(table), table.columns) == (VALUES, NAMES)


@pytest.mark.parametrize("above", ["", "Results\n", "Run 7 of the survey\n\n", "Rows,3\n\n", "# 3 3 3\n"])
def test_a_first_row_of_data_is_kept(read, above):
    table = read(above + BODY)
    assert (model_input(table), table.columns) == (VALUES, None)


def test_zipped_table_with_text_columns(tmp_path):
    with zipfile.ZipFile(tmp_path / "panel.zip", "w") as archive:
        archive.writestr("panel.hapt", "Real A_1 1 0 1 \nReal 7_2 0 0 1 \nReal B_1 1 1 0 \n")
        archive.writestr("__MACOSX/._panel.hapt", "\0")
    table = read_table(tmp_path / "panel.zip")
    with pytest.raises(ValueError, match=r"line 1 holds 'Real'.*--drop 0,1\.$"):
        model_input(table)
    assert model_input(table, drop=["0,1"]) == [[1, 0, 1], [0, 0, 1], [1, 1, 0]]
    assert table.values.dtype == np.uint8


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("values", [np.eye(5, 4, dtype=int), np.eye(5, 2) * 9.5, np.eye(5, 12, dtype=int) * 200])
def test_pandas_numeric_header_is_not_a_row(read, values, index):
    table = read(pd.DataFrame(values).to_csv(index=index))
    assert model_input(table, drop=[0] * index) == values.tolist()


def test_years_are_a_header(read):
    table = read("country,2019,2020,2021\nPeru,3,4,1\nChad,5,6,2\n")
    assert model_input(table, drop=["country", "2020"]) == [[3, 1], [5, 2]]


def test_doubtful_header_is_asked_about_and_the_answer_remembered(read):
    content = "0,1,2\n2,0,1\n1,1,2\n"
    with pytest.raises(ValueError, match="line 1 counts from 0 to 2.*--header yes or --header no"):
        read(content)
    for header, rows in [(True, 2), (False, 3)]:
        options = Preprocessing.choose(read(content, header=header), binary_model=False).read_options
        assert read(content, **options).shape == (rows, 3)
        assert read("2,0,1\n1,1,2\n", **options).values.tolist() == [[2, 0, 1], [1, 1, 2]]


def test_doubtful_decimal_mark_is_asked_about(read):
    content = "1,234\t5\n2,500\t6\n"
    with pytest.raises(ValueError, match="line 1, '1,234' may be.*--decimal"):
        read(content)
    assert read(content, decimal=",").values.tolist() == [[1.234, 5], [2.5, 6]]
    assert read(content, decimal=".").values.tolist() == [[1234, 5], [2500, 6]]


def test_a_column_of_times_is_not_taken_for_libsvm(read):
    assert model_input(read("1.5,2,2024-01-02 12:30\n3,4,2024-01-02 12:45\n"), drop=[-1]) == [[1.5, 2], [3, 4]]


def test_booleans_and_r_row_names(read):
    table = read('"a" "b"\n"1" TRUE 0.5\n"2" FALSE 1.5\n')
    assert table.columns == ("", "a", "b")
    assert model_input(table, drop=[0]) == [[1, 0.5], [0, 1.5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n3,n/a\n5,6\n", r"line 4, column 1 \('b'\) holds 'n/a'.*--drop b"),
        ("a,b\n1,2\n3,\n5,6\n", r"line 3, column 1 \('b'\) is empty"),
        ("a,b\n1,2\n#N/A,4\n5,6\n", r"line 3, column 0 \('a'\) holds '#N/A'"),
        ("inf,2\n3,4\n5,6\n", "line 1, column 0 holds 'inf'"),
        ("oops,2\n3,4\n5,6\n", "line 1, column 0 holds 'oops'.*--header yes"),
        ("5 2 3\n4 5\n7 8 9\n7 8 9\n", "line 2 .* 3 cells but 2"),
        ("5,2,3,4\n4,5,6\n7,8,9\n7,8,9\n", "line 1 .* 3 cells but 4"),
        ("5,2\n4,5,6\n7,8\n7,8\n", "line 2 .* 2 cells but 3"),
        ("a,b\n1,75,70,5\n1,5,80,25\n", "line 1 has 2 names, but the rows below have 4"),
        ("5;2\n" * 200 + "1,5;2\n", "line 201, column 0 holds '1,5'.*--decimal ','"),
        ('a,b\n1,2\n3,"4\n', "line 3 opens a quotation"),
        ("a,b\n", "no rows of numbers"),
        ("", "no rows of numbers"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
    ],
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        model_input(read(content))


def test_blocks_join_up_with_their_line_numbers(read, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CELLS", 1)
    monkeypatch.setattr(text, "BLOCK_LINES", 4)
    content = 'a,note\n7,x\n3,x\n5,"two\n\nlines"\n\n-300,x\n9,x\n2,x\n0.5,x\n'
    assert model_input(read(content), drop="note") == [[7], [3], [5], [-300], [9], [2], [0.5]]
    with pytest.raises(ValueError, match="line 12, column 0"):
        model_input(read(content + "?,x\n"), drop="note")


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    values=arrays(np.float32, (4, 3), elements=st.floats(allow_nan=False, allow_infinity=False, width=32)),
    names=st.lists(st.text('ab é,;"\n1', max_size=4).map("x{}y".format), min_size=3, max_size=3, unique=True),
    suffix=st.sampled_from([".csv", ".tsv", ".NPY"]),
    named=st.booleans(),
)
def test_written_tables_read_back(tmp_path_factory, values, names, suffix, named):
    path = tmp_path_factory.mktemp("round_trip") / f"table{suffix}"
    write_table(path, values, names if named else None)
    table = read_table(path)
    np.testing.assert_array_equal(table.values.astype(np.float32), values)
    assert table.columns == (tuple(names) if named and suffix != ".NPY" else None)


def test_unknown_output_suffix_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\.npy, \.csv or \.tsv"):
        write_table(tmp_path / "samples.xlsx", np.eye(2))
