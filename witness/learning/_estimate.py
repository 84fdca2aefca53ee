"""A classifier's probability beside a verdict, withheld where the data is unlike its training states."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import jaxkan
from witness.learning._classifier import Classifier
from witness.proofs._verdict import Verdict
from witness.quantum._pauli import FAMILIES, OWN_FAMILY
from witness.quantum._products import product_misfit


class Estimate(NamedTuple):
    """What a classifier says of one state.

    Attributes:
        probability: That of entanglement within the family, or None if it is withheld.
        family: The family that the classifier was trained on.
        threshold: How far a value may lie outside that family.
        text: The estimate, or why it is withheld, in a sentence.
    """

    probability: float | None
    family: str
    threshold: float
    text: str


def estimate(classifier: Classifier, verdicts: Sequence[Verdict]) -> list[Estimate]:
    """The classifier's estimate for the values of each verdict."""
    family, threshold = classifier.family, 0.1 + 3 * classifier.noise
    inputs = np.array([[one.values.get(name, 0.0) for name in classifier.observables] for one in verdicts])
    logits = np.asarray(jaxkan.predict(classifier.model, inputs), float)[:, 0]
    product_fits = product_misfit(inputs, classifier.observables) <= threshold
    results = []
    for verdict, logit, product in zip(verdicts, logits, product_fits, strict=True):
        probability, objection = (1 + np.tanh(logit / 2)) / 2, _objection(classifier, verdict, threshold)
        # The built-in families hold next to no product states, which are what a failed experiment makes.
        if not objection and logit > 0 and verdict.status != "entangled":
            if verdict.status == "separable":
                objection = f"the data proves the state separable, against a model of the {family} family"
            elif product:
                objection = (
                    f"a product state fits the model's inputs to within {threshold:g}, so what is likely "
                    f"in the {family} family says nothing of this state"
                )
        text = (
            f"Entangled with probability {probability:.3f}: an estimate for the {family} family, not a proof."
        )
        if objection:
            results.append(Estimate(None, family, threshold, f"Estimate withheld: {objection}."))
        else:
            results.append(Estimate(float(probability), family, threshold, text))
    return results


def _objection(classifier: Classifier, verdict: Verdict, threshold: float) -> str | None:
    """Why the values are unlike the classifier's training states, or None."""
    values = verdict.values
    if verdict.status == "inconsistent":
        return "the data fits no quantum state"
    if absent := [name for name in classifier.observables if name not in values]:
        return f"the model also needs {', '.join(absent)}"
    if classifier.family == OWN_FAMILY:
        # The knots of a model's first layer span the values that it was trained on.
        for index, one in enumerate(classifier.observables):
            low, high = jaxkan.to_bspline(classifier.model, (0, index, 0)).t[[0, -1]]
            if not low - threshold <= values[one] <= high + threshold:
                return (
                    f"{one} is {values[one]:.3f}, but it runs from {low:.2f} to {high:.2f} in the "
                    f"{OWN_FAMILY} family that the model was trained on, and the threshold is {threshold:g}"
                )
        return None
    zeros = {name: value for name, value in values.items() if name not in FAMILIES[classifier.family]}
    if classifier.family == "symmetric":
        for first, sign, second in (("XX", -1, "YY"), ("XY", 1, "YX")):
            if first in values and second in values:
                label = f"({first} {'+' if sign > 0 else '-'} {second})/2"
                zeros[label] = (values[first] + sign * values[second]) / 2
    name = max(zeros, key=lambda name: abs(zeros[name]), default=None)
    if name and abs(zeros[name]) > threshold:
        return (
            f"{name} is {zeros[name]:.3f}, but it is 0 in the {classifier.family} family that the model was "
            f"trained on, and the threshold is {threshold:g}"
        )
    return None
