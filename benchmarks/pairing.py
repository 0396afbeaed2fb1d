"""Ingest of images and masks in separate files, with no option, at two sizes."""

import shutil
from statistics import median

import numpy as np

import zarrloader as zl
from benchmarks import data
from benchmarks.ingesting import ours
from benchmarks.measure import MB, files_in, in_child, read_through, table, timed

MEMORY = 2 << 30  # the default


def numpy_loading(source):
    """Finding the files is not timed, and each array is dropped at once. Threads would only take turns."""
    paths = [str(path) for path in files_in(source)]

    def load():
        for path in paths:
            np.load(path)

    return timed(load)


def run(work, repeats, report):
    target, rows, seconds, theirs = work / "ingested.zarr", [], {}, {}
    for files, variant in ((20_000, ""), (200_000, "-large")):
        source = data.raw(work, "pairs", variant, files / 20_000)
        read_through(source)
        runs = [(in_child(numpy_loading, source), *in_child(ours, source, target, {})) for _ in range(repeats)]
        repo = zl.open(target)
        assert (len(repo), list(repo.fields)[:3]) == (files // 2, ["images", "masks", "split"])
        theirs[files], seconds[files], _ = map(median, zip(*runs))
        peak = max(run[2] for run in runs)
        rows.append([f"{files:,}", f"{seconds[files]:.2f}", f"{peak / MB:,.0f}", f"{theirs[files]:.2f}"])
    shutil.rmtree(target)
    report.target("pairs: ingest against np.load only reading", theirs[20_000] / seconds[20_000], least=0.6)
    report.target("pairs: time for ten times the files", seconds[200_000] / seconds[20_000], most=12)
    report.target("pairs: peak memory for 200,000 files against --memory 2GB", peak / MEMORY, most=1)
    report.section("Paired files", table(["Files", "Seconds", "Peak memory MB", "np.load only reading, seconds"], rows))
