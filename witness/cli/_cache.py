"""The folder in which the commands keep JAX's compiled programs between runs."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_BYTES = 256 << 20
_FAULT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)'")


def _discard(folder: Path, program: str) -> None:
    """Remove a program's entries. JAX never overwrites one, even if it cannot read it."""
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if entry.name.startswith(f"{program}-"):
                entry.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Keep the most recently used entries, up to `MAX_BYTES`.

    JAX's own limit lists the whole folder at every write, and fails on an entry that a killed run left.
    """
    with contextlib.suppress(OSError):
        entries = {entry: entry.stat() for entry in folder.iterdir()}
        total = 0
        for entry, stat in sorted(entries.items(), key=lambda item: -max(item[1].st_atime, item[1].st_mtime)):
            if (total := total + stat.st_size) > MAX_BYTES:
                entry.unlink(missing_ok=True)


@contextlib.contextmanager
def compiled_programs_kept() -> Iterator[None]:
    """Keep programs in the user's cache folder. A folder that the user has named to JAX is left to them."""
    # JAX reads these when imported, so a command that never imports it pays nothing and writes nothing.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxkan-witness"
    if os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder)) != str(folder):
        yield
        return
    show = warnings.showwarning

    def heal(message: Any, *details: Any) -> None:
        # A warning is JAX's only sign of a damaged entry. It then compiles the program and stores it anew.
        if fault := _FAULT.match(str(message)):
            _discard(folder, fault[2])
        else:
            show(message, *details)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _FAULT.pattern)
        warnings.showwarning = heal  # type: ignore[assignment]
        try:
            yield
        finally:
            if "jax" in sys.modules:
                _trim(folder)
