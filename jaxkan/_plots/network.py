"""A whole network, with a small curve on each edge."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import to_host
from jaxkan._model.modules import KAN, KANLayer, to_network
from jaxkan._model.network import Layer
from jaxkan._plots.style import BLUE, INK, ORANGE, axes, figure_of, functions_on
from jaxkan._surgery.attribution import edge_moments, scores
from jaxkan._surgery.grids import finite_inputs, representative
from jaxkan._symbolic.orientation import Signs, orientations

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_EDGES = 2000
# The unit of length is the distance between neighbouring curves. These are the side of a curve's box in that
# unit, and the unit in inches.
_BOX, _INCHES = 0.84, 0.55
_POINTS, _LONGEST = 60, 40  # the points of a curve, and the most letters of a label
_MARGIN = 1.4  # above and below the layers, in all


def _across(count: int, width: float) -> np.ndarray:
    return (np.arange(count) + 0.5) * width / count


def _live_edges(layer: Layer) -> list[tuple[int, int]]:
    splines = {(i, o) for o, i in np.argwhere(layer.splines).tolist()}
    return sorted(splines | {term[:2] for term in layer.terms})


def _curves(layer: Layer, z: np.ndarray, signs: Signs) -> np.ndarray:
    """Each edge from left to right, (sums, in, points), with its nodes turned by `signs`."""
    left, right = np.where(signs.inputs > 0, (z.min(1), z.max(1)), (z.max(1), z.min(1)))
    return layer.edge_values(np.linspace(left, right, _POINTS, axis=1)) * signs.sums[:, None, None]


def _label_inputs(ax: "Axes", labels: Sequence[str], width: float, top: float) -> None:
    """Label the inputs, in type that grows with the picture. Labels that would overlap are set vertically."""
    labels = [label if len(label) <= _LONGEST else label[: _LONGEST - 1] + "…" for label in labels]
    across, up = np.array(ax.bbox.size) * 72 / ax.figure.dpi
    unit, longest = min(across / width, up / (top + _MARGIN)), max(map(len, labels))
    # A wide picture is shrunk to fit a page, on which its labels should still be about 10 points high.
    size, room = max(11, unit * width / 60), unit * width / len(labels)
    # A letter is about 0.62 times as wide as its type is high.
    flat = room / (0.62 * (longest + 1))
    upright = flat < 0.75 * size
    style = {"rotation": 90 * upright, "fontsize": min(size, 0.8 * room if upright else flat)}
    for place, label in zip(_across(len(labels), width), labels, strict=True):
        ax.plot(place, 0, "o", ms=min(7, room / 2), color=INK, zorder=4)
        ax.text(place, -0.3, label, ha="center", va="top", parse_math=False, **style)
    depth = style["fontsize"] * (0.62 * longest if upright else 1.2) / unit
    ax.set_ylim(-max(1, 0.4 + depth), top + 0.4)


def _draw_layer(
    ax: "Axes",
    layer: Layer,
    curves: np.ndarray,
    strength: np.ndarray,
    floor: float,
    rise: float,
    width: float,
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
            ax.plot([x, node], [y, floor + rise], color=INK, lw=1, marker="o", ms=4, markevery=[0])
        ax.plot(node, floor + rise, "o", ms=13, mfc="white", mec=INK, zorder=4)
        sign = "\N{MULTIPLICATION SIGN}" if len(group) > 1 else "+"
        ax.text(node, floor + rise, sign, ha="center", va="center_baseline", zorder=5)
    along, corners = (
        np.linspace(-0.85, 0.85, _POINTS) * half,
        half * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]),
    )
    wires, boxes, lines, inks, colours = [], [], [], [], []
    for x, (i, o) in zip(_across(len(edges), width), edges, strict=True):
        names = functions_on(layer, i, o)
        alpha = 0.12 + 0.88 * np.sqrt(strength[i, o] / max(strength.max(), 1e-300))
        curve = curves[o, i] - (curves[o, i].max() + curves[o, i].min()) / 2
        lines.append(np.column_stack([x + along, middle + curve * 0.8 * half / max(curve.max(), 1e-300)]))
        wires += [[(starts[i], floor), (x, middle - half)], [(x, middle + half), ends[o]]]
        boxes.append(corners + np.array([x, middle]))
        inks.append(to_rgba(INK, alpha))
        colours.append(to_rgba(ORANGE if names else BLUE, alpha))
        if names:
            label: dict[str, Any] = {
                "ha": "center",
                "va": "top",
                "fontsize": 7,
                "color": ORANGE,
                "parse_math": False,
            }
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


def plot(
    model: KAN | KANLayer, x: ArrayLike, *, names: Sequence[str] | None = None, ax: "Axes | None" = None
) -> "Figure":
    """Draw the network, inputs at the bottom, with each edge's curve over the values that it sees.

    An edge is darker the higher its `attribute` score. Snapped edges are orange, and named.
    A hidden node's sign is arbitrary, so it is shown the way up in which the edges that leave it rise.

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
    strengths, layer_inputs = scores(network, edge_moments(network, rows)).edges, finite_inputs(network, rows)
    width = max(6, *(len(_live_edges(layer)) for layer in network.layers))
    rise = max(3.0, width / 7)
    top = rise * len(network.layers)
    inches = min(_INCHES, 60 / width)
    own, ax = ax is None, axes(ax, (width * inches + 0.2, (top + _MARGIN) * inches + 0.2))
    if own:
        # The labels are sized for the axes, before any layout has run.
        ax.set_position((0, 0, 1, 1))
        ax.set_in_layout(True)
    for index, (layer, z, signs) in enumerate(
        zip(network.layers, layer_inputs, orientations(network, layer_inputs), strict=True)
    ):
        _draw_layer(ax, layer, _curves(layer, z, signs), strengths[index], index * rise, rise, width)
    _label_inputs(
        ax, [labels[column] for column in network.columns or range(network.in_features)], width, top
    )
    if own:
        figure_of(ax).set_figheight(np.ptp(ax.get_ylim()) * inches + 0.2)
    ax.set(xlim=(0, width), aspect="equal")
    ax.set_axis_off()
    return ax.figure  # type: ignore[return-value]  # The user's own axes may lie in a SubFigure.
