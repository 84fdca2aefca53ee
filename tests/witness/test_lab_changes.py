"""What the readers make of files that are damaged, or have one number changed."""

import dataclasses
import json
import os
import random
import re

import numpy as np
import pytest

import witness
from tests.witness.lab_samples import LOOSE, SWEEP, WITH_ERRORS, WITH_SHOTS, ZERO_PLUS_I


def mutate(rng, text):
    pieces = [
        *",;\t\n\"'-.0159 []{}():=#±\0eijXZHRI",
        "1e308",
        "1e-300",
        "nan",
        "null",
        "true",
        "999999999",
        "shots",
    ]
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *pieces]) + text[at + rng.choice([0, 0, 1, 1, 2, 9]) :]
    return text


def test_damaged_files_give_a_result_or_a_clear_error(read):
    rng = random.Random(0)
    results = []
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 1000))):
        try:
            results += read(mutate(rng, rng.choice([*WITH_ERRORS, *WITH_SHOTS, *ZERO_PLUS_I, SWEEP])))
        except ValueError as error:
            assert str(error).endswith(".")  # Python's own messages do not.
    assert len(results) > 60
    assert all(np.isfinite(data.estimates).all() for data in results)
    for data in results[:60]:
        json.dumps(witness.certify(data).as_dict(), allow_nan=False)


def fingerprint(states):
    """Everything that a verdict could rest on, and the names."""
    parts = []
    for data in states:
        parts += [data.name, data.operators, data.estimates, data.errors, data.shots, data.calibration]
        parts += dataclasses.astuple(data.counts) if data.counts else []
    return [np.asarray(part).tolist() for part in parts]


@pytest.mark.parametrize("text", [*WITH_ERRORS, *WITH_SHOTS, *ZERO_PLUS_I, SWEEP, *LOOSE])
def test_changing_any_number_changes_the_measurements_or_is_refused_or_reported(read, text):
    before = read(text)
    for match in re.finditer(r"\d+", text):
        for digits in (str(int(match[0]) + 1).zfill(len(match[0])), "7" + match[0]):
            try:
                after = read(text[: match.start()] + digits + text[match.end() :])
            except ValueError:
                continue
            if fingerprint(after) == fingerprint(before):
                assert reported(text, match, after), (match, after[0].notes)


def reported(text, match, states):
    """Whether the output shows the changed number, or lists its line, column or key as not used."""
    unused = " ".join(note for data in states for note in data.notes if note.startswith("Not used"))
    rows = text[: match.start()].splitlines() or [""]
    if "tomo_input" in text or "measurement_states" in text or re.search(r"1,0,0,90", text):
        # Zero singles are listed by name. A ket's length and phase mean nothing.
        return "singles" in unused or "Window" in text
    if "→" in text:  # pyQuil's input state and qubits are names.
        return "→" not in rows[-1]
    if text.startswith("{"):
        return any(f"'{key}" in unused for key in re.findall(r'"(\w+)":', text[: match.start()])[-1:])
    header = next(row for row in text.splitlines() if re.search(r"(?i)observable|setting|XX|basis", row))
    separator = max(",;\t", key=header.count)
    column = [*header.split(separator), *[""] * 9][rows[-1].count(separator)].strip()
    return f"line {len(rows)}" in unused or f"'{column}'" in unused or rows[-1].startswith("Total")
