"""The dense route: every basis function of every input, then one matmul."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkan._arrays import Array, in_one_piece, namespace, stored, usual_promotion
from jaxkan._kernels.settings import Settings
from jaxkan._model import splines
from jaxkan._model.functions import BASES


def features(x: Array, knots: Array, settings: Settings) -> Array:
    """All that an edge is linear in: its input's basis, then the base activation. (in, F, batch)."""
    if namespace(x, knots) is np:
        return host_features(x, knots, settings)[0]
    return device_features(x, knots, settings, 0)


def base(x: Array, settings: Settings, order: int) -> Array:
    """The base activation's derivative of this order."""
    if not order:
        return BASES[settings.base](x)
    return jax.jvp(lambda x: base(x, settings, order - 1), (x,), (jnp.ones_like(x),))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
@functools.partial(in_one_piece, static_argnums=(2, 3))
def device_features(x: Array, knots: Array, settings: Settings, order: int) -> Array:
    """The derivative of `features` of this order. Its own derivative is the next order."""
    rows = splines.basis(x, knots, settings.degree, order)
    # A select stays within the kernel that builds the rows; a concatenation would copy them.
    is_last = np.arange(rows.shape[1])[:, None] == rows.shape[1] - 1
    return jnp.where(is_last, stored(base(x, settings, order))[:, None], rows)


def along(slopes: Array, tangent: Array) -> Array:
    """(in, F, batch) times (in, batch)."""
    if tangent.shape[1] == 1:
        # One row is what `vmap` shows. The transpose is a sum, which XLA runs slowly before an axis of 1.
        return (slopes[..., 0] * tangent)[..., None]
    return slopes * tangent[:, None]


@device_features.defjvp
@usual_promotion()
def _device_features_jvp(settings: Settings, order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    slopes = device_features(*primals, settings, order + 1)
    return device_features(*primals, settings, order), along(slopes, tangents[0])


def host_features(x: Array, knots: Array, settings: Settings, slopes: bool = False) -> list[np.ndarray]:
    """`features` in NumPy, and their derivatives if asked."""
    results, function = splines.host_basis(x, knots, settings.degree, slopes), BASES[settings.base]
    for rows, last in zip(results, (function.__call__, function.slope), strict=False):
        rows[:, -1] = last(x)
    return results


def contract(weight: Array, rows: Array, settings: Settings) -> Array:
    """(out, in, F) with (in, F, batch), to (out, batch)."""
    weight, rows = weight.reshape(len(weight), -1), rows.reshape(-1, rows.shape[-1])
    if namespace(weight, rows) is np:
        return weight @ rows
    dtype = settings.dtype or rows.dtype
    return jnp.matmul(
        weight.astype(dtype),
        rows.astype(dtype),
        precision=settings.precision,
        preferred_element_type=rows.dtype,
    )
