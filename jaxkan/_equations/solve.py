"""`solve`: the checks, the run and the result."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkan import _checks, _sharding
from jaxkan._arrays import to_host, usual_promotion
from jaxkan._equations import knots, plans
from jaxkan._equations.conditions import Condition, Unknowns, check, input_names, listed
from jaxkan._equations.problem import Equations, covered
from jaxkan._equations.programs import Programs, visited
from jaxkan._equations.schedule import Schedule
from jaxkan._fit.loop import drive
from jaxkan._fit.recipe import MAX_LM_PARAMETERS
from jaxkan._fit.result import FitResult, Recipe, delivered, history
from jaxkan._model.modules import KAN, origin, to_model, to_network
from jaxkan._model.network import Network


def _programs(network: Network, conditions: Any, unknowns: int, new: bool) -> Programs:
    """With room for the largest network that a plan may come to."""
    own = tuple(1 if new else layer.shape.grid for layer in network.layers)
    ladders = [plan.ladder(network) for plan in (plans.RIDGES, plans.FRONTS)]
    if (
        least := max(plans.size(network, ladder[0] if new else own) for ladder in ladders)
    ) > MAX_LM_PARAMETERS:
        raise ValueError(
            f"solve takes up to {MAX_LM_PARAMETERS:,} parameters, but this model needs {least:,}: "
            "use fewer nodes. Six hidden nodes suit most equations in two variables."
        )
    finest = [tuple(map(max, own, ladder[-1])) for ladder in ladders]
    length = max(plans.size(network, grids) for grids in finest)
    slides = sum(layer.shape.inputs for layer in network.layers)
    return Programs(conditions, length + slides + unknowns, max(map(max, finest)))


@_sharding.no_context_mesh()
def solve(
    model: KAN,
    conditions: Sequence[Condition],
    *,
    unknowns: Mapping[str, Any] | None = None,
    steps: int = 200,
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
        A `FitResult` with the new `model` and the `unknowns`.

    Example:
        >>> decay = Condition(lambda u, t: jax.jacfwd(u)(t)[0, 0] + u(t)[0], np.linspace(0, 5, 100))
        >>> start = Condition(lambda u, t: u(t), [0.0], [1.0])
        >>> result = solve(KAN([1, 1], rngs=nnx.Rngs(0)), [decay, start])
        >>> round(float(result.model([1.0])[0]), 4)
        0.3679
    """
    network, new, given = to_network(model), origin(model).new, listed(conditions)
    network.refuse_constraints("solve")
    dtype, steps = network.dtype, _checks.integer("steps", steps, 1)
    if not (isinstance(tolerance, int | float | np.floating) and 0 <= tolerance < 1):
        raise ValueError(f"tolerance must be a number from 0 to below 1, but is {tolerance!r}.")
    network, constants = network.replace(feature_names=input_names(network, given)), Unknowns.of(unknowns)
    with jax.enable_x64(), usual_promotion():
        checked = check(network, given, constants)
        programs = _programs(network, checked, len(constants.guess), new)
        points = visited(checked, network, constants.guess)
        _checks.resolved("the points", points, dtype)
        if not new:
            layers = (knots.refit(layer, layer.knots, plans.DEGREE) for layer in to_host(network).layers)
            network = covered(to_host(network).replace(layers=tuple(layers)), points)
        units = [np.ones(condition.values.shape[1]) for condition in checked]
        schedule = Schedule(
            Equations(programs, points, units, constants.guess, ()), network, new, steps, tolerance
        )
        error = drive(schedule.snapshots(), progress).error
    leader = schedule.leader
    best, (run,) = leader.best, leader.team.runs
    if error is not None:
        status = "interrupted"
    elif not schedule.solved and best.score > schedule.first_score * (0.25 if new else 1 - 1e-9):
        status = "poor" if new else "unimproved"
    elif run.status == "diverged":
        status = "diverged"
    else:
        status = "converged" if schedule.solved or leader.ended else "finished"
    grids = tuple(dict.fromkeys(check.grid for check in run.checks))
    recipe = Recipe("lm", grids, len(schedule.climbs), steps, smoothness="falling")
    found = {
        name: a.copy() if a.ndim else float(a) for name, a in constants.named(best.extras.unknowns).items()
    }
    solution = model if status == "unimproved" else to_model(best.network, dtype)
    return delivered(FitResult(solution, history(run.checks), status, "lm", recipe, found), error)
