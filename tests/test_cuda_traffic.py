"""What one more step costs the training kernels on an emulated H100. Run with -s to see the counts."""

import pytest
from cuda_emulator import Traffic, last_traffic
from cuda_emulator.places import place_within, prepared

from fastrbm_kernels.state import Rule, UpdateRule
from fastrbm_kernels.trial.problems import Maker

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("variant", ["rows16", "rows32"])
@pytest.mark.parametrize(
    ("kind", "hidden", "rule", "barriers", "most_megabytes"),
    [
        ("steps", 256, Rule(), 5, 26),
        ("steps", 500, Rule(), 5, 42),
        ("updates", 256, UpdateRule(5), 2, 15),
        ("updates", 500, UpdateRule(1), 2, 24),
    ],
)
def test_a_step_has_few_barriers_and_bounded_reads(
    request: pytest.FixtureRequest,
    kind: str,
    hidden: int,
    rule: Rule | UpdateRule,
    barriers: int,
    most_megabytes: int,
    variant: str,
) -> None:
    job = place_within(request).job(kind, 784, hidden, rows=128, rule=rule)
    if job.card.name:
        pytest.skip("only the emulator counts")
    operation, launches = prepared(job, variant), []
    for steps in (1, 2):
        operation(*Maker(job).call(steps, job.rows, job.chains, ragged=False)._replace(rule=rule))
        launches.append(last_traffic(operation.kernel))
    step = Traffic(*(longer - shorter for shorter, longer in zip(*launches, strict=True)))
    print(f"\n{job.description}, {variant}, {operation.blocks} blocks: {step}")
    assert (barriers - 1) * operation.blocks < step.arrivals <= barriers * operation.blocks
    assert step.copied_bytes <= most_megabytes * 1e6
