"""Edges that are a power with a fitted exponent, `c * (a * u + b) ** p`."""

import math

import numpy as np

from jaxkan._expressions.definitions import definition
from jaxkan._expressions.refit import Sample, refit
from jaxkan._expressions.tree import LOG, ONE, Number, Term, alone, free, slots, terms, total
from jaxkan._model.functions import FUNCTIONS, Function
from jaxkan._model.network import Network
from jaxkan._model.powers import exponent_of, power
from jaxkan._symbolic.curves import Curves, Fit
from jaxkan._symbolic.forest import Forest

# Bounds on the size of an exponent. Below them a power is in effect a logarithm, since (u^p - 1) / p tends to
# log(u). Above them it is in effect an exponential.
_LEAST, _MOST = 0.01, 8.0


def _built_in_exponent(function: Function) -> float | None:
    body = definition(function) if function in FUNCTIONS.values() else None
    base, exponent = body.terms[0].factors[0] if body else (None, ONE)
    return exponent.value if base == 0 else None


def fit_power(curves: Curves, n: int, fits: list[Fit]) -> list[Fit]:
    """Curve n as a power, if it can be one. It starts from the best power or logarithm among its `fits`."""
    starts = []
    for fit in (fit for fit in fits if len(fit.functions) == 1):
        (function,), ((a, b, _),) = fit.functions, fit.constants
        exponent = _LEAST if function is LOG else _built_in_exponent(function)
        if exponent not in (None, 1) and a:
            # A root within the range moves to just outside it.
            starts.append((fit.error, math.copysign(1, a * b), max(abs(b / a), 1.001), exponent))
    if not starts:
        return []
    _, sign, shift, exponent = min(starts)
    bracket = total(alone(0, ONE, Number(sign)), Term(free(shift)))
    sample = Sample(curves.u[n][None], curves.values[n], np.sqrt(curves.weights[n] * len(curves.u[n])))
    fitted = refit(total(alone(bracket, free(exponent), free(1)), Term(free(0))), sample)
    c, shift, exponent, offset = (slot.number.value for slot in slots(fitted.tree))
    if not (fitted.loss < 1 and _LEAST < abs(exponent) < _MOST):
        return []
    return [Fit((power(exponent),), np.array([[sign, shift, c]]), offset, fitted.loss)]


def with_exponents_of(network: Network, forest: Forest) -> Network:
    """The network with each fitted exponent replaced by the nearest one in the trees."""
    known = [p.value for tree in forest.outputs for _, term in terms(tree) for _, p in term.factors]
    built_in = {_built_in_exponent(function): function for function in FUNCTIONS.values()}
    layers = []
    for layer in network.layers:
        found, constants, bias = list(layer.terms), np.copy(layer.constants), layer.bias.copy()
        for n, term in enumerate(layer.terms):
            if (old := exponent_of(term.function)) is not None and known:
                new = known[int(np.argmin(abs(np.array(known) - old)))]
                found[n] = term._replace(function=built_in.get(new) or power(new))
                # The term keeps its value and slope where the standardised input is 0.
                if (b := constants[n, 1]) > 0:
                    bias[term.output] += constants[n, 2] * b**old * (1 - old / new)
                    constants[n, 2] *= old / new * b ** (old - new)
        layers.append(layer.replace(terms=tuple(found), constants=constants, bias=bias) if found else layer)
    return network.replace(layers=tuple(layers))
