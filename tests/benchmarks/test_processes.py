import sys

import psutil
import pytest

from benchmarks import UsageError
from benchmarks.processes import Process, run_fresh

JOBS = """
import os, time

def allocate(mib, then_wait=0):
    held = b"x" * (mib << 20)
    time.sleep(then_wait)

def chatter():
    print("noise on stdout")
    return os.getpid()

def crash():
    os.write(2, b"last words")
    os._exit(7)

def exhaust():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "jobs.py").write_text(JOBS)
    return {"PYTHONPATH": str(tmp_path)}


def test_one_process_serves_calls_through_errors_and_ends_with_its_block(env):
    with Process(env=env) as process:
        pid = process.call("jobs:chatter").unwrap()
        assert process.call("absent_peer:build").status == "missing"
        assert process.call("jobs:exhaust").status == "out of memory"
        failed = process.call("statistics:median", data=[])
        assert failed.status == "failed"
        with pytest.raises(RuntimeError, match="StatisticsError"):
            failed.unwrap()
        assert process.call("jobs:chatter").value == pid
    assert not psutil.pid_exists(pid)


def test_peak_memory_is_the_childs_own_and_outlasts_the_allocation(env):
    with Process(env=env) as process:
        before = process.call("jobs:chatter").peak_memory
        after = process.call("jobs:allocate", mib=64).peak_memory
    assert before < 64 << 20
    assert after - before == pytest.approx(64 << 20, rel=0.1)


def test_a_process_past_its_memory_limit_is_ended(env):
    with Process(env=env, memory_limit=64 << 20) as process:
        assert process.call("jobs:allocate", mib=96, then_wait=30).status == "out of memory"


def test_a_slow_call_times_out(env):
    assert run_fresh("jobs:allocate", env=env, timeout=0.1, mib=0, then_wait=30).status == "timed out"


def test_a_crash_shows_its_output_and_status(env):
    outcome = run_fresh("jobs:crash", env=env)
    assert outcome.status == "failed"
    assert "last words" in outcome.detail
    assert "status 7" in outcome.detail
    assert outcome.versions["python"] == sys.version.split()[0]


def test_a_peer_with_our_import_name_finds_itself(tmp_path, env):
    (tmp_path / "jaxkan.py").write_text("def who(): return 'the peer'")
    assert run_fresh("jaxkan:who", env=env).unwrap() == "the peer"


def test_an_absent_interpreter_is_named():
    with pytest.raises(UsageError, match="no-such-python"):
        Process("no-such-python")
