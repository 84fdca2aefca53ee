"""`witness select`: what to measure."""

import dataclasses
import json
from typing import Annotated

import typer

import witness


def select(
    observables: Annotated[
        str | None,
        typer.Option(help="Those that you can measure, such as XX,XZ,ZX,ZZ.", show_default="all nine"),
    ] = None,
    measurements: Annotated[
        int | None, typer.Option(help="Only this number of them.", show_default="each")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Train briefly, for rough figures.")] = False,
    seed: Annotated[int, typer.Option(min=0, max=10**6, help="Of the states and the models.")] = 0,
) -> None:
    """Find the correlators that classify the general family best, and those that prove the most."""
    available = witness.CORRELATORS if observables is None else observables
    choices = witness.select(available, measurements=measurements, quick=quick, seed=seed)
    if as_json:
        typer.echo(json.dumps([dataclasses.asdict(choice) for choice in choices], indent=2))
        return
    typer.echo(f"count  {'best for accuracy':<27} accuracy  {'best for proof':<27} proved")
    for choice in choices:
        surest = " ".join(choice.for_proof) if choice.proved else "none proves anything"
        best = " ".join(choice.for_accuracy)
        typer.echo(
            f"{choice.measurements:>5}  {best:<27} {choice.accuracy:>8.1%}  "
            f"{surest:<27} {choice.proved:>6.1%}"
        )
    typer.echo(
        "\nAccuracy is a classifier's, on the general family.\n"
        "Proved is the share of that family's entangled states that exact values prove entangled.\n"
        "Relabelling either qubit's axes, or swapping the qubits, gives an equally good set."
    )
