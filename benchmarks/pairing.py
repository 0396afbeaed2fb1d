"""Ingest of images and masks in separate files, with no option, at two sizes."""

import shutil
from statistics import median

import zarrloader as zl
from benchmarks import data
from benchmarks.ingesting import ours
from benchmarks.measure import MB, in_child, read_through, table

MEMORY = 2 << 30  # the default


def run(work, repeats, report):
    target, rows, seconds = work / "ingested.zarr", [], {}
    for files, variant in ((20_000, ""), (200_000, "-large")):
        source = data.raw(work, "pairs", variant, files / 20_000)
        read_through(source)
        runs = [in_child(ours, source, target, {}) for _ in range(repeats)]
        repo = zl.open(target)
        assert (len(repo), list(repo.fields)[:3]) == (files // 2, ["images", "masks", "split"])
        seconds[files], peak = median(run[0] for run in runs), max(run[1] for run in runs)
        rows.append([f"{files:,}", f"{seconds[files]:.1f}", f"{peak / MB:,.0f}"])
    shutil.rmtree(target)
    report.target("pairs: time for ten times the files", seconds[200_000] / seconds[20_000], most=12)
    report.target("pairs: peak memory for 200,000 files against --memory 2GB", peak / MEMORY, most=1)
    report.section("Paired files", table(["Files", "Seconds", "Peak memory MB"], rows))
