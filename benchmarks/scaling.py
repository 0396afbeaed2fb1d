"""Ten times the rows: the loader, ingest, the report and a stratified split."""

import os
import shutil
import time
from statistics import median

import numpy as np

import zarrloader as zl
from benchmarks import data
from benchmarks.ingesting import ours
from benchmarks.measure import MB, back_memory, import_late_modules, in_child, own_memory, read_through, table, timed
from benchmarks.training import drain

#: How much each figure may grow with ten times the rows.
LIMITS = {
    "ingest time": 12,
    "ingest memory": 1.5,
    "first batch": 1.2,
    "epoch time": 12,
    "loader memory": 1.2,
    "report time": 3,
    "report memory": 1.5,
}


def epoch(path):
    import_late_modules()
    start = time.perf_counter()
    with zl.open(path).loader("all") as loader:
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


def _ten_times_the_rows(work, repeats, report):
    found = {work / f"scaled-{number}.zarr": {"source": s} for number, s in enumerate(_ten_times_records(work))}
    for target, result in found.items():
        read_through(result["source"])
        result["ingest time"], result["ingest memory"] = in_child(ours, result["source"], target, {"memory": "1GB"})
        os.sync()
        result["report time"], result["report memory"] = in_child(make_report, target)
    for target in [*found] * (2 * repeats - 1):
        read_through(target)
        back_memory(1 << 30)
        found[target].setdefault("runs", []).append(in_child(epoch, target))
    rows = []
    for target, r in found.items():
        r["first batch"], r["epoch time"], r["loader memory"] = map(median, zip(*r["runs"]))
        values = (r[name] / (MB if "memory" in name else 1) for name in LIMITS)
        rows.append([f"{len(zl.open(target)):,}", *(f"{value:.3g}" for value in values)])
        shutil.rmtree(target)
    head = [
        "Rows",
        *(f"{name.capitalize().removesuffix(' time')} {'MB' if 'memory' in name else 's'}" for name in LIMITS),
    ]
    report.section("records at ten times the rows, with labels", table(head, rows))
    small, large = found.values()
    for name, most in LIMITS.items():
        report.target(f"ten times the rows: {name}", large[name] / small[name], most=most)


def run(work, repeats, report):
    _ten_times_the_rows(work, repeats, report)
    target = work / "scaled.zarr"
    found = []
    for rows in (10**7, 10**8):
        np.save(work / "labels.npy", np.repeat(np.arange(20, dtype=np.int8), rows // 20))
        zl.ingest(work / "labels.npy", target, overwrite=True)
        found.append(in_child(stratified_split, target))
    shutil.rmtree(target)
    report.target(
        f"stratified split of 100 million rows ({found[1][0]:.0f} s) against 10 million",
        found[1][0] / found[0][0],
        most=12,
    )
    report.target("that split: peak memory in GB", found[1][1] / 2**30, most=2)
    report.target("that split: JSON in MB", found[1][2] / MB, most=1)
