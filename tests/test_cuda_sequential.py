"""sequential.cu against the float64 reference: on the GPU if there is one, and otherwise emulated."""

import math

import pytest
import torch
from cuda_emulator import Fenced, choose_device, require_fit
from torch import Tensor

from fastrbm_kernels.reference.adaptive import adaptive_steps
from fastrbm_kernels.routes.cuda.layouts import plan_sequential
from fastrbm_kernels.routes.cuda.sequential import sequential_steps
from fastrbm_kernels.state import LOG_ERROR, LOG_STEPS, LOG_WIDTH, AdaptiveState, Rule

ROWS = 9
TOLERANCE = 5e-5  # of the update, not of the weights
RULES = {
    "published": Rule("published"),
    "published, other slopes": Rule("published", positive_slope=0.7, negative_slope=0.3),
    "published, linear": Rule("published", positive_slope=2, negative_slope=0.5, linear_output=True),
    "stable": Rule("stable"),
    "stable, linear": Rule("stable", negative_slope=0.2, linear_output=True),
    "constant": Rule("constant", constant_step=1e-3),
    "constant, bounded": Rule("constant", constant_step=10.0),
}
# Two blocks, the second not full, each with several slots of columns and a warp that is mostly padding.
AWKWARD = 70, 203


class Trainer:
    """A random model, on the device under test and in float64."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch, visible: int, hidden: int, scale: float = 1.3) -> None:
        self.device, card = choose_device(monkeypatch)
        layout = require_fit(plan_sequential(visible, hidden, card))
        torch.manual_seed(0)
        self.layout, self.fenced = layout, Fenced(self.device)
        weight = torch.randn(visible, hidden) / (visible**0.5 + hidden**0.5)
        biases = [0.1 * torch.randn(units) for units in (visible, hidden)]
        velocities = [torch.randn_like(tensor) for tensor in (weight, *biases)]
        means = [0.2 * torch.rand(units) for units in (visible, hidden)]
        self.start = AdaptiveState(weight, *biases, *velocities, *means, torch.tensor(scale))
        self.state = AdaptiveState(*map(self.fenced, self.start))

    def steps(self, data: Tensor, order: Tensor, cooldown: Tensor, rule: Rule) -> Tensor:
        log = sequential_steps(*map(self.fenced, (data, order, cooldown)), self.state, rule, self.layout)
        assert self.fenced.intact()
        return log.cpu()

    def check(self, log: Tensor, data: Tensor, order: Tensor, cooldown: Tensor, rule: Rule) -> None:
        expected = AdaptiveState(*(tensor.double() for tensor in self.start))
        expected_log = adaptive_steps(data, None, order, cooldown, expected, rule)
        assert log.shape == expected_log.shape and torch.equal(log.isnan(), expected_log.isnan())
        log, expected_log = log.nan_to_num(), expected_log.nan_to_num()
        assert ((log - expected_log).norm(dim=0) <= TOLERANCE * expected_log.norm(dim=0)).all()
        for name, start, actual, wanted in zip(expected._fields, self.start, self.state, expected, strict=True):
            replaced = name.endswith("velocity") and not torch.equal(wanted, start.double())
            update = wanted if replaced else wanted - start
            assert (actual.cpu() - wanted).norm() <= TOLERANCE * update.norm(), name

    def train_and_check(self, data: Tensor, rule: Rule, steps: int) -> None:
        order, cooldown = torch.randint(len(data), (steps,)), torch.linspace(1, 0.3, steps)
        self.check(self.steps(data, order, cooldown, rule), data, order, cooldown, rule)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_matches_the_reference(monkeypatch: pytest.MonkeyPatch, rule: str) -> None:
    trainer = Trainer(monkeypatch, *AWKWARD)
    trainer.train_and_check(torch.rand(ROWS, AWKWARD[0]) - 0.2, RULES[rule], steps=6)


@pytest.mark.parametrize(
    ("visible", "hidden", "dtype", "rule"),
    [
        (784, 500, torch.uint8, "stable"),
        (500, 784, torch.bfloat16, "published"),
        (805, 100, torch.float16, "stable, linear"),
        (37, 19, torch.float32, "published, other slopes"),
        (1, 1, torch.float32, "stable, linear"),
    ],
)
def test_shapes_and_data_types(
    monkeypatch: pytest.MonkeyPatch, visible: int, hidden: int, dtype: torch.dtype, rule: str
) -> None:
    trainer = Trainer(monkeypatch, visible, hidden, scale=1 / 200)
    trainer.train_and_check((256 * torch.rand(ROWS, visible)).to(dtype), RULES[rule], steps=4)


def test_a_long_launch_stays_with_the_reference(monkeypatch: pytest.MonkeyPatch) -> None:
    trainer = Trainer(monkeypatch, *AWKWARD)
    trainer.train_and_check(torch.rand(200, AWKWARD[0]), Rule("stable", negative_slope=0.2), steps=300)


@pytest.mark.parametrize("rule", ["published", "stable", "constant"])
def test_bad_rows_and_indices_are_logged_and_skipped(monkeypatch: pytest.MonkeyPatch, rule: str) -> None:
    trainer = Trainer(monkeypatch, *AWKWARD)
    data = torch.rand(ROWS, AWKWARD[0])
    data[0, -1] = math.nan
    order, cooldown = torch.tensor([-1, 3, 0, ROWS, 5, 2**32 + 1, 2**62]), torch.ones(7)
    log = trainer.steps(data, order, cooldown, RULES[rule])
    assert log[:, LOG_ERROR].isfinite().tolist() == [False, True, False, False, True, False, False]
    trainer.check(log, data, torch.tensor([0, 3, 0, 0, 5, 0, 0]), cooldown, RULES[rule])


@pytest.mark.parametrize(("value", "steps"), [(math.inf, 2), (1e30, 1), (0.5, 0)])
def test_with_no_finite_step_nothing_changes(monkeypatch: pytest.MonkeyPatch, value: float, steps: int) -> None:
    trainer = Trainer(monkeypatch, *AWKWARD)
    data = torch.full((1, AWKWARD[0]), value)
    log = trainer.steps(data, torch.zeros(steps, dtype=torch.int64), torch.ones(steps), Rule())
    assert log.shape == (steps, LOG_WIDTH) and not log[:, LOG_ERROR].isfinite().any()
    assert all(torch.equal(now.cpu(), start) for now, start in zip(trainer.state, trainer.start, strict=True))


@pytest.mark.parametrize("rule", ["published", "stable"])
def test_a_perfect_reconstruction_takes_no_step(monkeypatch: pytest.MonkeyPatch, rule: str) -> None:
    trainer = Trainer(monkeypatch, *AWKWARD)
    for tensor in trainer.state[1:-1]:
        tensor.zero_()
    log = trainer.steps(torch.zeros(1, AWKWARD[0]), torch.tensor([0]), torch.ones(1), RULES[rule])
    assert log[0, LOG_STEPS] == 0 and torch.equal(trainer.state.weight.cpu(), trainer.start.weight)


def test_split_launches_repeat_one_launch_bit_for_bit(monkeypatch: pytest.MonkeyPatch) -> None:
    whole, split = Trainer(monkeypatch, *AWKWARD), Trainer(monkeypatch, *AWKWARD)
    data, order = torch.rand(ROWS, AWKWARD[0]), torch.randperm(ROWS)
    log = whole.steps(data, order, torch.ones(ROWS), Rule())
    logs = [split.steps(data, part, torch.ones(len(part)), Rule()) for part in order.split([1, 2, 6])]
    assert torch.equal(log, torch.cat(logs)) and all(map(torch.equal, whole.state, split.state))


def test_a_row_past_32_bit_offsets(monkeypatch: pytest.MonkeyPatch) -> None:
    trainer = Trainer(monkeypatch, 784, 500, scale=1 / 200)
    data = torch.empty(2**31 // 784 + 2, 784, dtype=torch.uint8, device=trainer.device)  # pages stay untouched
    data[-1] = row = torch.randint(256, (784,), dtype=torch.uint8)
    order, cooldown = torch.tensor([len(data) - 1], device=trainer.device), torch.ones(1, device=trainer.device)
    log = sequential_steps(data, order, cooldown, trainer.state, Rule(), trainer.layout)
    trainer.check(log.cpu(), row[None], torch.tensor([0]), cooldown.cpu(), Rule())
