"""One edge, with axes and its data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import to_host
from jaxkan._model.modules import KAN, KANLayer, to_network
from jaxkan._model.network import Network
from jaxkan._plots.style import BLUE, INK, ORANGE, axes, figure_of, functions_on
from jaxkan._problems.losses import Loss, find_loss
from jaxkan._surgery.grids import finite_inputs, spread_rows
from jaxkan._symbolic.orientation import orientations

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# More rows than this would only overlap in the picture.
_MOST_POINTS = 2000
_LOSSES = "mse", "binary", "multiclass"


def _wanted_shifts(
    network: Network, index: int, o: int, x: np.ndarray, y: np.ndarray, loss: Loss
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the change in a layer's sum o that best meets its target, and the weight of that row.

    It is one Gauss-Newton step. In the last layer of a regression, it is the residual.
    """
    layer, outputs = network.layers[index], network.trace(x).outputs
    step = 1e-6 * (np.arange(len(layer.bias)) == o)
    slope = (
        network.with_layer(index, layer.replace(bias=layer.bias + step)).trace(x).outputs - outputs
    ) / 1e-6
    root, residual = loss.gauss_newton(outputs, y, np.where(y.std(0) > 0, y.std(0), 1))
    pull = np.einsum("nij,nj->ni", root, slope)
    weight = (pull**2).sum(1)
    return -(pull * residual).sum(1) / np.maximum(weight, 1e-300), weight


def plot_edge(
    model: KAN | KANLayer,
    x: ArrayLike,
    edge: tuple[int, int, int],
    y: ArrayLike | None = None,
    *,
    loss: str = "mse",
    names: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Draw one edge's curve over the values that it sees, with a tick for each row.

    The units are those of `to_bspline`: a column's in the first layer, and the output's in the last.
    Hidden nodes are the same way up as in `plot`, and the labels say where that reverses a sign.

    Args:
        model: The model.
        x: (n, in_features). At most about 2,000 rows are drawn.
        edge: (layer, input, output), counted from 0.
        y: The targets. Each row is then a point where the edge would have to pass to meet its target: a
            partial residual. It is fainter the less the edge matters to that row.
        loss: "mse", "binary" or "multiclass": how to read `y`.
        names: A name for each column. The default is the model's own or a DataFrame's, or x0, x1 and so on.
        ax: Matplotlib axes to draw in.

    Returns:
        The Matplotlib figure.
    """
    if loss not in _LOSSES:
        raise ValueError(f"loss must be one of {', '.join(_LOSSES)}, but is {loss!r}.")
    network, kind = to_host(to_network(model)), find_loss(loss)
    (index, i, o), labels = _checks.edge(network, edge), _checks.feature_names(network, names, x)
    rows = _checks.rows(network, x)
    targets = None if y is None else kind.targets(y, len(rows), network.out_features, np.float64)
    some, layer = spread_rows(len(rows), _MOST_POINTS, rows), network.layers[index]
    layer_inputs = finite_inputs(network, rows[some])
    z, signs, (center, gain) = (
        layer_inputs[index],
        orientations(network, layer_inputs)[index],
        layer.scaling[:, i],
    )
    is_output = index == len(network.layers) - 1 and o < layer.shape.outputs - sum(layer.products)
    across, up = signs.inputs[i] * np.sign(gain), network.scaling[1, o] if is_output else signs.sums[o]

    def points(at: np.ndarray) -> np.ndarray:
        # In blocks, since the layer computes all of its edges at once.
        values = [layer.edge_values(at[:, n : n + 100])[o, i] for n in range(0, at.shape[1], 100)]
        return np.array([across * (center + at[i] / gain), up * np.concatenate(values)])

    ax, functions, (places, heights) = axes(ax), functions_on(layer, i, o), points(z)
    curve = points(np.linspace(z.min(1), z.max(1), 300, axis=1))
    ax.plot(*curve, color=ORANGE if functions else BLUE, lw=1.6, zorder=3)
    ticks: dict[str, Any] = {"alpha": 0.25, "ms": 7, "transform": ax.get_xaxis_transform()}
    ax.plot(places, np.full(len(places), 0.012), "|", color=INK, **ticks)
    if targets is not None:
        shifts, weight = _wanted_shifts(network, index, o, rows[some], targets[some], kind)
        heights, strength = heights + up * shifts, np.minimum(weight / (np.median(weight) + 1e-300), 1)
        # A row that the edge hardly moves may lie anywhere, so it does not set the scale.
        ax.update_datalim(np.column_stack([places, heights])[strength > 0.1])
        ax.autoscale_view()
        ax.set_ylim(ax.get_ylim())
        ax.scatter(places, heights, s=10, color=INK, alpha=0.4 * strength, linewidths=0)
    if index:
        ax.set_xlabel(f"{'minus ' * int(across < 0)}input {i} of layer {index}")
    else:
        ax.set_xlabel(labels[network.columns[i] if network.columns else i], parse_math=False)
    ax.set_ylabel(
        f"added to output {o}" if is_output else f"{'added to' if up > 0 else 'taken from'} sum {o}"
    )
    ax.set_title(f"edge {index, i, o}" + f": {' + '.join(functions)}" * bool(functions), parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return figure_of(ax)
