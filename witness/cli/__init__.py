"""The `witness` command. Each command has its own file and imports JAX, if at all, only when it runs."""

import os
import sys
from pathlib import Path

import typer

from witness.cli._check import check
from witness.cli._reproduce import reproduce
from witness.cli._sample import sample
from witness.cli._select import select
from witness.cli._train import train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (reproduce, check, select, train, sample):
    app.command()(_command)


@app.callback()
def _overview() -> None:
    """Detect two-qubit entanglement: with Kolmogorov-Arnold networks, and by proof from measured data."""


def _keep_compiled_programs() -> None:
    # JAX reads these when imported, so a command that never imports it pays nothing and writes nothing.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxkan-witness"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def main() -> None:
    """Run the command line. Bad input, which is a ValueError or OSError, ends in a message and status 2."""
    _keep_compiled_programs()
    try:
        app(prog_name="witness")
    except (ValueError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        typer.echo(f"Error: {error.filename}: {error.strerror}." if named else f"Error: {error}", err=True)  # type: ignore[union-attr]
        sys.exit(2)
