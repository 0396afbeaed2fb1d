"""Worker processes are started only where they save more time than that takes."""

import h5py
import numpy as np
import pytest

from tests.support import everything, same_bits, small_ingest
from zarrloader.ingestion.plan import stream
from zarrloader.writing import executors

#: Each of these rows is a chunk, and a shard holds 64.
ROW_BYTES, SHARD_ROWS = 1024, 64


@pytest.mark.parametrize(
    ("rows", "seconds", "processes"),
    [
        (SHARD_ROWS, 100, False),  # one task, however long
        (SHARD_ROWS + 2, 10, False),  # a second task that is hardly any work
        (4 * SHARD_ROWS, 1, False),
        (4 * SHARD_ROWS, 10, True),
    ],
)
def test_processes_must_pay(tmp_path, monkeypatch, rows, seconds, processes):
    x = np.random.default_rng(0).random((rows, ROW_BYTES // 8))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=x, compression="lzf")  # which only h5py decodes
    monkeypatch.setattr(stream, "_LOCKED_BYTES_A_SECOND", x.nbytes / seconds)
    stages, run = [], executors.ProcessExecutor.run
    monkeypatch.setattr(executors.ProcessExecutor, "run", lambda *arguments: stages.append(1) or run(*arguments))
    repo = small_ingest(tmp_path / "a.h5", tmp_path / "repo", ROW_BYTES, SHARD_ROWS * ROW_BYTES, workers=2)
    same_bits(everything(repo, "x"), x)
    assert bool(stages) == processes
