"""Laws to discover, and the rule by which a formula counts as one of them.

feynman.csv holds the equations and ranges of Udrescu and Tegmark, "AI Feynman" (Science Advances, 2020),
by way of the PhySO repository (MIT). It marks the 116 that SRBench uses (La Cava et al., 2021).
"""

import csv
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sympy

_UNARY = "sin({})", "cos({})", "exp({})", "log({})", "sqrt({})", "tanh({})", "({})**2", "({})**3", "abs({})"
_BINARY = "({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / {})"
_ALIASES = {"arcsin": sympy.asin, "arccos": sympy.acos, "arctan": sympy.atan, "ln": sympy.log}


class Law(NamedTuple):
    name: str
    formula: str
    names: tuple[str, ...]
    ranges: tuple[tuple[float, float], ...]
    nodes: int = 0  # of a drawn law

    def parse(self, text: str, evaluate: bool = True) -> Any:
        """A formula in this law's columns, as a SymPy expression. `text` must be the benchmark's own."""
        return sympy.parse_expr(
            text, _ALIASES | {name: sympy.Symbol(name) for name in self.names}, evaluate=evaluate
        )

    def values(self, expression: Any, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            function = sympy.lambdify([sympy.Symbol(name) for name in self.names], expression, "numpy")
            return function(*x.T) + np.zeros(len(x))

    def inputs(self, rows: int, rng: np.random.Generator) -> np.ndarray:
        low, high = np.array(self.ranges).T
        return rng.uniform(low, high, (rows, len(self.names)))

    def table(self, rows: int, noise: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """As in SRBench, the noise is Gaussian, and `noise` is its share of the target's RMS."""
        rng = np.random.default_rng(seed)
        x = self.inputs(rows, rng)
        y = self.values(self.parse(self.formula), x)
        return x, y + noise * np.sqrt(np.mean(y**2)) * rng.normal(size=rows)


def feynman() -> dict[int, Law]:
    """SRBench's 116, by the number of their row in the table, from 1."""
    with Path(__file__).with_name("feynman.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    laws = {}
    for number, row in enumerate(rows, 1):
        columns = [column.split(":") for column in row["ranges"].split(";")]
        ranges = tuple((float(low), float(high)) for _, low, high in columns)
        if row["in_srbench116"] == "1":
            laws[number] = Law(row["name"], row["formula"], tuple(c[0] for c in columns), ranges)
    return laws


def _grown(nodes: int, names: tuple[str, ...], rng: np.random.Generator, constant: bool = False) -> str:
    """A random tree of exactly this many nodes. It is a bare constant only where that is allowed."""
    if nodes == 1:
        return f"{rng.uniform(0.3, 4):.3f}" if constant and rng.random() < 0.6 else str(rng.choice(names))
    if nodes == 2 or rng.random() < 0.3:
        return str(rng.choice(_UNARY)).format(_grown(nodes - 1, names, rng))
    left = int(rng.integers(1, nodes - 1))
    sides = [_grown(left, names, rng, True), _grown(nodes - 1 - left, names, rng, left > 1)]
    return str(rng.choice(_BINARY)).format(*rng.permutation(sides))


def drawn(seed: int) -> Law:
    """A random law of 5 to 16 nodes in 1 to 4 columns, each on a range that crosses zero.

    A draw is repeated if it has no constant, ignores all columns, or is undefined or over 1e9 on its range.
    """
    rng = np.random.default_rng([seed, 14])
    nodes, names = int(rng.integers(5, 17)), tuple(f"x{n}" for n in range(rng.integers(1, 5)))
    ranges = tuple((-round(rng.uniform(1, 3), 1), round(rng.uniform(1, 3), 1)) for _ in names)
    while True:
        law = Law(f"drawn-{seed}", _grown(nodes, names, rng), names, ranges, nodes)
        expression = law.parse(law.formula)
        if "." in law.formula and expression.free_symbols and not expression.has(sympy.zoo, sympy.I):
            # As written, since SymPy would simplify the square of a root into something defined everywhere.
            y = law.values(law.parse(law.formula, evaluate=False), law.inputs(100_000, rng))
            if abs(y).max() < 1e9 and y.std() > 1e-6:
                return law


def _rounded(expression: Any) -> Any:
    """SRBench's rounding: pi is a float, floats have three decimals, and those under 1e-4 are 0."""
    expression = expression.subs(sympy.pi, sympy.Float(np.pi))
    floats = expression.atoms(sympy.Float)
    return expression.xreplace({f: sympy.Float(round(float(f), 3) if abs(f) >= 1e-4 else 0) for f in floats})


def solves(law: Law, found: Any, tolerance: float = 1e-9) -> bool:
    """SRBench's rule: R2 is over 0.5, and the difference from or ratio to the truth is constant.

    Constant means to within `tolerance` on 1,000 new rows, with the floats as they are or rounded.
    SRBench asks SymPy to prove it, which fails on some true identities and can take minutes.
    """
    x, truth = law.inputs(1000, np.random.default_rng(2**31)), law.parse(law.formula)
    y = law.values(truth, x)
    if not np.mean((law.values(found, x) - y) ** 2) < 0.5 * y.var():
        return False
    for ours, theirs in (found, truth), (_rounded(found), _rounded(truth)):
        if ours.has(sympy.zoo, sympy.nan):
            continue
        a, b = law.values(ours, x), law.values(theirs, x)
        with np.errstate(all="ignore"):
            for gap, size in (a - b, np.median(abs(b))), (a / b, abs(np.median(a / b))):
                # Rounding swamps the ratio at a zero and the difference at a pole, on a few rows.
                if np.quantile(abs(gap - np.median(gap)), 0.98) < tolerance * size:
                    return True
    return False
