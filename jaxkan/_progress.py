"""The progress bar of long calls."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(wanted: bool | None, text: str) -> Iterator[Callable[[float | None, str], None]]:
    """Yield `show(done, text)`, which updates a bar. `done` is a fraction, or None if that is unknown.

    If `wanted` is None, the bar appears only on a terminal.
    """
    if not (sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted):
        yield lambda done, text: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(text, total=None)
        yield lambda done, text: bar.update(task, total=done and 1, completed=done, description=text)
