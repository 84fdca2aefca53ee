"""The child's side of `benchmarks.processes`, run as a script by any interpreter."""

import pkgutil
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

# Last on the path, so that a peer that is also called jaxkan finds itself and not us.
sys.path.append(str(Path(__file__).resolve().parent.parent))

from benchmarks import machine


def _status(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "missing"
    signs = ("out of memory", "resource_exhausted", "can't allocate memory")
    if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs):
        return "out of memory"
    return "failed"


def _serve(connection: Connection) -> None:
    connection.send(machine.versions())
    while True:
        try:
            target, arguments = connection.recv()
        except EOFError:
            return
        try:
            reply = ("ok", pkgutil.resolve_name(target)(**arguments), "")
        except Exception as error:
            reply = (_status(error), None, traceback.format_exc())
        connection.send((*reply, machine.peak_memory()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
