"""The formulas that `discover` found, as error against size."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from jaxkan._plots.style import BLUE, INK, ORANGE, axes, figure_of
from jaxkan._symbolic.formula import Formula

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Found(Protocol):
    @property
    def front(self) -> Sequence[Formula]: ...
    @property
    def best(self) -> Formula: ...
    @property
    def noise(self) -> float: ...


def plot_front(found: Found, *, ax: "Axes | None" = None) -> "Figure":
    """Draw each formula's error against its size, with the noise as a line and the best formula marked.

    A law shows as a sharp drop to the noise. Without one, the error falls slowly.

    Args:
        found: The result of `discover`.
        ax: Matplotlib axes to draw in.

    Returns:
        The Matplotlib figure.
    """
    from matplotlib.ticker import MaxNLocator

    if not all(hasattr(found, name) for name in ("front", "best", "noise")):
        raise TypeError(f"plot_front takes the result of discover, but found is a {type(found).__name__}.")
    ax, sizes = axes(ax, (6, 4)), [formula.size for formula in found.front]
    # None becomes NaN, which is not drawn.
    fitted, held_out = np.array([(one.error, one.held_out_error) for one in found.front], float).T
    # An exact formula has a place on the logarithmic axis too: at the rounding of float64.
    floor = 1e-16 * (fitted.max() or 1)
    ax.plot(
        sizes, np.maximum(fitted, floor), "o-", color=BLUE, ms=4, drawstyle="steps-post", label="fitted rows"
    )
    if np.isfinite(held_out).any():
        ax.plot(sizes, np.maximum(held_out, floor), "x", color=ORANGE, ms=5, label="held-out rows")
    if found.noise > 0:
        ax.axhline(found.noise, color="0.5", ls="--", lw=1, zorder=0, label="noise")
    ax.plot(found.best.size, max(found.best.error, floor), "o", ms=13, mfc="none", mec=INK, label="best")
    title = textwrap.fill(found.best.text(), 64, max_lines=2, placeholder=" ...")
    ax.set_title(title, fontsize=10, parse_math=False)
    ax.set(xlabel="size", ylabel="RMS error", yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.spines[["top", "right"]].set_visible(False)
    # Under the axes, since points can lie in every corner of them.
    ax.legend(frameon=False, ncols=4, loc="upper center", bbox_to_anchor=(0.5, -0.15), fontsize="small")
    return figure_of(ax)
