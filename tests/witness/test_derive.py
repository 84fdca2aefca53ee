"""`witness derive`, and checks of its proof that share no code with it."""

import functools
import runpy
import types

import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial import ConvexHull

import witness
from witness.convex._formula import Branch, ConvexFormula, Terms
from witness.convex._proof import polytope, proven_threshold
from witness.convex._result import Spread
from witness.learning import _train
from witness.learning._families import read_family

PAULI = dict(zip("IXYZ", [np.eye(2), [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]], strict=True))


def values_of(rho, names):
    return [np.einsum("ij,...ji->...", np.kron(PAULI[a], PAULI[b]), rho).real for a, b in names]


def projector(ket):
    return np.einsum("...i,...j->...ij", ket, np.conj(ket))


def product_states(angles):
    """From each qubit's two angles, (4, ...)."""
    a, b = (np.stack([np.cos(t), np.sin(t) * np.exp(1j * p)], -1) for t, p in (angles[:2], angles[2:]))
    return projector(np.einsum("...i,...j->...ij", a, b).reshape(*a.shape[:-1], 4))


def highest_on_products(function, names):
    starts = np.random.default_rng(0).uniform(0, 2 * np.pi, (4, 20_000))

    def depth(angles):
        return -function(*values_of(product_states(angles), names))

    best = starts.T[np.argsort(depth(starts))[:4]]
    return -min(minimize(depth, start, method="Nelder-Mead").fun for start in best)


class Planes:
    """A convex expression, as affine functions whose maximum is at least it: rows of a constant and a 3x3."""

    def __init__(self, rows):
        self.rows = np.atleast_2d(rows)

    def __add__(self, other):
        rows = other.rows if isinstance(other, Planes) else other * np.eye(1, 10)
        return Planes((self.rows[:, None] + rows).reshape(-1, 10))

    def __rmul__(self, factor):
        assert factor >= 0 or len(self.rows) == 1, "not convex"
        return Planes(factor * self.rows)

    def __neg__(self):
        return -1 * self

    def __sub__(self, other):
        return self + -other

    def __abs__(self):
        return Planes(np.concatenate([self.rows, (-self).rows]))


def dual_bound(text):
    """A second proof, from the printed text alone, which never enumerates states.

    A norm is at most the largest of the planes of a polytope around the unit ball. On separable states, the
    largest value of sum W_ij T_ij over the correlators T is the largest singular value of W.
    """

    def hypot(*legs):
        turns = np.arange(3000 if len(legs) == 2 else 40_000) + 0.5
        angle, z = turns * np.pi * (3 - 5**0.5), (2 * turns / len(turns) - 1) * (len(legs) - 2)
        points = np.c_[np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z][
            :, : len(legs)
        ]
        inradius = -ConvexHull(points).equations[:, -1].max()
        return Planes(points / inradius @ np.concatenate([leg.rows for leg in legs]))

    names = dict(zip(witness.CORRELATORS, map(Planes, np.eye(10)[1:]), strict=True))
    names |= {"hypot": hypot, "max": lambda *parts: Planes(np.concatenate([part.rows for part in parts]))}
    rows = eval(f"({text})", names).rows
    return (rows[:, 0] + np.linalg.norm(rows[:, 1:].reshape(-1, 3, 3), 2, axis=(1, 2))).max()


def test_the_polytope_contains_the_ball_and_little_more():
    vertices = polytope()[:, 1:]
    assert -ConvexHull(vertices).equations[:, -1].max() > 1 - 1e-12
    assert np.linalg.norm(vertices, axis=1).max() < 1.00045


@pytest.mark.parametrize("names", ["XX XY YX YY ZZ", "XX YY ZZ ZI IZ", "XZ YI IY ZX XI"])
def test_the_threshold_of_any_branch_as_printed_is_sound_and_tight(names):
    terms, rng = Terms(tuple(names.split())), np.random.default_rng(len(set(names)))
    weights = np.zeros(terms.size)
    for part, low in zip(terms.parts, (-1, 0.1, 0.1), strict=True):
        weights[rng.choice(np.arange(terms.size)[part], 2, replace=False)] = rng.uniform(low, 1, 2).round(2)
    formula = ConvexFormula(terms, [Branch(weights, threshold := proven_threshold(terms, weights))])
    text = " ".join(formula.lines())
    printed = eval(f"lambda {names.replace(' ', ', ')}: {text}", {"hypot": np.hypot})
    anywhere = rng.normal(size=(100, 5))
    np.testing.assert_allclose(printed(*anywhere.T), formula(anywhere), atol=1e-12)
    assert -0.001 * (1 + threshold) < highest_on_products(printed, terms.observables) < 0
    assert "I" in names or dual_bound(text) < 0


def test_any_formula_prints_as_what_it_computes():
    terms, rng = Terms(("XX", "ZZ", "ZI")), np.random.default_rng(0)
    x = rng.normal(size=(20, 3))
    names = dict(zip(terms.observables, x.T, strict=True)) | {
        "hypot": lambda *legs: np.linalg.norm(legs, axis=0),
        "max": lambda *branches: np.max(np.broadcast_arrays(*branches), 0),
    }
    for _ in range(300):
        # Branches that share most terms, so that some are taken out of the maximum.
        weights = rng.choice((0, 0, 0, 1, 1, 0.5), terms.size) * (rng.random((3, terms.size)) < 0.7)
        weights[:, :3] *= rng.choice((-1, 1), (3, 3))
        branches = [Branch(row, float(rng.choice((1.001, 1.3)))) for row in weights[: rng.integers(1, 4)]]
        formula = ConvexFormula(terms, branches)
        np.testing.assert_allclose(eval(" ".join(formula.lines()), names), formula(x), atol=1e-12)


def test_the_second_proof_rejects_a_threshold_that_is_too_low():
    text = "max(hypot(XX+YY, XY-YX) - ZZ, abs(XZ) + abs(ZX)) - "
    assert dual_bound(text + "0.9999") > 0 > dual_bound(text + "1.0001")


@pytest.mark.slow
def test_the_command_writes_a_proven_witness_that_detects_most_of_what_can_be(run, tmp_path):
    names = ["YY", "XZ", "XY", "YX"]
    status, text, _ = run(f"derive --observables {','.join(names).lower()} --out w.py --latex w.tex")
    source, written = (tmp_path / "w.py").read_text(), runpy.run_path(tmp_path / "w.py")
    formula = source.partition("return (\n")[2].partition("\n    )")[0]
    assert status == 0 and formula.count("\n") < 3 and -0.002 < dual_bound(formula) < 0
    assert (
        "general family" in text
        and "white noise" in source
        and r"\langle" in (tmp_path / "w.tex").read_text()
    )

    states, function = witness.sample(jax.random.key(5), 40_000), written["witness"]
    x = np.array(states.values(names), float)
    detected, provable = function(*x.T) > 0, witness.provable(states.correlators, names)
    assert not (detected & ~provable).any() and detected.sum() > 0.85 * provable.sum()
    assert float(text.partition("It detects ")[2].partition("%")[0]) == pytest.approx(
        200 * detected.mean(), abs=1
    )

    hits = x[detected]
    errors = (
        0.999 * written["margin"](*hits.T)[:, None] * np.random.default_rng(0).choice((-1, 1), hits.shape)
    )
    assert (function(*(hits + errors).T) > 0).all()
    tolerance = float(text.partition("tolerates ")[2].partition("%")[0]) / 100
    assert (function(*((1 - tolerance) * hits).T) > 0).mean() == pytest.approx(0.5, abs=0.04)

    # A product state whose estimate has overshot, a missing value, and percentages.
    assert function(1.05, 0, 0, 0) < 0 and np.isnan(function(1, 1, 1, np.nan))
    with pytest.raises(ValueError, match="from -1 to 1"):
        function(90, 3, 0, 0)


def partly_entangled(key):
    """cos t |00> + sin t |11> with small t, which XX shows to be entangled only beside the marginals."""
    t = np.array(jax.random.uniform(key, (5000,), minval=0.15, maxval=0.6), float)
    return 0.98 * projector(np.c_[np.cos(t), 0 * t, 0 * t, np.sin(t)]) + 0.005 * np.eye(4)


@pytest.mark.slow
def test_a_function_of_a_key_gives_a_witness_that_needs_the_marginals():
    names = ("XX", "ZI", "IZ")
    found = witness.derive(names, states=partly_entangled)
    assert highest_on_products(found, names) < 0 and found.provable is None
    values = values_of(partly_entangled(jax.random.key(77)), names)
    assert (found(*values) > 0).mean() == pytest.approx(found.detected, abs=0.03) and found.detected > 0.7
    exec(found.source(), written := {})
    np.testing.assert_allclose(
        written["margin"](*values), found.margin(values[0], IZ=values[2], ZI=values[1])
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("derive --observables XX,XY,XZ,XI", "first qubit is measured only along X"),
        ("derive --observables XI,YI", "second qubit is not measured"),
        ("derive --observables XZ,ZX --family symmetric", "a separable state gives the same values"),
        ("derive --states products.npy", "All of these states are separable"),
        ("train --states products.npy", "needs both kinds"),
        ("derive --states kets.npy", "np.outer"),
        ("derive --states doubled.npz", "In doubled.npz, rho[0] has trace 2"),
        ("derive --states objects.npy", "Pickled objects are not read"),
        ("derive --states data.csv", "no .npy or .npz file"),
        ("derive --states werner", "neither a file nor a family"),
        ("derive --states kets.npy --family bures", "pass one of them"),
        ("derive --states kets.npy --latex kets.npy --force", "named as an output too"),
        ("derive --latex data.csv", "--force"),
    ],
)
def test_what_cannot_be_derived_ends_in_a_message_and_no_file(run, tmp_path, arguments, message):
    products = product_states(np.random.default_rng(0).uniform(0, 7, (4, 200)))
    np.save("products.npy", products)
    np.save("kets.npy", products[:, 0])
    np.savez("doubled.npz", rho=2 * products, labels=np.zeros(200))
    np.save("objects.npy", np.array([{}]))
    status, _, errors = run(f"{arguments} --out w.py")
    assert status == 2 and message in errors and not (tmp_path / "w.py").exists()


def test_own_states_are_split_without_overlap():
    rho = partly_entangled(jax.random.key(0))[:200]
    for states in (rho, list(rho), lambda key: rho):
        draw = functools.partial(read_family(states).draw, key=None, n=1000)
        parts = [draw(part).values[:, 0] for part in ("training", "validation", "test")]
        np.testing.assert_allclose(
            np.sort(np.concatenate(parts)), np.sort(*values_of(rho, ["XX"])), atol=1e-6
        )


@pytest.mark.slow
def test_train_takes_a_file_of_states(run):
    weights = np.random.default_rng(0).random((200, 1, 1))
    np.save("werner.npy", weights * projector(np.array([0, 1, -1, 0])) / 2 + (1 - weights) * np.eye(4) / 4)
    status, text, _ = run("train --states werner.npy --out m --steps 400 --widths 3,4,1")
    assert status == 0 and "XX YY ZZ" in text and "40 held-out states of the user-supplied family" in text
    model = witness.load_classifier("m").model
    assert (np.array(model(-np.outer([0.1, 0.28, 0.39, 0.9], np.ones(3))))[:, 0] > 0).tolist() == [0, 0, 1, 1]
    outside = run("check data.csv --model m --shots 1000", "XX,YY,ZZ\n0.9,-0.9,0.9\n")[1]
    assert "withheld: XX is 0.900" in outside


def test_the_batch_follows_the_default_device(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device(jax.devices("cpu")[0]):
        assert _train.default_batch() == 512
    monkeypatch.setattr(_train, "_default_device", lambda: types.SimpleNamespace(platform="gpu"))
    assert _train.default_batch() == 8192


@pytest.mark.slow
def test_one_state_in_x64_mode_gives_the_textbook_witness(x64):
    found = witness.derive(states=projector(np.array([1, 0, 0, 1])) / 2)
    assert (found.text(), found.tested_on) == ("XX - YY + ZZ - 1.001", "training")
    np.testing.assert_allclose([found.noise_tolerance.best, found.error_margin.best], 2 / 3, atol=1e-3)


def test_a_share_from_few_states_is_not_stated_as_certain():
    terms, spread = Terms(("XX", "ZZ")), Spread(0.1, 0.2)
    formula = ConvexFormula(terms, [Branch(np.eye(terms.size)[:2].sum(0), 1.001)])
    found = witness.DerivedWitness(formula, "user-supplied", 20, "held-out", 1.0, 1.0, None, spread, spread)
    # With no failure in n trials, Wilson's lower limit is n / (n + z^2).
    assert f"20 held-out states ({20 / (20 + 1.96**2):.1%} to 100.0%, at 95% confidence)" in str(found)
