"""A JAX primitive that traces its function only when the program is lowered, and tells it the target.

While JAX traces a model, it is not yet known which platform will run it, nor which transformations will
follow. `lax.platform_dependent` would trace and differentiate the code of every platform. This primitive
instead records the transformations, and applies them to the one function that the target needs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkan._arrays import Array, usual_promotion, vary_alike
from jaxkan._kernels import memory


class Target(NamedTuple):
    """Where and how a deferred function runs."""

    platform: str  # "cpu", "cuda", "rocm" or "tpu"
    partitioned: bool = False  # whether XLA will split the program over devices
    members: int = 1  # how many copies `vmap` runs at once
    forward_mode: bool = False  # whether a forward derivative is taken of it
    pullbacks: int = 0  # how many reverse derivatives are

    @property
    def first_order(self) -> bool:
        """Whether a `custom_vjp` with a backward pass that has no derivative of its own will do."""
        return not self.forward_mode and self.pullbacks <= 1


class Function(Protocol):
    """What is deferred. It must be hashable."""

    @property
    def least_scratch(self) -> int:
        """The bytes of scratch memory that it needs, however it splits its own work."""

    def __call__(self, target: Target, *args: Array) -> list[Array]: ...


def _of_some(
    function: Callable[..., Any], args: Sequence[Array], chosen: Sequence[int]
) -> Callable[..., Any]:
    """`function` of the arguments at the `chosen` positions, with the others fixed."""

    def partial(*values: Array) -> Any:
        given = dict(zip(chosen, values, strict=True))
        return function(*(given.get(n, arg) for n, arg in enumerate(args)))

    return partial


@dataclasses.dataclass(frozen=True)
class _Derivative:
    function: Function
    moving: tuple[int, ...]  # the arguments that it is taken with respect to

    @property
    def least_scratch(self) -> int:
        return self.function.least_scratch


@dataclasses.dataclass(frozen=True)
class _Tangent(_Derivative):
    """The forward derivative of `function`. Its arguments are followed by the `moving` ones' tangents."""

    def __call__(self, target: Target, *args: Array) -> list[Array]:
        primals, tangents = args[: -len(self.moving)], args[-len(self.moving) :]
        function = functools.partial(self.function, target._replace(forward_mode=True))
        return jax.jvp(
            _of_some(function, primals, self.moving), tuple(primals[n] for n in self.moving), tangents
        )[1]


@dataclasses.dataclass(frozen=True)
class _Pullback(_Derivative):
    """The reverse derivative of `function`. Its `count` arguments are followed by its results' cotangents."""

    count: int

    def __call__(self, target: Target, *args: Array) -> list[Array]:
        primals, cotangents = args[: self.count], list(args[self.count :])
        function = functools.partial(self.function, target._replace(pullbacks=target.pullbacks + 1))
        _, pull = jax.vjp(_of_some(function, primals, self.moving), *(primals[n] for n in self.moving))
        return list(pull(cotangents))


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """`function` under `vmap`. On an accelerator, as many members at a time as the memory allows."""

    function: Function
    axes: tuple[int | None, ...]  # 0 or None for each argument
    size: int

    @property
    def least_scratch(self) -> int:
        return self.function.least_scratch * self.size

    def __call__(self, target: Target, *args: Array) -> list[Array]:
        at_once, needed = self.size, target.members * self.function.least_scratch
        if target.platform != "cpu" and not jax.export.is_symbolic_dim(needed * self.size):
            at_once = min(max(memory.layer_budget(target.platform) // max(needed, 1), 1), self.size)
        function = functools.partial(self.function, target._replace(members=target.members * at_once))
        if at_once == self.size:
            return jax.vmap(function, self.axes)(*args)
        mapped = {n: args[n] for n, axis in enumerate(self.axes) if axis is not None}
        member = _of_some(function, args, list(mapped))
        return jax.lax.map(lambda own: member(*own), list(mapped.values()), batch_size=at_once)


_primitive = Primitive("jaxkan_deferred")
_primitive.multiple_results = True


class _Call(NamedTuple):
    """The primitive's one parameter."""

    function: Function
    shapes: tuple[tuple[int, ...], ...]  # of the results
    # If set, all arguments after this many, and all results, have the batch as their last axis, and no column
    # depends on another. A `vmap` over those then only adds columns.
    shared: int | None

    def bind(self, *args: Array) -> list[Array]:
        return _primitive.bind(*vary_alike(*args), call=self)

    def shared_under(self, moving: Sequence[int]) -> int | None:
        """`shared` for a derivative by the `moving` arguments. That by a shared one mixes the columns."""
        return self.shared if self.shared is not None and min(moving) >= self.shared else None


def by_columns(function: Function, rows: int, *args: Array) -> Array:
    """The one result (rows, batch) of `function(target, *args)`, traced when the target is known.

    The arguments share one floating type. The last is (..., batch), and each of its columns must give one
    column of the result, whatever the others hold.
    """
    return _Call(function, ((rows, args[-1].shape[-1]),), len(args) - 1).bind(*args)[0]


@_primitive.def_abstract_eval
def _result_types(*args: Any, call: _Call) -> list[Any]:
    like = args[0]
    return [like.update(shape=shape, sharding=like.sharding.update(spec=jax.P())) for shape in call.shapes]


_compiled = jax.jit(_primitive.bind, static_argnames="call")


@_primitive.def_impl
def _run(*args: Array, call: _Call) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*args, call=call)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, call: _Call) -> Any:
    moving = tuple(n for n, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    change = _Call(_Tangent(call.function, moving), call.shapes, call.shared_under(moving))
    return call.bind(*primals), change.bind(*primals, *(tangents[n] for n in moving))


def _transpose(cotangents: Sequence[Array], *args: Any, call: _Call) -> list[Array]:
    function, linear = call.function, tuple(n for n, arg in enumerate(args) if ad.is_undefined_primal(arg))
    if isinstance(function, _Tangent) and linear == tuple(range(len(args)))[-len(function.moving) :]:
        pullback, primals = _Pullback(function.function, function.moving, linear[0]), args[: linear[0]]
    else:
        # A linear function's transpose is its reverse derivative at any point.
        pullback = _Pullback(function, linear, len(args))
        primals = tuple(
            jnp.zeros(a.aval.shape, a.aval.dtype) if n in linear else a for n, a in enumerate(args)
        )
    pull = _Call(pullback, tuple(args[n].aval.shape for n in linear), call.shared_under(linear))
    pulled = iter(pull.bind(*primals, *map(ad.instantiate_zeros, cotangents)))
    return [next(pulled) if n in linear else None for n in range(len(args))]


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, call: _Call) -> Any:
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    function, shapes, shared = call
    # If only tangents are mapped, as in `jacfwd`, they do better to share the work on one input.
    if shared is not None and set(axes[:shared]) == {None} and axes[shared] is not None:
        batch = shapes[0][-1]
        wider = _Call(function, tuple((*shape[:-1], size * batch) for shape in shapes), shared)
        columns = (_side_by_side(*pair, size) for pair in zip(args[shared:], axes[shared:], strict=True))
        results = wider.bind(*args[:shared], *columns)
        return [r.reshape(*r.shape[:-1], size, batch) for r in results], [r.ndim - 1 for r in results]
    args = [arg if axis is None else jnp.moveaxis(arg, axis, 0) for arg, axis in zip(args, axes, strict=True)]
    mapped = _Mapped(function, tuple(None if axis is None else 0 for axis in axes), size)
    return _Call(mapped, tuple((size, *shape) for shape in shapes), shared).bind(*args), [0] * len(shapes)


def _side_by_side(array: Array, axis: int | None, size: int) -> Array:
    """The columns of all `size` members along `axis` in one batch. With no axis, each gets a copy."""
    array = jnp.repeat(array[..., None, :], size, -2) if axis is None else jnp.moveaxis(array, axis, -2)
    return jax.lax.collapse(array, array.ndim - 2)


def _lower(platform: str, context: Any, *args: Any, call: _Call) -> Any:
    layout = context.module_context.axis_context
    if mesh := getattr(layout, "mesh", None):  # inside `shard_map`
        partitioned = any(size > 1 for name, size in mesh.shape.items() if name not in layout.manual_axes)
    else:
        partitioned = layout.num_devices > 1
    with usual_promotion():
        function = functools.partial(call.function, Target(platform, partitioned))
        return mlir.lower_fun(function)(context, *args)


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(_primitive, functools.partial(_lower, _platform), _platform)
