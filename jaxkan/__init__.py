"""Fast B-spline Kolmogorov-Arnold networks in JAX and Flax."""

from jaxkan._attribution import Attribution, attribute
from jaxkan._files import load, read_metadata, save
from jaxkan._functions import Function
from jaxkan._grids import refine, update_grid
from jaxkan._inference import outside_grid, predict
from jaxkan._modules import KAN, Buffer, KANLayer, Knots
from jaxkan._pruning import prune
from jaxkan._training.fit import fit, fit_many
from jaxkan._training.result import FitResult, Interrupted

__all__ = [
    "KAN",
    "Attribution",
    "Buffer",
    "FitResult",
    "Function",
    "Interrupted",
    "KANLayer",
    "Knots",
    "attribute",
    "fit",
    "fit_many",
    "load",
    "outside_grid",
    "predict",
    "prune",
    "read_metadata",
    "refine",
    "save",
    "update_grid",
]
