"""The operators as another framework would call them."""

import threading
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from fastrbm import ReluRBM, ops
from fastrbm.ops import library
from fastrbm.runtime import arrays

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parameters(device=DEVICE):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random).mul(0.3).to(device) for shape in ((9, 5), (9,), (5,))]


def rows(device=DEVICE):
    return torch.rand(12, 9, generator=torch.Generator().manual_seed(1)).to(device)


def calls(device=DEVICE):
    """Each operator's public function and arguments."""
    data, order, ones = rows(device), torch.arange(12, device=device), torch.ones(3, device=device)
    chains = (data.clone(), data.new_zeros(12, 5), parameters(device), ops.random_state(0, device), 2)
    weighted = ops.weighted_state(parameters(device), data.mean(0), 7)
    return {
        "adaptive_passes": (data, ops.adaptive_state(parameters(device))),
        "adaptive_steps": (data, order, ones, ops.adaptive_state(parameters(device))),
        "gibbs_sweeps": chains,
        "weighted_updates": (data, order, ones / 10, ones, weighted),
    }


def leaves(tree):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if hasattr(leaf, "shape")]


def converted(arguments, convert):
    """Every array but the random state, which is always a tensor."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t if t.shape == (2,) else convert(t), arguments)


@pytest.mark.parametrize("name", calls())
def test_opcheck(name, monkeypatch):
    operator, seen = getattr(torch.ops.fastrbm, name), []
    with monkeypatch.context() as patch:
        patch.setattr(torch.ops.fastrbm, name, lambda *arguments: (seen.append(arguments), operator(*arguments))[1])
        getattr(ops, name)(*calls()[name])
    assert set(torch.library.opcheck(operator.default, seen[0]).values()) == {"SUCCESS"}


def test_all_operators_compile_into_one_graph():
    def everything(arguments):
        return [
            ops.adaptive_passes(*arguments["adaptive_passes"]),
            ops.adaptive_steps(*arguments["adaptive_steps"]),
            ops.gibbs_sweeps(*arguments["gibbs_sweeps"]),
            ops.weighted_updates(*arguments["weighted_updates"]),
        ]

    eager, traced, compiled = calls(), calls(), torch.compile(everything, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(
            leaves([compiled(traced), traced]), leaves([everything(eager), eager]), rtol=0, atol=0
        )


@pytest.mark.parametrize("name", calls())
def test_jax_arrays_come_back_as_jax_and_are_never_written(name):
    device = torch.from_dlpack(jnp.zeros(1)).device
    expected, arguments = (
        getattr(ops, name)(*calls(device)[name]),
        converted(calls(device)[name], lambda t: jnp.array(t.cpu().numpy())),
    )
    given = [array for array in leaves(arguments) if not isinstance(array, torch.Tensor)]
    before = [np.array(array) for array in given]
    for got, wanted in zip(leaves(getattr(ops, name)(*arguments)), leaves(expected), strict=True):
        assert isinstance(got, jnp.ndarray) or got.dtype == torch.int64
        np.testing.assert_array_equal(got.cpu() if isinstance(got, torch.Tensor) else got, wanted.cpu())
    assert all(map(np.array_equal, given, before))


def test_foreign_arrays_are_not_copied():
    array = jnp.ones((64, 64))
    assert arrays.as_tensor(array).data_ptr() == array.unsafe_buffer_pointer()
    data, order, cooldown, state = converted(calls("cpu")["adaptive_steps"], torch.Tensor.numpy)
    before = state.weight.copy()
    assert np.shares_memory(ops.adaptive_steps(data, order, cooldown, state)[0].weight, state.weight)
    assert not np.array_equal(state.weight, before)


FAULTS = {
    "dtype": (TypeError, lambda t: t.to(torch.int16)),
    "shape": (ValueError, lambda t: t[..., None]),
    "strides": (ValueError, lambda t: t[..., :1].expand(t.shape)),
    "device": ((ValueError, RuntimeError), lambda t: t.to("cpu" if t.is_cuda else "meta")),
}


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "device" or DEVICE.type == "cuda"])
@pytest.mark.parametrize("name", calls())
def test_a_fault_in_any_argument_is_refused_before_anything_changes(name, fault):
    error, spoil = FAULTS[fault]
    flat, structure = torch.utils._pytree.tree_flatten(calls()[name])
    for index in (index for index, leaf in enumerate(flat) if isinstance(leaf, torch.Tensor)):
        with pytest.raises(error, match=fault if fault != "device" else "is on"):
            getattr(ops, name)(*structure.unflatten([*flat[:index], spoil(flat[index]), *flat[index + 1 :]]))
    torch.testing.assert_close(leaves(flat), leaves(calls()[name]), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adaptive_steps", "weighted_updates"])
def test_a_32_bit_order_reaches_the_route_as_64_bits(name, monkeypatch):
    """A kernel is built for one type of index, and would misread another."""
    launched = []
    monkeypatch.setattr(library, "operation_for", lambda job: lambda *given: launched.extend(given) or given[0])
    data, order, *rest = calls()[name]
    getattr(ops, name)(data, order.int(), *rest)
    assert [tensor.dtype for tensor in leaves(launched) if tensor.shape == order.shape] == [torch.int64]


def test_impossible_calls_are_refused():
    data, order, cooldown, state = calls()["adaptive_steps"]
    with pytest.raises(ValueError, match="Each step needs a row"):
        ops.adaptive_steps(data, order[:2], cooldown, state)
    with pytest.raises(ValueError, match="share memory"):
        ops.adaptive_steps(data, order, cooldown, state._replace(visible_velocity=state.visible_mean))
    with pytest.raises(ValueError, match=r"shape \(12, 8\)"):
        ops.adaptive_steps(data[:, :8].contiguous(), order, cooldown, state)
    with pytest.raises(ValueError, match="multiple of 16"):
        ops.gibbs_sweeps(*calls()["gibbs_sweeps"], first_chain=3)


@pytest.mark.parametrize("chains", [45, 9001])
def test_sharing_out_chains_does_not_change_their_draws(chains):
    def swept(start, stop):
        visible, hidden = rows().repeat(800, 1)[start:stop].clone(), torch.empty(stop - start, 5, device=DEVICE)
        return ops.gibbs_sweeps(
            visible, hidden, parameters(), ops.random_state(3, DEVICE), 4, first_chain=start
        ).visible

    assert torch.equal(swept(0, chains), torch.cat([swept(0, 16), swept(16, chains)]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adaptive_steps", "gibbs_sweeps", "weighted_updates"])
def test_a_replayed_graph_equals_repeated_calls(name):
    function, eager, captured, graph = getattr(ops, name), calls()[name], calls()[name], torch.cuda.CUDAGraph()
    function(*calls()[name])  # compiles
    with torch.cuda.graph(graph):
        function(*captured)
    for _ in range(3):
        graph.replay()
        function(*eager)
        torch.testing.assert_close(leaves(captured), leaves(eager), rtol=0, atol=0)


@pytest.mark.gpu
def test_the_current_stream_and_the_tensors_device_are_honoured():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    expected, arguments = ops.gibbs_sweeps(*calls()["gibbs_sweeps"]), calls(device)["gibbs_sweeps"]
    start, side = arguments[0].clone(), torch.cuda.Stream(device)
    arguments[0].zero_()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        arguments[0].copy_(start)  # a launch on any other stream would run before this
        with torch.cuda.device(0):
            got = ops.gibbs_sweeps(*arguments)
    side.synchronize()
    assert torch.equal(got.visible.cpu(), expected.visible.cpu())


@pytest.mark.gpu
def test_cupy_arrays_are_updated_in_place():
    cupy = pytest.importorskip("cupy")
    arguments = converted(calls()["gibbs_sweeps"], cupy.from_dlpack)
    visible = ops.gibbs_sweeps(*arguments).visible
    assert isinstance(visible, cupy.ndarray) and visible.data.ptr == arguments[0].data.ptr
    assert torch.equal(torch.from_dlpack(visible), ops.gibbs_sweeps(*calls()["gibbs_sweeps"]).visible)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB")
    count, model = 2**21 + 64, [torch.randn(shape, device=DEVICE) / 30 for shape in ((1024, 16), (1024,), (16,))]
    data = torch.zeros(count, 1024, dtype=torch.bool, device=DEVICE)
    data[-64:] = torch.rand(64, 1024, device=DEVICE) < 0.5
    tail, order, one = data[-64:].clone(), torch.arange(64, device=DEVICE), torch.ones(1, device=DEVICE)
    far, near = (
        ops.adaptive_steps(source, order + start, one, ops.adaptive_state([p.clone() for p in model]))[0].weight
        for source, start in ((data, count - 64), (tail, 0))
    )
    assert torch.equal(far, near)
    for chains, first in ((data, 0), (tail, count - 64)):
        ops.gibbs_sweeps(
            chains, chains.new_empty(len(chains), 16), model, ops.random_state(0, DEVICE), first_chain=first
        )
    assert (data[-64:] == tail).all(1).sum() >= 60  # other tiles round differently, and a near-tie forks a chain


class Foreign:
    """An array of a library that knows nothing of PyTorch's streams."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return torch.utils.dlpack.DLDeviceType.kDLCUDA, self.tensor.device.index

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda tensor: (tensor, torch.cuda.current_device()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*calls(), "transform"])
def test_a_foreign_input_is_held_until_the_kernels_have_read_it(name, monkeypatch):
    monkeypatch.setattr(torch, "from_dlpack", lambda array: array.tensor)
    finished, held = threading.Event(), []
    monkeypatch.setattr(arrays, "_wait_holding", lambda event, tensors: (finished.wait(60), held.extend(tensors)))
    if name == "transform":
        data = rows()
        ReluRBM.from_parameters(*parameters()).transform(Foreign(data))
    elif name == "gibbs_sweeps":
        visible, hidden, (data, *biases), *rest = calls()[name]
        ops.gibbs_sweeps(visible, hidden, [Foreign(data), *biases], *rest)
    else:
        data, *rest = calls()[name]
        getattr(ops, name)(Foreign(data), *rest)
    assert not held, "the call itself must not wait"
    finished.set()
    arrays._holder.submit(int).result()
    assert any(tensor is data for tensor in held)


@pytest.mark.gpu
def test_a_result_is_exported_from_its_own_device(monkeypatch):
    monkeypatch.setattr(torch, "from_dlpack", lambda array: array.tensor)
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    data, state = calls(last)["adaptive_passes"]
    _, current_device = ops.adaptive_passes(Foreign(data), state).hidden
    assert current_device == last.index and torch.cuda.current_device() == 0


def test_a_call_like_an_earlier_one_is_still_checked_for_shared_memory():
    data, order, cooldown, state = calls()["adaptive_steps"]
    ops.adaptive_steps(data, order, cooldown, state)
    with pytest.raises(ValueError, match="share memory"):
        ops.adaptive_steps(data, order, cooldown, state._replace(visible_velocity=state.visible_mean))
    with pytest.raises(ValueError, match="no rows"):
        ops.adaptive_steps(data[:0], order, cooldown, state)
