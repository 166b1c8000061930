"""The choice of a route: trials in real child processes, with candidates that are broken on purpose."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from made_up_routes import MadeUp
from route_support import CPU, SMALL_CARD, Place

from fastrbm_kernels import select
from fastrbm_kernels.cache import cache_folder
from fastrbm_kernels.errors import RouteWarning
from fastrbm_kernels.job import Card
from fastrbm_kernels.routes import ReferenceRoute
from fastrbm_kernels.trial import checks, processes, record, verdicts
from fastrbm_kernels.trial.entrant import Outcome, RouteEntrant, Status
from fastrbm_kernels.trial.timing import Timing

pytestmark = pytest.mark.filterwarnings("error::fastrbm_kernels.errors.RouteWarning")
PLACE = Place(ReferenceRoute(), CPU, SMALL_CARD)
JOB = PLACE.job("steps", visible=200, hidden=100, rows=8)
FLOOR = MadeUp("floor", delay=0.05, fallbacks=("",))


@pytest.fixture(autouse=True)
def use(monkeypatch, tmp_path):
    """Registers these routes, as in a new process. The records on disk stay until the test ends."""
    monkeypatch.setenv("FASTRBM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("FASTRBM_ROUTE", raising=False)

    def register(*routes):
        monkeypatch.setattr(select, "ROUTES", [*routes, ReferenceRoute()])
        select.forget()

    yield register
    select.forget()


@pytest.fixture
def trials(monkeypatch):
    """Replaces child processes and clocks: a route's time is its delay. Lists the entrants of each trial."""
    held = []

    def timing(entrant):
        return Timing(*[entrant.candidate.route.delay] * 3)

    def run_trial(job, entrants, seconds):
        held.append(([entrant.name for entrant in entrants], seconds))
        return {entrant.name: Outcome(Status.PASSED, timing=timing(entrant)) for entrant in entrants}

    monkeypatch.setattr(verdicts, "run_trial", run_trial)
    monkeypatch.setattr(RouteEntrant, "time", timing)
    return held


def no_child_is_left():
    return not [child for child in psutil.Process().children(True) if "trial.child" in " ".join(child.cmdline())]


def test_broken_candidates_cost_one_warning_and_the_fastest_right_one_serves(use, monkeypatch):
    monkeypatch.setattr(select, "USUAL_TRIAL", 300)  # however busy this machine is
    routes = [*map(MadeUp, ["wrong", "crashing", "unbuildable", "refusing"]), MadeUp("slower", 0.1), MadeUp("right")]
    use(*routes, FLOOR)
    with pytest.warns(RouteWarning) as caught:
        choice = select.choose(JOB)
    assert choice.name == "right" and len(caught) == 1 and no_child_is_left()
    for finding in ("wrong gave a wrong result (state.weight", "crashing crashed (exit status -11", "fastrbm check"):
        assert finding in str(caught[0].message)
    assert "unbuildable raised an error (RuntimeError: no such instruction)" in str(caught[0].message)
    checks.check(choice.run, JOB)

    use(*routes, FLOOR)
    monkeypatch.setattr(processes.subprocess, "Popen", lambda *_, **__: pytest.fail("a second trial"))
    assert select.choose(JOB).name == "right"


def test_a_hang_or_an_endless_build_is_ended(use, monkeypatch):
    """The trial's clock jumps to its end once the hanging candidate has launched, so load cannot change the outcome."""
    next_outcome = processes._Trial._next_outcome

    def impatient(trial, awaited, deadline):
        while not any(child.built for child in awaited):
            assert next_outcome(trial, awaited, time.monotonic() + 0.1) is None
        return next_outcome(trial, awaited, time.monotonic() + 0.5)

    monkeypatch.setattr(processes._Trial, "_next_outcome", impatient)
    use(MadeUp("hanging"), MadeUp("endless build"), FLOOR)
    with pytest.warns(RouteWarning, match="hanging hung"):
        assert select.choose(JOB).name == "floor"
    assert no_child_is_left()
    assert record.Record(JOB, select.USUAL_TRIAL).read()["endless build"].status == Status.SLOW_BUILD


def test_a_trial_ends_at_its_deadline_and_says_how_to_allow_more(use, monkeypatch):
    monkeypatch.setattr(select, "USUAL_TRIAL", 3.5)
    use(MadeUp("endless build"), FLOOR)
    with pytest.warns(RouteWarning, match="too long to build.*FASTRBM_ROUTE=endless build"):
        assert select.choose(JOB).name == "floor"
    assert no_child_is_left()


def test_ctrl_c_during_a_trial_leaves_no_process_and_no_record(use, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(processes._Trial, "_next_outcome", interrupted)
    use(MadeUp("endless build"), FLOOR)
    with pytest.raises(KeyboardInterrupt):
        select.choose(JOB)
    assert no_child_is_left() and not record.Record(JOB, select.USUAL_TRIAL).read()


def test_a_lack_of_memory_is_not_held_against_a_candidate(use, monkeypatch):
    monkeypatch.setattr(select, "USUAL_TRIAL", 300)
    use(MadeUp("starved"), FLOOR)
    assert select.choose(JOB).name == "floor"
    assert list(record.Record(JOB, 300).read()) == ["floor"]


def test_workers_that_meet_a_job_together_hold_one_trial(use, trials):
    use(MadeUp("right"), FLOOR)
    with ThreadPoolExecutor(4) as workers:
        assert {choice.name for choice in workers.map(select.choose, [JOB] * 4)} == {"right"}
    assert len(trials) == 1


def test_the_floor_wins_where_it_is_faster(use, trials):
    use(MadeUp("slower", delay=0.06), FLOOR)
    assert select.choose(JOB).name == "floor" and trials


def test_a_winner_that_cannot_start_here_steps_aside(use, trials):
    use(MadeUp("homesick", home_process=os.getpid()), MadeUp("right", delay=0.001), FLOOR)
    with pytest.warns(RouteWarning, match="homesick raised an error"):
        assert select.choose(JOB).name == "right"


def test_a_wrong_floor_gives_way_to_the_reference(use, trials):
    use(MadeUp("wrong", fallbacks=("",)))
    with pytest.warns(RouteWarning, match="wrong gave a wrong result"):
        assert select.choose(JOB, planned_steps=1).name == "reference"


def test_a_small_job_takes_the_floor_whatever_is_on_record(use, trials):
    use(MadeUp("right"), FLOOR)
    assert select.choose(JOB, planned_steps=1000).name == select.choose(JOB._replace(hidden=9)).name == "floor"
    assert not trials
    assert select.choose(JOB, planned_steps=10**5).name == "right"
    assert select.choose(JOB, planned_steps=1000).name == "floor"


def test_a_slow_start_is_paid_only_by_a_job_that_repays_it(use, trials):
    use(MadeUp("right", delay=0.0499, loading_seconds=20), FLOOR)
    assert select.choose(JOB, planned_steps=10**5).name == "floor" and not trials
    assert select.choose(JOB, planned_steps=10**6).name == "right"
    use(MadeUp("nearly level", delay=0.04999, loading_seconds=20), FLOOR)
    assert select.choose(JOB, planned_steps=10**6).name == "floor"


def test_only_a_pin_or_a_long_job_gets_a_long_trial(use, trials, monkeypatch):
    use(MadeUp("right"), FLOOR)
    select.choose(JOB, planned_steps=10**6)
    select.choose(JOB, planned_steps=10**8)
    monkeypatch.setenv("FASTRBM_ROUTE", "right")
    select.choose(JOB._replace(rows=16), planned_steps=1)
    assert [seconds <= 20 for _, seconds in trials] == [True, False, False]


def test_a_pin_beats_a_checkpoints_route_which_beats_the_fastest(use, trials, monkeypatch):
    use(MadeUp("right"), MadeUp("slower", delay=0.1), MadeUp("refusing"), FLOOR)
    assert [select.choose(JOB, preferred=name).name for name in (None, "slower", "floor", "of another machine")] == [
        *("right", "slower", "floor", "right")
    ]
    assert len(trials) == 1
    for pin, expected in [("reference", "reference"), ("slower", "slower"), ("refusing", "right")]:
        monkeypatch.setenv("FASTRBM_ROUTE", pin)
        assert select.choose(JOB, preferred="floor").name == expected


def test_a_pinned_route_is_checked_all_the_same(use, monkeypatch):
    use(MadeUp("wrong"), FLOOR)
    monkeypatch.setenv("FASTRBM_ROUTE", "wrong")
    with pytest.warns(RouteWarning, match="wrong result"):
        assert select.choose(JOB).name == "floor"


@pytest.mark.parametrize(
    ("pin", "message"), [("fast", "set it to one of cpu, cuda"), ("triton", "needs an NVIDIA GPU")]
)
def test_a_pin_that_cannot_work_is_an_error(pin, message, monkeypatch):
    monkeypatch.setenv("FASTRBM_ROUTE", pin)
    with pytest.raises(ValueError, match=message):
        select.choose(JOB._replace(card=None))


def test_ranks_take_the_first_ranks_best_route_that_all_have(use, trials):
    use(MadeUp("right"), MadeUp("slower", delay=0.001), FLOOR)
    others = iter([["of another card", "slower", "right", "floor"], True, False, True])
    assert select.choose(JOB, gather=lambda own: [next(others), own]).name == "right"


@pytest.mark.parametrize("contents", [b"", b"\xff\xfe", b"[]", b'{"job": 1, "outcomes": {"right": {"timing": "ab"}}}'])
def test_a_damaged_record_costs_another_trial(contents, use, trials):
    use(MadeUp("right"), FLOOR)
    select.choose(JOB)
    for path in cache_folder().rglob("*.json"):
        path.write_bytes(contents)
    for _ in range(2):
        use(MadeUp("right"), FLOOR)
        assert select.choose(JOB).name == "right"
    assert len(trials) == 2


def test_a_cache_that_cannot_be_written_costs_a_trial_in_each_process(use, trials, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTRBM_CACHE", str(tmp_path / "file" / "cache"))
    use(MadeUp("right"), FLOOR)
    assert select.choose(JOB).name == select.choose(JOB, planned_steps=10**6).name == "right"
    assert len(trials) == 1


def test_another_card_or_version_has_its_own_trial(use, trials, monkeypatch):
    use(MadeUp("right"), FLOOR)
    select.choose(JOB)
    select.choose(JOB._replace(card=Card(80, 108, 166912)))
    monkeypatch.setattr(record, "versions", lambda: {"driver": "newer"})
    use(MadeUp("right"), FLOOR)
    select.choose(JOB)
    assert len(trials) == 3


def test_choosing_leaves_pytorchs_generator_alone(use, trials):
    use(MadeUp("right"), FLOOR)
    before = torch.get_rng_state()
    select.choose(JOB)
    assert torch.equal(torch.get_rng_state(), before)
