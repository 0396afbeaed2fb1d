"""One reader on one workload, in a process of its own."""

import gc
import os
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measure import cpu_seconds, evict, own_memory, read_through, reset_peak, size_of
from benchmarks.readers import READERS

#: A slow reader's epoch is cut off this long after its first batch.
LIMIT_SECONDS = 2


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
    del batches
    return {"rate": rows / seconds, "first": first, "cpu": (cpu_seconds() - cpu) / rows}


def prepare(name, folder, batch):
    READERS[name](Path(folder), batch).prepare()
    os.sync()


def trial(name, folder, batch, dense, repeats):
    folder = Path(folder)
    reader = READERS[name](folder, batch, dense)
    settings, on_disk = reader.settings(), name != "array in RAM"
    if on_disk:
        read_through(reader.path)
    run_epoch(next(iter(settings.values())), limit=0.2)  # compilers and thread pools start here
    rates = {label: run_epoch(epoch, limit=1)["rate"] if len(settings) > 1 else 0 for label, epoch in settings.items()}
    best = max(rates, key=rates.get)
    reset_peak()
    before = own_memory("VmRSS")
    warm = [run_epoch(settings[best]) for _ in range(repeats)]
    result = {key: median(run[key] for run in warm) for key in warm[0]}
    result |= {"setting": best, "memory": own_memory() - before, "cold": None, "size": None}
    if not dense:
        run_epoch(settings[best], seen := [])
        np.save(folder / "seen.npy", np.concatenate(seen))
    if on_disk:
        result["size"] = size_of(reader.path)
    if on_disk and not dense:
        cold, disk = [], []
        for _ in range(repeats if name == "zarrloader" else 1):
            gc.collect()
            evict(reader.path)
            cold.append(run_epoch(settings[best])["rate"])
            if name == "zarrloader":
                evict(reader.path)
                disk.append(read_through(reader.path))
        result |= {"cold": median(cold), "disk": median(disk) if disk else None}
    return result
