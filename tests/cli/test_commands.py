import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
import typer.main

import zarrloader as zl
from tests.support import flip, run, write_parts
from tests.support.matfiles import save_mat
from zarrloader.cli import app, main


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)

    def call(line, status=0):
        monkeypatch.setattr(sys, "argv", ["zarrloader", *shlex.split(line)])
        with pytest.raises(SystemExit) as ended:
            main()
        captured = capsys.readouterr()
        assert (ended.value.code or 0) == status, captured
        return captured

    return call


def test_a_long_run_of_like_columns_takes_one_line(cli):
    np.save("a.npy", np.zeros(5, [*((f"f{i}", "f8") for i in range(20)), ("label", "i8")]))
    for line in ("inspect a.npy", "ingest a.npy --to r"):
        shown = cli(line).out
        assert "\nf0..f19 " in shown and "\nf7 " not in shown and "\nlabel " in shown


def test_inputs_and_labels_in_separate_files_are_paired(cli):
    np.save("x.npy", np.zeros((5, 3))), np.save("y.npy", np.arange(5))
    assert "--field x=x.npy --field y=y.npy" in cli("ingest x.npy y.npy --to r").err
    assert (len(zl.open("r")), list(zl.open("r").fields)[:2]) == (5, ["x", "y"])


def test_from_files_to_an_order(cli, tmp_path):
    write_parts(tmp_path / "raw", 240, sparse=True)
    outputs = [cli("inspect raw"), cli("ingest raw --to r")]
    assert "60 x 16" in outputs[0].out and "next: zarrloader split r" in outputs[1].err
    for line in (
        "split r --ratios train=0.8,test=0.2 --stratify label --epochs 2 -m first",
        "manifest move r --where 'label=class 1' 'patient<2' --to eval",
        "manifest exclude r default --rows 0-4,9",
        "manifest diff r default@2 default",
        "manifest revert r default@2",
        "split r --folds 2 --name cv",
        "manifest order r default@3 --split eval --epoch 3 --out order.npy",
        *(f"manifest {command} r" for command in ("list", "show", "log", "check")),
        *("info r", "verify r --sources", "report r --out r.html", "bench r --batch-size 8"),
    ):
        outputs.append(cli(line))
        if not any(word in line for word in ("split r", "move", "exclude", "revert")):  # these would commit again
            assert json.loads(cli(f"{line} --json").out)
    assert sorted(np.load("order.npy")) == list(range(40, 50))
    assert "16 rows moved" in outputs[5].out and "rows/s" in outputs[-1].out
    lines = [line for output in outputs for line in output.out.splitlines() if str(tmp_path) not in line]
    assert max(map(len, lines)) <= 80 and not any("\x1b" in line for line in lines)


def test_export_commit_and_edit(cli, repo, monkeypatch, tmp_path):
    (tmp_path / "m.json").write_text(cli("manifest export repo").out.replace('"lanes": 4', '"lanes": 2'))
    assert json.loads(cli("manifest commit repo m.json --json").out)["order"]["lanes"] == 2
    assert "lanes changed from 4 to 2" in cli("manifest diff repo default@2 default@3").out
    monkeypatch.setenv("EDITOR", "true")
    assert "Nothing was changed" in cli("manifest edit repo").err
    monkeypatch.setenv("EDITOR", "sed -i.bak s/stratify/stratfy/")
    assert "Your edit is kept in" in cli("manifest edit repo", 1).err
    monkeypatch.setenv("EDITOR", """sed -i.bak 's/"lanes": 2/"lanes": 8/'""")
    assert cli("manifest edit repo -m lanes").out.startswith("default@4: lanes")


def test_the_id_is_shown_wherever_the_version_is(cli, repo):
    manifest = repo.manifest()
    for command in ("info", "bench", *(f"manifest {name}" for name in ("list", "show", "log", "check"))):
        assert manifest.id in cli(f"{command} repo").out
        assert command == "manifest check" or manifest.id in cli(f"{command} repo --json").out
    assert manifest.id in repr(manifest) and manifest.id in repr(repo.loader("train"))


def test_a_file_in_place_of_a_version(cli, repo):
    made = cli("split repo --ratios train=0.7,test=0.3 --ordered --group patient --out s.json")
    assert "wrote s.json" in made.out and "next: zarrloader bench repo s.json" in made.err
    for command in ("bench", *(f"manifest {name}" for name in ("show", "log", "check"))):
        assert repo.manifest("s.json").id in cli(f"{command} repo s.json").out
    assert sorted(map(int, cli("manifest order repo s.json --split test").out.split()))[:8] == [*range(18, 25), 43]
    assert "rows moved" in cli("manifest diff repo default s.json").out
    assert "Commit it first" in cli("manifest exclude repo s.json --rows 1", 1).err
    assert repo.manifest().version == 2


def test_check_says_what_it_checked(cli, repo):
    shown = cli("manifest check repo").out
    assert "\nchecked for samples in two splits that are identical in counts\n" in shown
    assert "\nnot checked for groups, such as" in shown and "leaks" not in shown
    repo.split({"train": 0.5, "test": 0.5}, group="patient", replace=True)
    assert (
        "values of patient that are in two of train, test"
        in json.loads(cli("manifest check repo --json").out)["checked"]
    )
    assert "not checked for leaks" in cli("manifest check repo default@1").out


def test_the_commands_that_an_ambiguity_prints_work(cli, tmp_path):
    save_mat(tmp_path / "my file.mat", {"u": np.ones((5, 7)), "t": np.ones((1, 7)), "s": np.ones((1, 5))}, "v7")
    assert "5 x 7" in cli("inspect 'my file.mat'", 1).out
    offers = [
        line.strip()
        for line in cli("ingest 'my file.mat' --to r --overwrite", 1).err.splitlines()
        if "zarrloader" in line
    ]
    assert [json.loads(cli(f"{offer.removeprefix('zarrloader')} --json").out)["rows"] for offer in offers] == [5, 7]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("info nowhere", 1, "no zarrloader repository"),
        ("ingest nothing.npy --to r", 1, "No file was found"),
        ("ingest repo", 2, "--to"),
        ("ingest repo --to r --memory lots", 2, "not a size"),
        ("ingest repo --to r --codec lz5", 2, "Did you mean 'lz4'"),
        ("ingest repo --to r --append --overwrite", 2, "Choose one"),
        ("split repo", 2, "--ratios"),
        ("bench repo --split tset", 1, "Did you mean 'test'"),
        ("manifest move repo --to a", 2, "--where"),
        ("manifest commit repo nothing.json", 1, "Cannot read"),
        ("report repo --out repo/zarr.json/x.html", 1, "Cannot write"),
        ("splot repo", 2, "split"),
    ],
)
def test_failures_are_one_message(cli, repo, line, status, words):
    captured = cli(line, status)
    assert words in captured.err and not captured.out


def test_a_failed_check_has_status_1(cli, repo, tmp_path):
    flip(tmp_path / "repo/x/c/0/0", 9)
    assert "x/c/0/0" in json.loads(cli("verify repo --json", 1).out)["problems"][0]


def test_every_command_has_an_example(cli):
    root = typer.main.get_command(app)
    for name in [*root.commands, *(f"manifest {name}" for name in root.commands["manifest"].commands)]:
        text = cli(f"{name} --help").out
        assert f"zarrloader {name} " in text.split("Example")[1] and max(map(len, text.splitlines())) <= 80


def test_completion_and_a_closed_pipe(built):
    words = {"_ZARRLOADER_COMPLETE": "complete_bash", "COMP_WORDS": "zarrloader manifest e", "COMP_CWORD": "2"}
    assert sorted(run("-m", "zarrloader", env=os.environ | words).stdout.split()) == ["edit", "exclude", "export"]
    line = f"{shlex.quote(sys.executable)} -m zarrloader manifest order {built[0].path} | true"
    assert subprocess.run(line, shell=True, capture_output=True).stderr == b""
