import argparse
import json
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import shapes, speed_report
from benchmarks.__main__ import main
from benchmarks.adapters import Task, floor, for_jax
from benchmarks.contest import Arena, Entry, Settings
from benchmarks.implementations import Implementation
from benchmarks.shapes import Shape
from benchmarks.timing import Timing, interleave

ADAPTER = """
from benchmarks.adapters import Calls

def build(task):
    with open({log!r}, "a") as log:
        log.write("B")

    def note(letter):
        with open({log!r}, "a") as log:
            log.write(letter)
        return {outputs}

    def step():
        raise MemoryError

    return Calls(forward=lambda: note({letter!r}), gradient=lambda: None, step=step)
"""


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 2**32))
def test_drawn_shapes_are_repeatable_in_range_and_parse_back(seed):
    drawn = shapes.draw(7, seed)
    assert len(drawn) == 7
    assert drawn == shapes.draw(7, seed) != shapes.draw(7, seed + 1)
    for shape in drawn:
        assert all(2 <= width <= 784 for width in shape.widths)
        assert 3 <= shape.grid <= 200 and 32 <= shape.batch <= 65536
        assert shape.batch * np.dot(shape.widths[:-1], shape.widths[1:]) * (shape.grid + 4) <= 2e9
        assert Shape.parse(str(shape)) == shape


@pytest.mark.parametrize("text", ["", "9:5:32", "9-1:5", "9-0:5:32", "9-1:5:1.5", "9-1:-5:32"])
def test_a_bad_shape_is_refused_with_an_example(text):
    with pytest.raises(argparse.ArgumentTypeError, match="9-6-3-1:5:1024"):
        Shape.parse(text)


def test_timing_holds_numpys_quartiles():
    samples = [0.004, 0.001, 0.002, 0.009, 0.003, 0.005]
    timing = Timing.of(samples)
    assert (timing.low, timing.median, timing.high) == pytest.approx(np.percentile(samples, [25, 50, 75]))
    assert str(timing) == "3.5 ms ±36%"


def test_interleave_warms_up_and_takes_turns():
    calls = []
    timings = interleave({name: lambda name=name: calls.append(name) for name in "ab"}, seconds=0, rounds=3)
    assert "".join(calls) == "ab" * 4
    assert timings["a"].count == 3


def entries(**seconds):
    return {
        name: Entry(steady={"gradient": Timing.of([time])}) if time else Entry(status="failed")
        for name, time in seconds.items()
    }


def figures(results, pairs=()):
    checks = speed_report.checks(["gradient"], results, {"given": list(results)}, pairs)
    return [(check.value, check.verdict) for check in checks]


def test_targets_take_each_shapes_fastest_peer_and_leave_out_failed_peers():
    narrow, wide = Shape((2, 5, 1), 20, 100), Shape((64, 64, 1), 5, 100)
    results = {
        narrow: entries(ours=1, pykan=40, inkan=8, srigas=9),
        wide: entries(ours=3, pykan=None, inkan=12, srigas=6, floor=2),
    }
    times = entries(small=1, fine=1.5, large=12)
    pairs = [
        speed_report.Pair(narrow, Shape((2, 5, 1), 200, 100), times["small"], times["fine"]),
        speed_report.Pair(narrow, Shape((2, 5, 1), 20, 1000), times["small"], times["large"]),
    ]
    values, verdicts = zip(*figures(results, pairs), strict=True)
    assert values == pytest.approx((4, 40, None, 2, 1.5, 1.5, 1.2))
    assert verdicts == ("met", "met", "not measured", "met", "MISSED", "met", "MISSED")


def test_our_own_failure_misses_the_targets():
    results = {
        Shape((2, 1), 3, 8): entries(ours=1, pykan=100),
        Shape((3, 1), 3, 8): entries(ours=None, pykan=100),
    }
    assert [figures(results)[n] for n in (0, 1, 3)] == [(0, "MISSED")] * 3


def test_the_floor_counts_the_wide_layers_multiply_adds():
    task = Task((64, 100, 70, 3), 5, np.ones((8, 64), np.float32), np.ones((8, 3), np.float32), "cpu")
    assert floor.multiply_adds(task, gradient=False) == 8 * 9 * (6400 + 7000)
    assert floor.multiply_adds(task, gradient=True) == 8 * 9 * (2 * 6400 + 3 * 7000)


@pytest.mark.parametrize(
    ("calls", "reason"),
    [
        ("lambda: 0 * task.y, list, list", "the same for every row"),
        ("lambda: task.x[:, :2], list, list, exact=lambda x: -x[:, :2]", "200% away"),
        ("lambda: task.x[:, :2], list, list", "do not train"),
    ],
)
def test_a_contestant_with_wrong_outputs_or_idle_steps_fails(tmp_path, calls, reason):
    adapter = tmp_path / "wrong.py"
    adapter.write_text(f"from benchmarks.adapters import Calls\ndef build(task): return Calls({calls})")
    with Arena() as arena:
        lineup = {"wrong": (Implementation("wrong", adapter, sys.executable), Shape((3, 2), 5, 8))}
        [entry] = arena.run(lineup, Settings(seconds=1e-9, rounds=1)).values()
    assert entry.status == "failed" and reason in entry.detail and not entry.steady


def test_the_jax_calls_are_the_squared_errors_gradient_and_an_adam_step():
    x, y = np.float32([[1], [2]]), np.float32([[0], [1]])
    calls = for_jax.function_calls(lambda w, _, x: w * x, np.float32(1), None, Task((1, 1), 3, x, y, "cpu"))
    assert calls.gradient() == pytest.approx((1, 3))
    calls.step()
    np.testing.assert_allclose(calls.forward(), (1 - for_jax.LEARNING_RATE) * x, rtol=1e-6)


def test_outside_adapters_take_turns_show_failures_and_resume(tmp_path, capsys):
    log = tmp_path / "log"
    sources = {
        "a": ADAPTER.format(log=str(log), letter="a", outputs="task.y"),
        "b": ADAPTER.format(log=str(log), letter="b", outputs="task.y"),
        "wrong": ADAPTER.format(log=str(log), letter="", outputs="task.x"),
        "absent": "import absent_peer",
    }
    argv = ["speed", "--out", str(tmp_path), "--shapes", "3-2:5:8", "--seconds", "1e-9", "--rounds", "2"]
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
        argv += ["--adapter", f"{name}={tmp_path / name}.py"]
    argv += ["--only", *sources]

    assert main(argv) == 0
    assert log.read_text() == "BBB" + "aabb" + "ab" * 3  # the first calls and checks, two turns, the losses
    record = json.loads((tmp_path / "speed.json").read_text())
    found = record["data"]["shapes"]["3-2:5:8"]
    assert [entry["status"] for entry in found.values()] == ["out of memory"] * 2 + ["failed", "missing"]
    assert list(found["a"]["steady"]) == ["forward", "gradient"]
    text = (tmp_path / "speed.md").read_text()
    assert "| out of memory | out of memory | failed | missing |" in text
    assert "forward returned shape (8, 3)" in text
    assert text in capsys.readouterr().out
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")

    assert main([*argv, "--resume"]) == 0
    assert log.read_text().count("B") == 3
    assert json.loads((tmp_path / "speed.json").read_text())["data"] == record["data"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["speed", "--only", "pycan"], "there is no pycan. Choose from ours, ours-nnx, ours-vmap"),
        (["speed", "--adapter", "mine=absent.py"], "no file absent.py"),
        (["speed", "--adapter", "pykan=absent.py"], "name is taken"),
        (["speed", "--python", "pykan=absent/python"], "is no program"),
        (["speed", "--rounds", "0"], "must be positive"),
        (["accuracy", "--cases", "absent"], "there is no absent"),
        (["setup", "absent"], "Choose from torch, srigas, operon"),
    ],
)
def test_a_mistaken_command_names_its_cause(argv, message, capsys):
    assert main(argv) == 2
    assert message in capsys.readouterr().err
