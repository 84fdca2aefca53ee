"""Memory and speed on streamed data, what a sharded step exchanges, and the defaults of `witness train`.

Each measurement has a process of its own, with no compilation cache.
"""

import argparse
import math
import re
import time
from typing import Any
from unittest import mock

from benchmarks.processes import run_fresh
from benchmarks.report import Check, Report, Table
from benchmarks.timing import interleave

PARTS = ("stream", "memmap", "exchange", "train", "quartic")
BATCH = 2000
_BYTES = {"pred": 1, "s8": 1, "u8": 1, "bf16": 2, "f16": 2, "f64": 8, "s64": 8, "u64": 8}
_COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS, help="(default: all, about 12 minutes)"
    )


def first_call(*arguments: Any, **options: Any) -> tuple[Any, ...]:
    """The arguments with which `fit` first calls its training program, which is not run."""
    import jaxkan
    from jaxkan._programs import compiled
    from jaxkan._solvers import descent

    class CaughtError(Exception):
        pass

    def catch(*given: Any) -> None:
        raise CaughtError(*given)

    def patched(function: Any, *rest: Any, **named: Any) -> Any:
        return catch if function is descent.train else compiled(function, *rest, **named)

    try:
        with mock.patch.object(descent, "compiled", patched):
            jaxkan.fit(*arguments, **options)
    except CaughtError as caught:
        return caught.args
    raise ValueError("This fit takes no minibatch steps.")


def _program(call: tuple[Any, ...]) -> Any:
    from jaxkan._programs import compiled
    from jaxkan._solvers import descent

    return compiled(descent.train, call[0], descent.DONATED).lower(*call).compile()


def device_bytes(call: tuple[Any, ...]) -> int:
    """What one device holds during the training program for a `first_call`, scratch included."""
    sizes = _program(call).memory_analysis()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes


def exchanged_bytes(call: tuple[Any, ...]) -> int:
    """The size of all results of collective operations in the training program for a `first_call`."""
    program = _program(call).as_text()
    arrays = re.findall(r"(\w+)\[([\d,]*)\]", " ".join(re.findall(_COLLECTIVE, program)))
    return sum(
        _BYTES.get(kind, 4) * math.prod(map(int, filter(None, shape.split(",")))) for kind, shape in arrays
    )


def _model() -> Any:
    from flax import nnx

    import jaxkan

    return jaxkan.KAN([9, 6, 3, 1], rngs=nnx.Rngs(0))


def stream(rows: int) -> float:
    """Rows a second from the state sampler, once compiled."""
    import jaxkan
    from witness import CORRELATORS
    from witness.learning._train import stream as states

    def train() -> None:
        jaxkan.fit(_model(), states(CORRELATORS, "general", 0.0, BATCH), loss="binary", steps=rows // BATCH)

    return rows / _seconds_less_compilation(train)


def _seconds_less_compilation(function: Any) -> float:
    import jax

    spent: list[float] = []
    stages = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: spent.append(duration_secs * event.endswith(stages))
    )
    start = time.perf_counter()
    function()
    return time.perf_counter() - start - sum(spent)


def memmap(rows: int) -> dict[str, float]:
    """Rows a second for one epoch from memory and from a file that the system has cached, in turns."""
    import numpy as np

    import jaxkan

    x = np.random.default_rng(0).standard_normal((rows, 9), np.float32)
    y = (x[:, 0] * x[:, 1] > 0).astype(np.float32)
    np.save("x.npy", x)
    np.save("y.npy", y)
    sources = {"memory": (x, y), "memmap": (np.load("x.npy", "r"), np.load("y.npy", "r"))}

    def epoch(data: Any) -> Any:
        return lambda: jaxkan.fit(_model(), *data, loss="binary", epochs=1)

    times = interleave({name: epoch(data) for name, data in sources.items()}, seconds=0, rounds=3)
    return {name: rows / timing.median for name, timing in times.items()}


def exchange(batches: list[int]) -> dict[str, list[int]]:
    """Bytes in the compiled step's collectives, for each batch size."""
    import jax
    import numpy as np

    from witness import CORRELATORS
    from witness.learning._train import stream as states

    mesh = jax.make_mesh((jax.device_count(),), ("data",))

    def exchanged(batch: int, *data: Any) -> int:
        call = first_call(_model(), *data, loss="binary", steps=1, batch_size=batch, mesh=mesh)
        return exchanged_bytes(call)

    return {
        "arrays": [exchanged(n, np.ones((n, 9)), np.ones(n)) for n in batches],
        "the state sampler": [exchanged(n, states(CORRELATORS, "general", 0.0, n)) for n in batches],
    }


def train(**options: Any) -> tuple[float, float]:
    """The accuracy of `witness.train` on a million fresh states, and its seconds, imports included."""
    start = time.perf_counter()
    import jax

    import jaxkan
    import witness

    classifier = witness.train(**options)
    seconds = time.perf_counter() - start
    states = witness.sample(jax.random.key(12345), 10**6, classifier.family, classifier.noise)
    logits = jaxkan.predict(classifier.model, states.values(classifier.observables))
    return 100 * float(((logits[:, 0] > 0) == states.entangled).mean()), seconds


def run(args: argparse.Namespace) -> Report:
    checks: list[Check] = []
    rows: list[tuple[str, object]] = []
    if "stream" in args.parts:
        short, long = (run_fresh(f"{__name__}:stream", rows=n) for n in (10**7, 10**8))
        checks.append(
            Check(
                "peak memory, 100 million rows / 10 million",
                long.peak_memory / short.peak_memory,
                at_most=1.1,
            )
        )
        checks.append(
            Check("rows a second, 100 million / 10 million", long.unwrap() / short.unwrap(), at_least=0.9)
        )
        for name, outcome in (("10 million", short), ("100 million", long)):
            rows.append(
                (
                    f"{name} streamed rows",
                    f"{outcome.value / 1e6:.2f} million a second, {outcome.peak_memory >> 20} MiB",
                )
            )
    if "memmap" in args.parts:
        rates = run_fresh(f"{__name__}:memmap", rows=10**7).unwrap()
        checks.append(
            Check("rows a second, memmap / memory", rates["memmap"] / rates["memory"], at_least=0.85)
        )
        rows += [
            (f"10 million rows from {name}", f"{rate / 1e6:.2f} million a second")
            for name, rate in rates.items()
        ]
    if "exchange" in args.parts:
        env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
        for name, (small, large) in (
            run_fresh(f"{__name__}:exchange", env=env, batches=[512, 65536]).unwrap().items()
        ):
            checks.append(Check(f"bytes exchanged from {name}, batch 65,536 / 512", large / small, at_most=1))
            rows.append((f"exchanged a step on 8 devices, from {name}", f"{small:,} and {large:,} bytes"))
    tasks: Any = (
        ("train", "general", {}, 99.0, 120),
        ("train", "general, noise 0.1", {"noise": 0.1}, 89.0, 120),
        ("quartic", "Hilbert-Schmidt", {"family": "hilbert-schmidt"}, 97.0, 600),
    )
    for _, name, options, least, most in (task for task in tasks if task[0] in args.parts):
        accuracy, seconds = run_fresh(f"{__name__}:train", **options).unwrap()
        checks.append(Check(f"witness train, {name}: accuracy, %", accuracy, at_least=least))
        checks.append(Check(f"witness train, {name}: seconds", seconds, at_most=most))
        rows.append((f"witness train, {name}", f"{accuracy:.2f}% in {seconds:.0f} s"))
    return Report("Scale", [Table("Measurements", ("what", "measured"), rows)], checks, dict(rows))
