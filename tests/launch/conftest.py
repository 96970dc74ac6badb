import os
import pathlib
import runpy
import sys

import pytest

LAUNCH = pathlib.Path(__file__).parents[2] / "launch"


@pytest.fixture
def launch(monkeypatch, capsys):
    """Runs a launcher in this process, and gives its exit status, standard output and standard error."""
    monkeypatch.syspath_prepend(LAUNCH)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(script, *words):
        monkeypatch.setattr(sys, "argv", [script, *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(LAUNCH / script), run_name="__main__")
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a script on the PATH, in front of any real program of that name."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def add(name, text):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)

    for name in ("gcloud", "kubectl"):
        add(name, f"#!/bin/sh\ntouch {tmp_path / 'contacted'}\nexit 1\n")
    return add
