"""Choosing an estimator's hidden layer, and the warps of its columns, on held-out rows."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._estimators.jumps import Jump, find_jumps
from jaxkan._model.modules import Width

# A quarter of fewer rows is too few to compare designs on. Of a larger table, a sample is enough for that.
_FEWEST_ROWS, _MOST_ROWS = 50, 16_000
# The most extreme targets that are dealt out between the two sides of the split. Of eight, two are held out.
_FAR_ROWS = 8
# Early stopping holds out a sixth of the rows, which a smaller table cannot spare.
_FEWEST_TO_STOP = 300
# A loss under this share of the targets' variance leaves little noise to learn.
_NEARLY_EXACT = 0.01


class Design(NamedTuple):
    """The choices that an estimator makes before it calls `fit`."""

    hidden: tuple[Width, ...]
    warped: bool  # whether heavy-tailed columns go in as normal scores
    stops_early: bool = False  # whether some rows are kept back, to end training where they fit best
    noisy: bool = False  # whether noise is known to limit the fit, so that second-order steps gain nothing
    jumps: tuple[Jump, ...] = ()


class Trial(NamedTuple):
    """The result of training a design on some rows, with one entry for each row that it was evaluated on."""

    losses: np.ndarray
    residuals: np.ndarray | None  # (rows, outputs); None under a loss of the user's


def _hidden_layers(rows: int, inputs: int, outputs: int) -> list[tuple[int, ...]]:
    """The hidden widths to try: a narrow layer that Levenberg-Marquardt can train, and a wider one.

    The wider one has a node for every 200 rows. Neither exceeds 2 * inputs + outputs, which for one output is
    the width in the Kolmogorov-Arnold theorem.
    """
    most = min(2 * inputs + outputs, max(32, outputs))
    narrow, wide = (min(max(width, 4, 2 * outputs), most) for width in (0, rows // 200))
    return [] if inputs == 1 else [(narrow,), (wide,)] if wide >= 2 * narrow else [(wide,)]


def _split(rows: int, values: np.ndarray | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the rows to train on, which are three quarters, and of those to test on.

    A few extreme targets in `values` may hold most of the variance, so each side gets its share of them.
    """
    order = np.random.default_rng(seed).permutation(rows)[:_MOST_ROWS]
    test = order[: len(order) // 4]
    if values is not None:
        size = (abs(values - values.mean(0)) / np.maximum(values.std(0), 1e-300)).max(1)
        far = order[np.argsort(-size[order], kind="stable")[:_FAR_ROWS]]
        test = np.concatenate([test[~np.isin(test, far)], far[1::4]])
    return order[~np.isin(order, test)], test


def choose(
    run: Callable[[Design, np.ndarray, np.ndarray], Trial],
    hidden: Sequence[Width] | None,
    heavy_tails: bool,
    x: np.ndarray,
    values: np.ndarray | None,
    weight: np.ndarray,
    outputs: int,
    seed: int,
) -> Design:
    """The safest design, unless another is clearly better on a quarter of the rows.

    Args:
        run: Trains a design on the first rows that it is given, and evaluates it on the second.
        hidden: The hidden widths, or None to choose them.
        heavy_tails: Whether there are columns to warp.
        x: The model's inputs.
        values: A regression's targets (rows, outputs), whose variance is the losses' unit; else None.
        weight: Of each row.
        outputs: How many the model has.
        seed: Of the split.
    """
    first = Design(tuple(hidden or ()), heavy_tails and len(x) >= _FEWEST_ROWS)
    if len(x) < _FEWEST_ROWS or not (hidden is None or heavy_tails):
        return first
    rest, test = _split(len(x), values if heavy_tails else None, seed)
    both, trials = np.concatenate([test, rest]), dict[Design, Trial]()

    def losses(design: Design) -> np.ndarray:
        if design not in trials:
            trials[design] = run(design, rest, both)
        return trials[design].losses[: len(test)] * weight[test]

    def best(designs: Sequence[Design]) -> Design:
        return min(designs, key=lambda design: losses(design).mean())

    def is_exact(design: Design) -> bool:
        return bool(losses(design).sum() < _NEARLY_EXACT * weight[test].sum())

    def better(safe: Design, others: Sequence[Design]) -> Design:
        gain = losses(safe) - losses(other := best([safe, *others]))
        # The gain must be 1.5 standard errors, or half the loss. The second is for a gain on a few extreme
        # rows, which is never many standard errors, however large it is.
        clear = gain.mean() > min(1.5 * gain.std() / np.sqrt(len(gain)), abs(losses(safe).mean()) / 2)
        return other if clear else safe

    # Levenberg-Marquardt's evidence assumes noise of one size. Where it grows with the target, as it does
    # for prices, a hidden layer overfits the largest rows, and differently in every run.
    stops = values is not None and len(x) >= _FEWEST_TO_STOP
    designs = [first]
    for number, layer in enumerate(_hidden_layers(len(x), x.shape[1], outputs) if hidden is None else []):
        noisy = number > 0 and not is_exact(best(designs))
        designs.append(Design(layer, first.warped, stops and not number, noisy))
    chosen = functools.reduce(lambda safe, other: better(safe, [other]), designs)
    chosen = better(chosen, [design._replace(warped=False) for design in (first, chosen)])
    residuals = trials[best(list(trials))].residuals
    if residuals is not None and not is_exact(chosen) and (jumps := find_jumps(x[both], residuals)):
        simpler, other = (one._replace(warped=chosen.warped, jumps=jumps) for one in (first, best(designs)))
        chosen = better(chosen, [better(simpler, [other])])
    return chosen._replace(stops_early=False) if is_exact(chosen) else chosen
