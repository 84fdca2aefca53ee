"""Running the experiments, and writing what they found."""

import dataclasses
import importlib.metadata
import json
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

import jaxkan
from witness.learning._classifier import save_classifier
from witness.learning._formulas import python_file
from witness.learning._select import select
from witness.quantum._pauli import CORRELATORS, FAMILIES
from witness.study import _paper
from witness.study._experiments import GROUP, QUICK, Size, Study, Task, ranking
from witness.study._report import render

MODELS = {
    f"{family}{'-noisy' if noise else ''}": (family, noise)
    for noise in (0.0, _paper.NOISE)
    for family in _paper.WIDTHS
}


def _run(
    study: Study, advance: Callable[[float], None]
) -> tuple[dict[str, Any], dict[str, Any], jaxkan.Formula]:
    """The figures, the four main models and the four-observable formula."""
    groups = range(0, study.size.data_sets, GROUP)
    jobs: list[Future[Any]] = []
    total = len(groups) + len(MODELS) + len(_paper.REDUCED) + 2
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
        models = [model for job in independent for model in job.result()]
        rankings = {
            name: ranking([model[name] for model in models]) for name in ("coefficients", "attribution")
        }
        reduced = {
            k: start(study.reduced_models, names) for k, names in rankings["coefficients"]["sets"].items()
        }
        results = {
            "models": {
                name: {"paper_accuracy": _paper.ACCURACY[name]} | job.result()[1]
                for name, job in main.items()
            },
            "baselines": baselines.result(),
            "independent_models": models,
            "rankings": rankings,
            "reduced": {k: job.result() for k, job in reduced.items()},
            "witness": four.result()[1],
        }
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results, {name: job.result()[0] for name, job in main.items()}, four.result()[0]


def reproduce(
    out: str | os.PathLike[str],
    *,
    quick: bool = False,
    selection: bool = False,
    seed: int = 0,
    advance: Callable[[float], None] = lambda share: None,
) -> dict[str, Any]:
    """Run the whole paper, and write report.html, results.json, formula.py and models/ into `out`.

    Args:
        out: The folder. Earlier results in it are replaced only once the new ones are all written.
        quick: A small version, whose figures are rough.
        selection: Also run `select`, and compare its sets with Table III.
        seed: Of all states and models.
        advance: Called with the share of the work that has just ended.

    Returns:
        What results.json holds.
    """
    began, folder, study = time.perf_counter(), Path(out), Study(QUICK if quick else Size(), seed)
    (folder / "models").mkdir(parents=True, exist_ok=True)
    results, models, formula = _run(study, advance)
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
    about = f"A witness on four of {' '.join(CORRELATORS)}, right on {accuracy:.1%} of the general family."
    files = {
        "formula.py": python_file(formula, about, variants=True),
        "results.json": text,
        "report.html": render(results, network, formula, study.rows(Task(_paper.FOUR), "test")[0]),
    }
    with tempfile.TemporaryDirectory(dir=folder, prefix=".witness-") as name:
        draft = Path(name)
        for file, content in files.items():
            (draft / file).write_text(content, encoding="utf-8")
        for label, (family, noise) in MODELS.items():
            path = draft / f"{label}.safetensors"
            save_classifier(models[label], path, observables=FAMILIES[family], family=family, noise=noise)
        for path in list(draft.iterdir()):
            path.replace(folder / ("" if path.name in files else "models") / path.name)
    return results
