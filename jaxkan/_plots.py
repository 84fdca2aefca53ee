"""Pictures of a network and of its training. Matplotlib loads only when one is drawn."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkan import _checks
from jaxkan._arrays import to_host
from jaxkan._fit.result import FitResult
from jaxkan._model.modules import KAN, KANLayer, to_network
from jaxkan._model.network import Layer
from jaxkan._surgery.attribution import edge_moments, scores
from jaxkan._surgery.grids import finite_inputs, representative

MAX_EDGES = 2000
_SPLINE, _SNAPPED, _INK = "#1f5fa8", "#c2410c", "#222222"
# In units of the distance between neighbouring curves.
_BOX, _INCHES = 0.84, 0.55


def _axes(ax: Any, size: tuple[float, float]) -> Any:
    if ax is not None:
        return ax
    # pyplot, so that notebooks and plt.show() display the figure.
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1]


def _across(count: int, width: float) -> np.ndarray:
    return (np.arange(count) + 0.5) * width / count


def _live_edges(layer: Layer) -> list[tuple[int, int]]:
    splines = {(i, o) for o, i in np.argwhere(layer.splines).tolist()}
    return sorted(splines | {term[:2] for term in layer.terms})


def _draw_layer(
    ax: Any, layer: Layer, z: np.ndarray, strength: np.ndarray, floor: float, rise: float, width: float
) -> None:
    """The layer from its inputs at height `floor` to its nodes at `floor + rise`."""
    from matplotlib.collections import LineCollection, PolyCollection
    from matplotlib.colors import to_rgba

    edges, middle, half = _live_edges(layer), floor + rise / 2, _BOX / 2
    starts, nodes = _across(layer.shape.inputs, width), _across(len(layer.groups), width)
    ends = []
    for node, group in zip(nodes, layer.groups, strict=True):
        spread = (np.arange(len(group)) - (len(group) - 1) / 2) * min(0.7, width / len(nodes) / len(group))
        ends += [(node + shift, floor + rise - 0.55 * (len(group) > 1)) for shift in spread]
        for x, y in ends[-len(group) :] if len(group) > 1 else ():
            ax.plot([x, node], [y, floor + rise], color=_INK, lw=1, marker="o", ms=4, markevery=[0])
        ax.plot(node, floor + rise, "o", ms=13, mfc="white", mec=_INK, zorder=4)
        sign = "\N{MULTIPLICATION SIGN}" if len(group) > 1 else "+"
        ax.text(node, floor + rise, sign, ha="center", va="center_baseline", zorder=5)
    curves = layer.edge_values(np.linspace(z.min(1), z.max(1), 60, axis=1))
    along, corners = (
        np.linspace(-0.85, 0.85, 60) * half,
        half * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]),
    )
    wires, boxes, lines, inks, colours = [], [], [], [], []
    for x, (i, o) in zip(_across(len(edges), width), edges, strict=True):
        names = [term.function.name for term in layer.terms if term[:2] == (i, o)]
        alpha = 0.12 + 0.88 * np.sqrt(strength[i, o] / max(strength.max(), 1e-300))
        curve = curves[o, i] - (curves[o, i].max() + curves[o, i].min()) / 2
        lines.append(np.column_stack([x + along, middle + curve * 0.8 * half / max(curve.max(), 1e-300)]))
        wires += [[(starts[i], floor), (x, middle - half)], [(x, middle + half), ends[o]]]
        boxes.append(corners + np.array([x, middle]))
        inks.append(to_rgba(_INK, alpha))
        colours.append(to_rgba(_SNAPPED if names else _SPLINE, alpha))
        if names:
            label = {"ha": "center", "va": "top", "fontsize": 7, "color": _SNAPPED, "parse_math": False}
            ax.text(
                x,
                middle - half - 0.05,
                "\n".join(names),
                bbox={"fc": "white", "ec": "none", "pad": 0.5},
                **label,
            )
    ax.add_collection(LineCollection(wires, colors=np.repeat(inks, 2, axis=0), linewidths=1, zorder=1))
    ax.add_collection(PolyCollection(boxes, facecolors="white", edgecolors=inks, linewidths=0.7, zorder=2))
    ax.add_collection(LineCollection(lines, colors=colours, linewidths=1.6, zorder=3))


def plot(model: KAN | KANLayer, x: Any, *, names: Sequence[str] | None = None, ax: Any = None) -> Any:
    """Draw the network, inputs at the bottom, with each edge's curve over the values that it sees.

    An edge is darker the higher its `attribute` score. Snapped edges are orange, and named.

    Args:
        model: The model.
        x: Typical inputs, (n, in_features).
        names: A name for each column. The default is the model's own or a DataFrame's, or x0, x1 and so on.
        ax: Matplotlib axes to draw in.

    Returns:
        The Matplotlib figure.
    """
    network = to_network(model)
    labels, rows = _checks.feature_names(network, names, x), representative(_checks.rows(network, x), 4000)
    if (count := sum(int(layer.splines.sum()) + len(layer.terms) for layer in network.layers)) > MAX_EDGES:
        raise ValueError(
            f"The model has {count:,} edges, over the limit of {MAX_EDGES:,} for a plot: prune it."
        )
    network = to_host(network)
    strengths, seen = scores(network, edge_moments(network, rows)).edges, finite_inputs(network, rows)
    width = max(6, *(len(_live_edges(layer)) for layer in network.layers))
    rise = max(3.0, width / 7)
    top = rise * len(network.layers)
    inches = min(_INCHES, 60 / width)
    ax = _axes(ax, (width * inches + 0.2, (top + 1.4) * inches + 0.2))
    for index, (layer, z, strength) in enumerate(zip(network.layers, seen, strengths, strict=True)):
        _draw_layer(ax, layer, z, strength, index * rise, rise, width)
    columns = network.columns or range(network.in_features)
    for place, column in zip(_across(len(columns), width), columns, strict=True):
        ax.plot(place, 0, "o", ms=7, color=_INK, zorder=4)
        ax.text(
            place,
            -0.3,
            labels[column],
            ha="center",
            va="top",
            fontsize=min(11 + width / 5, 24),
            parse_math=False,
        )
    ax.set(xlim=(0, width), ylim=(-1, top + 0.4), aspect="equal")
    ax.set_axis_off()
    return ax.figure


def plot_loss(result: FitResult, *, ax: Any = None) -> Any:
    """Draw a run's training and validation loss, with a mark at each change of grid. Returns the figure."""
    ax, history = _axes(ax, (6, 3.6)), result.history
    curves = {"training": history["loss"], "validation": history.get("validation_loss")}
    for (label, values), colour in zip(curves.items(), (_SPLINE, _SNAPPED), strict=True):
        if values is not None:
            ax.plot(
                history["step"], values, color=colour, label=label, marker="." if len(values) < 30 else None
            )
    for at in np.flatnonzero(np.diff(history["grid"])):
        ax.axvline(history["step"][at], color="0.75", lw=0.8, zorder=0)
        place = {"xycoords": ("data", "axes fraction"), "xytext": (3, -11), "textcoords": "offset points"}
        ax.annotate(
            f"grid {history['grid'][at + 1]}", (history["step"][at], 1), color="0.4", fontsize=8, **place
        )
    ax.set(
        xlabel="step",
        ylabel="loss",
        yscale="log" if len(history["loss"]) and (history["loss"] > 0).all() else "linear",
    )
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="lower left")
    return ax.figure
