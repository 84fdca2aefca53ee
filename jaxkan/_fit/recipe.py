"""What `optimizer="auto"` and the other defaults come to. All such choices are made here, before training."""

import numpy as np

from jaxkan import _checks, _sharding
from jaxkan._fit.options import Options
from jaxkan._fit.race import SEARCH_ROWS
from jaxkan._fit.result import Recipe
from jaxkan._fit.sources import Data, Stream
from jaxkan._fit.tables import Table
from jaxkan._model.network import Network
from jaxkan._problems.losses.tempered import Tempered
from jaxkan._problems.supervised import FEWEST_ROWS
from jaxkan._solvers import FULL_BATCH

MAX_LM_PARAMETERS = FULL_BATCH["lm"].most_parameters
# Adam's peak rates for a new model, and for one that has a function to lose.
NEW_RATE, TRAINED_RATE = 0.06, 0.01


def _size(network: Network, grid: int | None) -> int:
    """The network's number of parameters on this grid."""
    for layer in network.layers:
        _checks.layer_size(*layer.shape[:2], grid or layer.shape.grid, layer.shape.degree)
    more = (int(layer.splines.sum()) * (grid - layer.shape.grid) for layer in network.layers if grid)
    return network.size + sum(more)


def _seconds(network: Network, grid: int | None, rows: int) -> float:
    """Roughly what a step of "lm" takes on two cores. By the clock, runs would not repeat."""
    size, nodes = _size(network, grid), sum(layer.shape.inputs for layer in network.layers)
    per_row = 1e-7 * nodes + network.out_features * size * (1e-9 + size * 1.5e-11)
    return 2e-4 * len(network.layers) + rows * per_row + size**2 * (2e-8 + 2e-11 * size)


def _optimizer(network: Network, grid: int | None, rows: int | None, options: Options) -> str:
    """`rows` is None where the data has to come in minibatches."""
    size = _size(network, grid)
    if options.full_batch and size > (most := options.full_batch.most_parameters):
        raise ValueError(
            f"optimizer={options.optimizer!r} takes up to {most:,} parameters, but this model has "
            f"{size:,}: use 'lbfgs' or 'adam'."
        )
    if options.optimizer != "auto":
        return options.optimizer if isinstance(options.optimizer, str) else "optax"
    if rows is None:
        return "adam"
    if options.loss.kind == "custom":
        return "lbfgs" if rows * size <= 5e6 else "adam"
    # A regression can gain many digits from second-order steps. A classifier cannot.
    return "lm" if _seconds(network, grid, rows) <= (0.15 if options.loss.regression else 0.03) else "adam"


def _restarts(network: Network, grid: int | None, rows: int, options: Options, name: str) -> int:
    if options.restarts or len(network.layers) == 1 or name not in FULL_BATCH:
        return options.restarts or 1
    if not FULL_BATCH[name].second_order:
        return 4 if options.optimizer == "auto" else 1
    seconds = _seconds(network, grid, min(rows, SEARCH_ROWS))
    # A start takes about 40 steps in the race, which is to last about a second.
    return int(np.clip(1.2 / (40 * seconds), 1 if seconds > 0.02 else 3, 12))


def merges_copies(network: Network, table: Table, options: Options) -> bool:
    """Whether the model could learn rows by heart, and it is ours to keep it from that."""
    automatic = options.optimizer == "auto" and not options.minibatch_options
    ours = options.full_batch.second_order if options.full_batch else automatic
    # A loss of the user's may return one number for all rows, which cannot be weighted.
    return ours and not table.on_disk and options.loss.kind != "custom" and len(table) < 1000 * network.size


def _is_ours(data: Data, options: Options) -> bool:
    """Whether this is a regression on a table in which the user has left all care for the noise to us."""
    given = options.epochs, options.steps, options.sparsity, options.minibatch_options
    plain = options.optimizer == "auto" and options.smoothness is None and not any(given)
    return plain and options.loss.regression and isinstance(data, Table) and not data.on_disk


def tempered(data: Data, options: Options) -> Tempered | None:
    """The loss in place of "mse", if a few targets lie far from all others."""
    if not (_is_ours(data, options) and options.loss.kind == "mse" and isinstance(data, Table)):
        return None
    # Inputs are looked at only if some target stands out.
    for x in (data.x[:, :0], data.x):
        if (loss := Tempered.of(x, data.y)).shares(data.y).min() == 1:
            return None
    return loss


def _has_rival(network: Network, new: bool, data: Data, options: Options) -> bool:
    """Whether the network has to beat an additive model. That needs a node for each output in every layer."""
    room = all(len(layer.groups) >= network.out_features for layer in network.layers)
    enough = isinstance(data, Table) and len(data) >= FEWEST_ROWS
    return _is_ours(data, options) and new and options.update_grids and room and enough


def choose(
    network: Network, new: bool, data: Data, validated: bool, options: Options, batched: bool
) -> Recipe:
    """The recipe, but for the lengths that `minibatch` works out. `batched` rules out full-batch solvers."""
    one_host, rows = _sharding.host_count(options.mesh) == 1, len(data) if isinstance(data, Table) else None
    if (options.restarts or 1) > 1 and not new:
        raise ValueError("restarts draws new weights, but this model is already trained: pass a new one.")
    if (options.restarts or 1) > 1 and (isinstance(data, Stream) or not one_host):
        raise ValueError("restarts needs arrays or a function of a key, on one host: leave it out.")
    grids = tuple(options.grids) if options.grids else None
    rival = not batched and _has_rival(network, new, data, options)
    if rival and isinstance(data, Table):
        # With more columns than rows, no network can tell which of them matter.
        if network.in_features > len(data):
            return Recipe("additive", grids, rows=rows, additive=True)
        # Intervals beyond one for each row cost time, and nothing could fill them in.
        if max(grids or [network.grid]) > len(data):
            grids = tuple(dict.fromkeys(min(grid, len(data)) for grid in grids or [network.grid]))
    whole = None if batched or options.minibatch_options else rows
    name = _optimizer(network, (grids and max(grids)) or None, whole, options)
    restarts = _restarts(network, (grids and grids[0]) or None, rows or 0, options, name) if new else 1
    # Without Levenberg-Marquardt's prior, only held-out rows keep a large model from learning the noise.
    held_out, length, solver = 0, options.epochs or options.steps, FULL_BATCH.get(name)
    evidence = solver is not None and solver.second_order
    if isinstance(data, Table) and options.optimizer == "auto" and not (evidence or validated or length):
        guarded = one_host and not data.on_disk and 20 <= len(data) < 30 * network.size
        held_out = min(len(data) // 6, 10_000) * guarded
    smoothness = "evidence" if evidence else "falling" if held_out and name == "adam" else 0.0
    rate = (NEW_RATE if new else TRAINED_RATE) if options.learning_rate is None else options.learning_rate
    return Recipe(
        name,
        grids,
        restarts,
        steps=length or (solver.most_steps if solver else None),
        learning_rate=rate if name == "adam" else None,
        smoothness=smoothness if options.smoothness is None else options.smoothness,  # type: ignore
        rows=rows,
        held_out=held_out,
        additive=rival,  # until the network has beaten it
    )
