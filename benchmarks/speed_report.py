"""The speed suite's tables, targets and plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.contest import Entry
from benchmarks.implementations import FLOOR, OURS
from benchmarks.report import Bars, Check, Report, Table
from benchmarks.shapes import Shape
from benchmarks.timing import duration, geometric_mean
from benchmarks.trials import known, last_line, ratio

Entries = Mapping[str, Entry]
Results = Mapping[Shape, Entries]

NOISE = 0.05
_TITLES = {"forward": "Forward pass", "gradient": "Forward and backward pass", "step": "Adam step"}


@dataclass(frozen=True)
class Pair:
    """jaxkan on two shapes that differ in the grid or in the batch."""

    small: Shape
    large: Shape
    on_small: Entry | None
    on_large: Entry | None

    @property
    def times(self) -> list[float | None]:
        return [entry.median("gradient") if entry else None for entry in (self.on_small, self.on_large)]

    @property
    def growth(self) -> float | None:
        """The larger shape's time per row over the smaller's."""
        small, large = self.times
        return large / small * self.small.batch / self.large.batch if small and large else None


def _median(entries: Entries, name: str, measure: str) -> float | None:
    return entries[name].median(measure) if name in entries else None


def lead(entries: Entries, measure: str, over: str | None = None) -> float | None:
    """The time of `over`, by default of the fastest peer, over ours. Zero if only we have no time."""
    rivals = [over] if over else [name for name in entries if name not in (OURS, FLOOR)]
    theirs = min(known(_median(entries, name, measure) for name in rivals), default=None)
    if theirs is None or OURS not in entries:
        return None
    return ratio(theirs, _median(entries, OURS, measure)) or 0.0


def _over_floor(entries: Entries, measure: str) -> float | None:
    return ratio(_median(entries, OURS, measure), _median(entries, FLOOR, measure))


def checks(
    measures: Sequence[str], results: Results, groups: Mapping[str, Sequence[Shape]], pairs: Sequence[Pair]
) -> list[Check]:
    found = []
    filled = {f"{name} shapes": group for name, group in groups.items() if group}
    sets = {"all shapes": list(results), **filled} if len(filled) > 1 else filled
    for measure in (measure for measure in ("gradient", "forward") if measure in measures):
        for rival, over, target in (("fastest peer", None, 2.5), ("pykan", "pykan", 25)):
            for name, group in sets.items():
                leads = known(lead(results[shape], measure, over) for shape in group)
                label = f"{measure}: {rival} / ours, geometric mean, {name} ({len(leads)} of {len(group)})"
                found.append(Check(label, geometric_mean(leads), at_least=target))
        worst = min(known(lead(entries, measure) for entries in results.values()), default=None)
        found.append(Check(f"{measure}: fastest peer / ours, worst shape", worst, at_least=1 / (1 + NOISE)))
    wide = known(_over_floor(entries, "gradient") for shape, entries in results.items() if shape.wide)
    found.append(Check("gradient: ours / floor, worst wide shape", max(wide, default=None), at_most=1.25))
    grids = known(pair.growth for pair in pairs if pair.small.grid != pair.large.grid)
    batches = known(pair.growth for pair in pairs if pair.small.batch != pair.large.batch)
    return [
        *found,
        Check("gradient: grid 200 / grid 20 on 2-5-1", max(grids, default=None), at_most=2),
        Check(
            "gradient: time per row at ten times the batch, worst",
            max(batches, default=None),
            at_most=1 + NOISE,
        ),
    ]


def _steady_table(names: Sequence[str], measure: str, results: Results) -> Table:
    rows: list[tuple[object, ...]] = []
    for shape, entries in results.items():
        times = (
            entries[name].steady.get(measure, entries[name].status) if entries else "not run"
            for name in names
        )
        ratios = lead(entries, measure), lead(entries, measure, "pykan"), _over_floor(entries, measure)
        rows.append((f"{shape}{' (wide)' * shape.wide}", *times, *ratios * (OURS in names)))
    leads = ("fastest peer / ours", "pykan / ours", "ours / floor") * (OURS in names)
    return Table(
        _TITLES[measure],
        ("widths:grid:batch", *names, *leads),
        rows,
        "Median ± half the interquartile range.",
    )


def _compile_time(entry: Entry, measures: Sequence[str]) -> str:
    extra = [
        max(entry.first_call[name] - entry.steady[name].median, 0)
        for name in measures
        if name in entry.steady
    ]
    return " / ".join(f"{seconds:.1f}" for seconds in extra) or entry.status


def _memory(entry: Entry) -> str:
    if entry.status != "ok":
        return entry.status
    if entry.device_peak is not None:
        return f"{entry.device_peak / 2**20:,.0f}"
    return f"{entry.peak_memory / 2**20:,.0f} (+{(entry.peak_memory - entry.resting_memory) / 2**20:,.0f})"


def build(
    names: Sequence[str],
    measures: Sequence[str],
    results: Results,
    groups: Mapping[str, Sequence[Shape]],
    pairs: Sequence[Pair],
) -> Report:
    """The report on `results`, in which a shape with no entries was not run."""
    done = {shape: entries for shape, entries in results.items() if entries}
    everyone = [(shape, name, entry) for shape, entries in done.items() for name, entry in entries.items()]
    for pair in pairs:
        sides = ((pair.small, pair.on_small), (pair.large, pair.on_large))
        everyone += [(shape, OURS, entry) for shape, entry in sides if entry]
    device = next((entry.device_name for *_, entry in everyone if entry.device_name), "")
    tables = [
        *(_steady_table(names, measure, results) for measure in measures),
        Table(
            "Scaling of jaxkan's forward and backward pass",
            ("from", "to", "time", "time", "growth of the time per row"),
            [
                (pair.small, pair.large, *(time and duration(time) for time in pair.times), pair.growth)
                for pair in pairs
            ],
        ),
        Table(
            "Compile time",
            ("widths:grid:batch", *names),
            [
                (shape, *(_compile_time(entries[name], measures) for name in names))
                for shape, entries in done.items()
            ],
            f"Seconds that the first call takes beyond the median, for {' / '.join(measures)}. "
            "JAX compiles afresh. PyTorch reuses what earlier runs left in its cache on disk.",
        ),
        Table(
            "Peak memory",
            ("widths:grid:batch", *names),
            [(shape, *(_memory(entries[name]) for name in names)) for shape, entries in done.items()],
            "MiB on the device."
            if device
            else "MiB of the whole process, and in brackets what the calls added.",
        ),
        Table(
            "Runs without a result",
            ("widths:grid:batch", "implementation", "status", "reason"),
            [(shape, name, e.status, last_line(e.detail)) for shape, name, e in everyone if e.status != "ok"],
        ),
    ]
    plots = [
        Bars(
            f"{_TITLES[measure]}, seconds",
            [str(shape) for shape in results],
            {name: [_median(entries, name, measure) for entries in results.values()] for name in names},
        )
        for measure in measures
    ]
    data = {
        "shapes": {str(shape): entries for shape, entries in results.items()},
        "groups": {name: [str(shape) for shape in group] for name, group in groups.items()},
        "scaling": pairs,
    }
    versions = {name: entry.versions for _, name, entry in everyone if entry.status == "ok"}
    return Report("Speed", tables, checks(measures, results, groups, pairs), data, plots, versions, device)
