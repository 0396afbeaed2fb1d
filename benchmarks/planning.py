"""The order alone, on simulated stores: what planning an epoch costs, and how small batches mix."""

import shutil
import time
from statistics import median

import numpy as np
import psutil

from benchmarks.measure import MB, in_child, own_memory, reset_peak, table, timed
from zarrloader.manifest.commit import record_epochs
from zarrloader.manifest.model import Order
from zarrloader.manifest.planner import EpochPlanner
from zarrloader.manifest.versions import Versions
from zarrloader.order.rowset import RowSet
from zarrloader.order.shuffle_score import mixing_score
from zarrloader.order.steps import Steps
from zarrloader.storage import open_storage

BLOCKS_IN_TB = 4_000_000  # of 256 KB
WINDOW_BLOCKS, LANES, BATCH = 1000, 48, 256
TRAIN_SHARE = 0.8
#: The algorithm, the store's terabytes, and the rows in a block. spread-1 would need 30 GB for 100 TB.
STORES = [
    ("spread-1", 0.0025, 128),
    ("spread-2", 0.0025, 128),
    ("spread-1", 1, 128),
    ("spread-2", 1, 128),
    ("spread-2", 100, 1),
    ("spread-2", 100, 16),
    ("spread-2", 100, 128),
]
#: Ranks, and the batch size on each.
BATCHINGS = [(1, 8), (1, 16), (1, 32), (1, 64), (1, 256), (2, 32), (4, 32), (8, 32)]
MIXED_EPOCHS = 50


def _train_split(rows):
    """Rows drawn singly. The pattern repeats, because drawing billions would take minutes."""
    pattern = np.packbits(np.random.default_rng(0).random(8 * 1_000_003) < TRAIN_SHARE)
    return RowSet(np.resize(pattern, rows // 8))


def plan(algorithm, blocks, block_rows, folder):
    """What a loader does between having the split's membership and having a window, and what a commit does."""
    members = _train_split(blocks * block_rows)
    rows = members.count
    order = Order(algorithm=algorithm, seed=0, block_rows=block_rows, window_blocks=WINDOW_BLOCKS, lanes=LANES)

    def seconds_to_window(start):
        began = time.perf_counter()
        epoch = EpochPlanner(order, members, "train").shuffled(0)
        epoch.digest()
        next(Steps(rows, start, BATCH, 0, 1, "keep").own_rows_by_window(epoch))
        return time.perf_counter() - began

    reset_peak()
    before = own_memory("VmRSS")
    figures = {"first": seconds_to_window(0), "late": seconds_to_window(rows * 99 // 100)}
    figures["memory"] = own_memory() - before
    planner = EpochPlanner(order, members, "train")
    figures["next"] = timed(lambda: planner.shuffled(1).digest())
    versions = Versions(open_storage(folder))
    figures["record"] = timed(lambda: record_epochs(versions, "default", planner, 1))
    shutil.rmtree(folder)
    return figures


def _planning(work, repeats, report):
    rows = []
    for algorithm, terabytes, block_rows in STORES:
        blocks = round(terabytes * BLOCKS_IN_TB)
        membership = blocks * block_rows // 8
        store = [algorithm, f"{blocks:,}", block_rows, f"{membership / MB:,.1f}"]
        if 2 * membership > psutil.virtual_memory().available:
            rows.append([*store, "too little memory to simulate", "", "", "", ""])
            continue
        runs = [in_child(plan, algorithm, blocks, block_rows, work / "planning") for _ in range(repeats)]
        memory = max(run["memory"] for run in runs) / MB
        seconds = {key: median(run[key] for run in runs) for key in ("first", "late", "next", "record")}
        rows.append([*store, f"{memory:,.0f}", *(f"{value:.3f}" for value in seconds.values())])
        if terabytes == 100:
            name = f"planning 100 TB in {block_rows}-row blocks"
            report.target(f"{name}: MB beyond the membership", memory, most=200)
            report.target(f"{name}: seconds to the first window", seconds["first"], most=2)
    head = ["Order", "Blocks", "Rows in a block", "Membership MB", "Further MB"]
    head += ["First window s", "Late resume s", "Next epoch s", "Recording an epoch s"]
    report.section("Planning an epoch", table(head, rows))


def _mixing(report):
    """The geometry of frames: 2,048 rows of 20 sorted classes, one row to a block."""
    labels = np.arange(2048) * 20 // 2048
    sizes, members = np.bincount(labels), RowSet.from_ranges([(0, len(labels))])
    scores = {}
    for algorithm in ("spread-1", "spread-2"):
        order = Order(algorithm=algorithm, seed=0, block_rows=1, window_blocks=479, lanes=LANES)
        planner = EpochPlanner(order, members, "all")
        epochs = [labels[planner.shuffled(epoch).rows()] for epoch in range(MIXED_EPOCHS)]
        scores[algorithm] = {}
        for world, batch in BATCHINGS:
            shares = [epoch[rank::world] for epoch in epochs for rank in range(world)]
            scores[algorithm][world, batch] = np.mean([mixing_score([share], sizes, batch) for share in shares])
    report.target("frames: mixing score in batches of 32", scores["spread-2"][1, 32], most=1.05)
    head = ["Ranks × batch size", *(f"{world} × {batch}" for world, batch in BATCHINGS)]
    rows = [[algorithm, *(f"{score:.2f}" for score in found.values())] for algorithm, found in scores.items()]
    report.section(f"Mixing score of frames, mean of {MIXED_EPOCHS} epochs", table(head, rows))


def run(work, repeats, report):
    _mixing(report)
    _planning(work, repeats, report)
