"""The target functions of the accuracy and symbolic suites.

The accuracy functions are from the toy, special-function and Feynman sets of Liu et al., "KAN:
Kolmogorov-Arnold Networks" (2024). The ranges and network shapes are this project's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy import arcsin, cos, exp, pi, sin, sqrt
from scipy import special

ROWS = 1000
UNIT = (-1.0, 1.0)


@dataclass(frozen=True)
class Function:
    """A target, the network that fits it, and the range of each input (one range stands for all)."""

    name: str
    text: str
    evaluate: Callable[..., np.ndarray]
    widths: tuple[int, ...]
    ranges: Sequence[tuple[float, float]] = (UNIT,)

    def sample(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Uniform inputs (ROWS, in) from the ranges, and outputs (ROWS, 1)."""
        low, high = np.transpose(self.ranges)
        x = (low + high) / 2 + (high - low) / 2 * rng.uniform(-1, 1, (ROWS, self.widths[0]))
        return x, self.evaluate(*x.T)[:, None]

    def problem(self, seed: int) -> dict[str, object]:
        """The arguments that both libraries' workflows get."""
        rng = np.random.default_rng(seed)
        (x, y), (x_test, y_test) = self.sample(rng), self.sample(rng)
        return {"widths": self.widths, "x": x, "y": y, "x_test": x_test, "y_test": y_test, "seed": seed}

    def describe(self) -> tuple[str, str, str, str]:
        box = " x ".join(f"[{low:.3g}, {high:.3g}]" for low, high in self.ranges)
        return self.name, f"`{self.text}`", box, "-".join(map(str, self.widths))


DESCRIPTION = ("case", "function", "ranges", "widths")

# fmt: off
ACCURACY = (
    Function("bessel-20x", "J0(20 x)", lambda x: special.j0(20 * x), (1, 1)),
    Function("exp-sin", "exp(sin(pi x) + y^2)", lambda x, y: exp(sin(pi * x) + y**2), (2, 1, 1)),
    Function("product", "x y", lambda x, y: x * y, (2, 2, 1)),
    Function("nested-4d", "exp((sin(pi (a^2 + b^2)) + sin(pi (c^2 + d^2))) / 2)",
             lambda a, b, c, d: exp((sin(pi * (a**2 + b**2)) + sin(pi * (c**2 + d**2))) / 2), (4, 4, 2, 1)),
    Function("ellipj", "sn(u, m)", lambda u, m: special.ellipj(u, m)[0], (2, 2, 1), [(0, 2), (0, 1)]),
    Function("ellipkinc", "F(phi, m)", special.ellipkinc, (2, 2, 1, 1), [(0, 1.5), (0, 0.9)]),
    Function("jv", "J_v(x)", special.jv, (2, 3, 1), [(0, 2), (0.5, 5)]),
    Function("kv", "K_v(x)", special.kv, (2, 2, 1), [(0, 1), (0.5, 2)]),
    Function("lpmv", "P^1_v(x)", lambda v, x: special.lpmv(1, v, x), (2, 4, 1), [(1, 3), (-0.8, 0.8)]),
    Function("I.6.2", "exp(-t^2 / (2 s^2)) / sqrt(2 pi s^2)",
             lambda t, s: exp(-t**2 / (2 * s**2)) / sqrt(2 * pi * s**2), (2, 2, 1, 1), [UNIT, (0.5, 2)]),
    Function("I.12.11", "1 + a sin(t)", lambda a, t: 1 + a * sin(t), (2, 2, 1), [UNIT, (0, 2 * pi)]),
    Function("I.16.6", "(a + b) / (1 + a b)", lambda a, b: (a + b) / (1 + a * b), (2, 2, 1), [(-0.8, 0.8)]),
    Function("I.26.2", "arcsin(n sin(t))",
             lambda n, t: arcsin(n * sin(t)), (2, 2, 1, 1), [(0, 0.9), (0, pi)]),
    Function("I.29.16", "sqrt(1 + a^2 - 2 a cos(s - t))",
             lambda a, s, t: sqrt(1 + a**2 - 2 * a * cos(s - t)), (3, 2, 3, 1), [(1.5, 3), UNIT, UNIT]),
    Function("III.10.19", "sqrt(1 + a^2 + b^2)", lambda a, b: sqrt(1 + a**2 + b**2), (2, 1, 1), [(-2, 2)]),
)

# Functions that played no part in choosing jaxkan's defaults. The report judges them apart.
HELD_OUT = (
    Function("iv", "I_v(x)", special.iv, (2, 3, 1), [(0, 2), (0.5, 3)]),
    Function("ellipeinc", "E(phi, m)", special.ellipeinc, (2, 2, 1, 1), [(0, 1.5), (0, 0.9)]),
    Function("I.27.6", "1 / (1 + a b)", lambda a, b: 1 / (1 + a * b), (2, 2, 1), [(0.2, 2)]),
    Function("II.35.18", "n / (exp(a) + exp(-a))",
             lambda n, a: n / (exp(a) + exp(-a)), (2, 2, 1), [(0.5, 2), (-2, 2)]),
    Function("III.17.37", "b (1 + a cos(t))",
             lambda a, b, t: b * (1 + a * cos(t)), (3, 3, 2, 1), [(0.1, 0.9), (0.5, 2), (0, 2 * pi)]),
)

SYMBOLIC = (
    Function("3-edges", "exp(sin(pi x) + y^2)", lambda x, y: exp(sin(pi * x) + y**2), (2, 1, 1)),
    Function("10-edges", "exp(sin(pi a) + b^2) / 4 + sin(c^2 + 2 d)",
             lambda a, b, c, d: exp(sin(pi * a) + b**2) / 4 + sin(c**2 + 2 * d), (4, 2, 1)),
)
# fmt: on
