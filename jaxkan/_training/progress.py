"""A progress bar, on a terminal only unless asked for."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Report = Callable[[float | None, float], None]
"""Takes the share of the run that is done, if known, and the latest loss."""


@contextlib.contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Report]:
    if not (sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted):
        yield lambda share, loss: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Training", total=None)
        yield lambda share, loss: bar.update(
            task, total=None if share is None else 1, completed=share, description=f"Loss {loss:.3e}"
        )
