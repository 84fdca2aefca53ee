"""`KANLayer` and `KAN`: the Flax NNX modules, and their conversion to and from a `Network`."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike, DTypeLike

from jaxkan import _checks, _sharding
from jaxkan._arrays import Array, cast, namespace, to_host
from jaxkan._kernels import Settings
from jaxkan._model.constraints import Constraint
from jaxkan._model.forward import forward
from jaxkan._model.functions import BASES
from jaxkan._model.initial import Origin, checksum, initial_weight, passes_on
from jaxkan._model.network import Layer, Network, identity_scaling

Width = int | tuple[int, int | Sequence[int]]
Curvature = Literal["convex", "concave"] | None


class Knots(nnx.Variable):
    """A layer's knots. They are not an `nnx.Param`, so no optimiser moves them."""


class Buffer(nnx.Variable):
    """Scales and masks: state that is saved with a model, but not trained."""


def _noise(rngs: nnx.Rngs | None, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Standard normal numbers of this shape, or zeros without `rngs`."""
    if rngs is None:
        return np.zeros(shape, dtype)
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, but is {rngs!r:.40}: pass nnx.Rngs(seed).")
    size = int(np.prod(shape))
    # JAX compiles a program for each size of draw. So small layers all draw one size, and use a part of it.
    noise = jax.random.normal(rngs.params(), (max(size, 1 << 14),), jnp.float32)
    return _concrete(noise)[:size].reshape(shape).astype(dtype)


def _call(network: Network, x: ArrayLike) -> jax.Array:
    x = x if isinstance(x, jax.Array) else _checks.numbers("x", _checks.by_name(network, x))
    _checks.feature_count(x.shape, network.in_features)
    return forward(network.replace(feature_names=None), x)


class KANLayer(nnx.Module):
    """A layer with a learned function on every edge, to use like `nnx.Linear`.

    `y[o] = bias[o] + sum over i of (spline[o, i](x[i]) + weight[o, i, -1] * base(x[i]))`

    Each input has its own knots, at first evenly spread over `grid_range`; `update_grid` moves
    them to the data. Outside its knots a spline continues along its tangent.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        grid: The number of intervals between knots.
        degree: The splines' degree, from 1 to 5.
        rngs: The source of the initial weights; None gives zeros.
        grid_range: The first and the last knot; by default -1 and 1. With `update_grids=False`, `fit`
            keeps knots that were set here.
        use_bias: Whether each output has a bias. If not, `bias` is None.
        kernel_init: A Flax initialiser, in place of our smooth random curves. It is called as for an
            `nnx.Linear` on all features, with the shape (in_features * (grid + degree + 1), out_features).
        base: The base activation: "silu", "relu", "tanh", "linear" or "zero".
        monotone: 1 if every output is to increase with the inputs, -1 if it is to decrease, and 0 for
            neither; or a list with one of those for each input.
        curvature: "convex" or "concave", if every output is to be so. Both constraints hold for any weights
            and all inputs. A constrained edge has no base activation, and its weights are not coefficients.
        dtype: The type of the matmul's operands, such as `jnp.bfloat16`. All else, the output
            included, stays in `param_dtype`.
        param_dtype: `jnp.float32`, or `jnp.float64` with JAX's x64 mode on.
        precision: The matmul's precision. The default gives full float32 on GPUs and TPUs too.
        implementation: "xla" leaves the layer to the compiler. "fused" runs it as Pallas kernels that keep
            the basis on the chip, on a Hopper GPU. "auto" is "xla", except on devices where the kernels have
            been checked and found faster. Model files do not record it.

    Example:
        >>> KANLayer(3, 2, rngs=nnx.Rngs(0))(jnp.ones((10, 3))).shape
        (10, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        grid: int = 5,
        degree: int = 3,
        *,
        rngs: nnx.Rngs | None,
        grid_range: tuple[float, float] | None = None,
        use_bias: bool = True,
        kernel_init: nnx.Initializer | None = None,
        base: str = "silu",
        monotone: int | Sequence[int] = 0,
        curvature: Curvature = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = jax.lax.Precision.HIGHEST,
        implementation: str = "auto",
    ) -> None:
        inputs = _checks.integer("in_features", in_features, 1, _checks.MAX_WIDTH)
        outputs = _checks.integer("out_features", out_features, 1, _checks.MAX_WIDTH)
        _checks.layer_size(inputs, outputs, grid, degree)
        if base not in BASES:
            raise ValueError(f"base must be one of {', '.join(BASES)}, but is {base!r}.")
        low, high = (-1.0, 1.0) if grid_range is None else grid_range
        if not -np.inf < low < high < np.inf:
            raise ValueError(f"grid_range must be (low, high) with low < high, but is {grid_range}.")
        _check_dtype(param_dtype)
        knots = np.tile(np.linspace(low, high, grid + 1, dtype=param_dtype), (inputs, 1))
        features = grid + degree + 1
        if kernel_init is None or rngs is None:
            weight = initial_weight(_noise(rngs, (outputs, inputs, features), param_dtype))
        else:
            kernel = kernel_init(rngs.params(), (inputs * features, outputs), param_dtype)
            weight = kernel.T.reshape(outputs, inputs, features).astype(np.dtype(param_dtype))
        settings = Settings.of(degree, base, dtype, precision, implementation)
        bias, scaling = np.zeros(outputs, param_dtype), identity_scaling(inputs, param_dtype)
        layer = Layer(weight, bias, knots, scaling, settings=settings, use_bias=bool(use_bias))
        layer = layer.replace(constraint=Constraint.of(monotone, curvature, inputs))
        self._assign(layer, Origin(new=True, own_knots=grid_range is not None))

    def _assign(self, layer: Layer, origin: Origin | None = None) -> None:
        """Store the layer's arrays as this module's variables."""
        self.origin = Buffer(_put(_record(layer, origin)))
        # Pruning may fold constants into a layer that has no bias. They are kept, but not trained.
        absent = not layer.use_bias and isinstance(layer.bias, np.ndarray) and not layer.bias.any()
        layer = jax.tree.map(_put, layer)
        self.weight = nnx.Param(layer.weight)
        self.bias = nnx.data(None if absent else (nnx.Param if layer.use_bias else Buffer)(layer.bias))
        self.knots = Knots(layer.knots)
        self.scaling = Buffer(layer.scaling)
        self.mask = nnx.data(None if layer.mask is None else Buffer(layer.mask))
        self.constants = nnx.data(None if layer.constants is None else nnx.Param(layer.constants))
        self.settings, self.products, self.terms = layer.settings, layer.products, layer.terms
        self.use_bias, self.constraint = layer.use_bias, nnx.static(layer.constraint)
        self.feature_names: tuple[str, ...] | None = None

    def _arrays(self) -> Layer:
        """This module's variables as a `Layer`, with no copy."""
        variables = self.weight, self.bias, self.knots, self.scaling, self.mask, self.constants
        weight, bias, knots, scaling, mask, constants = (v if v is None else v.get_value() for v in variables)
        bias = np.zeros(self.weight.shape[:-2], self.weight.dtype) if bias is None else bias
        statics = self.settings, self.products, self.terms, self.use_bias, self.constraint
        return Layer(weight, bias, knots, scaling, mask, constants, *statics)

    @property
    def in_features(self) -> int:
        return self._arrays().shape.inputs

    @property
    def out_features(self) -> int:
        return len(self._arrays().groups)

    @property
    def grid(self) -> int:
        return self._arrays().shape.grid

    @property
    def degree(self) -> int:
        return self.settings.degree

    @property
    def implementation(self) -> str:
        """It can be set, for all layers of a model by `model.set_attributes(implementation="fused")`."""
        return self.settings.implementation

    @implementation.setter
    def implementation(self, value: str) -> None:
        old = self.settings
        self.settings = Settings.of(old.degree, old.base, old.dtype, old.precision, value)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """(..., in_features) to (..., out_features)."""
        return _call(to_network(self), x)


class KAN(nnx.Module):
    """A Kolmogorov-Arnold network: `KANLayer`s in sequence.

    Args:
        widths: The number of nodes in each layer, inputs first. After the inputs a width may be
            `(sums, products)`, where `products` counts product nodes or lists their arities.
        grid: The number of intervals between knots.
        degree: The splines' degree, from 1 to 5.
        rngs: The source of the initial weights; None gives zeros.
        arity: How many sums a product node multiplies, unless its width says otherwise.
        monotone, curvature: As in `KANLayer`, of the whole network as a function of its inputs. With
            either, the later layers increase and have that curvature, and there can be no product nodes.
        **options: `grid_range`, `use_bias`, `kernel_init`, `base`, `dtype`, `param_dtype`, `precision`
            and `implementation`, as in `KANLayer`.

    Example:
        >>> KAN([2, (4, 1), 1], rngs=nnx.Rngs(0))(jnp.ones((7, 10, 2))).shape
        (7, 10, 1)
    """

    def __init__(
        self,
        widths: Sequence[Width],
        grid: int = 5,
        degree: int = 3,
        *,
        rngs: nnx.Rngs | None,
        arity: int = 2,
        monotone: int | Sequence[int] = 0,
        curvature: Curvature = None,
        **options: Any,
    ) -> None:
        if not isinstance(widths, Sequence | np.ndarray) or not 2 <= len(widths) <= _checks.MAX_DEPTH:
            raise ValueError(
                f"widths must list 2 to {_checks.MAX_DEPTH} layers, inputs first, as in [2, 5, 1], "
                f"but is {widths!r:.80}."
            )
        parsed = [_parse_width(f"widths[{n}]", width, arity) for n, width in enumerate(widths)]
        if parsed[0][1]:
            raise ValueError(f"widths[0] counts the inputs and cannot have products, but is {widths[0]!r}.")
        constrained = Constraint.of(monotone, curvature, parsed[0][0]) is not None
        if constrained and any(products for _, products in parsed):
            raise ValueError(
                f"widths is {widths!r:.80}, but a product node is neither monotone nor convex: "
                "leave out the products, or monotone= and curvature=."
            )
        layers = []
        for index, ((plain, before), (sums, products)) in enumerate(itertools.pairwise(parsed)):
            options |= {"monotone": int(constrained) if index else monotone, "curvature": curvature}
            module = KANLayer(plain + len(before), sums + sum(products), grid, degree, rngs=rngs, **options)
            layer = jax.tree.map(_concrete, module._arrays()).replace(products=products)
            if rngs is not None and options.get("kernel_init") is None and not constrained:
                layer = layer.replace(weight=passes_on(layer.weight, products, index, len(parsed) - 1))
            layers.append(layer)
        self._assign(Network.of(layers), Origin(new=True, own_knots=options.get("grid_range") is not None))

    def _assign(self, network: Network, origin: Origin | None = None) -> None:
        self.layers = nnx.List([_layer_module(layer, origin) for layer in network.layers])
        self.scaling = Buffer(_put(network.scaling))
        self.in_features, self.columns = network.in_features, network.columns
        self.feature_names = network.feature_names

    @property
    def out_features(self) -> int:
        return self.layers[-1].out_features

    @property
    def widths(self) -> list[Width]:
        """The widths as the constructor takes them. The first counts the columns that are in use."""
        after: list[Width] = [
            (layer.out_features - len(layer.products), layer.products)
            if layer.products
            else layer.out_features
            for layer in self.layers
        ]
        return [self.layers[0].in_features, *after]

    def __call__(self, x: ArrayLike) -> jax.Array:
        """(..., in_features) to (..., out_features)."""
        return _call(to_network(self), x)


def _concrete(array: Array) -> Array:
    """The array in NumPy, whose operations need no compiling. A tracer is returned as it is."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def _record(layer: Layer, origin: Origin | None) -> Array:
    """The `origin` buffer of a layer: a checksum of its weights, and one of its knots.

    The first is -1 unless the weights are new. The second is -1 also if the user chose the knots. Any later
    change to the arrays, by an optimiser or by hand, makes the checksums differ.
    """
    if origin is None or not origin.new:
        return np.full(2, -1, np.float32)
    layer = jax.tree.map(_concrete, layer)
    weights, knots = checksum(layer.weight, layer.bias, layer.scaling), checksum(layer.knots)
    return namespace(weights, knots).stack([weights, np.float32(-1) if origin.own_knots else knots])


def origin(model: KAN | KANLayer) -> Origin:
    """Whether the model still has its initial weights and default knots, by the checksums of `_record`."""
    network, modules = _sharding.fetch(to_network(model)), model.layers if isinstance(model, KAN) else [model]
    recorded = np.array(_sharding.fetch([module.origin.get_value() for module in modules]))
    if recorded[:, 0].min() < 0 or (network.scaling != identity_scaling(network.out_features, int)).any():
        return Origin(new=False, own_knots=True)
    weights, knots = (recorded == [_record(layer, Origin(True, False)) for layer in network.layers]).all(0)
    return Origin(bool(weights), not (weights and knots))


def update_in_place(layer: KANLayer, knots: np.ndarray, weight: np.ndarray) -> None:
    """Give the layer other knots, and the weights that keep its function. A new layer stays new."""
    moved = cast(layer._arrays().replace(knots=knots, weight=weight), layer.weight.dtype)
    changes = [(layer.knots, moved.knots), (layer.weight, moved.weight)]
    if weight.ndim == 3:  # and so not a stack of layers, which `fit` does not take
        changes.append((layer.origin, _record(moved, origin(layer)._replace(own_knots=True))))
    for variable, array in changes:
        old = variable.get_value()
        # Placed as the old array was, so that a compiled step is not compiled again.
        placement = old.sharding if getattr(old, "committed", False) else None
        variable.set_value(jax.device_put(array.astype(old.dtype), placement))


def _put(array: Array) -> Array:
    return jax.device_put(array) if isinstance(array, np.ndarray) else array


def _check_dtype(dtype: DTypeLike) -> None:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(
            f"param_dtype must be float32 or float64, but is {np.dtype(dtype)}: for bfloat16 pass dtype=."
        )
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            "This model is float64, but JAX's x64 mode is off: "
            "call jax.config.update('jax_enable_x64', True) first."
        )


def _parse_width(name: str, width: object, arity: int) -> tuple[int, tuple[int, ...]]:
    """One entry of `widths`, as the number of sum nodes and the arity of each product node."""
    if not isinstance(width, tuple | list) or len(width) != 2:
        return _checks.integer(name, width, 1, _checks.MAX_WIDTH), ()
    sums, products = width
    if not isinstance(products, tuple | list):
        products = [arity] * _checks.integer(f"The product count of {name}", products, 0, _checks.MAX_WIDTH)
    arities = tuple(_checks.integer(f"An arity of {name}", n, 2, _checks.MAX_WIDTH) for n in products)
    return _checks.integer(f"The sum count of {name}", sums, 0 if arities else 1, _checks.MAX_WIDTH), arities


def _layer_module(layer: Layer, origin: Origin | None) -> KANLayer:
    module = KANLayer(1, 1, rngs=None)
    module._assign(layer, origin)
    return module


def to_network(model: KAN | KANLayer) -> Network:
    """The model as a `Network` that shares its arrays."""
    if isinstance(model, KANLayer):
        return Network.of([model._arrays()]).replace(feature_names=model.feature_names)
    if not isinstance(model, KAN):
        raise TypeError(f"model must be a jaxkan.KAN or KANLayer, but is a {type(model).__name__}.")
    layers = tuple(layer._arrays() for layer in model.layers)
    return Network(layers, model.scaling.get_value(), model.in_features, model.columns, model.feature_names)


def to_model(network: Network, dtype: DTypeLike, origin: Origin | None = None) -> KAN:
    """A `KAN` with the network's arrays as `dtype`, on the default device. By default it is not new."""
    _check_dtype(dtype)
    model = KAN([1, 1], rngs=None)
    model._assign(cast(network, dtype), origin)
    return model


Model = TypeVar("Model", KAN, KANLayer)


def unconstrained(model: Model) -> Model:
    """A copy of the model with the same function, whose edges are no longer held monotone or convex.

    `to_formula`, `fix_edge`, `solve` and `optimizer="lm"` need this, since they cannot keep a constraint.
    """
    network = to_network(model)
    layers = (one.replace(weight=one.live_weight, constraint=None) for one in to_host(network).layers)
    plain = to_model(network.replace(layers=tuple(layers)), network.dtype)
    return only_layer(plain) if isinstance(model, KANLayer) else plain


def only_layer(model: KAN) -> KANLayer:
    """The layer of a one-layer `KAN`, with that model's column names."""
    model.layers[0].feature_names = model.feature_names
    return model.layers[0]
