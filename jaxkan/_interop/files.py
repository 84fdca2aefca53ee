"""Model files: one safetensors file, whose header describes the network in JSON."""

import contextlib
import glob
import json
import os
import secrets
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import DTypeLike

from jaxkan import _checks
from jaxkan._interop.singularities import capped_by_name
from jaxkan._kernels import Settings
from jaxkan._model.constraints import Constraint
from jaxkan._model.functions import BASES, FUNCTIONS, Function, find_function
from jaxkan._model.initial import Origin
from jaxkan._model.modules import KAN, KANLayer, only_layer, origin, to_model, to_network
from jaxkan._model.network import Layer, Network, Term
from jaxkan._model.powers import power_by_name

FORMAT_VERSION = 2
MAX_FILE_BYTES = 64 << 30
_KEY = "jaxkan"
ARRAYS = "weight", "bias", "knots", "scaling", "mask", "constants"


def describe(network: Network) -> dict[str, Any]:
    """Everything about a network apart from its arrays, as JSON data."""
    layers = [
        layer.settings.describe()
        | {
            "use_bias": layer.use_bias,
            "products": [int(arity) for arity in layer.products],
            "terms": [
                # A user's function may take a built-in name, and must not come back as the built-in.
                [int(i), int(o), function.name, FUNCTIONS.get(function.name) == function]
                for i, o, function in layer.terms
            ],
        }
        | (layer.constraint._asdict() if layer.constraint else {})
        for layer in network.layers
    ]
    columns = None if network.columns is None else [int(column) for column in network.columns]
    return {
        "in_features": network.in_features,
        "columns": columns,
        "feature_names": network.feature_names,
        "layers": layers,
    }


def save(
    model: KAN | KANLayer, path: str | os.PathLike[str], *, metadata: dict[str, Any] | None = None
) -> None:
    """Write the model to one safetensors file. An existing file is replaced whole or not at all.

    Args:
        model: The model.
        path: Where to write; ".safetensors" is the usual ending.
        metadata: A dictionary of JSON data to keep with the model; `read_metadata` returns it.

    Raises:
        ValueError: `load` would not open the model, as when a weight is NaN. Nothing is written.
    """
    if not isinstance(metadata, dict | None):
        raise TypeError(f"metadata must be a dictionary, but is a {type(metadata).__name__}.")
    network = jax.device_get(to_network(model))
    try:
        check_network(network)
    except ValueError as error:
        raise ValueError(f"The model cannot be saved, since {error}. {path} was left as it was.") from None
    arrays = {"scaling": network.scaling} | {
        f"layers.{index}.{name}": getattr(layer, name)
        for index, layer in enumerate(network.layers)
        for name in ARRAYS
    }
    header = {
        "version": FORMAT_VERSION,
        "single_layer": isinstance(model, KANLayer),
        **origin(model)._asdict(),
        "metadata": metadata or {},
    }
    content = safetensors.numpy.save(
        {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None},
        {_KEY: json.dumps(header | describe(network))},
    )
    write_whole(path, content)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Lock a file, which is made if need be, until the block or the process ends. False if another holds it.

    Where there are no such locks, as on Windows and some mounted buckets, it counts as free.
    """
    if sys.platform == "win32":
        yield True
        return
    import fcntl

    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            free = True
        except OSError as error:
            free = not isinstance(error, BlockingIOError)
        yield free


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file that, whenever the process dies, is either complete or as it was before."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {target.parent} does not exist.")
    # A draft that nobody holds is from a writer that was killed.
    for old in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.part"):
        with contextlib.suppress(OSError), locked(old) as abandoned:
            if abandoned:
                old.unlink()
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        with locked(draft):
            with draft.open("wb") as file:
                # There may be no old file, or no permissions to set, as on a mounted bucket.
                with contextlib.suppress(OSError):
                    draft.chmod(target.stat().st_mode & 0o777)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _read_header(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB for a model file.")
    if not path.is_file():
        raise ValueError(f"{path} is not a file: pass the file that jaxkan.save wrote.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_KEY)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a jaxkan model file ({error}).") from None
    if text is None:
        raise ValueError(
            f"{path} is a safetensors file, but not a jaxkan model: jaxkan.save did not write it."
        )
    try:
        header = json.loads(text)
        version = _checks.integer("version", header["version"], 1)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its header cannot be read ({error}).") from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the version {FORMAT_VERSION} that this "
            "release reads: upgrade jaxkan-witness."
        )
    return header


def read_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `metadata` that was given to `save`, without loading the model."""
    metadata = _read_header(Path(path)).get("metadata")
    if not isinstance(metadata, dict):
        raise ValueError(f"{path} is damaged: its metadata is not a JSON object.")
    return metadata


class _MissingFunctionError(Exception):
    pass


def _read_layer(entry: dict[str, Any], arrays: list[Any], own: dict[str, Function]) -> Layer:
    weight, bias, knots, scaling, mask, constants = arrays
    terms = []
    for i, o, name, built_in in entry["terms"]:
        function = (
            find_function(name) if built_in else own.get(name) or capped_by_name(name) or power_by_name(name)
        )
        if function is None:
            raise _MissingFunctionError(name)
        terms.append(Term(i, o, function))
    degree = _checks.integer("degree", entry["degree"], 1, 5)
    settings = Settings.of(degree, BASES[entry["base"]].name, entry["dtype"], entry["precision"])
    products = tuple(_checks.integer("an arity", arity, 2) for arity in entry["products"])
    constraint = Constraint.of(entry.get("monotone", 0), entry.get("curvature"), len(knots))
    statics = settings, products, tuple(terms), bool(entry.get("use_bias", True)), constraint
    return Layer(weight, bias, knots, scaling, mask, constants, *statics)


def _read_origin(header: dict[str, Any], network: Network) -> Origin:
    """Whether the stored model is new, and whether its knots are the user's."""
    if header["version"] > 1:
        return Origin(bool(header["new"]), bool(header["own_knots"]))
    # Version 1 set "fitted" only in this library's own calls. Other training shows in biases that are not 0.
    new = not header["fitted"] and not any(layer.bias.any() for layer in network.layers)
    even = (
        np.allclose(one.knots, np.linspace(-1, 1, one.shape.grid + 1), atol=1e-6) for one in network.layers
    )
    return Origin(new, not all(even))


def check_network(network: Network) -> None:
    """Raise `ValueError` unless the arrays of a network are finite and fit together."""

    def expect(name: str, array: np.ndarray | None, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        if array is None or array.shape != shape or array.dtype != dtype or not np.isfinite(array).all():
            raise ValueError(f"{name} is not a finite {np.dtype(dtype)} array of shape {shape}")

    nodes = _checks.integer("in_features", network.in_features, 1, _checks.MAX_WIDTH)
    if network.feature_names is not None and list(map(type, network.feature_names)) != [str] * nodes:
        raise ValueError(f"the column names are not {nodes} strings")
    if network.columns is not None:
        nodes = len([_checks.integer("a column", column, 0, nodes - 1) for column in network.columns])
    dtype = network.dtype
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"the weights are {dtype}, not float32 or float64")
    for index, layer in enumerate(network.layers):
        _, sums, grid, degree = layer.shape
        _checks.layer_size(nodes, sums, grid, degree)
        expect(f"weight {index}", layer.weight, (sums, nodes, grid + degree + 1), dtype)
        expect(f"bias {index}", layer.bias, (sums,), dtype)
        expect(f"knots {index}", layer.knots, (nodes, grid + 1), dtype)
        expect(f"scaling {index}", layer.scaling, (2, nodes), dtype)
        if layer.mask is not None:
            expect(f"mask {index}", layer.mask, (sums, nodes), np.bool_)
        if layer.terms or layer.constants is not None:
            expect(f"constants {index}", layer.constants, (len(layer.terms), 3), dtype)
        for term in layer.terms:
            _checks.integer("a term's input", term.input, 0, nodes - 1)
            _checks.integer("a term's output", term.output, 0, sums - 1)
        if not (layer.knots[:, 1:] > layer.knots[:, :-1]).all():
            raise ValueError(f"the knots of layer {index} do not increase")
        if min(nodes, sums) < 1 or sum(layer.products) > sums:
            raise ValueError(f"layer {index} has too few nodes")
        nodes = len(layer.groups)
    expect("the output scaling", network.scaling, (2, nodes), dtype)


def load(path: str | os.PathLike[str], *, functions: Iterable[Function] = ()) -> Any:
    """The `KAN` or `KANLayer` that `save` wrote. Nothing in the file is run.

    Only the file says which of the two it is, so annotate the result for a type checker.

    Args:
        path: The model file.
        functions: Your own `Function`s, if edges were snapped to any: a file holds only their names.

    Raises:
        ValueError: The file is truncated, damaged, of another kind or from a newer release.
    """
    path = Path(path)
    header = _read_header(path)
    own = {function.name: function for function in functions}
    try:
        arrays = safetensors.numpy.load_file(path)
        _checks.integer("the number of layers", len(header["layers"]), 1, _checks.MAX_DEPTH)
        layers = tuple(
            _read_layer(entry, [arrays.get(f"layers.{index}.{name}") for name in ARRAYS], own)
            for index, entry in enumerate(header["layers"])
        )
        columns = None if header["columns"] is None else tuple(header["columns"])
        names = None if header.get("feature_names") is None else tuple(header["feature_names"])
        network = Network(layers, arrays["scaling"], header["in_features"], columns, names)
        check_network(network)
        single, recorded = header["single_layer"] and len(layers) == 1, _read_origin(header, network)
    except _MissingFunctionError as error:
        raise ValueError(
            f"{path} uses a function of your own, {error.args[0]!r}: pass it in load(path, functions=[...])."
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    model = to_model(network, network.dtype, recorded)
    return only_layer(model) if single else model
