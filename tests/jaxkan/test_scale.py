"""Several devices and hosts, and checkpoints."""

import json
import shutil
import signal
import socket
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxkan
from jaxkan._fit import minibatch

HERE = Path(__file__).parent
RUNS = HERE / "runs.py"


def test_eight_devices_match_one(python):
    assert python(RUNS, "on_devices", devices=8).endswith("done\n")


def test_models_and_verbs_work_under_an_explicit_context_mesh(python):
    assert python(RUNS, "in_context", devices=4).endswith("done\n")


def test_programs_lower_for_accelerators_in_full_precision_and_exchange_no_rows(python, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parents[1]))
    assert python(RUNS, "lowering", devices=8).endswith("done\n")


def test_two_hosts_match_one_device(python):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for process in [python(RUNS, "host", port, index, devices=2, wait=False) for index in range(2)]:
        output = process.communicate(timeout=400)[0]
        assert process.returncode == 0 and "done" in output, output[-4000:]


def test_a_run_killed_during_a_save_resumes_alike_on_any_devices(python, tmp_path):
    python(RUNS, "resumable")
    expected, folder = np.load(tmp_path / "result.npy"), tmp_path / "run"
    process = python(RUNS, "resumable", folder, wait=False)
    # A draft beside a finished step means that a save is under way.
    while not (any(folder.glob("*/state.npz")) and any(folder.glob("*/.*.part"))):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.0002)
    process.kill()
    process.wait()
    shutil.copytree(folder, tmp_path / "copy")
    python(RUNS, "resumable", folder)
    np.testing.assert_array_equal(np.load(tmp_path / "result.npy"), expected)
    assert not any(folder.glob("*/.*.part")) and len(list(folder.glob("jaxkan_*"))) == 2
    python(RUNS, "resumable", "copy", devices=4)
    np.testing.assert_allclose(np.load(tmp_path / "result.npy"), expected, atol=2e-3)


def run(folder, source="arrays", seed=0, **change):
    x = np.linspace(-1, 1, 200)[:, None]
    data = {"arrays": (x, x**3), "list": ([(x[n::4], x[n::4] ** 3) for n in range(4)],), "keys": (_cubes,)}[
        source
    ]
    model = jaxkan.KAN([1, 2, 1], grid=change.pop("grid", 3), rngs=nnx.Rngs(seed))
    result = jaxkan.fit(model, *data, **{"steps": 200, "batch_size": 50, "checkpoint": folder} | change)
    return np.append(jaxkan.predict(result.model, x), result.history["loss"])


def _cubes(key):
    x = jax.random.uniform(key, (50, 1), minval=-1)
    return x, x**3


def interrupted(folder, monkeypatch, *arguments, **options):
    play = minibatch.play

    def stop_at_100(problem, solver, team, round_):
        if team.state.step + round_.steps >= 100:
            signal.raise_signal(signal.SIGINT)
        return play(problem, solver, team, round_)

    with monkeypatch.context() as patch, pytest.raises(jaxkan.Interrupted) as stop:
        patch.setattr(minibatch, "play", stop_at_100)
        run(folder, *arguments, **options)
    return stop.value.result


@pytest.mark.parametrize(("source", "options"), [("arrays", {"restarts": 2}), ("list", {}), ("keys", {})])
def test_ctrl_c_keeps_the_progress(tmp_path, monkeypatch, source, options):
    (tmp_path / "7").mkdir()
    assert interrupted(tmp_path, monkeypatch, source, **options).history["step"][-1] == 100
    assert (tmp_path / "jaxkan_100").is_dir()
    np.testing.assert_array_equal(run(tmp_path, source, **options), run(None, source, **options))
    assert (tmp_path / "7").is_dir()


def test_an_optimizer_that_holds_a_key_resumes_across_grids(tmp_path, monkeypatch):
    options = {"optimizer": optax.noisy_sgd(0.05, key=0), "grids": (3, 4)}
    interrupted(tmp_path, monkeypatch, **options)
    np.testing.assert_array_equal(run(tmp_path, **options), run(None, **options))


def test_another_run_is_refused_by_name_and_nothing_is_touched(tmp_path):
    def listing():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    run(tmp_path, optimizer=optax.adam(0.01))
    before = listing()
    changes = {
        "model,": {"grid": 4},
        "weights": {"seed": 1},
        "steps": {"steps": 300},
        "sparsity": {"sparsity": 0.1},
    }
    for name, change in (changes | {"optimizer": {"optimizer": optax.adam(0.02)}}).items():
        with pytest.raises(ValueError, match=f"different .*{name}"):
            run(tmp_path, **{"optimizer": optax.adam(0.01)} | change)
    assert listing() == before
    (tmp_path / "jaxkan-run.json").write_text(json.dumps({"version": 9, "settings": {}}))
    with pytest.raises(ValueError, match="newer release"):
        run(tmp_path)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    shutil.unpack_archive(HERE / "data/checkpoint-1.zip", tmp_path)
    stored = json.loads(next(tmp_path.glob("jaxkan_100/past/metadata")).read_text())["records"][0][-1]
    result = run(tmp_path)
    np.testing.assert_allclose(
        result[200:225], [check[2] * np.var(np.linspace(-1, 1, 200) ** 3) for check in stored], rtol=1e-5
    )
    np.testing.assert_allclose(result[:200], np.linspace(-1, 1, 200) ** 3, atol=0.05)
