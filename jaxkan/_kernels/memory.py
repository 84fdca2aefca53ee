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
# One layer may use this share of the device, which leaves room for a dozen of them, the data and the weights.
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
    """The bytes of scratch memory that one layer may use on an accelerator of this platform."""
    device = local_device(platform)
    stats = (device and device.memory_stats()) or {}
    return int(_LAYER_SHARE * stats.get("bytes_limit", _ASSUMED_BYTES))


def even_chunks(batch: int, most: int) -> int:
    """The size of about the fewest equal chunks of at most about `most` rows."""
    fewest = -(-batch // most)
    # Chunks that divide the batch need no padded copy of it.
    exact = (batch // n for n in range(fewest, min(3 * fewest // 2, fewest + 64) + 1) if batch % (8 * n) == 0)
    return next(exact, -(-batch // (16 * fewest)) * 16)


def map_chunks(function: Callable[[Array], Array], x: Array, rows: int, strided: bool) -> Array:
    """`function` on `rows` rows of x at a time. The last row is repeated to fill the chunks.

    If `strided`, each chunk takes rows from all over the batch, so that a sharded batch stays sharded.
    """
    batch = len(x)
    if spare := -batch % rows:
        x = jnp.concatenate([x, jnp.repeat(x[-1:], spare, axis=0)])
    if not strided:
        return jax.lax.map(function, x.reshape(-1, rows, x.shape[1])).reshape(len(x), -1)[:batch]
    outputs = jax.lax.map(function, x.reshape(rows, -1, x.shape[1]).swapaxes(0, 1))
    return outputs.swapaxes(0, 1).reshape(len(x), -1)[:batch]
