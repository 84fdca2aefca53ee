"""`witness check`: a verdict on a lab's file."""

import contextlib
import json
import shutil
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import witness
from witness._outputs import draft, write_picture

if TYPE_CHECKING:
    from witness import Verdict
    from witness.learning._estimate import Estimate


def _option(panel: str, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel)


def check(
    file: Annotated[
        Path, typer.Argument(help="Values, counts or a matrix: a table, .xlsx, JSON, .npy or KwiatLab file.")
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
    force: Annotated[
        bool, typer.Option("--force", help="Let --plot replace a file that witness did not write.")
    ] = False,
    confidence: Annotated[float, typer.Option(help="The confidence level of each verdict.")] = 0.99,
    target: Annotated[
        str | None,
        typer.Option(
            help="The state that you meant to prepare: phi+, phi-, psi+, psi-, or a ket as 1,0,0,1j."
        ),
    ] = None,
    columns: Annotated[
        str | None,
        _option("Reading", "What the columns or keys are: setting=NAME,counts=NAME,error=NAME,time=NAME."),
    ] = None,
    qubits: Annotated[
        str | None, _option("Reading", "The pair within a larger register, such as 1,3.")
    ] = None,
    bit_order: Annotated[
        str | None, _option("Reading", "Which bit goes with a setting's first letter: left, right or qiskit.")
    ] = None,
    flip_r: Annotated[bool, _option("Reading", "Take R as -Y, as James et al. do.", "--flip-r")] = False,
    conf: Annotated[Path | None, _option("Reading", "KwiatLab's separate conf file.")] = None,
    shots: Annotated[
        int | None, _option("Statistics", "Shots per setting, where the file gives none.")
    ] = None,
    error: Annotated[
        float | None, _option("Statistics", "Standard error, where the file gives none.")
    ] = None,
    exposure: Annotated[float | None, _option("Statistics", "Seconds per setting, for rates.")] = None,
    exact: Annotated[
        bool, _option("Statistics", "The state is computed, not measured or fitted.", "--exact")
    ] = False,
    accidentals: Annotated[
        str | None, _option("Corrections", "The background in each count: 40, or 40+-2.")
    ] = None,
    window: Annotated[
        float | None,
        _option("Corrections", "The coincidence window in ns, for accidentals from the singles."),
    ] = None,
    efficiency: Annotated[
        str | None, _option("Corrections", "Of each qubit's + and - detectors: 1,0.7+-0.01,1,0.8+-0.01.")
    ] = None,
    readout: Annotated[
        str | None, _option("Corrections", "P(1|0) and P(0|1) of each qubit: 0.02,0.06,0.01,0.05+-0.002.")
    ] = None,
    flicker: Annotated[
        float | None, _option("Corrections", "The source's relative variation from one count to the next.")
    ] = None,
) -> None:
    """Say what measurements prove: entangled, separable, undecided or inconsistent."""
    from rich.console import Console
    from rich.progress import track

    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {plot}, but its name must end in .png, .svg or .pdf.")
    states = witness.read_measurements(
        file,
        columns=columns,
        qubits=qubits,
        shots=shots,
        error=error,
        exposure=exposure,
        bit_order=bit_order,
        flip_r=flip_r,
        accidentals=accidentals,
        window=window,
        efficiency=efficiency,
        readout=readout,
        flicker=flicker,
        conf=conf,
    )
    classifier = witness.load_classifier(model) if model else None
    console = Console(stderr=True)
    quiet = len(states) < 50 or not console.is_terminal
    names = [state.name for state in states]
    with draft(plot, force=force) if plot else contextlib.nullcontext() as picture:
        verdicts, results = [], []
        for state in track(states, "Checking", console=console, transient=True, disable=quiet):
            verdicts.append(witness.certify(state, target=target, exact=exact, confidence=confidence))
            results.append(verdicts[-1].as_dict())  # This computes the figures, while the progress bar shows.
        if picture:
            from witness.proofs._picture import draw

            write_picture(picture, draw(verdicts, names))
    estimates: Sequence[Estimate | None] = [None] * len(states)
    if classifier:
        from witness.learning._estimate import estimate

        estimates = estimate(classifier, verdicts)

    sweep = names[0] is not None
    if as_json:
        objects = [
            ({"name": name} if sweep else {}) | result | ({"model": guess._asdict()} if guess else {})
            for name, result, guess in zip(names, results, estimates, strict=True)
        ]
        typer.echo(json.dumps(objects if sweep else objects[0], indent=2))
    elif len(states) > 1:
        _print_sweep([name or "" for name in names], verdicts, estimates)
    else:
        _print_one(verdicts[0], estimates[0])


def _paragraph(heading: str, text: str) -> None:
    width = min(shutil.get_terminal_size((100, 24)).columns, 110)
    indents = {"initial_indent": f"  {heading:<13}", "subsequent_indent": " " * 15}
    typer.echo(textwrap.fill(text, max(width, 40), break_on_hyphens=False, **indents))  # type: ignore[arg-type]


def _print_one(verdict: "Verdict", guess: "Estimate | None") -> None:
    typer.echo(f"{typer.style(verdict.status, bold=True)}: {verdict.reason}\n")
    for heading, text in verdict.sections():
        _paragraph(heading, text)
    if guess:
        _paragraph("Model", guess.text)


def _print_sweep(names: list[str], verdicts: list["Verdict"], estimates: Sequence["Estimate | None"]) -> None:
    # A name comes from the file, and must not steer the terminal.
    names = ["".join(char if char.isprintable() else " " for char in name) for name in names]
    width = max(5, *map(len, names))
    heads = f"{'status':<12}  {'margin':<8}  {'fidelity':<23}  {'concurrence':<23}"
    typer.echo(f"{'state':<{width}}  {heads}  {'estimate  ' * bool(estimates[0])}next")
    for name, verdict, guess in zip(names, verdicts, estimates, strict=True):
        margin = "" if verdict.margin is None else f"{verdict.margin:.3g}"
        probability = guess.probability if guess else None
        shown = "withheld  " if probability is None else f"{probability:<10.3f}"
        step = verdict.advice and "check the data"
        if verdict.needed_error is not None or verdict.needed_exposure is not None:
            step = verdict.reason.rpartition(": ")[2].rstrip(".")
        elif verdict.next_observable:
            step = f"measure {verdict.next_observable}"
        elif verdict.shots_factor:
            step = f"try {verdict.shots_factor:,.0f}x the shots"
        elif verdict.status == "undecided" and verdict.p_value is not None and not verdict.faults:
            step = "may be on the boundary"
        cells = f"{verdict.status:<12}  {margin:<8}  {verdict.fidelity!s:<23}  {verdict.concurrence!s:<23}"
        typer.echo(f"{name:<{width}}  {cells}  {shown * bool(guess)}{step or ''}".rstrip())
    tally = Counter(verdict.status for verdict in verdicts)
    typer.echo("\n" + ", ".join(f"{count} {status}" for status, count in tally.most_common()) + ".")
    _paragraph("Margin", "The further error in every value that the proof survives.")
    aim = "the target" if verdicts[0].targeted else "each state's nearest maximally entangled one"
    _paragraph("Fidelity", f"To {aim}. --json adds negativity, CHSH, p-values, intervals and witnesses.")
    if level := next((verdict.confidence for verdict in verdicts if verdict.confidence), None):
        each = f"Each row holds at {100 * level:.10g}% confidence on its own, not all at once."
        _paragraph("Note", f"{each} No number of shots settles a state on the boundary.")
    if guess := estimates[0]:
        _paragraph(
            "Model",
            f"The estimate is the probability of entanglement within the {guess.family} family, "
            "not a proof. It is withheld where inputs are missing or the data lies more than "
            f"{guess.threshold:g} outside it. Unless the data proves entanglement, one over 0.5 is also "
            "withheld where a product state fits the model's inputs, or the data proves the state separable. "
            "--json gives each row's cause.",
        )
    if assumed := dict.fromkeys(one for verdict in verdicts for one in verdict.assumptions):
        _paragraph("Assumed", "; ".join(assumed) + ".")
    if waiting := [v.advice for v in verdicts if v.needed_error is not None or v.needed_exposure is not None]:
        _paragraph("Next", f"With no statistics nothing is proved. {waiting[0]}")
    for name, verdict in zip(names, verdicts, strict=True):
        for fault in verdict.faults:
            _paragraph("Fault", f"{name}: {fault}")
    for note in dict.fromkeys(note for verdict in verdicts for note in verdict.notes):
        _paragraph("Read", note)
