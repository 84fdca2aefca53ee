import os
import signal
import subprocess
import sys

import jax
import matplotlib
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
matplotlib.use("agg")
# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def python(tmp_path):
    """Start Python on the CPU in a new process. `wait=False` returns the process, else its output."""
    started = []

    def start(*arguments, devices=1, wait=True):
        env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "XDG_CACHE_HOME": str(tmp_path)}
        command = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(process := subprocess.Popen(command, cwd=tmp_path, env=os.environ | env, **pipes))
        if not wait:
            return process
        output = process.communicate(timeout=500)[0]
        assert process.returncode == 0, output[-6000:]
        return output

    yield start
    for process in started:
        with process:
            process.kill()
