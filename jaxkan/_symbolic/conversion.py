"""Converting a network whose edges are all terms into expression trees."""

import math
from collections import Counter

from jaxkan._expressions.definitions import definition
from jaxkan._expressions.simplify import pivot, simplify
from jaxkan._expressions.tree import LOG, ONE, Call, Factor, Number, Sum, Term, alone, free, substitute, total
from jaxkan._model.functions import FUNCTIONS, Function
from jaxkan._model.network import Network
from jaxkan._model.powers import exponent_of
from jaxkan._symbolic.forest import Forest

_ABS, _SIGN = FUNCTIONS["abs"], FUNCTIONS["sign"]


def _affine(tree: Sum, scale: float, shift: float) -> Sum:
    return simplify(total(alone(tree, ONE, free(scale)), Term(free(shift))))


def _unit(tree: Sum, lead: Term, size: float) -> Sum:
    """The sum divided by `size`, which is the size of its term `lead`.

    That term's coefficient becomes exact.
    """
    return Sum(tuple(Term(Number(t.coefficient.value / size, t is not lead), t.factors) for t in tree.terms))


def _applied(function: Function, argument: Sum) -> Sum:
    """`function(argument)` as a tree.

    A built-in power becomes a factor, so that it can combine with others. A user's function stays one call.
    """
    if function in (LOG, _ABS, _SIGN) and argument.terms:
        # The argument's scale is redundant with the constants outside the call, so it is moved there.
        size = abs((lead := pivot(argument)).coefficient.value)
        call = Call(function, _unit(argument, lead, size))
        if function is LOG:
            return total(alone(call), Term(free(math.log(size))))
        return total(alone(call, ONE, free(size if function is _ABS else 1)))
    if (exponent := exponent_of(function)) is not None:
        return total(alone(argument, free(exponent)))
    body = definition(function) if function in FUNCTIONS.values() else None
    return total(alone(Call(function, argument))) if body is None else substitute(body, lambda _: argument)


def written_terms(network: Network) -> int:
    """How many terms the longest output has when each node is written out wherever it is read."""
    counts = [0] * network.layers[0].shape.inputs
    for layer in network.layers:
        counts = [sum(1 + counts[i] for i, o, _ in layer.terms if o in group) for group in layer.groups]
    return max(counts)


def to_forest(network: Network, share: bool = True) -> Forest:
    """The trees of a host network that has no splines.

    With `share`, a hidden node that several terms read becomes one shared part. Otherwise each gets a copy.
    """
    nodes = [total(alone(column)) for column in network.columns or range(network.in_features)]
    parts: list[Sum] = []
    for layer in network.layers:
        for i, uses in Counter(term.input for term in layer.terms).items():
            varying = Sum(tuple(term for term in nodes[i].terms if term.factors))
            factors = [factor for term in varying.terms for factor in term.factors]
            plain = len(factors) < 2 and all(isinstance(base, int) for base, _ in factors)
            if share and uses > 1 and not plain:
                # The terms that read a part have constants for its scale and its offset.
                lead = max(varying.terms, key=lambda term: abs(term.coefficient.value))
                column = alone(network.in_features + len(parts), ONE, free(lead.coefficient.value))
                parts.append(_unit(varying, lead, lead.coefficient.value))
                nodes[i] = total(column, *(term for term in nodes[i].terms if not term.factors))
        sums = [[Term(free(bias))] for bias in layer.bias.tolist()]
        for n, (i, o, function) in enumerate(layer.terms):
            (a, b, c), (center, gain) = layer.constants[n].tolist(), layer.scaling[:, i].tolist()
            argument = _affine(nodes[i], a * gain, b - a * gain * center)
            sums[o] += _applied(function, argument).scaled(free(c)).terms
        products = (Term(ONE, tuple(Factor(total(*sums[row])) for row in group)) for group in layer.groups)
        nodes = [simplify(total(product)) for product in products]
    pairs = zip(nodes, network.scaling.T.tolist(), strict=True)
    return Forest(tuple(parts), tuple(_affine(node, spread, offset) for node, (offset, spread) in pairs))
