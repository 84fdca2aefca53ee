"""Bounding scratch memory: a device's budget, and running a batch in chunks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkan._arrays import Array

# What a program that is compiled or exported for an absent device may assume: the memory of a TPU v4.
_ASSUMED_BYTES = 32 << 30
# One layer may keep this share of the device for its backward pass. That leaves room for a dozen of them, the
# data and the weights.
_LAYER_SHARE = 1 / 16


def default_platform() -> str:
    """The platform that new arrays go to, which `jax.default_device` may have changed."""
    return jax.device_put(np.zeros(())).device.platform


@functools.cache
def local_device(platform: str) -> Any:
    """This host's first device of the platform, or None if it has none."""
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None


def layer_budget(platform: str) -> int:
    """The bytes of scratch memory that one layer may keep on an accelerator of this platform."""
    device = local_device(platform)
    stats = (device and device.memory_stats()) or {}
    return int(_LAYER_SHARE * stats.get("bytes_limit", _ASSUMED_BYTES))


def even_chunks(batch: int, most: int) -> int:
    """The size of about the fewest equal chunks of at most about `most` rows."""
    fewest = -(-batch // most)
    # Chunks that divide the batch need no padded copy of it.
    exact = (batch // n for n in range(fewest, min(3 * fewest // 2, fewest + 64) + 1) if batch % (8 * n) == 0)
    return next(exact, -(-batch // (16 * fewest)) * 16)


def map_chunks(
    function: Callable[[Array], Array], x: Array, rows: int, strided: bool, axis: int = 0
) -> Array:
    """`function` on `rows` rows of the matrix x at a time. Its batch is `axis`, and so is the result's.

    The last row is repeated to fill the chunks. If `strided`, each chunk takes rows from all over the batch,
    so that a sharded batch stays sharded.
    """
    batch = x.shape[axis]
    if spare := -batch % rows:
        last = jax.lax.slice_in_dim(x, batch - 1, batch, axis=axis)
        x = jnp.concatenate([x, jnp.repeat(last, spare, axis)], axis)
    split = x.reshape(*x.shape[:axis], *((rows, -1) if strided else (-1, rows)), *x.shape[axis + 1 :])
    outputs = jax.lax.map(function, jnp.moveaxis(split, axis + strided, 0))
    joined = jax.lax.collapse(jnp.moveaxis(outputs, 0, axis + strided), axis, axis + 2)
    return jax.lax.slice_in_dim(joined, 0, batch, axis=axis)
