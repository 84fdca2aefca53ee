"""What the narrow and the wide kernels share: tiling, launching, and the basis from a table of knots."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Literal

from jaxkan._arrays import Array
from jaxkan._kernels.dense import base
from jaxkan._kernels.settings import Settings
from jaxkan._model import splines

Ref = Any
"""A Pallas reference to global or shared memory."""
Place = dict[str, Array]
"""A block's index along each named axis of the grid."""

# Three blocks for each of an H100's 132 multiprocessors, which is about as many as their registers hold.
BLOCKS = 396


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def even_tile(size: int, most: int) -> int:
    """The smallest tile that covers `size` in as few tiles as one of `most` would."""
    return tiles(size, tiles(size, most))


def share(count: int, blocks: int) -> int:
    """How many of `count` steps of a loop one block takes, when other axes already give `blocks` blocks.

    Sharing out a sum costs a pass over the partial sums, so it stops once every multiprocessor has a block.
    """
    return even_tile(count, max(3 * count * blocks // BLOCKS, 1))


def steps_of(block: Array, own: int, count: int) -> tuple[Array, Array]:
    """The first of a block's `own` steps, and the one after its last. The last block may have fewer."""
    return block * own, jnp.minimum((block + 1) * own, count)


def slab_size(steps: int, blocks: int) -> int:
    """How many `steps` of a sum over rows one block takes, to fill the GPU. The last may take fewer."""
    # A block ends by writing its sums, which a few steps would not pay for.
    return even_tile(steps, max(steps * blocks // BLOCKS, 8))


def divide(n: Array, size: int) -> tuple[Array, Array]:
    """`divmod` for n of 0 or more."""
    return jax.lax.div(n, np.int32(size)), jax.lax.rem(n, np.int32(size))


def padded(array: Array, *multiples: int) -> Array:
    """The array with zeros appended, up to a multiple along each axis."""
    return jnp.pad(
        array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)]
    )


def launch(body: Callable[..., None], grid: dict[str, int], shape: tuple[int, ...], *scratch: Any) -> Any:
    """A kernel with one float32 result. `body` takes its block's place, and then its references."""

    def placed(*refs: Ref) -> None:
        # CUDA allows only 65,535 blocks along any axis but the first, so all axes share that one.
        rest, place = jax.lax.axis_index("block"), {}
        for name, size in reversed(grid.items()):
            rest, place[name] = divide(rest, size)
        body(place, *refs)

    return plgpu.kernel(
        placed,
        out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
        scratch_types=scratch,
        grid=(math.prod(grid.values()),),
        grid_names=("block",),
        # With layouts written out and not inferred, the kernels compile three times as fast.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        kernel_name=body.__name__,
    )


def activation(x: Array, settings: Settings, order: int) -> Array:
    """The base activation's derivative of this order.

    Autodiff adds with a primitive of its own, which Mosaic GPU lacks. So its program is run with plain sums.
    """
    program = jax.make_jaxpr(lambda x: base(x, settings, order))(x).jaxpr
    values = {program.invars[0]: x}

    def read(atom: Any) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for step in program.eqns:
        operation = jax.lax.add if step.primitive.name == "add_any" else step.primitive.bind
        [result] = step.outvars
        values[result] = operation(*map(read, step.invars), **step.params)
    return read(program.outvars[0])


def knot_table(knots: Array, degree: int, functions: int) -> Array:
    """(in, degree + 1, length): the knots of that many B-splines, then their reciprocal gaps of each width.

    Functions past the end of the basis lie on the repeated last knot, and so are zero.
    """
    t, reciprocals = splines.knot_table(knots, degree, functions + degree + 1)
    return jnp.concatenate([t[:, None], reciprocals], axis=1)


class Window:
    """The part of the knot table that `count` neighbouring B-splines need, loaded into registers.

    `load(row, column)` reads the table for the inputs at hand, and `columns` is its length.
    """

    def __init__(
        self, load: Callable[[int, Any], Array], columns: int, first: Any, count: int, degree: int
    ) -> None:
        size, self.degree = count + degree + 1, degree
        self.ends = load(0, 0), load(0, columns - 1)
        self.knots = [load(0, first + m) for m in range(size)]
        self.reciprocals = [[load(1 + p, first + m) for m in range(size - 1 - p)] for p in range(degree)]

    def __call__(self, x: Array, order: int) -> list[Array]:
        """Each B-spline's derivative of this order at x."""

        def reciprocal(p: int, m: int) -> Array:
            return self.reciprocals[p][m] if p < self.degree else 1

        at = splines.point(x, *self.ends, self.degree, order)
        return splines.bsplines(at, self.knots, reciprocal, self.degree, order)
