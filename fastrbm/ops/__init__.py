"""The kernels as operators for your own training loop.

They take PyTorch, CuPy, NumPy or JAX arrays, update state in place, and return it in the kind that came in. JAX arrays
are never written: use the returned ones. All arrays of a call are contiguous and on one device. Parameters are float32
or float64; data and chains may be any float, uint8 or bool. V and H count the visible and hidden units.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrbm.errors import check_choice
from fastrbm.ops import library as library
from fastrbm.runtime.arrays import as_kind_of, as_tensor, as_writable, hold_until_read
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
    """What `gibbs_sweeps` returns.

    Attributes:
        visible: (chains, V).
        hidden: (chains, H).
        log_weights: (chains,) in float64 if the sweeps were tempered, and else empty.
    """

    visible: Array
    hidden: Array
    log_weights: Array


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
    """The random state of `gibbs_sweeps`, which advances it in place. It is a tensor for every caller.

    Args:
        seed: Any 64-bit integer.
        device: That of the other arguments.

    Example:
        >>> fastrbm.ops.random_state(7)  # the seed and the draw number
        tensor([7, 0])
    """
    return torch.tensor([seed, 0], dtype=torch.int64, device=device)


def adaptive_state(
    parameters: Sequence[Array],
    visible_mean: Array | None = None,
    hidden_mean: Array | None = None,
    scale: float = 1.0,
) -> AdaptiveState:
    """State for `adaptive_steps`, around parameters that are not copied. Velocities start at 0.

    Args:
        parameters: The weight (V, H), the visible bias (V,) and the hidden bias (H,).
        visible_mean: (V,): the mean of `data * scale`, for the stable rule. By default 0.
        hidden_mean: (H,): the mean of the hidden activations. By default 0.
        scale: Multiplies the data. The stable rule expects it to give them unit variance.

    Example:
        >>> state = fastrbm.ops.adaptive_state((torch.randn(8, 4) / 5, torch.zeros(8), torch.zeros(4)))
        >>> state.weight_velocity.shape
        torch.Size([8, 4])
    """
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
    """An RBM's scaling and centring folded into its biases: the same function, in the data's own units.

    Args:
        state: From `adaptive_state`. Its weight is returned as it is.

    Example:
        >>> state = fastrbm.ops.adaptive_state((torch.zeros(2, 1), torch.ones(2), torch.ones(1)), scale=4)
        >>> fastrbm.ops.plain_parameters(state).visible_bias
        tensor([0.2500, 0.2500])
    """
    s = AdaptiveState(*map(as_tensor, state))
    visible = (s.visible_bias - (s.weight * s.hidden_mean).sum(1)) / s.scale[0]
    hidden = (s.hidden_bias - (s.weight * s.visible_mean[:, None]).sum(0)) / s.scale[0]
    hold_until_read(state)
    return Parameters(state.weight, as_kind_of(state.weight, visible), as_kind_of(state.weight, hidden))


def weighted_state(parameters: Sequence[Array], data_mean: Array, n_chains: int, seed: int = 0) -> WeightedState:
    """State for `weighted_updates`, around parameters that are not copied. Give the first update beta = 1.

    Args:
        parameters: The weight (V, H), the visible bias (V,) and the hidden bias (H,).
        data_mean: (V,): the centre of a centred gradient.
        n_chains: Persistent chains, which start with every hidden unit off.
        seed: Of their random stream.

    Example:
        >>> parameters = (torch.zeros(8, 4), torch.zeros(8), torch.zeros(4))
        >>> fastrbm.ops.weighted_state(parameters, torch.full((8,), 0.5), n_chains=16).chains.shape
        torch.Size([16, 4])
    """
    tensors = [as_tensor(array) for array in parameters]
    chains = tensors[0].new_zeros(n_chains, tensors[0].shape[1], dtype=torch.bool)
    *averages, chains = (as_kind_of(parameters[0], tensor) for tensor in (*map(torch.zeros_like, tensors), chains))
    return WeightedState._make([*parameters, *averages, data_mean, chains, random_state(seed, tensors[0].device)])


def adaptive_passes(data: Array, state: AdaptiveState, rule: Rule = _STABLE, *, precision: str = "auto") -> Passes:
    """Forward pass, reconstruction, second forward pass and the step's terms for one batch. Changes nothing.

    Args:
        data: (rows, V).
        state: From `adaptive_state`.
        rule: How the model steps.
        precision: "auto" allows 16-bit operands. "highest" is fp32 throughout.

    Example:
        >>> state = fastrbm.ops.adaptive_state((torch.randn(8, 4) / 5, torch.zeros(8), torch.zeros(4)))
        >>> fastrbm.ops.adaptive_passes(torch.rand(10, 8), state).reconstruction.shape
        torch.Size([10, 8])
    """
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
    """Trains a ReLU RBM, or with `targets` a supervised layer. A batch that is not finite changes nothing.

    Args:
        data: (rows, V).
        order: Indices of rows, int64 or int32, cut into a near-equal batch for each step.
        cooldown: (steps,), in the weight's type: multiplies each step.
        state: From `adaptive_state`. It is updated in place.
        rule: How the model steps.
        targets: (rows, H).
        distributed: Whether every rank of the default process group calls this with its share of each batch.
        precision: "auto" allows 16-bit operands. "highest" is fp32 throughout.

    Returns:
        The state, and a (steps, 7) log: the error, then the step size, numerator and denominator, each as (hidden,
        visible).

    Example:
        >>> state = fastrbm.ops.adaptive_state((torch.randn(8, 4) / 5, torch.zeros(8), torch.zeros(4)))
        >>> state, log = fastrbm.ops.adaptive_steps(torch.rand(100, 8), torch.randperm(100), torch.ones(5), state)
        >>> log.shape
        torch.Size([5, 7])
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
    """Draws `hidden` from `visible` and `visible` from `hidden`, again and again, in place.

    Args:
        visible: (chains, V): where the chains start. Bool is the fastest type; others may hold probabilities.
        hidden: (chains, H): only written.
        parameters: The weight (V, H), the visible bias (V,) and the hidden bias (H,).
        rng: From `random_state`.
        sweeps: How many.
        tempering: Each sweep's and chain's temperature. With it, the chains' log-weights are returned.
        clamped: (chains, V), bool: the visible entries that stay as they are.
        first_chain: A multiple of 16: the number of the first chain, if these are a share of many.
        precision: "auto" allows 16-bit operands. "highest" is fp32 throughout.

    Example:
        >>> parameters = (torch.zeros(2, 1), torch.tensor([30.0, -30.0]), torch.zeros(1))
        >>> rng = fastrbm.ops.random_state(0)
        >>> fastrbm.ops.gibbs_sweeps(torch.zeros(1, 2), torch.zeros(1, 1), parameters, rng, sweeps=10).visible
        tensor([[1., 0.]])
    """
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
    """Trains a Bernoulli RBM with weighted persistent chains.

    Args:
        data: (rows, V), in [0, 1].
        order: Indices of rows, int64 or int32, cut into a near-equal batch for each step.
        rates: (steps,), in the weight's type: the learning rates.
        betas: (steps,), likewise: the weight of the newest chain statistic in its running average.
        state: From `weighted_state`. It is updated in place.
        rule: How the model steps.
        first_chain: A multiple of 16: the number of this rank's first chain.
        distributed: Whether every rank of the default process group calls this with its share of each batch.
        precision: "auto" allows 16-bit operands. "highest" is fp32 throughout.

    Returns:
        The state, and (steps,) bool: whether each update was applied. A batch that is not finite is not.

    Example:
        >>> data, ones = torch.rand(100, 8), torch.ones(2)
        >>> state = fastrbm.ops.weighted_state((torch.zeros(8, 4), torch.zeros(8), torch.zeros(4)), data.mean(0), 16)
        >>> fastrbm.ops.weighted_updates(data, torch.randperm(100), 0.1 * ones, ones, state)[1]
        tensor([True, True])
    """
    tensors = [as_writable(array) for array in state]
    batches = (as_tensor(data), as_tensor(order), as_tensor(rates), as_tensor(betas))
    applied = torch.ops.fastrbm.weighted_updates(
        *batches, tensors, *rule, first_chain, distributed, _highest(precision)
    )
    hold_until_read((data, order, rates, betas, *state))
    return WeightedState(*_returned(state, tensors)), as_kind_of(data, applied)
