"""The command line: `python -m benchmarks SUITE` and `python -m benchmarks setup`."""

import argparse
import importlib
import pkgutil
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import UsageError, environments, suites


def parser(argv: Sequence[str] = ()) -> argparse.ArgumentParser:
    """The options of the suite that `argv` names, or of all."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run one benchmark suite.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="SUITE")
    environments.add_setup_arguments(commands.add_parser("setup", help="Create the peers' environments."))
    names = [found.name for found in pkgutil.iter_modules(suites.__path__) if not found.name.startswith("_")]
    wanted = [name for name in (*names, "setup") if name in argv[:1]] or names
    for name in (name for name in wanted if name != "setup"):
        suite = importlib.import_module(f"{suites.__name__}.{name}")
        command = commands.add_parser(
            name,
            help=(suite.__doc__ or "").partition("\n")[0].replace("%", "%%"),
            description=suite.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
        command.set_defaults(run=suite.run)
        if hasattr(suite, "add_arguments"):
            suite.add_arguments(command)
    return parser


def main(argv: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    args = parser(argv).parse_args(argv)
    try:
        if args.command == "setup":
            return environments.setup(args)
        report = args.run(args)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(report.write(args.out, args.command, shlex.join(["python", "-m", "benchmarks", *argv])))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
