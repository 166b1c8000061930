import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluRBM, compare, load
from fastrbm.cli import main
from fastrbm.storage import container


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


BITS = (np.random.default_rng(0).random((120, 8)) < np.linspace(0.2, 0.8, 8)).astype(np.uint8)
WEIGHTS = np.where(BITS[:, 0], 9.5, 0.25)
SETTINGS = "--learning-rate 0.2 --sweeps 2 --chains 7 --temperatures 3 --beta 0.5 --l1 0.002 --l2 0.01"
PARAMETERS = {
    "learning_rate": 0.2,
    "gibbs_steps": 2,
    "n_chains": 7,
    "n_temperatures": 3,
    "beta": 0.5,
    "l1": 0.002,
    "l2": 0.01,
}
SHORT = "--epochs 4 --batch-size 30 --seed 0 --quiet"


@pytest.fixture
def bits(tmp_path):
    frame = pd.DataFrame(BITS).add_prefix("site_")
    frame.to_csv(tmp_path / "bits.csv", index=False)
    frame.insert(3, "weight", WEIGHTS)
    frame.to_csv(tmp_path / "weighted.csv", index=False)
    frame["weight"].to_csv(tmp_path / "weights.csv", index=False)
    return frame


def same_model(first, second):
    return np.array_equal(first.transform(BITS), second.transform(BITS))


def interrupt(run, line, monkeypatch):
    """Leaves the run's first checkpoint."""
    write = container.write

    def write_and_stop(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(container, "write", write_and_stop)
        run(f"{line} --checkpoint-seconds 0", 130)


@pytest.mark.parametrize("widths", [[4], [4, 3]])
@pytest.mark.parametrize("data", ["weighted.csv --weights weight", "bits.csv --weights-file weights.csv"])
def test_settings_and_weights_give_the_model_that_python_gives(run, bits, widths, data):
    run(f"train {data} --hidden {','.join(map(str, widths))} {SHORT} {SETTINGS} -o model")
    layers = [BernoulliRBM(width, **PARAMETERS) for width in widths]
    expected = layers[0] if len(layers) == 1 else DeepBeliefNetwork(layers)
    expected.set_params(n_iter=4, batch_size=30, random_state=0)
    assert same_model(load("model"), expected.fit(BITS, sample_weight=WEIGHTS))
    assert not same_model(load("model"), expected.fit(BITS))
    report = run("info model --json")
    assert (report["sweeps"], report["l2"], report["dropped"], report["weights"]) == (2, 0.01, [], data.split()[-1])
    for later in ("bits.csv", "weighted.csv"):
        features = run(f"transform model {later} --json")["values"]
        np.testing.assert_allclose(features, load("model").transform(BITS), atol=1e-6)


def test_a_relu_model_takes_weights_but_not_bernoulli_settings(run, bits, table):
    assert "or mixed model takes --sweeps, --l1" in run("train bits.csv --model relu --l1 0 --sweeps 2 -o m", 1)
    assert "--model bernoulli" in run("train digits.csv --drop label --learning-rate 0.1 -o m", 1)
    run(f"train weighted.csv --weights 3 --model relu --hidden 4 {SHORT} -o m")
    assert same_model(load("m"), ReluRBM(4, n_iter=4, batch_size=30, random_state=0).fit(BITS, sample_weight=WEIGHTS))
    assert "holds a ReLU one" in run("train weighted.csv --resume --chains 4 -o m", 1)


@pytest.mark.parametrize("option", ["--learning-rate 0", "--sweeps 0", "--chains -1", "--beta 2", "--l1 nan"])
def test_an_impossible_setting_is_refused_by_its_own_name_before_any_reading(run, option):
    assert f"{option.split()[0]} must be" in run(f"train missing.csv {option} -o model", 1)


def test_later_files_without_names_need_not_have_the_weights(run):
    numbers = np.arange(len(BITS))
    np.save("all.npy", np.c_[numbers, BITS[:, :2], WEIGHTS, BITS[:, 2:]])
    np.save("numbered.npy", np.c_[numbers, BITS])
    np.save("bits.npy", BITS)
    run(f"train all.npy --drop 0 --weights 3 --hidden 4 {SHORT} -o model")
    for name, weighted in (("all", True), ("numbered", False), ("bits", False)):
        features = run(f"transform model {name}.npy --json")["values"]
        np.testing.assert_allclose(features, load("model").transform(BITS), atol=1e-6)
        assert run(f"compare model {name}.npy -n 20 --json")["weighted"] == weighted


def test_bad_weights_are_refused(run, bits):
    np.save("short.npy", WEIGHTS[1:])
    np.save("negative.npy", np.where(np.arange(120) == 7, -2, WEIGHTS))
    np.save("zero.npy", 0 * WEIGHTS)
    bits.assign(weight=np.where(np.arange(120) == 7, np.nan, WEIGHTS)).to_csv("gap.csv", index=False)
    for arguments, message in {
        "bits.csv --weights weights.csv": "pass --weights-file",
        "weighted.csv --weights 2-3": "takes one column",
        "weighted.csv --weights weight --keep weight": "both --weights and --keep",
        "weights.csv --weights weight": "no column is left",
        "gap.csv --weights weight": "line 9, column 3 ('weight') is empty",
        "bits.csv --weights-file short.npy": "each of the 120 rows",
        "bits.csv --weights-file bits.csv": "8 column(s)",
        "bits.csv --weights-file negative.npy": "-2 in row 7",
        "bits.csv --weights-file zero.npy": "all 0",
    }.items():
        assert message in run(f"train {arguments} -o model", 1)
    assert "input of this command" in run("train bits.csv --weights-file weights.csv -o weights.csv --force", 1)
    with pytest.raises(SystemExit, match="2"):
        run("train weighted.csv --weights weight --weights-file weights.csv -o model")
    assert not Path("model").exists()


@pytest.mark.parametrize("hidden", ["4", "4,3"])
@pytest.mark.parametrize(
    ("data", "least"),
    [("weighted.csv --weights weight", "weighted.csv"), ("bits.csv --weights-file weights.csv",) * 2],
)
def test_a_weighted_run_resumes_bit_for_bit(run, bits, monkeypatch, hidden, data, least):
    train = f"train {data} --hidden {hidden} {SHORT} {SETTINGS}"
    run(f"{train} -o unbroken")
    interrupt(run, f"{train} -o first", monkeypatch)
    assert not run("info first --json")["finished"]
    shutil.copy("first", "second")
    run(f"{train} -o first --resume")
    run(f"train {least} -o second --resume")
    assert same_model(load("first"), load("unbroken")) and same_model(load("second"), load("unbroken"))


def test_resuming_refuses_other_settings_and_weights(run, bits, monkeypatch):
    interrupt(run, f"train weighted.csv --weights weight --hidden 4,3 {SHORT} {SETTINGS} -o column", monkeypatch)
    interrupt(run, f"train bits.csv --weights-file weights.csv --hidden 4 {SHORT} -o file", monkeypatch)
    interrupt(run, f"train bits.csv --hidden 4 {SHORT} -o plain", monkeypatch)
    for option, value in zip(SETTINGS.split()[::2], SETTINGS.split()[1::2], strict=True):
        assert f"started with {option} {value};" in run(f"train weighted.csv --resume {option} 1 -o column", 1)
    np.save("other.npy", WEIGHTS[::-1])
    for arguments, message in {
        "weighted.csv --weights site_0 -o column": "started with --weights weight;",
        "weighted.csv --weights-file weights.csv -o column": "started with --weights weight;",
        "bits.csv -o column": "bits.csv lacks that column",
        "bits.csv -o file": "pass that option again",
        "bits.csv --weights-file other.npy -o file": "same weights",
        "bits.csv --weights-file weights.csv -o plain": "no row weights",
        "weighted.csv --weights weight -o plain": "no row weights",
        "bits.csv --l1 0.1 -o plain": "started with --l1 0.0;",
    }.items():
        assert message in run(f"train {arguments} --resume", 1)


@pytest.mark.parametrize("name", ["bernoulli_ladder", "bernoulli_schedule", "stack_first_layer"])
def test_a_run_of_the_first_release_resumes(run, name):
    data = (np.random.default_rng(0).random((90, 20)) < 0.5).astype(np.float32)
    np.save("data.npy", data)
    shutil.copy(Path(__file__).with_name("format_1") / f"{name}.safetensors", "model")
    assert run("info model --json")["weights"] is None
    expected = load("model").resume(data).transform(data)
    assert run("train data.npy --resume -o model --json")["finished"]
    np.testing.assert_array_equal(load("model").transform(data), expected)


@pytest.mark.parametrize("hidden", ["4", "4,3"])
def test_compare_applies_the_preprocessing_and_gives_pythons_figures(run, hidden):
    pd.DataFrame(2 * BITS.astype(int) - 1).add_prefix("spin_").assign(label=1).to_csv("spins.csv", index=False)
    run(f"train spins.csv --drop label --hidden {hidden} {SHORT} -o model")
    report = run("compare model spins.csv -n 200 --seed 3 --json")
    expected = compare(load("model").sample(200, random_state=3), BITS, random_state=3)
    assert report == {"samples": 200, "rows": 120, "weighted": False, "seed": 3, "binary": True, **expected.to_dict()}
    assert str(expected) in run("compare model spins.csv -n 200 --seed 3")


def test_compare_uses_the_weights_or_says_that_it_lacks_them(run, bits, capsys):
    run(f"train weighted.csv --weights weight --hidden 4 {SHORT} -o model")
    weighted = run("compare model weighted.csv --seed 0 --json")
    assert weighted == run("compare model bits.csv --weights-file weights.csv --seed 0 --json")
    assert main(["compare", "model", "bits.csv", "--seed", "0", "--json"]) == 0
    output = capsys.readouterr()
    assert "each row counts once" in output.err
    assert json.loads(output.out)["frequency_gap"]["value"] > 0.5 > 0.25 > weighted["frequency_gap"]["value"]


def test_compare_draws_a_picture_and_refuses_what_it_cannot_do(run, bits, table):
    run(f"train bits.csv --hidden 4 {SHORT} -o model")
    bits[:1].to_csv("one.csv", index=False)
    assert run("compare model one.csv -n 1 -o picture.png --json")["pair_correlation"]["value"] is None
    assert imread("picture.png").std() > 0.05
    assert "--force" in run("compare model bits.csv -o picture.png", 1)
    assert ".svg" in run("compare model bits.csv -o picture.csv", 1)
    assert "-n must be" in run("compare model bits.csv -n 0", 1)
    assert "needs the columns" in run("compare model digits.csv", 1)
    run(f"train bits.csv --model relu --hidden 4 {SHORT} -o relu")
    assert "deterministic" in run("compare relu bits.csv", 1)
    BernoulliRBM(4, n_iter=1).fit(BITS).save("from_python")
    np.save("bytes.npy", BITS * 255)
    assert "outside 0 to 1" in run("compare from_python bytes.npy", 1)
