"""Counts the launches and the bytes of one step at 128 x 784 x 500, with no GPU: python tests/count_traffic.py

Bytes are those that kernels load and store, whether or not a cache serves them. A count is the difference between a
call of 16 steps and one of 4 (2 and 1 in Triton's interpreter), which leaves out what a call does once.
"""

import os
from collections import Counter
from functools import partial
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"

import torch  # noqa: E402
from cuda_only_pytorch import add_products_with_fp32_sums  # noqa: E402
from route_support import CPU, Place  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder  # noqa: E402

from fastrbm_kernels.job import Card  # noqa: E402
from fastrbm_kernels.routes import GraphRoute, TritonRoute  # noqa: E402
from fastrbm_kernels.routes.graph import noise  # noqa: E402
from fastrbm_kernels.trial.problems import Maker  # noqa: E402

# The interpreter runs programs one after another, so only a grid of one can pass a barrier.
CARD = Card(capability=90, multiprocessors=1, shared_memory=232448)
WORKS = {"ReLU step": "steps", "sweep": "sweeps", "PCD-1": "updates"}
counts = Counter()


def count_launch(*tensors):
    counts["launches"] += 1
    counts["bytes"] += sum(tensor.nbytes for tensor in tree_leaves(tensors) if isinstance(tensor, torch.Tensor))


class PyTorchKernels(TorchDispatchMode):
    """Each reads its inputs and writes its outputs once."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if not function.is_view and "empty" not in function.__name__:
            overwrites = function.__name__.startswith("copy_")
            count_launch(arguments[overwrites:], result)
        return result


def noise_kernel(seed, draws, chains, unit_pairs, biases):
    with _disable_current_modes():
        pairs = torch.zeros(len(draws), len(chains), len(unit_pairs), dtype=torch.int64)
    count_launch(draws, chains, unit_pairs, biases, pairs)
    return pairs


def graph_counts(place, job, steps):
    call = Maker(job).call(steps, job.rows, job.chains, ragged=False)
    with (
        patch.object(noise, "in_plain_pytorch", noise.in_one_kernel),
        patch.object(noise, "_kernel", lambda: noise_kernel),
    ):
        operation = place.route.prepare(job, "plain")
        with PyTorchKernels():
            operation(*call)


def counting(method, mask_at):
    def counted(builder, pointers, *rest):
        counts["bytes"] += int(rest[mask_at].data.sum()) * pointers.get_element_ty().primitive_bitwidth // 8
        return method(builder, pointers, *rest)

    return counted


def triton_counts(place, job, steps):
    def launch(executor, *arguments, run=GridExecutor.__call__, **options):
        counts["launches"] += 1
        return run(executor, *arguments, **options)

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    variant = next(name for name in place.route.variants(job) if not name.endswith("tma"))
    with (
        patch.multiple(
            InterpreterBuilder, create_masked_load=counting(load, 0), create_masked_store=counting(store, 1)
        ),
        patch.object(GridExecutor, "__call__", launch),
    ):
        place.route.prepare(job, variant)(*Maker(job).call(steps, job.rows, job.chains, ragged=False))


def for_one_step(count, few, many):
    totals = []
    for steps in (few, many):
        counts.clear()
        count(steps)
        totals.append(dict(counts))
    return [(totals[1][name] - totals[0][name]) / (many - few) for name in ("launches", "bytes")]


if __name__ == "__main__":
    add_products_with_fp32_sums()
    for route, count, lengths in [(GraphRoute(), graph_counts, (4, 16)), (TritonRoute(), triton_counts, (1, 2))]:
        for work, kind in WORKS.items():
            place = Place(route, CPU, CARD)
            launches, moved = for_one_step(partial(count, place, place.job(kind, 784, 500, rows=128)), *lengths)
            print(f"{route.name}, {work}: {launches:.0f} launches, {moved / 1e6:.1f} MB", flush=True)
