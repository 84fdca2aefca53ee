"""jaxkan's two implementations against the peers on a GPU, in about five minutes. `make gpu` runs it.

The method is that of `speed`. With `--device cpu` it is a rehearsal: the batches are 64 times smaller, the
fused kernels are left out, and no target applies.
"""

import argparse
import dataclasses
import sys
import time

from benchmarks import environments, speed_report
from benchmarks.contest import Arena, Settings
from benchmarks.figures import Figure, combined, quotient
from benchmarks.implementations import BUILT_IN, Implementation, adapter_file
from benchmarks.report import Check, Report
from benchmarks.shapes import Shape
from benchmarks.timing import geometric_mean

PEERS = ("pykan", "inkan", "inkan-whole", "srigas")
NARROW, SQUARE = Shape((9, 6, 3, 1), 5, 1 << 20), Shape((512, 512), 5, 1 << 13)
# In order of importance, since time may run out.
SHAPES = (
    NARROW,
    SQUARE,
    Shape((2, 5, 1), 100, 1 << 18),
    Shape((64, 64, 64, 1), 10, 1 << 16),
    Shape((9, 6, 3, 1), 5, 1 << 13),
    Shape((784, 64, 10), 5, 1 << 13),
    Shape((32, 32, 1), 50, 1 << 16),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=("cpu", "gpu"), default="gpu", help="(default: %(default)s)")
    add("--stop-after", type=float, default=240, metavar="SECONDS", help="start no new shape after this long")


def run(args: argparse.Namespace) -> Report:
    real = args.device == "gpu"
    ours = ["xla", "fused"] if real else ["xla"]
    names = [*ours, *PEERS, "mlp"]
    lineup = [Implementation(n, adapter_file(n), environments.interpreter(BUILT_IN.get(n))) for n in names]
    deadline, results = time.monotonic() + args.stop_after, {}
    sized = {
        shape: shape if real else dataclasses.replace(shape, batch=shape.batch // 64) for shape in SHAPES
    }
    with Arena() as arena:
        for shape, size in sized.items():
            measures = ["gradient", "step"] if shape == NARROW else ["gradient"]
            settings = Settings(measures, args.device, seconds=0.2, rounds=3, timeout=60 if real else 300)
            late = time.monotonic() > deadline
            results[size] = {} if late else arena.run({one.name: (one, size) for one in lineup}, settings)
            print(f"{size}: {'not run' if late else 'done'}", file=sys.stderr, flush=True)

    def seconds(shape: Shape, name: str, measure: str = "gradient") -> Figure | None:
        return speed_report.seconds(results[sized[shape]], name, measure)

    checks = []
    for name in ours:
        leads = [one for e in results.values() if (one := speed_report.lead(e, "gradient", PEERS, name))]
        rate = quotient(Figure.of([sized[NARROW].batch / 1e9]), seconds(NARROW, name, "step"))
        square = quotient(seconds(SQUARE, name), seconds(SQUARE, "mlp"))
        overall = combined(geometric_mean, leads)
        checks += [
            Check.of(f"{name}: fastest peer / ours, geometric mean of {len(leads)}", overall, 3),
            Check.of(f"{name}: fastest peer / ours, worst shape", combined(min, leads), 1),
            Check.of(f"{name}: 512-512 / a float32 linear layer", square, at_most=4),
            Check.of(f"{name}: billions of rows a second, Adam on 9-6-3-1", rate, 1),
        ]
    if real:
        gains = (quotient(seconds(shape, "xla"), seconds(shape, "fused")) for shape in SHAPES)
        checks.append(Check.of("xla / fused, worst shape", combined(min, gains), 1))
    else:
        checks = [Check(check.name, check.value) for check in checks]
    report = speed_report.build(names, ["gradient"], results, {}, [])
    return dataclasses.replace(
        report, title="Speed on a GPU" if real else "Rehearsal on a CPU", checks=checks
    )
