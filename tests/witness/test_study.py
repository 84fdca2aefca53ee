"""`witness reproduce`, `train` and `select`."""

import itertools
import json
import re
import runpy

import jax
import numpy as np
import pytest

import jaxkan
import witness
from witness.learning._formulas import threshold_for
from witness.learning._scores import score
from witness.learning._select import classes
from witness.study import _output, _paper


@pytest.fixture(scope="module")
def states():
    return witness.sample(jax.random.key(99), 20_000)


@pytest.mark.slow
def test_the_quick_study_writes_what_it_promises(run, tmp_path, states, monkeypatch):
    status, text, errors = run("reproduce --quick --out out")
    assert (status, errors) == (0, "") and "report.html" in text
    out = tmp_path / "out"
    results = json.loads((out / "results.json").read_text())
    for name, least in {
        "general": 0.9,
        "symmetric": 0.99,
        "general-noisy": 0.83,
        "symmetric-noisy": 0.93,
    }.items():
        saved = witness.load_classifier(out / "models" / f"{name}.safetensors")
        new = witness.sample(jax.random.key(98), 20_000, saved.family, saved.noise)
        accuracy = np.mean(
            (jaxkan.predict(saved.model, new.values(saved.observables))[:, 0] > 0) == new.entangled
        )
        assert accuracy > least and accuracy == pytest.approx(
            results["models"][name]["fresh"]["accuracy"], abs=0.015
        )
    functions = runpy.run_path(out / "formula.py")
    for name, names in {
        "witness": "XY XZ YX YY",
        "witness_yzx": "YZ YX ZY ZZ",
        "witness_zxy": "ZX ZY XZ XX",
    }.items():
        values = dict(zip(names.split(), np.array(states.values(names)).T, strict=True))
        assert np.mean((functions[name](**values) > 0) == states.entangled) > 0.77
    printed = results["witness"]["formula"]["text"]
    assert len(printed) <= 3 * 80 and max(map(float, re.findall(r"[\d.]+", printed))) <= 20
    assert results["models"]["general"]["formula"]["fresh"]["accuracy"] > 0.8
    assert results["witness"]["equation_11"]["as_printed"]["fresh"]["false_positive_rate"] == 1
    assert [sum(counts) for counts in results["rankings"]["coefficients"]["top_counts"].values()] == [
        4 * k for k in range(1, 9)
    ]
    *classifiers, four, diagonal = results["proven"]["calls"]
    assert all(calls["product"] > 0.05 and not calls["proven"] for calls in classifiers)
    assert [four[kind] + diagonal[kind] for kind in ("separable", "product")] == [0, 0]
    assert (len(four["bell"]), len(diagonal["bell"])) == (0, 4) and "proven witness" in text
    proven = runpy.run_path(out / "proven.py")["witness"](*np.array(states.values(_paper.FOUR)).T) > 0
    assert proven[np.array(states.entangled)].mean() == pytest.approx(four["entangled"], abs=0.02)
    report = (out / "report.html").read_text()
    assert report.count("data:image/svg+xml") == 6 and "http" not in report

    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    monkeypatch.setattr(_output, "save_classifier", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
    monkeypatch.setattr(_output, "render", lambda *_: "new")
    formula = type("Formula", (), {"names": _paper.FOUR, "source": lambda *_: ""})()
    monkeypatch.setattr(_output, "_run", lambda *_: (results, dict.fromkeys(_output.MODELS), formula, ""))
    assert run("reproduce --quick --out out")[0] == 130
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


def test_scores_match_scikit_learn():
    from sklearn.metrics import classification_report

    logits, labels = np.random.default_rng(0).normal(size=200), np.arange(200) % 3 == 0
    ours, theirs = score(logits, labels), classification_report(labels, logits > 0, output_dict=True)
    assert ours["accuracy"] == theirs["accuracy"] and ours["false_positive_rate"] == pytest.approx(
        np.mean(logits[~labels] > 0)
    )
    for name, key in (("separable", "False"), ("entangled", "True")):
        assert list(ours[name].values()) == pytest.approx(list(theirs[key].values())[:3])


@pytest.mark.slow
def test_train_keeps_the_column_order_and_meets_the_false_positive_rate(run, tmp_path, states):
    options = "--observables zz,XX,XY --steps 500 --formula f.py --false-positive-rate 0.02"
    assert run(f"train --out new/m.safetensors {options}")[0] == 0
    assert witness.load_classifier(tmp_path / "new/m.safetensors").observables == ("ZZ", "XX", "XY")
    x, entangled = np.array(states.values("ZZ,XX,XY")), np.array(states.entangled)
    assert np.mean((jaxkan.load(tmp_path / "new/m.safetensors")(x)[:, 0] > 0) == entangled) > 0.73
    called = runpy.run_path(tmp_path / "f.py")["witness"](*x.T) > 0
    assert called[~entangled].mean() == pytest.approx(0.02, abs=0.005) and called[entangled].mean() > 0.15
    assert threshold_for(np.arange(100), 0.05) == 94


def test_the_511_subsets_fall_into_25_classes_of_equal_proving_power(states):
    assert len(classes(range(9), range(1, 10))) == 25
    x = np.array(states.correlators)[np.array(states.entangled)][:3000]
    diagonals = [
        [3 * row + column for row, column in enumerate(order)] for order in itertools.permutations(range(3))
    ]
    assert all(len(classes(cells, [3])) == 1 for cells in diagonals)
    shares = [witness.provable(x, [witness.CORRELATORS[n] for n in cells]).mean() for cells in diagonals]
    assert np.allclose(shares, 0.22, atol=0.03)


@pytest.mark.slow
def test_select_prefers_a_row_for_accuracy_and_a_diagonal_for_proof(run):
    status, text, _ = run("select --quick --json --measurements 3 --observables XX,XY,XZ,YY,ZZ,ZI")
    (choice,) = json.loads(text)
    assert (status, choice["for_accuracy"], choice["for_proof"]) == (
        0,
        ["XX", "XY", "XZ"],
        ["XX", "YY", "ZZ"],
    )
    assert choice["accuracy"] == pytest.approx(0.787, abs=0.015) and choice["proved"] == pytest.approx(
        0.22, abs=0.03
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --out m --family werner", "unknown"),
        ("train --out m --widths 8,4,1", "must run from 9"),
        ("train --out m --widths 9,four,1", "write it as"),
        ("train --out m --noise -1", "standard deviation"),
        ("train --out m --observables XI", "is 0 in the general family"),
        ("train --out m --false-positive-rate 0.1", "--formula"),
        ("select --measurements 12", "9 correlators"),
    ],
)
def test_bad_arguments_end_in_a_message(run, arguments, message):
    status, _, errors = run(arguments)
    assert status == 2 and message in errors and "Traceback" not in errors
