"""The fused route: Pallas kernels for Hopper GPUs that build the basis on the chip and never store it.

The backward pass builds it again from x. No kernel uses an atomic operation, so results repeat bit for bit.
"""

import functools
from types import ModuleType

import jax

from jaxkan._arrays import Array, vary_alike
from jaxkan._kernels.fused import common, narrow, wide
from jaxkan._kernels.settings import Settings, Shape


def interpreted() -> bool:
    """Whether the caller is within Pallas's `force_gpu_interpret_mode`, under which kernels have effects."""

    def empty(*_: object) -> None:
        pass

    return bool(jax.make_jaxpr(common.launch(empty, {"block": 1}, (1,)))().effects)


def _kernels(weight: Array, settings: Settings) -> ModuleType:
    shape = Shape.of(weight, settings)
    return narrow if narrow.instructions(shape) <= wide.instructions(shape, settings) else wide


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def evaluate(weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """The sum of the edges into each output, in float32. It can be differentiated once, in reverse mode."""
    return vary_alike(_kernels(weight, settings).value(weight, knots, x, settings), x)[0]


def _backward(settings: Settings, saved: tuple[Array, ...], g: Array) -> tuple[Array, None, Array]:
    kernels = _kernels(saved[0], settings)
    gradients = kernels.weight_gradient(*saved, g, settings), kernels.input_gradient(*saved, g, settings)
    d_weight, d_x, _ = vary_alike(*gradients, g)
    return d_weight, None, d_x


evaluate.defvjp(lambda *args: (evaluate(*args), args[:3]), _backward)
