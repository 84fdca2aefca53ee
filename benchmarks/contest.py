"""Interleaved timing of several implementations, each in a process of its own."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from benchmarks import environments
from benchmarks.figures import Figure
from benchmarks.implementations import Implementation
from benchmarks.processes import Process
from benchmarks.shapes import Shape
from benchmarks.timing import Timing

MEASURES = ("forward", "gradient", "step")

# Allocators keep what they once held, so a process that passed this many bytes makes way for a new one.
_WORN_OUT = 4 * 2**30


@dataclass(frozen=True)
class Settings:
    """How to time.

    Attributes:
        measures: Which of `MEASURES` to take.
        device: "cpu" or "gpu".
        seconds: The time that each contestant gets for each measure, over all rounds.
        rounds: The number of turns that this time is split into.
        timeout: Seconds after which one call is given up.
    """

    measures: Sequence[str] = MEASURES
    device: str = "cpu"
    seconds: float = 0.5
    rounds: int = 5
    timeout: float = 120.0


@dataclass
class Entry:
    """One contestant's results. After a failure, `status` says why the later measures are absent."""

    status: str = "ok"
    detail: str = ""
    steady: dict[str, Timing] = field(default_factory=dict)
    first_call: dict[str, float] = field(default_factory=dict)
    error: float | None = None  # of the outputs, relative to the same model in float64
    resting_memory: int = 0
    peak_memory: int = 0
    device_peak: int | None = None
    device_name: str = ""
    versions: dict[str, str] = field(default_factory=dict)

    def seconds(self, measure: str) -> Figure | None:
        """The median and the quartiles of a call's time."""
        timing = self.steady.get(measure)
        return Figure(timing.median, timing.low, timing.high) if timing else None

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        steady = {measure: Timing(**timing) for measure, timing in record["steady"].items()}
        return cls(**{**record, "steady": steady})


class _Contestant:
    def __init__(self, process: Process, timeout: float) -> None:
        self.process, self.timeout, self.entry = process, timeout, Entry()

    def ask(self, function: str, **arguments: Any) -> Any:
        """Call into the process. Returns None from its first failure on."""
        if self.entry.status != "ok":
            return None
        outcome = self.process.call(f"benchmarks._contestant:{function}", timeout=self.timeout, **arguments)
        self.entry.status, self.entry.detail = outcome.status, outcome.detail
        self.entry.versions, self.entry.peak_memory = outcome.versions, outcome.peak_memory
        if not outcome.ok:
            self.process.close()
        return outcome.value

    def load(self, implementation: Implementation, shape: Shape, device: str) -> None:
        if loaded := self.ask("load", adapter=implementation.adapter, shape=shape, device=device):
            self.entry.device_name, self.entry.resting_memory = loaded

    def warm_up(self, measure: str) -> None:
        if (seconds := self.ask("first_call", measure=measure)) is not None:
            self.entry.first_call[measure] = seconds
        if measure == "forward":
            self.entry.error = self.ask("error")


class Arena:
    """Runs contests, keeping each contestant's process for the next, as importing PyTorch takes seconds."""

    def __init__(self) -> None:
        self._processes: dict[str, Process] = {}
        self._pool = ThreadPoolExecutor(os.cpu_count())

    def run(self, lineup: Mapping[str, tuple[Implementation, Shape]], settings: Settings) -> dict[str, Entry]:
        """Time each contestant on its shape, in turns. A name keeps its implementation and device."""
        for name, (implementation, _) in lineup.items():
            if name not in self._processes:
                self._processes[name] = Process(implementation.python, env=_environment(settings.device))
        contestants = {name: _Contestant(self._processes[name], settings.timeout) for name in lineup}
        list(self._pool.map(lambda name: contestants[name].load(*lineup[name], settings.device), lineup))
        before: dict[str, float | None] = {}
        for measure in settings.measures:
            if measure == "step" and "forward" in settings.measures:
                before = {name: contestant.ask("loss") for name, contestant in contestants.items()}
            # A GPU's host has cores to spare for compiling side by side. On a CPU it would distort the times.
            each = self._pool.map if settings.device == "gpu" else map
            list(each(_Contestant.warm_up, contestants.values(), [measure] * len(contestants)))
            _take_turns(list(contestants.values()), measure, settings)
        for name, contestant in contestants.items():
            entry = contestant.entry
            if (first := before.get(name)) and (last := contestant.ask("loss")) and not last < first:
                entry.status, entry.steady = "failed", {}
                entry.detail = (
                    f"Its steps took the loss from {first:.6g} to {last:.6g}, so they do not train."
                )
            entry.device_peak = contestant.ask("unload")
            if entry.status != "ok" or max(entry.peak_memory, entry.device_peak or 0) > _WORN_OUT:
                self._processes.pop(name).close()
        return {name: contestant.entry for name, contestant in contestants.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.close()
        self._pool.shutdown()


def _take_turns(contestants: Sequence[_Contestant], measure: str, settings: Settings) -> None:
    samples: dict[_Contestant, list[float]] = {contestant: [] for contestant in contestants}
    for _ in range(settings.rounds):
        best = min((min(times) for times in samples.values() if times), default=0.0)
        for contestant, times in samples.items():
            # Slow calls overrun the budget. Those far behind the leader stop early, close ones go on.
            spent = sum(times) / settings.seconds
            if spent > 2 and min(times) > 4 * best and (len(times) >= 3 or spent > 3):
                continue
            times += contestant.ask("turn", measure=measure, seconds=settings.seconds / settings.rounds) or []
    for contestant, times in samples.items():
        if contestant.entry.status == "ok":
            contestant.entry.steady[measure] = Timing.of(times)


def _environment(device: str) -> dict[str, str]:
    shared = {
        # Full float32 for everyone: a GPU would otherwise give some contestants TF32.
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
        "NVIDIA_TF32_OVERRIDE": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TORCHINDUCTOR_CACHE_DIR": os.environ.get(
            "TORCHINDUCTOR_CACHE_DIR", str(environments.HOME / "inductor")
        ),
    }
    # Without a pool, torch.compile has no start-up that competes with a timed call.
    return shared | (
        {"JAX_PLATFORMS": "cpu", "TORCHINDUCTOR_COMPILE_THREADS": "1"} if device == "cpu" else {}
    )
