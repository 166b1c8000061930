"""What a route is asked to do: an operation, with all that its code and its speed depend on."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrbm_kernels.mixed import Mixed
from fastrbm_kernels.state import FILLING_SWEEPS, Rule, UpdateRule
from fastrbm_kernels.units import StochasticUnits

PASSES, STEPS, SWEEPS, UPDATES = "adaptive_passes", "adaptive_steps", "gibbs_sweeps", "weighted_updates"
JUMPS = "mode_jumps"


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # bytes that one block may have
    name: str = ""


@cache
def card_of(device: torch.device) -> Card | None:
    """None for anything but an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip is not None:
        return None
    properties: Any = torch.cuda.get_device_properties(device)
    return Card(
        capability=10 * properties.major + properties.minor,
        multiprocessors=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
        name=properties.name,
    )


class Job(NamedTuple):
    """A class of calls that one prepared operation serves.

    The calls have these layers and types, and the flags of `rule`. They may have any number of steps and sweeps, any
    slopes, rates and strengths of prior, and any number of rows and chains up to the job's. Only a distributed job
    must take more than that, or none.
    """

    operation: str
    device: torch.device
    card: Card | None
    visible: int
    hidden: int
    weight_type: torch.dtype
    highest: bool  # fp32 operands
    visible_type: torch.dtype  # of the data, or of the chains' visible states
    hidden_type: torch.dtype | None = None  # of a supervised layer's targets, or of the chains' hidden states
    rows: int = 0  # in a batch, or anchors and scouts
    chains: int = 0
    rule: Rule | UpdateRule | None = None  # with typical numbers in place of the caller's
    tempered: bool = False
    clamped: bool = False
    distributed: bool = False
    units: Mixed | None = None  # of the visible layer, unless they are all binary
    fills: bool = False  # whether a NaN in the data is a missing cell

    @property
    def needs_fp32(self) -> bool:
        """For its operands on a GPU, where Gaussian states would be rounded with them."""
        return self.highest or bool(self.units and self.units.gaussian)

    @property
    def products(self) -> int:
        """Matrix products in one step, sweep or update."""
        if isinstance(self.rule, UpdateRule):
            return 3 + 2 * (self.rule.sweeps + FILLING_SWEEPS * self.fills)
        if self.operation == SWEEPS:
            return 2
        if self.operation == JUMPS:
            return 5
        return 7 if self.hidden_type is None else 3

    @property
    def multiply_adds(self) -> int:
        """In one step, sweep or update."""
        return self.products * max(self.rows, self.chains) * self.visible * self.hidden

    @property
    def description(self) -> str:
        """`str` with all else that sets this job apart."""
        types = [str(dtype).removeprefix("torch.") for dtype in (self.visible_type, self.hidden_type) if dtype]
        traits = [name for name in ("highest", "tempered", "clamped", "distributed", "fills") if getattr(self, name)]
        traits += [f"{self.units.columns} mixed columns"] if self.units else []
        if isinstance(self.rule, Rule):
            traits += [self.rule.name] + ["linear"] * self.rule.linear_output
        elif self.rule is not None:
            traits += [f"batch {self.rows}", f"about {self.rule.sweeps} sweeps"]
            traits += [name for name in UpdateRule._fields[1:] if getattr(self.rule, name)]
        return f"{self} ({', '.join(types + traits)})"

    @property
    def size(self) -> str:
        return f"{max(self.rows, self.chains)} × {self.visible} × {self.hidden}"

    def __str__(self) -> str:
        return f"{self.operation} at {self.size}"


def size_class(count: int) -> int:
    """The next power of two, so that a new batch size is seldom a new job."""
    return 1 << max(int(count) - 1, 0).bit_length()


@lru_cache(maxsize=256)
def _typical_rule(rule: Rule) -> Rule:
    # Unlike slopes show a mistake. Nearly alike ones keep a sum that rounds to the other side from mattering much.
    positive_slope, negative_slope = (1.25, 1.0) if rule.name == "published" else (1.0, 0.1)
    constant_step = 1e-3 if rule.name == "constant" else 0.0
    return Rule(rule.name, positive_slope, negative_slope, rule.linear_output, constant_step, target_scale=0.75)


@lru_cache(maxsize=256)
def _typical_update_rule(rule: UpdateRule) -> UpdateRule:
    sweeps = 1 if rule.sweeps == 1 else 4 if rule.sweeps < 12 else 32
    return rule._replace(sweeps=sweeps, l1=0.05 * bool(rule.l1), l2=0.1 * bool(rule.l2))


def _job(operation: str, weight: Tensor, highest: bool, visible_type: torch.dtype, **rest: Any) -> Job:
    device, (visible, hidden) = weight.device, weight.shape
    return Job(operation, device, card_of(device), visible, hidden, weight.dtype, highest, visible_type, **rest)


def _mixed(units: StochasticUnits | None) -> Mixed | None:
    return units if isinstance(units, Mixed) else None


def passes_job(weight: Tensor, data_type: torch.dtype, rows: int, rule: Rule, highest: bool) -> Job:
    return _job(PASSES, weight, highest, data_type, rows=size_class(rows), rule=_typical_rule(rule))


def steps_job(
    weight: Tensor,
    data_type: torch.dtype,
    rows: int,
    rule: Rule,
    highest: bool,
    *,
    target_type: torch.dtype | None = None,
    distributed: bool = False,
) -> Job:
    return _job(
        STEPS,
        weight,
        highest,
        data_type,
        hidden_type=target_type,
        rows=size_class(rows),
        rule=_typical_rule(rule),
        distributed=distributed,
    )


def sweeps_job(
    weight: Tensor,
    visible_type: torch.dtype,
    hidden_type: torch.dtype,
    chains: int,
    highest: bool,
    *,
    tempered: bool = False,
    clamped: bool = False,
    units: StochasticUnits | None = None,
) -> Job:
    """With mixed units, binary and categorical states must be 0 or 1."""
    return _job(
        SWEEPS,
        weight,
        highest,
        visible_type,
        hidden_type=hidden_type,
        chains=size_class(chains),
        tempered=tempered,
        clamped=clamped,
        units=_mixed(units),
    )


def updates_job(
    weight: Tensor,
    data_type: torch.dtype,
    chain_type: torch.dtype,
    rows: int,
    chains: int,
    rule: UpdateRule,
    highest: bool,
    *,
    distributed: bool = False,
    units: StochasticUnits | None = None,
    fills: bool = False,
) -> Job:
    return _job(
        UPDATES,
        weight,
        highest,
        data_type,
        hidden_type=chain_type,
        rows=size_class(rows),
        chains=size_class(chains),
        rule=_typical_update_rule(rule),
        distributed=distributed,
        units=_mixed(units),
        fills=fills,
    )


def jumps_job(
    weight: Tensor,
    anchor_type: torch.dtype,
    anchors: int,
    chains: int,
    highest: bool,
    *,
    clamped: bool = False,
    units: StochasticUnits | None = None,
) -> Job:
    """The chains' states are bool, and `anchors` counts the scouts too."""
    return _job(
        JUMPS,
        weight,
        highest,
        anchor_type,
        hidden_type=torch.bool,
        rows=size_class(anchors),
        chains=size_class(chains),
        clamped=clamped,
        units=_mixed(units),
    )
