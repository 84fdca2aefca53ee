"""Composing a snapped network's terms into tidy SymPy expressions.

A network can scale and shift each node at will. Here those freedoms are spent on making constants
1 or 0, so that exp(sin(pi x) + y^2) comes out looking like itself.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy

from jaxkan._model.functions import FUNCTIONS, Function
from jaxkan._model.network import Network

_ONE = sympy.S.One

Sum = dict[Any, float]
"""A linear combination: each SymPy factor's coefficient, with the constant under the factor 1."""


def _combine(*parts: tuple[float, Sum], rounding: float = 1e-13) -> Sum:
    total: Sum = {}
    size: Sum = {}
    for scale, part in parts:
        for factor, coefficient in part.items():
            total[factor] = total.get(factor, 0.0) + scale * coefficient
            size[factor] = size.get(factor, 0.0) + abs(scale * coefficient)
    return {factor: value for factor, value in total.items() if abs(value) > rounding * size[factor]}


def _expression(terms: Sum) -> Any:
    def product(factor: Any, coefficient: float) -> Any:
        unit = abs(abs(coefficient) - 1) < 1e-13
        return (sympy.Integer(round(coefficient)) if unit else sympy.Float(coefficient)) * factor

    return sympy.Add(*(product(factor, coefficient) for factor, coefficient in terms.items()))


def _power(function: Function) -> float | None:
    """p, if `function(k * x) == k**p * function(x)` for positive k."""
    with np.errstate(all="ignore"):
        x = np.array([0.1, 0.23, 0.4])
        powers = np.log2(function(2 * x) / function(x))
    return round(float(powers[0]), 9) if np.ptp(powers) < 1e-9 and function in FUNCTIONS.values() else None


def _apply(function: Function, argument: Sum, rounding: float) -> Sum:
    if function == FUNCTIONS["linear"]:
        return argument
    shift = argument.get(_ONE, 0.0)
    varying = {factor: value for factor, value in argument.items() if factor is not _ONE}
    if not varying:
        return {_ONE: float(function(np.float64(shift)))}
    lead, scale, offset = max(varying.values(), key=abs), 1.0, 0.0
    if function == FUNCTIONS["exp"] and abs(shift) < 30:
        argument, scale = varying, math.exp(shift)
    elif function == FUNCTIONS["sin"]:
        turns, sign = round(shift / math.pi), math.copysign(1, lead)
        argument = _combine((sign, argument), (-sign * math.pi * turns, {_ONE: 1}), rounding=rounding)
        scale = sign * (-1) ** turns
    elif function == FUNCTIONS["log"]:
        argument, offset = _combine((1 / abs(lead), argument)), math.log(abs(lead))
    elif (power := _power(function)) is not None:
        # A function with a domain keeps the sign of its argument. The others are even or odd.
        sign = 1.0 if function.domain else math.copysign(1, lead)
        argument = _combine((sign / abs(lead), argument))
        scale = abs(lead) ** power * float(function(np.float64(sign)))
    inner = _expression(argument)
    # SymPy would search each long argument for identities that fitted constants never meet.
    with sympy.evaluate(len(argument) < 4 or function != FUNCTIONS["sin"]):
        factor = function.formula(sympy, inner)
    return _combine((scale, {factor: 1}), (offset, {_ONE: 1}))


def _product(factors: Sequence[Sum]) -> Sum:
    if len(factors) == 1:
        return factors[0]
    leads = [
        max((v for f, v in terms.items() if f is not _ONE), key=abs, default=terms.get(_ONE, 0.0))
        for terms in factors
    ]
    if not all(leads):
        return {}
    scaled = (_expression(_combine((1 / lead, terms))) for lead, terms in zip(leads, factors, strict=True))
    return {sympy.Mul(*scaled): math.prod(leads)}


def expressions(network: Network, symbols: Sequence[Any], rounding: float = 1e-13) -> tuple[Any, ...]:
    """Each output of a host network that has no splines left.

    A constant that is `rounding` times the numbers that it is the difference of counts as 0.
    """
    nodes: list[Sum] = [{symbols[column]: 1.0} for column in network.columns or range(len(symbols))]
    for layer in network.layers:
        parts: list[list[tuple[float, Sum]]] = [[(bias, {_ONE: 1.0})] for bias in layer.bias.tolist()]
        for n, (i, o, function) in enumerate(layer.terms):
            (a, b, c), (center, gain) = layer.constants[n].tolist(), layer.scaling[:, i].tolist()
            argument = _combine((a * gain, nodes[i]), (b, {_ONE: 1}), (-a * gain * center, {_ONE: 1}))
            if abs(argument.get(_ONE, math.inf)) < rounding * abs(a):
                del argument[_ONE]
            parts[o].append((c, _apply(function, argument, rounding)))
        sums = [_combine(*part, rounding=rounding) for part in parts]
        nodes = [_product([sums[row] for row in group]) for group in layer.groups]
    pairs = zip(nodes, network.scaling.T.tolist(), strict=True)
    return tuple(
        _expression(_combine((spread, node), (offset, {_ONE: 1}), rounding=rounding))
        for node, (offset, spread) in pairs
    )
