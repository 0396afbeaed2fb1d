"""A shuffled epoch of each workload, beside the peers."""

import shutil
from collections import defaultdict
from contextlib import ExitStack, closing
from statistics import median

import numpy as np

from benchmarks import data
from benchmarks.measure import MB, Child, back_memory, evict, in_child, read_through, size_of, table
from benchmarks.readers import READERS, Reader
from benchmarks.trial import Trial, fingerprints, prepare
from zarrloader.sampling.mixing import mixing_score

OURS = ("zarrloader", "zarrloader, uncompressed", "array in RAM")
#: Where compression decides the race, it is run both ways.
BOTH_WAYS = {
    "zarrloader, uncompressed": ("frames", "cells"),
    "tensorstore, LZ4": ("frames",),
    "annbatch, LZ4": ("cells",),
}


def _start(stack, name, folder, batch, dense):
    reader = READERS[name]
    if reader.prepare is not Reader.prepare:
        stack.callback(shutil.rmtree, folder / reader.files, ignore_errors=True)
        in_child(prepare, name, folder, batch, environment=reader.environment)
    return stack.enter_context(closing(Child(Trial, name, folder, batch, dense, environment=reader.environment)))


def _mixing(repo, folder, batch):
    """A function that scores the order which a trial has just saved."""
    source, labels = Reader(folder, batch), data.classes_of(repo)
    known = fingerprints(source.matrix() if source.sparse else np.asarray(source.mapped()))
    order = np.argsort(known)

    def score(name):
        seen = np.load(folder / "seen.npy")
        rows = order[np.searchsorted(known[order], seen) % len(known)]
        assert (known[rows] == seen).all(), f"{name} gave rows that are not in {folder.name}"
        return mixing_score([labels[rows]], np.bincount(labels), batch)

    return score


def _measure(work, workload, dense, repeats):
    """The readers take turns within each repeat, so that a busy minute is hard on all of them."""
    repo, folder = data.export(work, workload)
    batch, score = data.BATCH[workload], _mixing(repo, folder, data.BATCH[workload])
    names = (*OURS, "annbatch", "annbatch, LZ4") if workload == "cells" else READERS
    names = [name for name in names if workload in BOTH_WAYS.get(name, [workload])]
    paths = {name: folder / READERS[name].files for name in names if name != "array in RAM"}
    results, warm, cold, disk = {name: {} for name in names}, defaultdict(list), defaultdict(list), []

    def ready(name, cached):
        if name in paths:
            (read_through if cached else evict)(paths[name])
        back_memory((640 if cached else 2048) * MB)

    with ExitStack() as stack:
        trials = {name: _start(stack, name, folder, batch, dense) for name in names}
        for name, trial in trials.items():
            ready(name, True)
            results[name]["setting"] = trial.call("choose")
            if not dense:
                trial.call("save_order")
                results[name]["mixing"] = score(name)
        for name in names * (2 * repeats - 1):
            ready(name, True)
            warm[name].append(trials[name].call("run"))
        for _ in range(0 if dense else repeats):
            ready("zarrloader", False)
            disk.append(read_through(paths["zarrloader"]))
            for name in paths:
                ready(name, False)
                cold[name].append(trials[name].call("run")["rate"])
        for name, result in results.items():
            result |= {key: median(run[key] for run in warm[name]) for key in warm[name][0]}
            result["cold"] = median(cold[name]) if cold[name] else None
            result["size"] = size_of(paths[name]) if name in paths else None
    results["zarrloader"]["disk"] = median(disk) if disk else None
    return results, repo


def _rows(results):
    def cell(value, form, unit=1):
        return "" if value is None else format(value / unit, form)

    for name, r in results.items():
        speeds = cell(r["rate"], ",.0f"), cell(r["cold"], ",.0f"), cell(r.get("mixing"), ".2f")
        costs = cell(r["cpu"], ",.2f", 1e-6), cell(r["first"], ",.0f", 1e-3), cell(r["memory"], ",.0f", MB)
        yield name, *speeds, *costs, cell(r["size"], ",.0f", MB), r["setting"]


def run(work, repeats, report, workloads=data.BATCH):
    head = "Reader|Warm rows/s|Cold rows/s|Mixing|CPU µs/row|First batch ms|Memory MB|Disk MB|Setting".split("|")  # noqa: SIM905
    for workload, dense in ((name, dense) for name in workloads for dense in (False, True)[: 1 + (name == "cells")]):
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
            others = [name for name in results if name not in (*OURS, "annbatch", "np.memmap")]
            against(max(others, key=lambda name: results[name]["rate"]), 1)
            against("np.memmap", 1)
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
