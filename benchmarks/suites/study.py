"""`witness reproduce` and `witness select` at full size, from a cold start."""

import argparse
import time
from typing import Any

from benchmarks.processes import run_fresh
from benchmarks.report import Check, Report, Table

PARTS = ("reproduce", "select")
LEAST = {"general": 94.0, "symmetric": 99.5, "general-noisy": 86.0, "symmetric-noisy": 94.0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="(default: all)")


def timed(name: str, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    import witness

    result = getattr(witness, name)(**options)
    return result if name == "reproduce" else [vars(choice) for choice in result], time.perf_counter() - start


def run(args: argparse.Namespace) -> Report:
    checks, tables = [], []
    if "reproduce" in args.parts:
        outcome = run_fresh(f"{__name__}:timed", name="reproduce", out=str(args.out.resolve()))
        results, seconds = outcome.unwrap()
        found = {name: results["models"][name] for name in LEAST} | {"formula": results["witness"]["formula"]}
        checks += [
            Check(f"{name}, %", 100 * one["fresh"]["accuracy"], LEAST.get(name, 79))
            for name, one in found.items()
        ]
        checks += [
            Check("the study, s", seconds),
            Check("its peak memory, GB", outcome.peak_memory / 1e9, at_most=3),
        ]
    if "select" in args.parts:
        choices, seconds = run_fresh(f"{__name__}:timed", name="select").unwrap()
        checks.append(Check("select, s", seconds))
        rows = [
            (
                c["measurements"],
                " ".join(c["for_accuracy"]),
                100 * c["accuracy"],
                " ".join(c["for_proof"]),
                100 * c["proved"],
            )
            for c in choices
        ]
        tables.append(
            Table("Best sets", ("count", "for accuracy", "accuracy, %", "for proof", "proved, %"), rows)
        )
    return Report("The study", tables, checks)
