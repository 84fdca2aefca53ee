"""The folder of a run's checkpoints, on a disk or in a bucket. With several hosts, the first one writes."""

import concurrent.futures
import contextlib
import json
import logging
import re
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxkan import _sharding
from jaxkan._fit import snapshots
from jaxkan._fit.fingerprints import same
from jaxkan._fit.loop import Snapshot
from jaxkan._fit.options import Options
from jaxkan._interop import files

FORMAT_VERSION = 2
SETTINGS_FILE, LOCK_FILE, STATE_FILE = "jaxkan-run.json", "jaxkan-run.lock", "state.npz"


class Checkpoints:
    """Saves a run's snapshots in the background, and keeps the latest two.

    Nothing in the folder is changed until `resume` has checked that it belongs to this run.
    """

    def __init__(self, options: Options) -> None:
        import fsspec

        self._name, self._options, self._local = str(options.checkpoint), options, True
        if "://" in self._name:
            self._files, self._folder = fsspec.url_to_fs(self._name, use_listings_cache=False)
            self._local = "file" in self._files.protocol
        else:
            self._files, self._folder = fsspec.filesystem("file"), Path(self._name).resolve().as_posix()
        self._leads = (
            options.mesh is None or options.mesh.devices.flat[0].process_index == jax.process_index()
        )
        self._cleanup, self._writing = contextlib.ExitStack(), concurrent.futures.Future[None]()
        self._writing.set_result(None)
        self._saved, self._due, self._known = 0, 0.0, set[int]()
        self.version, self._settings = self._read_settings()

    def _read_settings(self) -> tuple[int, dict[str, Any] | None]:
        if not self._files.exists(path := f"{self._folder}/{SETTINGS_FILE}"):
            return FORMAT_VERSION, None
        try:
            stored = json.loads(self._files.cat_file(path))
            newer, settings = stored["version"] > FORMAT_VERSION, dict(stored["settings"])
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}): use another folder.") from None
        if newer:
            raise ValueError(f"{self._name} was written by a newer release: upgrade jaxkan-witness.")
        return stored["version"], settings

    def _entries(self, pattern: str = r"jaxkan_(\d+)") -> dict[str, int]:
        """The folder's checkpoints, oldest first, as a map from path to step number."""
        paths = self._files.ls(self._folder, detail=False) if self._files.exists(self._folder) else []
        matches = ((re.fullmatch(pattern, path.rstrip("/").rpartition("/")[2]), path) for path in paths)
        return {path.rstrip("/"): n for n, path in sorted((int(m[1]), path) for m, path in matches if m)}

    def _remove(self, path: str) -> None:
        # A bucket's `rm` would take brackets in the name for a pattern.
        if self._local:
            return self._files.rm(path, recursive=True)
        for file in self._files.find(path):
            self._files.rm_file(file)

    def _write(self, name: str, content: bytes) -> None:
        if not self._local:  # An object appears whole or not at all.
            return self._files.pipe_file(f"{self._folder}/{name}", content)
        Path(self._folder, name).parent.mkdir(exist_ok=True)
        files.write_whole(Path(self._folder, name), content)

    def _in_use(self) -> ValueError:
        return ValueError(f"Another run is using {self._name}: wait for it to end, or use another folder.")

    def _claim(self, settings: dict[str, Any]) -> None:
        """Lock the folder and record the run's settings.

        Refuse one that belongs to another run, or is in use.
        """
        old = self._settings
        if changed := [
            name for name in settings if old is not None and not same(old.get(name), settings[name])
        ]:
            raise ValueError(
                f"The checkpoint in {self._name} is from a run with a different {', '.join(changed)}: "
                "call fit as it was called then, or use another folder. Nothing was changed."
            )
        if old is None and self._entries():
            raise ValueError(f"{self._name} holds checkpoints but no {SETTINGS_FILE}: use another folder.")
        if self._leads and self._local:
            Path(self._folder).mkdir(parents=True, exist_ok=True)
            if not self._cleanup.enter_context(files.locked(Path(self._folder, LOCK_FILE))):
                raise self._in_use()
        if self._leads and old is None:
            if self._read_settings()[1] is not None:
                raise self._in_use()
            self._write(SETTINGS_FILE, json.dumps({"version": FORMAT_VERSION, "settings": settings}).encode())

    def resume(self, settings: dict[str, Any], first: Snapshot, unit: np.ndarray) -> Snapshot:
        """The latest snapshot that can be read, or `first` if the folder has none."""
        self._claim(settings)
        self._writer = self._cleanup.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        entries, damage = self._entries(), None
        self._known = set(entries.values())
        for path, step in reversed(entries.items()):
            try:
                if self._files.exists(f"{path}/{STATE_FILE}"):
                    at = snapshots.decode(self._files.cat_file(f"{path}/{STATE_FILE}"), first)
                elif self._files.exists(f"{path}/arrays"):
                    at = snapshots.read_version_1(Path(path), step, first, unit, any(settings["validation"]))
                else:  # A save was killed.
                    continue
            except Exception as error:  # Zip, NumPy, JSON and Orbax each have their own.
                damage = f"{path} is damaged ({error!r:.200})"
                logging.getLogger("jaxkan").warning("%s: trying the step before.", damage)
                continue
            self._saved = step
            return at
        if damage:
            raise ValueError(f"{damage}, and no step is whole: remove the folder, or use another.")
        return first

    def save_if_due(self, at: Snapshot) -> None:
        if _sharding.from_each_host(time.monotonic() >= self._due, self._options.mesh)[0]:
            self.save(at)
            self._due = time.monotonic() + self._options.checkpoint_every

    def save(self, at: Snapshot, wait: bool = False) -> None:
        """Start writing the snapshot in the background. With `wait`, return only once it is written.

        Nothing is written if the snapshot's arrays were donated to a round that was then cut short.
        """
        self._writing.result()
        states = jax.tree.leaves([team.state for team in at.teams])
        if at.position[0] > self._saved and not any(
            isinstance(a, jax.Array) and a.is_deleted() for a in states
        ):
            # A copy, since the next step overwrites the state.
            teams = (
                team._replace(state=jax.tree.map(np.array, _sharding.fetch(team.state))) for team in at.teams
            )
            at, before, self._saved = at._replace(teams=tuple(teams)), self._saved, at.position[0]
            if self._leads:
                self._writing = self._writer.submit(self._store, at, before)
        if wait:
            self._writing.result()
            # No host may go on, perhaps to resume, before the first has written.
            _sharding.from_each_host(0, self._options.mesh)

    def _store(self, at: Snapshot, before: int) -> None:
        """Write the snapshot, and remove all others but that of step `before`."""
        # A bucket has no locks. There, a step that this run did not write reveals a second run.
        if any(step > before and step not in self._known for step in self._entries().values()):
            raise self._in_use()
        self._write(f"jaxkan_{at.position[0]}/{STATE_FILE}", snapshots.encode(at))
        for path, step in self._entries(r"jaxkan_(\d+)(\.orbax-checkpoint-tmp.*)?").items():
            if step not in (before, at.position[0]) or not path.endswith(f"_{step}"):
                self._remove(path)
        self._known = set()

    def close(self) -> None:
        self._cleanup.close()
