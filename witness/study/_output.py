"""Running the experiments, and writing what they found."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxkan
from witness._outputs import draft, is_sealed, write_text
from witness.convex._derive import derive
from witness.convex._result import DerivedWitness
from witness.learning._classifier import is_classifier, save_classifier
from witness.learning._formulas import python_file
from witness.learning._select import select
from witness.quantum._pauli import FAMILIES
from witness.study import _paper
from witness.study._experiments import GROUP, QUICK, Size, Study, Task, ranking
from witness.study._report import render
from witness.study._witnesses import Contender, compare

MODELS = {
    f"{family}{'-noisy' if noise else ''}": (family, noise)
    for noise in (0.0, _paper.NOISE)
    for family in _paper.WIDTHS
}


# The paper's four observables cannot tell a Bell state from a product state. The second set can.
_PROVEN_SETS = _paper.FOUR, ("XX", "YY", "ZZ")


class _Found(NamedTuple):
    figures: dict[str, Any]
    models: dict[str, jaxkan.KAN]
    formula: jaxkan.Formula  # the classifier on the paper's four observables
    proven_source: str  # the witness on them


def _witnesses(
    formula: jaxkan.Formula, threshold: float, proven: list[DerivedWitness], seed: int
) -> dict[str, Any]:
    """The proven formulas, and what they and the classifiers' formulas call entangled."""

    def on_rows(found: DerivedWitness) -> Callable[[np.ndarray], np.ndarray]:
        return lambda rows: found(*rows.T)

    contenders = [
        Contender(
            "Equation (11), best threshold", _paper.FOUR, lambda x: _paper.equation_11(x) - threshold, False
        ),
        Contender("our classifier's formula", _paper.FOUR, formula, False),
        *(Contender("proven witness", one.observables, on_rows(one), True) for one in proven),
    ]
    return {
        "formulas": [
            {
                "observables": one.observables,
                "text": one.text(),
                "latex": one.latex(),
                "summary": one.summary(),
            }
            for one in proven
        ],
        "calls": [calls._asdict() for calls in compare(contenders, seed)],
    }


def _run(study: Study, advance: Callable[[float], None]) -> _Found:
    groups = range(0, study.size.data_sets, GROUP)
    jobs: list[Future[Any]] = []
    total = len(groups) + len(MODELS) + len(_paper.REDUCED) + len(_PROVEN_SETS) + 2
    # Compiling, snapping and training a small network each keep about one core busy.
    pool = ThreadPoolExecutor(2)

    def start(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        jobs.append(pool.submit(function, *arguments))
        jobs[-1].add_done_callback(lambda _: advance(1 / total))
        return jobs[-1]

    try:
        four = start(study.four_observables)
        independent = [start(study.independent_models, first) for first in groups]
        main = {name: start(study.main_model, *which) for name, which in MODELS.items()}
        baselines = start(study.baselines)
        proofs = [start(functools.partial(derive, names, seed=study.seed)) for names in _PROVEN_SETS]
        models = [model for job in independent for model in job.result()]
        rankings = {
            name: ranking([model[name] for model in models]) for name in ("coefficients", "attribution")
        }
        reduced = {
            k: start(study.reduced_models, names) for k, names in rankings["coefficients"]["sets"].items()
        }
        (formula, classifier), proven = four.result(), [job.result() for job in proofs]
        threshold = classifier["equation_11"]["best_threshold"]["threshold"]
        results = {
            "models": {
                name: {"paper_accuracy": _paper.ACCURACY[name]} | job.result()[1]
                for name, job in main.items()
            },
            "baselines": baselines.result(),
            "independent_models": models,
            "rankings": rankings,
            "reduced": {k: job.result() for k, job in reduced.items()},
            "witness": classifier,
            "proven": _witnesses(formula, threshold, proven, study.seed),
        }
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return _Found(results, {name: job.result()[0] for name, job in main.items()}, formula, proven[0].source())


def reproduce(
    out: str | os.PathLike[str],
    *,
    quick: bool = False,
    selection: bool = False,
    seed: int = 0,
    force: bool = False,
    advance: Callable[[float], None] = lambda share: None,
) -> dict[str, Any]:
    """Run the whole paper, and write report.html, results.json, formula.py, proven.py and models/ into `out`.

    Args:
        out: The folder. Earlier results in it are replaced only once the new ones are all written.
        quick: A small version, whose figures are rough.
        selection: Also run `select`, and compare its sets with Table III.
        seed: Of all states and models.
        force: Also replace files that witness did not write, or that were changed since.
        advance: Called with the share of the work that has just ended.

    Returns:
        What results.json holds.
    """
    kinds = {"results.json": _is_results} | dict.fromkeys(
        ("formula.py", "proven.py", "report.html"), is_sealed
    )
    kinds |= {f"models/{label}.safetensors": is_classifier for label in MODELS}
    with contextlib.ExitStack() as stack:
        files = {
            name: stack.enter_context(draft(Path(out, name), force=force, is_ours=is_ours))
            for name, is_ours in kinds.items()
        }
        return _write(files, quick, selection, seed, advance)


def _is_results(path: Path) -> bool:
    try:
        return "jaxkan-witness" in json.loads(path.read_bytes())["run"]["versions"]
    except (ValueError, LookupError, TypeError):
        return False


def _write(
    files: dict[str, Path], quick: bool, selection: bool, seed: int, advance: Callable[[float], None]
) -> dict[str, Any]:
    """Run the study, and write each of its outputs to the path that `files` has for it."""
    began, study = time.perf_counter(), Study(QUICK if quick else Size(), seed)
    results, models, formula, proven_source = _run(study, advance)
    if selection:
        results["selection"] = [dataclasses.asdict(choice) for choice in select(quick=quick, seed=seed)]
    results["run"] = dataclasses.asdict(study.size) | {
        "quick": quick,
        "seed": seed,
        "device": jax.devices()[0].device_kind,
        "versions": {name: importlib.metadata.version(name) for name in ("jaxkan-witness", "jax", "flax")},
        "seconds": round(time.perf_counter() - began, 1),
    }
    text = json.dumps(results, indent=1)
    results, accuracy = json.loads(text), results["witness"]["formula"]["fresh"]["accuracy"]
    network = models["symmetric"], study.rows(Task(FAMILIES["symmetric"], "symmetric"), "test")[0]
    about = f"A classifier on {' '.join(_paper.FOUR)}, right on {accuracy:.1%} of the general family."
    files["results.json"].write_text(text, encoding="utf-8")
    write_text(files["formula.py"], python_file(formula, about, variants=True))
    write_text(files["proven.py"], proven_source)
    report = render(results, network, formula, study.rows(Task(_paper.FOUR), "test")[0])
    write_text(files["report.html"], report, comment="<!-- {} -->")
    for label, (family, noise) in MODELS.items():
        path = files[f"models/{label}.safetensors"]
        save_classifier(models[label], path, observables=FAMILIES[family], family=family, noise=noise)
    return results
