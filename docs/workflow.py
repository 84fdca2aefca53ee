"""Draws the README's picture: python docs/workflow.py"""

from pathlib import Path

import numpy as np
from flax import nnx
from matplotlib.figure import Figure

import jaxkan

x = np.random.default_rng(0).uniform(-1, 1, (1000, 2))
y = np.exp(np.sin(np.pi * x[:, 0]) + x[:, 1] ** 2)
sparse = jaxkan.fit(jaxkan.KAN([2, 5, 1], rngs=nnx.Rngs(0)), x, y, sparsity=1e-3).model
pruned = jaxkan.fit(jaxkan.prune(sparse, x), x, y, grids=(5, 10)).model
formula = jaxkan.to_formula(pruned, x, y, names=("x", "y"))

figure = Figure(figsize=(9, 3.2), layout="constrained")
panels = {"fit": sparse, "prune": pruned, f"${formula.latex()}$": formula.model}
for ax, (title, model) in zip(figure.subplots(1, 3, width_ratios=(10, 6, 6)), panels.items(), strict=True):
    jaxkan.plot(model, x, names=formula.names, ax=ax)
    ax.set_title(title)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=130, bbox_inches="tight")
