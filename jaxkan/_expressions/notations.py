"""Formulas as plain text, as LaTeX and as NumPy source, and the columns' names in each."""

import enum
import keyword
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jaxkan._expressions.definitions import is_elementary
from jaxkan._expressions.writing import Figures
from jaxkan._model.functions import Function


class Binding(enum.IntEnum):
    """How tightly a piece holds together. It needs brackets in a place that asks for more."""

    SUM, QUOTIENT, PRODUCT, POWER, ATOM = range(5)


class Piece(NamedTuple):
    text: str
    binding: Binding = Binding.ATOM


def short_name(function: Function) -> str:
    """`asin` for `arcsin`, which both SymPy and Python's math module read."""
    return re.sub("^arc", "a", function.name) if is_elementary(function) else function.name


class Text:
    """Python's syntax. A name that could be misread stands between backticks, as in pandas' `query`."""

    _RESERVED = re.compile(r"pi|sqrt|exp|log|abs|sign|a?(sin|cos|tan)h?")

    def names(self, names: Sequence[str]) -> list[Piece]:
        return [Piece(self._name(name)) for name in names]

    def _name(self, name: str) -> str:
        if name.isidentifier() and not (self._RESERVED.fullmatch(name) or keyword.iskeyword(name)):
            return name
        escaped = (c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in name)
        return "`" + "".join(escaped).replace("`", "\\`") + "`"

    def bracketed(self, text: str) -> str:
        return f"({text})"

    def held(self, piece: Piece, binding: Binding) -> str:
        return piece.text if piece.binding >= binding else self.bracketed(piece.text)

    def number(self, figures: Figures) -> Piece:
        (value, error), power = figures.factored()
        return Piece(value if error is None else f"({value} ± {error}){power}")

    def whole(self, value: int) -> Piece:
        return Piece(str(value))

    def pi(self) -> Piece:
        return Piece("pi")

    def sum(self, terms: Sequence[tuple[bool, Piece]]) -> Piece:
        if len(terms) == 1 and not terms[0][0]:
            return terms[0][1]
        text = ""
        for minus, term in terms:
            shown = self.held(term, Binding.QUOTIENT) if minus or term.text[0] == "-" else term.text
            text += (" - " if minus else " + ") + shown if text else "-" * minus + shown
        return Piece(text, Binding.SUM)

    def product(self, factors: Sequence[Piece]) -> Piece:
        if len(factors) == 1:
            return factors[0]
        return Piece("*".join(self.held(factor, Binding.PRODUCT) for factor in factors), Binding.PRODUCT)

    def quotient(self, above: Sequence[Piece], below: Sequence[Piece]) -> Piece:
        if not below:
            return self.product(above)
        top, bottom = self.product(above), self.product(below)
        return Piece(
            f"{self.held(top, Binding.PRODUCT)}/{self.held(bottom, Binding.POWER)}", Binding.QUOTIENT
        )

    def power(self, base: Piece, exponent: Piece) -> Piece:
        plain = re.fullmatch(r"-([\d.]+|\([\d.]+ ± [\d.]+\))", exponent.text)
        raised = exponent.text if plain else self.held(exponent, Binding.ATOM)
        return Piece(f"{self.held(base, Binding.ATOM)}**{raised}", Binding.POWER)

    def root(self, inner: Piece) -> Piece:
        return Piece(f"sqrt({inner.text})")

    def call(self, function: Function, argument: Piece) -> Piece:
        name = short_name(function)
        return Piece(f"{name if is_elementary(function) else self._name(name)}({argument.text})")


def is_plain(word: str) -> bool:
    """Whether source may use it as the name of a function or an argument."""
    return (
        bool(re.fullmatch(r"[A-Za-z]\w*", word, re.ASCII)) and not keyword.iskeyword(word) and word != "numpy"
    )


class Source(Text):
    """Python that needs only NumPy. A column whose name is not plain becomes x0, x1 and so on."""

    def names(self, names: Sequence[str]) -> list[Piece]:
        arguments = []
        for n, name in enumerate(names):
            argument = name if is_plain(name) else f"x{n}"
            while argument != name and argument in names:
                argument += "_"
            arguments.append(Piece(argument))
        return arguments

    def pi(self) -> Piece:
        return Piece("numpy.pi")

    def root(self, inner: Piece) -> Piece:
        return Piece(f"numpy.sqrt({inner.text})")

    def call(self, function: Function, argument: Piece) -> Piece:
        if not is_elementary(function):
            raise ValueError(
                f"The Function {function.name!r} cannot be written as source: define it with arithmetic, "
                "comparisons, maximum, minimum and NumPy's functions of one argument."
            )
        return Piece(f"numpy.{function.name}({argument.text})")


_GREEK = re.compile(
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|rho|sigma|tau|upsilon|phi|chi|"
    "psi|omega|Gamma|Delta|Theta|Lambda|Xi|Pi|Sigma|Phi|Psi|Omega|hbar"
)
_OPERATORS = re.compile("exp|log|(sin|cos|tan)h?|arc(sin|cos|tan)")
_ESCAPES = {c: f"\\{c}" for c in "#$%&_{}"} | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}"}


def _verbatim(name: str) -> str:
    escaped = (
        _ESCAPES.get(c, c) for char in name for c in (char if char.isprintable() else ascii(char)[1:-1])
    )
    text = rf"\text{{{''.join(escaped)}}}"
    return text if name.isidentifier() else f"[{text}]"


def _symbol(name: str) -> str:
    """`theta1` as a Greek letter with a subscript, and a longer word upright."""
    if not (match := re.fullmatch(r"([A-Za-z]+)(?:_([A-Za-z0-9]+)|([0-9]+))?", name)):
        return _verbatim(name)
    word, index = match[1], match[2] or match[3]
    letter = word if len(word) == 1 else f"\\{word}" if _GREEK.fullmatch(word) else rf"\mathrm{{{word}}}"
    return letter + (f"_{{{index}}}" if index else "")


class Latex(Text):
    def names(self, names: Sequence[str]) -> list[Piece]:
        """Names that would look alike, such as x1 and x_1, are kept as they are spelt."""
        symbols = [_symbol(name) for name in names]
        counts = Counter(symbols)
        return [Piece(s if counts[s] == 1 else _verbatim(n)) for s, n in zip(symbols, names, strict=True)]

    def bracketed(self, text: str) -> str:
        return rf"\left({text}\right)"

    def number(self, figures: Figures) -> Piece:
        (value, error), power = figures.factored()
        text = value if error is None else self.bracketed(rf"{value} \pm {error}") + power
        binding = Binding.PRODUCT if power or (error is None and "e" in value) else Binding.ATOM
        return Piece(re.sub(r"e(-?\d+)", r" \\cdot 10^{\1}", text).replace("inf", r"\infty"), binding)

    def pi(self) -> Piece:
        return Piece(r"\pi")

    def product(self, factors: Sequence[Piece]) -> Piece:
        if len(factors) == 1:
            return factors[0]
        first, *rest = (self.held(factor, Binding.QUOTIENT) for factor in factors)
        return Piece(
            first + "".join((r" \cdot " if t[0].isdigit() else r"\,") + t for t in rest), Binding.PRODUCT
        )

    def quotient(self, above: Sequence[Piece], below: Sequence[Piece]) -> Piece:
        if not below:
            return self.product(above)
        return Piece(rf"\frac{{{self.product(above).text}}}{{{self.product(below).text}}}", Binding.QUOTIENT)

    def power(self, base: Piece, exponent: Piece) -> Piece:
        raised = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2", exponent.text)
        return Piece(f"{self.held(base, Binding.ATOM)}^{{{raised}}}", Binding.POWER)

    def root(self, inner: Piece) -> Piece:
        return Piece(rf"\sqrt{{{inner.text}}}", Binding.POWER)

    def call(self, function: Function, argument: Piece) -> Piece:
        name = function.name
        if not is_elementary(function):
            name = _verbatim(name)
        elif name == "abs":
            return Piece(rf"\left|{argument.text}\right|")
        else:
            name = f"\\{name}" if _OPERATORS.fullmatch(name) else rf"\operatorname{{{name}}}"
        return Piece(name + self.bracketed(argument.text), Binding.POWER)
