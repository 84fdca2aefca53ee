"""The settings that must match for a run to resume from a checkpoint.

The keys are words that the user knows, since an error lists those that differ.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _sharding
from jaxkan._fit.options import Options
from jaxkan._fit.result import Recipe
from jaxkan._fit.sources import Data, Sampler, Stream
from jaxkan._fit.start import Member
from jaxkan._fit.tables import Table
from jaxkan._interop import files
from jaxkan._model.initial import SHALLOW
from jaxkan._programs import Traced
from jaxkan._solvers import optimizers


def _summary(*arrays: ArrayLike) -> list[float]:
    """A fingerprint of the arrays that depends on their values and order, but tolerates rounding.

    Each array gives two weighted sums, of its positive and of its negative parts. Neither can cancel, so they
    can be compared by their relative difference.
    """
    parts = [np.asarray(array, np.float64).ravel() for array in arrays]
    waves = [1.5 + np.cos(np.arange(len(part))) for part in parts]
    return [float(w @ np.maximum(sign * p, 0)) for p, w in zip(parts, waves, strict=True) for sign in (1, -1)]


def _contents(data: Data | None, options: Options) -> list[str] | list[float] | None:
    """A fingerprint of the data: a hash of a table, a `_summary` of a sampler, and None for a stream.

    A sampler's batches are computed on the device, and another device may round them differently.
    """
    if isinstance(data, Table):
        return _sharding.from_each_host(np.bytes_(data.digest()), options.mesh).astype(str).tolist()
    if isinstance(data, Sampler):
        return _summary(*(part for a in data.sample()[:2] for part in (a, a - a.mean(0, np.float64))))
    return None


def fingerprint(members: Sequence[Member], options: Options, recipe: Recipe, version: int) -> dict[str, Any]:
    """The run's settings as JSON data, in the form that checkpoints of this format `version` store."""
    first, own = members[0], Traced(options.optimizer) if recipe.optimizer == "optax" else None
    network, repeatable, custom = first.given, not isinstance(first.data, Stream), first.loss.kind == "custom"
    described = files.describe(network) | ({"fitted": not first.origin.new} if version > 1 else {})
    settings = {
        "model": [described, str(network.dtype), [list(layer.shape) for layer in network.layers]],
        "model's weights": _summary(*jax.tree.leaves(network.params)),
        "seed": first.seed,
        "restarts": len(members),
        "number of hosts": _sharding.host_count(options.mesh),
        "loss": first.loss.kind,
        "custom loss": float(first.scales.unit[0]) if custom and repeatable else None,
        "batch_size": recipe.batch_size,
        "epochs or steps": recipe.steps or options.epochs,
        "optimizer": own and optimizers.behaviour(own, network.params, recipe.steps or 1000),
    }
    names = "learning_rate", "grids", "update_grids", "sparsity", "smoothness"
    settings |= {name: getattr(options, name) for name in names}
    if version == 1:
        if len(network.layers) > SHALLOW:  # The same seed gave such a model other weights then.
            del settings["model's weights"]
        settings["data"] = _summary(*first.sample) if repeatable else None
        settings["validation"] = _sharding.from_each_host(len(first.validation or ()), options.mesh).tolist()
    else:
        settings["optimizer"] = [recipe.optimizer, settings["optimizer"]]
        settings["model's knots"] = _summary(*(a for one in network.layers for a in (one.knots, one.scaling)))
        settings["data"], settings["validation"] = (
            _contents(d, options) for d in (first.data, first.validation)
        )
        if custom and repeatable:
            settings["custom loss"] = _summary(first.losses(first.start, first.sample), first.scales.unit)
    return json.loads(json.dumps(settings, default=float))


def same(old: object, new: object) -> bool:
    """Whether two entries agree up to rounding. Dictionaries are compared on the keys that both have."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(same(old[key], new[key]) for key in old.keys() & new.keys())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(same, old, new))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=1e-5) or (math.isnan(old) and math.isnan(new))
    return bool(old == new)
