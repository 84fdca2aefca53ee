"""Two-qubit entanglement: random states, the PPT check, and proofs from measured data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from witness._certify import certify as certify
    from witness._classifier import Classifier as Classifier
    from witness._classifier import load_classifier as load_classifier
    from witness._classifier import save_classifier as save_classifier
    from witness._measurements import Measurements as Measurements
    from witness._pauli import CORRELATORS as CORRELATORS
    from witness._pauli import FAMILIES as FAMILIES
    from witness._pauli import OBSERVABLES as OBSERVABLES
    from witness._pauli import columns as columns
    from witness._ppt import is_entangled as is_entangled
    from witness._ppt import min_pt_eigenvalue as min_pt_eigenvalue
    from witness._ppt import partial_transpose as partial_transpose
    from witness._provable import provable as provable
    from witness._select import Choice as Choice
    from witness._select import select as select
    from witness._states import States as States
    from witness._states import sample as sample
    from witness._train import train as train
    from witness._verdict import Verdict as Verdict
    from witness.lab import from_counts as from_counts
    from witness.lab import read_measurements as read_measurements
    from witness.study import reproduce as reproduce

# Names load on first use: importing JAX takes longer than checking a lab file does.
_HOMES = {
    "CORRELATORS": "_pauli",
    "Choice": "_select",
    "Classifier": "_classifier",
    "FAMILIES": "_pauli",
    "Measurements": "_measurements",
    "OBSERVABLES": "_pauli",
    "States": "_states",
    "Verdict": "_verdict",
    "certify": "_certify",
    "columns": "_pauli",
    "from_counts": "lab",
    "is_entangled": "_ppt",
    "load_classifier": "_classifier",
    "min_pt_eigenvalue": "_ppt",
    "partial_transpose": "_ppt",
    "provable": "_provable",
    "read_measurements": "lab",
    "reproduce": "study",
    "sample": "_states",
    "save_classifier": "_classifier",
    "select": "_select",
    "train": "_train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'witness' has no attribute {name!r}")
    return getattr(import_module(f"witness.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
