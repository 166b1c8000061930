import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from fastrbm import ReluRBM, load
from fastrbm.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        capsys.readouterr()
        assert main(line.split()) == status, capsys.readouterr().err
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in line else output.out

    return command


@pytest.fixture
def table(tmp_path, digits):
    frame = pd.DataFrame((digits[:300] * 16).astype(int)).add_prefix("pixel_").assign(label=np.arange(300) % 10)
    frame.to_csv(tmp_path / "digits.csv", index=False)
    return frame


def test_help_imports_nothing_heavy():
    code = "import sys, fastrbm.cli; fastrbm.cli.build_parser().format_help(); print(*sys.modules)"
    assert not {"torch", "numpy", "sklearn"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_preprocessing_is_stored_and_applied_again(run, table):
    train = "train digits.csv --hidden 8 --epochs 3 --seed 0 -o model"
    assert "--drop label" in run(train, 1)
    assert run(f"{train} --drop label --scale 16 --json")["hidden"] == [8]
    table[table.columns[-2::-1]].to_csv("later.tsv", sep="\t", index=False)
    run("transform model later.tsv -o features.npy")
    pixels = table.drop(columns="label").to_numpy(np.float32) / 16
    expected = ReluRBM(8, n_iter=3, random_state=0).fit(pixels)
    np.testing.assert_allclose(np.load("features.npy"), expected.transform(pixels), atol=1e-5)
    assert run("score model digits.csv --json")["score"] == pytest.approx(expected.score(pixels), rel=1e-4)
    assert run("info model --json")["dropped"] == ["label"]
    assert run("transform model digits.csv").splitlines()[0].startswith("hidden_0,hidden_1")
    assert "other preprocessing" in run(f"{train} --resume --drop label --scale 3", 1)
    assert load("model").fit(pixels[:, :9]).preprocessing is None
    assert "deterministic" in run("sample model", 1)


@pytest.mark.parametrize("hidden", ["6", "6,4"])
def test_spins_train_as_binary_and_are_sampled_as_spins(run, hidden):
    spins = np.where(np.random.default_rng(0).random((200, 4, 4)) < 0.9, 1, -1)
    np.save("spins.npy", spins)
    assert run(f"train spins.npy --hidden {hidden} --epochs 20 --seed 0 -o model --json")["model"] == "bernoulli"
    samples = np.array(run("sample model -n 500 --seed 0 --json")["values"])
    assert set(np.unique(samples)) == {-1, 1} and samples.mean() == pytest.approx(spins.mean(), abs=0.05)


def test_nothing_is_overwritten_unless_asked(run, table):
    train = "train digits.csv --drop label --binarize 8 --hidden 4 --epochs 1 -o"
    run(f"{train} model --seed 0")
    before = load("model").components_
    assert "--force" in run(f"{train} model", 1)
    assert "input of this command" in run(f"{train} digits.csv --force", 1)
    assert "cannot change" in run(f"{train} model --resume --hidden 5", 1)
    assert "n_components" in run(f"{train} model --force --hidden 0", 1)
    np.testing.assert_array_equal(load("model").components_, before)
    run(f"{train} model --force --seed 1")
    assert not np.array_equal(load("model").components_, before)
    report = run("score model digits.csv --json")
    assert report["exact"] and report["interval"] == pytest.approx([report["log_likelihood"]] * 2)


def test_failures_name_their_cause(run, table):
    assert "missing.csv" in run("train missing.csv -o model", 1)
    assert "not a fastrbm model" in run("score digits.csv digits.csv", 1)
    assert "Cannot write" in run("train digits.csv -o nowhere/model", 1)
    assert "CUDA" in run("info --device cuda:99", 1)


def test_plot_draws_every_picture(run, table):
    run("train digits.csv --drop label --binarize 8 --hidden 4 --epochs 3 -o model")
    pictures = (
        run("plot model digits.csv -o pictures --json")["pictures"] + run("plot model -o all.png --json")["pictures"]
    )
    assert len(pictures) == 5 and all(imread(path).std() > 0.05 for path in pictures)


def test_the_demo_beats_its_baselines(run):
    report = run("demo --json")
    assert report["relu_held_out_error"] < 0.05 * report["error_of_predicting_the_mean"]
    assert report["bernoulli_held_out_log_likelihood"] > report["log_likelihood_of_independent_pixels"] + 6
    assert all(imread(path).std() > 0.05 for path in report["pictures"])
    assert report["route"].partition("/")[0] in run("info --json")["route"]
