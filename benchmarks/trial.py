"""One reader on one workload, in a process of its own."""

import gc
import os
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.measure import cpu_seconds, own_memory, reset_peak
from benchmarks.readers import READERS

#: A slow reader's epoch is cut off this long after its first batch.
LIMIT_SECONDS = 1.5
#: A fast reader is timed over as many whole epochs as it takes to pass this.
LEAST_SECONDS = 0.7


def fingerprints(batch):
    """Tells which rows a batch holds, without asking any reader for row numbers."""
    if hasattr(batch, "indptr"):
        mixed = (batch.indices.astype(np.int64) + 1) ** 3 * batch.data
        return np.add.reduceat(mixed, batch.indptr[:-1])
    flat = batch.reshape(len(batch), -1)
    return np.ascontiguousarray(flat[:, 1 : 1 + 16 // flat.itemsize]).view(np.int64) @ np.array([1, 3])


def run_epochs(epochs, least=0.0, limit=LIMIT_SECONDS, keep=None):
    """Time the next epoch, and further ones until ``least`` seconds have passed."""
    rows, firsts, cpu, start = 0, [], cpu_seconds(), time.perf_counter()
    for count, batches in enumerate(epochs):
        for batch in batches:
            rows += batch.shape[0]
            now = time.perf_counter() - start
            if len(firsts) == count:
                firsts.append(now)
            if keep is not None:
                keep.append(fingerprints(batch))
            if now > firsts[-1] + limit:
                break
        if now >= least:
            break
    return {"rate": rows / (time.perf_counter() - start), "first": firsts[0], "cpu": (cpu_seconds() - cpu) / rows}


def run_reader(setting, later=True, limit=LIMIT_SECONDS, keep=None):
    """Open a reader, time its first epoch and later ones, and close it, so that it reads nothing on a peer's clock."""
    with closing(setting()) as epochs:
        result = run_epochs(epochs, 0, limit, keep)
        if later:
            steady = run_epochs(epochs, min(LEAST_SECONDS, limit), limit)
            result |= {"later": steady["rate"], "cpu": steady["cpu"]}
    gc.collect()  # a mapping that is left open would keep its pages from being evicted
    return result


def prepare(name, folder, batch):
    READERS[name](Path(folder), batch).prepare()
    os.sync()


def fastest_setting(name, folder, batch, dense):
    """Found in a process of its own, so that what the other settings leave behind is not counted as memory."""
    settings = READERS[name](Path(folder), batch, dense).settings()
    labels = list(settings)
    if len(labels) == 1:
        return labels[0]
    run_reader(settings[labels[0]], later=False, limit=0.2)
    return max(labels, key=lambda label: run_reader(settings[label], limit=0.7)["later"])


class Trial:
    def __init__(self, name, folder, batch, dense, setting):
        self.folder = Path(folder)
        self.setting = READERS[name](self.folder, batch, dense).settings()[setting]
        self.memory_after_imports = own_memory("VmRSS")
        run_reader(self.setting, later=False, limit=0.2)  # compilers and thread pools start here

    def run(self, later):
        reset_peak()
        return run_reader(self.setting, later) | {"memory": max(0, own_memory() - self.memory_after_imports)}

    def save_order(self):
        run_reader(self.setting, later=False, limit=4, keep=(seen := []))
        np.save(self.folder / "seen.npy", np.concatenate(seen))
