"""Arrays that record NumPy's operations on them as the nodes of an ONNX graph.

They take part in NumPy's dispatch protocols (NEP 13 and NEP 18). So the code that evaluates splines and
functions on the host also writes their graph, and neither is defined a second time.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import NodeProto, TensorProto, helper, numpy_helper

# NumPy's names for its universal functions, and ONNX's.
_COMPARISONS = {
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "equal": "Equal",
}
_TRIGONOMETRIC = "sin", "cos", "tan", "sinh", "cosh", "tanh"
_ARITHMETIC = {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "absolute": "Abs",
    "maximum": "Max",
    "minimum": "Min",
    "matmul": "MatMul",
    **{name: name.title() for name in ("add", "sqrt", "exp", "log", "sign", *_TRIGONOMETRIC)},
    **{f"arc{name}": f"A{name}" for name in _TRIGONOMETRIC},
}


@dataclasses.dataclass
class Graph:
    """The nodes and constants that have been recorded. All real numbers have the type `dtype`."""

    dtype: np.dtype
    nodes: list[NodeProto] = dataclasses.field(default_factory=list)
    constants: list[TensorProto] = dataclasses.field(default_factory=list)

    @property
    def element_type(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self.dtype)

    def constant(self, array: np.ndarray) -> "Symbol":
        self.constants.append(numpy_helper.from_array(array, name := f"constant_{len(self.constants)}"))
        return Symbol(self, name, array.ndim)

    def node(self, operator: str, *inputs: "Symbol", ndim: int | None = None, **attributes: Any) -> "Symbol":
        """Record an operator, and return its result. By default that has as many axes as its inputs."""
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, [one.name for one in inputs], [name], **attributes))
        ndim = max(one.ndim for one in inputs) if ndim is None else ndim
        return Symbol(self, name, ndim, boolean=operator in _COMPARISONS.values())

    def real(self, value: "Symbol | np.ndarray | float") -> "Symbol":
        """The value as a tensor of `dtype`. ONNX converts no type by itself."""
        if not isinstance(value, Symbol):
            return self.constant(np.asarray(value, self.dtype))
        return self.node("Cast", value, to=self.element_type) if value.boolean else value


def _unsupported(name: str) -> ValueError:
    return ValueError(
        f"An edge's function calls `{name}`, which to_onnx cannot write: use arithmetic, <, <=, ==, >=, >, "
        "where, clip, maximum, minimum, abs, sign, sqrt, exp, log and the trigonometric functions."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Symbol(NDArrayOperatorsMixin):
    """A tensor of the graph, whose values are not known until the graph is run."""

    graph: Graph
    name: str
    ndim: int
    boolean: bool = False

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Symbol":
        operator = (_ARITHMETIC | _COMPARISONS).get(ufunc.__name__)
        if operator is None or method != "__call__":
            raise _unsupported(ufunc.__name__)
        # `a += b` passes `out=a`. It gets a new tensor, as it would in JAX.
        return self.graph.node(operator, *map(self.graph.real, inputs))

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        graph = self.graph
        if function is np.ndim:
            return self.ndim
        if function is np.where and getattr(args[0], "boolean", False):
            return graph.node("Where", args[0], *map(graph.real, args[1:]))
        if function is np.clip and len(args) == 3:
            value, low, high = args
            value = value if low is None else np.maximum(value, low)
            return value if high is None else np.minimum(value, high)
        if function is np.concatenate:
            return graph.node("Concat", *map(graph.real, args[0]), axis=0)
        raise _unsupported(function.__name__)

    def __getitem__(self, index: list[int] | np.ndarray | tuple[slice, None]) -> "Symbol":
        """`symbol[rows]` picks entries along the first axis, and `symbol[:, None]` inserts a second axis."""
        graph = self.graph
        if not isinstance(index, tuple):
            return graph.node("Gather", self, graph.constant(np.asarray(index, np.int64)), axis=0)
        if index != (slice(None), None):
            raise _unsupported("__getitem__")
        return graph.node("Unsqueeze", self, graph.constant(np.array([1], np.int64)), ndim=self.ndim + 1)

    @property
    def T(self) -> "Symbol":
        return self.graph.node("Transpose", self)
