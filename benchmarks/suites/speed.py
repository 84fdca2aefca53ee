"""Forward pass, gradient and Adam step of jaxkan, its peers and a matmul floor, in float32.

Each implementation has a process of its own, and they take turns on every shape. A shape is written
WIDTHS:GRID:BATCH, as in 9-6-3-1:5:1024.
"""

import argparse
import dataclasses
import sys
import time
from collections.abc import Mapping, Sequence

from benchmarks import UsageError, implementations, shapes, speed_report, trials
from benchmarks.contest import MEASURES, Arena, Entry, Settings
from benchmarks.implementations import BUILT_IN, FLOOR, OURS, Implementation
from benchmarks.report import Report
from benchmarks.shapes import Shape

Lineup = Mapping[str, tuple[Implementation, Shape]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    implementations.add_arguments(parser)
    implementations.add_adapter_argument(parser)
    trials.add_piece_arguments(parser)
    add = parser.add_argument
    add(
        "--shapes", nargs="+", type=Shape.parse, metavar="SHAPE", help="in place of the seven standard shapes"
    )
    add("--random", type=int, metavar="N", help="shapes to draw (default: 7, or 0 with --shapes)")
    add("--seed", type=int, default=0, help="of the drawn shapes (default: %(default)s)")
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    add("--no-scaling", action="store_true", help="skip the checks of jaxkan's time against grid and batch")
    add("--device", choices=("cpu", "gpu"), default=Settings.device, help="(default: %(default)s)")
    add("--seconds", type=float, default=Settings.seconds, help="of timing per cell (default: %(default)s)")
    add("--rounds", type=int, default=Settings.rounds, help="turns per cell (default: %(default)s)")
    add("--timeout", type=float, default=Settings.timeout, help="seconds for one call (default: %(default)s)")


def run(args: argparse.Namespace) -> Report:
    if not min(args.seconds, args.rounds, args.timeout) > 0:
        raise UsageError("--seconds, --rounds and --timeout must be positive.")
    chosen = implementations.choose(args, list(BUILT_IN))
    measures = [measure for measure in MEASURES if measure in args.measures]
    settings = Settings(measures, args.device, args.seconds, args.rounds, args.timeout)
    given = args.shapes or shapes.STANDARD
    drawn = shapes.draw((0 if args.shapes else 7) if args.random is None else args.random, args.seed)
    ours = [] if args.no_scaling else [found for found in chosen if found.name == OURS]

    store, deadline = trials.Store(args.out / "speed"), time.monotonic() + args.stop_after
    with Arena() as arena:

        def contest(name: str, lineup: Lineup, settings: Settings) -> dict[str, Entry]:
            inputs = {
                "lineup": [(key, str(shape)) for key, (_, shape) in lineup.items()],
                "settings": settings,
            }
            # A quick run of a few contestants must not overwrite the stored whole.
            file = f"{name.replace(':', '_')}.{trials.fingerprint(inputs)}"
            stored = store.read(file, inputs)
            if (args.resume and stored) or time.monotonic() >= deadline:
                return {key: Entry.from_json(record) for key, record in (stored or {}).items()}
            entries = arena.run(lineup, settings)
            store.write(file, inputs, entries)
            times = (
                f"{key} {entry.steady.get(settings.measures[-1], entry.status)}"
                for key, entry in entries.items()
            )
            print(f"{name}, {settings.measures[-1]}: {', '.join(times)}", file=sys.stderr, flush=True)
            return entries

        def against_itself(small: Shape, large: Shape) -> speed_report.Pair:
            lineup = {OURS: (ours[0], small), "larger": (ours[0], large)}
            entries = contest(
                f"{small}-to-{large}", lineup, dataclasses.replace(settings, measures=["gradient"])
            )
            return speed_report.Pair(small, large, entries.get(OURS), entries.get("larger"))

        results = {
            shape: contest(
                str(shape),
                {one.name: (one, shape) for one in chosen if shape.wide or one.name != FLOOR},
                settings,
            )
            for shape in dict.fromkeys([*given, *drawn])
        }
        pairs = [against_itself(*pair) for pair in _scaling_pairs(given)] if ours else []
    groups = {"given" if args.shapes else "standard": given, "random": drawn}
    return speed_report.build([found.name for found in chosen], measures, results, groups, pairs)


def _scaling_pairs(given: Sequence[Shape]) -> list[tuple[Shape, Shape]]:
    grids = Shape((2, 5, 1), 20, 16384), Shape((2, 5, 1), 200, 16384)
    return [grids, *((shape, dataclasses.replace(shape, batch=10 * shape.batch)) for shape in given)]
