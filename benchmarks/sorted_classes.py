"""How 1,000 sorted classes mix by default, and what that costs in speed."""

import shutil
from statistics import median

import numpy as np

import zarrloader as zl
from benchmarks.measure import back_memory, in_child, read_through, table, timed

ROWS, WIDTH, CLASSES, LONG_BATCH = 1 << 20, 345, 1000, 8192


def _write(sorted_path, shuffled_path):
    data = {"x": np.random.default_rng(0).random((ROWS, WIDTH), np.float32), "label": np.arange(ROWS) * CLASSES // ROWS}
    # A window that is asked for has blocks of whole chunks.
    zl.write(data, sorted_path, overwrite=True).split(name="chunks", window="256MB")
    zl.ingest(sorted_path, shuffled_path, shuffle=True, overwrite=True)


def rates(ways, repeats):
    """Rows a second in a new loader's epoch. The ways take turns."""
    runs = {way: [] for way in ways}
    for way, (path, manifest) in [*ways.items()] * repeats:
        back_memory(3 << 29)
        with zl.open(path).loader("all", manifest=manifest) as loader:
            runs[way].append(ROWS / timed(lambda loader=loader: sum(1 for _ in loader)))
    return {way: median(own) for way, own in runs.items()}


def run(work, repeats, report):
    paths = work / "sorted.zarr", work / "sorted-shuffled.zarr"
    in_child(_write, *paths)
    ways = {
        "By default": (paths[0], "default"),
        "With blocks of whole chunks": (paths[0], "chunks"),
        "A shuffled copy": (paths[1], "default"),
    }
    for path in paths:
        read_through(path)
    found, rows, scores = in_child(rates, ways, 3 * repeats), [], {}
    for way, (path, name) in ways.items():
        manifest = zl.open(path).manifest(name)
        scores[way] = manifest.mixing("all", "label", LONG_BATCH)
        rows.append([way, manifest.summary()["order"]["block_rows"], f"{scores[way]:.2f}", f"{found[way]:,.0f}"])
    report.section("Sorted classes", table(["Order", "Rows in a block", "Mixing", "Rows/s"], rows))
    report.target(f"{CLASSES:,} sorted classes: mixing over {LONG_BATCH:,} rows", scores["By default"], most=1.1)
    for path in paths:
        shutil.rmtree(path)
