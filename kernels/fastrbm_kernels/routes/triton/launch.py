"""The host side that the Triton launchers share: the card, scratch memory, and one launch or many."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fastrbm_kernels.routes.triton.plan import Plan, Tiles, padded
from fastrbm_kernels.routes.triton.tiles import ALL_PHASES, COUNTER_STRIDE

# (kernel name, device) pairs whose cooperative launch the driver has refused, as it may under MPS.
_refused: set[tuple[str, torch.device]] = set()


@dataclass(frozen=True)
class Shape:
    """The sizes that a kernel is compiled for. Row, chain and step counts are not among them."""

    visible: int
    hidden: int
    padded_visible: int
    padded_hidden: int
    tile_rows: int
    tile_units: int
    depth: int
    weight_side: int
    weight_depth: int


@cache
def shape_of(visible: int, hidden: int, tiles: Tiles) -> Shape:
    sizes = (tiles.rows, tiles.units, tiles.depth, tiles.weight_side, tiles.weight_depth)
    return Shape(visible, hidden, padded(visible), padded(hidden), *sizes)


class Layout(NamedTuple):
    """Where named arrays start in one scratch buffer."""

    offsets: Any
    size: int


def lay_out(lengths: Any) -> Layout:
    """Packs a named tuple of lengths. Aligned offsets keep loads wide, and never cause a new compilation."""
    offsets, end = [], 0
    for length in lengths:
        offsets.append(end)
        end += -(-length // 64) * 64
    return Layout(type(lengths)(*offsets), max(end, 1))


def operand_type(preferred: torch.dtype, highest: bool) -> torch.dtype:
    if highest:
        return torch.float32
    return torch.float16 if triton.knobs.runtime.interpret else preferred  # the interpreter's bf16 is wrong


def as_numbers(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


class Phase(NamedTuple):
    """One launch when phases go one at a time. `then` runs on the host after it is queued."""

    number: int
    step: int = 0
    part: int = 0
    then: Callable[[], None] | None = None


def _specialisation(argument: Any) -> Any:
    """All that Triton compiles on, and a little more. Kernels declare the type of each integer parameter."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16
    if isinstance(argument, tuple):
        return tuple(map(_specialisation, argument)) if isinstance(argument[0], Tensor) else argument
    return None if isinstance(argument, (int, float)) else argument


@lru_cache(maxsize=256)
def _compiled(kernel_name: str, device: torch.device, plan: Plan, specialisations: tuple) -> dict[int, Any]:
    """Launchers by phase. Triton's own look-up takes longer than a short phase does."""
    return {}


def run(
    kernel: Any, plan: Plan, device: torch.device, arguments: tuple, phases: Iterable[Phase], may_fuse: bool = True
) -> None:
    """Runs a kernel whose last parameters are (counters, members, only_step, only_part, PHASE)."""
    name, grid = kernel.__name__, (plan.programs, 1, 1)
    launchers = _compiled(name, device, plan, tuple(map(_specialisation, arguments)))
    counters = torch.zeros((1 + plan.programs) * COUNTER_STRIDE.value, dtype=torch.int64, device=device)

    def launch(number: int, step: int = 0, part: int = 0) -> None:
        values = (*arguments, counters, plan.members, step, part, number)
        if number in launchers:
            launchers[number](*values)
            return
        options = {"num_warps": plan.tiles.warps, "num_stages": plan.tiles.stages, "enable_fp_fusion": True}
        binary = kernel[grid](*values, launch_cooperative_grid=number == ALL_PHASES.value, **options)
        if binary is not None:  # the interpreter compiles nothing
            launchers[number] = binary[grid]

    if may_fuse and plan.fused and (name, device) not in _refused:
        try:
            launch(ALL_PHASES.value)
            return
        except RuntimeError as error:
            if "cooperative" not in str(error):
                raise
            _refused.add((name, device))
    for phase in phases:
        launch(phase.number, phase.step, phase.part)
        if phase.then is not None:
            phase.then()
