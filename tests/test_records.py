"""Tables with words and holes, alignments and genotypes: from their files, and through the command line."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrbm import load
from fastrbm.cli import main
from fastrbm.files import read_records, write

TABLE = pd.DataFrame(
    {
        "kind": ["cat", "dog", None, "dog, large"] * 10,
        "kilos": np.tile([4.5, 25.25, np.nan, 60.5], 10) * np.repeat(np.arange(1, 11), 4),
        "legs": pd.array([4, None, 3, 4] * 10, "Int64"),
        "zip": ["02134", "10001"] * 20,
    }
)
CSV = TABLE.to_csv(index=False)
ALIGNMENT = {"one": "AC-DEF", "two": "ACKDEW"}
VCF = """##fileformat=VCFv4.2
##contig=<ID=1>
##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">
#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT ann bob cy
1 10 . A G . . . GT 0/0 0|1 1/1
1 20 . C T,G . . . GT ./. 1/2 0
""".replace(" ", "\t")


def cells(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line, fails=False):
        assert main(line.split() + ["--quiet", "--epochs", "3", "--hidden", "4"] * line.startswith("train")) == fails
        return capsys.readouterr()[fails]

    return command


SAVED = {
    "plain": CSV.encode(),
    "Windows": b"\xef\xbb\xbf" + CSV.replace("\n", "\r\n").encode(),
    "semicolons and decimal commas": TABLE.to_csv(index=False, sep=";", decimal=",").encode(),
    "tabs and NA": TABLE.to_csv(index=False, sep="\t", na_rep="NA").encode(),
    "a title and blank lines": f"Animals\n\n{CSV}\n,,,\n".encode(),
    "gzip": gzip.compress(CSV.encode()),
}


@pytest.mark.parametrize("way", [*SAVED, "parquet", "excel"])
def test_a_table_is_the_same_however_it_was_saved(way, tmp_path):
    path = tmp_path / ("table.xlsx" if way == "excel" else "table")
    if way in SAVED:
        path.write_bytes(SAVED[way])
    else:
        getattr(TABLE, f"to_{way}")(path, index=False)
    assert cells(read_records(path).data) == cells(TABLE)


def test_no_row_vanishes_whatever_its_holes(tmp_path):
    (tmp_path / "table").write_text("kind,size,kilos\ncat,small,\n,,\ndog,,\n" + "dog,big,3.5\n" * 5)
    assert cells(read_records(tmp_path / "table").data)["kind"] == ["cat", None, *["dog"] * 6]


@pytest.mark.parametrize(
    "text",
    [
        ">one\nAC-\nDEF\n>two\nACKDEW",
        ";note\n>one\r\nAC-DEF\r\n\r\n>two\r\nACKDEW\r\n",
        ">one\rAC-DEF\r>two\rACKDEW\r",
        ">one\nAC-..DEF\n>two\nACKyyDEW\n",
        "#A3M#\n>ss_pred\nCCHHHC\n>one\nAC-DEF\n>two\nACKyyDEW\n",
        "# STOCKHOLM 1.0\n#=GF ID test\none AC-..D\ntwo ACKyyD\n\none EF\ntwo EW\n//\n",
    ],
    ids=["fasta", "windows", "old mac", "a2m", "a3m", "stockholm"],
)
def test_an_alignment_is_the_same_in_every_format(text, tmp_path):
    (tmp_path / "family").write_bytes(text.encode())
    assert read_records(tmp_path / "family").data.to_dict() == ALIGNMENT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (">one\nACDE\n>two\nACD\n", "'two' has 3 letters, where 'one' has 4"),
        (">one\nacde\n>two\nacd\n", "'two' has 3 letters"),
        (CSV + "cat,1\n", "line 42: it has 2 cells"),
        (VCF + "1\t30\n", "VCF cannot be read"),
        ("kind,kilos\ncat,4\ndog,9\nTotal,13\n", "last row is marked 'Total'"),
        ("", "no rows"),
    ],
)
def test_a_bad_file_gets_its_cause(text, message, tmp_path):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_records(tmp_path / "bad")


def test_genotypes_count_the_other_alleles(tmp_path):
    (tmp_path / "people.vcf").write_text(VCF)
    people = read_records(tmp_path / "people.vcf").data
    assert list(people.index) == ["ann", "bob", "cy"]
    assert cells(people) == {"1:10:A:G": [0, 1, 2], "1:20:C:T,G": [None, 2, 0]}


@given(
    st.lists(
        st.text("=+-@'a ", min_size=1, max_size=4).map(lambda word: word + "x"), min_size=2, max_size=2, unique=True
    )
)
def test_text_stays_text_and_reads_back(tmp_path_factory, words):
    frame = pd.DataFrame({words[0].strip(): [word.strip() for word in words] * 2, "n": [-1, 2, 3, 4]})
    path = tmp_path_factory.mktemp("words") / "words.csv"
    write.write_frame(path, frame)
    assert not any(line.lstrip('"')[0] in "=+-@" for line in path.read_text().splitlines())
    assert cells(read_records(path).data) == cells(frame)


def test_a_failed_write_leaves_the_previous_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "out.csv").write_text("before")
    monkeypatch.setattr("os.fsync", full)
    for attempt in (lambda path: write.write_frame(path, TABLE), lambda path: write.write_table(path, np.eye(3))):
        with pytest.raises(OSError, match="No space"):
            attempt(tmp_path / "out.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["before"]


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}, {"header": False}], ids=str)
def test_impute_fills_a_table_and_leaves_every_other_cell_as_it_was(run, tmp_path, style):
    text = TABLE.assign(name=[f"no. {n}" for n in range(40)]).to_csv(index=False, float_format="%.3f", **style)
    (tmp_path / "table.csv").write_text(text)
    assert "model: mixed" in run("train table.csv -o model --drop 4")
    assert json.loads(run("impute model table.csv -o filled.csv --json"))["filled"] == 30
    before, after = (
        pd.read_csv(name, sep=style.get("sep", ","), header=None, dtype=str) for name in ("table.csv", "filled.csv")
    )
    assert after.notna().all(axis=None) and after.mask(before.isna()).equals(before)
    assert read_records("filled.csv").data.iloc[:, 1].dtype == float


def test_every_command_takes_a_mixed_model_and_agrees_with_python(run, tmp_path):
    (tmp_path / "table.csv").write_text(CSV)
    run("train table.csv -o model --gaussian legs")
    model = load("model")
    assert model.kinds_ == {"kind": "categorical", "kilos": "gaussian", "legs": "gaussian", "zip": "binary"}
    assert json.loads(run("score model table.csv -o scores.csv --json"))["score"] == pytest.approx(model.score(TABLE))
    np.testing.assert_allclose(pd.read_csv("scores.csv").log_likelihood, model.log_likelihood(TABLE), rtol=1e-6)
    np.testing.assert_allclose(json.loads(run("transform model table.csv --json"))["values"], model.transform(TABLE))
    assert {line.split(",")[-1] for line in run("sample model --given zip=02134").splitlines()} == {"zip", "02134"}
    assert "pair correlation" in run("compare model table.csv -n 50") and "gaussian: 2" in run("info model")
    assert "couplings.png" in run("plot model -o pictures")
    assert main(["train", "table.csv", "-o", "model", "--resume", "--quiet"]) == 0


def test_a_family_goes_from_fasta_to_fasta(run, tmp_path):
    (tmp_path / "family.fasta").write_text(">one\nAC-DEFGHIK\n>two\nACKDEWGHIX\n")
    assert "alphabet: -ACDEFGHIKLMNPQRSTVWY" in run("train family.fasta -o model")
    run("sample model -n 3 --given 0=W -o new.fasta")
    assert [sequence[0] for sequence in read_records("new.fasta").data] == ["W"] * 3
    filled = run("impute model family.fasta")
    assert filled.startswith(">one\nAC-DEFGHIK\n>two\nACKDEWGHI") and "X" not in filled
    assert ".fasta" in run("sample model -o new.csv", fails=True)


def test_samples_of_genotypes_hold_heterozygotes(run, tmp_path):
    np.savetxt("genotypes.txt", np.random.default_rng(0).binomial(2, 0.5, (200, 6)), "%d")
    run("train genotypes.txt -o model")
    run("sample model -n 500 -o new.csv --seed 0")
    np.testing.assert_allclose(
        np.bincount(np.loadtxt("new.csv", int, delimiter=",").ravel()) / 3000, [0.25, 0.5, 0.25], atol=0.07
    )
    (tmp_path / "people.vcf").write_text(VCF)
    run("train people.vcf -o model --force")
    assert run("impute model people.vcf").splitlines()[2] == "bob,1,2"


def test_a_slip_among_numbers_does_not_make_them_categories(run, tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n" + "0,1\n1,0\n" * 20 + "l,0\n")
    assert "Column 'a' holds 'l' among its numbers" in run("train table.csv -o model", fails=True)
    assert "categorical: 1" in run("train table.csv -o model --categorical a")
