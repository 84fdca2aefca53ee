"""A network as an ONNX model. As everywhere within a network, the batch is the last axis."""

import json
import math
from typing import TYPE_CHECKING

import numpy as np

from jaxkan import _sharding
from jaxkan._arrays import Array, to_host
from jaxkan._model import splines
from jaxkan._model.functions import BASES
from jaxkan._model.modules import KAN, KANLayer, to_network
from jaxkan._model.network import Layer

if TYPE_CHECKING:
    import onnx

    from jaxkan._interop.onnx_graph import Graph

# This operator set has every operator that a graph uses, and is old enough for most runtimes to read.
_OPSET = 13


def _layer(graph: "Graph", layer: Layer, nodes: Array) -> Array:
    """The layer's nodes, from those of the layer before. As in the dense route, all B-splines are built."""
    z, weight = layer.standardize(nodes), layer.live_weight
    # The basis ends with a row of zeros, in the place of the base activation.
    basis = graph.node("Flatten", splines.basis(z, layer.knots, layer.shape.degree), ndim=2, axis=2)
    total = weight.reshape(len(weight), -1) @ basis
    total = total + weight[..., -1] @ BASES[layer.settings.base](z) + layer.bias[:, None]
    if layer.terms:
        total = total + layer.term_owners @ layer.term_values(z)
    if not layer.products:
        return total
    return np.concatenate([math.prod(total[[row]] for row in group) for group in layer.groups])


def to_onnx(model: KAN | KANLayer) -> "onnx.ModelProto":
    """The model as an ONNX graph of standard operators, which runs without JAX. It needs the `onnx` extra.

    The graph's input "x" is (batch, in_features) and its output "y" is (batch, out_features), both in the
    model's `param_dtype`. Any `feature_names` are in its metadata, as JSON. Write it with `onnx.save`.

    Raises:
        ValueError: An edge has a `Function` of your own that calls something which ONNX lacks.
    """
    try:
        from onnx import helper

        from jaxkan._interop.onnx_graph import Graph, Symbol
    except ImportError as error:
        raise ImportError('to_onnx needs onnx: install the "onnx" extra, or run pip install onnx.') from error

    network = _sharding.fetch(to_network(model))
    graph, network = Graph(network.dtype), to_host(network)
    nodes = Symbol(graph, "x", ndim=2).T
    nodes = nodes if network.columns is None else nodes[list(network.columns)]
    for layer in network.layers:
        nodes = _layer(graph, layer, nodes)
    graph.nodes.append(helper.make_node("Identity", [network.leave(nodes).name], ["y"]))
    x, y = (
        helper.make_tensor_value_info(name, graph.element_type, ["batch", width])
        for name, width in (("x", network.in_features), ("y", network.out_features))
    )
    exported = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "kan", [x], [y], graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="jaxkan",
    )
    if network.feature_names is not None:
        helper.set_model_props(exported, {"feature_names": json.dumps(network.feature_names)})
    return exported
