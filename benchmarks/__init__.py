"""Benchmarks of jaxkan, witness and other KAN libraries. Run `python -m benchmarks --help`.

The peers' interpreters import this package too, so it imports nothing heavy itself.
"""

from collections.abc import Collection, Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class UsageError(Exception):
    """A mistake on the command line, shown without a traceback."""


def require_known(option: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse any name in `given` that is not `known`."""
    if unknown := [name for name in given if name not in known]:
        raise UsageError(f"{option}: there is no {', '.join(unknown)}. Choose from {', '.join(known)}.")
