"""A snapshot of a run as the bytes of a checkpoint, and back. docs/file-formats.md has the formats."""

import io
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxkan._arrays import cast
from jaxkan._fit.loop import Kept, Run, Snapshot, Team
from jaxkan._fit.result import Check
from jaxkan._interop.files import ARRAYS
from jaxkan._model.network import Network


def encode(at: Snapshot) -> bytes:
    """A host snapshot as the bytes of an `.npz` file: its arrays, and a JSON index that names them.

    An array that occurs several times is stored once. The zip format's checksums reveal any damage.
    """
    arrays: dict[int, np.ndarray] = {}

    def name(array: np.ndarray | None) -> str | None:
        return None if array is None else str(id(arrays.setdefault(id(array), array)))

    def network(one: Network) -> list[Any]:
        return [name(one.scaling), *([name(getattr(layer, key)) for key in ARRAYS] for layer in one.layers)]

    def run(one: Run) -> dict[str, Any]:
        kept = [kept and [network(kept.network), kept.score] for kept in (one.best, one.good)]
        return {"network": network(one.network), "kept": kept, "past": [one.score, one.status, one.checks]}

    teams = [
        {
            "runs": [run(one) for one in team.runs],
            "state": [name(leaf) for leaf in jax.tree.leaves(team.state)],
            "pace": [team.steps, team.slow],
        }
        for team in at.teams
    ]
    index, file = json.dumps({"position": at.position, "teams": teams}, default=float), io.BytesIO()
    named: dict[str, Any] = {str(key): array for key, array in arrays.items()}
    np.savez(file, index=np.bytes_(index), **named)
    return file.getvalue()


def decode(content: bytes, first: Snapshot) -> Snapshot:
    """The snapshot that `encode` wrote.

    `first`, the run's starting snapshot, supplies all static structure.
    """
    with np.load(io.BytesIO(content)) as file:
        arrays = dict(file)
    index, (like, structure) = json.loads(arrays["index"].item()), jax.tree.flatten(first.teams[0].state)

    def network(names: list[Any]) -> Network:
        layers = tuple(
            layer.replace(**{key: own and arrays[own] for key, own in zip(ARRAYS, keys, strict=True)})
            for layer, keys in zip(first.runs[0].network.layers, names[1:], strict=True)
        )
        return first.runs[0].network.replace(layers=layers, scaling=arrays[names[0]])

    def team(entry: dict[str, Any]) -> Team:
        runs = []
        for run, stored in zip(first.teams[0].runs, entry["runs"], strict=True):
            best, good = (kept and Kept(network(kept[0]), None, kept[1]) for kept in stored["kept"])
            score, status, checks = stored["past"]
            past = {"score": score, "status": status, "checks": tuple(Check(*check) for check in checks)}
            runs.append(run.replace(network=network(stored["network"]), best=best, good=good, **past))
        # NumPy reads a type that it lacks, such as bfloat16, as plain bytes.
        pairs = zip(map(arrays.__getitem__, entry["state"]), like, strict=True)
        leaves = [array.view(old.dtype) if hasattr(old, "dtype") else array.item() for array, old in pairs]
        return Team(tuple(runs), jax.tree.unflatten(structure, leaves), *entry["pace"])

    return Snapshot(tuple(index["position"]), tuple(map(team, index["teams"])))


def read_version_1(folder: Path, step: int, first: Snapshot, unit: np.ndarray, validated: bool) -> Snapshot:
    """Read a checkpoint of format version 1, which Orbax wrote.

    Its losses were stored divided by `unit`^2.
    """
    import orbax.checkpoint as ocp

    ((runs, state, *_),) = first.teams
    network = cast(runs[0].network, np.float32)
    like, structure = jax.tree.flatten([network, state.moments, unit, [network] * len(runs)])
    whole = {f"{n:06}": ocp.RestoreArgs(np.ndarray) for n, leaf in enumerate(like) if leaf.size}
    # Orbax takes brackets in a path for a pattern, so it reads a copy.
    with tempfile.TemporaryDirectory() as scratch, ocp.PyTreeCheckpointer() as reader:
        found = reader.restore(
            shutil.copytree(folder / "arrays", Path(scratch, "arrays")), restore_args=whole
        )
    stacked, moments, _, kept = jax.tree.unflatten(
        structure, [found.get(f"{n:06}", a) for n, a in enumerate(like)]
    )
    records, size, resumed = json.loads((folder / "past/metadata").read_text()), np.mean(unit**2), []
    for n, (run, (score, status, past)) in enumerate(zip(runs, records["records"], strict=True)):
        checks = tuple(Check(at, grid, size * loss, size * held_out) for at, grid, loss, held_out in past)
        latest, good = (jax.tree.map(lambda a, n=n: a[n], tree) for tree, n in ((stacked, n), (kept[n], 0)))
        # A member that has diverged only holds its place, for which any finite network will do.
        latest = run.network if status == "diverged" else latest
        fallback = Kept(good, None, score)
        best = fallback if validated and np.isfinite(score) else None
        resumed.append(run.replace(network=latest, score=score, status=status, checks=checks))
        resumed[-1] = resumed[-1].replace(best=best, good=fallback)
    return Snapshot((step,), (Team(tuple(resumed), state._replace(step=step, moments=moments)),))
