"""Every public function and command, on a small input and on ten times the usual size.

Each call has a process of its own and no compilation cache. A function's clock starts after the imports
and its inputs; a command's covers the whole process. Memory is the process's peak.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import ROOT, require_known
from benchmarks.processes import run_fresh
from benchmarks.report import Check, Report, Table

# name: what the size counts, the small size, and ten times the usual one
ROWS = "rows", 1000, 1_000_000
CASES = {
    "KAN": ("width", 8, 1000),
    "model(x)": ROWS,
    "fit": ("rows", 1000, 700_000),
    "fit, lm": ("rows", 1000, 10_000),
    "fit, lbfgs": ("rows", 1000, 10_000),
    **dict.fromkeys(("fit, huber", "fit, monotone", "fit, checkpoint"), ("rows", 1000, 100_000)),
    "fit_many": ("models", 2, 200),
    "solve": ("points", 400, 40_000),
    "discover": ("rows", 100, 100_000),
    "predict": ("rows", 1000, 10_000_000),
    **dict.fromkeys(("outside_grid", "update_grid", "refine", "attribute", "prune", "plot"), ROWS),
    **dict.fromkeys(("update_grids", "sparsity_penalty", "plot_edge"), ROWS),
    **dict.fromkeys(("to_formula", "formula(x)", "candidates", "fix_edge", "free_edge"), ROWS),
    "smoothness_penalty": ("width", 8, 1000),
    "to_onnx": ("width", 8, 1000),
    "to_bspline": ("width", 8, 1000),
    "save, load": ("width", 8, 1000),
    "from_pykan": ("files", 1, 10),
    "KANRegressor": ("rows", 500, 50_000),
    "KANClassifier": ("rows", 500, 50_000),
    "witness.sample": ("states", 1000, 10_000_000),
    "min_pt_eigenvalue": ("states", 1000, 1_000_000),
    "is_entangled": ("states", 1000, 1_000_000),
    "provable": ("states", 1000, 200_000),
    "witness sample": ("states", 1000, 1_000_000),
    "witness check": ("states", 1, 1000),
    "witness plan": ("runs", 1, None),
    "witness derive": ("runs", 1, None),
    "witness train": ("steps", 100, 10_000),
    "witness select --quick": ("runs", 1, None),
    "witness reproduce --quick": ("runs", 1, None),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", default=list(CASES), metavar="CASE", help="(default: all)")


def _command(name: str, size: int) -> Callable[[], object]:
    from witness.cli import app

    Path("data.csv").write_text("XX,YY,ZZ\n" + "".join(f"{n / size},-0.4,0.5\n" for n in range(size)))
    extra = {
        "sample": f"--out x.csv -n {size}",
        "check": "data.csv --shots 1000",
        "plan": "phi+ --visibility 0.6",
        "derive": "--observables XY,XZ,YX,YY --out w.py",
        "train": f"--out m --steps {size}",
    }
    words = name.split()[1:]
    return lambda: app([*words, *extra.get(words[0], "").split()], standalone_mode=False)


def _quantum(name: str, size: int) -> Callable[[], object]:
    import jax

    import witness

    key = jax.random.key(0)
    if name == "witness.sample":
        return lambda: jax.block_until_ready(witness.sample(key, size))
    states = witness.sample(key, size)
    if name == "provable":
        return functools.partial(witness.provable, states.correlators, "XX,XY,XZ,YX,YY,YZ")
    rho = states.density().block_until_ready()
    return lambda: getattr(witness, name)(rho).block_until_ready()


def _library(name: str, size: int) -> Callable[[], object]:
    import jax
    import numpy as np
    from flax import nnx

    import jaxkan

    def new(*widths: int, **options: Any) -> jaxkan.KAN:
        return jaxkan.KAN(widths or [9, 6, 3, 1], rngs=nnx.Rngs(0), **options)

    x = np.random.default_rng(0).uniform(-1, 1, (max(size, 1000), 9)).astype(np.float32)
    y = np.exp(np.sin(3 * x[:, 0]) + x[:, 1] ** 2)
    if name.startswith("KAN") and name != "KAN":
        from jaxkan import sklearn

        return lambda: (
            getattr(sklearn, name)().fit(x[:size], y[:size] > 1 if "Class" in name else y[:size]).predict(x)
        )
    model = new(size, size, 10) if CASES[name][0] == "width" else new()
    if name in ("to_formula", "formula(x)", "candidates", "fix_edge", "free_edge"):
        x = x[:, :2]
        model = jaxkan.fit(new(2, 1, 1), x[:1000], y[:1000], grids=(5, 10)).model
    formula = jaxkan.to_formula(model, x[:1000], y[:1000]) if name == "formula(x)" else model
    poisson = [
        jaxkan.Condition(lambda u, p: jax.hessian(u)(p)[0].trace(), x[:size, :2], 4),
        jaxkan.Condition(lambda u, p: u(p)[0] - p @ p, x[:200, :2] / abs(x[:200, :2]).max(1, keepdims=True)),
    ]
    calls: dict[str, Callable[[], object]] = {
        "KAN": lambda: new(size, size, 10),
        "model(x)": lambda: model(x).block_until_ready(),
        "formula(x)": lambda: formula(x),
        "fit": lambda: jaxkan.fit(model, x, y > 1, loss="binary"),
        "fit, lm": lambda: jaxkan.fit(new(2, 5, 1), x[:, :2], y, optimizer="lm"),
        "fit, lbfgs": lambda: jaxkan.fit(new(2, 5, 1), x[:, :2], y, optimizer="lbfgs"),
        "fit, huber": lambda: jaxkan.fit(new(2, 5, 1), x[:, :2], y, loss="huber"),
        "fit, monotone": lambda: jaxkan.fit(new(2, 5, 1, monotone=1), x[:, :2], np.exp(x[:, :2].sum(1))),
        "fit, checkpoint": lambda: jaxkan.fit(model, x, y > 1, loss="binary", checkpoint="run"),
        "solve": lambda: jaxkan.solve(new(2, 3, 1), poisson),
        "discover": lambda: jaxkan.discover(x[:size, :3], y[:size]),
        "sparsity_penalty": lambda: float(nnx.jit(jaxkan.sparsity_penalty)(model, x)),
        "smoothness_penalty": lambda: float(nnx.jit(jaxkan.smoothness_penalty)(model)),
        "plot_edge": lambda: jaxkan.plot_edge(model, x, (0, 0, 0), y).savefig("plot.png"),
        "to_onnx": lambda: jaxkan.to_onnx(model),
        "fit_many": lambda: jaxkan.fit_many([model] * size, [x] * size, [y] * size, epochs=20),
        "refine": lambda: jaxkan.refine(model, x, 50),
        "plot": lambda: jaxkan.plot(model, x).savefig("plot.png"),
        "to_formula": lambda: jaxkan.to_formula(model, x, y).expressions,
        "fix_edge": lambda: jaxkan.fix_edge(model, x, (0, 0, 0), "sin"),
        "to_bspline": lambda: jaxkan.to_bspline(model, (0, 0, 0)),
        "save, load": lambda: jaxkan.save(model, "model") or jaxkan.load("model"),  # type: ignore[func-returns-value]
        "from_pykan": lambda: [
            jaxkan.from_pykan(ROOT / "tests/jaxkan/data/pykan/symbolic") for _ in range(size)
        ],
    }
    edge = [(0, 0, 0)] if name in ("candidates", "free_edge") else []
    return calls.get(name) or functools.partial(getattr(jaxkan, name), model, x, *edge)


def measure(name: str, size: int) -> float:
    os.environ["MPLBACKEND"] = "agg"
    start = time.perf_counter()
    if name.startswith("witness "):
        call = _command(name, size)
    else:
        call = (_quantum if CASES[name][0] == "states" else _library)(name, size)
        start = time.perf_counter()
    call()
    return time.perf_counter() - start


def run(args: argparse.Namespace) -> Report:
    require_known("--cases", args.cases, CASES)
    rows, growth = [], []
    for name in args.cases:
        unit, small, large = CASES[name]
        outcomes = [
            run_fresh(f"{__name__}:measure", name=name, size=size) for size in filter(None, (small, large))
        ]
        cells: list[Any] = [name, f"{small:,} and {large:,} {unit}" if large else ""]
        for outcome in outcomes:
            cells += [outcome.unwrap(), outcome.peak_memory >> 20]
        rows.append((*cells, None, None)[:6])
        if large:
            work = (large / small) ** (2 if unit == "width" else 1)
            growth.append(outcomes[1].value / max(outcomes[0].value, 0.01) / work)
    header = "call", "sizes", "small, s", "small, MiB", "large, s", "large, MiB"
    checks = [Check("growth in time / growth in work, worst", max(growth, default=None), at_most=1.2)]
    return Report("The public calls", [Table("From a cold start", header, rows)], checks, rows)
