"""Operon's side of the discovery suite: genetic programming, with Levenberg-Marquardt on the constants."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from pyoperon.sklearn import SymbolicRegressor

# The functions of its authors' SRBench entry for known equations, and those that we may use besides.
_SYMBOLS = "add,sub,mul,div,exp,log,sin,cos,tanh,asin,sqrt,square,abs,constant,variable"


def discover(x: np.ndarray, y: np.ndarray, names: Sequence[str], seconds: float, **_: Any) -> dict[str, Any]:
    """Every formula of its front of error against length, and the one that it picks, as text."""
    start = time.perf_counter()
    model = SymbolicRegressor(
        allowed_symbols=_SYMBOLS,
        objectives=["r2", "length"],
        optimizer_iterations=5,
        max_length=30,
        population_size=500,
        generations=10**6,
        max_evaluations=10**12,
        max_time=math.ceil(seconds),
        model_selection_criterion="bayesian_information_criterion",
        random_state=0,
    )
    # On a thousand rows it gets through ten times the generations, which it needs more than the rows.
    model.fit(np.asfortranarray(x[:1000]), y[:1000])
    seconds = time.perf_counter() - start

    def text(tree: Any) -> str:
        return str(model.get_model_string(tree, 12, list(names))).replace("^", "**")

    front = [text(one["tree"]) for one in model.pareto_front_]
    return {"formula": text(model.model_), "front": front, "seconds": seconds}
