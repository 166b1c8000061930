"""The second stage after pretraining: backpropagation through a plain network, as a thin layer over torch.optim."""

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from fastrbm.data.checks import check_values
from fastrbm.data.feed import Feed, make_resident
from fastrbm.data.shuffle import Batching
from fastrbm.data.sources import open_source, tensor_source
from fastrbm.errors import DivergenceError, check_count, check_number
from fastrbm.runtime.arrays import as_tensor, is_foreign
from fastrbm.runtime.pacing import paced
from fastrbm.runtime.seeds import seed_from

Network = TypeVar("Network", bound=nn.Module)
_STEPS_BETWEEN_WAITS = 8


def encode_labels(labels: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's place among them."""
    labels = np.asarray(as_tensor(labels).cpu() if isinstance(labels, torch.Tensor) or is_foreign(labels) else labels)
    if labels.shape != (rows,) or (labels != labels).any():
        raise ValueError(
            f"A classifier needs one label for each of the {rows} rows, none of them NaN; y has shape {labels.shape}."
        )
    return np.unique(labels, return_inverse=True)


def zero_head(inputs: int, classes: int, device: torch.device) -> nn.Linear:
    """Starts at zero, so that its first gradients do not scramble the pretrained layers."""
    head = nn.utils.skip_init(nn.Linear, inputs, classes, device=device)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


def train(
    network: Network,
    X: Any,
    labels: np.ndarray | None = None,
    *,
    n_iter: int = 10,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    optimizer: Callable[[Iterable[nn.Parameter], float], torch.optim.Optimizer] | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Network:
    """Trains in place: on cross-entropy if there are class numbers in `labels`, else to reconstruct X.

    `optimizer` is called with the parameters and the rate, and defaults to Adam. The rate warms up over the first
    twentieth of the steps and then falls linearly to 0. The network gains `history_`, its mean loss in each epoch.
    """
    check_count("n_iter", n_iter)
    check_count("batch_size", batch_size)
    check_number("learning_rate", learning_rate, "(0, inf)")
    first = next(network.parameters())
    sources = [make_resident(open_source(X), first.device)]
    if sources[0].width != first.shape[-1]:
        raise ValueError(f"X has {sources[0].width} features, but the network takes {first.shape[-1]}.")
    for rows, chunk in sources[0].chunks(first.device):
        check_values(chunk, rows.start, "X", unit_interval=False)
    if labels is not None:
        sources.append(tensor_source(torch.tensor(labels, device=first.device)[:, None]))
    batching = Batching(sources[0].rows, math.ceil(sources[0].rows / batch_size))
    parameters, total = network.parameters(), n_iter * batching.steps
    solver = (
        optimizer(parameters, learning_rate) if optimizer else torch.optim.Adam(parameters, learning_rate, fused=True)
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(solver, lambda step: min(20 * (step + 1) / total, 1 - step / total))
    losses = []
    with closing(Feed(sources, batching, first.device, (seed_from(random_state),))) as feed, torch.enable_grad():
        for epoch in tqdm(range(n_iter), "fine-tuning", unit=" epochs", disable=not verbose):
            epoch_loss = first.new_zeros(())
            for step in paced(range(batching.steps), first.device, every=_STEPS_BETWEEN_WAITS):
                data, order, _ = feed.segment(epoch, step, 1)
                inputs = data[0][order].to(first.dtype)
                if labels is None:
                    loss = nn.functional.mse_loss(network(inputs), inputs, reduction="sum") / len(inputs)
                else:
                    loss = nn.functional.cross_entropy(network(inputs), data[1][order, 0])
                solver.zero_grad()
                loss.backward()
                solver.step()
                schedule.step()
                torch.clear_autocast_cache()  # or under the caller's autocast, every step would see the first weights
                epoch_loss += loss.detach()
            losses.append(float(epoch_loss) / batching.steps)
            if not math.isfinite(losses[-1]):
                raise DivergenceError(f"Fine-tuning turned non-finite in epoch {epoch + 1}. Lower learning_rate.")
    network.history_ = {"loss": losses}  # type: ignore[assignment]
    return network
