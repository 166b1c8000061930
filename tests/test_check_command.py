"""`fastrbm check` and `fastrbm info`."""

import json

import pytest
from made_up_routes import MadeUp
from route_support import CPU, SMALL_CARD, Place

from benchmarks import record as results
from benchmarks import report
from fastrbm.cli import environment, main, survey
from fastrbm_kernels import select
from fastrbm_kernels.baseline.entries import eager
from fastrbm_kernels.routes import CpuRoute, ReferenceRoute
from fastrbm_kernels.trial.entrant import Outcome, Status
from fastrbm_kernels.trial.record import Record
from fastrbm_kernels.trial.timing import Timing


@pytest.fixture
def one_case(monkeypatch):
    monkeypatch.setattr(survey, "cases_for", lambda device, shapes: [survey.Case("ReLU step", 16, 40, 24)])


def test_check_prints_a_table_and_writes_results_that_the_report_reads(one_case, tmp_path, capsys, monkeypatch):
    assert main(["check", "--device", "cpu", "-o", str(tmp_path / "speed-cpu.json")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "ReLU step, 16 × 40 × 24" and "faults: 0" in lines
    assert any(line.split()[0] == "cpu" and line.endswith("× compiled  right, wins") for line in lines)
    machine, rows = results.read(tmp_path / "speed-cpu.json")
    assert {row["contestant"] for row in rows} == {"fastrbm", "cpu", "reference", "compiled", "products"}
    assert all(0 < row["q1"] <= row["median"] <= row["q3"] for row in rows) and machine["device"].startswith("cpu")
    monkeypatch.setattr(results, "RESULTS", tmp_path)
    assert "| ReLU step | 16 × 40 × 24 |" in report.steps()


def test_check_fails_on_a_wrong_route_and_never_names_it_the_winner(one_case, capsys, monkeypatch):
    monkeypatch.setattr(select, "ROUTES", [MadeUp("wrong"), MadeUp("slow", 0.01, ("",)), ReferenceRoute()])
    monkeypatch.setattr(survey, "compiled", eager)
    assert main(["check", "--device", "cpu", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    rows = {row["contestant"]: row for row in found["rows"]}
    assert found["faults"] == 1 and rows["fastrbm"]["route"] == "slow"
    assert rows["wrong"]["value"].startswith("gave a wrong result") and "median" not in rows["wrong"]


def test_cases_that_there_is_no_time_for_say_so(capsys):
    assert main(["check", "--device", "cpu", "--seconds", "1e-9", "--shape", "3x5x7", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["size"], row["value"]) for row in rows] == [("4 × 5 × 7", "left out for lack of time")] * 3


def test_every_usual_case_is_a_job_that_the_cpu_serves():
    jobs = [case.job(CPU) for case in survey.cases_for(CPU, [])]
    assert len(set(jobs)) == len(jobs) and len({job.operation for job in jobs}) == 4
    assert not any(select.refusal(CpuRoute(), job) for job in jobs)


def test_check_refuses_a_bad_shape_and_an_existing_file_at_once(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["check", "--shape", "128x784"])
    assert main(["check", "--shape", "1x9000000x9000000"]) == 1
    (tmp_path / "taken").write_text("mine")
    assert main(["check", "-o", str(tmp_path / "taken")]) == 1
    errors = capsys.readouterr().err
    assert all(words in errors for words in ("such as 128x784x500", "Lower --shape", "already exists"))
    assert (tmp_path / "taken").read_text() == "mine"


def test_info_says_why_a_cpu_takes_no_gpu_route(capsys):
    assert main(["info", "--device", "cpu"]) == 0
    assert {"route: cpu", "  graph: no: it needs an NVIDIA GPU"} <= set(capsys.readouterr().out.splitlines())


def test_info_says_how_each_route_did_in_a_cards_trials(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("FASTRBM_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(environment, "card_of", lambda device: SMALL_CARD)
    record = Record(Place(ReferenceRoute(), CPU, SMALL_CARD).job("sweeps"), seconds=20)
    times = {name: Outcome(Status.PASSED, timing=Timing(t, t, t)) for name, t in [("slow", 2e-5), ("quick", 1e-5)]}
    with record.locked():
        record.write({**times, "broken": Outcome(Status.CRASHED, "exit status -11")})
    assert main(["info", "--device", "cpu", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["routes"]["triton"].startswith("no: ") and "triton" not in found["route"]
    assert found["trials"] == {
        "gibbs_sweeps at 32 × 37 × 19 (bool, bool), in 20 s": {
            "quick": "10.0 µs, fastest",
            "slow": "20.0 µs, slower",
            "broken": "crashed (exit status -11)",
        }
    }
