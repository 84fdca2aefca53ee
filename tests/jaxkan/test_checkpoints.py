"""Checkpoints: stopping, resuming, and refusing."""

import errno
import json
import shutil
import signal
from pathlib import Path

import fsspec
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from fsspec.implementations.memory import MemoryFileSystem

import jaxkan
from jaxkan._fit import loop, minibatch, race
from jaxkan._interop import files

DATA = Path(__file__).parent / "data"
X = np.linspace(-1, 1, 200)[:, None]
# Without a batch size, this small fit takes Levenberg-Marquardt.
SMALL = {"steps": None, "batch_size": None, "restarts": 4, "grids": (3, 5)}


def _cubes(key):
    x = jax.random.uniform(key, (50, 1), minval=-1)
    return x, x**3


SOURCES = {"arrays": (X, X**3), "list": ([(X[n::4], X[n::4] ** 3) for n in range(4)],), "keys": (_cubes,)}


def run(folder, data=SOURCES["arrays"], seed=0, **change):
    model = jaxkan.KAN([1, 2, 1], grid=change.pop("grid", 3), rngs=nnx.Rngs(seed))
    result = jaxkan.fit(model, *data, **{"steps": 200, "batch_size": 50, "checkpoint": folder} | change)
    return np.append(result.model(X), result.history["loss"])


def interrupted(folder, *arguments, rounds=25, number=signal.SIGINT, **options):
    """The result of a run that gets a signal during this round; by default, that up to step 100."""
    count = iter(range(1, 10_000))

    def play(*given):
        if next(count) == rounds:
            signal.raise_signal(number)
        return loop.play(*given)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(jaxkan.Interrupted) as stop:
        patch.setattr(minibatch, "play", play)
        patch.setattr(race, "play", play)
        run(folder, *arguments, **options)
    return stop.value.result


@pytest.mark.parametrize(("source", "options"), [("arrays", {"restarts": 2}), ("list", {}), ("keys", {})])
def test_ctrl_c_keeps_the_progress(tmp_path, source, options):
    (tmp_path / "7").mkdir()
    data, rounds = SOURCES[source], 5 if source == "keys" else 25
    assert interrupted(tmp_path, data, rounds=rounds, **options).history["step"][-1] == 100
    assert (tmp_path / "jaxkan_100").is_dir()
    np.testing.assert_array_equal(run(tmp_path, data, **options), run(None, data, **options))
    assert (tmp_path / "7").is_dir()


@pytest.mark.parametrize("options", [SMALL, SMALL | {"sparsity": 1e-3}])
def test_a_small_fit_keeps_its_solver_and_resumes_from_any_round(tmp_path, options):
    expected = run(None, **options)
    for rounds in (3, 7, 9):
        assert interrupted(tmp_path, rounds=rounds, **options).optimizer == "lm"
    for _ in range(2):
        np.testing.assert_allclose(run(tmp_path, **options), expected, rtol=1e-5)


@pytest.mark.slow
def test_an_optimizer_that_holds_a_key_resumes_across_grids(tmp_path):
    options = {"optimizer": optax.noisy_sgd(0.05, key=0), "grids": (3, 4)}
    interrupted(tmp_path, **options)
    np.testing.assert_array_equal(run(tmp_path, **options), run(None, **options))


def test_sigterm_saves_and_then_takes_its_course(tmp_path):
    found = []
    before = signal.signal(
        signal.SIGTERM, lambda *_: found.append((tmp_path / "jaxkan_100/state.npz").exists())
    )
    try:
        interrupted(tmp_path, number=signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert found == [True]


def test_a_damaged_step_gives_way_to_the_one_before(tmp_path):
    folder = tmp_path / "Project [2026]" / "widths=[1,2,1]"
    interrupted(folder, checkpoint_every=0)
    path = folder / "jaxkan_100/state.npz"
    content = bytearray(path.read_bytes())
    content[1000] ^= 1
    path.write_bytes(content)
    np.testing.assert_array_equal(run(folder), run(None))
    for path in folder.glob("*/state.npz"):
        path.write_bytes(b"")
    with pytest.raises(ValueError, match="no step is whole"):
        run(folder)


def test_a_second_run_on_a_folder_is_refused(tmp_path):
    with files.locked(tmp_path / "jaxkan-run.lock"), pytest.raises(ValueError, match="Another run is using"):
        run(tmp_path)


def test_a_mounted_bucket_needs_no_locks_and_no_permissions(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr(Path, "chmod", unsupported)
    interrupted(tmp_path)
    np.testing.assert_array_equal(run(tmp_path), run(None))


def test_a_run_resumes_from_a_bucket(monkeypatch):
    # No client for a real bucket is ever made.
    bucket = MemoryFileSystem(skip_instance_cache=True)
    bucket.store, bucket.pseudo_dirs = {}, [""]
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **_: (bucket, url.removeprefix("gs:/")))
    interrupted("gs://bucket/run[1]", checkpoint_every=0)
    assert {path.split("/")[3] for path in bucket.store} == {"jaxkan-run.json", "jaxkan_96", "jaxkan_100"}
    np.testing.assert_array_equal(run("gs://bucket/run[1]"), run(None))


def test_another_run_is_refused_by_name_and_nothing_is_touched(tmp_path):
    def listing():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    x = np.resize(X, (20_000, 1))
    same = {"optimizer": optax.adam(0.01), "data": (x, 5000 + x), "validation": (X, 5000 + X), "steps": 20}
    run(tmp_path, **same)
    before = listing()
    changes = [
        ("model,", {"grid": 4}),
        ("weights", {"seed": 1}),
        ("steps", {"steps": 300}),
        ("sparsity", {"sparsity": 0.1}),
        ("optimizer", {"optimizer": optax.adam(0.02)}),
        ("data", {"data": (x, 5000 + x + 0.01 * (np.arange(20_000) == 12_345)[:, None])}),
        ("validation", {"validation": (X, 5000 - X)}),
    ]
    for name, change in changes:
        with pytest.raises(ValueError, match=f"different .*{name}"):
            run(tmp_path, **same | change)
    assert listing() == before
    (tmp_path / "jaxkan-run.json").write_text(json.dumps({"version": 9, "settings": {}}))
    with pytest.raises(ValueError, match="newer release"):
        run(tmp_path)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    shutil.unpack_archive(DATA / "checkpoint-1.zip", folder := tmp_path / "run[1]")
    stored = json.loads((folder / "jaxkan_100/past/metadata").read_text())["records"][0][-1]
    interrupted(folder, rounds=2)
    result = run(folder)
    np.testing.assert_allclose(result[200:225], [check[2] * np.var(X**3) for check in stored], rtol=1e-5)
    np.testing.assert_allclose(result[:200], X[:, 0] ** 3, atol=0.05)


def test_a_checkpoint_of_format_2_resumes(tmp_path):
    shutil.unpack_archive(DATA / "checkpoint-2.zip", tmp_path)
    with np.load(tmp_path / "jaxkan_100/state.npz") as file:
        stored = json.loads(file["index"].item())["teams"][0]["runs"][0]["past"][-1]
    result = run(tmp_path)
    assert result[200:225].tolist() == [check[2] for check in stored]
    np.testing.assert_allclose(result[:200], X[:, 0] ** 3, atol=0.05)
