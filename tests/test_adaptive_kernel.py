import pytest
import torch
from kernel_support import DEVICE, GRIDS, in_float64, on_device, plan_for, relative_error, strict_launches

from fastrbm_kernels.reference import adaptive as reference
from fastrbm_kernels.routes.triton import adaptive, launch, plan
from fastrbm_kernels.state import AdaptiveState, Rule

__all__ = ["strict_launches"]

RULES = {
    "stable": Rule(),
    "linear": Rule(linear_output=True),
    "constant": Rule("constant", constant_step=0.003),
    "published": Rule("published", 1.25, 0.3),
}
# bf16 keeps 8 bits and the interpreter's fp16 11. The published rule's slopes jump where rounding flips a sign.
LOW_PRECISION = 1.5e-2


def problem(rows, visible, hidden, rule, supervised=False):
    random = torch.Generator().manual_seed(rows + visible)

    def normal(*shape, scale=1.0):
        return torch.randn(shape, generator=random) * scale

    centred = float(rule.name != "published")
    parameters = [normal(visible, hidden, scale=(visible + hidden) ** -0.5), normal(visible), normal(hidden, scale=0.2)]
    velocities = [normal(*p.shape, scale=1e-4 * centred) for p in parameters]
    means = [normal(visible, scale=0.2 * centred), normal(hidden, scale=0.2 * centred)]
    state = AdaptiveState(*parameters, *velocities, *means, 1 + normal(visible, scale=0.1))
    order = torch.randperm(rows + 3, generator=random)[:rows]
    return normal(rows + 3, visible) + 0.5, normal(rows + 3, hidden) if supervised else None, order, state


def run_kernel(data, targets, order, cooldown, state, rule, highest, launch_plan, all_reduce=None):
    state = on_device(state)
    arguments = [None if t is None else t.to(DEVICE) for t in (data, targets, order, cooldown)]
    return state, adaptive.adaptive_steps(*arguments, state, rule, all_reduce, highest, launch_plan)


def check(rows, steps, visible, hidden, rule, grid, highest=True, supervised=False, tiles=None, all_reduce=None):
    data, targets, order, start = problem(rows, visible, hidden, rule, supervised)
    cooldown, expected = torch.linspace(1, 0.5, steps), in_float64(start)
    expected_log = reference.adaptive_steps(data, targets, order, cooldown, expected, rule)
    launch_plan = plan_for(grid, -(-rows // steps), visible, hidden, highest, tiles)
    got, log = run_kernel(data, targets, order, cooldown, start, rule, highest, launch_plan, all_reduce)
    tolerance = 5e-4 if highest else LOW_PRECISION
    for name, value, wanted, before in zip(AdaptiveState._fields, got, expected, start, strict=True):
        assert relative_error(value, wanted, before) < tolerance, name
    torch.testing.assert_close(log.cpu().double(), expected_log, rtol=tolerance, atol=1e-9)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("rule", RULES)
def test_steps_match_the_reference(rule, grid):
    check(131, 2, 37, 19, RULES[rule], grid)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("rule", ["stable", "published"])
def test_layer_steps_match_the_reference(rule, grid):
    check(71, 2, 19, 37, RULES[rule], grid, supervised=True)


@pytest.mark.parametrize("rule", ["stable", "published"])
@pytest.mark.parametrize(("rows", "steps", "visible", "hidden"), [(2, 2, 1, 1), (4, 3, 5, 70)])
def test_tiny_batches_and_layers(rows, steps, visible, hidden, rule):
    check(rows, steps, visible, hidden, RULES[rule], "fused")


@pytest.mark.parametrize(("rule", "grid"), [("stable", "fused"), ("published", "phases")])
def test_mnist_shape_in_low_precision(rule, grid):
    check(40, 1, 784, 500, RULES[rule], grid, highest=False)


@pytest.mark.parametrize("tiles", [plan.SMALL, plan.MEDIUM, plan.LARGE])
def test_every_tile_size(tiles):
    check(280, 2, 70, 140, RULES["stable"], "phases", highest=False, tiles=tiles)


@pytest.mark.parametrize("rule", ["stable", "constant", "published"])
def test_ranks_phases_equal_one_step_on_the_joined_batch(rule):
    data, _, order, start = problem(40, 37, 19, RULES[rule])
    cooldown, expected = torch.ones(1), in_float64(start)
    expected_log = reference.adaptive_steps(data, None, order.repeat(2), cooldown, expected, RULES[rule])
    got, log = run_kernel(
        data, None, order, cooldown, start, RULES[rule], True, plan_for("phases", 40, 37, 19, True), lambda t: t.mul_(2)
    )
    for value, wanted, before in zip(got, expected, start, strict=True):
        assert relative_error(value, wanted, before) < 5e-4
    torch.testing.assert_close(log.cpu().double(), expected_log, rtol=5e-4, atol=1e-9)


@pytest.mark.parametrize("rule", ["stable", "published"])
def test_passes_match_the_reference_and_change_nothing(rule):
    data, _, _, start = problem(40, 37, 19, RULES[rule])
    state = on_device(start)
    got = adaptive.adaptive_passes(data.to(DEVICE), state, RULES[rule], True, plan_for("fused", 43, 37, 19, True))
    for value, wanted in zip(got, reference.adaptive_passes(data, in_float64(start), RULES[rule]), strict=True):
        assert relative_error(value, wanted) < 1e-5
    assert all(torch.equal(after.cpu(), before) for after, before in zip(state, start, strict=True))


def test_one_launch_equals_two_bit_for_bit():
    data, _, order, start = problem(50, 37, 19, Rule())
    data, cooldown, launch_plan = data > 0.5, torch.ones(3), plan_for("fused", 17, 37, 19)
    whole, _ = run_kernel(data, None, order, cooldown, start, Rule(), False, launch_plan)
    half, _ = run_kernel(data, None, order[:17], cooldown[:1], start, Rule(), False, launch_plan)
    both, _ = run_kernel(data, None, order[17:], cooldown[1:], half, Rule(), False, launch_plan)
    assert all(map(torch.equal, whole, both))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("index", [-1, 10**12])
def test_a_row_outside_the_data_changes_nothing(index):
    data, _, order, start = problem(8, 5, 3, Rule())
    order[2] = index
    got, log = run_kernel(data, None, order, torch.ones(1), start, Rule(), True, plan_for("one", 8, 5, 3, True))
    assert log[0, 0].isnan()
    assert all(torch.equal(after.cpu(), before) for after, before in zip(got, start, strict=True))


def test_a_refused_cooperative_launch_goes_phase_by_phase(monkeypatch):
    kernel, refusals = adaptive.adaptive_kernel, []

    class Refusing:
        __name__ = "adaptive_kernel"

        def __getitem__(self, grid):
            def start(*arguments, **options):
                if options.get("launch_cooperative_grid"):
                    refusals.append(grid)
                    raise RuntimeError("Triton Error [CUDA]: too many blocks in cooperative launch")
                kernel[grid](*arguments, **options)

            return start

    monkeypatch.setattr(adaptive, "adaptive_kernel", Refusing())
    monkeypatch.setattr(launch, "_refused", set())
    for _ in range(2):
        check(8, 1, 5, 3, Rule(), "fused")
    assert len(refusals) == 1
