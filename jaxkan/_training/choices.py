"""What `optimizer="auto"` and the other defaults come to."""

from typing import Any

import numpy as np

from jaxkan import _checks, _sharding
from jaxkan._model.network import Network
from jaxkan._training import full_batch, start
from jaxkan._training.levenberg import Levenberg
from jaxkan._training.options import Options
from jaxkan._training.schedule import Data
from jaxkan._training.sources import Stream
from jaxkan._training.tables import Table

MAX_LM_PARAMETERS = 10_000


def _at_grid(network: Network, grid: int | None) -> Network:
    """A stand-in with the sizes that the network has on this grid."""
    if grid is None:
        return network
    for index, layer in enumerate(network.layers):
        inputs, sums, _, degree = layer.shape
        _checks.layer_size(inputs, sums, grid, degree)
        weight = np.broadcast_to(0.0, (sums, inputs, grid + degree + 1))
        knots = np.broadcast_to(0.0, (inputs, grid + 1))
        network = network.with_layer(index, layer.replace(weight=weight, knots=knots))
    return network


def solver(network: Network, data: Data, options: Options) -> str:
    """The solver's name."""
    largest = _at_grid(network, max(options.grids) if options.grids else None)
    if options.optimizer == "lm" and largest.size > MAX_LM_PARAMETERS:
        raise ValueError(
            f"optimizer='lm' takes up to {MAX_LM_PARAMETERS:,} parameters, but this model has "
            f"{largest.size:,}: use 'lbfgs' or 'adam'."
        )
    if options.optimizer != "auto":
        return options.optimizer if isinstance(options.optimizer, str) else "optax"
    if not isinstance(data, Table) or options.minibatch_options:
        return "adam"
    if callable(options.loss.kind):
        return "lbfgs" if len(data) * largest.size <= 5e6 else "adam"
    # A regression can gain many digits from second-order steps. A classifier cannot.
    most = 0.15 if options.loss.kind == "mse" else 0.03
    return "lm" if Levenberg.seconds(largest, len(data)) <= most else "adam"


def restarts(network: Network, data: Any, options: Options, name: str) -> int:
    if not start.is_fresh(network):
        if (options.restarts or 1) > 1:
            raise ValueError("restarts draws new weights, but this model is already trained: pass a new one.")
        return 1
    if (options.restarts or 1) > 1 and (isinstance(data, Stream) or _sharding.host_count(options.mesh) > 1):
        raise ValueError("restarts needs arrays or a function of a key, on one host: leave it out.")
    if options.restarts or len(network.layers) == 1 or name not in ("lm", "lbfgs"):
        return options.restarts or 1
    if name == "lbfgs":
        return 4 if options.optimizer == "auto" else 1
    seconds = Levenberg.seconds(_at_grid(network, options.stages[0]), min(len(data), full_batch.SEARCH_ROWS))
    # A start takes about 40 steps in the race, which is to last about a second.
    return int(np.clip(1.2 / (40 * seconds), 1 if seconds > 0.02 else 3, 12))


def needs_guard(network: Network, table: Table, options: Options, name: str) -> bool:
    """Without Levenberg-Marquardt's prior, only held-out rows keep a large model from learning the noise."""
    left_to_us = options.optimizer == "auto" and not (options.epochs or options.steps)
    local = not table.on_disk and _sharding.host_count(options.mesh) == 1
    return left_to_us and local and name != "lm" and 20 <= len(table) < 30 * network.size
