"""Fast B-spline Kolmogorov-Arnold networks in JAX and Flax."""

from jaxkan._discovery.discover import discover
from jaxkan._discovery.result import Discovery
from jaxkan._equations.conditions import Condition
from jaxkan._equations.solve import solve
from jaxkan._fit.fit import fit, fit_many
from jaxkan._fit.result import FitResult, Interrupted, Recipe
from jaxkan._inference import outside_grid, predict
from jaxkan._interop.bspline import EdgeSpline, to_bspline
from jaxkan._interop.files import load, read_metadata, save
from jaxkan._interop.onnx_model import to_onnx
from jaxkan._interop.pykan import from_pykan
from jaxkan._model.functions import Function
from jaxkan._model.modules import KAN, Buffer, KANLayer, Knots, unconstrained
from jaxkan._plots.edge import plot_edge
from jaxkan._plots.front import plot_front
from jaxkan._plots.loss import plot_loss
from jaxkan._plots.network import plot
from jaxkan._problems.penalties import smoothness_penalty, sparsity_penalty
from jaxkan._surgery.attribution import Attribution, attribute
from jaxkan._surgery.embedded import update_grids
from jaxkan._surgery.grids import refine, update_grid
from jaxkan._surgery.pruning import prune
from jaxkan._symbolic.edges import Candidate, candidates, fix_edge, free_edge
from jaxkan._symbolic.formula import Constant, Formula, FormulaTerm
from jaxkan._symbolic.search import to_formula

__all__ = [
    "KAN",
    "Attribution",
    "Buffer",
    "Candidate",
    "Condition",
    "Constant",
    "Discovery",
    "EdgeSpline",
    "FitResult",
    "Formula",
    "FormulaTerm",
    "Function",
    "Interrupted",
    "KANLayer",
    "Knots",
    "Recipe",
    "attribute",
    "candidates",
    "discover",
    "fit",
    "fit_many",
    "fix_edge",
    "free_edge",
    "from_pykan",
    "load",
    "outside_grid",
    "plot",
    "plot_edge",
    "plot_front",
    "plot_loss",
    "predict",
    "prune",
    "read_metadata",
    "refine",
    "save",
    "smoothness_penalty",
    "solve",
    "sparsity_penalty",
    "to_bspline",
    "to_formula",
    "to_onnx",
    "unconstrained",
    "update_grid",
    "update_grids",
]
