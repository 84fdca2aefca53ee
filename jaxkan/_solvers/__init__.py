"""The solvers, one to a file. A new full-batch one is a `FullBatchSolver` with a line in `FULL_BATCH`."""

from jaxkan._solvers.lbfgs import Lbfgs
from jaxkan._solvers.levenberg import Levenberg
from jaxkan._solvers.solver import FullBatchSolver

FULL_BATCH: dict[str, type[FullBatchSolver]] = {"lm": Levenberg, "lbfgs": Lbfgs}
