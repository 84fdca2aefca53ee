"""A formula: its values, its constants, and its text, LaTeX, SymPy and NumPy forms."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._expressions.arrange import arranged
from jaxkan._expressions.length import nodes
from jaxkan._expressions.notations import Latex, Piece, Source, Text, is_plain
from jaxkan._expressions.tree import columns
from jaxkan._expressions.writing import Figures, Writer, decimal, with_error
from jaxkan._model.modules import KAN
from jaxkan._model.network import Network
from jaxkan._symbolic.forest import Forest
from jaxkan._symbolic.precision import Evidence, Precision, measure

if TYPE_CHECKING:
    import sympy


class FormulaTerm(NamedTuple):
    """`c * function(a * value + b)` on an edge, of a node's value or in layer 0 a raw column's."""

    layer: int
    input: int
    output: int
    function: str
    a: float
    b: float
    c: float


class Constant(NamedTuple):
    """A fitted constant of a formula. The standard error takes the formula's form to be right."""

    value: float
    standard_error: float


class Snapped(NamedTuple):
    """The network that a formula was read from: on the host in float64, and as the user's kind of model."""

    network: Network
    model: KAN


class Columns(NamedTuple):
    in_features: int
    feature_names: tuple[str, ...] | None


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Formula:
    """A result of `discover` or `to_formula`. Call it on rows (n, in_features) for (n, out_features).

    It computes in float64, and gives NaN where it is not defined. A DataFrame's columns are matched by
    the names that they had in training, or else by `names`. It keeps none of the rows.

    Attributes:
        names: The columns' names.
        error: The loss on the data that it was fitted to; for "mse", the RMSE.
        held_out_error: The same on rows that it was not fitted to, or None if none were held out.
        size: How many columns, constants, operations and functions it has.
    """

    _forest: Forest
    _precision: Precision
    _columns: tuple[str, ...] | None
    _snapped: Snapped | None
    names: tuple[str, ...]
    error: float
    held_out_error: float | None
    size: int

    @classmethod
    def of_forest(
        cls,
        forest: Forest,
        evidence: Evidence,
        *,
        names: Sequence[str],
        columns: Sequence[str] | None,
        error: float,
        held_out_error: float | None = None,
        snapped: Snapped | None = None,
    ) -> "Formula":
        """For jaxkan's own use. `columns` are the labels by which later DataFrames are matched."""
        size = sum(map(nodes, forest.parts + forest.outputs))
        forest = Forest(*(tuple(map(arranged, trees)) for trees in forest))
        known = None if columns is None else tuple(columns)
        return cls(
            forest, measure(forest, evidence), known, snapped, tuple(names), error, held_out_error, size
        )

    def __call__(self, x: ArrayLike) -> np.ndarray:
        found, wanted = set(_checks.column_names(x) or ()), self._columns
        if found.issuperset(self.names) and not (wanted and found.issuperset(wanted)):
            wanted = self.names
        rows = _checks.finite("x", _checks.table(Columns(len(self.names), wanted), x), np.float64)
        outputs = self._forest.on_rows(rows)
        return outputs.reshape(*np.shape(x)[:-1], outputs.shape[1]) if np.ndim(x) > 2 else outputs

    @property
    def constants(self) -> list[Constant]:
        """The fitted constants with their signs, in printed order. Exact numbers are not among them.

        A hidden node that is printed more than once has its constants listed once, before the rest.
        """
        return list(map(Constant, self._forest.constants, self._precision.standard_errors))

    def _network(self, wanted: str) -> Snapped:
        if self._snapped is None:
            raise AttributeError(
                f"This formula has no `{wanted}`: `discover` builds a law from many fits, so no one network "
                "has it on its edges. Use `expressions` or `constants`, or snap a model with `to_formula`."
            )
        return self._snapped

    @property
    def model(self) -> KAN:
        """A result of `to_formula` as a `KAN`, to save, plot or train on."""
        return self._network("model").model

    @property
    def terms(self) -> list[FormulaTerm]:
        """Every term of `model`. In layer 0, `input` is the column of `x`."""
        network, found = self._network("terms").network, []
        for index, layer in enumerate(network.layers):
            inputs = (network.columns if not index else None) or range(layer.shape.inputs)
            for n, (i, o, function) in enumerate(layer.terms):
                (a, b, c), (center, gain) = layer.constants[n].tolist(), layer.scaling[:, i].tolist()
                found.append(
                    FormulaTerm(index, inputs[i], o, function.name, a * gain, b - a * gain * center, c)
                )
        return found

    def _figures(self, digits: int | None, errors: bool = False) -> list[Figures]:
        values, counts = self._forest.constants, self._precision.digits
        if digits is not None:
            counts = (_checks.integer("digits", digits, 1, 17),) * len(values)
        if not errors:
            return [Figures(decimal(value, count)) for value, count in zip(values, counts, strict=True)]
        found = [with_error(*constant) for constant in self.constants]
        if digits is None:
            return found
        return [Figures(decimal(v, digits), figures.error) for v, figures in zip(values, found, strict=True)]

    def _lines(self, notation: Text, digits: int | None, errors: bool) -> str:
        pieces = self._forest.written(notation, notation.names(self.names), self._figures(digits, errors))
        return "\n".join(piece.text for piece in pieces)

    def text(self, digits: int | None = None, *, errors: bool = False) -> str:
        """One line for each output, in Python's syntax. A name that could be misread is between backticks.

        Args:
            digits: The significant digits of every fitted constant. By default each has three, or as many
                more as keep the printed formula's error within 10%, or within 1e-6 of the target's spread.
            errors: Write each fitted constant with its standard error, as `(7.213 ± 0.031)`.
        """
        return self._lines(Text(), digits, errors)

    def latex(self, digits: int | None = None, *, errors: bool = False) -> str:
        """One line of LaTeX for each output, without the dollar signs. The arguments are those of `text`."""
        return self._lines(Latex(), digits, errors)

    @functools.cached_property
    def symbols(self) -> tuple["sympy.Symbol", ...]:
        """A SymPy symbol for each column."""
        import sympy

        return tuple(sympy.Symbol(name) for name in self.names)

    @functools.cached_property
    def expressions(self) -> tuple["sympy.Expr", ...]:
        """A SymPy expression for each output, with unrounded constants."""
        return tuple(self.rounded(17))

    def rounded(self, digits: int | None = None) -> list["sympy.Expr"]:
        """The expressions with their constants rounded as in `text`, for display."""
        from jaxkan._expressions.sympy_notation import Expressions

        return self._forest.written(Expressions(self.names), self.symbols, self._figures(digits))

    def source(self, name: str = "formula") -> str:
        """Python source of a function that needs only NumPy, and takes one argument for each column.

        A column whose name is not a plain identifier becomes `x0`, `x1` and so on.
        """
        if not isinstance(name, str) or not is_plain(name):
            raise ValueError(f"name must be a plain Python identifier, but is {name!r}.")
        notation, (parts, outputs) = Source(), self._forest
        arguments, shared = notation.names(self.names), [Piece(f"_h{n}") for n in range(len(parts))]
        writer = Writer(notation, arguments + shared, iter(self._figures(17)))
        listed = ", ".join(argument.text for argument in arguments)
        renamed = zip(arguments, self.names, strict=True)
        lines = [
            f"def {name}({listed}):",
            *(f"    # {new.text}: {old!a}" for new, old in renamed if new.text != old),
            f"    {listed}, = numpy.array(numpy.broadcast_arrays({listed}), numpy.float64)",
            *(f"    {new.text} = {writer.sum(part).text}" for new, part in zip(shared, parts, strict=True)),
        ]
        # A constant has to take the inputs' shape too.
        results = [
            writer.sum(tree).text + f" + 0*{arguments[0].text}" * (not columns(tree)) for tree in outputs
        ]
        return "import numpy\n\n\n" + "\n".join([*lines, f"    return {', '.join(results)}"]) + "\n"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        short = self.size <= 60 and not self._forest.parts
        shown = self.text().replace("\n", ", ") if short else f"of size {self.size:,}"
        return f"<Formula {shown}, with error {self.error:.3g}>"
