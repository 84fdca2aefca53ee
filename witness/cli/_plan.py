"""`witness plan`: the settings and shots for an expected state."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

import witness


def plan(
    state: Annotated[
        str,
        typer.Argument(
            help="phi+, phi-, psi+ or psi-; four amplitudes, such as 1,0,0,1j; or a file that `check` reads."
        ),
    ],
    visibility: Annotated[float, typer.Option(help="The state's share in a mixture with white noise.")] = 1.0,
    power: Annotated[float, typer.Option(help="The wanted probability of a proof.")] = 0.8,
    confidence: Annotated[float, typer.Option(help="The confidence level of the verdict.")] = 0.99,
    settings: Annotated[
        str | None, typer.Option(help="The settings to use, such as XX,ZZ.", show_default="the cheapest")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Choose the settings and shots that will prove the state that you expect entangled."""
    expected: str | witness.Measurements = state
    path = Path(state)
    if path.is_file() or path.suffix[1:].isalpha():
        expected, *others = witness.read_measurements(path)
        if others:
            raise ValueError(f"{state} holds {len(others) + 1:,} states, but a plan is for one: keep one.")
    found = witness.plan(
        expected, visibility=visibility, power=power, confidence=confidence, settings=settings
    )
    typer.echo(json.dumps(dataclasses.asdict(found), indent=2) if as_json else found)
