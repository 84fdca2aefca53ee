"""`witness sample`: write labelled states to a file."""

from pathlib import Path
from typing import Annotated

import typer

from witness._outputs import draft

_CHUNK = 2**16
# The bytes that a value takes. As text: a sign, "0.", nine digits and a comma.
_BINARY_BYTES, _TEXT_BYTES = 4, 13


def sample(
    out: Annotated[Path, typer.Option(help="The file to write: .npy or .csv.", dir_okay=False)],
    n: Annotated[int, typer.Option("--n", "-n", "--rows", min=1, help="The number of states.")] = 100_000,
    family: Annotated[str, typer.Option(help="general, symmetric, hilbert-schmidt or bures.")] = "general",
    observables: Annotated[
        str | None,
        typer.Option(help="Columns, such as XX,YY,ZZ.", show_default="all that vary in the family"),
    ] = None,
    noise: Annotated[float, typer.Option(help="Standard deviation of Gaussian noise on the values.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The same seed gives the same file.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write random states, one per row: the observables, then 1 for entangled or 0 for separable."""
    import numpy as np
    from rich.console import Console
    from rich.progress import track

    import witness
    from witness.quantum._pauli import check_family

    check_family(family)
    chosen = witness.columns(witness.FAMILIES[family] if observables is None else observables)
    header = ",".join([*(witness.OBSERVABLES[index] for index in chosen), "entangled"])
    if out.suffix.lower() not in (".npy", ".csv"):
        raise ValueError(f"--out is {out}, but its name must end in .npy or .csv.")
    binary = out.suffix.lower() == ".npy"
    size = n * (len(chosen) + 1) * (_BINARY_BYTES if binary else _TEXT_BYTES)
    console = Console(stderr=True)
    # Nothing in a table of numbers shows who wrote it, so every existing file counts as foreign.
    with draft(out, force=force, is_ours=lambda _: False, size=size) as partial, partial.open("wb") as file:
        import jax

        if binary:
            layout = {"descr": "<f4", "fortran_order": False, "shape": (n, len(chosen) + 1)}
            np.lib.format.write_array_header_1_0(file, layout)
        else:
            file.write(f"{header}\n".encode())
        for start in track(range(0, n, _CHUNK), "Sampling", console=console, disable=not console.is_terminal):
            key = jax.random.fold_in(jax.random.key(seed), start // _CHUNK)
            states = witness.sample(key, min(_CHUNK, n - start), family, noise)
            rows = np.column_stack([np.asarray(states.paulis)[:, chosen], states.entangled]).astype("<f4")
            if binary:
                file.write(rows.tobytes())
            else:
                np.savetxt(file, rows, fmt="%.9g", delimiter=",")
    typer.echo(f"Wrote {n:,} {family} states to {out} with columns {header}.")
