"""Checkpoints of a minibatch run: Orbax steps, beside a file that says which run they belong to."""

import json
import math
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxkan import _sharding
from jaxkan._arrays import cast
from jaxkan._interop import files
from jaxkan._model.network import Network
from jaxkan._training import optimizers
from jaxkan._training.options import Options
from jaxkan._training.result import Check
from jaxkan._training.schedule import Schedule
from jaxkan._training.sources import Stream
from jaxkan._training.step import Plan, State

FORMAT_VERSION = 1
SETTINGS_FILE = "jaxkan-run.json"


class Record(NamedTuple):
    """One member's past. The network to fall back on is number `place` of the stacked `kept`."""

    kept: Network
    place: int
    score: float
    status: str = "finished"  # until it diverges
    checks: tuple[Check, ...] = ()


class Snapshot(NamedTuple):
    """All that a run needs to go on from a check."""

    step: int
    state: State
    records: Sequence[Record]


def _summary(*arrays: Any) -> list[float]:
    """A few positive numbers that change with the values and their order, but not with rounding."""
    parts = [np.asarray(array, np.float64).ravel() for array in arrays]
    waves = [1.5 + np.cos(np.arange(len(part))) for part in parts]
    return [float(w @ np.maximum(sign * p, 0)) for p, w in zip(parts, waves, strict=True) for sign in (1, -1)]


def fingerprint(members: Sequence[Any], options: Options, plan: Plan, schedule: Schedule, dtype: Any) -> Any:
    """What must be the same for a run to resume, under the names that its user knows."""
    first = members[0]
    network, repeatable = cast(first.model, dtype), not isinstance(first.data, Stream)
    own, total = plan.optimizer.key is not None, schedule.total or 1000
    settings = {
        "model": [files.describe(network), str(dtype), [list(layer.shape) for layer in network.layers]],
        "model's weights": _summary(*jax.tree.leaves(network.params)),
        "seed": first.seed,
        "restarts": len(members),
        "number of hosts": _sharding.host_count(options.mesh),
        "data": _summary(*first.sample) if repeatable else None,
        "validation": _sharding.from_each_host(len(first.validation or ()), plan.row_mesh).tolist(),
        "loss": "custom" if callable(options.loss.kind) else options.loss.kind,
        "custom loss": float(first.unit[0]) if callable(options.loss.kind) and repeatable else None,
        "batch_size": schedule.batch_size,
        "epochs or steps": schedule.total or options.epochs,
        "optimizer": optimizers.behaviour(plan.optimizer, network.params, total) if own else None,
    }
    names = "learning_rate", "grids", "update_grids", "sparsity", "smoothness"
    return json.loads(json.dumps(settings | {name: getattr(options, name) for name in names}, default=float))


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=1e-5) or (math.isnan(old) and math.isnan(new))
    return bool(old == new)


def _claim(folder: Path, settings: dict[str, Any]) -> None:
    """Refuse a folder that belongs to another run, before anything in it is touched."""
    path = folder / SETTINGS_FILE
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if jax.process_index() == 0:
            if any(folder.glob("jaxkan_*[0-9]")):
                raise ValueError(f"{folder} holds checkpoints but no {SETTINGS_FILE}: use another folder.")
            files.write_whole(path, json.dumps({"version": FORMAT_VERSION, "settings": settings}).encode())
        return
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        newer, old = stored["version"] > FORMAT_VERSION, dict(stored["settings"])
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}): use another folder.") from None
    if newer:
        raise ValueError(f"{folder} was written by a newer release: upgrade jaxkan-witness.")
    if changed := [name for name, value in settings.items() if not _same(old.get(name), value)]:
        raise ValueError(
            f"The checkpoint in {folder} is from a run with a different {', '.join(changed)}: "
            "call fit as it was called then, or use another folder. Nothing was changed."
        )


class Checkpoints:
    """The folder of one run. It keeps the two latest snapshots of its first `count` members."""

    def __init__(self, options: Options, settings: dict[str, Any], count: int) -> None:
        import orbax.checkpoint as ocp

        folder = Path(options.checkpoint or ".").resolve()
        _claim(folder, settings)
        # A killed save leaves its draft. Orbax's own clean-up would not keep to our prefix.
        for draft in folder.glob("jaxkan_*.orbax-checkpoint-tmp*") if jax.process_index() == 0 else ():
            shutil.rmtree(draft)
        self._ocp, self._options, self._count, self._due = ocp, options, count, 0.0
        # The prefix keeps Orbax from deleting, as old steps, numbered folders that are not ours.
        two = ocp.checkpoint_managers.LatestN(2)
        choices = ocp.CheckpointManagerOptions(preservation_policy=two, step_prefix="jaxkan")
        self._manager = ocp.CheckpointManager(folder, options=choices)
        self._saved = self._manager.latest_step() or 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    def save_if_due(self, at: Snapshot) -> None:
        if _sharding.from_each_host(time.monotonic() >= self._due, self._options.mesh)[0]:
            self.save(at)
            self._due = time.monotonic() + self._options.checkpoint_every

    def save(self, at: Snapshot) -> None:
        """Start writing in the background. Orbax gives a step its name only once it is whole."""
        if at.step <= self._saved:
            return
        records, self._saved = at.records[: self._count], at.step
        trees: list[Any] = [at.state, *(record.kept for record in records)]
        if len(at.records) > 1:
            parts = [slice(self._count), *(slice(record.place, record.place + 1) for record in records)]
            pairs = zip(_sharding.fetch(trees), parts, strict=True)
            trees = [jax.tree.map(lambda array, part=part: array[part], tree) for tree, part in pairs]
        arrays = {f"{n:06}": leaf for n, leaf in enumerate(jax.tree.leaves(trees)) if leaf.size}
        past = {"records": [record[2:] for record in records]}
        args = self._ocp.args
        self._manager.save(
            at.step, args=args.Composite(arrays=args.PyTreeSave(arrays), past=args.JsonSave(past))
        )

    def resume(self, first: Snapshot, place: Callable[[Any], Any]) -> Snapshot:
        """The latest snapshot, laid out on today's devices by `place`; `first` if there is none."""
        if not self._saved:
            return first
        like, structure = jax.tree.flatten([first.state, *[first.state.network] * self._count])
        whole = {f"{n:06}": self._ocp.RestoreArgs(np.ndarray) for n, leaf in enumerate(like) if leaf.size}
        args = self._ocp.args
        found = self._manager.restore(
            self._saved,
            args=args.Composite(arrays=args.PyTreeRestore(restore_args=whole), past=args.JsonRestore()),
        )
        state, *kept = jax.tree.unflatten(
            structure, [found.arrays.get(f"{n:06}", leaf) for n, leaf in enumerate(like)]
        )
        records = [
            Record(network, 0, score, status, tuple(Check(*check) for check in checks))
            for network, (score, status, checks) in zip(kept, found.past["records"], strict=True)
        ]
        members = np.minimum(np.arange(len(first.records)), self._count - 1)
        state = place(jax.tree.map(lambda array: array[members], state))
        return Snapshot(self._saved, state, [records[n] for n in members])
