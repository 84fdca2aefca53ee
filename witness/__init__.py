"""Two-qubit entanglement: random states, the PPT check, and proofs from measured data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from witness.convex._derive import derive as derive
    from witness.convex._result import DerivedWitness as DerivedWitness
    from witness.lab import from_counts as from_counts
    from witness.lab import read_measurements as read_measurements
    from witness.lab._measurements import Measurements as Measurements
    from witness.learning._classifier import Classifier as Classifier
    from witness.learning._classifier import load_classifier as load_classifier
    from witness.learning._classifier import save_classifier as save_classifier
    from witness.learning._select import Choice as Choice
    from witness.learning._select import select as select
    from witness.learning._train import train as train
    from witness.proofs._certify import certify as certify
    from witness.proofs._figures import Bounds as Bounds
    from witness.proofs._plan import Plan as Plan
    from witness.proofs._plan import plan as plan
    from witness.proofs._provable import provable as provable
    from witness.proofs._verdict import Verdict as Verdict
    from witness.quantum._pauli import CORRELATORS as CORRELATORS
    from witness.quantum._pauli import FAMILIES as FAMILIES
    from witness.quantum._pauli import OBSERVABLES as OBSERVABLES
    from witness.quantum._pauli import columns as columns
    from witness.quantum._ppt import is_entangled as is_entangled
    from witness.quantum._ppt import min_pt_eigenvalue as min_pt_eigenvalue
    from witness.quantum._ppt import partial_transpose as partial_transpose
    from witness.quantum._states import States as States
    from witness.quantum._states import sample as sample
    from witness.study import reproduce as reproduce

# Names load on first use: importing JAX takes longer than checking a lab file does.
_HOMES = {
    "Bounds": "proofs._figures",
    "CORRELATORS": "quantum._pauli",
    "Choice": "learning._select",
    "Classifier": "learning._classifier",
    "DerivedWitness": "convex._result",
    "FAMILIES": "quantum._pauli",
    "Measurements": "lab._measurements",
    "OBSERVABLES": "quantum._pauli",
    "Plan": "proofs._plan",
    "States": "quantum._states",
    "Verdict": "proofs._verdict",
    "certify": "proofs._certify",
    "columns": "quantum._pauli",
    "derive": "convex._derive",
    "from_counts": "lab",
    "is_entangled": "quantum._ppt",
    "load_classifier": "learning._classifier",
    "min_pt_eigenvalue": "quantum._ppt",
    "partial_transpose": "quantum._ppt",
    "plan": "proofs._plan",
    "provable": "proofs._provable",
    "read_measurements": "lab",
    "reproduce": "study",
    "sample": "quantum._states",
    "save_classifier": "learning._classifier",
    "select": "learning._select",
    "train": "learning._train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'witness' has no attribute {name!r}")
    return getattr(import_module(f"witness.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
