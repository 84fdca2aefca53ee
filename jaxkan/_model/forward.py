"""A network's forward pass on rows of any shape, planned for the platform that it is lowered for."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxkan._arrays import Array
from jaxkan._kernels import cpu, memory
from jaxkan._model.network import NODES, Network


@functools.partial(jax.jit, inline=True)
def forward(network: Network, x: Array) -> Array:
    """The network's outputs (..., out) for x (..., in_features), in bounded scratch memory."""
    if (rows := jax.typeof(x).sharding).mesh.explicit_axes:
        # On explicit axes, which `jax.make_mesh` gives by default, JAX cannot type the kernels' gathers.
        like_x = rows.update(spec=jax.P(*rows.spec[: x.ndim - 1]))
        return jax.sharding.auto_axes(_forward, axes=rows.mesh.explicit_axes, out_sharding=like_x)(network, x)
    return _forward(network, x)


def _forward(network: Network, x: Array) -> Array:
    flat = x.reshape(-1, x.shape[-1]).astype(network.dtype)
    shape = (*x.shape[:-1], network.out_features)
    if (batch := flat.shape[0]) == 0:
        return jnp.zeros(shape, network.dtype)
    rows: Any = batch if jax.export.is_symbolic_dim(batch) else cpu_chunk_rows(network, batch)
    if rows == batch or any(layer.settings.implementation == "fused" for layer in network.layers):
        return _by_layer(network, flat).reshape(shape)
    in_cache = functools.partial(_in_cache, rows=rows)
    return jax.lax.platform_dependent(network, flat, cpu=in_cache, default=_by_layer).reshape(shape)


def _by_layer(network: Network, x: Array) -> Array:
    """The whole batch through one layer after another. Each layer makes its own plan."""
    return network.trace(x).outputs


def _in_cache(network: Network, x: Array, rows: int) -> Array:
    """On a CPU: chunks that fit in the cache, each through the whole network."""
    # The backward pass rebuilds each chunk's basis, which is cheaper than reading it from memory.
    keep = jax.checkpoint_policies.save_only_these_names(NODES)
    run = jax.checkpoint(functools.partial(_by_layer, network), prevent_cse=False, policy=keep)
    return memory.map_chunks(run, x, rows, strided=jax.device_count() > 1)


def cpu_chunk_rows(network: Network, batch: int) -> int:
    """How many of `batch` rows go through the network at a time on a CPU."""
    return cpu.chunk_rows([layer.shape for layer in network.layers], batch, network.dtype.itemsize)
