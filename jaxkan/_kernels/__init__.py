"""Ways to evaluate a layer's splines, and the choice among them.

Throughout, `weight` is (out, in, grid + degree + 1), with the base activation's weight last. `knots` is
(in, grid + 1), `x` is (in, batch), and the result is (out, batch).
"""

from jaxkan._kernels.choice import Evaluate, evaluate
from jaxkan._kernels.dense import contract, features, host_features
from jaxkan._kernels.settings import Settings, Shape

__all__ = ["Evaluate", "Settings", "Shape", "contract", "evaluate", "features", "host_features"]
