import argparse
import json
import math

import numpy as np
import pytest

from benchmarks import functions, trials
from benchmarks.__main__ import main
from benchmarks.figures import Figure
from benchmarks.processes import Outcome
from benchmarks.report import Check, Table, to_json
from benchmarks.suites import accuracy, training
from benchmarks.trials import Results, Trial


@pytest.fixture
def stage(monkeypatch, tmp_path):
    """Stands in for the libraries' processes: set `answer`, and read what was asked from `calls`."""

    class Stage:
        def __init__(self):
            self.calls, self.answer = [], lambda who, arguments: Outcome("ok", {"rmse": 1.0})

        def collect(self, planned, *argv):
            parser = argparse.ArgumentParser()
            trials.add_arguments(parser)
            self.calls.clear()
            return trials.collect(
                parser.parse_args(argv, argparse.Namespace(out=tmp_path, command="s")), planned
            )

    stage = Stage()

    class Process:
        def __init__(self, python, env):
            self.served = 0

        def call(self, target, timeout, **arguments):
            who = target.split(".")[-1].split(":")[0]
            stage.calls.append((who, self.served))
            self.served += 1
            return stage.answer(who, arguments)

        def close(self, *_):
            pass

        __exit__ = close

        def __enter__(self):
            return self

    monkeypatch.setattr(trials, "Process", Process)
    return stage


def plan(scale=1.0):
    return [
        Trial(who, "f", seed, "go", {"x": scale * np.ones(3)}) for who in ("ours", "pykan") for seed in (0, 1)
    ]


def test_sides_are_stored_apart_and_ours_always_gets_a_new_process(stage):
    assert stage.collect(plan(), "--only", "pykan").left == 2
    assert stage.calls == [("pykan", 0), ("pykan", 1)]
    assert len(stage.collect(plan(), "--only", "ours").outcomes) == 4
    assert stage.calls == [("ours", 0), ("ours", 0)]
    assert stage.collect(plan(), "--resume").left == 0
    assert stage.calls == []


def test_a_result_for_other_data_is_not_reused(stage):
    stage.collect(plan())
    assert stage.collect(plan(), "--stop-after", "0").left == 0
    assert stage.collect(plan(2.0), "--stop-after", "0").left == 4


def test_a_missing_peer_is_shown_and_erases_nothing(stage):
    stage.collect(plan()[:3])
    stage.answer = lambda who, arguments: Outcome("missing", detail="No module named 'kan'")
    results = stage.collect(plan(), "--only", "pykan")
    assert results.values("pykan", "f", "rmse") == [1.0]
    assert results.problems.rows == [("pykan", "f", 1, "missing", "No module named 'kan'")]


def test_a_borrower_gets_the_lenders_result_and_waits_for_it(stage):
    planned = [Trial("pykan", "f", 0, "go", {}), Trial("ours", "f", 0, "go", {}, ("pykan", "model"))]
    stage.answer = lambda who, arguments: Outcome("ok", {"model": arguments.get("model", "") + who})
    assert stage.collect(planned, "--only", "ours").left == 2
    assert stage.collect(planned).outcomes["ours", "f", 0].value == {"model": "pykanours"}


def test_the_accuracy_targets_are_ratios_of_medians(stage, tmp_path):
    def answer(who, arguments):
        if who == "pykan":
            return Outcome("ok", {"rmse": 1e-3, "seconds": 45.0, "curve": [(2, 0.5), (4, 0.1), (45, 1e-3)]})
        typical = 1e-5 if arguments["widths"] == (1, 1) else 4e-3
        return Outcome("ok", {"rmse": (typical / 2, typical, math.nan)[arguments["seed"]], "seconds": 3.0})

    stage.answer = answer
    assert main(["accuracy", "--out", str(tmp_path), "--cases", "bessel-20x", "product"]) == 0
    checks = json.loads((tmp_path / "accuracy.json").read_text())["checks"]
    assert [check["value"] for check in checks] == pytest.approx([5, 0.25, 15, 500])
    assert [check["verdict"] for check in checks] == ["MISSED", "MISSED", "met", ""]
    assert len(stage.calls) == 2 * 2 * len(accuracy.SEEDS)


def test_an_adapter_is_scored_by_the_harness(tmp_path):
    (tmp_path / "mean.py").write_text(
        "def regress(x, y, **_):\n    return lambda rows: 0 * rows[:, 0] + y.mean()\n"
    )
    argv = ["--cases", "product", "--seeds", "0", "--adapter", f"mean={tmp_path}/mean.py", "--only", "mean"]
    assert main(["accuracy", "--out", str(tmp_path), *argv]) == 0
    [run] = json.loads((tmp_path / "accuracy.json").read_text())["data"]
    assert run["value"]["rmse"] == pytest.approx(1 / 3, rel=0.05)  # the deviation of x y on the square


@pytest.mark.parametrize(
    ("spread", "verdict"), [((3, 4), "met"), ((2.9, 4), "too close to call"), ((2, 2.9), "MISSED")]
)
def test_a_spread_across_the_target_gives_no_verdict(spread, verdict):
    assert Check("lead", sum(spread) / 2, at_least=3, spread=spread).verdict == verdict


def results(*values):
    outcomes = [Outcome("ok", value) if value else Outcome("failed") for value in values]
    return Results(["f"], {("ours", "f", seed): outcome for seed, outcome in enumerate(outcomes)}, 0)


def test_a_fast_run_that_falls_short_does_not_count():
    fast, slow = {"seconds": 1.0, "accuracy": 0.93}, {"seconds": 9.0, "accuracy": 0.94}
    assert training.time_to_target(results(fast, slow, slow), "ours", "f") == Figure(9, 9, math.inf)
    assert training.time_to_target(results(fast, None, slow), "ours", "f").value == math.inf


def test_accuracy_problems_are_finite_in_range_and_tested_on_new_rows():
    everything = (*functions.ACCURACY, *functions.HELD_OUT)
    assert len({function.name for function in everything}) == len(everything) >= 15
    for function in everything:
        problem = function.problem(0)
        low, high = np.transpose(function.ranges)
        assert np.all((low <= problem["x"]) & (problem["x"] <= high))
        assert np.isfinite(problem["y"]).all() and problem["y"].std() > 0.01
        assert not np.isin(problem["x_test"], problem["x"]).any()


def test_reports_hold_strict_json_and_keep_cells_in_their_column():
    assert json.loads(to_json({"a": np.array([1.5, np.nan]), "b": math.inf})) == {"a": [1.5, None], "b": None}
    assert Table("t", ["a", "b"], [["x|y\nz", None]]).markdown().endswith(r"| x\|y z | - |")
