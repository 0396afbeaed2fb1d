"""Notices go through logging, and --quiet turns them off."""

import logging
import sys

import numpy as np
import pytest
import typer.main

import zarrloader as zl
from tests.support import run
from zarrloader.cli import app
from zarrloader.text import notice


def commands(group):
    for command in group.commands.values():
        yield from commands(command) if hasattr(command, "commands") else [command]


def test_every_command_takes_quiet():
    every = list(commands(typer.main.get_command(app)))
    assert len(every) > 15
    assert [each.name for each in every if not any("--quiet" in option.opts for option in each.params)] == []


@pytest.mark.parametrize("place", [0, 4])
def test_quiet_leaves_results_and_errors(tmp_path, place):
    zl.write({"x": np.arange(10.0)}, tmp_path / "repo").split("a=.5,b=.5")

    def split(ratios, status):
        words = ["split", tmp_path / "repo", "--ratios", ratios]
        return run("-m", "zarrloader", *words[:place], "--quiet", *words[place:], status=status)

    repeated = split("a=.5,b=.5", 0)
    assert (repeated.stdout.startswith("default@2"), repeated.stderr) == (True, "")
    assert split("c=.5,d=.5", 1).stderr.startswith("error: ")


def test_a_notice_is_logged_and_shown_once(caplog, capsys, monkeypatch):
    notice("100%s \x1b[31m")
    assert caplog.record_tuples == [("zarrloader", logging.WARNING, "100%s \\x1b[31m")]
    assert capsys.readouterr().err == "note: 100%s \\x1b[31m\n"
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(sys.stderr)])
    notice("once")
    assert capsys.readouterr().err == "once\n"
    with caplog.at_level(logging.ERROR, "zarrloader"):
        notice("never")
    assert capsys.readouterr().err == ""
