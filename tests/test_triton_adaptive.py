import pytest
import torch
from kernel_support import GRIDS, job_for, prepared, strict_launches

from fastrbm_kernels.job import PASSES, STEPS
from fastrbm_kernels.state import LOG_ERROR, Rule
from fastrbm_kernels.trial.checks import check_repeats, check_values, copied
from fastrbm_kernels.trial.problems import Maker

__all__ = ["strict_launches"]

RULES = {
    "stable": Rule(target_scale=0.75),
    "linear": Rule(linear_output=True),
    "constant": Rule("constant", constant_step=0.003),
    "published": Rule("published", 1.25, 0.3, target_scale=0.75),
}


def check(rows, visible, hidden, rule, grid="fused", variant="small", operation=STEPS, **fields):
    job = job_for(operation, visible, hidden, rows=rows, rule=rule, **fields)
    check_values(prepared(job, grid, variant), job, rows, chains=0)


@pytest.mark.parametrize(
    ("rule", "grid"), [*(("stable", grid) for grid in GRIDS), *((rule, "fused") for rule in list(RULES)[1:])]
)
def test_steps_match_the_reference(rule, grid):
    check(67, 37, 19, RULES[rule], grid)


@pytest.mark.parametrize("rule", ["stable", "published"])
def test_layer_steps_match_the_reference(rule):
    check(35, 19, 37, RULES[rule], hidden_type=torch.float32)


@pytest.mark.parametrize("rule", ["stable", "published"])
@pytest.mark.parametrize(("rows", "visible", "hidden"), [(1, 1, 1), (2, 5, 70)])
def test_tiny_batches_and_layers(rows, visible, hidden, rule):
    check(rows, visible, hidden, RULES[rule], "one")


def test_mnist_shape_in_low_precision():
    check(20, 784, 500, RULES["stable"], highest=False, visible_type=torch.bool)


@pytest.mark.parametrize("variant", ["medium", "large", "large-tma"])
@pytest.mark.parametrize("rule", [Rule(), Rule("published", 1.25, 1.0)], ids=["stable", "published"])
def test_every_variant(rule, variant):
    check(140, 70, 140, rule, variant=variant, highest=False)


@pytest.mark.parametrize(("rule", "grid"), [("stable", "fused"), ("constant", "phases"), ("published", "fused")])
def test_ranks_match_the_reference(rule, grid):
    check(20, 37, 19, RULES[rule], grid, distributed=True)


@pytest.mark.parametrize("rule", ["stable", "published"])
def test_passes_match_the_reference_and_change_nothing(rule):
    check(40, 37, 19, RULES[rule], operation=PASSES)


def test_one_launch_equals_several_bit_for_bit():
    job = job_for(STEPS, 37, 19, highest=False, rows=64, rule=Rule())
    check_repeats(prepared(job), job, rows=33, chains=0, steps=2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", ["stable", "constant", "published"])
@pytest.mark.parametrize("fault", ["index -1", "index 1e12", "data inf", "data nan", "data 1e12", "targets -inf"])
def test_a_spoiled_batch_changes_nothing(fault, rule):
    """At 1e12 the error is finite, but the gradient's squares are not."""
    where, value = fault.split()
    job = job_for(STEPS, 5, 3, rows=8, rule=RULES[rule], hidden_type=torch.float32 if where == "targets" else None)
    call = Maker(job).call(steps=1, rows=8, chains=0)
    if where == "index":
        call.order[2] = int(float(value))
    else:
        getattr(call, where)[call.order[2], 1] = float(value)
    start = copied(call.state)
    log = prepared(job, "one")(*call)
    assert log[0, LOG_ERROR].isnan()
    assert all(map(torch.equal, call.state, start))
