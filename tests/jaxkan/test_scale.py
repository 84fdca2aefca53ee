"""Several devices and hosts."""

import shutil
import socket
import time
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
RUNS = HERE / "runs.py"


@pytest.fixture(autouse=True)
def _benchmarks_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parents[1]))


@pytest.mark.slow
def test_eight_devices_match_one(python):
    assert python(RUNS, "on_devices", devices=8).endswith("done\n")


@pytest.mark.slow
def test_models_and_verbs_work_under_an_explicit_context_mesh(python):
    assert python(RUNS, "in_context", devices=4).endswith("done\n")


@pytest.mark.slow
def test_programs_lower_for_accelerators_in_full_precision_and_exchange_no_rows(python):
    assert python(RUNS, "lowering", devices=8).endswith("done\n")


@pytest.mark.slow
def test_two_hosts_match_one_device(python):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for process in [python(RUNS, "host", port, index, devices=2, wait=False) for index in range(2)]:
        output = process.communicate(timeout=400)[0]
        assert process.returncode == 0 and "done" in output, output[-4000:]


@pytest.mark.slow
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


@pytest.mark.slow
def test_sharded_parameters_are_gathered_a_layer_at_a_time(python):
    assert python(RUNS, "memory", devices=8).endswith("done\n")
