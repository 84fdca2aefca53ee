"""A network as a frozen tree of arrays. Every public function converts its model to this form first.

The same methods serve JAX and NumPy. With JAX arrays they call the tuned kernels. A "host" network has NumPy
arrays in float64, and needs no compiling. Inside a network the batch is the last axis.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from numpy.typing import ArrayLike, DTypeLike

from jaxkan import _kernels
from jaxkan._arrays import Array, namespace, stored, usual_promotion, with_stored_gradient
from jaxkan._model.constraints import Constraint
from jaxkan._model.functions import Function

# The name under which `jax.checkpoint` can keep each layer's nodes for the backward pass.
NODES = "jaxkan_nodes"


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


class Term(NamedTuple):
    """`c * function(a * z + b)`, added to the edge from `input` to `output`."""

    input: int
    output: int
    function: Function


Params = list[tuple[Array, Array, Array]]
"""The trainable arrays: each layer's weight, bias and constants. An absent one is None."""


class Trace(NamedTuple):
    """The result of a forward pass."""

    outputs: Array  # (batch, out)
    inputs: list[Array]  # each layer's standardised input z, (in, batch)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """One layer of a KAN (Liu et al. 2024, "KAN: Kolmogorov-Arnold networks").

        z[i] = (x[i] - center[i]) * gain[i]
        sum[o] = bias[o] + sum over i of (mask[o, i] * weight[o, i] . features(z[i]) + the edge's terms)

    An input's features are its B-splines, and then the base activation. The first sums are nodes as they are.
    The rest are multiplied together, in order, in groups whose sizes are `products`.
    """

    weight: Array  # (sums, in, grid + degree + 1): spline coefficients, then the base activation's
    bias: Array  # (sums,)
    knots: Array  # (in, grid + 1), in units of z
    scaling: Array  # (2, in): center and gain
    mask: Array = None  # (sums, in) of booleans; None when every spline is in use
    constants: Array = None  # (len(terms), 3): a, b and c; None without terms
    settings: _kernels.Settings = _static(_kernels.Settings())  # noqa: RUF009
    products: tuple[int, ...] = _static(())
    terms: tuple[Term, ...] = _static(())
    use_bias: bool = _static(True)  # whether training moves the bias
    # With a constraint, only `live_weight` holds spline coefficients.
    constraint: Constraint | None = _static(None)  # noqa: RUF009

    replace = dataclasses.replace

    @property
    def shape(self) -> _kernels.Shape:
        outputs, inputs, _ = self.weight.shape[-3:]
        return _kernels.Shape(inputs, outputs, self.knots.shape[-1] - 1, self.settings.degree)

    @property
    def groups(self) -> list[range]:
        """For each node, the sums that multiply to give it."""
        sizes = [1] * (self.shape.outputs - sum(self.products)) + list(self.products)
        return [range(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]

    @property
    def splines(self) -> np.ndarray:
        """Which edges have a spline in use, on the host: (sums, in)."""
        return np.ones(self.weight.shape[:2], bool) if self.mask is None else np.asarray(self.mask)

    @property
    def live_weight(self) -> Array:
        """The weights that multiply the features, after any constraint and any mask have been applied."""
        weight = self.weight
        if self.constraint:
            weight = self.constraint.coefficients(weight, self.knots, self.settings.degree)
        return weight if self.mask is None else weight * self.mask[..., None]

    @property
    def unit_weight(self) -> np.ndarray:
        """The weights (in, features) that make an edge the constant 1."""
        count, constraint = self.shape.features, self.constraint
        shaped = constraint.shaped if constraint else np.zeros(self.shape.inputs, bool)
        # B-splines add up to 1, so each gets a weight of 1 and the base activation gets 0. A constrained edge
        # has its constant as its first weight.
        return np.arange(count) < np.where(shaped, 1, count - 1)[:, None]

    def standardize(self, x: Array) -> Array:
        return (x - self.scaling[0][:, None]) * self.scaling[1][:, None]

    def features(self, z: Array) -> Array:
        """Each input's B-splines and base activation: (in, grid + degree + 1, batch)."""
        return _kernels.features(z, self.knots, self.settings)

    def term_arguments(self, z: Array) -> Array:
        """`a * z + b` of each term: (len(terms), batch)."""
        inputs = np.array([term.input for term in self.terms])
        return self.constants[:, :1] * z[inputs] + self.constants[:, 1:2]

    def term_functions(
        self, arguments: Array, apply: Callable[[Function, Array], Array] = Function.clamped
    ) -> Array:
        """Each term's function on its row of `arguments`, with one call for each kind of function."""
        rows: dict[Function, list[int]] = {}
        for n, term in enumerate(self.terms):
            rows.setdefault(term.function, []).append(n)
        values = [apply(kind, arguments[np.array(at)]) for kind, at in rows.items()]
        return namespace(arguments).concatenate(values)[np.argsort(np.concatenate(list(rows.values())))]

    def term_values(self, z: Array) -> Array:
        """`c * function(a * z + b)` of each term: (len(terms), batch)."""
        return self.constants[:, 2:] * self.term_functions(self.term_arguments(z))

    def with_terms(self, edges: Array, terms: Sequence[Term], constants: Sequence[ArrayLike]) -> Self:
        """A host layer with the splines and terms of `edges` removed, and then these terms added.

        `edges` is a boolean mask (sums, in).
        """
        kept = [n for n, term in enumerate(self.terms) if not edges[term.output, term.input]]
        rows = [*(self.constants[n] for n in kept), *constants]
        mask = self.splines & ~edges
        return self.replace(
            weight=self.weight * mask[..., None],
            mask=None if mask.all() else mask,
            terms=(*(self.terms[n] for n in kept), *terms),
            constants=np.array(rows, float) if rows else None,
        )

    @property
    def term_owners(self) -> np.ndarray:
        """Whether each term belongs to each sum: (sums, len(terms))."""
        return np.arange(self.shape.outputs)[:, None] == [term.output for term in self.terms]

    def add_terms(self, values: Array) -> Array:
        """Add up the terms' `values` (len(terms), batch) within each sum: (sums, batch)."""
        return _kernels.contract(self.term_owners.astype(values.dtype), values, _kernels.Settings())

    def edge_values(self, z: np.ndarray) -> np.ndarray:
        """The value of every edge, (sums, in, batch), on the host. That is large, so pass few rows."""
        values = (self.live_weight.transpose(1, 0, 2) @ self.features(z)).transpose(1, 0, 2)
        for term, value in zip(self.terms, self.term_values(z) if self.terms else (), strict=True):
            values[term.output, term.input] += value
        return values

    def sums(self, z: Array, evaluate: _kernels.Evaluate = _kernels.evaluate) -> Array:
        """The sums (sums, batch) for a standardised input z (in, batch).

        `evaluate` runs the splines in JAX.
        """
        if namespace(z, self.weight) is np:
            total = _kernels.contract(self.live_weight, self.features(z), self.settings)
        else:
            total = evaluate(self.live_weight, self.knots, z, self.settings)
        if self.terms:
            total = total + self.add_terms(self.term_values(z))
        return total + self.bias[:, None]

    def nodes(self, sums: Array) -> Array:
        """The layer's output (nodes, batch): the plain sums, followed by the products."""
        if not self.products:
            return sums
        parts = [sums[: (at := len(sums) - sum(self.products))]]
        for arity, run in itertools.groupby(self.products):
            factors = sums[at : (at := at + arity * len(list(run)))].reshape(-1, arity, sums.shape[1])
            parts.append(functools.reduce(operator.mul, (factors[:, n] for n in range(arity))))
        return namespace(sums).concatenate(parts)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    """Layers in sequence on the chosen `columns`, then `offset + spread * node` for each output."""

    layers: tuple[Layer, ...]
    scaling: Array  # (2, out): offset and spread
    in_features: int = _static(0)
    columns: tuple[int, ...] | None = _static(None)  # None takes every column
    feature_names: tuple[str, ...] | None = _static(None)  # of all `in_features` columns

    replace = dataclasses.replace

    @classmethod
    def of(cls, layers: Sequence[Layer]) -> Self:
        """These layers, on every column and with unscaled outputs."""
        scaling = identity_scaling(len(layers[-1].groups), layers[-1].weight.dtype)
        return cls(tuple(layers), scaling, layers[0].shape.inputs)

    @property
    def out_features(self) -> int:
        return self.scaling.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.layers[0].weight.dtype

    @property
    def grid(self) -> int:
        return self.layers[0].shape.grid

    @property
    def constrained(self) -> bool:
        return any(layer.constraint for layer in self.layers)

    def refuse_constraints(self, verb: str) -> None:
        """Raise if the network is constrained. `verb` names the call that cannot keep a constraint."""
        if self.constrained:
            raise ValueError(
                f"{verb} cannot keep the model's monotone= or curvature= constraint: "
                "pass jaxkan.unconstrained(model), which is the same function without it."
            )

    @property
    def params(self) -> Params:
        """The arrays that training moves."""
        return [(one.weight, one.bias if one.use_bias else None, one.constants) for one in self.layers]

    @property
    def size(self) -> int:
        """The number of parameters in use."""
        return sum(
            int(layer.splines.sum()) * layer.shape.features + layer.shape.outputs + 3 * len(layer.terms)
            for layer in self.layers
        )

    def with_params(self, params: Sequence[Sequence[Array]]) -> Self:
        pairs = zip(self.layers, params, strict=True)
        layers = (
            old.replace(weight=w, bias=old.bias if b is None else b, constants=c) for old, (w, b, c) in pairs
        )
        return self.replace(layers=tuple(layers))

    def with_layer(self, index: int, layer: Layer) -> Self:
        return self.replace(layers=(*self.layers[:index], layer, *self.layers[index + 1 :]))

    def enter(self, x: Array) -> Array:
        """Rows (batch, in_features) as the first layer's input."""
        return (x if self.columns is None else x[:, np.array(self.columns)]).T

    def leave(self, nodes: Array) -> Array:
        """The last layer's nodes as rows (batch, out)."""
        return (self.scaling[0][:, None] + self.scaling[1][:, None] * nodes).T

    @usual_promotion()
    def trace(self, x: Array) -> Trace:
        """A forward pass on rows x (batch, in_features), in one piece. It keeps each layer's input."""
        nodes = self.enter(x)
        inputs: list[Array] = []
        for layer in self.layers:
            # The first layer's input is a transpose, which several kernels would each make again.
            inputs.append(layer.standardize(nodes) if inputs else stored(layer.standardize(nodes)))
            nodes = layer.nodes(layer.sums(inputs[-1]))
            if namespace(nodes) is jnp:
                nodes = with_stored_gradient(checkpoint_name(nodes, NODES))
        return Trace(self.leave(nodes), inputs)


def identity_scaling(size: int, dtype: DTypeLike) -> np.ndarray:
    return np.repeat(np.array([[0], [1]], dtype), size, axis=1)
