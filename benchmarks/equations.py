"""Equations with solutions that are known in closed form, or by quadrature, and one run of `solve`."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxkan
from jaxkan import Condition

INTERIOR, BOUNDARY, TEST = 4096, 400, 10_000


class Case(NamedTuple):
    conditions: list[Condition]
    solution: Callable[[np.ndarray], np.ndarray]  # (n, in) to (n,) or (n, out)
    test: np.ndarray
    constant: float | None = None  # the true value of the unknown "d", whose first guess is 1
    width: int = 6


def _laplacian(u: Any, p: jax.Array) -> jax.Array:
    return jnp.trace(jax.hessian(u)(p), axis1=1, axis2=2)


def _value(u: Any, p: jax.Array, *_: Any) -> jax.Array:
    return u(p)


def _box(rng: np.random.Generator, count: int, low: Any = -1, high: Any = 1) -> np.ndarray:
    return rng.uniform(low, high, (count, 2))


def _sides(rng: np.random.Generator, low: Any = -1, high: Any = 1, sides: int = 4) -> np.ndarray:
    """Random points on a box's sides, in the order: least x, greatest x, least y, greatest y."""
    shares, side = rng.random((BOUNDARY, 2)), np.arange(BOUNDARY) % sides
    shares[np.arange(BOUNDARY), side // 2] = side % 2
    return low + shares * np.subtract(high, low)


def _sines(rng: np.random.Generator, waves: int, shift: float) -> Case:
    def solution(p: np.ndarray) -> np.ndarray:
        return np.sin(np.pi * p[:, 0]) * np.sin(waves * np.pi * p[:, 1])

    inside = _box(rng, INTERIOR)
    source = (shift - (1 + waves**2) * np.pi**2) * solution(inside)
    equation = Condition(lambda u, p: _laplacian(u, p) + shift * u(p), inside, source)
    return Case([equation, Condition(_value, _sides(rng))], solution, _box(rng, TEST))


def poisson(rng: np.random.Generator) -> Case:
    return _sines(rng, 1, 0)


def helmholtz(rng: np.random.Generator) -> Case:
    return _sines(rng, 4, 1)


def burgers(rng: np.random.Generator) -> Case:
    viscosity, low = 0.01 / np.pi, (-1, 0)

    def residual(u: Any, p: jax.Array) -> jax.Array:
        u_x, u_t = jax.jacfwd(u)(p)[0]
        return u_t + u(p)[0] * u_x - viscosity * jax.hessian(u)(p)[0, 0, 0]

    def solution(p: np.ndarray) -> np.ndarray:
        """The Cole-Hopf integrals, by Gauss-Hermite quadrature (Basdevant and others 1986)."""
        nodes, weights = np.polynomial.hermite.hermgauss(150)
        y = p[:, :1] - np.sqrt(4 * viscosity * p[:, 1:]) * nodes
        exponent = -np.cos(np.pi * y) / (2 * np.pi * viscosity)
        density = weights * np.exp(exponent - exponent.max(1, keepdims=True))
        return -(np.sin(np.pi * y) * density).sum(1) / density.sum(1)

    # Eight times the usual points, spread evenly: the front covers a 300th of the domain.
    inside, sides = _box(rng, 8 * INTERIOR, low), _sides(rng, low, sides=3)
    conditions = [Condition(residual, inside), Condition(_value, sides, -np.sin(np.pi * sides[:, 0]))]
    return Case(conditions, solution, _box(rng, TEST, low), width=10)


def diffusivity(rng: np.random.Generator) -> Case:
    """The heat equation, from its walls' values and 1,000 noisy values. The initial state is not given."""
    d, low = 0.1, (-1, 0)

    def residual(u: Any, p: jax.Array, unknowns: Any) -> jax.Array:
        return jax.jacfwd(u)(p)[0, 1] - unknowns["d"] * jax.hessian(u)(p)[0, 0, 0]

    def solution(p: np.ndarray) -> np.ndarray:
        modes = np.pi * np.array([1, 2])
        return (np.sin(modes * p[:, :1]) * np.exp(-d * modes**2 * p[:, 1:])) @ [1, 0.5]

    clean = solution(measured := _box(rng, 1000, low))
    conditions = [
        Condition(residual, _box(rng, INTERIOR, low)),
        Condition(_value, _sides(rng, low, sides=2)),
        Condition(_value, measured, clean + 0.01 * clean.std() * rng.standard_normal(len(clean))),
    ]
    return Case(conditions, solution, _box(rng, TEST, low), d)


def bratu(rng: np.random.Generator) -> Case:
    """Laplacian(u) + exp(u) = 0 on the unit disc, with Liouville's solution."""
    delta = 3 - 8**0.5

    def disc(radii: np.ndarray) -> np.ndarray:
        angles = rng.uniform(0, 2 * np.pi, len(radii))
        return radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)

    def solution(p: np.ndarray) -> np.ndarray:
        return np.log(8 * delta / (1 + delta * (p**2).sum(1)) ** 2)

    equation = Condition(lambda u, p: _laplacian(u, p) + jnp.exp(u(p)), disc(rng.random(INTERIOR) ** 0.5))
    return Case(
        [equation, Condition(_value, disc(np.ones(BOUNDARY)))], solution, disc(rng.random(TEST) ** 0.5)
    )


def kovasznay(rng: np.random.Generator) -> Case:
    """Steady Navier-Stokes at a Reynolds number of 40: two velocities and the pressure (Kovasznay 1948)."""
    reynolds, low, high = 40, (-0.5, -0.5), (1, 1.5)
    rate = reynolds / 2 - np.hypot(reynolds / 2, 2 * np.pi)

    def residual(u: Any, p: jax.Array) -> Any:
        slopes = jax.jacfwd(u)(p)
        momentum = slopes[:2] @ u(p)[:2] + slopes[2] - _laplacian(u, p)[:2] / reynolds
        return momentum, jnp.trace(slopes[:2])

    def solution(p: np.ndarray) -> np.ndarray:
        decay, angle = np.exp(rate * p[:, 0]), 2 * np.pi * p[:, 1]
        across = rate / (2 * np.pi) * decay * np.sin(angle)
        return np.stack([1 - decay * np.cos(angle), across, (1 - decay**2) / 2], axis=1)

    sides = _sides(rng, low, high)
    conditions = [
        Condition(residual, _box(rng, INTERIOR, low, high)),
        Condition(lambda u, p: u(p)[:2], sides, solution(sides)[:, :2]),
        Condition(lambda u, p: u(p)[2], np.zeros((1, 2))),
    ]
    return Case(conditions, solution, _box(rng, TEST, low, high))


def run(name: str, seed: int) -> dict[str, Any]:
    """The relative L2 error of a default `solve` on new points, and its time with compilation."""
    with jax.enable_x64():
        case = globals()[name](np.random.default_rng(seed))
        truth = case.solution(case.test).reshape(TEST, -1)
        start, cpu = time.perf_counter(), time.process_time()
        model = jaxkan.KAN([2, case.width, truth.shape[1]], rngs=nnx.Rngs(seed), param_dtype=jnp.float64)
        result = jaxkan.solve(model, case.conditions, unknowns=case.constant and {"d": 1.0})
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        error = np.linalg.norm(jaxkan.predict(result.model, case.test) - truth) / np.linalg.norm(truth)
    return {
        "error": float(error),
        "constant": case.constant and abs(result.unknowns["d"] / case.constant - 1),
        "seconds": seconds,
        "cpu seconds": cpu,
        "steps": int(result.history["step"][-1]),
        "status": result.status,
    }
