"""Generate class-sorted files, ingest them, split them and run an epoch. Needs only the core install."""

import tempfile
import time
from pathlib import Path

import numpy as np

import zarrloader as zl

FILES, ROWS, FEATURES = 20, 20_000, 256

with tempfile.TemporaryDirectory() as folder:
    rng = np.random.default_rng(0)
    for label in range(FILES):  # one class a file: the worst case for a sequential reader
        x = rng.standard_normal((ROWS, FEATURES), np.float32)
        np.savez(Path(folder, f"part_{label}.npz"), x=x, label=np.full(ROWS, label))
    print(f"generated {FILES} files of one class each, {FILES * x.nbytes >> 20} MB in all\n")

    start = time.perf_counter()
    repo = zl.ingest(f"{folder}/*.npz", Path(folder, "demo.zarr"))
    print(f"{repo}\ningested in {time.perf_counter() - start:.1f} s\n")

    manifest = repo.split({"train": 0.8, "test": 0.1, "eval": 0.1}, stratify="label")
    print(f"{manifest}\n")

    start, rows = time.perf_counter(), 0
    with repo.loader("train", batch_size=256) as loader:
        for batch in loader:
            rows += len(batch["x"])
    print(f"one shuffled epoch: {rows:,} rows at {rows / (time.perf_counter() - start):,.0f} rows/s")
    print(f"mixing score: {manifest.mixing('train', by='label'):.2f} (1.00 is a true shuffle)")
