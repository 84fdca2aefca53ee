"""Turning a run into a result, after comparing its model with the given one and with a constant."""

import warnings
from typing import Any

import numpy as np

from jaxkan._arrays import cast, to_host
from jaxkan._fit.loop import Run
from jaxkan._fit.options import Options
from jaxkan._fit.recipe import is_default_regression
from jaxkan._fit.result import FitResult, Recipe, history
from jaxkan._fit.sources import Data, Stream
from jaxkan._fit.start import Member, on_every_host
from jaxkan._fit.tables import Table
from jaxkan._model.modules import KAN, KANLayer, only_layer, to_model
from jaxkan._model.network import Network, identity_scaling
from jaxkan._problems.losses import Rows
from jaxkan._problems.penalties import penalties
from jaxkan._surgery.grids import finite_inputs, follow

# The comparison uses all rows of a table up to this size, and a sample of a larger one.
_MOST_ROWS = 1 << 16


def _rows(data: Data, options: Options) -> tuple[Rows, bool]:
    """The rows to judge on, and whether they are all that there are."""
    whole = False
    if isinstance(data, Table) and len(data) <= _MOST_ROWS:
        rows, whole = data.read(np.arange(len(data))), not options.mesh
    else:
        rows = data.review() if isinstance(data, Stream) else data.sample()
    return on_every_host(rows, options.mesh).pick(slice(None)), whole


def _is_worse(excess: np.ndarray, rows: Rows, whole: bool, slack: float = 0.0) -> bool:
    """Whether the weighted mean of `excess`, the rows' differences in loss, is over `slack` or is NaN.

    If the rows are only a sample of the data, and so not `whole`, it has to be over by two standard errors.
    """
    mean = rows.weight @ excess
    return not mean <= slack + (0 if whole else 2 * np.linalg.norm(rows.weight * (excess - mean)))


def _price(network: Network, x: np.ndarray, options: Options) -> float:
    """The value of the penalties that the user asked for."""
    if not (options.sparsity or options.smoothness):
        return 0.0
    network = to_host(network)
    rough = penalties(network, [], 0, options.smoothness or 0).layers
    price = sum(term(layer.live_weight) for term, layer in zip(rough, network.layers, strict=True))
    return price + penalties(network, finite_inputs(network, x), options.sparsity, 0).sparsity


def _without_constant_columns(network: Network, x: np.ndarray) -> Network:
    """Make the edges constant that leave a column with only one value in `x`. The outputs on `x` stay.

    Training says nothing about other values of that column, where the edges are still their random initial
    curves.
    """
    if network.constrained or not (constant := np.ptp(network.enter(x), axis=1) == 0).any():
        return network
    layer = to_host(network.layers[0])
    values = np.einsum(
        "oif,if->oi", layer.live_weight, layer.features(layer.standardize(network.enter(x[:1])))[..., 0]
    )
    level = values[..., None] * layer.unit_weight
    layer = layer.replace(weight=np.where(constant[:, None], level, layer.weight))
    return network.with_layer(0, cast(layer, network.dtype))


@np.errstate(all="ignore")
def _judged(member: Member, network: Network, score: float, options: Options) -> tuple[Network, str | None]:
    """Compare the trained network with the given one and with a constant model.

    It returns the better of the two networks, and "unimproved", "poor" or None as a status.
    """
    constant = np.average(member.constant_losses(member.sample), weights=member.sample.weight)
    # A new model that clearly beats a constant needs no further pass over the data.
    if member.origin.new and score < constant - 0.1 * abs(constant):
        return network, None
    rows, whole = _rows(member.data if member.validation is None else member.validation, options)
    # A coarser grid that the user asked for may fit less well.
    given = to_host(member.given)
    given = follow(given, member.sample.x, options.grids[-1], False)[0] if options.grids else given
    own, before, fault = member.losses(network, rows), member.losses(given, rows), None
    slack = _price(given, member.sample.x, options) - _price(network, member.sample.x, options)
    # A refit always lowers the training loss on fewer rows than weights. So its expected loss on new rows is
    # compared instead.
    if len(rows.x) < given.size and not (member.origin.new or member.validation or options.grids):
        slack -= max(score - rows.weight @ own, 0) * is_default_regression(member.data, options)
    if np.isfinite(before).all() and _is_worse(own - before, rows, whole, slack):
        network, own, fault = given, before, "unimproved"
    # On pure noise, a constant is the right model. The slack keeps rounding from making such a model "poor".
    poor = _is_worse(own - member.constant_losses(rows), rows, whole, 1e-3 * abs(constant) + 1e-6)
    return network, "poor" if poor else fault


def reviewed(
    model: KAN | KANLayer, member: Member, run: Run, options: Options, recipe: Recipe, cut: bool
) -> FitResult:
    """Turn a finished run into a `FitResult`, whose model has the class of `model`.

    `cut` says that an error or Ctrl-C stopped the run.
    """
    dtype, steps = member.given.dtype, run.checks[-1].step if run.checks else 0
    network, fault = _judged(member, cast(run.kept.network, dtype), run.kept.score, options)
    # The sample of a table in memory has every column's extremes, so it shows which columns are constant.
    if member.origin.new and not fault and isinstance(member.data, Table) and not member.data.on_disk:
        network = _without_constant_columns(network, member.sample.x) if options.update_grids else network
    if isinstance(model, KANLayer):
        # A layer has no output scaling, so its weights take that in.
        (offset, spread), (layer,) = to_host(network.scaling), to_host(network.layers)
        layer = layer.replace(weight=layer.weight * spread[:, None, None], bias=offset + layer.bias * spread)
        network = network.replace(layers=(layer,), scaling=identity_scaling(len(spread), np.float64))
    if run.status == "diverged":
        message = "Training diverged, so the result holds the last good model: lower the learning rate."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        fault = "diverged"
    elif cut:
        fault = "interrupted"
    elif isinstance(member.data, Stream) and steps < (options.steps or 0):
        fault = "exhausted"
    trained: Any = to_model(network.replace(feature_names=member.given.feature_names), dtype)
    trained = only_layer(trained) if isinstance(model, KANLayer) else trained
    checks = history(run.checks, member.validation is not None)
    return FitResult(trained, checks, fault or run.status, recipe.optimizer, recipe)
