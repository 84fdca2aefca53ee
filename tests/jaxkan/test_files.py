"""Model files and pykan checkpoints."""

import json
import os
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jaxkan
from jaxkan._arrays import cast
from jaxkan._interop import files

DATA = Path(__file__).parent / "data"
PYKAN = json.loads((DATA / "pykan/expected.json").read_text())


def test_saving_keeps_outputs_bit_for_bit(trained, toy, tmp_path):
    x, path = toy[0], tmp_path / "model.safetensors"
    pruned = jaxkan.prune(jaxkan.KAN([2, (2, 1), 2], rngs=nnx.Rngs(0)), x, 0.3)
    snapped, layer = jaxkan.to_formula(trained, *toy).model, jaxkan.KANLayer(2, 1, rngs=nnx.Rngs(0))
    for model in (pruned, jaxkan.refine(trained, x, 13), snapped, layer):
        jaxkan.save(model, path, metadata={"note": "é"})
        loaded = jaxkan.load(path)
        assert type(loaded) is type(model)
        np.testing.assert_array_equal(loaded(x), model(x))
    assert jaxkan.read_metadata(path) == {"note": "é"} and list(tmp_path.iterdir()) == [path]


def test_a_file_of_format_1_opens(x64):
    path = DATA / "format-1.safetensors"
    stored, model = jaxkan.read_metadata(path), jaxkan.load(path)
    # The first output is 5.8 times a difference of terms near 33, so each float32 rounding moves it by
    # 2e-5, and processors round differently. In float64 only the stored outputs' own error is left.
    nnx.update(model, cast(nnx.state(model), np.float64))
    error = abs(model(stored["x"]) - np.array(stored["y"]))
    np.testing.assert_array_less(error.max(0), [1e-4, 1e-6])


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda a: a * np.nan, "not a finite"), (lambda a: a.astype("float16"), "float16")],
)
def test_a_model_that_would_not_open_is_not_saved(tmp_path, change, message):
    model, path = jaxkan.KAN([2, 1], rngs=nnx.Rngs(0)), tmp_path / "model"
    jaxkan.save(model, path)
    before = path.read_bytes()
    model.layers[0].weight = nnx.Param(change(model.layers[0].weight[...]))
    with pytest.raises(ValueError, match=f"cannot be saved.*{message}"):
        jaxkan.save(model, path)
    assert path.read_bytes() == before


def test_a_file_of_format_2_opens():
    path = DATA / "format-2.safetensors"
    stored, model = jaxkan.read_metadata(path), jaxkan.load(path)
    np.testing.assert_allclose(model(stored["x"]), stored["y"], atol=1e-5)
    assert model.feature_names == ("mass", "speed") and model.layers[0].bias is None


def test_a_save_clears_the_draft_of_a_killed_one_but_not_of_a_live_one(trained, tmp_path):
    dead, live, other = (tmp_path / f".model[1].{name}.part" for name in ("0123abcd", "4567abcd", "mine"))
    for path in (dead, other):
        path.write_bytes(b"half")
    with files.locked(live):
        jaxkan.save(trained, tmp_path / "model[1]")
    assert set(tmp_path.iterdir()) == {live, other, tmp_path / "model[1]"}


def test_a_failed_save_leaves_the_old_file(trained, tmp_path, monkeypatch):
    (path := tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        jaxkan.save(trained, path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_truncated_foreign_and_newer_files_say_so(tmp_path):
    good, path = (DATA / "format-1.safetensors").read_bytes(), tmp_path / "model"
    cases = {
        good[:-9]: "truncated",
        pickle.dumps({}): "not a jaxkan model",
        safetensors.numpy.save({"a": np.ones(1)}): "not a jaxkan model",
        good.replace(b'version\\": 1', b'version\\": 9'): "newer",
    }
    for content, message in cases.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            jaxkan.load(path)


@pytest.mark.parametrize("name", PYKAN)
def test_pykan_checkpoints_give_pykans_outputs_outside_the_grid_too(name):
    x, y = PYKAN[name].values()
    np.testing.assert_allclose(jaxkan.from_pykan(DATA / "pykan" / name)(x), y, rtol=1e-5, atol=1e-5)


def test_an_imported_model_trains_on(toy):
    x = np.column_stack([toy[0], toy[0][::-1, 0]])
    result = jaxkan.fit(jaxkan.from_pykan(DATA / "pykan/trained"), x, toy[1], grids=(10,), epochs=24)
    assert result.history["loss"][-1] < 1e-4 * toy[1].var()


def test_nothing_in_a_checkpoint_is_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    config = (DATA / "pykan/trained_config.yml").read_text()
    (tmp_path / "a_config.yml").write_text(
        f"{config}extra: !!python/object/apply:os.mkdir ['{tmp_path}/made']\n"
    )
    with zipfile.ZipFile(tmp_path / "a_state", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(Payload(), 2))
    with pytest.raises(ValueError, match="only tensors are read"):
        jaxkan.from_pykan(tmp_path / "a")
    assert not (tmp_path / "made").exists()
    with pytest.raises(FileNotFoundError, match="prefix"):
        jaxkan.from_pykan(tmp_path / "b")


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, kind = rng.randrange(len(content)), rng.random()
        if kind < 0.8:
            content[at] = rng.choice(b'0123456789-.[]{}",e \0\xff') if kind < 0.6 else rng.randrange(256)
        else:
            content[at : at + rng.randrange(9)] = content[rng.randrange(len(content)) :][: rng.randrange(9)]
    return bytes(content)


def test_damaged_files_give_a_model_or_a_clear_error(tmp_path):
    """FUZZ_ROUNDS makes the run longer."""
    rng, outcomes = random.Random(0), set()
    with zipfile.ZipFile(DATA / "pykan/symbolic_state") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for turn in range(int(os.environ.get("FUZZ_ROUNDS", 300))):
        if turn % 3 == 0:
            (tmp_path / "a").write_bytes(damaged((DATA / "format-1.safetensors").read_bytes(), rng))
        else:
            config = Path(shutil.copy(DATA / "pykan/symbolic_config.yml", tmp_path / "a_config.yml"))
            if turn % 3 == 1:
                config.write_bytes(damaged(config.read_bytes(), rng))
            with zipfile.ZipFile(tmp_path / "a_state", "w") as archive:
                for name, content in members.items():
                    archive.writestr(
                        name, damaged(content, rng) if turn % 3 == 2 and ".pkl" in name else content
                    )
        try:
            outcomes.add(type((jaxkan.from_pykan if turn % 3 else jaxkan.load)(tmp_path / "a")))
        except ValueError as error:
            assert str(tmp_path) in str(error)
            outcomes.add(ValueError)
    assert outcomes == {jaxkan.KAN, ValueError}
