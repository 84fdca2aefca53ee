import json
import os
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

import witness
from witness.proofs._picture import draw

BELL = "observable,value,shots\nXX,0.9,1000\nZZ,0.8,1000\n"
SWEEP = "name,XX,YY,ZZ\n$a$ [bold,0.9,-0.9,0.9\nb,0.1,0.1,0.1\nc,1,1,1\n"


def test_one_state(run, tmp_path):
    assert (
        run("check data.csv --plot matrix.pdf --shots 99", "0.5,0,0,0.4\n0,0,0,0\n0,0,0,0\n0.4,0,0,0.5")[0]
        == 0
    )
    status, text, _ = run("check data.csv --plot pictures/one.png")
    assert status == 0
    assert text.startswith("entangled") and "99% confidence" in text and "-0.5000*XX" in text
    assert (tmp_path / "pictures/one.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads(run("check data.csv --json --confidence 0.9")[1])
    assert (result["status"], result["confidence"]) == ("entangled", 0.9)


def test_a_sweep(run, tmp_path):
    status, text, _ = run("check data.csv --exact --json --plot sweep.svg", SWEEP)
    assert status == 0
    assert [state["status"] for state in json.loads(text)] == ["entangled", "undecided", "inconsistent"]
    assert "name=$a$ [bold" in (tmp_path / "sweep.svg").read_text()
    assert "1 entangled, 1 undecided, 1 inconsistent" in run("check data.csv --exact", SWEEP)[1]
    assert "entangled if every value is right to 0.567" in run("check data.csv", SWEEP)[1]


def test_the_json_holds_every_figure(run):
    result = json.loads(run("check data.csv --json --target 1,0,0,1")[1])
    for name in ("fidelity", "concurrence", "negativity", "chsh"):
        assert 0 < result[name]["low"] < result[name]["estimate"] < result[name]["high"]
    assert result["intervals"]["XX"]["low"] < 0.9 < result["intervals"]["XX"]["high"]
    assert result["target"]["real"] == pytest.approx([0.5**0.5, 0, 0, 0.5**0.5])
    assert (result["state"], result["p_value"]) == (None, 1e-15)
    assert result["version"] == metadata.version("jaxkan-witness")


@pytest.mark.parametrize(
    ("names", "title", "places"),
    [
        (["chip=3, angle=10", "chip=3, angle=-2.5", "chip=4, angle=1e2"], "angle", [10, -2.5, 100]),
        (["0,5 mW", "2 mW"], "State (mW)", [0.5, 2]),
        (["name=a", "name=7"], "State", [0, 1]),
    ],
)
def test_a_sweep_is_drawn_against_its_parameter(names, title, places):
    verdicts = [witness.certify({"XX": 0.9, "ZZ": 0.1 * k}, shots=100) for k in range(len(names))]
    axes = draw(verdicts, names).axes[0]
    assert axes.get_xlabel() == title
    assert axes.lines[1].get_xydata().tolist() == sorted([x, 0.1 * k] for k, x in enumerate(places))


def test_a_plot_replaces_only_its_own_picture(run, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    assert run("check data.csv --plot mine.png")[0] == 2
    assert (tmp_path / "mine.png").read_text() == "mine"
    assert run("check data.csv --plot mine.png --force")[0] == run("check data.csv --plot mine.png")[0] == 0


def test_the_output_says_how_the_file_was_read(run):
    data = "tag,pairs,gate (ms),plate\n" + "".join(
        f"{k},{n},50,7\n"
        for k, n in zip(
            ("HH", "HV", "VH", "VV", "DD", "DA", "AD", "AA"), (9000, 20, 20, 9000) * 2, strict=True
        )
    )
    status, _, errors = run("check data.csv", data)
    assert status == 2 and "'tag', 'pairs', 'gate (ms)', 'plate'" in errors and "--columns" in errors
    text = " ".join(run("check data.csv --columns setting=tag,rate=pairs,time=gate", data)[1].split())
    for part in (
        "entangled",
        "assuming equal detectors",
        "rate from 'pairs'",
        "for 0.05 s",
        "Not used: 'plate'",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check absent.csv", "absent.csv: No such file"),
        ("check data.csv --confidence 99", "confidence is 99"),
        ("check data.csv --plot data.csv", "must end in .png"),
        ("check data.csv --bit-order up", "'up'"),
        ("check data.csv --target ghz", "target is 'ghz'"),
        ("plan absent.npy", "absent.npy: No such file"),
        ("plan werner", "state is 'werner'"),
        ("plan phi+ --power 80", "power is 80"),
        ("plan phi+ --visibility 90", "visibility is 90"),
        ("plan data.csv --settings XX,YY", "(XX ZZ)"),
        ("sample --out data.csv", "data.csv exists"),
        ("sample --out x.txt", ".npy or .csv"),
        ("sample --out x.csv --family werner", "'werner'"),
        ("sample --out x.csv --noise -1", "noise is -1"),
    ],
)
def test_bad_input_ends_in_a_message_and_status_2(run, tmp_path, arguments, message):
    status, text, errors = run(arguments)
    assert (status, text) == (2, "")
    assert message in errors
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


def test_check_needs_no_jax_and_only_names_the_cache(tmp_path):
    (tmp_path / "data.csv").write_text(BELL)
    script = (
        "import atexit, os, sys; from witness.cli import main\n"
        "atexit.register(lambda: print('jax' in sys.modules, os.environ['JAX_COMPILATION_CACHE_DIR']))\n"
        "main()"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX")}
    done = subprocess.run(
        [sys.executable, "-c", script, "check", "data.csv"],
        cwd=tmp_path,
        env={**env, "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.splitlines()[-1] == f"False {tmp_path / 'jaxkan-witness'}"
    assert not (tmp_path / "jaxkan-witness").exists()


def test_sample_writes_the_same_rows_in_both_formats(run, tmp_path, monkeypatch):
    monkeypatch.setattr("witness.cli._sample._CHUNK", 50)
    for name in ("a.npy", "a.csv"):
        assert run(f"sample --out {name} -n 150 --family symmetric --observables zz,XX,XY")[0] == 0
    rows = np.load(tmp_path / "a.npy")
    assert (tmp_path / "a.csv").read_text().startswith("ZZ,XX,XY,entangled\n")
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "a.csv", np.float32, delimiter=",", skiprows=1), rows)
    assert len(np.unique(rows, axis=0)) == 150
    c, a, b, label = rows.T
    np.testing.assert_array_equal(label, 2 * np.hypot(a, b) > 1 + c)


def test_a_model_gives_an_estimate_only_inside_its_family(run, tmp_path):
    from flax import nnx

    import jaxkan

    model = jaxkan.KAN([2, 1], rngs=nnx.Rngs(0))
    witness.save_classifier(model, tmp_path / "m.safetensors", observables="ZZ,XX", family="symmetric")
    data = "XX,YY,ZZ,ZI\n0.9,0.9,-0.85,0.05\n0.3,0.3,0.1,0.5\n0.9,-0.9,0.85,0\n0.9,0.9,,0\n1,1,1,0\n"
    inside, *outside = (
        s["model"] for s in json.loads(run("check data.csv --json --model m.safetensors", data)[1])
    )
    logit = np.asarray(jaxkan.predict(model, np.tile([-0.85, 0.9], (5, 1))))[0, 0]
    assert inside["probability"] == pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-6)
    note = " ".join(run("check data.csv --model m.safetensors", data)[1].split())
    assert "withheld where a product state fits" in note
    for guess, cause in zip(
        outside, ("ZI is 0.5", "(XX - YY)/2", "needs ZZ", "no quantum state"), strict=True
    ):
        assert guess["probability"] is None and cause in guess["text"]
    table = run("check data.csv --model m.safetensors", data)[1].splitlines()[1:6]
    assert ["withheld" in row for row in table] == [False, True, True, True, True]

    jaxkan.save(model, tmp_path / "bare.safetensors")
    assert "which observables" in run("check data.csv --model bare.safetensors")[2]
    assert run("check data.csv --model data.csv")[0] == 2
