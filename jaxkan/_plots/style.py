"""What the pictures share."""

from typing import TYPE_CHECKING

from jaxkan._model.network import Layer
from jaxkan._model.powers import exponent_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, INK = "#1f5fa8", "#c2410c", "#222222"


def axes(ax: "Axes | None", size: tuple[float, float] = (6, 3.6)) -> "Axes":
    """The user's axes, or new ones of this size in inches."""
    if ax is not None:
        return ax
    # pyplot, so that notebooks and plt.show() display the figure.
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1]


def functions_on(layer: Layer, i: int, o: int) -> list[str]:
    """The names of an edge's terms, with a fitted exponent cut to three digits."""
    found = (term.function for term in layer.terms if term[:2] == (i, o))
    return [f.name if (exponent := exponent_of(f)) is None else f"x^{exponent:.3g}" for f in found]


def figure_of(ax: "Axes") -> "Figure":
    """The whole figure, also where the axes are in a subfigure."""
    return ax.figure.figure  # type: ignore[return-value]
