"""A picture of one verdict, or of a sweep."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from witness.proofs._verdict import Verdict
from witness.quantum._pauli import OBSERVABLES

_COLOURS = {"entangled": "#0072b2", "separable": "#009e73", "undecided": "#777777", "inconsistent": "#d55e00"}
_MARKERS = {"entangled": "o", "separable": "s", "undecided": "x", "inconsistent": "^"}


def draw(verdicts: Sequence[Verdict], names: Sequence[str | None]) -> Figure:
    """The values and the witness for one state; the values and each state's margin for a sweep."""
    figure = Figure(figsize=(9, 5.6), dpi=130, layout="constrained")
    if len(verdicts) == 1:
        _one(figure, verdicts[0])
    else:
        _sweep(figure, verdicts, names)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _one(figure: Figure, verdict: Verdict) -> None:
    top, bottom = figure.subplots(2, height_ratios=(2, 1))
    figure.suptitle(textwrap.fill(f"{verdict.status.capitalize()}: {verdict.reason}", 90))
    colour = _COLOURS[verdict.status]
    values = [verdict.values.get(name, 0) for name in OBSERVABLES]
    bars = top.bar(OBSERVABLES, values, color=colour)
    labels = [f"{verdict.values[name]:z.2f}" if name in verdict.values else "?" for name in OBSERVABLES]
    top.bar_label(bars, labels, padding=2, fontsize=9)
    top.axhline(0, color="black", linewidth=0.6)
    limit = 1.2 * max(1, *map(abs, values))
    top.set(ylim=(-limit, limit), ylabel="measured value" + " (? = not measured)" * bool(verdict.missing))
    if verdict.value is None or verdict.margin is None:
        text = verdict.advice or dict(verdict.sections())["Margin"]
        bottom.text(0.5, 0.5, textwrap.fill(text, 90), ha="center", va="center")
        bottom.set_axis_off()
        return
    edge = -verdict.value / 2
    bottom.axvspan(0, edge, color=_COLOURS["separable"], alpha=0.2, linewidth=0)
    bottom.text(edge / 2, 0, "every separable\nstate", ha="center", va="center")
    bottom.errorbar(
        verdict.value, 0, xerr=[[0], [max(-verdict.margin - verdict.value, 0)]], fmt="o", color=colour
    )
    text = f"measured {verdict.value:.3g}, at most {-verdict.margin:.3g}"
    bottom.annotate(text, (verdict.value, 0), (-5, 12), textcoords="offset points")
    bottom.set(
        xlim=(1.15 * verdict.value, edge), ylim=(-1, 1), yticks=[], xlabel="expectation of the witness"
    )
    bottom.spines["left"].set_visible(False)


def _sweep(figure: Figure, verdicts: Sequence[Verdict], names: Sequence[str | None]) -> None:
    top, bottom = figure.subplots(2, sharex=True)
    rows = np.arange(1, len(verdicts) + 1)
    shown = [name for name in OBSERVABLES if any(name in verdict.values for verdict in verdicts)] or ["ZZ"]
    table = [[verdict.values.get(name, np.nan) for verdict in verdicts] for name in shown]
    extent = (0.5, len(rows) + 0.5, len(shown) - 0.5, -0.5)
    style: dict[str, Any] = {
        "cmap": "PuOr",
        "vmin": -1,
        "vmax": 1,
        "aspect": "auto",
        "interpolation": "nearest",
    }
    figure.colorbar(top.imshow(table, extent=extent, **style), label="measured value")
    top.set_yticks(range(len(shown)), shown, fontsize=8)
    for status, colour in _COLOURS.items():
        if chosen := [index for index, verdict in enumerate(verdicts) if verdict.status == status]:
            margins = [verdicts[index].margin or 0 for index in chosen]
            label = f"{status} ({len(chosen)})"
            bottom.plot(rows[chosen], margins, _MARKERS[status], color=colour, markersize=5, label=label)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    bottom.set(ylabel="error that the proof survives", xlabel="state")
    ticks = [int(tick) for tick in MaxNLocator(10, integer=True).tick_values(1, len(rows)) if tick in rows]
    labels = [(names[tick - 1] or "")[:20] for tick in ticks]
    bottom.set_xticks(ticks, labels, rotation=30, ha="right", fontsize=8, parse_math=False)
