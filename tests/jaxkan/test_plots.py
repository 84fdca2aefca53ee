import itertools
import types

import matplotlib.pyplot as plt
import numpy as np
import pytest
from flax import nnx

import jaxkan
from jaxkan._expressions.refit import Sample
from jaxkan._expressions.tree import Term, alone, free, total
from tests.jaxkan.trees import as_formula


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def negated(model):
    """The same function of a 2-1-1 model, with its hidden node's sign reversed."""
    model = nnx.clone(model)
    first, second = model.layers
    first.weight[...] *= -1
    first.bias[...] *= -1
    second.scaling[...] *= -1
    return model


def test_the_exponential_rises_and_the_parabola_is_upright_whatever_the_nodes_sign(trained, toy):
    x, y = toy
    np.testing.assert_allclose(jaxkan.predict(negated(trained), x), jaxkan.predict(trained, x), atol=1e-5)
    for model in (trained, negated(trained)):
        formula = jaxkan.to_formula(model, x, y)
        terms = {term.function: term for term in formula.terms}
        assert terms["exp"].a > 0 and terms["x^2"].c > 0
        np.testing.assert_allclose(jaxkan.predict(formula.model, x)[:, 0], y, atol=1e-4)
        for drawn in (model, formula.model):
            collections = jaxkan.plot(drawn, x).axes[0].collections
            (_, parabola), (exponential,) = collections[2].get_segments(), collections[5].get_segments()
            assert parabola[30, 1] < parabola[0, 1] and (np.diff(exponential[:, 1]) > 0).all()
            assert (
                np.corrcoef(jaxkan.plot_edge(drawn, x, (1, 0, 0)).axes[0].lines[0].get_xydata().T)[0, 1] > 0.8
            )


def test_an_edge_is_drawn_in_the_datas_units_with_its_partial_residuals():
    rng = np.random.default_rng(0)
    x = rng.uniform([100, -1], [200, 1], (300, 2))
    y = 50 * np.sin(x[:, 0] / 20) + 30 * x[:, 1] + rng.normal(size=300)
    model = jaxkan.fit(jaxkan.KAN([2, 1], rngs=nnx.Rngs(0)), x, y).model
    ax = jaxkan.plot_edge(model, x, (0, 0, 0), y, names=["$T", "p"]).axes[0]
    edge, (along, curve) = jaxkan.to_bspline(model, (0, 0, 0)), ax.lines[0].get_data()
    np.testing.assert_allclose(curve, edge(along), atol=1e-3)
    expected = np.column_stack([x[:, 0], edge(x[:, 0]) + y - jaxkan.predict(model, x)[:, 0]])
    np.testing.assert_allclose(ax.collections[0].get_offsets(), expected, atol=1e-3)
    assert ax.get_xlabel() == "$T"
    with pytest.raises(ValueError, match="input"):
        jaxkan.plot_edge(model, x, (0, 2, 0))


@pytest.mark.parametrize("widths", [[20, 1], [30, 3, 1]])
@pytest.mark.parametrize("name", ["x{}", "mean radius {}"])
def test_many_labels_stay_apart_legible_and_within_the_picture(widths, name):
    x = np.random.default_rng(0).normal(size=(50, widths[0]))
    names = [name.format(n) for n in range(widths[0])]
    figure = jaxkan.plot(jaxkan.KAN(widths, rngs=nnx.Rngs(0)), x, names=names)
    figure.draw_without_rendering()
    labels = figure.axes[0].texts[-len(names) :]
    boxes = [label.get_window_extent() for label in labels]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes)) and min(b.y0 for b in boxes) >= 0
    # On a page 8 inches wide.
    assert labels[0].get_fontsize() * 8 / figure.get_figwidth() >= 7


def test_the_front_shows_both_errors_the_noise_and_an_exact_formula():
    x = np.linspace(1, 2, 20)[None]
    known = {"names": ["a"], "sample": Sample(x, 2.5 * x[0], np.ones(20))}
    front = [
        as_formula(total(Term(free(3.75))), error=0.7, held_out_error=0.8, **known),
        as_formula(total(alone(0, coefficient=free(2.5))), error=0.0, **known),
    ]
    ax = jaxkan.plot_front(types.SimpleNamespace(front=front, best=front[1], noise=0.01)).axes[0]
    fitted, held_out, noise, best = (line.get_xydata() for line in ax.lines)
    assert fitted[:, 0].tolist() == [1, 3] and held_out[0, 1] == 0.8 and noise[0, 1] == 0.01
    assert best[0, 0] == 3 and ax.get_ylim()[0] < best[0, 1] < 1e-15 and ax.get_title() == "2.5*a"
    with pytest.raises(TypeError, match="discover"):
        jaxkan.plot_front(front[0])
