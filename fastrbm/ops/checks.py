"""What an operator checks before a kernel may touch its arguments. None of it waits for the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm_kernels.state import CHAIN_ALIGNMENT, AdaptiveState, Parameters, Rule, UpdateRule, WeightedState

DATA_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.bool)
RULES = ("stable", "published", "constant")
# Offsets inside one tile of 128 rows are 32-bit, and so are counts of rows.
MOST_UNITS, MOST_ROWS = 2**23, 2**30

# The axes of every state tensor but the chains and the random state, by name.
_AXES = {
    name: "vh" if name.startswith("weight") else "h" if name.startswith("hidden") else "v"
    for name in (*AdaptiveState._fields, *WeightedState._fields[:-2])
}


def expect(
    name: str,
    tensor: Tensor,
    shape: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    contiguous: bool = True,
) -> None:
    """Leading Nones in `shape` stand for any length."""
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to {' or '.join(map(str, dtypes))}.")
    got = tensor.shape
    if got != shape and (len(got) != len(shape) or None not in shape or shape[-1] not in (None, got[-1])):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {str(shape).replace('None', 'any')}.")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the weight is on {device}; move it there.")
    if contiguous and not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {tensor.stride()}; pass a contiguous tensor.")


def check_state(kind: type[Parameters | AdaptiveState | WeightedState], tensors: Sequence[Tensor]) -> None:
    if len(tensors) != len(kind._fields):
        raise ValueError(f"Expected {len(kind._fields)} tensors ({', '.join(kind._fields)}); got {len(tensors)}.")
    weight, device = tensors[0], tensors[0].device
    expect("weight", weight, (None, None), (torch.float32, torch.float64), device)
    (visible, hidden), dtypes = weight.shape, (weight.dtype,)
    if not (0 < visible <= MOST_UNITS and 0 < hidden <= MOST_UNITS):
        raise ValueError(f"Each layer must have 1 to {MOST_UNITS:,} units; weight has shape {(visible, hidden)}.")
    shapes = {"vh": (visible, hidden), "v": (visible,), "h": (hidden,)}
    for name, tensor in zip(kind._fields[1:], tensors[1:], strict=True):
        if axes := _AXES.get(name):
            expect(name, tensor, shapes[axes], dtypes, device)


def check_distinct(written: Sequence[Tensor]) -> None:
    if len({tensor.data_ptr() for tensor in written}) < len(written):
        raise ValueError("Two tensors that the operator writes share memory; give each its own.")


def check_batches(data: Tensor, order: Tensor, schedule: Tensor, name: str, weight: Tensor, shared: bool) -> None:
    """On several ranks a batch may be empty, as the others supply its rows."""
    expect("data", data, (None, weight.shape[0]), DATA_TYPES, weight.device)
    expect("order", order, (None,), (torch.int64, torch.int32), weight.device)
    expect(name, schedule, (None,), (weight.dtype,), weight.device)
    rows, steps = order.shape[0], schedule.shape[0]
    if not steps or (rows < steps and not shared):
        raise ValueError(f"Each step needs a row: order has {rows} entries and {name} has {steps}.")
    if rows and not data.shape[0]:
        raise ValueError("data has no rows for order to name.")
    if rows > MOST_ROWS * steps or steps > MOST_ROWS:
        raise ValueError(f"A call takes at most {MOST_ROWS:,} steps of at most as many rows.")


def check_chains(chains: Tensor, rng: Tensor, sweeps: int, first_chain: int, weight: Tensor, shared: bool) -> None:
    expect("the chains' hidden states", chains, (None, weight.shape[1]), DATA_TYPES, weight.device)
    expect("rng", rng, (2,), (torch.int64,), weight.device)
    if not 1 <= sweeps <= MOST_ROWS:
        raise ValueError(f"sweeps must be from 1 to {MOST_ROWS:,}; got {sweeps}.")
    if first_chain < 0 or first_chain % CHAIN_ALIGNMENT:
        raise ValueError(f"first_chain must be 0 or a positive multiple of {CHAIN_ALIGNMENT}; got {first_chain}.")
    if first_chain + chains.shape[0] > MOST_ROWS or not (chains.shape[0] or shared):
        raise ValueError(f"There must be from 1 to {MOST_ROWS:,} chains; got {chains.shape[0]}.")


def check_rule(rule: Rule) -> None:
    if rule.name not in RULES:
        raise ValueError(f"rule must be one of {', '.join(map(repr, RULES))}; got {rule.name!r}.")
    if rule.name == "constant" and not 1e-30 < rule.constant_step < 1e30:
        raise ValueError(f"The constant rule needs a positive step; got {rule.constant_step}.")
    if not all(map(math.isfinite, rule.slopes)) or rule.positive_slope == rule.negative_slope:
        raise ValueError(f"positive_slope and negative_slope must be finite and differ; got {rule.slopes}.")
    if rule.name != "published" and not 0 <= rule.negative_slope < rule.positive_slope == 1:
        raise ValueError(
            f"The {rule.name} rule needs positive_slope=1 and negative_slope in [0, 1); got {rule.slopes}. "
            "rule='published' takes any two slopes."
        )


def check_update_rule(rule: UpdateRule) -> None:
    if not (0 <= rule.l1 < math.inf and 0 <= rule.l2 < math.inf):
        raise ValueError(f"l1 and l2 must be finite and not negative; got {rule.l1} and {rule.l2}.")
