"""The kernels as operators for your own training loop; docs/backend.md is their manual.

They take PyTorch, CuPy, NumPy or JAX arrays, update state in place, and return it in the kind that came in. JAX arrays
are never written: use the returned ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrbm.arrays import as_kind_of, as_tensor, as_writable, hold_until_read
from fastrbm.errors import check_choice
from fastrbm.ops import library as library
from fastrbm_kernels.state import AdaptiveState, Parameters, Passes, Rule, Tempering, UpdateRule, WeightedState

__all__ = [
    *("AdaptiveState", "Chains", "Parameters", "Passes", "Rule", "Tempering", "UpdateRule", "WeightedState"),
    *("adaptive_passes", "adaptive_steps", "gibbs_sweeps", "weighted_updates"),
    *("adaptive_state", "plain_parameters", "random_state", "weighted_state"),
]

Array = Any
PRECISIONS = ("auto", "highest")
_STABLE, _PCD = Rule(), UpdateRule()


class Chains(NamedTuple):
    visible: Array
    hidden: Array
    log_weights: Array  # empty unless the sweeps were tempered


def _highest(precision: str) -> bool:
    check_choice("precision", precision, PRECISIONS)
    return precision == "highest"


def _optional(array: Array | None) -> Tensor | None:
    return None if array is None else as_tensor(array)


def _returned(originals: Sequence[Array], tensors: Sequence[Tensor]) -> list[Array]:
    return [
        old if isinstance(old, Tensor) else as_kind_of(old, new) for old, new in zip(originals, tensors, strict=True)
    ]


def random_state(seed: int, device: torch.device | str = "cpu") -> Tensor:
    """(seed, draw number). It is a tensor for every caller, and the operators advance it in place."""
    return torch.tensor([seed, 0], dtype=torch.int64, device=device)


def adaptive_state(
    parameters: Sequence[Array],
    visible_mean: Array | None = None,
    hidden_mean: Array | None = None,
    scale: float = 1.0,
) -> AdaptiveState:
    """State around (weight, visible bias, hidden bias), which are not copied. Velocities start at 0."""
    weight, visible, hidden = map(as_tensor, parameters)

    def filled(pattern: Tensor, value: float = 0.0) -> Array:
        return as_kind_of(parameters[0], torch.full_like(pattern, value))

    means = (
        filled(visible) if visible_mean is None else visible_mean,
        filled(hidden) if hidden_mean is None else hidden_mean,
    )
    return AdaptiveState._make(
        [*parameters, filled(weight), filled(visible), filled(hidden), *means, filled(visible, scale)]
    )


def plain_parameters(state: AdaptiveState) -> Parameters:
    """An RBM's scaling and centring folded into its biases: the same function, in the data's own units."""
    s = AdaptiveState(*map(as_tensor, state))
    visible = (s.visible_bias - (s.weight * s.hidden_mean).sum(1)) / s.scale[0]
    hidden = (s.hidden_bias - (s.weight * s.visible_mean[:, None]).sum(0)) / s.scale[0]
    hold_until_read(state)
    return Parameters(state.weight, as_kind_of(state.weight, visible), as_kind_of(state.weight, hidden))


def weighted_state(parameters: Sequence[Array], data_mean: Array, n_chains: int, seed: int = 0) -> WeightedState:
    """State around (weight, visible bias, hidden bias), which are not copied. Give the first update beta = 1."""
    tensors = [as_tensor(array) for array in parameters]
    chains = tensors[0].new_zeros(n_chains, tensors[0].shape[1], dtype=torch.bool)
    *averages, chains = (as_kind_of(parameters[0], tensor) for tensor in (*map(torch.zeros_like, tensors), chains))
    return WeightedState._make([*parameters, *averages, data_mean, chains, random_state(seed, tensors[0].device)])


def adaptive_passes(data: Array, state: AdaptiveState, rule: Rule = _STABLE, *, precision: str = "auto") -> Passes:
    """Forward pass, reconstruction, second forward pass and the step's terms for one batch. Changes nothing."""
    results = torch.ops.fastrbm.adaptive_passes(
        as_tensor(data), [as_tensor(a) for a in state], *rule, _highest(precision)
    )
    hold_until_read((data, *state))
    return Passes(*(as_kind_of(data, result) for result in results))


def adaptive_steps(
    data: Array,
    order: Array,
    cooldown: Array,
    state: AdaptiveState,
    rule: Rule = _STABLE,
    *,
    targets: Array | None = None,
    distributed: bool = False,
    precision: str = "auto",
) -> tuple[AdaptiveState, Array]:
    """One step for each entry of `cooldown`, which multiplies it, on near-equal slices of the row indices `order`.

    With `targets` it trains a supervised layer. Returns the state and a (steps, 7) log: the error, then the step
    size, numerator and denominator, each as (hidden, visible).
    """
    tensors = [as_writable(array) for array in state]
    batches = (as_tensor(data), _optional(targets), as_tensor(order), as_tensor(cooldown))
    log = torch.ops.fastrbm.adaptive_steps(*batches, tensors, *rule, distributed, _highest(precision))
    hold_until_read((data, targets, order, cooldown, *state))
    return AdaptiveState(*_returned(state, tensors)), as_kind_of(data, log)


def gibbs_sweeps(
    visible: Array,
    hidden: Array,
    parameters: Sequence[Array],
    rng: Tensor,
    sweeps: int = 1,
    *,
    tempering: Tempering | None = None,
    clamped: Array | None = None,
    first_chain: int = 0,
    precision: str = "auto",
) -> Chains:
    """Draws `hidden` from `visible` and `visible` from `hidden`, `sweeps` times. Entries marked `clamped` stay."""
    v, h, model = as_writable(visible), as_writable(hidden), [as_tensor(array) for array in parameters]
    ladder, base_bias = (None, None) if tempering is None else (as_tensor(tempering[0]), as_tensor(tempering[1]))
    log_weights = torch.ops.fastrbm.gibbs_sweeps(
        v, h, rng, model, ladder, base_bias, _optional(clamped), sweeps, first_chain, _highest(precision)
    )
    hold_until_read((visible, hidden, clamped, *parameters, *(tempering or ())))
    visible, hidden = _returned((visible, hidden), (v, h))
    return Chains(visible, hidden, as_kind_of(visible, log_weights))


def weighted_updates(
    data: Array,
    order: Array,
    rates: Array,
    betas: Array,
    state: WeightedState,
    rule: UpdateRule = _PCD,
    *,
    first_chain: int = 0,
    distributed: bool = False,
    precision: str = "auto",
) -> tuple[WeightedState, Array]:
    """One update for each entry of `rates` and `betas`, on near-equal slices of the row indices `order`.

    Returns the state and, for each update, whether it was applied: a batch that is not finite is not.
    """
    tensors = [as_writable(array) for array in state]
    batches = (as_tensor(data), as_tensor(order), as_tensor(rates), as_tensor(betas))
    applied = torch.ops.fastrbm.weighted_updates(
        *batches, tensors, *rule, first_chain, distributed, _highest(precision)
    )
    hold_until_read((data, order, rates, betas, *state))
    return WeightedState(*_returned(state, tensors)), as_kind_of(data, applied)
