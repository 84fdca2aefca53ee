"""Running a network over any number of rows in bounded memory."""

from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxkan import _checks, _sharding
from jaxkan._arrays import cast, to_host
from jaxkan._kernels import memory
from jaxkan._model.forward import cpu_chunk_rows
from jaxkan._model.modules import KAN, KANLayer, to_network
from jaxkan._model.network import Network, Trace

# Enough rows to fill an accelerator, and few enough that copying one block overlaps with computing another.
_MOST_BLOCK_ROWS = 1 << 20


@jax.jit(static_argnums=(2, 3))
def _trace(network: Network, x: jax.Array, hidden: bool, mesh: Mesh | None) -> Trace:
    """`Network.trace` on the devices. The layers' inputs come back as (rows, in), and only if `hidden`."""

    def run(network: Network, x: jax.Array) -> Trace:
        outputs, inputs = network.trace(x)
        return Trace(outputs, [z.T for z in inputs] if hidden else [])

    return _sharding.over_rows(run, mesh)(network, x)


def _block_rows(network: Network, rows: int, mesh: Mesh | None, most: int | None) -> int:
    """How many rows go to the devices at a time."""
    platform = _sharding.platform(mesh)
    if platform == "cpu":
        fits = min(2 * cpu_chunk_rows(network, 1 << 30), 8192)
    else:
        # Each layer bounds its own scratch memory. That leaves their inputs and outputs, for two blocks.
        numbers = 2 * sum(layer.shape.inputs + layer.shape.outputs for layer in network.layers)
        fits = min(memory.layer_budget(platform) // (numbers * network.dtype.itemsize), _MOST_BLOCK_ROWS)
    fits, devices = max(min(fits, most or fits), 1), 1 if mesh is None else mesh.size
    # A power of two, so that inputs of similar lengths share a compiled program.
    return devices * min(1 << fits.bit_length() - 1, 1 << max(-(-rows // devices) - 1, 15).bit_length())


def blocks(
    network: Network, x: np.ndarray, hidden: bool = False, mesh: Mesh | None = None, most: int | None = None
) -> Iterator[Trace]:
    """Run the network on the devices, on consecutive blocks of at most `most` rows.

    Each block's result holds the layers' inputs only if `hidden`.
    """
    size = _block_rows(network, len(x), mesh, most)
    network = _sharding.replicate(network, mesh)

    def start(at: int) -> tuple[int, Trace]:
        block = _checks.finite("x", x[at : at + size], network.dtype, range(at, at + size))
        padded = np.pad(block, ((0, size - len(block)), (0, 0)), mode="edge") if len(block) < size else block
        return len(block), _trace(network, _sharding.put_rows(padded, mesh), hidden, mesh)

    # One block ahead, so that the host's work overlaps with the device's.
    ahead = start(0) if len(x) else None
    for at in range(0, len(x), size):
        assert ahead is not None
        (count, (outputs, inputs)), ahead = ahead, start(at + size) if at + size < len(x) else None
        yield Trace(np.asarray(outputs)[:count], [np.asarray(z)[:count].T for z in inputs])


def fits_host(network: Network, rows: int) -> bool:
    """Whether NumPy would finish this many rows before XLA had compiled a program for them.

    NumPy's time is in proportion to the number of basis values, so that is what is bounded.
    """
    return rows * sum(layer.shape.inputs * layer.shape.features for layer in network.layers) <= 16_000_000


def _traced_blocks(network: Network, x: np.ndarray) -> Iterator[Trace]:
    """`Network.trace` on consecutive blocks of `x`, by whichever of host and device finishes first."""
    if not fits_host(network, len(x)):
        yield from blocks(cast(network, x.dtype), x, hidden=True)
        return
    # NumPy takes half the time on blocks that stay in the cache.
    host, step = to_host(network), max(8192 // max(layer.shape.inputs for layer in network.layers), 256)
    for at in range(0, len(x), step):
        with np.errstate(all="ignore"):
            traced = host.trace(x[at : at + step].astype(np.float64))
        yield traced


def activations(network: Network, x: np.ndarray) -> Trace:
    """`Network.trace` on any number of rows, as NumPy arrays."""
    outputs, inputs = zip(*_traced_blocks(network, x), strict=True)
    return Trace(
        np.concatenate(outputs), [np.concatenate(parts, axis=1) for parts in zip(*inputs, strict=True)]
    )


@_sharding.no_context_mesh()
def predict(model: KAN | KANLayer, x: ArrayLike, *, mesh: Mesh | None = None) -> np.ndarray:
    """The model's outputs for any number of rows, in bounded memory.

    Args:
        model: The model.
        x: (n, in_features): an array, a memory map or a DataFrame. Further leading axes are kept.
        mesh: Devices to share the rows. With several hosts, each predicts its own rows.

    Returns:
        A NumPy array (n, out_features). A classifier's outputs are logits.
    """
    network = to_network(model)
    x = _checks.numbers("x", _checks.by_name(network, x))
    flat = _checks.table(network, x)
    result = np.empty((len(flat), network.out_features), network.dtype)
    at = 0
    for outputs, _ in blocks(network, flat, mesh=_sharding.local_mesh(mesh)):
        result[at : at + len(outputs)] = outputs
        at += len(outputs)
    return result.reshape(*x.shape[:-1], network.out_features) if x.ndim > 2 else result


def outside_grid(model: KAN | KANLayer, x: ArrayLike) -> np.ndarray:
    """Which rows of `x` take a spline outside its knots, in any layer. There the model extrapolates.

    Returns:
        Booleans of shape (n,).
    """
    network = to_network(model)
    ranges = []
    for layer in to_host(network).layers:
        # An input whose edges are all pruned or symbolic has no spline to leave.
        used = layer.splines.any(0)[:, None]
        ranges.append(
            (np.where(used, layer.knots[:, :1], -np.inf), np.where(used, layer.knots[:, -1:], np.inf))
        )
    outside = [
        np.any(
            [((z < low) | (z > high)).any(0) for z, (low, high) in zip(inputs, ranges, strict=True)], axis=0
        )
        for _, inputs in _traced_blocks(network, _checks.rows(network, x))
    ]
    return np.concatenate(outside)
