"""A saved classifier: a KAN, with the observables it reads and the states it was trained on."""

import dataclasses
import os
from collections.abc import Iterable

import jaxkan
from witness.quantum._pauli import OBSERVABLES, OWN_FAMILY, check_family, columns

_METADATA = {"observables", "family", "noise"}


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A model that maps raw values of `observables`, in that order, to a logit positive for entangled."""

    model: jaxkan.KAN
    observables: tuple[str, ...]
    family: str
    noise: float


def save_classifier(
    model: jaxkan.KAN,
    path: str | os.PathLike[str],
    *,
    observables: str | Iterable[str],
    family: str = "general",
    noise: float = 0.0,
) -> None:
    """Save a model so that `jaxkan.load`, `load_classifier` and `witness check --model` all open it.

    Args:
        model: A `jaxkan.KAN` with one input per observable and one output.
        path: The file to write.
        observables: The names of its inputs, in order.
        family: The family of states it was trained on, or "user-supplied".
        noise: The standard deviation of the noise on its training inputs.
    """
    if family != OWN_FAMILY:
        check_family(family)
    names = [OBSERVABLES[index] for index in columns(observables)]
    jaxkan.save(model, path, metadata={"observables": names, "family": family, "noise": float(noise)})


def is_classifier(path: str | os.PathLike[str]) -> bool:
    """Whether `save_classifier` wrote this file."""
    try:
        return set(jaxkan.read_metadata(path)) >= _METADATA
    except ValueError:
        return False


def load_classifier(path: str | os.PathLike[str]) -> Classifier:
    """Open a file written by `save_classifier`, `witness train` or `witness reproduce`."""
    metadata = jaxkan.read_metadata(path)
    if not set(metadata) >= _METADATA:
        raise ValueError(
            f"{path} holds a KAN but does not say which observables it reads: "
            "use a model from `witness train`, or save yours with witness.save_classifier."
        )
    if metadata["family"] != OWN_FAMILY:
        check_family(metadata["family"])
    names = tuple(OBSERVABLES[index] for index in columns(metadata["observables"]))
    return Classifier(jaxkan.load(path), names, metadata["family"], float(metadata["noise"]))
