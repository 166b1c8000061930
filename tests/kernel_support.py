"""Runs the real kernels on a GPU if there is one, and in Triton's interpreter if not."""

import threading
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime import interpreter  # noqa: E402

from fastrbm_kernels import job  # noqa: E402
from fastrbm_kernels.routes.triton.plan import plan_triton  # noqa: E402

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# "one": a grid of one. "phases": several programs, a launch a phase. "fused": several programs and barriers.
GRIDS = ["one", "phases", "fused"]


def plan_for(grid, rows, visible, hidden, highest=False, tiles=None):
    plan = plan_triton(rows, visible, hidden, highest, job.card_of(DEVICE) or job.Card(90, 1, 232448))
    if tiles is not None:
        plan = replace(plan, tiles=replace(tiles, stages=2))
    elif not ON_GPU and visible * hidden > 50_000:  # the interpreter's time goes by tiles, not by their size
        plan = replace(plan, tiles=replace(plan.tiles, units=256, depth=256, weight_side=256))
    if grid == "one":
        return replace(plan, programs=1, members=1, fused=True)
    if ON_GPU and grid == "fused":
        return replace(plan, fused=True)
    return replace(plan, programs=5, members=2, fused=grid == "fused")  # two teams and a spare program


def on_device(tensors):
    return type(tensors)(*(tensor.to(DEVICE, copy=True) for tensor in tensors))


def in_float64(tensors):
    return type(tensors)(*(t.double() if t.is_floating_point() else t.clone() for t in tensors))


def relative_error(got, expected, start=0):
    """Measured on the change from `start`, since the start itself would hide any error."""
    return float((got.cpu().double() - expected).norm() / (expected - start).norm().clamp(min=1e-30))


class Turns:
    """Runs the programs of an interpreted launch as threads that hand over only where they spin.

    Each program runs as far as the barriers let it, so a missing barrier reads stale data every time.
    """

    def __init__(self, function, programs, backwards):
        self.function, self.waiting = function, list(range(programs))[:: -1 if backwards else 1]
        self.changed, self.errors, self.spins = threading.Condition(), [], 0

    def take_turn(self, program):
        self.changed.wait_for(lambda: self.waiting[0] == program)
        interpreter.interpreter_builder.set_grid_idx(program, 0, 0)

    def hand_over(self):
        self.spins += 1
        assert not self.errors and self.spins < 20_000, "a barrier never opened"
        program = self.waiting.pop(0)
        self.waiting.append(program)
        self.changed.notify_all()
        self.take_turn(program)

    def program(self, program, arguments):
        with self.changed:
            self.take_turn(program)
            try:
                self.function(**arguments)
            except Exception as error:
                self.errors.append(error)
            self.waiting.pop(0)
            self.changed.notify_all()

    def __call__(self, **arguments):
        if self.waiting:  # the interpreter calls once for each program, and the first call runs them all
            threads = [threading.Thread(target=self.program, args=(p, arguments)) for p in self.waiting]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            if self.errors:
                raise self.errors[0]


@pytest.fixture(autouse=True)
def strict_launches(monkeypatch, request):
    """Poisons scratch memory, and lets interpreted programs wait for one another."""
    empty = torch.empty

    def poisoned(*size, **options):
        tensor = empty(*size, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", poisoned)
    if ON_GPU:
        return
    launch, builder, running = interpreter.GridExecutor.__call__, interpreter.InterpreterBuilder, []
    atomic = builder.create_atomic_rmw

    def cooperative(self, *arguments, **options):
        if options.get("launch_cooperative_grid") and self.grid[0] > 1:
            turns = Turns(self.fn, self.grid[0], backwards=len(request.node.name) % 2)
            turns.__globals__, turns.__signature__ = self.fn.__globals__, interpreter.inspect.signature(self.fn)
            turns.__name__ = self.fn.__name__
            self.fn, running[:] = turns, [turns]
        return launch(self, *arguments, **options)

    def spinning(self, operation, pointer, value, *rest):
        if not value.data.any():
            running[0].hand_over()
        return atomic(self, operation, pointer, value, *rest)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", cooperative)
    monkeypatch.setattr(builder, "create_atomic_rmw", spinning)
