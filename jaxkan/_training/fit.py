"""`fit` and `fit_many`: read the arguments, choose a solver, and hand back models."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxkan import _checks, _sharding
from jaxkan._arrays import cast, to_host
from jaxkan._model.modules import KAN, KANLayer, to_model, to_network
from jaxkan._model.network import Network, identity_scaling
from jaxkan._surgery.grids import spread_rows
from jaxkan._training import choices, full_batch, minibatch, start
from jaxkan._training.lbfgs import Lbfgs
from jaxkan._training.levenberg import Levenberg
from jaxkan._training.losses import Rows
from jaxkan._training.minibatch import Member
from jaxkan._training.options import Options
from jaxkan._training.progress import progress_bar
from jaxkan._training.result import FitResult, Interrupted, Outcome, history
from jaxkan._training.schedule import Data
from jaxkan._training.sources import Sampler, Stream
from jaxkan._training.tables import Table


def _read_data(network: Network, options: Options, x: Any, y: Any, weight: Any, seed: int) -> Data:
    if y is not None:
        table = Table(network, options.loss, x, y, weight)
        for name, values in (("x", _checks.table(network, x)), ("y", _checks.numbers("y", y))):
            _checks.resolved(name, values, network.dtype)
        return table
    if hasattr(x, "shape") or not (callable(x) or isinstance(x, Iterable) or hasattr(x, "__getitem__")):
        raise ValueError(
            "y is missing: pass fit(model, x, y), or as x an iterable of batches or a function of a key."
        )
    if weight is not None:
        raise ValueError("sample_weight needs arrays x and y: let an iterable yield (x, y, weight) instead.")
    if options.optimizer in ("lm", "lbfgs"):
        raise ValueError(f"optimizer={options.optimizer!r} needs arrays x and y: use 'adam' on a stream.")
    return Sampler(network, options.loss, x, seed) if callable(x) else Stream(network, options.loss, x)


def _read_validation(network: Network, options: Options, validation: Any) -> Table | None:
    if validation is None:
        return None
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise ValueError(f"validation must be (x, y) or (x, y, weight), but is {validation!r:.60}.")
    return Table(network, options.loss, *validation, name="validation ")


def _sample(network: Network, data: Data, mesh: Mesh | None) -> Rows:
    """The rows that set scales and knots: the same on every host, and fewer for a wide network."""
    sample = data.sample()
    if _sharding.host_count(mesh) > 1:
        counts = _sharding.from_each_host(len(sample.x), mesh)
        real = np.arange(counts.max()) < counts[:, None]
        padded = (np.resize(array, (counts.max(), *array.shape[1:])) for array in sample)
        sample = Rows(*(_sharding.from_each_host(array, mesh)[real] for array in padded))
    most = min(max((1 << 19) // sum(layer.shape.inputs for layer in network.layers), 1024), 8192)
    index = spread_rows(len(sample.x), most, sample.x, sample.y)
    return Rows(*(array[index] for array in sample))


def _members(
    network: Network, data: Data, validation: Table | None, seed: int, options: Options, count: int
) -> list[Member]:
    """The model ready to train, then `count - 1` more with other initial weights."""
    network = _sharding.fetch(network)
    sample, rng = _sample(network, data, options.mesh), np.random.default_rng(seed)
    scaling, unit = start.output_scales(network, sample, options.loss)
    starts = [network, *(cast(start.redraw(network, rng), network.dtype) for _ in range(count - 1))]
    prepared = (
        start.prepare(one, sample.x, scaling, options.stages[0], options.update_grids) for one in starts
    )
    return [Member(network, ready, unit, data, sample, validation, seed) for ready in prepared]


def _all_rows(table: Table) -> Rows:
    x, y, weight = to_host(table.read(np.arange(len(table))))
    return Rows(x, y, weight / weight.sum())


def _result(model: Any, member: Member, outcome: Outcome, solver: str) -> FitResult:
    network = outcome.network
    if isinstance(model, KANLayer):
        # A layer has no output scaling, so its weights take that in.
        (offset, spread), (layer,) = network.scaling, network.layers
        layer = layer.replace(weight=layer.weight * spread[:, None, None], bias=offset + layer.bias * spread)
        network = network.replace(layers=(layer,), scaling=identity_scaling(len(spread), np.float64))
    trained = to_model(network, member.model.dtype)
    if outcome.status == "diverged":
        warnings.warn(
            "Training diverged, so the result holds the last good model: lower the learning rate.",
            RuntimeWarning,
            stacklevel=4,
        )
    checks = history(outcome.checks, member.unit, member.validation is not None)
    return FitResult(
        trained.layers[0] if isinstance(model, KANLayer) else trained, checks, outcome.status, solver
    )


@_sharding.no_context_mesh()
def fit(
    model: KAN | KANLayer,
    x: Any,
    y: Any = None,
    *,
    loss: str | Callable[[Any, Any], Any] = "mse",
    optimizer: Any = "auto",
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    grids: Sequence[int] | None = None,
    update_grids: bool = True,
    sparsity: float = 0.0,
    smoothness: float | None = None,
    sample_weight: Any = None,
    validation: Any = None,
    restarts: int | None = None,
    mesh: Mesh | None = None,
    shard_parameters: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 10.0,
    seed: int = 0,
    progress: bool | None = None,
) -> FitResult:
    """Train a copy of the model. A new model is first scaled to the data, which need no standardising.

    Args:
        model: A `KAN` or a `KANLayer`. It is left as it was.
        x: (n, in_features): an array, a DataFrame or a memory map. Or, without `y`, an iterable of
            `(x, y)` or `(x, y, weight)` batches, or a jittable function from a key to `(x, y)`.
        y: (n,) or (n, out_features). For "multiclass", class numbers or a probability per class.
        loss: "mse", "binary" or "multiclass", the last two on logits; or `loss(outputs, targets)`
            in JAX, which returns a value for each row, or their mean.
        optimizer: "lm" (Levenberg-Marquardt), "lbfgs", "adam" (with a cosine schedule), an Optax
            transformation, or "auto", which takes "lm" for small problems and "adam" for large.
        epochs: Passes over the data. For "lm" and "lbfgs", the most steps on each grid.
        steps: Optimiser steps, in place of `epochs`.
        batch_size: Rows in a step, over all devices and hosts.
        learning_rate: The peak rate of "adam".
        grids: Grid sizes to train on in turn, such as (3, 5, 10, 20).
        update_grids: Whether knots follow the hidden values as those move.
        sparsity: The weight of the L1 and entropy penalty on the edges; 1e-3 suits `prune`.
        smoothness: The weight of the penalty on the edges' curvature. By default "lm" sets it from
            the noise in the data, and the other optimisers use none.
        sample_weight: (n,), the relative weight of each row.
        validation: `(x, y)` or `(x, y, weight)`. The model with the lowest loss on it is returned.
        restarts: How many initial weights to try, of which the model's own are the first.
        mesh: Devices to share each batch. With several hosts, each passes its own rows.
        shard_parameters: Also split the weights and the optimiser's state over the mesh.
        checkpoint: A folder to save progress in. The same call resumes from it.
        checkpoint_every: The least time between two saves, in seconds.
        seed: Of the shuffling, the keys and the restarts.
        progress: Whether to show a progress bar. The default is on a terminal only.

    Returns:
        A `FitResult`, with `.model`, `.history` and `.status`.

    Raises:
        Interrupted: On Ctrl-C, after saving any checkpoint. Its `.result` holds the progress.

    Example:
        >>> x = np.linspace(0, 3, 200)
        >>> result = fit(KAN([1, 1], grid=10, rngs=nnx.Rngs(0)), x, np.sin(x))
        >>> bool(result.history["loss"][-1] < 1e-8)
        True
    """
    given = locals()
    options = Options(**{field.name: given[field.name] for field in dataclasses.fields(Options)})
    network, seed = to_network(model), _checks.integer("seed", seed, 0)
    data = _read_data(network, options, x, y, sample_weight, seed)
    held_out, solver = _read_validation(network, options, validation), choices.solver(network, data, options)
    count, guard = choices.restarts(network, data, options, solver), False
    if held_out is None and isinstance(data, Table) and choices.needs_guard(network, data, options, solver):
        order, guard = np.random.default_rng(seed).permutation(len(data)), True
        held_out, data = map(data.subset, np.split(order, [min(len(data) // 6, 10_000)]))
    members = _members(network, data, held_out, seed, options, count)
    first = members[0]
    with progress_bar(progress) as report:
        if solver in ("lm", "lbfgs") and isinstance(data, Table):
            unit, starts = first.unit, [member.network for member in members]
            method = Levenberg(options, unit) if solver == "lm" else Lbfgs(options, unit, network.dtype)
            checked_on = None if held_out is None else _all_rows(held_out)
            outcome = full_batch.train(starts, method, _all_rows(data), checked_on, options, report)
        else:
            outcomes = minibatch.train(members, network.dtype, options, guard, report)
            outcome = min(outcomes, key=lambda found: (found.status == "diverged", found.score))
    result = _result(model, first, outcome, solver)
    if result.status == "interrupted":
        raise Interrupted(result)
    return result


@_sharding.no_context_mesh()
def fit_many(
    models: Sequence[KAN],
    xs: Sequence[Any],
    ys: Sequence[Any] | None = None,
    *,
    validation: Sequence[Any] | None = None,
    sample_weight: Sequence[Any] | None = None,
    seeds: Sequence[int] | None = None,
    **options: Any,
) -> list[FitResult]:
    """Train models of one shape side by side in one compiled program, each with its own data and seed.

    Args:
        models: The models.
        xs: Each model's `x`. Tables may differ in length. Functions of a key must be one function,
            or `jax.tree_util.Partial`s of one.
        ys: Each model's `y`.
        validation: Each model's `(x, y)`.
        sample_weight: Each model's weights.
        seeds: Each model's seed. The default is 0, 1, 2 and so on.
        **options: As in `fit`, except `restarts` and `checkpoint`. The optimiser is "adam" or an
            Optax transformation, and a `mesh` of this host's devices shares out the models.

    Returns:
        A `FitResult` for each model. One that diverges does not disturb the others.
    """
    settings, count = Options(**options), len(models)
    if settings.optimizer in ("lm", "lbfgs") or settings.restarts or settings.checkpoint is not None:
        raise ValueError("fit_many takes no restarts, no checkpoint, and neither 'lm' nor 'lbfgs': use fit.")
    if _sharding.host_count(settings.mesh) > 1:
        raise ValueError("fit_many runs on one host: give each host its own models and mesh.local_mesh.")
    seeds = range(count) if seeds is None else seeds
    lists = {"xs": xs, "ys": ys, "sample_weight": sample_weight, "validation": validation, "seeds": seeds}
    for name, values in lists.items():
        if not count or (values is not None and len(values) != count):
            raise ValueError(
                f"{name} must have one entry for each of the {count} models, and they at least one."
            )
    members = []
    columns = ([None] * count if values is None else values for values in lists.values())
    for model, x, y, weight, held_out, seed in zip(models, *columns, strict=True):
        network = to_network(model)
        data = _read_data(network, settings, x, y, weight, _checks.integer("A seed", seed, 0))
        members += _members(network, data, _read_validation(network, settings, held_out), seed, settings, 1)
    kinds = [member.kind for member in members]
    if odd := [n for n, kind in enumerate(kinds) if kind != kinds[0]]:
        raise ValueError(
            f"Model {odd[0]} differs from model 0 in its shape, settings or kind of data: fit it apart."
        )
    solver = "adam" if isinstance(settings.optimizer, str) else "optax"
    with progress_bar(settings.progress) as report:
        outcomes = minibatch.train(members, members[0].model.dtype, settings, False, report)
    results = [_result(*parts, solver) for parts in zip(models, members, outcomes, strict=True)]
    if any(result.status == "interrupted" for result in results):
        raise Interrupted(results)
    return results
