"""A classifier as a formula of sines and lines, and that formula as a Python file."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxkan

_THREE_LINES = 3 * 80
# Logits reach about 10, so a constant of twice that is mostly cancelled by another.
_LARGEST = 20


def sine_formula(
    model: jaxkan.KAN, x: np.ndarray, y: np.ndarray, names: Sequence[str], **options: Any
) -> jaxkan.Formula:
    """The classifier's logit in the paper's terms, sines and lines. `options` go to `to_formula`."""
    return jaxkan.to_formula(model, x, y, library=("linear", "sin"), names=names, loss="binary", **options)


def short_formula(model: jaxkan.KAN, x: np.ndarray, y: np.ndarray, names: Sequence[str]) -> jaxkan.Formula:
    """A formula that can be printed and read, for a model with one hidden layer.

    Sines of sines fit best, but they often imitate a parabola by the small difference of large terms.
    The last layer is then made of squares, and failing that of lines.
    """
    for outer in (None, "x^2", "linear"):
        fixed = model
        for node in range(model.layers[1].in_features if outer else 0):
            fixed = jaxkan.fix_edge(fixed, x, (1, node, 0), outer)
        formula = sine_formula(fixed, x, y, names, terms=1, simplicity=3)
        if len(formula.text()) <= _THREE_LINES and all(
            abs(value) <= _LARGEST for value, _ in formula.constants
        ):
            break
    return formula


def threshold_for(separable_logits: np.ndarray, rate: float) -> float:
    """The least threshold that at most this share of the separable states' logits exceed."""
    ordered = np.sort(np.ravel(separable_logits))
    return float(ordered[len(ordered) - 1 - math.floor(rate * len(ordered))])


def cycled(names: Sequence[str], turns: int) -> list[str]:
    """The names with X to Y, Y to Z and Z to X, `turns` times. The general family is blind to this."""
    return [name.translate(str.maketrans("XYZ", "XYZXY"[turns : turns + 3])) for name in names]


def python_file(formula: jaxkan.Formula, about: str, threshold: float = 0.0, variants: bool = False) -> str:
    """Source that needs only NumPy and defines `witness(...)`, positive for entangled."""
    arguments = ", ".join(formula.names)
    warning = "This is a classifier and not a proof: it calls some separable states entangled."
    guess = "A classifier's guess for the family named above: positive for entangled. It proves nothing."
    shift = f" {'-' if threshold > 0 else '+'} {abs(threshold)!r}" if threshold else ""
    body = f'    """{guess}"""\n    return logit({arguments}){shift}\n'
    parts = [
        f'"""{about}\n\n{warning}\n"""\n\n{formula.source("logit")}',
        f"def witness({arguments}):\n{body}",
    ]
    for turns, name in enumerate(("yzx", "zxy") if variants else (), 1):
        turned = ", ".join(cycled(formula.names, turns))
        doc = f"The same with X, Y, Z read as {', '.join(name.upper())}."
        parts.append(f'def witness_{name}({turned}):\n    """{doc}"""\n    return witness({turned})\n')
    return "\n\n".join(parts)
