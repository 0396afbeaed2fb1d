"""Calls of ``map`` side by side, each in a process of its own. It forks, so that the package is imported only once."""

import json
import os
import re
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np

import zarrloader as zl
from tests.support import run
from zarrloader.results.mapping import job, sharing  # noqa: F401


def model(x, scale=2):
    return np.tanh(x) * np.float32(scale)


def side_by_side(path, folder, *rounds):
    """Each round is a list of calls. Returns, for each call, its exit code, what it returned and its batches."""
    run("-m", "tests.results.map_processes", path, folder, json.dumps(rounds), timeout=240)
    return json.loads(Path(folder, "outcomes.json").read_text())


def call(path, log, ranks=(0, 1), scale=2, dies_at=None, dies_at_write=None, patience=120, together=1, **options):
    os.environ |= {"RANK": str(ranks[0]), "WORLD_SIZE": str(ranks[1])}
    sharing.PATIENCE_SECONDS = patience
    batches = []

    def function(batch):
        if len(batches) == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        batches.append(int(batch["_row"][0]))
        log.write_text(json.dumps({"batches": batches}))
        while len(list(log.parent.iterdir())) < together:
            time.sleep(0.01)
        return {"y": model(batch["x"], scale)}

    if dies_at_write is not None:
        die_at_write(*dies_at_write)
    try:
        repo = zl.open(path).map(function, batch_size=20, return_rows=True, **options)
        values = np.concatenate(repo.read(slice(None), "y")["y"], axis=None)
        outcome = {"version": repo.manifest().version, "sum": float(values.sum())}
    except zl.ZarrloaderError as error:
        outcome = {"error": str(error)}
    log.write_text(json.dumps({"batches": batches} | outcome))


def die_at_write(call, pattern):
    """Just before ``os.replace`` or ``os.unlink`` first changes a path that ends in this way."""
    write = getattr(os, call)

    def watched(*paths):
        if re.search(f"{pattern}$", paths[-1]):
            os.kill(os.getpid(), signal.SIGKILL)
        return write(*paths)

    setattr(os, call, watched)


def forked(path, log, settings):
    if pid := os.fork():
        return pid
    try:
        call(settings.pop("path", path), log, **settings)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    os.fsync = os.fstat
    path, folder, outcomes = sys.argv[1], Path(sys.argv[2]), []
    if path.startswith("gs://"):
        import gcsfs  # noqa: F401
    for number, calls in enumerate(json.loads(sys.argv[3])):
        logs = [folder / f"round {number}" / str(each) for each in range(len(calls))]
        logs[0].parent.mkdir()
        pids = [forked(path, log, settings) for log, settings in zip(logs, calls)]
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        outcomes.append([{"code": code} | json.loads(log.read_text()) for code, log in zip(codes, logs)])
    (folder / "outcomes.json").write_text(json.dumps(outcomes))
