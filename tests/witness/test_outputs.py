"""What the commands do to files: foreign ones, unwritable ones, leftovers and the compile cache."""

import os
import shutil
import time
from pathlib import Path

import pytest
from flax import nnx
from matplotlib.figure import Figure
from PIL import Image

import jaxkan
import witness
from witness import _outputs
from witness.cli import _cache

TRAIN = "train --observables XX,ZZ"


@pytest.fixture
def trainings(monkeypatch):
    """Stands in for the training and the scoring, and lists the calls."""
    calls = []

    def train(*_, **options):
        calls.append(options)
        return witness.Classifier(jaxkan.KAN([2, 1], rngs=nnx.Rngs(0)), ("XX", "ZZ"), "general", 0.0)

    def report(classifier, family, seed, file, rate):
        if file:
            _outputs.write_text(file, "a = 1\n")
        return 0.0

    monkeypatch.setattr(witness, "train", train)
    monkeypatch.setattr("witness.cli._train._report", report)
    return calls


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("options", ["--out data.csv", "--out m --formula data.csv"])
def test_a_foreign_file_is_refused_before_training_unless_forced(run, tmp_path, trainings, options):
    status, _, errors = run(f"{TRAIN} {options}", "mine")
    assert (status, trainings, names(tmp_path)) == (2, [], ["data.csv"]) and "--force" in errors
    assert (tmp_path / "data.csv").read_text() == "mine"
    assert run(f"{TRAIN} {options} --force", "mine")[0] == 0
    assert (tmp_path / "data.csv").read_bytes() != b"mine"


def test_earlier_outputs_are_replaced_until_someone_edits_them(run, tmp_path, trainings):
    command = f"{TRAIN} --out m --formula f.py"
    assert [run(command)[0], run(command)[0]] == [0, 0]
    (tmp_path / "f.py").write_text((tmp_path / "f.py").read_text().replace("a = 1", "a = 2"))
    assert "f.py exists" in run(command)[2]
    jaxkan.save(jaxkan.load(tmp_path / "m"), tmp_path / "m")
    assert "m exists" in run(f"{TRAIN} --out m")[2] and len(trainings) == 2


def test_reproduce_refuses_a_folder_with_a_foreign_file(run, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "report.html exists" in run("reproduce --out .")[2]
    assert names(tmp_path) == ["data.csv", "report.html"]


def test_a_read_only_or_full_target_is_refused_before_the_work(run, tmp_path, trainings, monkeypatch):
    (tmp_path / "m").touch(0o444)
    assert "m is read-only" in run(f"{TRAIN} --out m --force")[2]
    assert "data.csv/m: Cannot be written" in run(f"{TRAIN} --out data.csv/m")[2]
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "0.1 MB free" in run(f"{TRAIN} --out new")[2]
    assert "needs 40.0 MB" in run("sample --out a.npy -n 1000000")[2]
    assert (trainings, names(tmp_path)) == ([], ["data.csv", "m"])


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_picture_is_known_as_ours_until_it_changes(tmp_path, suffix):
    _outputs.write_picture(path := tmp_path / f"a.{suffix}", Figure((1, 1)))
    assert _outputs.is_sealed(path)
    if suffix == "png":
        with Image.open(path) as image:
            image.verify()
    path.write_bytes(path.read_bytes() + b" ")
    assert not _outputs.is_sealed(path)


def test_a_draft_goes_through_a_link_and_never_half_way(tmp_path):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    with pytest.raises(ZeroDivisionError), _outputs.draft(link, force=True) as file:
        file.write_text(f"{file.write_text('half') / 0}")
    assert real.read_text() == "old"
    with _outputs.draft(link, force=True) as file:
        file.write_text("new")
    assert (real.read_text(), real.stat().st_mode & 0o777, names(tmp_path)) == (
        "new",
        0o600,
        ["link", "real"],
    )


def test_a_file_that_appears_during_the_work_is_kept_and_so_is_the_result(tmp_path):
    with pytest.raises(ValueError, match="meanwhile"), _outputs.draft(tmp_path / "a.py", force=False) as file:
        file.write_text("ours")
        (tmp_path / "a.py").write_text("theirs")
    assert [(tmp_path / name).read_text() for name in names(tmp_path)] == ["ours", "theirs"]


def test_the_next_run_clears_a_killed_runs_draft_but_not_a_living_ones(run, tmp_path, python):
    script = """
import pathlib, time
from witness._outputs import draft
with draft(pathlib.Path("big.npy"), force=False):
    print(flush=True)
    time.sleep(500)
"""
    other = python("-c", script, wait=False)
    other.stdout.readline()
    assert run("sample --out a.npy -n 5")[0] == 0 and len(list(tmp_path.glob(".*/new/big.npy"))) == 1
    other.kill()
    other.wait()
    assert run("sample --out b.npy -n 5")[0] == 0 and names(tmp_path) == ["a.npy", "b.npy", "data.csv"]


def test_ctrl_c_says_what_was_kept(run, tmp_path, trainings, monkeypatch):
    def interrupt(*_, checkpoint=None, **__):
        if checkpoint:
            (checkpoint / "100").mkdir(parents=True)
        raise KeyboardInterrupt

    monkeypatch.setattr("witness.cli._train._report", interrupt)
    status, _, errors = run(f"{TRAIN} --out m --formula f.py")
    assert status == 130 and "The model is in m. f.py was not written." in errors
    monkeypatch.setattr(witness, "train", interrupt)
    assert "Nothing was kept" in run(f"{TRAIN} --out n")[2]
    assert "The progress is in saved" in run(f"{TRAIN} --out n --checkpoint saved")[2]
    assert names(tmp_path) == ["data.csv", "m", "saved"]


def test_the_compile_cache_heals_and_drops_its_oldest_entries(python, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    script = """
from witness.cli._cache import compiled_programs_kept
with compiled_programs_kept():
    import jax
    jax.jit(lambda x: x + 1)(1.0)
"""
    python("-c", script)
    (entry,) = (tmp_path / "jaxkan-witness").glob("*lambda*")
    os.truncate(entry, 20)
    (old := Path(entry.parent, "old-cache")).touch()
    os.truncate(old, _cache.MAX_BYTES)
    os.utime(old, (time.time() - 1e6,) * 2)
    assert "Warning" not in python("-c", script)
    assert entry.stat().st_size > 20 and not old.exists()
