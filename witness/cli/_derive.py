"""`witness derive`: a formula that is positive only for entangled states, with a proof."""

import contextlib
import textwrap
from pathlib import Path
from typing import Annotated

import typer

import witness
from witness._outputs import draft, write_text
from witness.cli._train import FamilyOption, StatesOption, chosen_states


def derive(
    observables: Annotated[
        str | None,
        typer.Option(
            help="The measured values, such as XX,YY,ZZ.", show_default="all that vary in the family"
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The .py file to write, which needs only NumPy.", dir_okay=False)
    ] = None,
    latex: Annotated[
        Path | None, typer.Option(help="Also write the formula to this LaTeX file.", dir_okay=False)
    ] = None,
    family: FamilyOption = None,
    states: StatesOption = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Of the states and the search.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace files that witness did not write.")] = False,
) -> None:
    """Derive a short formula from a convex KAN, and prove that only entangled states make it positive."""
    from rich.console import Console

    source = chosen_states(family, states, out, latex)
    if out and latex and out.resolve() == latex.resolve():
        raise ValueError("--latex and --out name the same file: give each its own.")
    with contextlib.ExitStack() as stack:
        code, display = (path and stack.enter_context(draft(path, force=force)) for path in (out, latex))
        with Console(stderr=True).status("Deriving"):
            found = witness.derive(observables, states=source, seed=seed)
        if code:
            write_text(code, found.source())
        if display:
            about = textwrap.fill(" ".join(found.summary()), 100, initial_indent="% ", subsequent_indent="% ")
            write_text(display, f"{about}\n\\[\nW = {found.latex()}\n\\]", comment="% {}")
    typer.echo(f"{found}\n\nLaTeX: {found.latex()}")
    if out or latex:
        typer.echo(f"\nWrote {' and '.join(str(path) for path in (out, latex) if path)}.")
