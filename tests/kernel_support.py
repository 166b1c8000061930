"""Runs the real Triton kernels on a GPU if there is one, and in Triton's interpreter if not."""

import threading
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

from fastrbm_kernels import job as jobs  # noqa: E402
from fastrbm_kernels.routes.triton import prepare_with  # noqa: E402
from fastrbm_kernels.routes.triton.plan import plan_for  # noqa: E402

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# "one": a grid of one. "phases": several programs, a launch a phase. "fused": several programs and barriers.
GRIDS = ["one", "phases", "fused"]


def job_for(operation, visible, hidden, highest=True, visible_type=torch.float32, **fields):
    card = jobs.card_of(DEVICE) or jobs.Card(90, 5, 232448)
    return jobs.Job(operation, DEVICE, card, visible, hidden, torch.float32, highest, visible_type, **fields)


def prepared(job, grid="fused", variant="small"):
    if variant.endswith("tma") and job.card.capability < 90:
        pytest.skip("TMA needs sm_90")
    plan = plan_for(job, variant)
    if triton.knobs.runtime.interpret and job.visible * job.hidden > 50_000:  # its time goes by tiles, not their size
        plan = replace(plan, tiles=replace(plan.tiles, units=256, depth=256, weight_rows=256, weight_cols=256))
    if grid == "one":
        plan = replace(plan, programs=1, members=1)
    elif not (ON_GPU and grid == "fused"):
        plan = replace(plan, programs=5, members=2)  # two teams and a spare program
    operation = prepare_with(job, plan)
    operation.launcher.cooperative = grid != "phases"
    return operation


class Turns:
    """Runs the programs of an interpreted launch as threads that hand over only where they spin.

    Each program runs as far as the barriers let it, so a missing barrier reads stale data every time.
    """

    def __init__(self, function, programs, backwards):
        self.function = function
        self.waiting = list(range(programs))[:: -1 if backwards else 1]
        self.changed = threading.Condition()
        self.errors = []
        self.spins = 0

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
    """Poisons scratch memory, lets interpreted programs wait for one another, and makes their trap an error."""
    empty = torch.empty

    def poisoned(*size, **options):
        tensor = empty(*size, **options)
        if tensor.is_floating_point() and tensor.numel() and tensor.is_contiguous():
            tensor.detach().view(-1).view(torch.uint8).fill_(0xFF)  # NaN, whichever type a kernel reads it as
        return tensor

    monkeypatch.setattr(torch, "empty", poisoned)
    if not triton.knobs.runtime.interpret:
        return
    launch = interpreter.GridExecutor.__call__
    atomic = interpreter.InterpreterBuilder.create_atomic_rmw
    patch_language = interpreter._patch_lang
    running, patched_modules = [], set()

    def patch_once(function):
        """The interpreter patches Triton's language anew for every call of a helper, which takes most of its time."""
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)

    def cooperative(self, *arguments, **options):
        running.clear()
        patched_modules.clear()
        if options.get("launch_cooperative_grid"):
            turns = Turns(self.fn, self.grid[0], backwards=len(request.node.name) % 2)
            turns.__globals__ = self.fn.__globals__
            turns.__signature__ = interpreter.inspect.signature(self.fn)
            turns.__name__ = self.fn.__name__
            running.append(turns)
            self = type(self)(self.fn, self.arg_names, self.grid)  # the original may be launched again
            self.fn = turns
        return launch(self, *arguments, **options)

    def spinning(self, operation, pointer, value, *rest):
        if operation.name == "ADD" and not value.data.any():
            running[0].hand_over()
        return atomic(self, operation, pointer, value, *rest)

    def trap(self, assembly, *rest):
        assert assembly.startswith("trap"), "the interpreter cannot run assembly"
        raise RuntimeError("the kernel trapped")

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", cooperative)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_atomic_rmw", spinning)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", trap)
