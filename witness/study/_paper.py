"""What the paper states: "Entanglement Witness Derived By Using Kolmogorov-Arnold Networks"."""

import numpy as np

NOISE = 0.1
WIDTHS = {"general": (9, 6, 3, 1), "symmetric": (5, 3, 1)}
ACCURACY = {"general": 0.94, "symmetric": 0.98, "general-noisy": 0.90, "symmetric-noisy": 0.90}

# Tables I and II: precision, recall and F1.
CLASSES = {
    "general": {"separable": (0.95, 0.94, 0.94), "entangled": (0.94, 0.95, 0.94)},
    "symmetric": {"separable": (0.96, 1.00, 0.98), "entangled": (1.00, 0.96, 0.98)},
}

# Table III: the observables, and the hidden widths.
REDUCED = {
    1: ("YY", (3,)),
    2: ("XZ YY", (3,)),
    3: ("XZ YX YY", (2,)),
    4: ("XY XZ YX YY", (2,)),
    5: ("XX XY XZ YX YY", (3,)),
    6: ("XX XY XZ YX YY YZ", (3,)),
    7: ("XX XY XZ YX YY YZ ZZ", (5, 3)),
    8: ("XX XY XZ YX YY YZ ZX ZY", (5, 3)),
}
FOUR = tuple(REDUCED[4][0].split())

# Equation (11): 1.88 plus c * sin(a * observable + b), as (observable, c, a, b). Above 0.5 is entangled.
CONSTANT, THRESHOLD = 1.88, 0.5
TERMS = (
    ("YX", -0.12, 5.49, 1.61),
    ("YX", -0.08, 4.27, -7.79),
    ("XY", 0.17, 3.15, -1.58),
    ("XY", -0.15, 4.43, -1.6),
    ("XZ", 0.14, 5.02, -1.57),
    ("XZ", -0.06, 4.41, 1.6),
    ("YY", 0.18, 4.24, -1.59),
    ("YY", 0.22, 2.65, -1.57),
)
TEXT = " ".join(f"{c:+}*sin({a}*{name} {b:+})" for name, c, a, b in TERMS) + f" +{CONSTANT}"


def equation_11(x: np.ndarray) -> np.ndarray:
    """On rows of the observables `FOUR`."""
    return CONSTANT + np.sum([c * np.sin(a * x[:, FOUR.index(name)] + b) for name, c, a, b in TERMS], 0)
