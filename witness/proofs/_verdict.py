"""The result of `certify`, and its text and JSON forms."""

import dataclasses
import functools
from collections.abc import Callable
from importlib import metadata
from typing import Any, Literal

import numpy as np

from witness.proofs._figures import LEAST_P, Bounds, Figures
from witness.quantum._measures import fidelity, ket_text

FIGURES = {"fidelity": "Fidelity", "concurrence": "Concurrence", "negativity": "Negativity", "chsh": "CHSH"}

Status = Literal["entangled", "separable", "undecided", "inconsistent"]


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict:
    """What the data proves. `str(verdict)` is readable, and `as_dict()` is ready for JSON.

    The status and the bounds on `fidelity`, `concurrence`, `negativity`, `chsh` and `intervals` all hold
    together at the stated confidence. Those figures are computed when one is first read.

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
        targeted: Whether `target` was given, and not chosen from the data.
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
    targeted: bool = False
    _measure: Callable[[], Figures] | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def _figures(self) -> Figures:
        if self._measure is None:
            raise AttributeError("this Verdict has no figures: only those from witness.certify do.")
        return self._measure()

    @property
    def fidelity(self) -> Bounds:
        """<target| rho |target>. With no target given, the bounds also cover the true state's nearest one."""
        return self._figures.fidelity

    @property
    def concurrence(self) -> Bounds:
        """Wootters' concurrence: 0 if separable, and 1 for a Bell state."""
        return self._figures.concurrence

    @property
    def negativity(self) -> Bounds:
        """The size of the partial transpose's negative eigenvalue: 0 if separable, 1/2 for a Bell state."""
        return self._figures.negativity

    @property
    def chsh(self) -> Bounds:
        """The CHSH value that the best settings would give: at most 2 if separable, 2.83 for a Bell state."""
        return self._figures.chsh

    @property
    def target(self) -> np.ndarray:
        """(4,) the target's ket, or else the maximally entangled state nearest to the estimate."""
        return self._figures.target

    @property
    def state(self) -> np.ndarray | None:
        """The 4x4 maximum-likelihood density matrix, where the data is complete."""
        return self._figures.state

    @property
    def p_value(self) -> float | None:
        """Against separability, down to 1e-15. None if exact, inconsistent or without statistics."""
        return self._figures.p_value

    @property
    def intervals(self) -> dict[str, Bounds]:
        """Each of `values`, with its bounds."""
        return self._figures.intervals

    def as_dict(self) -> dict[str, Any]:
        """Everything as plain Python, with the version. Complex arrays are split into "real" and "imag"."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[:-1]}
        return _plain(fields | self._figures._asdict() | {"version": _version()})

    def sections(self) -> list[tuple[str, str]]:
        """The readable account below the status, as headings and text."""
        parts = [(heading, str(getattr(self, name))) for name, heading in FIGURES.items()]
        parts[0] = "Fidelity", f"{self.fidelity} {self._fidelity_remark()}"
        parts[3] = "CHSH", f"{self.chsh} at the best settings"
        parts.append(("Bounds", self._bounds_remark()))
        if (p := self.p_value) is not None:
            parts.append(("p-value", f"{'Below ' * (p <= LEAST_P)}{p:.2g}, for a separable source."))
        parts.append(("Values", "  ".join(f"{name}={value:+z.3f}" for name, value in self.values.items())))
        if p is not None:
            ranges = (f"{name}={one.low:+z.3f}..{one.high:+z.3f}" for name, one in self.intervals.items())
            parts.append(("Intervals", "  ".join(ranges)))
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

    def _fidelity_remark(self) -> str:
        text = f"to {ket_text(self.target)}" + ", the nearest maximally entangled state" * (not self.targeted)
        if (
            self.state is not None
            and abs((fitted := fidelity(self.state, self.target)) - self.fidelity.estimate) > 1e-3
        ):
            text += f"; the maximum-likelihood state has {fitted:.3f}"
        return text

    def _bounds_remark(self) -> str:
        """What the brackets mean, and why they may seem to disagree with the status."""
        source = ""
        if self.state is None:
            source = " What the data leaves open is estimated from the most mixed state that fits."
        if (self.fidelity.low, self.fidelity.high, self.p_value) == (0, 1, None):
            return f"None but the physical limits, since these data bound nothing.{source}"
        text = "They cover every state with these values."
        if self.confidence:
            text = (
                f"They all hold together, and with the verdict, at {100 * self.confidence:.10g}% confidence."
            )
        if self.faults:
            text += " They allow for the faults."
        if self.status == "entangled" and self.fidelity.low <= 0.5:
            text += " The proof does not rest on this fidelity, which need not exceed 1/2."
        if self.status == "entangled" and self.chsh.high <= 2:
            text += " An entangled state need not violate CHSH."
        return text + source

    def __str__(self) -> str:
        return "\n".join(
            [f"{self.status}: {self.reason}", *(f"  {h}: {text}" for h, text in self.sections())]
        )


@functools.cache
def _version() -> str:
    try:
        return metadata.version("jaxkan-witness")
    except metadata.PackageNotFoundError:  # A checkout that is not installed.
        return "unknown"


def _plain(item: Any) -> Any:
    if isinstance(item, dict):
        return {name: _plain(one) for name, one in item.items()}
    if isinstance(item, np.ndarray):
        return {"real": item.real.tolist(), "imag": item.imag.tolist()}
    return dict(vars(item)) if isinstance(item, Bounds) else list(item) if isinstance(item, tuple) else item
