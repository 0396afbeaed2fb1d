"""One reader on one workload, in a process of its own."""

import gc
import os
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import cpu_seconds, own_memory, reset_peak
from benchmarks.readers import READERS

#: A slow reader's epoch is cut off this long after its first batch.
LIMIT_SECONDS = 1.5


def fingerprints(batch):
    """Tells which rows a batch holds, without asking any reader for row numbers."""
    if hasattr(batch, "indptr"):
        mixed = (batch.indices.astype(np.int64) + 1) ** 3 * batch.data
        return np.add.reduceat(mixed, batch.indptr[:-1])
    flat = batch.reshape(len(batch), -1)
    return np.ascontiguousarray(flat[:, 1 : 1 + 16 // flat.itemsize]).view(np.int64) @ np.array([1, 3])


def run_epoch(epoch, keep=None, limit=LIMIT_SECONDS):
    gc.collect()
    rows, first, cpu, start = 0, None, cpu_seconds(), time.perf_counter()
    batches = epoch()
    for batch in batches:
        rows += batch.shape[0]
        now = time.perf_counter() - start
        first = first or now
        if keep is not None:
            keep.append(fingerprints(batch))
        if now > first + limit:
            break
    seconds = time.perf_counter() - start
    result = {"rate": rows / seconds, "first": first, "cpu": (cpu_seconds() - cpu) / rows}
    del batches
    gc.collect()  # a mapping that is left open would keep its pages from being evicted
    return result


def prepare(name, folder, batch):
    READERS[name](Path(folder), batch).prepare()
    os.sync()


def fastest_setting(name, folder, batch, dense):
    """Found in a process of its own, so that what the other settings leave behind is not counted as memory."""
    settings = READERS[name](Path(folder), batch, dense).settings()
    rates = dict.fromkeys(settings, 0)
    if len(settings) > 1:
        run_epoch(next(iter(settings.values())), limit=0.2)
        for label in [*settings] * 2:
            rates[label] = max(rates[label], run_epoch(settings[label], limit=0.7)["rate"])
    return max(rates, key=rates.get)


class Trial:
    def __init__(self, name, folder, batch, dense, setting):
        self.folder = Path(folder)
        self.epoch = READERS[name](self.folder, batch, dense).settings()[setting]
        self.memory_after_imports = own_memory("VmRSS")
        run_epoch(self.epoch, limit=0.2)  # compilers and thread pools start here

    def run(self):
        gc.collect()
        reset_peak()
        return run_epoch(self.epoch) | {"memory": max(0, own_memory() - self.memory_after_imports)}

    def save_order(self):
        run_epoch(self.epoch, seen := [], limit=4)
        np.save(self.folder / "seen.npy", np.concatenate(seen))
