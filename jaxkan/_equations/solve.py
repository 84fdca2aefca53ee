"""`solve`: the checks, the run and the result."""

import warnings
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks, _sharding
from jaxkan._arrays import to_host, usual_promotion
from jaxkan._equations import knots, plans, review, sampling
from jaxkan._equations.conditions import Checked, Condition, Unknowns, check, input_names, listed
from jaxkan._equations.gaps import Gaps
from jaxkan._equations.problem import Equations
from jaxkan._equations.programs import Programs, visited
from jaxkan._equations.refinement import Refinement
from jaxkan._equations.schedule import Schedule
from jaxkan._fit.loop import drive
from jaxkan._fit.recipe import MAX_LM_PARAMETERS
from jaxkan._fit.result import FitResult, Recipe, delivered, history
from jaxkan._model.modules import KAN, origin, to_model, to_network
from jaxkan._model.network import Network
from jaxkan._surgery.grids import center_and_size


def _programs(network: Network, conditions: list[Checked], unknowns: int, new: bool) -> Programs:
    """Compile the conditions, with room for the largest network that either plan can reach."""
    own = tuple(1 if new else layer.shape.grid for layer in network.layers)
    all_stages = [plan.stages(network) for plan in (plans.RIDGES, plans.FRONTS)]
    least = max(plans.size(network, stages[0] if new else own) for stages in all_stages)
    if least > MAX_LM_PARAMETERS:
        raise ValueError(
            f"solve takes up to {MAX_LM_PARAMETERS:,} parameters, but this model needs {least:,}: "
            "use fewer nodes. Six hidden nodes suit most equations in two variables."
        )
    finest = [tuple(map(max, own, stages[-1])) for stages in all_stages]
    length = max(plans.size(network, grids) for grids in finest)
    slides = sum(layer.shape.inputs for layer in network.layers)
    return Programs(conditions, length + slides + unknowns, max(map(max, finest)))


def _problem(network: Network, conditions: list[Checked], guess: np.ndarray, new: bool) -> Equations:
    """The conditions as a problem, in the user's units."""
    programs, points = _programs(network, conditions, len(guess), new), visited(conditions, network, guess)
    _checks.resolved("the points", points, network.dtype)
    rows, units = sampling.training_rows(conditions), [np.ones(one.values.shape[1]) for one in conditions]
    gaps = Gaps(programs, rows, center_and_size(points.T)[1], network.out_features)
    return Equations(programs, points, guess, rows, units, gaps=gaps)


def _warn(leader: Refinement, constants: Unknowns, dtype: np.dtype) -> None:
    """Warn of unknowns that the conditions leave open, and of outputs that `dtype` is too coarse for."""
    loose = constants.named(review.undetermined(leader.problem, leader.best))
    if names := [name for name, entries in loose.items() if entries.any()]:
        message = f"The conditions do not determine the unknowns {names}: other values fit them equally well."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    if (coarse := review.rounded(leader.problem, leader.best, dtype)).any():
        message = (
            f"Output {coarse.argmax()} varies too little for its size, and {dtype} rounds away part of that: "
            "solve for its difference from a constant, or use a float64 model."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)


@_sharding.no_context_mesh()
def solve(
    model: KAN,
    conditions: Sequence[Condition],
    *,
    unknowns: Mapping[str, ArrayLike] | None = None,
    steps: int = 400,
    tolerance: float = 5e-8,
    progress: bool | None = None,
) -> FitResult:
    """Fit a model to equations, boundary conditions and measurements, and find their unknown constants.

    It scales the model to the points, weighs the conditions, places and refines the knots, and trains
    by Levenberg-Marquardt in float64. The splines of the result have degree 5.

    Args:
        model: A new `KAN`, which gives the widths, the dtype and the seed; or a trained one to go on from.
        conditions: What the solution has to satisfy.
        unknowns: A first guess for each constant, a number or an array. Every residual then gets this
            dict, with the current values, as a third argument.
        steps: The most steps.
        tolerance: Stop when the residuals stand for a ripple of this share of the solution's spread.
            The default is near what float32, and the normal equations in float64, can resolve.
        progress: Whether to show a progress bar. By default only on a terminal.

    Returns:
        A `FitResult` with the new `model`, the `unknowns` and each condition's `residuals`. Check its
        `status`: only "converged" says that the conditions are met.

    Example:
        >>> decay = Condition(lambda u, t: jax.jacfwd(u)(t)[0, 0] + u(t)[0], np.linspace(0, 5, 100))
        >>> start = Condition(lambda u, t: u(t), [0.0], [1.0])
        >>> result = solve(KAN([1, 1], rngs=nnx.Rngs(0)), [decay, start])
        >>> round(float(result.model([1.0])[0]), 4)
        0.3679
    """
    network, new, given = to_network(model), origin(model).new, listed(conditions)
    network.refuse_constraints("solve")
    steps = _checks.integer("steps", steps, 1)
    if not (isinstance(tolerance, int | float | np.floating) and 0 <= tolerance < 1):
        raise ValueError(f"tolerance must be a number from 0 to below 1, but is {tolerance!r}.")
    network, constants = network.replace(feature_names=input_names(network, given)), Unknowns.of(unknowns)
    dtype, residuals = network.dtype, np.full(len(given), np.nan)
    with jax.enable_x64(), usual_promotion():
        problem = _problem(network, check(network, given, constants), constants.guess, new)
        if not new:
            layers = (knots.refit(layer, layer.knots, plans.DEGREE) for layer in to_host(network).layers)
            network = knots.covered(to_host(network).replace(layers=tuple(layers)), problem.points)
        schedule = Schedule(problem, network, new, steps, tolerance)
        error = drive(schedule.snapshots(), progress).error
        leader, status = schedule.leader, "interrupted"
        if error is None:
            status, numbers = schedule.status(), [one.number for one in problem.programs.conditions]
            residuals[numbers] = review.residuals(leader.problem, leader.best)
            _warn(leader, constants, dtype)
    checks, found = leader.run.checks, constants.named(leader.best.extras.unknowns)
    grids = tuple(dict.fromkeys(check.grid for check in checks))
    result = FitResult(
        model if status == "unimproved" else to_model(leader.best.network, dtype),
        history(checks),
        status,
        "lm",
        Recipe("lm", grids, len(schedule.refinements), steps, smoothness="falling"),
        unknowns={name: value.copy() if value.ndim else float(value) for name, value in found.items()},
        residuals=tuple(residuals.tolist()),
    )
    return delivered(result, error)
