"""A suite's result, written as JSON, Markdown and a plot."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from benchmarks import machine
from benchmarks.figures import Figure


@dataclass(frozen=True)
class Table:
    """Cells are shown with `str`, floats to three figures and None as a dash."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""

    def markdown(self) -> str:
        lines = ["| " + " | ".join(map(_cell, row)) + " |" for row in (self.header, *self.rows)]
        lines.insert(1, "|" + "---|" * len(self.header))
        return "\n\n".join(filter(None, [f"## {self.title}", self.note, "\n".join(lines)]))


@dataclass(frozen=True)
class Check:
    """A measured figure and its bounds. A value of None means that this run did not measure it.

    A figure whose `spread`, (low, high), reaches to both sides of a bound gets no verdict.
    """

    name: str
    value: float | None
    at_least: float | None = None
    at_most: float | None = None
    spread: tuple[float, float] | None = None

    @classmethod
    def of(
        cls, name: str, figure: Figure | None, at_least: float | None = None, at_most: float | None = None
    ) -> Self:
        if figure is None:
            return cls(name, None, at_least, at_most)
        return cls(name, figure.value, at_least, at_most, (figure.low, figure.high))

    @property
    def target(self) -> str:
        bounds = (("≥", self.at_least), ("≤", self.at_most))
        return ", ".join(f"{sign} {_cell(bound)}" for sign, bound in bounds if bound is not None)

    @property
    def measured(self) -> float | Figure | None:
        return Figure(self.value, *self.spread) if self.spread and self.value is not None else self.value

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        if not self.target:
            return ""
        least = -math.inf if self.at_least is None else self.at_least
        most = math.inf if self.at_most is None else self.at_most
        low, high = self.spread or (self.value, self.value)
        if least <= low and high <= most:
            return "met"
        return "too close to call" if low <= most and least <= high else "MISSED"


@dataclass(frozen=True)
class Points:
    """One panel of the plot: for each label, a point for each series, with its spread. None leaves a gap."""

    axis: str
    labels: Sequence[str]
    series: Mapping[str, Sequence[Figure | float | None]]
    log: bool = True
    reference: float | None = None  # where to draw a line, such as at a ratio of 1

    def __call__(self, axes: Any) -> None:
        height, drawn = 0.6 / max(len(self.series), 1), []
        for index, (name, values) in enumerate(self.series.items()):
            figures = {
                row - 0.3 + (index + 0.5) * height: Figure.of([v]) if isinstance(v, int | float) else v
                for row, v in enumerate(values)
                if v is not None
            }
            finite = {place: figure for place, figure in figures.items() if math.isfinite(figure.value)}
            drawn += [figure.value for figure in finite.values()]
            [dots] = axes.plot([figure.value for figure in finite.values()], list(finite), "o", label=name)
            for place, figure in finite.items():
                axes.plot([figure.low, figure.high], [place, place], color=dots.get_color())
        if self.reference is not None:
            axes.axvline(self.reference, color="gray", linewidth=1)
        axes.set_ylim(-0.5, max(len(self.labels), 1) - 0.5)
        axes.grid(axis="y", alpha=0.3)
        if self.log and max(drawn, default=0) > 0:
            axes.set_xscale("log")
        axes.set_yticks(range(len(self.labels)), self.labels)
        axes.set_xlabel(self.axis)
        axes.invert_yaxis()
        if self.series:
            axes.legend(fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)


@dataclass(frozen=True)
class Report:
    """What a suite's `run` returns.

    Attributes:
        title: The heading.
        tables: The measurements, for reading.
        checks: The targets, shown first.
        data: The measurements in full, for the JSON file. Dataclasses and NumPy values are welcome.
        plots: One function per panel, given Matplotlib axes; `Points` is such a function.
        versions: The package versions of each other process that took part, by name.
        device: The accelerator, if one was used.
    """

    title: str
    tables: Sequence[Table] = ()
    checks: Sequence[Check] = ()
    data: Any = None
    plots: Sequence[Callable[[Any], None]] = ()
    versions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    device: str = ""

    def write(self, folder: Path, name: str, command: str) -> str:
        """Write NAME.json, NAME.md and NAME.png into `folder`, and return the Markdown."""
        hardware = "; ".join(filter(None, [self.device, machine.hardware()]))
        versions = self.versions or {"harness": machine.versions()}
        record = {
            "command": command,
            "hardware": hardware,
            "versions": versions,
            "checks": [{**dataclasses.asdict(check), "verdict": check.verdict} for check in self.checks],
            "data": self.data,
        }
        targets = [(check.name, check.measured, check.target, check.verdict) for check in self.checks]
        listed = [(who, ", ".join(map(" ".join, found.items()))) for who, found in versions.items()]
        tables = [
            Table("Targets", ("figure", "measured", "target", "verdict"), targets),
            *self.tables,
            Table("Versions", ("process", "packages"), listed),
        ]
        parts = [f"# {self.title}", f"`{command}` on {hardware}."]
        parts += [table.markdown() for table in tables if table.rows]
        text = "\n\n".join(parts) + "\n"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.json").write_text(to_json(record), encoding="utf-8")
        (folder / f"{name}.md").write_text(text, encoding="utf-8")
        if self.plots:
            self._plot(folder / f"{name}.png")
        return text

    def _plot(self, path: Path) -> None:
        from matplotlib.figure import Figure as Canvas

        rows = max(len(panel.labels) if isinstance(panel, Points) else 0 for panel in self.plots)
        figure = Canvas(figsize=(6.5 * len(self.plots), max(4, 1.5 + 0.5 * rows)), layout="constrained")
        figure.suptitle(self.title)
        for panel, axes in zip(
            self.plots, figure.subplots(1, len(self.plots), squeeze=False)[0], strict=True
        ):
            panel(axes)
        figure.savefig(path, dpi=110)


def to_json(value: Any) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""

    def plain(item: Any) -> Any:
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.asdict(item)
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.dumps(json.loads(json.dumps(value, default=plain), parse_constant=lambda _: None), indent=1)


def _cell(value: object) -> str:
    if isinstance(value, Figure):
        spread = f" ({_cell(value.low)} to {_cell(value.high)})" if value.low < value.high else ""
        return _cell(value.value) + spread
    if isinstance(value, float):
        return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}"
    return "-" if value is None else " ".join(str(value).replace("|", r"\|").split())
