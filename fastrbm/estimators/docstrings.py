"""Text that several estimators' docstrings have in common, so that each is whole in help()."""

from collections.abc import Callable
from textwrap import indent
from typing import TypeVar

Documented = TypeVar("Documented", bound=Callable)

_SHARED = {
    "{settings of every estimator}": """\
batch_size: Rows in a step; "auto" goes by the data's size. An epoch is cut into near-equal batches.
n_iter: Epochs. A number runs exactly that many; "auto" goes by the data's size, and may stop early.
random_state: A seed, a NumPy generator or None. One seed gives one result on one kind of device and route.
verbose: Whether to show a progress bar.
device: "auto" (a GPU if there is one), "cpu", "cuda" or "cuda:N".
precision: "auto" allows 16-bit operands, with fp32 weights and sums. "highest" is fp32 throughout.
distributed: Whether to train on all ranks of a torchrun job.""",
    "{validation_fraction}": """\
validation_fraction: The share of rows, up to 0.5, that is held out to find the best parameters.""",
    "{settings of persistent chains}": """\
n_components: Hidden units.
learning_rate: "auto"; a number; or a function of the fraction of training done. The first two decay
    linearly, to 0 or with averaging to a half.
beta: The weight of the newest chain statistic in its running average, as a number or such a function.
n_chains: Persistent chains, whatever the batch size.
gibbs_steps: Sweeps for each update. "auto" is 5 with the automatic rate, and 1 with your own.
n_temperatures: Above 1, the chains use parallel tempering with this many rungs.
jumps: Whether chains jump between modes, so that each mode gets its share. The weights then start from the
    data, and a fit ends by balancing the modes. "auto": with the automatic rate and no tempering.
l1, l2: Priors on the weights. L1 is a soft threshold, so weights become exactly 0. With the automatic rate
    and no L1, "auto" turns L2 on if validation shows that the rows are being learnt by heart.
centered: Whether the gradient is centred.
averaging: Whether the model is a running average of the parameters. "auto": with the automatic rate and no L1.
chain_statistic: "mean" uses the chains' hidden probabilities, and "sample" their states, as the paper does.
validation_fraction: The share of rows, up to 0.5, that is held out to find the best parameters.
    "auto" holds out a tenth of a long fit's rows, which rejoin before its end.""",
    "{fitted attributes}": """\
components_: (hidden, features): the weights, in the data's units.
intercept_hidden_, intercept_visible_: (hidden,) and (features,): the biases.
history_, n_iter_, diagnostics_, route_: How training went.""",
    "{training data}": """\
X: (rows, features): an array or tensor of any library, a data frame, a sparse matrix, a memory map, an HDF5
    data set, or a PyTorch Dataset or DataLoader. It is never modified.
y: A ReluLayer's targets, (rows,) or (rows, outputs). Other models ignore it.
sample_weight: (rows,): rows are drawn in proportion to it.""",
    "{validation and checkpoints}": """\
validation: Rows to score along the way, so as to end with the best parameters. A ReluLayer takes (X, y).
checkpoint: A model file to write from time to time, on Ctrl-C or SIGTERM, and at the end.
checkpoint_seconds: How often to write it.""",
    "{anchors}": """\
anchors: Rows of data, which show where modes may be to a model that has no training chains. The modes that
    they lead to serve later calls too, while the parameters stay the same.""",
    "{fine-tuning options}": """\
options: `n_iter` (10), `batch_size` (128), `learning_rate` (0.001), `random_state`, `verbose`, and `optimizer`,
    a function of the parameters and the rate that defaults to Adam.""",
}


def with_shared_text(documented: Documented) -> Documented:
    """Replaces each line of the docstring that is a key above."""
    lines = (documented.__doc__ or "").split("\n")
    documented.__doc__ = "\n".join(
        indent(_SHARED[line.strip()], line[: line.index("{")]) if line.strip() in _SHARED else line for line in lines
    )
    return documented
