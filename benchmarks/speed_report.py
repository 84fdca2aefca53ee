"""The speed suite's tables, targets and plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.contest import Entry
from benchmarks.figures import Figure, combined, quotient
from benchmarks.implementations import FLOOR, OURS, OURS_NNX, OURS_VMAP
from benchmarks.report import Check, Points, Report, Table
from benchmarks.shapes import Shape
from benchmarks.timing import duration, geometric_mean
from benchmarks.trials import last_line

Entries = Mapping[str, Entry]
Results = Mapping[Shape, Entries]

_TITLES = {"forward": "Forward pass", "gradient": "Forward and backward pass", "step": "Adam step"}
# The lead over the fastest peer that is aimed for: in geometric mean, and on the worst shape.
_TARGETS = {"gradient": (3, 1.5), "forward": (2.5, 1)}


@dataclass(frozen=True)
class Pair:
    """jaxkan on two shapes that differ in the grid or in the batch."""

    small: Shape
    large: Shape
    on_small: Entry | None
    on_large: Entry | None

    @property
    def times(self) -> list[Figure | None]:
        return [entry.seconds("gradient") if entry else None for entry in (self.on_small, self.on_large)]

    @property
    def growth(self) -> Figure | None:
        """The larger shape's time per row over the smaller's."""
        growth = quotient(*reversed(self.times))
        return growth and growth.scaled(self.small.batch / self.large.batch)


def seconds(entries: Entries, name: str, measure: str) -> Figure | None:
    return entries[name].seconds(measure) if name in entries else None


def lead(entries: Entries, measure: str, over: Sequence[str] = (), of: str = OURS) -> Figure | None:
    """The time of the fastest of `over`, by default of all peers, over ours. Zero if only we have no time."""
    rivals = over or [name for name in entries if name not in (OURS, OURS_NNX, OURS_VMAP, FLOOR)]
    times = filter(None, (seconds(entries, name, measure) for name in rivals))
    theirs = min(times, key=lambda time: time.value, default=None)
    if theirs is None or of not in entries:
        return None
    return quotient(theirs, seconds(entries, of, measure)) or Figure(0.0, 0.0, 0.0)


def _over_floor(entries: Entries, measure: str) -> Figure | None:
    return quotient(seconds(entries, OURS, measure), seconds(entries, FLOOR, measure))


def checks(
    measures: Sequence[str], results: Results, groups: Mapping[str, Sequence[Shape]], pairs: Sequence[Pair]
) -> list[Check]:
    found = []
    filled = {f"{name} shapes": group for name, group in groups.items() if group}
    sets = {"all shapes": list(results), **filled} if len(filled) > 1 else filled
    for measure in (measure for measure in _TARGETS if measure in measures):
        overall, at_worst = _TARGETS[measure]
        for label, over, of, target in (
            ("fastest peer / ours", (), OURS, overall),
            ("pykan / ours", ("pykan",), OURS, 30),
            ("fastest peer / ours through nnx.jit", (), OURS_NNX, None),
        ):
            for name, group in sets.items():
                leads = [one for shape in group if (one := lead(results[shape], measure, over, of))]
                title = f"{measure}: {label}, geometric mean, {name} ({len(leads)} of {len(group)})"
                found.append(Check.of(title, combined(geometric_mean, leads), at_least=target))
        if mapped := [one for entries in results.values() if (one := lead(entries, measure, [OURS_VMAP]))]:
            found.append(
                Check.of(f"{measure}: vmap / batched, worst shape", combined(max, mapped), at_most=1.3)
            )
        worst = combined(min, (lead(entries, measure) for entries in results.values()))
        found.append(Check.of(f"{measure}: fastest peer / ours, worst shape", worst, at_least=at_worst))
    wide = combined(max, (_over_floor(entries, "gradient") for entries in results.values()))
    grids = combined(max, (pair.growth for pair in pairs if pair.small.grid != pair.large.grid))
    batches = combined(max, (pair.growth for pair in pairs if pair.small.batch != pair.large.batch))
    return [
        *found,
        Check.of("gradient: ours / floor, worst wide shape", wide, at_most=1.25),
        Check.of("gradient: grid 200 / grid 20 on 2-5-1", grids, at_most=2),
        Check.of("gradient: time per row at ten times the batch, worst", batches, at_most=1.05),
    ]


def _steady_table(names: Sequence[str], measure: str, results: Results) -> Table:
    rows: list[tuple[object, ...]] = []
    for shape, entries in results.items():
        absent = None if entries else "not run"
        times = (
            entries[name].steady.get(measure, entries[name].status) if name in entries else absent
            for name in names
        )
        ratios = lead(entries, measure), lead(entries, measure, ["pykan"]), _over_floor(entries, measure)
        rows.append((f"{shape}{' (wide)' * shape.wide}", *times, *ratios * (OURS in names)))
    leads = ("fastest peer / ours", "pykan / ours", "ours / floor") * (OURS in names)
    return Table(
        _TITLES[measure],
        ("widths:grid:batch", *names, *leads),
        rows,
        "Median ± half the interquartile range. A ratio's range divides opposite quartiles.",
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
                (pair.small, pair.large, *(time and duration(time.value) for time in pair.times), pair.growth)
                for pair in pairs
            ],
        ),
        Table(
            "Compile time",
            ("widths:grid:batch", *names),
            [
                (
                    shape,
                    *(_compile_time(entries[name], measures) if name in entries else None for name in names),
                )
                for shape, entries in done.items()
            ],
            f"Seconds that the first call takes beyond the median, for {' / '.join(measures)}. "
            "JAX compiles afresh. PyTorch reuses what earlier runs left in its cache on disk.",
        ),
        Table(
            "Peak memory",
            ("widths:grid:batch", *names),
            [
                (shape, *(_memory(entries[name]) if name in entries else None for name in names))
                for shape, entries in done.items()
            ],
            "MiB on the device."
            if device
            else "MiB of the whole process, and in brackets what the calls added.",
        ),
        Table(
            "Error of the outputs",
            ("widths:grid:batch", *names),
            [
                (shape, *(entries[name].error if name in entries else None for name in names))
                for shape, entries in done.items()
                if "forward" in measures
            ],
            "Relative to the same model in float64. Float32 gives about 1e-6, and TF32 about 3e-4.",
        ),
        Table(
            "Runs without a result",
            ("widths:grid:batch", "implementation", "status", "reason"),
            [(shape, name, e.status, last_line(e.detail)) for shape, name, e in everyone if e.status != "ok"],
        ),
    ]
    plots = [
        Points(
            f"{_TITLES[measure]}: time relative to {names[0]}",
            [str(shape) for shape in results],
            {
                name: [lead(entries, measure, [name], names[0]) for entries in results.values()]
                for name in names[1:]
            },
            reference=1,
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
