"""The result of `certify`, and its text and JSON forms."""

import dataclasses
from typing import Any, Literal

import numpy as np

Status = Literal["entangled", "separable", "undecided", "inconsistent"]


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict:
    """What the data proves. `str(verdict)` is readable, and `as_dict()` is ready for JSON.

    Attributes:
        status: "entangled", "separable", "undecided" or "inconsistent".
        reason: Why, in a sentence.
        confidence: The confidence level, or None for data that is exact or has no statistics.
        values: The Pauli values that the data determines.
        missing: The Pauli observables that it does not.
        operator: When entangled, the 4x4 witness W, with Tr(W rho) >= 0 for every separable state.
        coefficients: W on "II" and the Pauli observables.
        value: The measured Tr(W rho), which is negative.
        margin: When entangled or separable, how far every value could be wrong, beyond its statistical
            bound, with the proof still standing. Tr(W rho) is at most -margin within those bounds.
        advice: When undecided, what to do next; when inconsistent, the usual causes.
        next_observable: The observable that the advice names, if any.
        shots_factor: The multiple of the present shots that the advice names, if any.
        needed_error: For values with no statistics, the error within which they would be a proof.
        needed_exposure: For rates, the seconds per setting that a proof would need; for probabilities, shots.
        faults: A sentence for each test of the data's own redundancy that failed, with the likely cause.
        assumptions: What a proof assumes and the data cannot show. `reason` names them too.
        notes: How the data was read.
    """

    status: Status
    reason: str
    confidence: float | None
    values: dict[str, float]
    missing: tuple[str, ...]
    operator: np.ndarray | None = None
    coefficients: dict[str, float] | None = None
    value: float | None = None
    margin: float | None = None
    advice: str | None = None
    next_observable: str | None = None
    shots_factor: float | None = None
    needed_error: float | None = None
    needed_exposure: float | None = None
    faults: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        """The attributes as plain Python, with the operator split into its real and imaginary parts."""
        result = {name: list(item) if isinstance(item, tuple) else item for name, item in vars(self).items()}
        if self.operator is not None:
            result["operator"] = {"real": self.operator.real.tolist(), "imag": self.operator.imag.tolist()}
        return result

    def sections(self) -> list[tuple[str, str]]:
        """The readable account below the status, as headings and text."""
        parts = [("Values", "  ".join(f"{name}={value:+z.3f}" for name, value in self.values.items()))]
        parts.append(("Missing", " ".join(self.missing)))
        if self.coefficients:
            terms = (
                f"{weight:+.4f}*{name}" for name, weight in self.coefficients.items() if abs(weight) >= 5e-5
            )
            parts.append(("Witness", "W = " + " ".join(terms).removeprefix("+")))
            parts.append(("Value", f"<W> = {self.value:.4g}, where every separable state gives 0 or more."))
        if self.margin is not None:
            error = "an error" if self.confidence is None else "a further, systematic error"
            parts.append(("Margin", f"The proof survives {error} of {self.margin:.3g} in every value."))
        parts.extend(("Fault", fault) for fault in self.faults)
        parts.append(("Check" if self.status == "inconsistent" else "Next", self.advice or ""))
        parts.extend(("Read", note) for note in self.notes)
        return [(heading, text) for heading, text in parts if text]

    def __str__(self) -> str:
        return "\n".join(
            [f"{self.status}: {self.reason}", *(f"  {h}: {text}" for h, text in self.sections())]
        )
