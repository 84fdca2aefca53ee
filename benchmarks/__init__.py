"""Benchmarks of jaxkan, witness and other KAN libraries. Run `python -m benchmarks --help`.

The peers' interpreters import this package too, so it imports nothing heavy itself.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class UsageError(Exception):
    """A mistake on the command line, shown without a traceback."""
