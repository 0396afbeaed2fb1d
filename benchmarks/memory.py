"""A loader's peak memory, for the whole process, beside its ``memory``."""

import shutil

import numpy as np
import scipy.sparse

import zarrloader as zl
from benchmarks import data
from benchmarks.measure import MB, in_child, own_memory, table

#: For the interpreter, its imports and the threads' own buffers.
ALLOWANCE = 150 * MB
EPOCHS = 3


def peak(path, batch, options):
    with zl.open(path).loader("all", batch, **options) as loader:
        for _ in range(EPOCHS):
            for _ in loader:
                pass
    return own_memory()


def _large_rows(folder):
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(12):
        np.save(folder / f"{number}.npy", rng.random((4, 50 * MB // 4), np.float32))
    return zl.ingest(folder, folder / "store.zarr", sample_axis=0).path


def _denser_after_append(folder):
    """The windows are sized for the first file's rows, and the second's are 100 times as large."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for name, rows, values in (("thin", 100_000, 20), ("thick", 100_000, 2000)):
        indices = np.tile(np.arange(values, dtype=np.int32) * (30_000 // values), rows)
        parts = (rng.random(rows * values, np.float32), indices, np.arange(rows + 1) * values)
        scipy.sparse.save_npz(folder / f"{name}.npz", scipy.sparse.csr_array(parts, (rows, 30_000)), compressed=False)
        repo = zl.ingest(folder / f"{name}.npz", folder / "store.zarr", append=True)
    return repo.path


def run(work, repeats, report):
    cases = {name: (data.store(work, name).path, batch, {"manifest": "all"}) for name, batch in data.BATCH.items()}
    cases["cells as CSR"] = (*cases["cells"][:2], {"manifest": "all", "sparse": True})
    folder = work / "memory"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    cases["50 MB rows in batches of 4, on 8 threads"] = (_large_rows(folder / "large"), 4, {"threads": 8})
    cases["sparse rows, 100 times denser after an append"] = (
        _denser_after_append(folder / "denser"),
        256,
        {"sparse": True},
    )

    sizes, lines, worst = (512 * MB, 1024 * MB), [], 0
    for name, (path, batch, options) in cases.items():
        peaks = [max(in_child(peak, path, batch, options | {"memory": size}) for _ in range(repeats)) for size in sizes]
        lines.append([name, *(f"{value / MB:,.0f}" for value in peaks)])
        worst = max(worst, *(value / (size + ALLOWANCE) for value, size in zip(peaks, sizes)))
    shutil.rmtree(folder)
    report.section("Peak memory", table(["Data", *(f'MB with memory="{size // MB}MB"' for size in sizes)], lines))
    report.target("the worst peak against memory + 150 MB", worst, most=1)
