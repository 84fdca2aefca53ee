"""What `witness check --model` says of product states."""

import json

import numpy as np
import pytest

import jaxkan
import witness
from witness.quantum._pauli import SINGLE, to_paulis
from witness.quantum._products import product_misfit


@pytest.mark.parametrize("names", ["XX,XY,XZ", "XY,XZ,YX,YY", "XX,YY,ZZ,ZI", ",".join(witness.OBSERVABLES)])
def test_every_product_state_is_fitted_and_a_bell_state_only_on_one_row(names):
    rng = np.random.default_rng(1)
    vectors = rng.normal(size=(2, 300, 3)) ** 3
    vectors *= np.minimum(2 * rng.random((2, 300, 1)), 1) / np.linalg.norm(vectors, axis=-1, keepdims=True)
    qubits = (SINGLE["I"] + np.tensordot(vectors, [SINGLE[axis] for axis in "XYZ"], 1)) / 2
    bell = np.outer([1, 0, 0, 1j], [1, 0, 0, -1j]) / 2
    values = to_paulis([*map(np.kron, *qubits), bell])[:, witness.columns(names)]
    if names.startswith("XX,YY"):
        values[-1] = 1, -1, 1, 0
    misfit = product_misfit(values, names.split(","))
    assert misfit[:-1].max() < 0.02 and (misfit[-1] > 0.2) == (names != "XX,XY,XZ")


def test_a_model_never_calls_a_product_state_entangled(run, tmp_path):
    always = jaxkan.KAN([2, 1], rngs=None)
    always.layers[0].bias[...] += 9
    witness.save_classifier(always, tmp_path / "m.safetensors", observables="XX,ZZ")
    data = "XX,ZZ,shots\n0,1,1000\n0.5,0.5,1000\n0.52,0.51,1000\n0.9,0.9,1000\n"
    *products, bell = json.loads(run("check data.csv --json --model m.safetensors", data)[1])
    for state in products:
        assert state["model"]["probability"] is None and "product state" in state["model"]["text"]
    assert bell["model"]["probability"] > 0.99 and "general family" in bell["model"]["text"]
