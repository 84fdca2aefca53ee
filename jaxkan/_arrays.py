"""Helpers that let one function serve NumPy and JAX arrays alike.

Training and inference run in JAX. Changes to a model, such as moving its grids, run the same
formulas on small NumPy arrays in float64, where nothing has to be compiled.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Array = Any
"""A NumPy or a JAX array."""

# Wraps a function so that `lax.scan` treats it as one operation. Otherwise `scan` hoists the constant
# operands of a select out of the loop, and stores them at their full broadcast size.
in_one_piece = functools.partial(jax.checkpoint, prevent_cse=False)


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any argument is a JAX array, else NumPy."""
    return jnp if any(isinstance(a, jax.Array) for a in arrays) else np


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """A context with JAX's default rank and dtype promotion, in case the caller has made them strict."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def vary_alike(*arrays: Array) -> list[Array]:
    """The arrays, typed inside `shard_map` as varying over every mesh axis that any of them varies over.

    The cast's transpose is the sum over devices that the gradient of shared weights needs.
    """
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [
        jax.lax.pcast(a, axes, to="varying") if axes else a for a, axes in zip(arrays, missing, strict=True)
    ]


def take(table: Array, index: Array) -> Array:
    """`table[..., index]`, for indices known to be in bounds."""
    if namespace(table, index) is np:
        return table[..., index]
    return jnp.asarray(table).at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)


# An array of ones like its argument. On a CPU, XLA cannot tell that they are ones.
_ones = Primitive("jaxkan_ones")
_ones.def_impl(jnp.ones_like)
_ones.def_abstract_eval(lambda like: like)
ad.defjvp(_ones, None)
batching.defvectorized(_ones)
mlir.register_lowering(_ones, mlir.lower_fun(jnp.ones_like, False))
mlir.register_lowering(_ones, mlir.lower_fun(lambda like: (like == like).astype(like.dtype), False), "cpu")


def stored(value: Array, like: Array = None) -> Array:
    """A fusion barrier for XLA's CPU back end: returns `value`, divided by an array of ones.

    XLA recomputes a cheap value inside each kernel that reads it, and on a CPU it looks through
    `optimization_barrier`, but it never recomputes a division. On other platforms the division folds away.
    A tangent needs a primal of its shape as `like`.
    """
    return value if namespace(value) is np else value / _ones.bind(value if like is None else like)


@jax.custom_jvp
def with_stored_gradient(value: Array) -> Array:
    """The identity, with the fusion barrier `stored` on its tangent, so that XLA computes that once."""
    return value


with_stored_gradient.defjvp(lambda primals, tangents: (primals[0], stored(tangents[0], primals[0])))


def to_host(tree: Any) -> Any:
    """The same tree with NumPy leaves, and float64 in place of every floating type."""

    def convert(leaf: Array) -> Array:
        return np.array(leaf, np.float64 if jnp.issubdtype(leaf.dtype, jnp.floating) else None)

    return jax.tree.map(convert, tree)


def cast(tree: Any, dtype: Any) -> Any:
    """The same tree with NumPy leaves, and `dtype` in place of every floating type."""
    return jax.tree.map(
        lambda a: np.asarray(a, dtype if jnp.issubdtype(a.dtype, jnp.floating) else None), tree
    )
