"""What a mix, a limit, weights and a choice of features cost."""

import shutil
import time
from statistics import median

import numpy as np

import zarrloader as zl
from benchmarks.data import raw, store
from benchmarks.measure import back_memory, bytes_read, in_child, read_through, size_of, table, timed
from examples.workloads import GENES

BATCH, CHOSEN_GENES, LATER_EPOCHS = 256, 2000, 3
WAYS = [
    *("records", "a mix of two", "the same at 70:30", "records by weight", "1% of records"),
    *("cells", "2,000 genes of cells", "cells as CSR"),
]


def _loader(way, records, twin, cells):
    def of(path, **options):
        return zl.open(path).loader("all", BATCH, manifest="all", fields="x", **options)

    rng, rows = np.random.default_rng(0), len(zl.open(records))
    genes = np.sort(rng.choice(GENES, CHOSEN_GENES, replace=False))
    # Sorted classes, of which the first tenth is drawn as often as the rest together.
    weights = np.where(np.arange(rows) < rows // 10, 9, 1)
    return {
        "records": lambda: of(records),
        "a mix of two": lambda: zl.mix({"a": of(records), "b": of(twin)}),
        "the same at 70:30": lambda: zl.mix({"a": of(records), "b": of(twin)}, {"a": 0.7, "b": 0.3}),
        "records by weight": lambda: of(records, weights=weights),
        "1% of records": lambda: of(records, limit=rows // 100),
        "cells": lambda: of(cells),
        "cells as CSR": lambda: of(cells, sparse=True),
        "2,000 genes of cells": lambda: of(cells, features={"x": genes}),
    }[way]


def epochs(paths, repeats):
    """For each way: the rows a second in a new loader's first epoch and in its next three, and the bytes that it read
    for the first. The ways take turns."""
    runs = {way: [] for way in WAYS}
    for way in WAYS * repeats:
        make = _loader(way, *paths)
        back_memory(3 << 29)
        before, start = bytes_read(), time.perf_counter()
        with make() as loader:
            rows = sum(batch["x"].shape[0] for batch in loader)
            first, read = time.perf_counter() - start, bytes_read() - before
            later = timed(lambda loader=loader: sum(1 for _ in range(LATER_EPOCHS) for _ in loader))
        runs[way].append((rows / first, LATER_EPOCHS * rows / later, read))
    return {way: [median(values) for values in zip(*own)] for way, own in runs.items()}


def run(work, repeats, report):
    records, twin, cells = store(work, "records").path, work / "records/twin.zarr", store(work, "cells").path
    # Not a copy of the files, since the page cache would hold that in smaller pages, which are slower to read.
    zl.ingest(raw(work, "records"), twin, overwrite=True, force=True).split({"all": 1}, name="all")
    for path in (records, twin, cells):
        read_through(path)
    found = in_child(epochs, [records, twin, cells], 2 * repeats + 1)
    stored = {way: size_of(cells if "cells" in way else records) for way in WAYS}
    stored |= dict.fromkeys(["a mix of two", "the same at 70:30"], 2 * size_of(records))
    shutil.rmtree(twin)
    rates, shares = {way: found[way][1] for way in WAYS}, {way: found[way][2] / stored[way] for way in WAYS}
    rows = [[way, f"{found[way][0]:,.0f}", f"{rates[way]:,.0f}", f"{shares[way]:.3f}"] for way in WAYS]
    report.section("Mixes and subsets", table(["Loader", "First epoch, rows/s", "Later", "Read / stored"], rows))
    report.target("a mix of two stores against one", rates["a mix of two"] / rates["records"], least=0.85)
    # Even a small limit comes from 1,024 places, of two blocks each.
    most = round(100 * max(0.03, 1024 * 2 * (256 << 10) / stored["1% of records"]))
    report.target("a limit of 1%: percent of the store that is read", 100 * shares["1% of records"], most=most)
    report.target("2,000 genes of cells against all", rates["2,000 genes of cells"] / rates["cells"], least=2)
