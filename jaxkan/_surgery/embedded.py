"""Moving the knots of the KAN layers inside someone else's NNX module.

Only running the module shows what inputs its layers get. So a copy is run, whose layers send their inputs to
the host through a callback. That works under `jit`, `vmap` and `scan` alike.

A stack of layers under `vmap` or `scan` keeps all its members in one array. So each layer of the copy also
has index arrays, which number the entries of its knots and weights. A transform slices those as it slices the
real arrays, and they then tell the host which member received an input.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental.buffer_callback import buffer_callback
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import Array
from jaxkan._model.modules import KAN, KANLayer, to_network, update_in_place
from jaxkan._model.network import Layer, Network
from jaxkan._surgery.grids import HIDDEN_MARGIN, carry_over, place_knots, representative

# The most rows that are kept from one call of a layer, to bound the host's memory.
_ROWS_A_CALL = 8192
# With `refit=False`, moving one layer's knots changes the inputs of the next, so the module is run again.
# Each pass settles at least one more layer.
_MOST_PASSES = 16


@dataclasses.dataclass
class _Record:
    """The inputs that reached one set of knots. The members of a stack may share theirs."""

    knots_at: np.ndarray  # (in, grid + 1): positions in the flattened knots
    weights_at: dict[int, np.ndarray]  # the same for each member's weights, by their first position
    inputs: list[np.ndarray]  # each (in, rows)


# By a layer's number, then by the first position of its knots. It is global since a module's own
# `jit` keeps the callback that it first traced.
_records: dict[int, dict[int, _Record]] = {}
_lock = threading.Lock()


def _receive(number: int, knots_at: Array, weight_at: Array, z: Array) -> np.ndarray:
    """Note a layer's input. Each `vmap` adds a leading axis to the arrays, of length 1 if not mapped."""
    knots_at, weight_at, z = np.asarray(knots_at), np.asarray(weight_at), np.asarray(z)
    stack = np.broadcast_shapes(knots_at.shape[:-2], weight_at.shape[:-3])
    every = np.broadcast_shapes(stack, z.shape[:-2])
    for member in np.ndindex(stack):
        knots = np.broadcast_to(knots_at, stack + knots_at.shape[-2:])[member].copy()
        weights = np.broadcast_to(weight_at, stack + weight_at.shape[-3:])[member].copy()
        own = tuple(slice(None) if size == 1 else at for at, size in zip(member, stack, strict=True))
        rows = np.broadcast_to(z, every + z.shape[-2:])[own].mT.reshape(-1, len(knots))
        record = _records.setdefault(number, {}).setdefault(knots.flat[0], _Record(knots, {}, []))
        record.weights_at[weights.flat[0]] = weights
        record.inputs.append(representative(rows, _ROWS_A_CALL).T.astype(np.float64))
    return np.zeros(every, z.dtype)


def _to_host(number: int, *arrays: jax.Array) -> jax.Array:
    """Call `_receive` from a program.

    On a CPU, `pure_callback` waits for XLA's threads to copy large arguments while it holds one of those
    threads, which deadlocks on a machine with few cores. So there the buffers are read where they are.
    """

    def read(_: Any, out: Any, *buffers: Any) -> None:
        np.asarray(out)[...] = _receive(number, *(np.asarray(buffer).copy() for buffer in buffers))

    zero, receive = jax.ShapeDtypeStruct((), arrays[-1].dtype), functools.partial(_receive, number)
    return jax.lax.platform_dependent(
        *arrays,
        cpu=buffer_callback(read, zero, vmap_method="expand_dims"),
        default=functools.partial(jax.pure_callback, receive, zero, vmap_method="expand_dims"),
    )


@jax.jit(static_argnums=3)
def _send(network: Network, x: jax.Array, positions: list[Any], numbers: tuple[int, ...]) -> Array:
    """Hand each layer's input to `_receive`. Returns a zero, which has to be used for the calls to run."""
    _, inputs = network.trace(x.reshape(-1, x.shape[-1]).astype(network.dtype))
    return sum(_to_host(number, *at, z) for number, at, z in zip(numbers, positions, inputs, strict=True))


def _reported(model: KAN | KANLayer, x: ArrayLike, outputs: jax.Array) -> jax.Array:
    """Return `outputs` unchanged, but dependent on a callback that sends the layers' inputs to the host."""
    if not outputs.size:
        return outputs
    network = to_network(model)
    layers: Any = model.layers if isinstance(model, KAN) else [model]
    x = x if isinstance(x, jax.Array) else _checks.table(network, x)
    positions = [(layer.knots_at.get_value(), layer.weight_at.get_value()) for layer in layers]
    numbers = tuple(layer.reports_as for layer in layers)
    return outputs + _send(*jax.lax.stop_gradient((network, x)), positions, numbers)


class _ReportingLayer(KANLayer):
    def __call__(self, x: ArrayLike) -> jax.Array:
        return _reported(self, x, super().__call__(x))


class _ReportingKAN(KAN):
    def __call__(self, x: ArrayLike) -> jax.Array:
        return _reported(self, x, super().__call__(x))


@functools.cache
def _reporting(kind: type) -> type:
    """A subclass of `kind` that reports its inputs.

    The reporting class comes after a user's subclass in the method order. So it gets the input after any
    preprocessing in that subclass's `__call__`.
    """
    ours = _ReportingKAN if issubclass(kind, KAN) else _ReportingLayer
    return ours if kind in (KAN, KANLayer) else type(kind)(kind.__name__, (kind, ours), {})


def _found(module: nnx.Module, kinds: type | tuple[type, ...]) -> list[tuple[Any, Any]]:
    """The path and the object of each node of these `kinds` within the module."""
    return [(path, node) for path, node in nnx.iter_graph(module) if isinstance(node, kinds)]


def _reporting_copy(module: nnx.Module) -> nnx.Module:
    """A copy of the module, in which every KAN layer reports its inputs when it is called."""
    # The arrays are copied too, since the module's own `jit` may donate them.
    graph, state = nnx.split(module)
    copy = nnx.merge(graph, jax.tree.map(lambda a: a.copy() if isinstance(a, jax.Array) else a, state))
    for number, (_, layer) in enumerate(_found(copy, KANLayer)):
        layer.reports_as = number
        layer.knots_at, layer.weight_at = (
            type(variable)(jax.numpy.arange(variable.size, dtype=np.int32).reshape(variable.shape))
            for variable in (layer.knots, layer.weight)
        )
    for _, node in _found(copy, (KAN, KANLayer)):
        object.__setattr__(node, "__class__", _reporting(node.__class__))
    return copy


def _knots(z: np.ndarray, grid: int) -> np.ndarray:
    """Knots over the values z (in, n), with room for an input that hardly varies so far.

    Such an input is often a ReLU that has yet to fire. On knots that fitted it closely, one step of an
    optimiser would give its splines a huge slope, which their tangents would carry to its later values.
    """
    low, high = z.min(1, keepdims=True), z.max(1, keepdims=True)
    # Half the span of new knots, unless all of the layer's inputs are on a smaller scale.
    least = min(1.0, (high - low).max() / 2)
    spare = np.maximum(least - (high - low), 0) / 2
    return place_knots(np.hstack([z, low - spare, high + spare]), grid, HIDDEN_MARGIN)


def _moved_without_refit(layer: Layer, knots: np.ndarray) -> Layer:
    """The layer with the same spline coefficients on other knots, so that each curve is rescaled along x.

    The base activation grows with its input, so its weight is scaled to keep its size on the new range.
    """
    old, new = (np.maximum(abs(one).max(1), 2) for one in (layer.knots, knots))
    weight = layer.weight.copy()
    weight[..., -1] *= old / new
    return layer.replace(weight=weight, knots=knots)


def _moved(
    path: Sequence[object], layer: KANLayer, members: list[_Record], refit: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The layer's new knots and weights, with the shapes of its old ones."""
    arrays = layer._arrays()
    knots, weight = np.array(arrays.knots, np.float64), np.array(arrays.weight, np.float64)
    for record in members:
        z, weights_at = np.hstack(record.inputs), np.concatenate(list(record.weights_at.values()))
        if not np.isfinite(z).all():
            name = ".".join(["module", *map(str, path)])
            raise ValueError(f"The input of {name} is not finite on this batch. No grid was changed.")
        old = arrays.replace(knots=knots.flat[record.knots_at], weight=weight.flat[weights_at])
        moved = _knots(z, old.shape.grid)
        new = carry_over(old, moved, z) if refit else _moved_without_refit(old, moved)
        knots.flat[record.knots_at], weight.flat[weights_at] = new.knots, new.weight
    return knots, weight


def _observed(module: nnx.Module, run: Callable[[Any], Any]) -> dict[int, dict[int, _Record]]:
    """Call `run` on a reporting copy of the module, and return the inputs that its layers received."""
    copy = _reporting_copy(module)
    with _lock:
        _records.clear()
        jax.block_until_ready(run(copy))
        records = dict(_records)
        _records.clear()
    if not records:
        raise ValueError(
            "The call reached no KAN layer: pass a batch with rows, and let `forward` run the module "
            "that it is given and return its outputs."
        )
    return records


def update_grids(
    module: nnx.Module,
    /,
    *args: Any,
    forward: Callable[..., Any] | None = None,
    refit: bool = True,
    **kwargs: Any,
) -> None:
    """Move the knots of every KAN layer within `module` to the values that it sees, in place.

    Each spline is refitted, so the module's function stays as close as the new knots allow. Only knots
    and spline weights change, and they keep their shapes, so an optimiser and a compiled step carry on.
    Each member of a stack that `nnx.vmap` or `nnx.scan` runs gets knots of its own. A layer that
    the call does not reach stays as it is. Call this outside `jit`.

    Args:
        module: Any NNX module.
        *args, **kwargs: A typical batch: the module is called as `module(*args, **kwargs)`.
        forward: Is called instead, as `forward(module, *args, **kwargs)`. It must run the module that
            it is given, which is a copy, and return the outputs.
        refit: False keeps the spline coefficients and not the function, so each curve is rescaled
            to span its new knots. Use that before training, to start well on inputs of any size.

    Example:
        >>> model = nnx.Sequential(jnp.exp, KANLayer(1, 1, rngs=nnx.Rngs(0)))
        >>> update_grids(model, jnp.linspace(0, 3, 100)[:, None])
        >>> bool(model.layers[1].knots[0, -1] > jnp.exp(3))
        True
    """
    if not isinstance(module, nnx.Module):
        raise TypeError(f"module must be an nnx.Module, but is a {type(module).__name__}.")
    if not (layers := _found(module, KANLayer)):
        raise ValueError(f"This {type(module).__name__} holds no jaxkan.KAN or KANLayer.")
    if len({id(array) for _, layer in layers for array in (layer.knots, layer.weight)}) < 2 * len(layers):
        raise ValueError("Two KAN layers share their weights or knots: use one layer in both places instead.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((nnx.state(module), args, kwargs))):
        raise ValueError("update_grids works on the host: call it between steps, outside jit, vmap and grad.")
    for _ in range(1 if refit else _MOST_PASSES):
        records = _observed(
            module, lambda copy: forward(copy, *args, **kwargs) if forward else copy(*args, **kwargs)
        )
        moved = {n: _moved(*layers[n], list(members.values()), refit) for n, members in records.items()}
        settled = all(
            np.allclose(layers[n][1].knots[...], knots, 0.01, 0.01) for n, (knots, _) in moved.items()
        )
        for n, arrays in moved.items():
            update_in_place(layers[n][1], *arrays)
        if settled:
            break
