import os
import re
import socket

import numpy as np
import pytest

import zarrloader as zl
from examples.workloads import generate
from tests.support import PROJECT, rows_of, run, same_bits


def figures(output, label):
    return [float(number) for number in re.findall(rf"{label}[^:\n]*: ([\d.]+)", output)]


#: Runs an example twice, in one process so that its framework is imported only once. The second run has a single
#: epoch, unless the example stores what its model predicts.
TWICE = """
import contextlib, io, pathlib, runpy, sys

script, work, scale, epochs = sys.argv[1:]
sys.path.insert(0, "examples")

def run(epochs):
    sys.argv = [script, "--work", work, "--scale", scale, "--epochs", epochs]
    runpy.run_path(script, run_name="__main__")
    return {path: path.stat().st_mtime_ns for path in pathlib.Path(work).glob("*.zarr/**/*") if path.is_file()}

first = run(epochs)
again = epochs if "repo.map(" in pathlib.Path(script).read_text() else "1"
with contextlib.redirect_stdout(io.StringIO()):
    assert first and run(again) == first, "the second run changed the repository"
"""


def run_twice(script, work, scale, epochs, **settings):
    """What the first run prints."""
    return run("-c", TWICE, f"examples/{script}.py", work, scale, epochs, **settings).stdout


def test_no_example_overwrites():
    assert [path.name for path in (PROJECT / "examples").glob("*.*") if "overwrite" in path.read_text()] == []


def test_the_demo_mixes_like_a_true_shuffle():
    output = run("examples/demo.py").stdout
    assert "320,000 rows at" in output and figures(output, "mixing score")[0] <= 1.1


@pytest.mark.parametrize(("name", "scale"), [("records", 0.02), ("table", 0.01), ("frames", 0.02)])
def test_workloads_come_back_bit_for_bit(tmp_path, name, scale):
    paths = sorted(generate(name, tmp_path / "raw", scale).iterdir(), key=lambda path: (len(path.name), path.name))
    fields = {"x": "f0..f79", "y": "label"} if name == "table" else None
    parts = []
    for path in paths:
        with open(path, "rb") as file:
            first = np.load(file)
            if name == "table":
                parts.append((np.stack([first[f"f{i}"] for i in range(80)], axis=1), first["label"]))
            else:
                parts.append((first["x"], first["y"]) if name == "frames" else (first, np.load(file)))
    x, y = map(np.concatenate, zip(*parts))
    repo = zl.ingest(tmp_path / "raw", tmp_path / "repo", fields=fields)
    rows = repo.split({"train": 0.8, "test": 0.2}, window="4MB").rows("train").tolist()
    loader = repo.loader("train", 32, return_rows=True)
    first, second = list(loader), list(loader)
    assert sorted(rows_of(first)) == sorted(rows_of(second)) == rows and rows_of(first) != rows_of(second)
    for batch in first + second:
        same_bits(batch["x"], x[batch["_row"]]), same_bits(batch["y"], y[batch["_row"]])


def test_classes_and_cells_need_no_option(tmp_path):
    repo = zl.ingest(generate("classes", tmp_path / "classes", 0.004), tmp_path / "a")
    found = repo.read(slice(None))
    assert repo.manifest().splits == {"eval": 60, "train": 20} and found["signal"].shape == (80, 100, 100)
    assert [name.split("/")[1] for name in found["source_file"]] == found["label"].tolist()
    repo = zl.ingest(generate("cells", tmp_path / "cells", 0.003), tmp_path / "b")
    batch = next(iter(repo.loader()))
    assert batch["x"][np.arange(len(repo)), 10 * batch["ClusterName"]].all()  # each type's marker gene


@pytest.mark.frameworks
def test_digits_reach_the_accuracy_of_a_shuffle_in_memory():
    ours, in_memory = figures(run("examples/digits_torch.py").stdout, "accuracy")
    assert ours > 0.95 and ours >= in_memory - 0.015


@pytest.mark.frameworks
def test_corrected_labels_leave_the_earlier_reference_as_it_was():
    output = run("examples/relabel_torch.py").stdout
    assert "embedding: 32 values" in output and figures(output, "spoilt")[0] >= 5
    assert "default@1: same order True, labels changed: 0\ndefault: same order True, labels changed: 10" in output


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("script", "scale", "figure", "low", "high"),
    [
        ("classes_keras", 0.03, "\naccuracy", 0.9, 1),
        ("frames_keras", 0.08, "unexplained", 0, 0.9),
        ("photos_torch", 0.02, "accuracy", 0.8, 1),
        ("recordings_torch", 0.025, "accuracy", 0.85, 1),
        ("stations_torch", 0.01, "error", 0, 0.5),
        ("tokens_torch", 0.002, "accuracy", 0.8, 1),
        ("table_jax", 0.005, "\naccuracy", 0.8, 1),
        ("volumes_torch", 0.1, "Dice", 0.7, 1),
        ("weather_torch", 0.008, "error", 0, 0.5),
        ("trajectories_jax", 0.005, "error", 0, 0.5),
    ],
)
def test_each_workload_trains_and_runs_again(tmp_path, script, scale, figure, low, high):
    settings = os.environ | {"KERAS_BACKEND": "tensorflow"}
    output = run_twice(script, tmp_path, scale, 5, env=settings)
    assert low <= figures(output, figure)[-1] <= high


@pytest.mark.frameworks
def test_cells_end_as_anndata_with_their_embeddings(tmp_path):
    import anndata

    settings = os.environ | {"KERAS_BACKEND": "tensorflow"}
    output = run_twice("cells_tensorflow", tmp_path, 0.015, 5, env=settings)
    assert figures(output, "\naccuracy")[-1] >= 0.12
    cells, stored = anndata.read_h5ad(tmp_path / "cells.h5ad"), zl.open(tmp_path / "cells.zarr").read(range(50))
    same_bits(cells.obsm["embedding"][:50], stored["embedding"])
    same_bits(cells.X[:50].toarray(), stored["x"])
    assert cells.obs_names[:50].tolist() == stored["CellID"].tolist()


@pytest.mark.frameworks
def test_records_train_and_torchrun_resumes(tmp_path):
    assert figures(run_twice("records_torch", tmp_path, 0.01, 3), "unexplained")[0] < 0.05
    for epochs in (1, 2):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = (
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        )
        arguments = tmp_path / "records.zarr", tmp_path / "checkpoint.pt", "--epochs", epochs
        output = run(*launcher, "--local-addr=127.0.0.1", "examples/torchrun_checkpoints.py", *arguments).stdout
        assert re.findall(r"epoch (\d).*over (\d+)", output) == [(str(epochs - 1), "1049")]


@pytest.mark.frameworks
def test_the_notebook_runs():
    import nbclient
    import nbformat

    notebook = nbformat.read(PROJECT / "examples/explore.ipynb", as_version=4)
    nbclient.execute(notebook)
    kinds = [kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})]
    assert (kinds.count("image/png"), kinds.count("text/html")) == (2, 4)
