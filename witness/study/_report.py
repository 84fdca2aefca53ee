"""The report: one HTML file with its figures inside."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxkan
from witness.quantum._pauli import CORRELATORS, FAMILIES
from witness.study import _paper

_BLUE, _ORANGE, _GREEN, _GREY = "#1f5fa8", "#c2410c", "#15803d", "#8a8a8a"


def _panels(count: int = 1, size: tuple[float, float] = (8, 3.2)) -> list[Axes]:
    axes = Figure(figsize=size, layout="constrained").subplots(1, count, squeeze=False)[0]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return list(axes)


def _image(ax: Axes) -> str:
    buffer = io.BytesIO()
    assert isinstance(ax.figure, Figure)
    ax.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _network(model: jaxkan.KAN, x: np.ndarray, names: Sequence[str]) -> str:
    (ax,) = _panels(size=(8, 4.2))
    jaxkan.plot(model, x, names=names, ax=ax)
    return _image(ax)


def _coefficients(results: dict[str, Any]) -> str:
    (ax,) = _panels()
    colours = [
        _ORANGE if name in ("XZ", "YZ", "ZZ") else _GREY if name == "ZX" else _BLUE for name in CORRELATORS
    ]
    ax.bar(CORRELATORS, results["models"]["general"]["formula"]["coefficients"], color=colours)
    ax.set(ylabel="summed first-layer amplitude")
    return _image(ax)


def _top_groups(results: dict[str, Any]) -> str:
    axes, models = _panels(2, (9, 3.8)), len(results["independent_models"])
    for ax, (name, found) in zip(axes, results["rankings"].items(), strict=True):
        for k, counts in found["top_counts"].items():
            colour = (
                (0.1, 0.25 + 0.06 * int(k), 0.45 + 0.06 * int(k))
                if int(k) % 2
                else (0.5 + 0.05 * int(k), 0.07 * int(k), 0.1)
            )
            ax.plot(CORRELATORS, counts, marker="o", ms=3, color=colour)
            ax.axhline(expected := models * int(k) / 9, color=colour, lw=0.5, ls=":")
            ax.text(8.5, expected, f"Top-{k}", color=colour, va="center", fontsize=8)
        ax.set(title=f"by {name}", ylim=(-0.5, models + 0.5))
        ax.locator_params("y", integer=True)
    axes[0].set(ylabel=f"models of {models}")
    return _image(axes[0])


def _shares(results: dict[str, Any]) -> str:
    (ax,) = _panels()
    for shift, colour, (name, found) in zip(
        (-0.1, 0.1), (_BLUE, _ORANGE), results["rankings"].items(), strict=True
    ):
        bars = 2 * np.array(found["share_error"])
        ax.errorbar(
            np.arange(9) + shift, found["mean_share"], bars, fmt="o", color=colour, capsize=3, label=name
        )
    ax.axhline(1 / 9, color=_GREY, lw=0.8, label="all equal")
    ax.set(xticks=range(9), xticklabels=CORRELATORS, ylabel="share of a model's total", ylim=(0, None))
    ax.legend(frameon=False, ncols=3, loc="lower center")
    return _image(ax)


def _reduced(results: dict[str, Any]) -> str:
    (ax,) = _panels(size=(8, 3.8))
    for whose, label, colour in (
        ("paper", "the paper's sets", _ORANGE),
        ("ours", "sets from our ranking", _BLUE),
    ):
        found = [entry[whose]["fresh"] for entry in results["reduced"].values()]
        accuracy, error = (100 * np.array([one[name] for one in found]) for name in ("accuracy", "error"))
        ax.errorbar(range(1, 9), accuracy, 2 * error, marker="o", ms=4, color=colour, capsize=3, label=label)
    if choices := results.get("selection", [])[:8]:
        ax.plot(
            range(1, 9),
            [100 * c["accuracy"] for c in choices],
            "s--",
            ms=4,
            color=_GREEN,
            label="best sets, larger KAN",
        )
    ax.plot(4, 80, "k*", ms=11, label='the paper\'s "over 80%"')
    ax.set(xlabel="observables measured", ylabel="accuracy on the general family, %")
    ax.legend(frameon=False)
    return _image(ax)


def render(
    results: dict[str, Any],
    symmetric: tuple[jaxkan.KAN, np.ndarray],
    formula: jaxkan.Formula,
    four: np.ndarray,
) -> str:
    """`symmetric` is that model with some of its rows, and `four` holds rows for the formula."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("witness.study", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["percent"] = lambda share, digits=2: f"{100 * share:.{digits}f}%"
    environment.filters["accuracy"] = lambda found: (
        f"{100 * found['accuracy']:.2f} ± {200 * found['error']:.2f}%"
    )
    figures = {
        "network": _network(*symmetric, FAMILIES["symmetric"]),
        "coefficients": _coefficients(results),
        "top_groups": _top_groups(results),
        "shares": _shares(results),
        "reduced": _reduced(results),
        "witness": _network(formula.model, four, formula.names),
    }
    order = [
        CORRELATORS[n] for n in np.argsort(results["models"]["general"]["formula"]["coefficients"])[::-1]
    ]
    template = environment.get_template("report.html")
    return template.render({"selection": None} | results, figures=figures, paper=_paper, order=order)
