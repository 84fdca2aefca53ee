"""Calls in another process, perhaps of another interpreter, with its peak memory and its failures."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks import UsageError, machine

_WORKER = Path(__file__).with_name("_worker.py")


@dataclass(frozen=True)
class Outcome:
    """What came of one call.

    Attributes:
        status: "ok", "missing" (an import failed), "failed", "out of memory" or "timed out".
        value: What the function returned, if "ok".
        detail: The traceback or other explanation, if not.
        peak_memory: The most bytes of RAM that the process has held, imports included.
        versions: The process's package versions.
    """

    status: str
    value: Any = None
    detail: str = ""
    peak_memory: int = 0
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def unwrap(self) -> Any:
        """The value, for callers to whom a failure is an error."""
        if not self.ok:
            raise RuntimeError(f"The child process ended as '{self.status}':\n{self.detail}")
        return self.value


class Process:
    """A Python process that calls functions on request, and sleeps in between.

    It starts with no compilation cache of JAX's, in an empty folder that is deleted with it.

    Args:
        python: The interpreter.
        env: Additions to the environment variables.
        memory_limit: Bytes of RAM past which the process is ended as "out of memory". The default, 60% of
            the machine's, acts before the system would end some other process.
    """

    def __init__(
        self,
        python: str = sys.executable,
        *,
        env: Mapping[str, str] | None = None,
        memory_limit: int | None = None,
    ) -> None:
        self._memory_limit = memory_limit or int(0.6 * machine.total_memory())
        self._versions: dict[str, str] = {}
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            self._log = stack.enter_context(tempfile.TemporaryFile())
            self._connection, theirs = multiprocessing.Pipe()
            stack.enter_context(self._connection)
            try:
                with theirs:
                    self._child = psutil.Popen(
                        [python, "-P", str(_WORKER), str(theirs.fileno())],
                        stdin=subprocess.DEVNULL,
                        stdout=self._log,
                        stderr=self._log,
                        pass_fds=[theirs.fileno()],
                        cwd=folder,
                        env={**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false", **(env or {})},
                    )
            except OSError as error:
                raise UsageError(
                    f"cannot start {python} ({error.strerror}): name a Python interpreter."
                ) from None
            stack.callback(self._end)
            self._cleanup = stack.pop_all()

    def call(self, target: str, /, *, timeout: float | None = None, **arguments: Any) -> Outcome:
        """Call `target`, written "module:function", with keyword arguments that can be pickled."""
        deadline = time.monotonic() + (timeout or float("inf"))
        try:
            self._versions = self._versions or self._connection.recv()
            self._connection.send((target, arguments))
            while not self._connection.poll(0.1):
                if self._child.memory_info().rss > self._memory_limit:
                    return self._stop("out of memory", f"It passed {self._memory_limit / 2**30:.1f} GiB.")
                if time.monotonic() > deadline:
                    return self._stop("timed out", f"It took more than {timeout:g} s.")
            status, value, detail, peak = self._connection.recv()
        except (EOFError, OSError, psutil.NoSuchProcess):
            code = self._child.wait()
            self._log.seek(0)
            output = self._log.read().decode(errors="replace")[-2000:]
            return self._stop("failed", f"{output}\nThe process ended with status {code}.")
        return Outcome(status, value, detail, peak, self._versions)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self, status: str, detail: str) -> Outcome:
        self._end()
        return Outcome(status, detail=detail, versions=self._versions)

    def _end(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            # torch.compile keeps a pool of compilers, which would outlive their parent.
            for process in (*self._child.children(recursive=True), self._child):
                process.kill()
        self._child.wait()


def run_fresh(
    target: str,
    /,
    *,
    python: str = sys.executable,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    **arguments: Any,
) -> Outcome:
    """Call one function in a new process, so that nothing is imported, compiled or allocated beforehand.

    Example:
        >>> run_fresh("statistics:median", data=[1, 2, 4]).unwrap()
        2
    """
    with Process(python, env=env) as process:
        return process.call(target, timeout=timeout, **arguments)
