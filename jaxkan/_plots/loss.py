"""The loss during training."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxkan._fit.result import FitResult
from jaxkan._plots.style import BLUE, ORANGE, axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_loss(result: FitResult, *, ax: "Axes | None" = None) -> "Figure":
    """Draw a run's training and validation loss, with a mark at each change of grid. Returns the figure."""
    ax, history = axes(ax), result.history
    curves = {"training": history["loss"], "validation": history.get("validation_loss")}
    for (label, values), colour in zip(curves.items(), (BLUE, ORANGE), strict=True):
        if values is not None:
            ax.plot(
                history["step"], values, color=colour, label=label, marker="." if len(values) < 30 else None
            )
    for at in np.flatnonzero(np.diff(history["grid"])):
        ax.axvline(history["step"][at], color="0.75", lw=0.8, zorder=0)
        place: dict[str, Any] = {
            "xycoords": ("data", "axes fraction"),
            "xytext": (3, -11),
            "textcoords": "offset points",
        }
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
    return ax.figure  # type: ignore[return-value]  # The user's own axes may lie in a SubFigure.
