"""Chooses how to evaluate a layer, once the platform that it is lowered for is known."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkan._arrays import Array, in_one_piece, vary_alike
from jaxkan._kernels import cpu, deferred, gpu, memory, routes
from jaxkan._kernels.deferred import Target
from jaxkan._kernels.settings import FUSED_JAX, Settings, Shape

Evaluate = Callable[[Array, Array, Array, Settings], Array]

# The kinds of device on which "auto" takes the fused kernels. Add one once `make gpu` has passed there and
# has shown them to be faster.
FUSED_DEVICES: frozenset[str] = frozenset()
# The smallest chunk.
_FEWEST_ROWS = 16
# The fused kernels fill each member of a `vmap` up to whole tiles of rows, and CUDA limits their number.
_FEWEST_MEMBER_ROWS, _MOST_MEMBERS = 128, 65_535


def evaluate(weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """The sum of the edges into each output, on any platform and under any transformation."""
    # A caller's `jax.default_matmul_precision` block may have ended by the time that the layer is traced.
    default = jax.config.values["jax_default_matmul_precision"]
    settings = dataclasses.replace(settings, precision=settings.precision or default)
    dtype = jnp.result_type(weight, x)
    arrays = [jnp.asarray(a, dtype) for a in (weight, jax.lax.stop_gradient(knots), x)]
    if settings.implementation == "fused":
        if dtype != jnp.float32:
            raise ValueError(
                f"implementation='fused' is for float32 parameters, but these are {dtype}: use 'auto'."
            )
        if _fused().interpreted():
            # The interpreter works by callbacks, which JAX must know of before it lowers a program.
            return _fused().evaluate(*vary_alike(*arrays), settings)
    rows = jax.core.min_dim(x.shape[1], _FEWEST_ROWS)
    least = rows * _dense_scratch(Shape.of(weight, settings)) * dtype.itemsize
    return deferred.by_columns(_Layer(settings, least), len(weight), *arrays)


def _fused() -> Any:
    # Importing Pallas takes a while, and older releases of JAX lack parts of it.
    return importlib.import_module("jaxkan._kernels.fused")


@dataclasses.dataclass(frozen=True)
class _Layer:
    settings: Settings
    least_scratch: int

    def __call__(self, target: Target, weight: Array, knots: Array, x: Array) -> list[Array]:
        if _is_fused(target, x, self.settings.implementation):
            return [_fused().evaluate(weight, knots, x, self.settings)]
        if target.platform == "cpu":
            return [cpu.evaluate(target, weight, knots, x, self.settings)]
        return [_by_xla(target, weight, knots, x, self.settings)]


def _is_fused(target: Target, x: Array, implementation: str) -> bool:
    """Whether to run the Pallas kernels. Raises if they were asked for on a platform that cannot."""
    device = memory.local_device(target.platform)
    if implementation == "fused":
        # With no device, the program is being compiled or exported for another machine.
        if target.platform != "cuda" or (device is not None and device.compute_capability != "9.0"):
            raise ValueError(
                "implementation='fused' needs an NVIDIA Hopper GPU, such as an H100, but this program is for "
                f"{target.platform if device is None else device.device_kind}: pass implementation='auto'. "
                "To check the kernels without one, call the model within Pallas's force_gpu_interpret_mode()."
            )
    elif implementation == "xla" or device is None or device.device_kind not in FUSED_DEVICES:
        return False
    # XLA cannot split a kernel over devices, and the kernels' grids need known sizes.
    if target.partitioned or jax.export.is_symbolic_dim(x.shape[1] * target.members):
        return False
    if target.members > 1 and (x.shape[1] < _FEWEST_MEMBER_ROWS or target.members > _MOST_MEMBERS):
        return False
    return target.first_order and x.dtype == jnp.float32 and jax.__version_info__ >= FUSED_JAX


def _dense_scratch(shape: Shape) -> int:
    """The numbers that the dense route holds for each row: the basis, and its cotangent."""
    return 2 * shape.inputs * shape.features


def _is_reduced(shape: Shape) -> bool:
    """Whether a GPU should take the reduced route. This is reasoned, not measured."""
    # For each input and interval, the dense route moves 12 to 20 bytes, in which time an H100 runs 120 to 200
    # instructions. The reduced route runs 3 or 4 for each coefficient of the interval's polynomials. So it
    # wins up to 32 of those and ties up to 64, where it is taken if the basis would need far more memory.
    coefficients = shape.outputs * (shape.degree + 1)
    return coefficients <= min(max(32, shape.grid // 4), 64)


def _by_xla(target: Target, weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """The layer on an accelerator, in chunks if its scratch memory would pass the budget."""
    shape, batch = Shape.of(weight, settings), x.shape[1]
    # A TPU gathers slowly, and its matmul units take their operands straight from the kernel before.
    on_gpu = target.platform in ("cuda", "rocm") and target.first_order
    if on_gpu and _is_reduced(shape):
        route: Evaluate = gpu.reduced
        # XLA may still store the edges' values, or their polynomials.
        numbers = shape.inputs * shape.outputs * (shape.degree + 1)
    else:
        route = gpu.dense if on_gpu else routes.dense
        numbers = _dense_scratch(shape)
    if jax.export.is_symbolic_dim(batch * target.members):
        return route(weight, knots, x, settings)
    row = numbers * x.dtype.itemsize * target.members
    budget = memory.layer_budget(target.platform)
    # Only half of a layer's scratch lasts from its forward to its backward pass, if the batch goes at once.
    if batch <= max(2 * budget // max(row, 1), _FEWEST_ROWS):
        return route(weight, knots, x, settings)
    most = max(budget // row, _FEWEST_ROWS)
    chunk = in_one_piece(lambda some: route(weight, knots, some, settings))
    return memory.map_chunks(chunk, x, memory.even_chunks(batch, most), target.partitioned, axis=1)
