"""Ten times the rows: the loader, ingest, the report and a stratified split."""

import os
import shutil
import time
from statistics import median

import numpy as np

import zarrloader as zl
from benchmarks import data
from benchmarks.ingesting import ours
from benchmarks.measure import MB, in_child, own_memory, read_through, table, timed
from benchmarks.training import drain


def epoch(path):
    open_repository = zl.open
    start = time.perf_counter()
    with open_repository(path).loader("all") as loader:
        batches = iter(loader)
        next(batches)
        first = time.perf_counter() - start
        drain(batches)
    return first, time.perf_counter() - start, own_memory()


def make_report(path):
    repo = zl.open(path)
    return timed(lambda: repo.report(f"{path}.html")), own_memory()


def stratified_split(path):
    repo = zl.open(path)
    seconds = timed(lambda: repo.split({"train": 0.8, "test": 0.1, "eval": 0.1}, stratify="x"))
    return seconds, own_memory(), len(repo.manifest().export())


def _ten_times_records(work):
    """Links to the same files, so that only the store takes room."""
    source, folder = data.raw(work, "records"), work / "raw/records-x10"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for copy in range(10):
        for path in source.iterdir():
            os.link(path, folder / f"{copy}_{path.name}")
    return source, folder


def run(work, repeats, report):
    target, found = work / "scaled.zarr", []
    for source in _ten_times_records(work):
        read_through(source)
        ingest = in_child(ours, source, target, {})[0]
        os.sync()
        read_through(target)
        runs = [in_child(epoch, target) for _ in range(repeats)]
        first, seconds, memory = map(median, zip(*runs))
        found.append([len(zl.open(target)), ingest, first, seconds, memory / MB, *in_child(make_report, target)])
        found[-1][-1] /= MB
    head = ["Rows", "Ingest s", "First batch s", "Epoch s", "Loader MB", "Report s", "Report MB"]
    report.section(
        "records at ten times the rows, with labels",
        table(head, [[f"{r[0]:,}", *(f"{v:.3g}" for v in r[1:])] for r in found]),
    )
    limits = {
        "ingest time": 12,
        "first batch": 1.2,
        "epoch time": 12,
        "loader memory": 1.2,
        "report time": 3,
        "report memory": 1.5,
    }
    for (name, most), small, large in zip(limits.items(), found[0][1:], found[1][1:]):
        report.target(f"ten times the rows: {name}", large / small, most=most)

    found = []
    for rows in (10**7, 10**8):
        np.save(work / "labels.npy", np.repeat(np.arange(20, dtype=np.int8), rows // 20))
        shutil.rmtree(target)
        zl.ingest(work / "labels.npy", target)
        found.append(in_child(stratified_split, target))
    shutil.rmtree(target)
    report.target(
        f"stratified split of 100 million rows ({found[1][0]:.0f} s) against 10 million",
        found[1][0] / found[0][0],
        most=12,
    )
    report.target("that split: peak memory in GB", found[1][1] / 2**30, most=2)
    report.target("that split: JSON in MB", found[1][2] / MB, most=1)
