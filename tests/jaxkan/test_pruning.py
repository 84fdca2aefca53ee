"""What `prune` promises about the outputs."""

import numpy as np
import pytest
from flax import nnx

import jaxkan
from jaxkan._surgery import pruning

X = np.random.default_rng(0).uniform(-1, 1, (400, 20))


def change(model, pruned):
    before = jaxkan.predict(model, X)
    return (np.sqrt(((jaxkan.predict(pruned, X) - before) ** 2).mean(0)) / before.std(0)).max()


def edges(model):
    return sum(int((np.asarray(layer.weight[...]) != 0).any(-1).sum()) for layer in model.layers)


@pytest.mark.parametrize(("widths", "on_host"), [([20, 64, 1], True), ([20, (20, 10), 3], False)])
def test_many_weak_edges_go_only_as_far_as_the_tolerance(widths, on_host, monkeypatch):
    model = jaxkan.KAN(widths, rngs=nnx.Rngs(0))
    monkeypatch.setattr(pruning, "fits_host", lambda *_: on_host)
    default, loose, blind = (
        jaxkan.prune(model, X, **o) for o in ({}, {"tolerance": 0.1}, {"threshold": 0.01})
    )
    assert 0.005 < change(model, default) <= 0.01 and 0.05 < change(model, loose) <= 0.1 < change(
        model, blind
    )
    assert edges(model) > edges(default) > edges(loose) > edges(blind)


def test_inputs_that_are_asked_to_go_do_not_count_against_the_tolerance():
    model = jaxkan.KAN([20, 64, 1], rngs=nnx.Rngs(0))
    least = np.median(jaxkan.attribute(model, X).inputs)
    asked, pruned = jaxkan.prune(model, X, 0, inputs=least), jaxkan.prune(model, X, inputs=least)
    assert pruned.widths[0] == 10 and 0.005 < change(asked, pruned) <= 0.01
    with pytest.raises(ValueError, match="tolerance must be"):
        jaxkan.prune(model, X, tolerance=-1)
