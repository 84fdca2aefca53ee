"""A formula: its values, its SymPy expressions, and its text, LaTeX and NumPy forms."""

import dataclasses
import functools
import keyword
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkan import _checks
from jaxkan._model.modules import KAN
from jaxkan._model.network import Network
from jaxkan._problems.linearization import Linearization
from jaxkan._problems.losses import Loss, Rows, find_loss

_LATEX_ESCAPES = {c: f"\\{c}" for c in "#$%&_{}"} | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}"}


class FormulaTerm(NamedTuple):
    """`c * function(a * value + b)` on an edge, of a node's value or in layer 0 a raw column's."""

    layer: int
    input: int
    output: int
    function: str
    a: float
    b: float
    c: float


def _evaluate(network: Network, x: np.ndarray) -> np.ndarray:
    problem = Linearization(network, Rows(x, x, x), find_loss("mse"), 1, strict=True)
    return problem.outputs(problem.pack(network)) if len(x) else np.zeros((0, network.out_features))


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Formula:
    """What `to_formula` returns. Call it on rows (n, in_features) for (n, out_features), in float64.

    A DataFrame's columns are matched by the names that they had in training, or else by `names`.

    Attributes:
        model: The formula as a `KAN`, to save, plot or train on.
        names: The columns' names.
        error: The loss on the data that it was fitted to; for "mse", the RMSE.
    """

    _network: Network
    model: KAN
    names: tuple[str, ...]
    error: float

    @classmethod
    def measured(
        cls, network: Network, model: KAN, names: Sequence[str], rows: Rows, loss: Loss
    ) -> "Formula":
        with np.errstate(all="ignore"):
            value = float(rows.weight @ loss.per_row(_evaluate(network, rows.x), rows.y))
        return cls(network, model, tuple(names), value**0.5 if loss.kind == "mse" else value)

    def __call__(self, x: Any) -> np.ndarray:
        network, found = self._network, set(_checks.column_names(x) or ())
        trained_on = network.feature_names
        if found.issuperset(self.names) and not (trained_on and found.issuperset(trained_on)):
            network = network.replace(feature_names=self.names)
        rows = _checks.finite("x", _checks.table(network, x), np.float64)
        outputs = _evaluate(self._network, rows)
        return outputs.reshape(*np.shape(x)[:-1], outputs.shape[1]) if np.ndim(x) > 2 else outputs

    @functools.cached_property
    def symbols(self) -> tuple[Any, ...]:
        """A SymPy symbol for each column."""
        import sympy

        return tuple(sympy.Symbol(name) for name in self.names)

    @functools.cached_property
    def expressions(self) -> tuple[Any, ...]:
        """A SymPy expression for each output, with unrounded constants."""
        from jaxkan._symbolic.algebra import expressions

        return expressions(self._network, self.symbols)

    @property
    def terms(self) -> list[FormulaTerm]:
        """Every term. In layer 0, `input` is the column of `x`."""
        found = []
        for index, layer in enumerate(self._network.layers):
            columns = (self._network.columns if not index else None) or range(layer.shape.inputs)
            for n, (i, o, function) in enumerate(layer.terms):
                (a, b, c), (center, gain) = layer.constants[n].tolist(), layer.scaling[:, i].tolist()
                found.append(
                    FormulaTerm(index, columns[i], o, function.name, a * gain, b - a * gain * center, c)
                )
        return found

    def rounded(self, digits: int = 4) -> list[Any]:
        """The expressions with each constant at `digits` significant digits, for display."""
        import sympy

        from jaxkan._symbolic.algebra import expressions

        def short(number: Any) -> Any:
            value = float(f"{float(number):.{digits}g}")
            return (
                sympy.Integer(int(value))
                if value.is_integer() and abs(value) < 1e6
                else sympy.Float(value, digits)
            )

        shown = expressions(
            self._network, self.symbols, 10.0 ** -min(_checks.integer("digits", digits, 1, 17) + 3, 13)
        )
        return [e.xreplace({number: short(number) for number in e.atoms(sympy.Float)}) for e in shown]

    def text(self, digits: int = 4) -> str:
        """One line for each output."""
        return "\n".join(map(str, self.rounded(digits)))

    def latex(self, digits: int = 4) -> str:
        """One line of LaTeX for each output, without the dollar signs."""
        import sympy

        def escaped(name: str) -> str:
            return (
                r"\text{" + "".join(_LATEX_ESCAPES.get(c, c if c.isprintable() else " ") for c in name) + "}"
            )

        odd = {s: escaped(s.name) for s in self.symbols if not re.fullmatch(r"[A-Za-z]+_?[0-9]*", s.name)}
        return "\n".join(sympy.latex(expression, symbol_names=odd) for expression in self.rounded(digits))

    def source(self, name: str = "formula") -> str:
        """Python source of a function that needs only NumPy, and takes one argument for each column.

        A column whose name is not a plain identifier becomes `x0`, `x1` and so on.
        """
        import sympy
        from sympy.printing.numpy import NumPyPrinter

        def plain(word: str) -> bool:
            return (
                bool(re.fullmatch(r"[A-Za-z]\w*", word, re.ASCII))
                and not keyword.iskeyword(word)
                and word not in ("numpy", "abs")
            )

        if not plain(name):
            raise ValueError(f"name must be a plain Python identifier, but is {name!r}.")
        arguments = []
        for n, column in enumerate(self.names):
            argument = column if plain(column) else f"x{n}"
            while argument != column and argument in self.names:
                argument += "_"
            arguments.append(argument)
        renamed = dict(zip(self.symbols, map(sympy.Symbol, arguments), strict=True))
        with sympy.evaluate(False):
            outputs = [expression.xreplace(renamed) for expression in self.expressions]
        shared, outputs = sympy.cse(outputs, sympy.numbered_symbols("_h"), order="none")
        write = NumPyPrinter({"order": "none"}).doprint
        # A constant has to take the inputs' shape too.
        results = [write(e) if e.free_symbols else f"{write(e)} + 0 * {arguments[0]}" for e in outputs]
        listed = ", ".join(arguments)
        lines = [
            f"def {name}({listed}):",
            *(f"    # {new}: {old!a}" for new, old in zip(arguments, self.names, strict=True) if new != old),
            f"    {listed}, = numpy.array(numpy.broadcast_arrays({listed}), float)",
            *(f"    {symbol} = {write(expression)}" for symbol, expression in shared),
            f"    return {', '.join(results)}",
        ]
        return "import numpy\n\n\n" + "\n".join(lines) + "\n"

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Formula of {len(self.terms)} terms, with error {self.error:.3g}>"
