"""The `witness` command. Each command has its own file and imports JAX, if at all, only when it runs."""

import sys

import typer

from witness.cli._cache import compiled_programs_kept
from witness.cli._check import check
from witness.cli._derive import derive
from witness.cli._plan import plan
from witness.cli._reproduce import reproduce
from witness.cli._sample import sample
from witness.cli._select import select
from witness.cli._train import train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (reproduce, check, plan, derive, select, train, sample):
    app.command()(_command)


@app.callback()
def _overview() -> None:
    """Detect two-qubit entanglement: with Kolmogorov-Arnold networks, and by proof from measured data."""


def main() -> None:
    """Run the command line. Bad input, which is a ValueError or OSError, ends in a message and status 2."""
    try:
        with compiled_programs_kept():
            app(prog_name="witness")
    except (ValueError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        typer.echo(f"Error: {error.filename}: {error.strerror}." if named else f"Error: {error}", err=True)  # type: ignore[union-attr]
        sys.exit(2)
