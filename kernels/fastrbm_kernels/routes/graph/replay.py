"""Turns a function that is called again and again into a CUDA graph."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm_kernels.job import Job

Function = Callable[..., tuple[Tensor, ...]]

_MOST_GRAPHS, _MOST_SIGHTINGS = 32, 256
# A graph holds on to its temporaries. With more values than this, a step's kernels outlast their launches anyway.
_MOST_VALUES = 2**23
_MOST_PRODUCTS = 512


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    stream: Hashable
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


_lock = threading.Lock()
_graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
_sightings: OrderedDict[Hashable, None] = OrderedDict()
# cuBLAS has a workspace for each stream, which graphs that may run at the same time must not share.
_capture_streams: dict[Hashable, torch.cuda.Stream] = {}


def graph_lengths(steps: int, products: int, longest: int = 64) -> Iterator[int]:
    """Cuts `steps` steps of so many products each into powers of 4, so that a few graphs serve every count."""
    length = 64
    while steps:
        if length > max(min(steps, longest, _MOST_PRODUCTS // products), 1):
            length //= 4
        else:
            yield length
            steps -= length


def worth_a_graph(job: Job, products: int) -> bool:
    """Collectives stay out of graphs, since capturing them needs care from whoever set up the process group."""
    values = max(job.rows, job.chains) * (job.visible + job.hidden) + job.visible * job.hidden
    return job.device.type == "cuda" and not job.distributed and values <= _MOST_VALUES and products <= _MOST_PRODUCTS


def _capture(function: Function, inputs: Sequence[Tensor], stream: Hashable) -> _Graph:
    # Graphs on one stream never overlap, and their outputs are copied at once, so they can share their memory.
    pool = next((other.graph.pool() for other in _graphs.values() if other.stream == stream), None)
    if stream not in _capture_streams:
        _capture_streams[stream] = torch.cuda.Stream(inputs[0].device)
    own_inputs = [tensor.clone() for tensor in inputs]
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would wait for the whole device. "thread_local" lets the feed's thread go on copying.
    with torch.cuda.stream(_capture_streams[stream]):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            outputs = function(*own_inputs)
        finally:
            graph.capture_end()
    return _Graph(graph, stream, own_inputs, outputs)


def replayed(
    function: Function, inputs: Sequence[Tensor], fixed: Sequence[Tensor], settings: Hashable
) -> tuple[Tensor, ...]:
    """`function(*inputs)`: directly the first time, which also warms it up, and as a graph from then on.

    The function must leave `inputs` as they are. `fixed` are the other tensors that it reads or writes, whose
    addresses a graph keeps, and `settings` stands for everything else that it depends on.
    """
    if torch.cuda.is_current_stream_capturing():  # the caller is making a graph of their own
        return function(*inputs)
    stream = (inputs[0].device, torch.cuda.current_stream().cuda_stream)
    key = (
        settings,
        stream,
        threading.get_ident(),  # a thread's first product sets up cuBLAS, which no capture allows
        torch.is_inference_mode_enabled(),
        tuple((tensor.shape, tensor.dtype) for tensor in inputs),
        tuple(tensor.data_ptr() for tensor in fixed),
    )
    with _lock:
        if key in _sightings:
            del _sightings[key]
            _graphs[key] = _capture(function, inputs, stream)
            if len(_graphs) > _MOST_GRAPHS:
                _graphs.popitem(last=False)
        if key in _graphs:
            _graphs.move_to_end(key)
            graph = _graphs[key]
            for own, given in zip(graph.inputs, inputs, strict=True):
                own.copy_(given)
            graph.graph.replay()
            return tuple(output.clone() for output in graph.outputs)
        _sightings[key] = None
        if len(_sightings) > _MOST_SIGHTINGS:
            _sightings.popitem(last=False)
    return function(*inputs)
