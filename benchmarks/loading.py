"""A shuffled epoch of each workload, beside the peers."""

import shutil

import numpy as np

from benchmarks import data
from benchmarks.measure import MB, in_child, table
from benchmarks.readers import READERS, Reader
from benchmarks.trial import fingerprints, prepare, trial
from zarrloader.sampling.mixing import mixing_score

OURS = ("zarrloader", "zarrloader, uncompressed", "array in RAM")
#: Where compression decides the race, it is run both ways.
BOTH_WAYS = {
    "zarrloader, uncompressed": ("frames", "cells"),
    "tensorstore, LZ4": ("frames",),
    "annbatch, LZ4": ("cells",),
}


def _measure(work, workload, dense, repeats):
    repo, folder = data.export(work, workload)
    batch, labels, results = data.BATCH[workload], data.classes_of(repo), {}
    source = Reader(folder, batch)
    known = fingerprints(source.matrix() if source.sparse else np.asarray(source.mapped()))
    order = np.argsort(known)
    for name in (*OURS, "annbatch", "annbatch, LZ4") if source.sparse else READERS:
        if workload not in BOTH_WAYS.get(name, [workload]):
            continue
        reader = READERS[name]
        own_copy = reader.prepare is not Reader.prepare
        try:
            if own_copy:
                in_child(prepare, name, folder, batch, environment=reader.environment)
            found = in_child(trial, name, folder, batch, dense, repeats, environment=reader.environment)
        finally:
            if own_copy:
                shutil.rmtree(folder / reader.files, ignore_errors=True)
        results[name] = found
        if not dense:
            seen = np.load(folder / "seen.npy")
            rows = order[np.searchsorted(known[order], seen) % len(known)]
            assert (known[rows] == seen).all(), f"{name} gave rows that are not in {workload}"
            found["mixing"] = mixing_score([labels[rows]], np.bincount(labels), batch)
    return results, repo


def _rows(results):
    def cell(value, form, unit=1):
        return "" if value is None else format(value / unit, form)

    for name, r in results.items():
        speeds = cell(r["rate"], ",.0f"), cell(r["cold"], ",.0f"), cell(r.get("mixing"), ".2f")
        costs = cell(r["cpu"], ",.2f", 1e-6), cell(r["first"], ",.0f", 1e-3), cell(r["memory"], ",.0f", MB)
        yield name, *speeds, *costs, cell(r["size"], ",.0f", MB), r["setting"]


def run(work, repeats, report):
    head = "Reader|Warm rows/s|Cold rows/s|Mixing|CPU µs/row|First batch ms|Memory MB|Disk MB|Setting".split("|")  # noqa: SIM905
    for workload, dense in [*((name, False) for name in data.BATCH), ("cells", True)]:
        results, repo = _measure(work, workload, dense, repeats)
        ours, title = (
            results["zarrloader"],
            workload + (" as dense batches" if dense else " as CSR") * (workload == "cells"),
        )
        report.section(f"{title}, batches of {data.BATCH[workload]}", table(head, _rows(results)))

        def against(name, least, ours=ours, results=results, title=title):
            report.target(f"{title}, warm, against {name}", ours["rate"] / results[name]["rate"], least=least)

        if workload in ("records", "table"):
            against("annbatch", 2.5)
            against(max((n for n in results if n not in (*OURS, "annbatch")), key=lambda n: results[n]["rate"]), 1)
            against("array in RAM", 0.6)
            report.target(f"{title}: loader memory against 2.5 windows + 200 MB", ours["memory"] / (840 * MB), most=1)
            report.target(f"{title}: mixing score on 20 sorted classes", ours["mixing"], most=1.1)
        elif workload == "frames":
            against("tensorstore", 2), against("tensorstore, LZ4", 2)
        elif workload == "cells":
            against("annbatch", 1.5 if dense else 2), against("annbatch, LZ4", 1.5 if dense else 2)
        if workload != "cells":
            info = repo.info()
            stored = next(iter(info["fields"].values()))["stored_bytes"] / info["rows"]
            name = f"{title}, cold, against the disk's sequential read ({ours['disk'] / MB:,.0f} MB/s)"
            report.target(name, ours["cold"] * stored / ours["disk"], least=0.85)
