"""Placing arrays on a mesh of devices. A mesh of None is the one default device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from jaxkan._kernels.memory import default_platform

Tree = TypeVar("Tree")
"""Any JAX pytree of arrays."""

AXIS = "devices"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def along(axis: int | None) -> PartitionSpec:
    """The partition that splits this axis of an array over the devices. None replicates the array."""
    return WHOLE if axis is None else PartitionSpec(*[None] * axis, AXIS)


def platform(mesh: Mesh | None) -> str:
    """The platform, such as "cpu", that a program on this mesh runs on."""
    return default_platform() if mesh is None else mesh.devices.flat[0].platform


def flat_mesh(mesh: Mesh | None) -> Mesh | None:
    """A mesh of the same devices along one automatic axis, ordered by host."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, but is a {type(mesh).__name__}: "
            "pass jax.sharding.Mesh(jax.devices(), ('data',))."
        )
    if 1 < (hosts := len({device.process_index for device in mesh.devices.flat})) < jax.process_count():
        raise ValueError(f"mesh spans {hosts} of {jax.process_count()} hosts: span one, or all of them.")
    return Mesh(np.array(sorted(mesh.devices.flat, key=lambda device: device.process_index)), (AXIS,))


@contextlib.contextmanager
def no_context_mesh() -> Iterator[None]:
    """A context that suspends the caller's `jax.set_mesh`, under which JAX refuses every other mesh."""
    with jax.set_mesh(None):
        yield


def local_mesh(mesh: Mesh | None) -> Mesh | None:
    """This host's part of the mesh."""
    mesh = flat_mesh(mesh)
    return None if mesh is None else mesh.local_mesh


def host_count(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size // len(mesh.local_devices)


def place(tree: Tree, mesh: Mesh | None, spec: Callable[[np.ndarray], PartitionSpec]) -> Tree:
    """Put a tree on the devices, with each leaf partitioned as `spec(leaf)`. Every host passes all of it."""
    if mesh is None:
        return jax.device_put(tree)

    def put(leaf: ArrayLike) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec(array)), array.__getitem__)

    return jax.tree.map(put, tree)


def replicate(tree: Tree, mesh: Mesh | None) -> Tree:
    return place(tree, mesh, lambda _: WHOLE)


def put_rows(rows: np.ndarray, mesh: Mesh | None, axis: int = 0) -> jax.Array:
    """Build a global array that is split along `axis`, from the part that this host holds."""
    if mesh is None:
        return jax.device_put(rows)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, along(axis)), rows)


def fetch(tree: Tree) -> Tree:
    """Copy a tree to NumPy on every host, gathering any array that is split across hosts."""

    def get(leaf: ArrayLike) -> np.ndarray:
        if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            return multihost_utils.process_allgather(leaf, tiled=True)
        return np.asarray(leaf)

    return jax.tree.map(get, tree)


def from_each_host(value: ArrayLike, mesh: Mesh | None) -> np.ndarray:
    """All-gather `value` into (hosts, ...). It is sent as bytes, so 64-bit types survive without x64 mode."""
    array = np.ascontiguousarray(value)
    if host_count(mesh) == 1:
        return array.reshape(1, *np.shape(value))
    gathered = multihost_utils.process_allgather(array.view(np.uint8))
    return np.ascontiguousarray(gathered).view(array.dtype).reshape(-1, *np.shape(value))


def over_rows(function: Callable[..., Any], mesh: Mesh | None, specs: object = WHOLE) -> Callable[..., Any]:
    """Make `function(shared, rows)` data-parallel: each device runs it on its own part of `rows`.

    The results are split along their first axis too. `shared` is replicated, unless `specs` partitions it.
    """
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=(specs, SPLIT), out_specs=SPLIT, check_vma=False)
