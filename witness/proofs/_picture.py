"""A picture of one verdict, or of a sweep."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from witness.proofs._figures import Bounds
from witness.proofs._verdict import FIGURES, Verdict
from witness.quantum._measures import BELL, ket_text
from witness.quantum._pauli import OBSERVABLES

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = {"entangled": "#0072b2", "separable": "#009e73", "undecided": "#777777", "inconsistent": "#d55e00"}
_MARKERS = {"entangled": "o", "separable": "s", "undecided": "x", "inconsistent": "^"}
_CURVES = ("#000000", "#e69f00", "#56b4e9", "#cc79a7", "#d55e00", "#009e73")
_CROWDED = 60  # Beyond this many states, error bars merge, and a band is drawn.
_NUMBER = re.compile(r"(?:(.*?)[= ]+)?([-+]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*([^\d=,]*)")


class _Axis(NamedTuple):
    """The place of each state of a sweep. `labels` is empty where the places are the file's own numbers."""

    title: str
    places: np.ndarray
    labels: Sequence[str] = ()


def draw(verdicts: Sequence[Verdict], names: Sequence[str | None]) -> Figure:
    """For one state, its values, figures and density matrix. For a sweep, the values and figures along it."""
    figure = Figure(figsize=(8, 6.4 if len(verdicts) == 1 else 7.2), dpi=200, layout="constrained")
    if len(verdicts) == 1:
        _one(figure, verdicts[0])
    else:
        _sweep(figure, verdicts, _axis([name or "" for name in names]))
    return figure


class _Limits(NamedTuple):
    """The greatest value of a figure on the separable states, and on all states."""

    separable: float
    physical: float


def _limits(verdict: Verdict, name: str) -> _Limits:
    # A separable state's fidelity to a ket is at most the square of the ket's largest Schmidt coefficient.
    schmidt = np.linalg.norm(verdict.target.reshape(2, 2), 2) ** 2
    limits = {"fidelity": (schmidt, 1), "concurrence": (0, 1), "negativity": (0, 0.5), "chsh": (2, 8**0.5)}
    return _Limits(*limits[name])


def _title(verdict: Verdict, name: str) -> str:
    if name != "fidelity":
        return FIGURES[name] + ", best settings" * (name == "chsh")
    if not verdict.targeted:
        return "Fidelity, nearest target"
    text = ket_text(verdict.target)
    return f"Fidelity to $\\{text[:3].capitalize()}^{text[3]}$" if text in BELL else "Fidelity to the target"


def _bars(bounds: Sequence[Bounds]) -> tuple[np.ndarray, np.ndarray]:
    """The estimates, and (2, n) how far their bounds lie below and above them."""
    low, estimate, high = np.reshape([(one.low, one.estimate, one.high) for one in bounds], (-1, 3)).T
    return estimate, np.array([estimate - low, high - estimate])


def _plain(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)


def _one(figure: Figure, verdict: Verdict) -> None:
    figure.suptitle(textwrap.fill(f"{verdict.status.capitalize()}: {verdict.reason}", 100), fontsize=10)
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=(1, 1.15))[:, 0]
    _values(top.subplots(), verdict)
    if verdict.state is None:
        _figures(bottom, verdict)
        return
    left, right = bottom.subfigures(1, 2, squeeze=False, width_ratios=(1, 1.75), wspace=0.03)[0]
    _figures(left, verdict)
    _matrix(right, verdict.state)


def _values(axes: Axes, verdict: Verdict) -> None:
    places = [OBSERVABLES.index(name) for name in verdict.intervals]
    values, errors = _bars(list(verdict.intervals.values()))
    axes.bar(places, values, 0.7, color=_COLOURS[verdict.status], alpha=0.75)
    if bounded := verdict.confidence is not None and verdict.p_value is not None:
        axes.errorbar(places, values, errors, fmt="none", color="black", linewidth=0.9, capsize=2.5)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set_xticks(range(len(OBSERVABLES)), OBSERVABLES)
    for label in axes.get_xticklabels():
        label.set_color("#aaaaaa" if label.get_text() in verdict.missing else "black")
    limit = 1.05 * np.abs(values).max(initial=1)
    axes.set(xlim=(-0.6, 14.6), ylim=(-limit, limit), ylabel="Expectation value")
    notes = [f"Error bars hold jointly at {100 * (verdict.confidence or 0):.10g}% confidence"] * bounded
    notes += ["Grey labels were not measured"] * bool(verdict.missing)
    axes.set_title(". ".join(notes), loc="right", fontsize=8, color="#555555")
    _plain(axes)


def _figures(panel: SubFigure, verdict: Verdict) -> None:
    """Each figure on its own scale, with the range of the separable states shaded."""
    for axes, name in zip(panel.subplots(len(FIGURES)), FIGURES, strict=True):
        bounds, (separable, most) = getattr(verdict, name), _limits(verdict, name)
        value, errors = _bars([bounds])
        axes.axvspan(-0.012 * most, separable, color=_COLOURS["separable"], alpha=0.18, linewidth=0)
        style = {"color": _COLOURS[verdict.status], "markersize": 4, "capsize": 3, "clip_on": False}
        axes.errorbar(value, 0, xerr=errors, fmt="o", **style)  # type: ignore[arg-type]
        axes.set(xlim=(-0.012 * most, 1.012 * most), ylim=(-1, 1), yticks=[])
        axes.set_title(f"{_title(verdict, name).partition(',')[0]}  {bounds}", loc="left", fontsize=9, pad=2)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(labelsize=8)
    panel.supxlabel("Shaded: values that a separable state can have", fontsize=8, color="#555555")


def _matrix(panel: SubFigure, state: np.ndarray) -> None:
    kets, limit = ("00", "01", "10", "11"), max(0.5, np.abs(state).max())
    both = panel.subplots(1, 2, sharey=True)
    for axes, title, part in zip(both, ("Re", "Im"), (state.real, state.imag), strict=True):
        image = axes.imshow(part, cmap="RdBu_r", vmin=-limit, vmax=limit)
        for (row, column), value in np.ndenumerate(part):
            text, colour = (
                f"{value:z.2f}".replace("-", "\u2212"),
                "white" if abs(value) > 0.6 * limit else "black",
            )
            axes.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
        axes.set_xticks(range(4), [rf"$|{ket}\rangle$" for ket in kets], fontsize=9)
        axes.set_yticks(range(4), [rf"$\langle{ket}|$" for ket in kets], fontsize=9)
        axes.tick_params(length=0)
        axes.set_title(rf"{title} $\rho$", fontsize=10)
    bar = panel.colorbar(image, ax=both, location="bottom", shrink=0.6, aspect=35)
    bar.ax.tick_params(labelsize=8)
    bar.set_label("Maximum-likelihood density matrix", fontsize=9)


def _axis(names: Sequence[str]) -> _Axis:
    """The part of the names that takes the most different numbers, as in "angle=5"; or else their order."""
    numeric = []
    for parts in zip(*(name.split(", ") for name in names), strict=False):
        found = [match for part in parts if (match := _NUMBER.fullmatch(part))]
        if len(found) == len(names) and len({(match[1], match[3]) for match in found}) == 1:
            places = np.array([float(match[2].replace(",", ".")) for match in found])
            title = (found[0][1] or "State") + f" ({found[0][3]})" * bool(found[0][3])
            numeric += [_Axis(title, places)] * bool(np.ptp(places))
    listed = _Axis("State", np.arange(len(names)), [name[:24] for name in names])
    return max(numeric, key=lambda axis: len(set(axis.places)), default=listed)


def _sweep(figure: Figure, verdicts: Sequence[Verdict], axis: _Axis) -> None:
    panels = figure.subplot_mosaic(
        [["values", "values"], ["fidelity", "chsh"], ["concurrence", "negativity"]]
    )
    order = np.argsort(axis.places, kind="stable")
    places, verdicts = axis.places[order], [verdicts[k] for k in order]
    bounded = np.array([verdict.p_value is not None for verdict in verdicts])
    complete = np.array([not verdict.missing for verdict in verdicts])
    crowded = len(verdicts) > _CROWDED

    def show(
        axes: Axes,
        bounds: Sequence[Bounds],
        chosen: np.ndarray,
        colour: str,
        marker: str,
        most: float = np.inf,
    ) -> None:
        values, errors = _bars(bounds)
        x, errors = places[chosen], errors * bounded[chosen]
        # Incomplete data bounds most figures from below alone, and bars up to the limit would hide that.
        errors[1] *= (values + errors[1] < most - 1e-9) | complete[chosen]
        style = {
            "color": colour,
            "linewidth": max(200 / len(places), 0.5) if crowded else 0.9,
            "alpha": 0.25 if crowded else 1,
        }
        axes.vlines(x, values - errors[0], values + errors[1], **style)  # type: ignore[arg-type]
        axes.plot(x, values, marker, color=colour, markersize=1.2 if crowded else 3.5)

    # More curves than these cannot be told apart, so those that stay nearest 0 are left out.
    peaks = {name: max(abs(one.values.get(name, 0)) for one in verdicts) for name in OBSERVABLES}
    measured = [name for name in OBSERVABLES if any(name in verdict.values for verdict in verdicts)]
    shown = sorted(sorted(measured, key=peaks.__getitem__)[-len(_CURVES) :], key=OBSERVABLES.index)
    keys = []
    for name, colour, marker in zip(shown, _CURVES, "osD^vP", strict=False):
        chosen = np.array([name in verdict.values for verdict in verdicts])
        show(
            panels["values"],
            [one.intervals[name] for one in verdicts if name in one.values],
            chosen,
            colour,
            marker,
        )
        keys.append(Line2D([], [], color=colour, marker=marker, markersize=4, linestyle="", label=name))
    title = f"Largest\nof {len(measured)}" * (len(shown) < len(measured))
    if keys:
        placing: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "handletextpad": 0}
        panels["values"].legend(
            handles=keys, title=title, frameon=False, fontsize=9, title_fontsize=8, **placing
        )
    panels["values"].axhline(0, color="black", linewidth=0.5)
    panels["values"].set_ylabel("Expectation value", fontsize=9)

    keys = []
    for status, colour in _COLOURS.items():
        if (chosen := np.array([verdict.status == status for verdict in verdicts])).any():
            for name in FIGURES:
                bounds = [getattr(verdict, name) for verdict in verdicts if verdict.status == status]
                show(
                    panels[name],
                    bounds,
                    chosen,
                    colour,
                    _MARKERS[status],
                    _limits(verdicts[0], name).physical,
                )
            label = f"{status} ({chosen.sum():,})"
            keys.append(Line2D([], [], color=colour, marker=_MARKERS[status], linestyle="", label=label))
    for name in FIGURES:
        separable, most = _limits(verdicts[0], name)
        panels[name].axhline(separable, color="black", linewidth=0.7, linestyle="--")
        panels[name].set_ylim(-0.04 * most, 1.04 * most)
        panels[name].set_ylabel(_title(verdicts[0], name), fontsize=9)
    keys.append(Line2D([], [], color="black", linewidth=0.7, linestyle="--", label="separable limit"))
    level = next((verdict.confidence for verdict in verdicts if verdict.confidence), None)
    title = f"Each state's error bars hold jointly at {100 * level:.10g}% confidence" if level else ""
    title += "\nA point with no upper bar is bounded from below only" * bool(level and not complete.all())
    title += "\nA point with no bars has no statistics, or fits no state" * bool(level and not bounded.all())
    figure.legend(handles=keys, title=title, loc="outside upper center", ncols=5, frameon=False, fontsize=9)

    for name, axes in panels.items():
        _plain(axes)
        if name not in ("fidelity", "chsh"):
            axes.set_xlabel(axis.title[:60], fontsize=9, parse_math=False)
        if axis.labels:
            ticks = [
                int(k) for k in MaxNLocator(8, integer=True).tick_values(0, len(places) - 1) if k in places
            ]
            labels = [axis.labels[k] * (name not in ("fidelity", "chsh")) for k in ticks]
            axes.set_xticks(ticks, labels, rotation=30, ha="right", fontsize=8, parse_math=False)
