"""Choosing an estimator's hidden layer, and the scale of its heavy-tailed columns, on held-out rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_FEWEST_ROWS, _MOST_ROWS = 50, 16_000
# Enough for two of them to be held out.
_FAR_ROWS = 8
# Fewer rows cannot spare enough to stop by.
_FEWEST_TO_STOP = 300
# A loss under this share of the targets' variance leaves little noise to learn.
_NEARLY_EXACT = 0.01


class Design(NamedTuple):
    hidden: tuple[Any, ...]
    warped: bool  # whether heavy-tailed columns go in as normal scores
    stops_early: bool = False  # whether some rows are kept back, to end training where they fit best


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
    values: np.ndarray | None,
    weight: np.ndarray,
    shape: tuple[int, int],
    seed: int,
) -> Design:
    """The safest design, unless another is clearly better on a quarter of the rows.

    Args:
        losses: Trains a design on some rows, and gives its loss on each of some others.
        hidden: The hidden widths, or None to choose them.
        heavy_tails: Whether there are columns to warp.
        values: A regression's targets (rows, outputs), whose variance is the losses' unit; else None.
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
    if heavy_tails and values is not None:
        # A few far-out targets may hold most of the variance. Each side gets its share of them, in turn.
        size = (abs(values - values.mean(0)) / np.maximum(values.std(0), 1e-300)).max(1)
        far = order[np.argsort(-size[order], kind="stable")[:_FAR_ROWS]]
        test = np.concatenate([test[~np.isin(test, far)], far[1::4]])
        rest = order[~np.isin(order, test)]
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

    # Second-order steps guard against noise of one size. Where it grows with the target, as it does for
    # prices, a hidden layer learns the largest rows by heart, and differently in every run.
    stops = values is not None and len(weight) >= _FEWEST_TO_STOP
    rivals = [Design(layer, first.warped, stops and layer == layers[0]) for layer in layers]
    chosen = better(first, rivals)
    chosen = better(chosen, [design._replace(warped=False) for design in (first, chosen)])
    exact = trial(chosen).losses.sum() < _NEARLY_EXACT * weight[test].sum()
    return chosen._replace(stops_early=False) if exact else chosen
