"""`witness train`: a classifier for any observables, and its formula."""

import contextlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import witness
from witness._outputs import draft, write_text

if TYPE_CHECKING:
    from witness import Classifier
    from witness.learning._families import Family, Labelled, Part
    from witness.learning._scores import Score

_FRESH, _FORMULA_ROWS, _MOST_FORMULA_WIDTH = 1_000_000, 20_000, 16

FamilyOption = Annotated[
    str | None, typer.Option(help="general, symmetric, hilbert-schmidt or bures.", show_default="general")
]
StatesOption = Annotated[
    str | None, typer.Option(help="Your own family: a .npy or .npz file of (n, 4, 4) density matrices.")
]


def chosen_states(family: str | None, states: str | None, *outputs: Path | None) -> str:
    """The family's name or the file that `--family` and `--states` come to."""
    from witness.quantum._pauli import check_family

    if states is None:
        check_family("general" if family is None else family)
        return family or "general"
    if family is not None:
        raise ValueError("--family and --states both name the states: pass one of them.")
    if any(path and path.resolve() == Path(states).resolve() for path in outputs):
        raise ValueError(f"{states} holds the states, and is named as an output too: choose another name.")
    return states


def _widths(text: str) -> list[int | tuple[int, int]]:
    parts = re.split(r"\s*[,\s-]\s*", text.strip(" []()"))
    if len(parts) < 2 or not all(re.fullmatch(r"[0-9]{1,9}(\+[0-9]{1,9})?", part) for part in parts):
        raise ValueError(
            f"--widths is {text!r}: write it as 9,48,24,1, with 8+16 for 8 sums and 16 products."
        )
    splits = (part.partition("+") for part in parts)
    return [(int(sums), int(products)) if products else int(sums) for sums, _, products in splits]


def _say(what: str, found: "Score", family: "Family") -> str:
    return (
        f"{what}: {found['accuracy']:.2%} right on {found['states']:,} {family.tested_on} states "
        f"of the {family.name} family, "
        f"with {found['false_positive_rate']:.2%} of the separable ones called entangled."
    )


def _report(
    classifier: "Classifier", family: "Family", seed: int, formula_file: Path | None, rate: float | None
) -> float:
    """Print the scores on fresh states, and write any formula. Returns its threshold."""
    import jax

    import jaxkan
    from witness.learning._formulas import python_file, sine_formula, threshold_for
    from witness.learning._scores import score

    def states(part: "Part", number: int, rows: int) -> "Labelled":
        key = jax.random.fold_in(jax.random.key(seed), 10**6 + number)
        drawn = family.draw(part, key, rows, classifier.noise)
        return drawn._replace(values=drawn.values[:, witness.columns(classifier.observables)])

    x, y = states("test", 0, _FRESH)
    typer.echo(_say("The classifier", score(jaxkan.predict(classifier.model, x), y), family))
    threshold = 0.0
    if formula_file:
        formula = sine_formula(
            classifier.model, *states("training", 1, _FORMULA_ROWS), classifier.observables
        )
        if rate is not None:
            held_out, entangled = states("validation", 2, _FRESH)
            if (count := int((~entangled).sum())) < 1 / rate:
                raise ValueError(
                    f"--false-positive-rate {rate:g} needs {1 / rate:,.0f} held-out separable states, but "
                    f"there are {count:,}: pass more states, or a higher rate."
                )
            threshold = threshold_for(formula(held_out[~entangled]), rate)
        summary = _say("Its formula", score(formula(x) - threshold, y), family)
        write_text(formula_file, python_file(formula, summary, threshold))
        typer.echo(summary)
    return threshold


def _what_was_kept(out: Path, written: bool, formula: Path | None, checkpoint: Path | None) -> str:
    if written:
        return f"The model is in {out}." + (f" {formula} was not written." if formula else "")
    if checkpoint and checkpoint.is_dir() and any(checkpoint.iterdir()):
        return f"{out} was not written. The progress is in {checkpoint}: the same command resumes from it."
    advice = "" if checkpoint else " With --checkpoint FOLDER, a run resumes where it stopped."
    return f"Nothing was kept, and {out} was not written.{advice}"


def train(
    out: Annotated[Path, typer.Option(help="The model file to write.", dir_okay=False)],
    observables: Annotated[
        str | None,
        typer.Option(help="The inputs, such as XX,YY,ZZ.", show_default="all that vary in the family"),
    ] = None,
    family: FamilyOption = None,
    states: StatesOption = None,
    widths: Annotated[
        str | None, typer.Option(help="Such as 9,48,24,1; 8+16 is 8 sums and 16 products.")
    ] = None,
    noise: Annotated[float, typer.Option(help="Standard deviation of Gaussian noise on the inputs.")] = 0.0,
    grid: Annotated[int | None, typer.Option(min=1, help="Intervals per spline.")] = None,
    degree: Annotated[int | None, typer.Option(min=1, max=5, help="The splines' degree.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=2, max=2**24, help="States in a step.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A folder to save progress in, and to resume from.", file_okay=False)
    ] = None,
    formula: Annotated[
        Path | None,
        typer.Option(help="Train a small network, and write its formula to this .py file.", dir_okay=False),
    ] = None,
    false_positive_rate: Annotated[
        float | None,
        typer.Option(min=1e-4, max=0.5, help="Set the formula's threshold for this rate, such as 0.01."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Of the states and the model.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace files that witness did not write.")] = False,
) -> None:
    """Train a KAN to classify a family of states, on all local devices. For a proof, see `derive`."""
    source = chosen_states(family, states, out, formula)
    shape = None if widths is None else _widths(widths)
    if false_positive_rate is not None and not formula:
        raise ValueError("--false-positive-rate sets the formula's threshold: pass --formula FILE too.")
    if formula and formula.resolve() == out.resolve():
        raise ValueError("--formula and --out name the same file: give each its own.")
    if formula and any((sum(w) if isinstance(w, tuple) else w) > _MOST_FORMULA_WIDTH for w in shape or ()):
        raise ValueError(
            f"--formula needs widths of at most {_MOST_FORMULA_WIDTH}: narrow them, or leave out --widths."
        )
    options: dict[str, Any] = {
        "grid": grid,
        "degree": degree,
        "steps": steps,
        "batch_size": batch_size,
        "checkpoint": checkpoint,
    }
    written = False
    try:
        from witness.learning._classifier import is_classifier
        from witness.learning._families import read_family

        with draft(formula, force=force) if formula else contextlib.nullcontext() as formula_file:
            with draft(out, force=force, is_ours=is_classifier) as model_file:
                chosen = read_family(source, seed)
                classifier = witness.train(
                    observables,
                    states=chosen,
                    noise=noise,
                    widths=shape,
                    small=bool(formula),
                    seed=seed,
                    **options,
                )
                names = classifier.observables
                witness.save_classifier(
                    classifier.model, model_file, observables=names, family=chosen.name, noise=noise
                )
            written = True
            typer.echo(f"Wrote {out}, which takes {' '.join(names)}.")
            threshold = _report(classifier, chosen, seed, formula_file, false_positive_rate)
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. {_what_was_kept(out, written, formula, checkpoint)}", err=True)
        raise typer.Exit(130) from None
    if formula:
        typer.echo(f"Wrote {formula}, with the threshold {threshold:.4g}.")
