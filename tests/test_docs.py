"""The README, the docs, the docstrings and the examples do what they say."""

import doctest
import inspect
import re
import shlex
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
import typer
from flax import nnx

import jaxkan
import witness
from benchmarks.__main__ import parser
from jaxkan._model.functions import FUNCTIONS
from witness.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def check_command(words, python):
    """Run it if it is quick. Of the others, check the options."""
    if words[:2] in (["witness", "check"], ["witness", "sample"]):
        python("-m", *words)
    elif words[0] == "witness":
        typer.main.get_command(app).commands[words[1]].make_context(words[1], words[2:])
    elif words[:3] == ["python", "-m", "benchmarks"] and "--help" not in words:
        parser().parse_args(words[3:])
    elif words[0] == "make":
        subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_code_block_runs_and_every_link_leads_somewhere(page, python, tmp_path, monkeypatch):
    text, script = page.read_text(encoding="utf-8"), ""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MPLBACKEND", "agg")
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    for language, title, code in re.findall(r'(?ms)^```(\w+)(?: title="(.*?)")?\n(.*?)^```', text):
        if title:
            (tmp_path / title).write_text(code, encoding="utf-8")
        if language == "python":
            script += code
        elif language == "sh":
            for command in re.split(r"\n|&&", code):
                if words := shlex.split(command, comments=True):
                    check_command(words, python)
    if script:
        assert "Warning" not in python("-c", script)
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / target).exists()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_passes_its_own_check(path, python):
    assert "Warning" not in python(path)


def public():
    return [(name, getattr(package, name)) for package in (jaxkan, witness) for name in package.__all__]


def test_every_public_name_and_option_is_documented():
    reference, guide = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "guide.md"))
    options = list(inspect.signature(jaxkan.fit).parameters)[3:]
    assert [name for name in (*dict(public()), *options) if not re.search(rf"`{name}\b", reference)] == []
    assert [name for name in FUNCTIONS if f"`{name}`" not in guide] == []
    assert [name for name, thing in public() if callable(thing) and not thing.__doc__] == []


@pytest.mark.slow
def test_the_examples_in_docstrings():
    runner, names = doctest.DocTestRunner(), dict(public(), jax=jax, jnp=jax.numpy, np=np, nnx=nnx)
    for name, thing in public():
        runner.run(doctest.DocTestParser().get_doctest(thing.__doc__ or "", dict(names), name, None, 0))
    assert runner.tries > 10 and runner.failures == 0


def test_witness_uses_only_public_names_of_jaxkan():
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("witness/**/*.py")]
    assert {name for text in sources for name in re.findall(r"\bjaxkan\.(\w+)", text)} <= set(jaxkan.__all__)
