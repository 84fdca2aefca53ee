"""`witness reproduce`: the whole paper."""

from pathlib import Path
from typing import Annotated

import typer

import witness


def reproduce(
    out: Annotated[Path, typer.Option(help="The folder for the results.", file_okay=False)] = Path("results"),
    quick: Annotated[bool, typer.Option("--quick", help="A small version, to try it out.")] = False,
    select: Annotated[
        bool, typer.Option("--select", help="Also compare Table III with the best sets.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=10**6, help="Of all states and models.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace files that witness did not write.")] = False,
) -> None:
    """Run the paper's experiments, and write a report, the figures as JSON, two formulas and the models."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reproducing", total=1)

        def advance(share: float) -> None:
            bar.advance(task, share)
            if bar.tasks[0].percentage > 99.9:
                bar.stop()  # so that `select` can show its own

        results = witness.reproduce(
            out, quick=quick, selection=select, seed=seed, force=force, advance=advance
        )
    rows = {name: (found, f"{found['paper_accuracy']:.0%}") for name, found in results["models"].items()}
    rows["general, formula on four"] = results["witness"]["formula"], "over 80%"
    typer.echo(f"{'classifier of the family':<24} {'accuracy':>9} {'false pos.':>11}  paper")
    for name, (found, claim) in rows.items():
        accuracy, rate = found["fresh"]["accuracy"], found["fresh"]["false_positive_rate"]
        typer.echo(f"{name:<24} {accuracy:>9.2%} {rate:>11.2%}  {claim}")
    typer.echo(f"On {results['run']['fresh']:,} fresh states of each family.\n")
    typer.echo(f"{'':<42} {'general family':^20} {'pure':>8}  Bell")
    typer.echo(f"{'share called entangled':<42} {'entangled':>9} {'separable':>10} {'product':>8}  states")
    for calls in results["proven"]["calls"]:
        label = f"{calls['label']}, {' '.join(calls['observables'])}"
        shares = f"{calls['entangled']:>9.1%} {calls['separable']:>10.1%} {calls['product']:>8.1%}"
        typer.echo(f"{label:<42} {shares}  {len(calls['bell'])} of 4")
    typer.echo(f"\nThe report is {out / 'report.html'}.")
