"""Shuffled epochs of each workload, beside the peers."""

import shutil
from collections import defaultdict
from contextlib import ExitStack, closing
from statistics import median

import numpy as np

from benchmarks import data
from benchmarks.measure import MB, Child, back_memory, evict, in_child, read_through, size_of, table
from benchmarks.readers import READERS, Reader
from benchmarks.trial import Trial, fastest_setting, fingerprints, prepare
from zarrloader.order.shuffle_score import mixing_score

ON_CELLS = ("zarrloader", "zarrloader, uncompressed", "array in RAM", "annbatch", "annbatch, LZ4")
#: Where compression decides the race, it is run both ways.
ONLY_ON = {
    "zarrloader, uncompressed": ("frames", "cells"),
    "tensorstore, LZ4": ("frames",),
    "annbatch, LZ4": ("cells",),
}
#: The peers to beat, and by how much. A peer that also runs with LZ4 counts with the faster of the two.
TARGETS = {
    "records": {"array in RAM": 1.5, "annbatch": 5, "tensorstore": 2},
    "table": {"array in RAM": 1.5, "annbatch": 4, "tensorstore": 2},
    "frames": {"np.memmap": 1.2, "tensorstore": 2},
    "classes": {"np.memmap": 0.8, "h5py": 1},
    "cells as CSR": {"annbatch": 2.3, "array in RAM": 1},
    "cells as dense batches": {"annbatch": 1.5},
}


def _start(stack, name, folder, batch, dense):
    reader = READERS[name]
    if reader.prepare is not Reader.prepare:
        stack.callback(shutil.rmtree, folder / reader.files, ignore_errors=True)
        in_child(prepare, name, folder, batch, environment=reader.environment)
    if name != "array in RAM":
        evict(folder / reader.files)  # pages that were read in order are larger, and so all readers get those
        read_through(folder / reader.files)
    setting = in_child(fastest_setting, name, folder, batch, dense, environment=reader.environment)
    trial = Child(Trial, name, folder, batch, dense, setting, environment=reader.environment)
    return stack.enter_context(closing(trial)), setting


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
    names = ON_CELLS if workload == "cells" else READERS
    names = [name for name in names if workload in ONLY_ON.get(name, [workload])]
    paths = {name: folder / READERS[name].files for name in names if name != "array in RAM"}
    results, warm, cold = {name: {} for name in names}, defaultdict(list), defaultdict(list)

    def ready(name, cached):
        if name in paths:
            (read_through if cached else evict)(paths[name])
        back_memory((640 if cached else 2048) * MB)

    with ExitStack() as stack:
        trials = {}
        for name in names:
            trials[name], results[name]["setting"] = _start(stack, name, folder, batch, dense)
            if not dense:
                trials[name].call("save_order")
                results[name]["mixing"] = score(name)
        for name in names * repeats:
            ready(name, True)
            warm[name].append(trials[name].call("run", True))
        for _ in range(0 if dense else repeats):
            for name in paths:
                ready(name, False)
                cold[name].append(trials[name].call("run", False)["rate"])
        for name, result in results.items():
            result |= {key: median(run[key] for run in warm[name]) for key in warm[name][0]}
            result["cold"] = median(cold[name]) if cold[name] else None
            result["size"] = size_of(paths[name]) if name in paths else None
    return results


def _rows(results):
    def cell(value, form, unit=1):
        return "" if value is None else format(value / unit, form)

    for name, r in results.items():
        speeds = *(cell(r[key], ",.0f") for key in ("later", "rate", "cold")), cell(r.get("mixing"), ".2f")
        costs = cell(r["cpu"], ",.2f", 1e-6), cell(r["first"], ",.0f", 1e-3), cell(r["memory"], ",.0f", MB)
        yield name, *speeds, *costs, cell(r["size"], ",.0f", MB), r["setting"]


def run(work, repeats, report, workloads=data.BATCH):
    head = ["Reader", "Rows/s", "First epoch", "Cold", "Mixing", "CPU µs/row", "First batch ms"]
    head += ["Memory MB", "Disk MB", "Setting"]
    for workload in workloads:
        titles = {False: "cells as CSR", True: "cells as dense batches"} if workload == "cells" else {False: workload}
        for dense, title in titles.items():
            results = _measure(work, workload, dense, repeats)
            report.section(f"{title}, batches of {data.BATCH[workload]}", table(head, _rows(results)))
            for peer, least in TARGETS[title].items():
                theirs = max(results[name]["later"] for name in (peer, f"{peer}, LZ4") if name in results)
                report.target(f"{title}, against {peer}", results["zarrloader"]["later"] / theirs, least=least)
