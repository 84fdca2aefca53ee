"""Choosing an estimator's hidden layer, and the scale of its heavy-tailed columns, on held-out rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_FEWEST_ROWS, _MOST_ROWS = 50, 16_000


class Design(NamedTuple):
    hidden: tuple[Any, ...]
    warped: bool  # whether heavy-tailed columns go in as normal scores


class Trial(NamedTuple):
    design: Design
    losses: np.ndarray  # weighted, on each held-out row


def _hidden_layers(rows: int, inputs: int, outputs: int) -> list[tuple[int, ...]]:
    """A narrow layer, which second-order steps can train, and one that grows with the rows."""
    most = min(2 * inputs + outputs, max(32, outputs))
    narrow, wide = (min(max(width, 4, 2 * outputs), most) for width in (0, rows // 200))
    return [] if inputs == 1 else [(narrow,), (wide,)] if wide >= 2 * narrow else [(wide,)]


def choose(
    losses: Callable[[Design, np.ndarray, np.ndarray], np.ndarray],
    hidden: Sequence[Any] | None,
    heavy_tails: bool,
    weight: np.ndarray,
    shape: tuple[int, int],
    seed: int,
) -> Design:
    """The safest design, unless another is clearly better on a quarter of the rows.

    Args:
        losses: Trains a design on some rows, and gives its loss on each of some others.
        hidden: The hidden widths, or None to choose them.
        heavy_tails: Whether there are columns to warp.
        weight: Of each row.
        shape: The numbers of inputs and outputs.
        seed: Of the split.
    """
    first = Design(tuple(hidden or ()), heavy_tails and len(weight) >= _FEWEST_ROWS)
    layers = _hidden_layers(len(weight), *shape) if hidden is None else []
    if len(weight) < _FEWEST_ROWS or not (layers or heavy_tails):
        return first
    order = np.random.default_rng(seed).permutation(len(weight))[:_MOST_ROWS]
    test, rest = np.split(order, [len(order) // 4])
    tried: list[Trial] = []

    def trial(design: Design) -> Trial:
        if not (same := [old for old in tried if old.design == design]):
            tried.append(Trial(design, losses(design, rest, test) * weight[test]))
        return (same or tried)[-1]

    def better(safe: Design, others: list[Design]) -> Design:
        before = trial(safe).losses
        best, after = min(map(trial, [safe, *others]), key=lambda found: found.losses.mean())
        gain = before - after
        # A gain on a few far-out rows is never many standard errors, however large, so halving counts too.
        clear = gain.mean() > min(1.5 * gain.std() / np.sqrt(len(gain)), abs(before.mean()) / 2)
        return best if clear else safe

    chosen = better(first, [first._replace(hidden=layer) for layer in layers])
    return better(chosen, [design._replace(warped=False) for design in (first, chosen)])
