"""The commands and their options."""

import argparse
from typing import Any, NamedTuple

import fastrbm


class Setting(NamedTuple):
    """An option of `train` that sets a parameter of BernoulliRBM."""

    parameter: str
    interval: str | None  # None for a count
    help: str


BERNOULLI_SETTINGS = {
    "learning_rate": Setting("learning_rate", "(0, inf)", "at the start; it then decays (default: chosen for you)"),
    "sweeps": Setting("gibbs_steps", None, "Gibbs sweeps for each update (5, or 1 with --learning-rate)"),
    "chains": Setting("n_chains", None, "persistent chains (default: chosen from the batch size)"),
    "temperatures": Setting("n_temperatures", None, "above 1, the rungs of parallel tempering (1)"),
    "beta": Setting("beta", "(0, 1]", "the weight of the newest chain statistic in its running average (1)"),
    "l1": Setting("l1", "[0, inf)", "a prior that makes small weights exactly 0 (0)"),
    "l2": Setting("l2", "[0, inf)", "a prior that shrinks the weights (default: only if the model begins to overfit)"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _widths(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes widths such as 500 or 500,250, not {text!r}") from None


def _shape(text: str) -> tuple[int, int, int]:
    try:
        rows, visible, hidden = map(int, text.lower().replace("×", "x").split("x"))
    except ValueError:
        rows = visible = hidden = 0
    if min(rows, visible, hidden) < 1:
        raise argparse.ArgumentTypeError(f"takes rows, visible and hidden units, such as 128x784x500, not {text!r}")
    return rows, visible, hidden


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastrbm", description=fastrbm.__doc__)
    parser.add_argument("--version", action="version", version=f"fastrbm {fastrbm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
        sub.add_argument("--json", action="store_true", help="print the result as one JSON object")
        return sub

    def reads_data(sub: argparse.ArgumentParser, optional: bool = False) -> Any:
        formats = "text table, Parquet, Excel, FASTA, A2M, A3M, Stockholm, VCF, .npy, .npz, IDX, HDF5, MATLAB or LIBSVM"
        sub.add_argument("file", metavar="FILE", nargs="?" if optional else None, help=f"an example a row: {formats}")
        group = sub.add_argument_group("reading the file")
        group.add_argument("--variable", metavar="NAME", help="which array or sheet, in a file that has several")
        group.add_argument("--header", choices=("yes", "no"), help="whether a text table's first row names the columns")
        group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="a text table's decimal mark: . or ,")
        return group

    def reads_model(sub: argparse.ArgumentParser, optional: bool = False) -> argparse.ArgumentParser:
        sub.add_argument("model_file", metavar="MODEL", nargs="?" if optional else None, help="a file from `train`")
        return sub

    def writes(sub: argparse.ArgumentParser, what: str, required: bool = False) -> None:
        sub.add_argument("-o", "--output", metavar="PATH", required=required, help=what)
        sub.add_argument("--force", "--overwrite", action="store_true", help="replace what is already there")

    def reads_weights(group: Any) -> None:
        group.add_argument("--weights-file", metavar="FILE", help="one column, with a weight for each row")

    def draws_samples(sub: argparse.ArgumentParser, count: int) -> None:
        sub.add_argument(
            "-n", "--n-samples", "--count", type=int, default=count, metavar="N", help=f"how many samples ({count})"
        )
        sub.add_argument("--seed", type=int, metavar="N", help="one seed gives one result")

    train = command("train", "Train a model on a file.")
    reading = reads_data(train)
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    reading.add_argument("--drop", **columns, help="columns to leave out: names, positions from 0, or ranges")
    reading.add_argument("--keep", **columns, help="learn from these although they look like labels")
    reading.add_argument("--categorical", **columns, help="for a mixed model: these are categories, even if numbers")
    reading.add_argument(
        "--gaussian", **columns, help="for a mixed model: these are measurements, even if few and whole"
    )
    reading.add_argument("--scale", metavar="HOW", help="minmax, standard, or a number to divide by")
    reading.add_argument("--binarize", type=float, metavar="T", help="1 above this threshold, else 0")
    reading.add_argument("--width", type=int, metavar="N", help="a LIBSVM file's columns, if later files use more")
    weights = reading.add_mutually_exclusive_group()
    weights.add_argument("--weights", metavar="COLUMN", help="a column of row weights, which is then not a feature")
    reads_weights(weights)
    train.add_argument(
        "--model",
        choices=("relu", "bernoulli", "mixed"),
        help="default: bernoulli for 0/1 or ±1; mixed for words, holes, sequences or 0/1/2; else relu",
    )
    train.add_argument("--hidden", type=_widths, metavar="N[,N...]", help="hidden units (256); several make a stack")
    train.add_argument("--epochs", type=int, metavar="N", help="default: chosen from the data's size")
    train.add_argument("--batch-size", type=int, metavar="N", help="default: chosen from the data's size")
    train.add_argument("--seed", type=int, metavar="N", help="one seed gives one result")
    writes(train, "the model file, which is also the checkpoint", required=True)
    train.add_argument("--resume", action="store_true", help="finish the interrupted run in the model file")
    train.add_argument("--checkpoint-seconds", type=float, default=60, metavar="S", help="how often to save (60)")
    train.add_argument("--quiet", action="store_true", help="no progress bar")
    bernoulli = train.add_argument_group("a Bernoulli or mixed model, or every layer of a Bernoulli stack")
    for name, setting in BERNOULLI_SETTINGS.items():
        kind, metavar = (float, "X") if setting.interval else (int, "N")
        bernoulli.add_argument(flag(name), type=kind, metavar=metavar, help=setting.help)

    table = ".npy, .csv or .tsv; without it, CSV goes to standard output"
    transform = reads_model(command("transform", "Compute a file's hidden features."))
    reads_data(transform)
    writes(transform, table)

    sample = reads_model(command("sample", "Draw examples from a Bernoulli or mixed model."))
    draws_samples(sample, 100)
    pairs: dict[str, Any] = columns | {"metavar": "COLUMN=VALUE"}
    sample.add_argument("--given", **pairs, help="values that a mixed model's samples all have")
    rows = ".csv, .tsv, .parquet, or for sequences .fasta; without it, they go to standard output"
    writes(sample, f".npy from a Bernoulli model, {rows}")

    impute = reads_model(command("impute", "Fill a file's missing cells, and leave the others as they are."))
    reads_data(impute)
    impute.add_argument("--draw", action="store_true", help="a sample, in place of the mean or the likeliest category")
    impute.add_argument("--seed", type=int, metavar="N", help="one seed gives one result")
    writes(impute, rows)

    compare = reads_model(command("compare", "Compare a model's samples with a file's rows."))
    reads_weights(reads_data(compare))
    draws_samples(compare, 1000)
    writes(compare, "a picture of the comparison (.png, .pdf or .svg)")

    score = reads_model(command("score", "Measure a model on a file: log-likelihood or reconstruction error."))
    reads_data(score)
    writes(score, "a mixed model's log-likelihood of each row: .csv, .tsv or .parquet")

    plot = reads_model(command("plot", "Draw filters, training curves, samples and, given a file, reconstructions."))
    reads_data(plot, optional=True)
    writes(plot, "one picture (.png, .pdf or .svg), or a folder for one each", required=True)

    info = command("info", "Show versions, the device, and which routes serve and why; or describe a model.")
    reads_model(info, optional=True)

    check = command("check", "Check and time every route on this device, beside torch.compile.")
    check.add_argument("--shape", type=_shape, action="append", metavar="ROWSxVxH", help="in place of the usual ones")
    check.add_argument("--seconds", type=float, default=270, metavar="S", help="about how long it may take (270)")
    writes(check, "a JSON file of the results")

    demo = command("demo", "Train both models on scikit-learn's digits.")
    demo.add_argument(
        "-o", "--output", metavar="FOLDER", default="fastrbm-demo", help="for the pictures (fastrbm-demo)"
    )
    return parser
