"""``map`` with a trivial function, beside reading alone and ``add_fields`` alone, and its memory as the rows grow."""

import os
import shutil
from statistics import median

import numpy as np

import zarrloader as zl
from benchmarks.data import BATCH, store
from benchmarks.measure import MB, back_memory, in_child, own_memory, read_through, table, timed

#: By title: the workload, and what the function takes of each sample.
CASES = {
    "records, one value of each": ("records", np.s_[:, 0]),
    "records, 32 values of each": ("records", np.s_[:, :32]),
    "records, all 345 values": ("records", np.s_[:]),
    "frames, one line of each": ("frames", np.s_[:, 0]),
    "cells, 50 genes of each": ("cells", np.s_[:, :50]),
}
FOLDER = "mapping.zarr"
LOADER_MEMORY = 128 * MB
#: For the interpreter and its imports, the parts on their way, and the writer's slabs.
ALLOWANCE = 250 * MB
FEW_ROWS, WIDTH = 100_000, 512


def _linked_copy(path, folder):
    """A write replaces files and never changes one, so the original stays as it is."""
    shutil.rmtree(folder, ignore_errors=True)
    return zl.open(shutil.copytree(path, folder, copy_function=os.link))


def seconds(title, path, folder, repeats):
    """Of reading, of ``add_fields`` with the finished batches and with one array, and of ``map``. They take turns."""
    (name, taken), runs = CASES[title], []
    field = next(iter(zl.open(path).fields))
    options = {"split": "all", "batch_size": BATCH[name], "fields": field}

    def read(repo):
        with repo.loader(shuffle=False, **options) as loader:
            for _ in loader:
                pass

    with zl.open(path).loader(shuffle=False, **options) as loader:
        whole = np.concatenate([batch[field][taken].copy() for batch in loader])
    batches = [{"result": whole[start : start + BATCH[name]]} for start in range(0, len(whole), BATCH[name])]
    ways = (
        read,
        lambda repo: repo.add_fields(batches, rows=slice(None)),
        lambda repo: repo.add_fields({"result": whole}, rows=slice(None)),
        lambda repo: repo.map(lambda batch: {"result": batch[field][taken]}, **options),
    )
    for way in ways * repeats:
        repo = _linked_copy(path, folder)
        back_memory(1 << 30)
        runs.append(timed(lambda way=way, repo=repo: way(repo)))
    shutil.rmtree(folder)
    return [median(runs[first :: len(ways)]) for first in range(len(ways))]


def peak(path):
    zl.open(path).map(lambda batch: {"result": batch["x"] * 2}, memory=LOADER_MEMORY)
    return own_memory()


def _peak_with(rows, folder):
    rng = np.random.default_rng(0)
    zl.write(({"x": rng.random((10_000, WIDTH), np.float32)} for _ in range(rows // 10_000)), folder)
    found = in_child(peak, folder)
    shutil.rmtree(folder)
    return found


def speed(work, repeats, report):
    lines = []
    for title, (name, _) in CASES.items():
        repo = store(work, name)
        read_through(repo.path)
        reading, of_batches, of_array, mapping = times = in_child(seconds, title, repo.path, work / FOLDER, repeats)
        ratios = max(reading, of_batches) / mapping, max(reading, of_array) / mapping
        lines.append([title, *(f"{len(repo) / each:,.0f}" for each in times), *(f"{each:.2f}" for each in ratios)])
        report.target(f"map against the slower of reading and add_fields: {title}", ratios[0], least=0.8)
    rates = ["Reading, rows/s", "`add_fields` of the batches", "of one array", "`map`"]
    head = ["Data and result", *rates, "Against the slower, with batches", "with one array"]
    report.section("Storing results", table(head, lines))


def memory(work, report):
    folder, counts = work / FOLDER, (FEW_ROWS, 10 * FEW_ROWS)
    shutil.rmtree(folder, ignore_errors=True)
    peaks = [_peak_with(rows, folder) for rows in counts]
    lines = [[f"{rows:,}", f"{rows * WIDTH * 4 / MB:,.0f}", f"{each / MB:,.0f}"] for rows, each in zip(counts, peaks)]
    report.section("The memory of map", table(["Rows", "Results, MB", 'Peak MB with memory="128MB"'], lines))
    bound = LOADER_MEMORY + ALLOWANCE
    report.target("map's peak at ten times the rows against memory + 250 MB", peaks[1] / bound, most=1)


def run(work, repeats, report):
    speed(work, repeats, report)
    memory(work, report)
