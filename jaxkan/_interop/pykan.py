"""Opening pykan 0.2.8 checkpoints."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxkan import _checks
from jaxkan._arrays import cast
from jaxkan._interop.files import check_network
from jaxkan._interop.singularities import capped
from jaxkan._kernels import Settings
from jaxkan._model.functions import BASES, Function, find_function
from jaxkan._model.modules import KAN, to_model
from jaxkan._model.network import Layer, Network, Term

MAX_CONFIG_BYTES = 8 << 20
# What `base_fun` may be: one of pykan's words, or the full name of a class or function.
_BASES = {
    "silu": "silu",
    "identity": "linear",
    "zero": "zero",
    "kan.MultKAN.<lambda>": "zero",  # what prune_input makes of "zero"
    "torch.nn.modules.linear.Identity": "linear",
    **{f"torch.nn.modules.activation.{name}": name.lower() for name in ("SiLU", "ReLU", "Tanh")},
    **{f"torch.nn.functional.{name}": name for name in ("silu", "relu", "tanh")},
    **{f"torch.{name}": name for name in ("relu", "tanh")},
}
_RENAMED = {"x": "linear", "x^0.5": "sqrt", "1/sqrt(x)": "1/sqrt", "1/x^0.5": "1/sqrt", "sgn": "sign"}


def _read_config(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    def as_data(loader: Any, tag: str, node: Any) -> Any:
        """pykan dumps Python objects. NumPy's integers and tuples matter; of the rest, the full name."""
        if tag.endswith("multiarray.scalar"):
            return int.from_bytes(loader.construct_object(node.value[1]), "little")
        return loader.construct_sequence(node) if tag == "tuple" else tag.partition(":")[2]

    Loader.add_multi_constructor("tag:yaml.org,2002:python/", as_data)
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path.name} is over the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    return yaml.load(path.read_bytes(), Loader)


def _base(saved: object) -> str:
    if not isinstance(saved, str) or saved not in _BASES:
        raise ValueError(
            f"its base_fun is {saved!s:.100}, and pykan saves only that name. If it equals one of "
            f"{', '.join(BASES)}, say which with base=."
        )
    return _BASES[saved]


def _products(arity: int | list[list[int]], index: int, extra: int) -> tuple[int, ...]:
    """The arities of a layer's product nodes, which take `extra` more sums than they give nodes."""
    arities = iter(arity[index + 1] if extra else ()) if isinstance(arity, list) else itertools.repeat(arity)
    products: list[int] = []
    while sum(products) - len(products) < extra:
        products.append(_checks.integer("mult_arity", next(arities), 2))
    return tuple(products)


def _splines(grid: np.ndarray, coefficients: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """One layer's knots and coefficients, converted from pykan's.

    pykan's splines fade to 0 outside their knots, where ours follow their tangents. One more interval on each
    side, with coefficients of 0, makes those tangents 0 too.
    """
    flat = (np.ptp(grid, axis=1) == 0)[:, None]
    grid = np.where(flat, grid + np.maximum(abs(grid), 1) * np.arange(grid.shape[1]), grid)
    room = np.ptp(grid, axis=1, keepdims=True) / (grid.shape[1] - 1)
    padded = np.pad(np.where(flat, 0, coefficients), ((0, 0), (0, 0), (degree + 1, degree + 1)))
    return np.hstack([grid[:, :1] - room, grid, grid[:, -1:] + room]), padded


def _term(
    name: str, affine: np.ndarray, own: Sequence[Function]
) -> tuple[Function | None, list[float], float]:
    """pykan's `c * f(a * x + b) + d` as one of our functions, its (a, b, c), and d."""
    a, b, c, d = affine.tolist()
    if name == "cos":
        name, b = "sin", b + math.pi / 2
    elif name == "arccos":
        name, c, d = "arcsin", -c, d + c * math.pi / 2
    return None if name == "0" else find_function(_RENAMED.get(name, name), own), [a, b, c], d


def _layer(
    state: dict[str, Any], config: dict[str, Any], index: int, shift: np.ndarray, own: Sequence[Function]
) -> Layer:
    """Convert layer `index` of pykan's state.

    `shift` is the previous layer's node bias, which becomes this layer's centre. Every other scale and bias
    of pykan's is folded into the weights.
    """
    grid, coefficients, mask, base, spline = (
        np.array(state[f"act_fun.{index}.{name}"], float)
        for name in ("grid", "coef", "mask", "scale_base", "scale_sp")
    )
    degree = _checks.integer("the degree", grid.shape[1] - 1 - coefficients.shape[2], 1, 5)
    knots, coefficients = _splines(grid, (coefficients * spline[..., None]).transpose(1, 0, 2), degree)
    weight = np.concatenate([coefficients, base.T[..., None]], axis=2) * mask.T[..., None]
    scale, bias = (np.array(state[f"subnode_{name}_{index}"], float) for name in ("scale", "bias"))
    node_scale = state[f"node_scale_{index}"]
    layer = Layer(
        weight,
        bias,
        knots,
        np.stack([-shift, np.ones_like(shift)]),
        None if mask.all() else mask.T != 0,
        settings=Settings(degree, config["base"]),
        products=_products(config["mult_arity"], index, len(scale) - len(node_scale)),
    )
    for group, factor in zip(layer.groups, node_scale, strict=True):
        scale[group[0]] *= factor
        bias[group[0]] *= factor
    terms, constants = [], []
    active = state[f"symbolic_fun.{index}.mask"] * bool(config["symbolic_enabled"])
    for o, i in np.argwhere(active).tolist():
        size = float(active[o, i]) * scale[o]
        name = config[f"symbolic.funs_name.{index}"][o][i]
        function, (a, b, c), d = _term(name, state[f"symbolic_fun.{index}.affine"][o, i], own)
        bias[o] += size * d
        if function:
            terms.append(Term(i, o, function if config["y_th"] is None else capped(function, config["y_th"])))
            constants.append((a, b, size * c))
    layer = layer.replace(weight=weight * scale[:, None, None], bias=bias)
    return layer.with_terms(np.zeros_like(layer.splines), terms, constants)


def from_pykan(
    prefix: str | os.PathLike[str],
    *,
    param_dtype: DTypeLike | None = None,
    functions: Iterable[Function] = (),
    base: str | None = None,
    singularity_avoiding: bool = False,
    y_th: float = 10.0,
) -> KAN:
    """The model that pykan's `saveckpt(prefix)` wrote, with the same outputs wherever those are finite.

    It needs neither pykan nor PyTorch, and nothing in the files is run.

    Args:
        prefix: The path up to "_config.yml" and "_state", such as "model/0.1".
        param_dtype: The default is the checkpoint's own.
        functions: Your `Function`s for any names that you added to pykan's library.
        base: The base activation, as in `KANLayer`, if `base_fun` was a lambda or a class of your own.
        singularity_avoiding, y_th: As you passed them to pykan's `forward`; a checkpoint does not hold
            them. Without them, an argument outside a function's domain, for which pykan gives NaN,
            is held at the domain's edge.
    """
    from jaxkan._interop.torch_files import read_tensors

    if base is not None and base not in BASES:
        raise ValueError(f"base must be one of {', '.join(BASES)}, but is {base!r}.")
    if not 0 < y_th < math.inf:
        raise ValueError(f"y_th must be a positive number, but is {y_th!r}.")
    paths = [Path(f"{os.fspath(prefix)}_{part}") for part in ("config.yml", "state")]
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}: pass the prefix that was given to saveckpt.")
    try:
        with np.errstate(all="ignore"):
            config, state, own = _read_config(paths[0]), read_tensors(paths[1]), list(functions)
            config["base"] = base or _base(config["base_fun_name"])
            config["y_th"] = float(y_th) if singularity_avoiding else None
            layers: list[Layer] = []
            shift = np.zeros(len(state["act_fun.0.grid"]))
            while f"act_fun.{len(layers)}.grid" in state:
                layers.append(_layer(state, config, len(layers), shift, own))
                shift = np.array(state[f"node_bias_{len(layers) - 1}"], float)
            dtype = param_dtype or state["act_fun.0.coef"].dtype
            scaling = np.stack([shift, np.ones_like(shift)])
            network = cast(Network(tuple(layers), scaling, layers[0].shape.inputs), dtype)
            check_network(network)
    except Exception as error:  # YAML, zip and pickle each fail in many ways of their own.
        cause = (
            f"it lacks {error}" if isinstance(error, KeyError) else f"{error!s:.400}" or type(error).__name__
        )
        raise ValueError(f"{prefix} cannot be read as a pykan 0.2.8 checkpoint: {cause}") from None
    return to_model(network, dtype)
