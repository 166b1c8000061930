"""Whether an operation does what the reference does. Trials and the conformance tests both ask this."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from fastrbm_kernels import reference
from fastrbm_kernels.calls import Call, JumpsCall, PassesCall, StepsCall, SweepsCall, UpdatesCall, single_steps
from fastrbm_kernels.job import Job
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.reference.random import PhiloxStream
from fastrbm_kernels.route import Operation
from fastrbm_kernels.state import FILLING_SWEEPS
from fastrbm_kernels.trial.problems import Maker, capped

# Errors are measured against the change that a call makes, since the state itself would hide any.
FP32_TOLERANCE, FP16_TOLERANCE, BF16_TOLERANCE = 2e-4, 4e-3, 1.5e-2
# A probability this close to its uniform may fall on either side.
NEAR_TIE = 1e-6
# Gaussian states this close are the same draw.
GAUSSIAN_TOLERANCE = 2e-3
# The reference is slow, so it gets no more rows or chains than hold this many values.
CHECKED_VALUES = 2**22
# Consumer cards are slow in float64. Past this many multiply-adds a step, the reference works in float32.
_MOST_FLOAT64_WORK = 2**33
_FENCE_BYTES, _FENCE = 1024, 0xFF  # which is NaN in every floating-point type


class Mismatch(Exception):
    """The operation gave a wrong result."""


def named_tensors(tree: Any) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in tree_flatten_with_path(tree)[0]:
        if isinstance(leaf, Tensor):
            yield keystr(path).lstrip(".") or "the result", leaf


def copied(call: Any, float_type: torch.dtype | None = None) -> Any:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(float_type if float_type and tensor.is_floating_point() else tensor.dtype, copy=True)

    return tree_map_only(Tensor, copy, call)


def run_fenced(operation: Operation, call: Any) -> tuple[Any, Any]:
    """Runs it on copies that lie between fences, which show stray writes and poison stray reads.

    Returns the copies and the result.
    """
    fences = []

    def fenced(tensor: Tensor) -> Tensor:
        memory = torch.full((tensor.nbytes + 2 * _FENCE_BYTES,), _FENCE, dtype=torch.uint8, device=tensor.device)
        fences.extend([memory[:_FENCE_BYTES], memory[-_FENCE_BYTES:]])
        return memory[_FENCE_BYTES:-_FENCE_BYTES].view(tensor.dtype).view(tensor.shape).copy_(tensor).detach()

    arguments = tree_map_only(Tensor, fenced, call)
    result = operation(*arguments)
    if not (torch.cat(fences) == _FENCE).all():
        raise Mismatch("it wrote outside its arguments")
    return arguments, result


def _without_gaps(call: Any) -> Any:
    """A missing cell would not equal itself."""
    return call._replace(data=call.data.nan_to_num(-1)) if isinstance(call, UpdatesCall) else call


def _expect_close(name: str, got: Tensor, wanted: Tensor, tolerance: float, start: Tensor | None = None) -> None:
    if got.shape != wanted.shape:
        raise Mismatch(f"{name} has the shape {tuple(got.shape)}, not {tuple(wanted.shape)}")
    if not wanted.is_floating_point() or not wanted.numel() or (start is not None and torch.equal(start, wanted)):
        if not torch.equal(got.to(wanted.dtype), wanted):
            raise Mismatch(f"{name} differs from the reference's in {int((got != wanted).sum())} places")
        return
    error, change = got - wanted, wanted if start is None else wanted - start
    # The largest entry shows one wrong column among hundreds, which the whole norm may not.
    for order, allowance in ((2, tolerance), (torch.inf, 4 * tolerance)):
        off, size, whole = (float(torch.linalg.vector_norm(tensor, order)) for tensor in (error, change, wanted))
        if not off <= allowance * size + 4e-7 * whole:
            raise Mismatch(
                f"{name} is off by {off / max(size, 1e-30):.2g} of its change, where {allowance:.2g} is allowed"
            )


def _tolerance(job: Job, low_precision: float) -> float:
    """In a narrow layer, no averaging hides the rounding of a difference."""
    exact = job.highest or job.weight_type == torch.float64
    return (FP32_TOLERANCE if exact else low_precision) * (1 + 16 / min(job.visible, job.hidden))


def _expect_state(got: Call, wanted: Call, start: Call, tolerance: float) -> None:
    for (name, value), (_, expected), (_, before) in zip(*map(named_tensors, (got, wanted, start)), strict=True):
        _expect_close(name, value, expected, tolerance, before)


def _check_adaptive(operation: Operation, job: Job, call: PassesCall | StepsCall, exact_type: torch.dtype) -> None:
    start, wanted = copied(call, exact_type), copied(call, exact_type)
    expected = reference.for_job(job)(*wanted)
    got, result = run_fenced(operation, call)
    # The published rule's slopes jump where rounding changes a sum's sign.
    tolerance = _tolerance(job, BF16_TOLERANCE * (2 if call.rule.name == "published" else 1))
    _expect_state(got, wanted, start, tolerance)
    if isinstance(call, StepsCall):
        for column in range(expected.shape[1]):
            _expect_close(f"column {column} of the log", result[:, column], expected[:, column], 2 * tolerance)
    else:
        for (name, value), wanted_value in zip(named_tensors(result), expected, strict=True):
            _expect_close(name, value, wanted_value, tolerance)


class _TieWatcher:
    """Wraps the random stream, and notes the chains in which rounding could have changed a draw."""

    def __init__(self) -> None:
        self.ties: list[Tensor] = []

    def __call__(self, rng: Tensor, first_chain: int) -> "_TieWatcher":
        self.below, self.above = PhiloxStream(rng, first_chain), PhiloxStream(rng, first_chain)
        return self

    def sample(self, probabilities: Tensor) -> Tensor:
        states = self.below.sample(probabilities - NEAR_TIE)
        self.ties.append((states != self.above.sample(probabilities + NEAR_TIE)).any(1))
        return states

    def invert(self, quantiles: Callable[[Tensor], Tensor], chains: int, columns: int) -> Tensor:
        uniforms = self.below.uniforms(chains, columns).double()
        self.above.draw += 1
        lower, upper = (quantiles((uniforms + shift).clamp(2**-24, 1 - 2**-24)) for shift in (-NEAR_TIE, NEAR_TIE))
        self.ties.append(((upper - lower).abs() > GAUSSIAN_TOLERANCE / 4).any(1))
        return quantiles(uniforms)

    def close(self) -> None:
        self.below.close()


def _check_chains(operation: Operation, maker: Maker, call: SweepsCall | UpdatesCall, exact_type: torch.dtype) -> None:
    """One flipped bit forks a chain, so chains that meet a near-tie are given other starts until none does."""
    job, starts = maker.job, call.visible if isinstance(call, SweepsCall) else call.state.chains
    for attempts_left in reversed(range(8)):
        watcher, wanted = _TieWatcher(), copied(call, exact_type)
        expected = reference.for_job(job)(*wanted, stream_type=watcher)
        of_chains = len(watcher.ties) - 2 * FILLING_SWEEPS * job.fills
        tied, tied_rows = torch.stack(watcher.ties[:of_chains]).any(0), watcher.ties[of_chains:]
        if not (attempts_left and any(ties.any() for ties in watcher.ties)):
            break
        if isinstance(call, SweepsCall):
            starts.copy_(torch.where(tied[:, None], maker.visible_states(len(starts), starts.dtype), starts))
            continue
        starts.copy_(torch.where(tied[:, None], maker.states(len(starts), job.hidden, starts.dtype), starts))
        if tied_rows:
            rows = call.order[torch.stack(tied_rows).any(0)]
            call.data[rows] = maker.data(len(rows))
    got, result = run_fenced(operation, call)
    layers = (
        [("visible", got.visible, wanted.visible), ("hidden", got.hidden, wanted.hidden)]
        if isinstance(call, SweepsCall)
        else [("chains", got.state.chains, wanted.state.chains)]
    )
    for name, states, wanted_states in layers:
        same = (states.double() - wanted_states.double()).abs() <= GAUSSIAN_TOLERANCE * (job.units is not None)
        if forked := int((~same.all(1) & ~tied).sum()):
            raise Mismatch(f"{name} differs from the reference's in {forked} of {len(states)} chains")
        states.copy_(wanted_states)  # what still differs comes from a near-tie
    got, wanted, start = map(_without_gaps, (got, wanted, copied(call, exact_type)))
    _expect_state(got, wanted, start, _tolerance(job, FP16_TOLERANCE))
    if job.tempered:
        result = torch.where(tied, expected, result)
    _expect_close("the result", result, expected, FP32_TOLERANCE)


def _check_jumps(operation: Operation, job: Job, call: JumpsCall, exact_type: torch.dtype) -> None:
    """A chain's jump hangs on several comparisons, so one chain in a hundred may have met a near-tie."""
    for _ in range(2):  # from random states, nearly any jump is accepted
        reference.for_job(job)(*call)
    wanted = copied(call, exact_type)
    expected = reference.for_job(job)(*wanted)
    got, accepted = run_fenced(operation, call)
    chains = len(expected)
    forked = int(((got.hidden != wanted.hidden).any(1) | (accepted != expected)).sum())
    if forked > round(chains / 100):
        raise Mismatch(f"the jump differs from the reference's in {forked} of {chains} chains")
    got.hidden.copy_(wanted.hidden)
    _expect_state(got, wanted, copied(call, exact_type), FP32_TOLERANCE)


def check_values(operation: Operation, job: Job, rows: int, chains: int, seed: int = 0) -> None:
    """Raises Mismatch unless a short call leaves what the reference leaves, and touches nothing else."""
    maker = Maker(job, seed)
    work = job.products * max(rows, chains) * job.visible * job.hidden
    exact_type = torch.float64 if work <= _MOST_FLOAT64_WORK else job.weight_type
    # After one update the weights are no longer exact in fp16, and chains fork.
    call = maker.call(1 if job.rows and job.chains else 2, rows, chains)
    if isinstance(call, UpdatesCall):
        call = call._replace(rule=call.rule._replace(sweeps=min(call.rule.sweeps, 3)))
    with full_precision():
        if isinstance(call, (PassesCall, StepsCall)):
            _check_adaptive(operation, job, call, exact_type)
        elif isinstance(call, JumpsCall):
            _check_jumps(operation, job, call, exact_type)
        else:
            _check_chains(operation, maker, call, exact_type)


def check_repeats(operation: Operation, job: Job, rows: int, chains: int, steps: int = 5, seed: int = 0) -> None:
    """Raises Mismatch unless one call of several steps gives the bits of a call for each. A race shows here."""
    call = Maker(job, seed).call(steps, rows, chains)
    if isinstance(call, UpdatesCall):
        call = call._replace(rule=call.rule._replace(sweeps=min(call.rule.sweeps, 3)))
    whole, parts = copied(call), copied(call)
    result = operation(*whole)
    if isinstance(call, (PassesCall, JumpsCall)):
        again = operation(*parts)
    elif isinstance(call, SweepsCall):
        again = torch.stack([operation(*step) for step in single_steps(parts)]).sum(0)
        _expect_close("the log-weights of separate sweeps", again, result, 1e-9)
        result = again
    else:
        again = torch.cat([operation(*step) for step in single_steps(parts)])
    whole, parts = _without_gaps(whole), _without_gaps(parts)
    for (name, first), (_, second) in zip(
        [*named_tensors(whole), *named_tensors(result)], [*named_tensors(parts), *named_tensors(again)], strict=True
    ):
        if not torch.equal(first, second):
            raise Mismatch(f"{name} does not repeat bit for bit")


def checked_sizes(job: Job) -> tuple[int, int]:
    """Rows and chains that leave the last tile part empty."""
    rows, chains = (capped(job, count - 3 * (count > 8), CHECKED_VALUES) for count in (job.rows, job.chains))
    return rows, chains


def check(operation: Operation, job: Job) -> None:
    """Both checks."""
    rows, chains = checked_sizes(job)
    check_values(operation, job, rows, chains)
    check_repeats(operation, job, rows, chains)
