"""The files that witness writes: checked before the work, and then written whole or not at all.

Without `force`, witness replaces only its own earlier output. A picture, a formula or a report shows
that it is one by a seal, the SHA-256 of its content, which any edit breaks.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SEAL_START = "Written by witness, SHA-256 "
_BLANK_SEAL = _SEAL_START + "0" * 64
_SEAL = re.compile(f"{_SEAL_START}[0-9a-f]{{64}}".encode())
_DRAFTS = ".witness-draft-"
# Enough for every default model, picture and report.
_USUAL_BYTES = 1 << 20
# No sealed file comes near this size, so a larger one is foreign without being read.
_MOST_SEALED_BYTES = 1 << 28


def _with_seal(content: bytes, seal: str) -> bytes:
    """The content with `seal` in place of the one that it holds."""
    before, after = _SEAL.split(content, maxsplit=1)
    if content.startswith(b"\x89PNG"):
        # The seal ends a text chunk, which the chunk's checksum follows.
        after = zlib.crc32(f"tEXtCreator\0{seal}".encode()).to_bytes(4) + after[4:]
    return before + seal.encode() + after


def _sealed(content: bytes) -> bytes:
    digest = hashlib.sha256(_with_seal(content, _BLANK_SEAL)).hexdigest()
    return _with_seal(content, _SEAL_START + digest)


def is_sealed(path: Path) -> bool:
    """Whether `write_text` or `write_picture` wrote this file, and nobody has changed it since."""
    content = path.read_bytes() if path.stat().st_size < _MOST_SEALED_BYTES else b""
    return bool(_SEAL.search(content)) and _sealed(content) == content


def write_text(path: Path, text: str, comment: str = "# {}") -> None:
    """Write the text, and on its last line a seal in a `comment` of its language."""
    path.write_bytes(_sealed(f"{text.rstrip()}\n\n\n{comment.format(_BLANK_SEAL)}\n".encode()))


def write_picture(path: Path, figure: "Figure") -> None:
    """Save a Matplotlib figure as PNG, SVG or PDF, with a seal as its creator."""
    figure.savefig(path, metadata={"Creator": _BLANK_SEAL})
    path.write_bytes(_sealed(path.read_bytes()))


def _clear_dead_drafts(folder: Path) -> None:
    """Remove what killed runs have left. A living run holds its draft's lock."""
    from filelock import FileLock

    # "new" is made once the lock is held, so a run that is only starting is left alone too.
    for new in folder.glob(f"{_DRAFTS}*/new"):
        with contextlib.suppress(OSError):  # a lock that is held raises TimeoutError
            with FileLock(new.parent / "lock", timeout=0):
                shutil.rmtree(new)
            shutil.rmtree(new.parent)


def _claim_room(path: Path, size: int) -> None:
    """Fail now if `size` bytes will not fit. Some are really written, which also meets a quota."""
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise OSError(
            errno.ENOSPC, f"it needs {size / 1e6:,.1f} MB, but the disk has {free / 1e6:,.1f} MB free"
        )
    path.write_bytes(bytes(min(size, _USUAL_BYTES)))


@contextlib.contextmanager
def draft(
    path: Path, *, force: bool, is_ours: Callable[[Path], bool] = is_sealed, size: int = _USUAL_BYTES
) -> Iterator[Path]:
    """A path to write to, whose file becomes `path` if the block ends without an error.

    Enter it before the work: it refuses a `path` that is foreign, read-only or short of room.

    Args:
        path: The file that the user named. Missing folders are made, and a link is followed.
        force: Whether to replace a file that is not witness's own.
        is_ours: Whether an existing file is an earlier output of the same kind.
        size: The number of bytes that will be needed.
    """
    from filelock import FileLock

    target = path.resolve()

    def is_foreign() -> bool:
        return target.exists() and not force and not is_ours(target)

    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not a plain file: choose another name.")
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise ValueError(f"{path} is read-only: choose another name, or make it writable.")
    with contextlib.ExitStack() as stack:
        try:
            _clear_dead_drafts(target.parent)
            if is_foreign():
                raise ValueError(f"{path} exists: choose another name, or pass --force to replace it.")
            target.parent.mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_DRAFTS, dir=target.parent)))
            stack.enter_context(FileLock(folder / "lock"))
            (new := folder / "new" / path.name).parent.mkdir()
            _claim_room(new, size)
        except OSError as error:
            raise OSError(error.errno, f"Cannot be written: {error.strerror}", str(path)) from None
        yield new
        with new.open("r+b") as file:
            os.fsync(file.fileno())
        if is_foreign():
            other = new.replace(target.with_stem(f"{target.stem}-{folder.name.removeprefix(_DRAFTS)}"))
            raise ValueError(f"Something else wrote {path} meanwhile, so the result is in {other}.")
        if target.exists():
            shutil.copymode(target, new)
        new.replace(target)
