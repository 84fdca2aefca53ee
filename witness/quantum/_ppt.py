"""The Peres-Horodecki (PPT) check, batched and jittable."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

# Eigenvalues this close to zero count as zero. Rounding moves those of a product state far less.
TOLERANCE = {"float32": 2e-6, "float64": 1e-12}

_SLACK = 1e-4  # Allowed error in the trace and in Hermiticity; neither can change a verdict.
_UNROLLED = 6  # Beyond 6 x 6 the unrolled factorisation compiles too slowly to pay.
_CHUNK = 4096  # Matrices at a time, so that the intermediates stay in a CPU's cache.

# The lower triangle of a batch of Hermitian matrices: (row, column) -> real and imaginary part.
Triangle = dict[tuple[int, int], tuple[jax.Array, jax.Array]]
Dims = tuple[int, int]
_Tree = TypeVar("_Tree")


def partial_transpose(rho: ArrayLike, dims: Dims = (2, 2)) -> jax.Array:
    """Transpose the second subsystem.

    A (x) B becomes A (x) B^T.

    Args:
        rho: Any matrices of shape (..., d, d), with d = dims[0] * dims[1].
        dims: The sizes of the two subsystems. A Qiskit or QuTiP object's own take their place.

    Returns:
        An array of the same shape.
    """
    return _transpose(*_as_matrices(rho, dims))


def min_pt_eigenvalue(rho: ArrayLike, dims: Dims = (2, 2)) -> jax.Array:
    """The smallest eigenvalue of the partial transpose; a negative one means entanglement.

    The error is below 2e-6 in float32, degenerate spectra included. It works under `jit`, `vmap` and `grad`.

    Args:
        rho: Hermitian matrices of trace 1 and shape (..., d, d), with d = dims[0] * dims[1]. They need
            not be positive. Concrete arrays are validated; traced ones cannot be.
        dims: The sizes of the two subsystems. A Qiskit or QuTiP object's own take their place.

    Returns:
        An array of shape (...).

    Example:
        >>> round(float(min_pt_eigenvalue(np.eye(4) / 4)), 5)
        0.25
    """
    return _evaluate(_smallest, *_as_matrices(rho, dims), positive=False)


def is_entangled(rho: ArrayLike, dims: Dims = (2, 2)) -> jax.Array:
    """Whether each state is entangled, by the PPT criterion.

    True when `min_pt_eigenvalue(rho) < -tolerance`, with a tolerance of 2e-6 in float32 and 1e-12 in
    float64, so that rounding never makes a product state entangled.

    Args:
        rho: Density matrices of shape (..., d, d). Concrete arrays are validated; traced ones cannot be.
        dims: (2, 2), (2, 3) or (3, 2). PPT does not decide larger systems, so they are refused. A Qiskit
            or QuTiP object's own take their place.

    Returns:
        A boolean array of shape (...).

    Example:
        >>> bell = np.array([1, 0, 0, 1]) / 2**0.5
        >>> bool(is_entangled(np.outer(bell, bell)))
        True
    """
    matrices, dims = _as_matrices(rho, dims)
    if dims[0] * dims[1] > 6:
        raise ValueError(
            f"dims is {dims}, but PPT decides entanglement only up to 2x3: use min_pt_eigenvalue, "
            "where a negative value proves entanglement and any other value proves nothing."
        )
    return _evaluate(_negative, matrices, dims, positive=True)


def tolerance(dtype: DTypeLike) -> float:
    """The band around zero for a real or complex dtype."""
    return TOLERANCE[jnp.finfo(dtype).dtype.name]


def _as_matrices(rho: Any, dims: Any) -> tuple[jax.Array, Dims]:
    if np.shape(dims) != (2,) or not all(isinstance(d, int | np.integer) and d >= 2 for d in dims):
        raise ValueError(f"dims is {dims!r}, but it must be two integers of at least 2, such as (2, 3).")
    dims = int(dims[0]), int(dims[1])
    if hasattr(rho, "dims") and not hasattr(rho, "coords"):  # An xarray's `dims` are only names.
        # Qiskit has a method, which lists the right factor first. QuTiP lists the rows' and the columns'.
        own = tuple(rho.dims()[::-1] if callable(rho.dims) else rho.dims[0])
        dims = own if len(own) == 2 else dims
    if not isinstance(rho, jax.Array):
        rho = jax.device_put(np.asarray(rho.full() if hasattr(rho, "full") else rho))  # QuTiP has `full`.
    size = dims[0] * dims[1]
    if rho.shape[-2:] != (size, size):
        raise ValueError(
            f"rho has shape {rho.shape}, but dims={dims} needs shape (..., {size}, {size}): "
            "pass density matrices, and set dims to the sizes of the two subsystems."
        )
    if not jnp.issubdtype(rho.dtype, jnp.inexact):
        rho = rho.astype(float)
    if jnp.finfo(rho.dtype).bits < 32:
        raise ValueError(f"rho has dtype {rho.dtype}, which is too coarse: compute it in float32 or float64.")
    return rho, dims


def _evaluate(core: Callable[..., jax.Array], rho: jax.Array, dims: Dims, *, positive: bool) -> jax.Array:
    if isinstance(rho, jax.core.Tracer):
        return core(rho, dims)
    # Only the bisection reads a matrix often enough to gain from a cache, and a sharded batch must stay so.
    chunked = core is _smallest and [device.platform for device in rho.devices()] == ["cpu"]
    result, valid = _checked(core, rho, dims, positive, chunked)
    # Inside someone else's jit even a concrete argument gives a traced result.
    if not isinstance(valid, jax.core.Tracer) and not np.asarray(valid).all():
        index = tuple(int(i) for i in np.argwhere(~np.asarray(valid))[0])
        raise ValueError(f"rho{list(index) or ''} {_fault(np.asarray(rho)[index])}.")
    return result


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4))
def _checked(
    core: Callable[..., jax.Array], rho: jax.Array, dims: Dims, positive: bool, chunked: bool
) -> tuple[jax.Array, jax.Array]:
    """`core(rho, dims)` and whether each matrix is valid, in one compiled program."""

    def both(part: jax.Array) -> tuple[jax.Array, jax.Array]:
        return core(part, dims), _valid(part, positive)

    return _in_chunks(both, rho) if chunked else both(rho)


def _valid(rho: jax.Array, positive: bool) -> jax.Array:
    """Whether each matrix is Hermitian and of trace 1, and if `positive`, has no negative eigenvalue."""
    size = rho.shape[-1]
    if size > _UNROLLED:
        hermitian = jnp.abs(rho - rho.mT.conj()).max((-2, -1)) < _SLACK
        return hermitian & (jnp.abs(jnp.trace(rho, axis1=-2, axis2=-1) - 1) < _SLACK)
    lower = _triangle(rho)
    skew = sum(
        (re - rho[..., j, i].real) ** 2 + (im + rho[..., j, i].imag) ** 2
        for (i, j), (re, im) in lower.items()
    )
    valid = (skew < _SLACK**2) & (jnp.abs(sum(lower[i, i][0] for i in range(size)) - 1) < _SLACK)
    return valid & _above(lower, -tolerance(rho.dtype)) if positive else valid


def _fault(matrix: np.ndarray) -> str:
    """Why `_valid` refused this matrix, for an error message."""
    if not np.isfinite(matrix).all():
        return "holds NaN or infinity: pass finite density matrices"
    if abs(np.trace(matrix).real - 1) >= _SLACK / 2:
        return f"has trace {np.trace(matrix).real:.6g}, but a density matrix has trace 1: divide by the trace"
    if np.linalg.norm(matrix - matrix.conj().T) >= _SLACK / 2:
        return "is not Hermitian: a density matrix equals its conjugate transpose"
    return (
        f"has the eigenvalue {np.linalg.eigvalsh(matrix)[0]:.3g}, but a density matrix has none below "
        f"-{tolerance(matrix.dtype):g}: for measured or rounded data use witness.certify"
    )


def _in_chunks(function: Callable[[jax.Array], _Tree], rho: jax.Array) -> _Tree:
    """Apply a per-matrix function piecewise. The last piece overlaps, so one shape is compiled."""
    flat = rho.reshape(-1, *rho.shape[-2:])
    count = len(flat)
    if count <= _CHUNK:
        return function(rho)

    def step(index: jax.Array, outputs: _Tree) -> _Tree:
        start = jnp.minimum(index * _CHUNK, count - _CHUNK)
        results = function(lax.dynamic_slice_in_dim(flat, start, _CHUNK))
        return jax.tree.map(lambda out, new: lax.dynamic_update_slice(out, new, (start,)), outputs, results)

    empty = jax.tree.map(lambda like: jnp.zeros(count, like.dtype), jax.eval_shape(function, flat[:_CHUNK]))
    outputs = lax.fori_loop(0, -(-count // _CHUNK), step, empty)
    return jax.tree.map(lambda out: out.reshape(rho.shape[:-2]), outputs)


def _transpose(rho: jax.Array, dims: Dims) -> jax.Array:
    return rho.reshape(*rho.shape[:-2], *dims, *dims).swapaxes(-3, -1).reshape(rho.shape)


def _triangle(rho: jax.Array) -> Triangle:
    size = rho.shape[-1]
    return {(i, j): (rho[..., i, j].real, rho[..., i, j].imag) for i in range(size) for j in range(i + 1)}


def _transposed_triangle(lower: Triangle, dims: Dims) -> Triangle:
    """The partial transpose by renaming entries, which moves no data."""
    result = {}
    for i, j in lower:
        row, column = i - i % dims[1] + j % dims[1], j - j % dims[1] + i % dims[1]
        re, im = lower[max(row, column), min(row, column)]
        result[i, j] = re, im if row >= column else -im
    return result


def _above(matrix: Triangle, shift: ArrayLike) -> jax.Array:
    """Whether every eigenvalue exceeds `shift`: the pivots of LDL^H of (matrix - shift) are all positive."""
    size = max(matrix)[0] + 1
    rest = {(i, j): (re - shift if i == j else re, im) for (i, j), (re, im) in matrix.items()}
    pivots = []
    for k in range(size):
        pivots.append(rest[k, k][0])
        scale = 1 / pivots[-1]
        for i in range(k + 1, size):
            a, b = rest[i, k][0] * scale, rest[i, k][1] * scale
            for j in range(k + 1, i + 1):
                (c, d), (re, im) = rest[j, k], rest[i, j]
                rest[i, j] = re - (a * c + b * d), im - (b * c - a * d)
    return functools.reduce(jnp.logical_and, [pivot > 0 for pivot in pivots])


@functools.partial(jax.jit, static_argnums=1)
def _negative(rho: jax.Array, dims: Dims) -> jax.Array:
    return has_negative_transpose(_triangle(rho), dims)


def has_negative_transpose(lower: Triangle, dims: Dims) -> jax.Array:
    """`is_entangled` in real arithmetic, without validation."""
    matrix = _transposed_triangle(lower, dims)
    # NaN fails the factorisation too, and must not pass for entanglement.
    finite = jnp.isfinite(sum(re + im for re, im in matrix.values()))
    return finite & ~_above(matrix, -tolerance(lower[0, 0][0].dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@functools.partial(jax.jit, static_argnums=1)
def _smallest(rho: jax.Array, dims: Dims) -> jax.Array:
    size = rho.shape[-1]
    if size > _UNROLLED:
        flat = _transpose(rho, dims).reshape(-1, size, size)
        # Batched eigh takes a large workspace per matrix on a GPU.
        least = lax.map(lambda one: jnp.linalg.eigvalsh(one)[0], flat, batch_size=_CHUNK)
        return least.reshape(rho.shape[:-2])

    # Bisection, unlike a root of the characteristic polynomial, loses nothing at repeated eigenvalues.
    matrix = _transposed_triangle(_triangle(rho), dims)
    mean = sum(matrix[i, i][0] for i in range(size)) / size
    spread = jnp.sqrt(
        sum((re - mean) ** 2 if i == j else 2 * (re**2 + im**2) for (i, j), (re, im) in matrix.items())
    )

    # The smallest eigenvalue lies between mean - spread and mean.
    def halve(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        guess, step = state
        return guess + jnp.where(_above(matrix, guess), step, -step) * spread, step / 2

    steps = jnp.finfo(rho.dtype).nmant - 1
    return lax.fori_loop(0, steps, halve, (mean - spread / 2, jnp.asarray(0.25, spread.dtype)))[0]


@_smallest.defjvp
def _smallest_jvp(
    dims: Dims, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Bisection has no useful derivative; first-order perturbation theory gives <v| d rho^T_B |v>.
    vector = jnp.linalg.eigh(_transpose(primals[0], dims))[1][..., 0]
    weights = vector.conj()[..., :, None] * vector[..., None, :]
    return _smallest(primals[0], dims), (weights * _transpose(tangents[0], dims)).sum((-2, -1)).real
