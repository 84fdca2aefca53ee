"""Who takes part, and which interpreter runs each."""

import argparse
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import UsageError, environments, require_known

OURS, OURS_NNX, OURS_VMAP, FLOOR = "ours", "ours-nnx", "ours-vmap", "floor"

# Each built-in name, and the environment that `python -m benchmarks setup` makes for it.
BUILT_IN = {
    OURS: None,
    OURS_NNX: None,
    OURS_VMAP: None,
    "pykan": "torch",
    "inkan": "torch",
    "inkan-whole": "torch",
    "srigas": "srigas",
    FLOOR: None,
}


@dataclass(frozen=True)
class Implementation:
    name: str
    adapter: Path
    python: str


def adapter_file(name: str) -> Path:
    return Path(__file__).with_name("adapters") / f"{name.replace('-', '_')}.py"


def assignment(text: str) -> tuple[str, str]:
    """Parse NAME=PATH."""
    if found := re.fullmatch(r"([\w.-]+)=(.+)", text):
        return found[1], found[2]
    raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH.")


def add_adapter_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--adapter",
        type=assignment,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="another implementation",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(adapter=[])
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only these implementations")
    parser.add_argument(
        "--python",
        type=assignment,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="the interpreter for an implementation (default: its environment under .bench/, else this one)",
    )


def choose(args: argparse.Namespace, names: Sequence[str]) -> list[Implementation]:
    """The built-in `names` and the user's adapters, as `--only` and `--python` ask."""
    files = {name: adapter_file(name) for name in names}
    for name, path in args.adapter:
        if name in files or name in BUILT_IN:
            raise UsageError(f"--adapter {name}: that name is taken, so pick another.")
        files[name] = Path(path).expanduser().resolve()
        if not files[name].is_file():
            raise UsageError(f"--adapter {name}: there is no file {path}.")
    require_known("--only", args.only or (), files)
    require_known("--python", dict(args.python), files)
    pythons = {name: environments.interpreter(BUILT_IN.get(name)) for name in files}
    for name, path in args.python:
        if not (found := shutil.which(Path(path).expanduser())):
            raise UsageError(
                f"--python {name}: {path} is no program. Name an interpreter, as in env/bin/python."
            )
        # Not resolve(): a virtual environment's python is a link that leads out of it.
        pythons[name] = str(Path(found).absolute())
    return [
        Implementation(name, files[name], pythons[name]) for name in files if name in (args.only or files)
    ]
