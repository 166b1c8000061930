"""The host side that the kernels share: scratch memory, one binary a job, and launches of it."""

from collections.abc import Callable, Iterable
from contextvars import copy_context
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.triton.columns import layout_table, slot_count
from fastrbm_kernels.routes.triton.plan import Plan, padded, slots_a_column
from fastrbm_kernels.routes.triton.schedule import CONTROL_BYTES, INTERPRETED
from fastrbm_kernels.state import AllReduce

# A poll is a round trip to L2, so this many take some tens of seconds.
LEAST_PATIENCE = 2**26
# Arrays in scratch memory start at multiples of this many operands.
_ARRAY_ALIGNMENT = 64
_MOST_REGISTERS = 255


class Shape(NamedTuple):
    """What every kernel is compiled for. Row, chain and step counts are not among it."""

    visible: int
    hidden: int
    padded_visible: int
    padded_hidden: int
    tile_rows: int
    tile_units: int
    depth: int
    weight_rows: int
    weight_cols: int
    weight_depth: int
    tma: bool
    # Of mixed visible units, and else 0.
    gaussian: int = 0
    binary: int = 0
    columns: int = 0
    codes: int = 0
    slots: int = 0


class Layout(NamedTuple):
    """Where named arrays start in scratch memory, and its size, both counted in operands."""

    offsets: Any
    size: int


class Call(NamedTuple):
    """What all the launches of one call are given. `state` is a named tuple of tensors."""

    state: Any
    arguments: tuple
    scratch: Tensor
    offsets: Any


class Join(NamedTuple):
    """After this phase of every step, the ranks add these fp32 sums together."""

    phase: int
    sums: Tensor


class Launcher:
    """Launches a kernel whose parameters are: the state, the call's other arguments, scratch memory and its offsets,
    (members, patience, first_tick, end_tick), the Shape, and then `constants`.

    `changed` names the tensors of the state that the kernel writes.
    """

    def __init__(
        self,
        kernel: Any,
        job: Job,
        plan: Plan,
        operand_type: torch.dtype,
        changed: Iterable[str],
        constants: tuple = (),
    ) -> None:
        tiles = plan.tiles
        self.kernel = kernel
        self.plan = plan
        self.device = job.device
        self.changed = tuple(changed)
        self.shape = Shape(
            visible=job.visible,
            hidden=job.hidden,
            padded_visible=padded(job.visible),
            padded_hidden=padded(job.hidden),
            tile_rows=tiles.rows,
            tile_units=tiles.units,
            depth=tiles.depth,
            weight_rows=tiles.weight_rows,
            weight_cols=tiles.weight_cols,
            weight_depth=tiles.weight_depth,
            tma=plan.tma,
        )
        self.column_layout = None
        if units := job.units:
            codes = slots_a_column(units)
            self.column_layout = layout_table(units, codes, job.device)
            self.shape = self.shape._replace(
                gaussian=units.gaussian,
                binary=units.binary,
                columns=units.columns,
                codes=codes,
                slots=slot_count(units, codes),
            )
        # The interpreter's bf16 is wrong.
        self.operand_type = torch.float32 if job.needs_fp32 else torch.float16 if INTERPRETED.value else operand_type
        self.cooperative = True
        self._constants = (self.shape, *constants)
        self._card_index = job.device.index if job.device.type == "cuda" else None
        self._binaries: dict[bool, Callable[..., None]] = {}

    def lay_out(self, sizes: Any) -> Layout:
        """Packs a named tuple of sizes in bytes."""
        unit = self.operand_type.itemsize
        offsets = []
        end = CONTROL_BYTES // unit
        for size in sizes:
            end = triton.cdiv(end, _ARRAY_ALIGNMENT) * _ARRAY_ALIGNMENT
            offsets.append(end)
            end += size // unit
        return Layout(sizes._make(offsets), end)

    def call(self, state: Any, arguments: tuple, layout: Layout) -> Call:
        """Each call has scratch memory of its own, so that streams, threads and captured graphs share nothing."""
        scratch = torch.empty(layout.size, dtype=self.operand_type, device=self.device)
        return Call(state, arguments, scratch, layout.offsets)

    def patience(self, rows: int, products: int) -> int:
        """The polls to allow where a program may have to wait for this many products over this many rows."""
        # A card does 2**18 multiply-adds well within one poll, but few rows or units leave most of it idle.
        multiply_adds = max(rows, 1024) * self.shape.visible * self.shape.hidden
        return LEAST_PATIENCE + products * (2**8 + (multiply_adds >> 18))

    def run(self, call: Call, patience: int, first_tick: int, end_tick: int) -> None:
        """Runs a range of ticks, in one launch if the driver allows it."""
        if self._card_index is not None and torch.cuda.current_device() != self._card_index:
            with torch.cuda.device(self._card_index):
                self.run(call, patience, first_tick, end_tick)
        elif reduce(or_, map(Tensor.data_ptr, call.state)) % 16:
            self._run_on_aligned_copies(call, patience, first_tick, end_tick)
        elif not (self.cooperative and self._launched_cooperatively(call, patience, first_tick, end_tick)):
            for tick in range(first_tick, end_tick):
                self._launch(call, (patience, tick, tick + 1), cooperative=False)
            self.cooperative = False

    def run_on_ranks(
        self, call: Call, patience: int, steps: int, phases: int, joins: list[Join], all_reduce: AllReduce
    ) -> None:
        """Runs all the steps, with a launch between one all-reduce and the next."""
        for join in joins:
            join.sums.zero_()  # the gaps between its arrays are sent too
        first_tick = 0
        for step in range(steps):
            for join in joins:
                end_tick = 2 + step * phases + join.phase
                self.run(call, patience, first_tick, end_tick)
                all_reduce(join.sums)
                first_tick = end_tick
        self.run(call, patience, first_tick, 1 + steps * phases)

    def _run_on_aligned_copies(self, call: Call, patience: int, first_tick: int, end_tick: int) -> None:
        """The binary counts on an aligned state. Another for this rare case would be one that nobody had checked."""
        aligned = call.state._make(tensor.clone() if tensor.data_ptr() % 16 else tensor for tensor in call.state)
        self.run(call._replace(state=aligned), patience, first_tick, end_tick)
        for name in self.changed:
            if getattr(aligned, name) is not getattr(call.state, name):
                getattr(call.state, name).detach().copy_(getattr(aligned, name))

    def _launched_cooperatively(self, call: Call, patience: int, first_tick: int, end_tick: int) -> bool:
        try:
            self._launch(call, (patience, first_tick, end_tick), cooperative=True)
        except RuntimeError as error:
            # Drivers refuse in many words, under MPS or in a virtual machine. If the cause is anything else, the plain
            # launch that follows fails too.
            if "Triton Error [CUDA]" not in str(error):
                raise
            return False
        return True

    def _launch(self, call: Call, ticks: tuple[int, int, int], cooperative: bool) -> None:
        binary = self._binaries.get(cooperative)
        last = (self.plan.members, *ticks, *self._constants)
        if binary is None:
            # Triton would otherwise take 32-bit offsets from a small first call.
            wide_offsets = call.offsets._make([2**40] * len(call.offsets))
            example = (call.state, *call.arguments, call.scratch, wide_offsets, *last)
            binary = self._binaries[cooperative] = self._compiled(example, cooperative)
        binary(call.state, *call.arguments, call.scratch, call.offsets, *last)

    def _compiled(self, example: tuple, cooperative: bool) -> Callable[..., None]:
        """Calling the binary itself skips Triton's look-up, which takes longer than a short step does."""
        grid = (self.plan.programs, 1, 1)
        if INTERPRETED.value:
            return partial(self.kernel[grid], launch_cooperative_grid=cooperative)
        binary = self.kernel.warmup(
            *example,
            grid=grid,
            num_warps=self.plan.tiles.warps,
            num_stages=self.plan.tiles.stages,
            maxnreg=_MOST_REGISTERS,  # or ptxas may spill to make room for a second block, which never comes
            enable_fp_fusion=True,
            launch_cooperative_grid=cooperative,
        )[grid]
        return partial(_with_descriptor_memory, binary, self.device) if self.plan.tma else binary


def _with_descriptor_memory(binary: Callable[..., None], device: torch.device, *arguments: Any) -> None:
    """Triton's allocator is a context variable, so setting it in a copy of the context leaves the caller's alone."""

    def launch() -> None:
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.uint8, device=device))
        binary(*arguments)

    copy_context().run(launch)


def sums_between(call: Call, start: int, end: int | None = None) -> Tensor:
    return call.scratch[start:end].view(torch.float32)
