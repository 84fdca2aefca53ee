"""Guesses at a law's outermost function. Undoing it leaves a simpler law, often a sum or a product."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._expressions.refit import Sample
from jaxkan._expressions.tree import EXP, LOG, ONE, SIN, Call, Number, Sum, alone, total
from jaxkan._model.functions import FUNCTIONS, Function


class Transform(NamedTuple):
    """`y = sign * function(inner) ** power`, with the rows of `inner`.

    Their weights are multiplied by dy / d inner, so that losses stay comparable with those on y.
    """

    function: Function | None
    power: float
    sign: float
    sample: Sample

    def wrap(self, inner: Sum) -> Sum:
        base = Call(self.function, inner) if self.function else inner
        return total(alone(base, Number(self.power), Number(self.sign)))


def _inverses(y: np.ndarray) -> Iterator[tuple[Function | None, float, float, np.ndarray, np.ndarray]]:
    """Each outer function, power and sign, with the inner values and dy / d inner."""
    sign = -1.0 if np.median(y) < 0 else ONE.value
    size = sign * y
    yield None, -1.0, 1.0, 1 / y, y**2
    yield EXP, 1.0, sign, np.log(size), size
    yield None, 0.5, sign, np.where(size >= 0, size**2, np.nan), 0.5 / size
    yield None, 2.0, sign, np.sqrt(size), 2 * np.sqrt(size)
    yield None, -0.5, sign, np.where(size > 0, size**-2, np.nan), 0.5 * size**3
    if size.min() < 0:
        yield None, 3.0, 1.0, np.cbrt(y), 3 * np.cbrt(y) ** 2
    # Where y spans more than this, its exponential is all in the largest rows.
    if np.ptp(y) < 30:
        yield LOG, 1.0, 1.0, np.exp(y), np.exp(-y)
    # A function that is bounded by 1 shows only if y comes near that bound.
    if 0.5 < abs(y).max() <= 1:
        yield FUNCTIONS["tanh"], 1.0, 1.0, np.arctanh(y), 1 - y**2
        yield SIN, 1.0, 1.0, np.arcsin(y), np.sqrt(1 - y**2)
    if 0.5 < abs(y).max() <= np.pi / 2:
        yield FUNCTIONS["arcsin"], 1.0, 1.0, np.sin(y), 1 / np.cos(y)
        yield FUNCTIONS["arctan"], 1.0, 1.0, np.tan(y), np.cos(y) ** 2


@np.errstate(all="ignore")
def transforms(sample: Sample, library: Sequence[Function]) -> list[Transform]:
    """Those that the library allows, and that can be undone on nearly every row."""
    found = []
    for function, power, sign, inner, slope in _inverses(sample.y):
        weight = sample.weight * slope
        valid = np.isfinite(inner * weight) & (weight > 0)
        if (function is None or function in library) and valid.mean() > 0.9:
            found.append(Transform(function, power, sign, Sample(sample.x, inner, weight).pick(valid)))
    return found
