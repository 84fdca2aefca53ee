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
# Adam's peak learning rates. That for a trained model is lower, so that the first steps do not undo it.
NEW_RATE, TRAINED_RATE = 0.06, 0.01
# The most operations in a step for which "auto" takes "lm", keyed by whether the loss is a regression. A run
# has about 100 steps, so a classifier's limit matches the 3e11 or so of a default run of Adam, compilation
# included. A regression gets five times that, since second-order steps can gain it many digits.
_MOST_WORK = {True: 1e10, False: 2e9}
# The operations that all restarts together may cost, at about 40 steps each. It is less than a run of Adam.
_RACE_WORK = 8e10
# No rows are held out from a table with this many rows for each parameter. Overfitting then adds only about
# 1/30 of the noise to the error, which is less than holding rows out would cost.
_ROWS_A_PARAMETER = 30


def _size(network: Network, grid: int | None) -> int:
    """The network's number of parameters on this grid."""
    for layer in network.layers:
        _checks.layer_size(*layer.shape[:2], grid or layer.shape.grid, layer.shape.degree)
    more = (int(layer.splines.sum()) * (grid - layer.shape.grid) for layer in network.layers if grid)
    return network.size + sum(more)


def _work(network: Network, grid: int | None, rows: int) -> float:
    """The estimated cost of a step of "lm", in floating-point operations at the speed of a matmul.

    It reads no clock, so the same call always makes the same choice. The terms rows * out * size^2 and size^3
    count J^T J and the factorisations. The others are NumPy's passes over the bases, the Jacobian and the
    matrix, and its overhead for each layer, weighted by how much slower than a matmul they run.
    """
    size, nodes = _size(network, grid), sum(layer.shape.inputs for layer in network.layers)
    per_row = network.out_features * size * (size + 67) + 6700 * nodes
    return rows * per_row + 4 / 3 * size**2 * (size + 1000) + 1.3e7 * len(network.layers)


def _affords_lm(network: Network, grids: tuple[int, ...], rows: int, options: Options) -> bool:
    """Whether "lm" is within its limit on average. Adam too pays for each grid, by compiling again."""
    work = [_work(network, grid, rows) for grid in grids or [None]]
    return sum(work) / len(work) <= _MOST_WORK[options.loss.regression]


def _worthwhile_grids(
    network: Network, grids: tuple[int, ...], rows: int, options: Options
) -> tuple[int, ...]:
    """The grids that a default regression trains on. Its result is then refined to the one asked for."""

    def up_to(most: int) -> tuple[int, ...]:
        return tuple(dict.fromkeys(min(grid, most) for grid in grids or [network.grid]))

    # Intervals beyond one for each row cost time, and nothing could fill them in.
    if max(grids or [network.grid]) > rows:
        grids = up_to(rows)
    if not grids or _affords_lm(network, grids, rows, options):
        return grids
    # A grid with more parameters than targets gains little. It is not worth the digits that Adam would lose.
    splines = sum(int(layer.splines.sum()) for layer in network.layers)
    supported = network.grid + (rows * network.out_features - network.size) // max(splines, 1)
    coarser = up_to(max(supported, grids[0]))
    return coarser if _affords_lm(network, coarser, rows, options) else grids


def _optimizer(network: Network, grids: tuple[int, ...], rows: int | None, options: Options) -> str:
    """The name of the optimiser to use. `rows` is None if the data has to come in minibatches."""
    size = _size(network, max(grids, default=None))
    if options.full_batch and size > (most := options.full_batch.most_parameters):
        raise ValueError(
            f"optimizer={options.optimizer!r} takes up to {most:,} parameters, but this model has "
            f"{size:,}: use 'lbfgs' or 'adam'."
        )
    if options.full_batch and options.full_batch.second_order:
        network.refuse_constraints(f"optimizer={options.optimizer!r}")
    if options.optimizer != "auto":
        return options.optimizer if isinstance(options.optimizer, str) else "optax"
    # A constraint puts corners in the loss, at which a line search stalls.
    if rows is None or network.constrained:
        return "adam"
    if options.loss.kind == "custom":
        return "lbfgs" if rows * size <= 5e6 else "adam"
    return "lm" if _affords_lm(network, grids, rows, options) else "adam"


def _restarts(network: Network, grid: int | None, rows: int, options: Options, name: str) -> int:
    """How many initial weights to try with the optimiser `name`. A single layer needs only one."""
    if options.restarts or len(network.layers) == 1 or name not in FULL_BATCH:
        return options.restarts or 1
    if not FULL_BATCH[name].second_order:
        return 4 if options.optimizer == "auto" else 1
    affordable = _RACE_WORK / (40 * _work(network, grid, min(rows, SEARCH_ROWS)))
    # Every third start is of another kind (see `Race.first`). So three are tried even at twice the budget.
    return int(np.clip(affordable, 1 if affordable < 1.5 else 3, 12))


def merges_copies(table: Table, options: Options) -> bool:
    """Whether to merge identical rows into one weighted row.

    That matters where `fit` estimates the noise or holds rows out: copies would pass for noiseless data.
    """
    automatic = options.optimizer == "auto" and not options.minibatch_options
    judges = options.full_batch.second_order if options.full_batch else automatic
    few = len(table) < 1000 * table.columns.network.size
    # A loss of the user's may return one number for all rows, which cannot be weighted.
    return judges and few and not table.on_disk and options.loss.kind != "custom"


def is_default_regression(data: Data, options: Options) -> bool:
    """Whether this is a regression on a table in memory, for which the user has left training to "auto"."""
    given = options.epochs, options.steps, options.sparsity, options.minibatch_options
    plain = options.optimizer == "auto" and options.smoothness is None and not any(given)
    return plain and options.loss.regression and isinstance(data, Table) and not data.on_disk


def tempered(data: Table, validation: Table | None, options: Options) -> Tempered | None:
    """The loss that replaces "mse" in a default regression with outlying targets. None if there are none."""
    if not (is_default_regression(data, options) and options.loss.kind == "mse"):
        return None
    tables = [data] if validation is None or validation.on_disk else [data, validation]
    y = np.concatenate([table.y for table in tables])
    # The inputs are looked at only if some target stands out.
    if Tempered.of(y[:, :0], y).shares(y).min() == 1:
        return None
    loss = Tempered.of(np.concatenate([table.x for table in tables]), y)
    return loss if loss.shares(y).min() < 1 else None


def choose(data: Data, new: bool, validated: bool, options: Options, batched: bool) -> Recipe:
    """Make every choice of the run, except its steps and batch size, which `Minibatch` works out.

    `new` says that the model is untrained, `validated` that the user gave validation rows, and `batched` that
    full-batch solvers are ruled out.
    """
    network, grids = data.columns.network, tuple(options.grids or ())
    one_host, rows = _sharding.host_count(options.mesh) == 1, len(data) if isinstance(data, Table) else 0
    if (options.restarts or 1) > 1 and not new:
        raise ValueError("restarts draws new weights, but this model is already trained: pass a new one.")
    if (options.restarts or 1) > 1 and (isinstance(data, Stream) or not one_host):
        raise ValueError("restarts needs arrays or a function of a key, on one host: leave it out.")
    # The additive baseline needs a node for each output in every layer.
    room = all(len(layer.groups) >= network.out_features for layer in network.layers)
    free = new and options.update_grids and not batched and is_default_regression(data, options)
    if baseline := free and room and rows >= FEWEST_ROWS and not network.constrained:
        # With more columns than rows, no network can tell which of them matter.
        if network.in_features > rows:
            return Recipe("additive", grids or None, rows=rows, additive=True)
        grids = _worthwhile_grids(network, grids, rows, options)
    whole = None if batched or options.minibatch_options else rows or None
    name = _optimizer(network, grids, whole, options)
    restarts = _restarts(network, grids[0] if grids else None, rows, options, name) if new else 1
    held_out, length, solver = 0, options.epochs or options.steps, FULL_BATCH.get(name)
    evidence = solver is not None and solver.second_order
    # Without the evidence, only held-out rows keep a large model from learning the noise.
    if isinstance(data, Table) and options.optimizer == "auto" and not (evidence or validated or length):
        few = one_host and not data.on_disk and 20 <= rows < _ROWS_A_PARAMETER * network.size
        held_out = min(rows // 6, 10_000) if few else 0
    # A constrained edge cannot oscillate, and is slow to leave the line that a strong first penalty makes of
    # it.
    smoothness = "evidence" if evidence else "falling" if held_out and not network.constrained else 0.0
    rate = (NEW_RATE if new else TRAINED_RATE) if options.learning_rate is None else options.learning_rate
    return Recipe(
        name,
        grids or None,
        restarts,
        steps=length or (solver.most_steps if solver else None),
        learning_rate=rate if name == "adam" else None,
        smoothness=smoothness if options.smoothness is None else options.smoothness,  # type: ignore
        rows=rows or None,
        held_out=held_out,
        additive=baseline,  # until the network has beaten it
    )
