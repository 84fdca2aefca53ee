"""What the programs cost when compiled for an H100. Nothing is run or timed, and no GPU is needed.

It needs jax[cuda13] 0.11.2 or later, which `make compile-check` installs. The counts come from the compiled
programs. The roofline is the longer of two times: moving those bytes, and a dense network's matmuls. It
leaves out the arithmetic of the basis, so it is a lower bound and no forecast.
"""

import argparse
import contextlib
import importlib.util
import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from benchmarks import UsageError, environments, h100, require_known, shapes
from benchmarks.contest import MEASURES
from benchmarks.processes import Outcome, Process
from benchmarks.report import Check, Points, Report, Table
from benchmarks.shapes import Shape
from benchmarks.timing import geometric_mean
from benchmarks.trials import last_line

NAMES = ("mlp", "srigas", "xla", "fused", "fused-bfloat16")
SHAPES = (
    Shape((9, 6, 3, 1), 5, 1 << 20),
    Shape((9, 48, 24, 1), 3, 1 << 18),
    Shape((2, 5, 1), 100, 1 << 20),
    Shape((32, 32, 1), 50, 1 << 16),
    Shape((64, 64, 64, 1), 10, 1 << 16),
    Shape((784, 64, 10), 5, 1 << 16),
    Shape((256, 256, 256), 5, 1 << 16),
)
_STATES = 1 << 20
_COLUMNS = "kernels", "of them Pallas", "MB moved", "MB of scratch", "scatters", "memory time, ms"

# By shape and contestant, the cost of each measure.
Results = Mapping[tuple[Shape, str], Mapping[str, h100.Cost]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", nargs="+", default=NAMES, metavar="NAME", help=f"of {', '.join(NAMES)}")
    add("--shapes", nargs="*", type=Shape.parse, metavar="SHAPE", help="in place of the standard programs")
    add("--random", type=int, default=0, metavar="N", help="shapes to draw, with batches of 16,384 or more")
    add("--seed", type=int, default=0, help="of the drawn shapes (default: %(default)s)")
    add("--degree", type=int, default=3, help="of jaxkan's splines (default: %(default)s)")
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES)


def run(args: argparse.Namespace) -> Report:
    require_known("--only", args.only, NAMES)
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        raise UsageError("this suite needs jax[cuda13]: run `make compile-check`.")
    drawn = shapes.draw(args.random, args.seed, batches=(1 << 14, 1 << 20), most_work=1e11)
    chosen = [*(SHAPES if args.shapes is None else args.shapes), *drawn]
    results, failures = {}, []
    others: dict[str, h100.Cost] = {}
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Process(env=h100.ENVIRONMENT))
        theirs = stack.enter_context(Process(environments.interpreter("srigas"), env=h100.ENVIRONMENT))

        def costs(function: str, label: str, **arguments: Any) -> dict[str, h100.Cost]:
            process = theirs if arguments.get("name") == "srigas" else ours
            outcome: Outcome = process.call(f"benchmarks._compiled:{function}", **arguments)
            print(f"{label}: {outcome.status}", file=sys.stderr, flush=True)
            if not outcome.ok:
                failures.append((label, outcome.status, last_line(outcome.detail)))
            return outcome.value or {}

        for shape, name in itertools.product(chosen, args.only):
            options = {"name": name, "shape": shape, "degree": args.degree, "measures": args.measures}
            results[shape, name] = costs("network", f"{shape}, {name}", **options)
        if args.shapes is None:
            for name in (name for name in ("xla", "fused") if name in args.only):
                found = costs("training", f"fit, {name}", name=name)
                others |= {f"fit, {name}: {title}": cost for title, cost in found.items()}
            others |= costs("quantum", "states", rows=_STATES)
    tables = [
        *(_table(measure, results, args.degree) for measure in args.measures),
        Table(
            "Whole programs, compiled",
            ("program", *_COLUMNS),
            [(name, *_cells(cost)) for name, cost in others.items()],
            f"The sampler and the PPT check take {_STATES:,} states.",
        ),
        Table("Programs that did not compile", ("program", "status", "reason"), failures),
    ]
    series = {name: [_moved(results, shape, name) for shape in chosen] for name in args.only}
    plot = Points("bytes that a gradient moves, compiled", list(map(str, chosen)), series)
    data = {f"{shape}, {name}": found for (shape, name), found in results.items()} | {"programs": others}
    checks = [
        Check(
            "our programs that did not compile", sum("srigas" not in row[0] for row in failures), at_most=0
        ),
        *_checks(results, others.values()),
    ]
    return Report("Compiled for an H100, not timed", tables, checks, data, [plot])


def _cells(cost: h100.Cost) -> tuple[Any, ...]:
    memory_time = 1e3 * cost.moved / h100.BYTES_A_SECOND
    return cost.kernels, cost.fused, cost.moved / 1e6, cost.scratch / 1e6, cost.scatters, memory_time


def _matmul_seconds(shape: Shape, name: str, measure: str, degree: int) -> float:
    edges = [a * b for a, b in itertools.pairwise(shape.widths)]
    # The backward pass has two matmuls for each layer, but one for the first, whose input has no gradient.
    products = sum(edges) if measure == "forward" else 3 * sum(edges) - edges[0]
    flops = 2 * shape.batch * products * (1 if name == "mlp" else shape.grid + degree + 1)
    # Float32 accuracy takes six bfloat16 products.
    tensor_cores = {"fused": h100.FLOPS["bfloat16"] / 6, "fused-bfloat16": h100.FLOPS["bfloat16"]}
    return flops / tensor_cores.get(name if shape.wide else "", h100.FLOPS["float32"])


def _table(measure: str, results: Results, degree: int) -> Table:
    rows = []
    for (shape, name), found in results.items():
        if cost := found.get(measure):
            matmuls = 1e3 * _matmul_seconds(shape, name, measure, degree)
            rows.append((shape, name, *(cells := _cells(cost)), matmuls, max(matmuls, cells[-1])))
    header = "widths:grid:batch", "implementation", *_COLUMNS, "matmul time, ms", "roofline, ms"
    return Table(f"{measure.capitalize()}, compiled", header, rows)


def _moved(results: Results, shape: Shape, name: str) -> int | None:
    cost = results.get((shape, name), {}).get("gradient")
    return cost.moved if cost else None


def _ratios(results: Results, name: str, other: str) -> list[float]:
    pairs = [
        (_moved(results, shape, name), _moved(results, shape, other)) for shape, one in results if one == name
    ]
    return [a / b for a, b in pairs if a and b]


def _checks(results: Results, others: Iterable[h100.Cost]) -> list[Check]:
    ours = [cost for (_, name), found in results.items() if name != "srigas" for cost in found.values()]
    ours += others
    # Without the assembler's report, a count of 0 spills would mean nothing.
    registers = max((cost.registers for cost in ours), default=0) or None
    fused = [*_ratios(results, "fused", "mlp"), *_ratios(results, "fused-bfloat16", "mlp")]
    return [
        Check("gradient's bytes: fused / MLP, worst", max(fused, default=None), at_most=2),
        Check("gradient's bytes: XLA / MLP, geometric mean", geometric_mean(_ratios(results, "xla", "mlp"))),
        Check(
            "gradient's bytes: srigas / XLA, geometric mean",
            geometric_mean(_ratios(results, "srigas", "xla")),
        ),
        Check("scatters", sum(cost.scatters for cost in ours), at_most=0),
        Check("Pallas: most registers a thread", registers),
        Check("Pallas: bytes spilled", registers and sum(cost.spilled for cost in ours), at_most=0),
        Check("Pallas: atomic instructions", registers and sum(cost.atomics for cost in ours), at_most=0),
    ]
