"""The fixture that runs the command line, and collects the commands that its messages offer."""

import re
import shlex
import sys

import pytest

from zarrloader.cli import main


@pytest.fixture
def ingest(tmp_path, monkeypatch, capsys):
    """Run a command line in the test's folder. Return its exit status, and the commands that it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)

    def run(line):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        with pytest.raises(SystemExit) as ended:
            main()
        run.said = capsys.readouterr().err
        return ended.value.code, re.findall(r"zarrloader ingest .+", run.said)

    return run
