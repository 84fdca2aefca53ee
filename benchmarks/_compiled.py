"""The programs that the `accelerator` suite compiles for an H100, each contestant in its own process."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import h100
from benchmarks.adapters import for_jax, mlp
from benchmarks.shapes import Shape


def _model(name: str, shape: Shape, degree: int) -> Any:
    if name == "mlp":
        return mlp.network(shape.widths)
    if name == "srigas":
        from benchmarks.adapters import srigas

        return srigas.network(shape.widths, shape.grid)
    import jaxkan

    implementation, _, dtype = name.partition("-")
    options: dict[str, Any] = {"implementation": implementation, "dtype": dtype or None}
    return jaxkan.KAN(list(shape.widths), shape.grid, degree, rngs=None, **options)


def network(name: str, shape: Shape, degree: int, measures: Sequence[str]) -> dict[str, h100.Cost]:
    """The cost of each measure, as the `speed` suite defines it."""
    apply, params, rest = for_jax.as_function(_model(name, shape, degree))
    x, y = (jax.ShapeDtypeStruct((shape.batch, shape.widths[end]), np.float32) for end in (0, -1))
    gradient, update = for_jax.training_functions(apply)
    calls: dict[str, Any] = {
        "forward": (apply, params, rest, x),
        "gradient": (gradient, params, rest, x, y),
        "step": (update, params, jax.eval_shape(for_jax.OPTIMIZER.init, params), rest, x, y),
    }
    return {measure: h100.cost(*calls[measure]) for measure in measures}


def training(name: str) -> dict[str, h100.Cost]:
    """The programs of `fit` itself, each for the steps of one call."""
    from benchmarks.suites.scale import first_call
    from jaxkan._solvers import descent

    def program(shape: Shape, rows: int, **options: Any) -> tuple[int, h100.Cost]:
        x = np.random.default_rng(0).uniform(-1, 1, (rows, shape.widths[0])).astype(np.float32)
        y = x[:, : shape.widths[-1]] > 0
        # `fit` also evaluates the model on this machine, so the implementation is only set afterwards.
        plan, network, *arrays = first_call(
            _model("xla", shape, 3), x, y, loss="binary", optimizer="adam", **options
        )
        settings = dataclasses.replace(network.layers[0].settings, implementation=name)
        network = network.replace(layers=tuple(layer.replace(settings=settings) for layer in network.layers))
        return len(arrays[-1]), h100.cost(functools.partial(descent.train, plan), network, *arrays)

    programs = {
        "the study's four 9-6-3-1 models": program(Shape((9, 6, 3, 1), 5, 0), 70_000, epochs=100, restarts=4),
        "256-256-256, batch 16,384": program(
            Shape((256, 256, 256), 5, 0), 16_384, steps=8, batch_size=16_384
        ),
    }
    return {f"{title}, steps a call: {steps}": cost for title, (steps, cost) in programs.items()}


def quantum(rows: int) -> dict[str, h100.Cost]:
    """The sampler and the PPT check on that many states."""
    import witness

    def sample(family: str, key: jax.Array) -> Any:
        states = witness.sample(key, rows, family)
        return states.paulis, states.entangled

    key, rho = jax.random.key(0), jax.ShapeDtypeStruct((rows, 4, 4), np.complex64)
    costs = {f"sample, {name}": h100.cost(functools.partial(sample, name), key) for name in witness.FAMILIES}
    return costs | {
        check.__name__: h100.cost(check, rho) for check in (witness.is_entangled, witness.min_pt_eigenvalue)
    }
