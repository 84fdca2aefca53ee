import contextlib
import sys

import pytest

import witness
from witness import cli

BELL = "observable,value,shots\nXX,0.9,1000\nZZ,0.8,1000\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run `witness` in a new folder that holds `data` as data.csv. Gives status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "compiled_programs_kept", contextlib.nullcontext)

    def run(arguments, data=BELL):
        (tmp_path / "data.csv").write_text(data)
        monkeypatch.setattr(sys, "argv", ["witness", *arguments.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "data.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return witness.read_measurements(path, **options)

    return read
