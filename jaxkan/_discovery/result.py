"""What `discover` returns, and how it prints."""

import dataclasses

from jaxkan._symbolic.formula import Formula


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Discovery:
    """The formulas that `discover` found. Print it for a table of them.

    Attributes:
        best: The formula that the data support best. A longer one fits no better than noise would explain.
        unrounded: `best` with its exact coefficients fitted too, so that each has a standard error.
        front: Formulas from the shortest to the most accurate, `best` among them.
        rivals: Up to three other formulas that are nearly as likely as `best`.
        is_law: Whether `best` is short and leaves only noise. If not, it is an approximation or a constant.
        verdict: That, in a sentence.
        noise: The estimated root mean square of the noise, in the units of y. It is 0 if `best` is exact.
        outliers: The rows, counted from 0, that lie far off `best` and had next to no say in it.
    """

    best: Formula
    unrounded: Formula
    front: tuple[Formula, ...]
    rivals: tuple[Formula, ...]
    is_law: bool
    verdict: str
    noise: float
    outliers: tuple[int, ...]

    def __str__(self) -> str:
        lines = [f"  {'size':>4}  {'error':>9}  {'held out':>9}  formula"]
        for one in self.front:
            mark = "*" if one is self.best else " "
            lines.append(f"{mark} {one.size:>4}  {one.error:>9.3g}  {one.held_out_error:>9.3g}  {one.text()}")
        lines += ["", f"Best: {self.best.text(errors=self.noise > 0)}"]
        if self.noise > 0 and len(self.unrounded.constants) > len(self.best.constants):
            lines.append(f"Unrounded: {self.unrounded.text(errors=True)}")
        lines.append(self.verdict)
        lines += [f"Nearly as likely: {one.text()}" for one in self.rivals]
        if self.outliers:
            listed, more = ", ".join(map(str, self.outliers[:10])), len(self.outliers) - 10
            lines.append(f"Rows left out as outliers: {listed}{f' and {more:,} more' * (more > 0)}.")
        return "\n".join(lines)

    __repr__ = __str__
