"""What a mix, a limit, weights and a choice of features cost."""

import shutil
from statistics import median

import numpy as np

import zarrloader as zl
from benchmarks.data import store
from benchmarks.measure import back_memory, bytes_read, in_child, read_through, size_of, table, timed
from examples.workloads import GENES

BATCH, CHOSEN_GENES = 256, 2000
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
    """For each way, the rows a second of a new loader's epoch, and the bytes that it read. They take turns."""
    runs = {way: [] for way in WAYS}
    for way in WAYS * repeats:
        make, rows = _loader(way, *paths), []

        def epoch(make=make, rows=rows):
            with make() as loader:
                rows.extend(batch["x"].shape[0] for batch in loader)

        back_memory(3 << 29)
        before = bytes_read()
        seconds = timed(epoch)
        runs[way].append((sum(rows) / seconds, bytes_read() - before))
    return {way: [median(values) for values in zip(*own)] for way, own in runs.items()}


def run(work, repeats, report):
    records, twin, cells = store(work, "records").path, work / "records/twin.zarr", store(work, "cells").path
    shutil.rmtree(twin, ignore_errors=True)
    shutil.copytree(records, twin)
    for path in (records, twin, cells):
        read_through(path)
    found = in_child(epochs, [records, twin, cells], 3 * repeats)
    stored = {way: size_of(cells if "cells" in way else records) for way in WAYS}
    stored |= dict.fromkeys(["a mix of two", "the same at 70:30"], 2 * size_of(records))
    shutil.rmtree(twin)
    rates, shares = {way: found[way][0] for way in WAYS}, {way: found[way][1] / stored[way] for way in WAYS}
    rows = [[way, f"{rates[way]:,.0f}", f"{shares[way]:.3f}"] for way in WAYS]
    report.section("Mixes and subsets", table(["An epoch of", "Rows/s", "Read / stored"], rows))
    report.target("a mix of two stores against one", rates["a mix of two"] / rates["records"], least=0.85)
    # Even a small limit comes from 1,024 places, of two blocks each.
    most = 100 * max(0.03, 1024 * 2 * (256 << 10) / stored["1% of records"])
    report.target("a limit of 1%: percent of the store that is read", 100 * shares["1% of records"], most=most)
    report.target("2,000 genes of cells against all", rates["2,000 genes of cells"] / rates["cells"], least=2)
