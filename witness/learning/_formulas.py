"""A classifier as a formula of sines and lines, and that formula as a Python file."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxkan


def sine_formula(
    model: Any, x: np.ndarray, y: np.ndarray, names: Sequence[str], **options: Any
) -> jaxkan.Formula:
    return jaxkan.to_formula(model, x, y, library=("linear", "sin"), names=names, loss="binary", **options)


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
    body = f'    """Positive for entangled."""\n    return logit({arguments}) - {threshold!r}\n'
    parts = [
        f'"""{about}\n\n{warning}\n"""\n\n{formula.source("logit")}',
        f"def witness({arguments}):\n{body}",
    ]
    for turns, name in enumerate(("yzx", "zxy") if variants else (), 1):
        turned = ", ".join(cycled(formula.names, turns))
        doc = f"The same with X, Y, Z read as {', '.join(name.upper())}."
        parts.append(f'def witness_{name}({turned}):\n    """{doc}"""\n    return witness({turned})\n')
    return "\n\n".join(parts)
