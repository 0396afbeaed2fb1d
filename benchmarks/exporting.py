"""The memory of an export as the rows grow, for each format."""

import shutil
from pathlib import Path

import numpy as np
import scipy.sparse

import zarrloader as zl
from benchmarks.measure import MB, in_child, own_memory, table

FEW_ROWS, BATCH_ROWS, WIDTH, GENES = 50_000, 10_000, 128, 20_000
#: By the ending of the file.
FIELDS = {
    ".parquet": ["x", "counts", "name"],
    ".csv": ["x", "name"],
    ".npy": ["x"],
    ".npz": ["x", "counts", "name"],
    ".h5ad": ["x", "counts", "name"],
    ".nc": ["x", "name"],
}


def peak(path, out):
    zl.open(path).export(out, fields=FIELDS[Path(out).suffix])
    return own_memory(), Path(out).stat().st_size


def _batches(rows):
    rng = np.random.default_rng(0)
    counts = scipy.sparse.random_array((BATCH_ROWS, GENES), density=0.003, dtype="f4", format="csr", rng=rng)
    for start in range(0, rows, BATCH_ROWS):
        names = [f"cell {row}" for row in range(start, start + BATCH_ROWS)]
        yield {"x": rng.random((BATCH_ROWS, WIDTH), np.float32), "counts": counts, "name": names}


def run(work, repeats, report):
    folder, found = work / "exporting", {ending: [] for ending in FIELDS}
    for rows in (FEW_ROWS, 10 * FEW_ROWS):
        shutil.rmtree(folder, ignore_errors=True)
        zl.write(_batches(rows), folder / "data.zarr")
        for ending in FIELDS:
            found[ending].append(in_child(peak, folder / "data.zarr", out := folder / f"out{ending}"))
            out.unlink()
    shutil.rmtree(folder)
    lines = [[ending, *(f"{each / MB:,.0f}" for each in (few[0], *many))] for ending, (few, many) in found.items()]
    head = ["Format", f"Peak MB, {FEW_ROWS:,} rows", "Ten times the rows", "That file, MB"]
    report.section("The memory of an export", table(head, lines))
    worst = max(many[0] / few[0] for few, many in found.values())
    report.target("export's peak at ten times the rows, at worst", worst, most=1.25)
