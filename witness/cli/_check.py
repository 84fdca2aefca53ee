"""`witness check`: a verdict on a lab's file."""

import json
import shutil
import textwrap
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import witness

if TYPE_CHECKING:
    from witness import Verdict


def check(
    file: Annotated[
        Path, typer.Argument(help="Pauli values or counts: a table, JSON, KwiatLab or pyQuil file.")
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON: an object, or a list for a sweep.")
    ] = False,
    model: Annotated[
        Path | None, typer.Option(help="A saved classifier, whose estimate is shown too.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the result in this .png, .svg or .pdf file.")
    ] = None,
    confidence: Annotated[float, typer.Option(help="The confidence level of each verdict.")] = 0.99,
    shots: Annotated[
        int | None, typer.Option(help="Shots per observable, where the file gives none.")
    ] = None,
    error: Annotated[float | None, typer.Option(help="Standard error, where the file gives none.")] = None,
    exposure: Annotated[
        float | None, typer.Option(help="Seconds per setting, if the file holds rates.")
    ] = None,
    bit_order: Annotated[
        str | None,
        typer.Option(help="Where an outcome has the first qubit's bit: left, or right as in Qiskit."),
    ] = None,
    flip_r: Annotated[bool, typer.Option("--flip-r", help="Take R as -Y, as James et al. do.")] = False,
) -> None:
    """Say what measurements prove: entangled, separable, undecided or inconsistent."""
    from rich.console import Console
    from rich.progress import track

    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {plot}, but its name must end in .png, .svg or .pdf.")
    states = witness.read_measurements(
        file, shots=shots, error=error, exposure=exposure, bit_order=bit_order, flip_r=flip_r
    )
    classifier = witness.load_classifier(model) if model else None
    console = Console(stderr=True)
    quiet = len(states) < 50 or not console.is_terminal
    verdicts = [
        witness.certify(state, confidence=confidence)
        for state in track(states, "Checking", console=console, transient=True, disable=quiet)
    ]
    names = [state.name for state in states]
    estimates: list[dict[str, Any]] = [{}] * len(states)
    if classifier:
        from witness.learning._estimate import estimate

        estimates = estimate(classifier, verdicts)

    sweep = names[0] is not None
    if as_json:
        objects = [
            ({"name": name} if sweep else {}) | verdict.as_dict() | ({"model": guess} if guess else {})
            for name, verdict, guess in zip(names, verdicts, estimates, strict=True)
        ]
        typer.echo(json.dumps(objects if sweep else objects[0], indent=2))
    elif len(states) > 1:
        _print_sweep([name or "" for name in names], verdicts, estimates)
    else:
        _print_one(verdicts[0], estimates[0])
    if plot:
        from witness.proofs._picture import draw

        plot.parent.mkdir(parents=True, exist_ok=True)
        draw(verdicts, names).savefig(plot)


def _paragraph(heading: str, text: str) -> None:
    width = min(shutil.get_terminal_size((100, 24)).columns, 110)
    indents = {"initial_indent": f"  {heading:<9}", "subsequent_indent": " " * 11}
    typer.echo(textwrap.fill(text, max(width, 40), break_on_hyphens=False, **indents))  # type: ignore[arg-type]


def _print_one(verdict: "Verdict", guess: dict[str, Any]) -> None:
    typer.echo(f"{typer.style(verdict.status, bold=True)}: {verdict.reason}\n")
    for heading, text in verdict.sections():
        _paragraph(heading, text)
    if guess:
        _paragraph("Model", guess["text"])


def _print_sweep(names: list[str], verdicts: list["Verdict"], estimates: list[dict[str, Any]]) -> None:
    # A name comes from the file, and must not steer the terminal.
    names = ["".join(char if char.isprintable() else " " for char in name) for name in names]
    width = max(5, *map(len, names))
    typer.echo(f"{'state':<{width}}  {'status':<12}  {'margin':<8}  {'estimate  ' * bool(estimates[0])}next")
    for name, verdict, guess in zip(names, verdicts, estimates, strict=True):
        margin = "" if verdict.margin is None else f"{verdict.margin:.3g}"
        probability = guess.get("probability")
        shown = "withheld  " if probability is None else f"{probability:<10.3f}"
        step = verdict.advice and "check the data"
        if verdict.next_observable:
            step = f"measure {verdict.next_observable}"
        elif verdict.shots_factor:
            step = f"{verdict.shots_factor:,.0f}x the shots"
        typer.echo(
            f"{name:<{width}}  {verdict.status:<12}  {margin:<8}  {shown * bool(guess)}{step or ''}".rstrip()
        )
    tally = Counter(verdict.status for verdict in verdicts)
    typer.echo("\n" + ", ".join(f"{count} {status}" for status, count in tally.most_common()) + ".")
    _paragraph(
        "Margin", "The further error in every value that the proof survives. --json gives the witnesses."
    )
    if level := next((verdict.confidence for verdict in verdicts if verdict.confidence), None):
        _paragraph(
            "Note", f"Each verdict holds at {100 * level:.10g}% confidence on its own, not all at once."
        )
    if guess := estimates[0]:
        _paragraph(
            "Model",
            f"The estimate is the probability of entanglement within the {guess['family']} family, "
            "not a proof. It is withheld where inputs are missing or the data lies "
            f"more than {guess['threshold']:g} outside it.",
        )
    for note in dict.fromkeys(note for verdict in verdicts for note in verdict.notes):
        _paragraph("Note", note)
