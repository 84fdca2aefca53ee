"""`fit` and `fit_many`: read the arguments, choose a recipe, run it, and hand back models."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxkan import _checks, _sharding
from jaxkan._fit import start
from jaxkan._fit.checkpoints import Checkpoints
from jaxkan._fit.minibatch import Minibatch
from jaxkan._fit.options import Options
from jaxkan._fit.recipe import choose, merges_copies, tempered
from jaxkan._fit.result import FitResult, delivered
from jaxkan._fit.review import reviewed
from jaxkan._fit.sources import Data, Sampler, Stream
from jaxkan._fit.start import Member
from jaxkan._fit.tables import Columns, Table
from jaxkan._fit.training import run_schedule, train
from jaxkan._model.modules import KAN, KANLayer, origin, to_network
from jaxkan._problems.losses import Loss, LossFunction
from jaxkan._programs import Traced


def _read_data(
    model: KAN | KANLayer,
    options: Options,
    x: Any,
    y: Any,
    weight: Any,
    seed: int,
    known: dict[object, Traced],
) -> Data:
    """Check the user's data against the model, and wrap it as a table, a stream or a sampler.

    The result's `columns.network` is the model's network in NumPy, with the data's column names. `known`
    caches traced samplers across the models of `fit_many`.
    """
    network = _sharding.fetch(to_network(model))
    columns = Columns(network, options.loss)
    if y is not None:
        table = Table(columns, x, y, weight)
        for name, values in (("x", _checks.table(network, x)), ("y", _checks.numbers("y", y))):
            _checks.resolved(name, values, network.dtype)
        return table
    if hasattr(x, "shape") or not (callable(x) or isinstance(x, Iterable) or hasattr(x, "__getitem__")):
        raise ValueError(
            "y is missing: pass fit(model, x, y), or as x an iterable of batches or a function of a key."
        )
    if weight is not None:
        raise ValueError("sample_weight needs arrays x and y: let an iterable yield (x, y, weight) instead.")
    if options.full_batch:
        raise ValueError(f"optimizer={options.optimizer!r} needs arrays x and y: use 'adam' on a stream.")
    return Sampler(columns, x, seed, known) if callable(x) else Stream(columns, x)


def _read_validation(data: Data, validation: object) -> Table | None:
    if validation is None:
        return None
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise ValueError(f"validation must be (x, y) or (x, y, weight), but is {validation!r:.60}.")
    return Table(data.columns, *validation, name="validation ")


def _member(
    model: KAN | KANLayer,
    data: Data,
    validation: Table | None,
    seed: int,
    options: Options,
    loss: Loss | None,
) -> Member:
    """Bundle a model with its data and scales.

    `loss`, if given, is traced already and replaces the options'.
    """
    network = data.columns.network
    sample = start.sample_of(network, data, options.mesh)
    loss = loss or options.loss.traced(sample, network.out_features)
    scales = loss.scales(sample, network.out_features)
    return Member(network, origin(model), network, data, sample, validation, loss, scales, seed)


@_sharding.no_context_mesh()
def fit(
    model: KAN | KANLayer,
    x: ArrayLike | Iterable[Any] | Callable[[jax.Array], Any],
    y: ArrayLike | None = None,
    *,
    loss: str | LossFunction = "mse",
    optimizer: str | optax.GradientTransformation = "auto",
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    grids: Sequence[int] | None = None,
    update_grids: bool = True,
    sparsity: float = 0.0,
    smoothness: float | None = None,
    sample_weight: ArrayLike | None = None,
    validation: Sequence[ArrayLike | None] | None = None,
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
        loss: "mse"; "huber", for targets with outliers; "binary" or "multiclass", on logits; or
            `loss(outputs, targets)` in JAX, which returns a value for each row, or their mean. One
            column of targets comes as (n, 1), or as (n,) if the function is written for that.
        optimizer: "lm" (Levenberg-Marquardt), "lbfgs", "adam" (with a cosine schedule), an Optax
            transformation, or "auto", which takes "lm" for small problems ("lbfgs" with a loss
            of your own) and "adam" for large.
        epochs: Passes over the data. For "lm" and "lbfgs", the most steps on each grid.
        steps: Optimiser steps, in place of `epochs`.
        batch_size: Rows in a step, over all devices and hosts.
        learning_rate: The peak rate of "adam".
        grids: Grid sizes to train on in turn, such as (3, 5, 10, 20).
        update_grids: Whether knots follow the hidden values as those move.
        sparsity: The weight of the L1 and entropy penalty on the edges; 1e-3 suits `prune`.
        smoothness: The weight of the penalty on the edges' curvature. By default "lm" sets it from
            the noise in the data. Where "auto" takes another optimiser and holds rows out, it starts
            high and falls. Otherwise there is none.
        sample_weight: (n,), the relative weight of each row.
        validation: `(x, y)` or `(x, y, weight)`. The model with the lowest loss on it is returned.
        restarts: How many initial weights to try, of which the model's own are the first.
        mesh: Devices to share each batch. With several hosts, each passes its own rows.
        shard_parameters: Also split the weights and the optimiser's state over the mesh.
        checkpoint: A folder, or an address such as gs://bucket/run, to save progress in.
            The same call resumes from it.
        checkpoint_every: The least time between two saves, in seconds.
        seed: Of the shuffling, the keys and the restarts.
        progress: Whether to show a progress bar. The default is on a terminal only.

    Returns:
        A `FitResult`, with `.model`, `.history`, `.status` and `.recipe`.

    Raises:
        Interrupted: On Ctrl-C, after saving any checkpoint. Its `.result` holds the progress.
            So does that of any other error during training, such as one from an iterable.

    Example:
        >>> x = np.linspace(0, 3, 200)
        >>> result = fit(KAN([1, 1], grid=10, rngs=nnx.Rngs(0)), x, np.sin(x))
        >>> bool(result.history["loss"][-1] < 1e-8)
        True
    """
    given = locals()
    options = Options(**{field.name: given[field.name] for field in dataclasses.fields(Options)})
    seed = _checks.integer("seed", seed, 0)
    data = _read_data(model, options, x, y, sample_weight, seed, {})
    held_out = _read_validation(data, validation)
    folder = None if checkpoint is None else Checkpoints(options)
    # Every checkpoint of version 1 is of a minibatch run on the rows as they were given.
    batched = folder is not None and folder.version == 1
    if isinstance(data, Table) and not batched and merges_copies(data, options):
        data = data.distinct()
    recipe = choose(data, origin(model).new, held_out is not None, options, batched)
    own_loss = None
    if isinstance(data, Table):
        if not batched and (own_loss := tempered(data, held_out, options)):
            recipe = recipe.replace(far_targets=int((own_loss.shares(data.y) < 1).sum()))
        if recipe.held_out:
            order = np.random.default_rng(seed).permutation(len(data))
            held_out, data = map(data.subset, np.split(order, [recipe.held_out]))
    member = _member(model, data, held_out, seed, options, own_loss)
    run, recipe, error = train(member, options, recipe, folder)
    return delivered(reviewed(model, member, run, options, recipe, error is not None), error)


@_sharding.no_context_mesh()
def fit_many(
    models: Sequence[KAN],
    xs: Sequence[Any],
    ys: Sequence[ArrayLike] | None = None,
    *,
    validation: Sequence[Sequence[ArrayLike]] | None = None,
    sample_weight: Sequence[ArrayLike] | None = None,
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
    if settings.full_batch or settings.restarts or settings.checkpoint is not None:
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
    members: list[Member] = []
    known: dict[object, Traced] = {}
    columns = ([None] * count if values is None else values for values in lists.values())
    for model, x, y, weight, held_out, seed in zip(models, *columns, strict=True):
        seed = _checks.integer("A seed", seed, 0)
        data = _read_data(model, settings, x, y, weight, seed, known)
        held_out, loss = _read_validation(data, held_out), members[0].loss if members else None
        member = _member(model, data, held_out, seed, settings, loss)
        members.append(member.prepared(member.given, settings.grids[0] if settings.grids else None, settings))
    kinds = [member.kind for member in members]
    if odd := [n for n, kind in enumerate(kinds) if kind != kinds[0]]:
        raise ValueError(
            f"Model {odd[0]} differs from model 0 in its shape, settings or kind of data: fit it apart."
        )
    new = all(member.origin.new for member in members)
    schedule = Minibatch(members, settings, choose(members[0].data, new, True, settings, batched=True))
    at, error = run_schedule(schedule, members, settings, schedule.recipe, None)
    parts, stopped = zip(models, members, at.runs, strict=True), error is not None
    return delivered(
        [reviewed(*part, settings, schedule.recipe.replace(rows=None), stopped) for part in parts], error
    )
