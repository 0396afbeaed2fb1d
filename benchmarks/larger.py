"""A store larger than this machine's memory, beside np.memmap. Each copy is deleted before the next is made."""

import mmap
import os
import shutil

import numpy as np
import psutil

from benchmarks import data
from benchmarks.disk import compare, ingest
from benchmarks.measure import in_child, table
from benchmarks.trial import run_epochs


def run(work, repeats, report):
    source, folder = data.raw(work, "records"), work / "larger"
    paths = sorted(source.iterdir())
    copies = int(1.3 * psutil.virtual_memory().total / sum(path.stat().st_size for path in paths)) + 1
    size = copies * sum(path.stat().st_size for path in paths)
    if shutil.disk_usage(work).free < 1.1 * size:
        return report.section("Larger than memory", f"Not run: it needs {size / 2**30:.0f} GB of free disk.")
    title = f"records, {size / 2**30:.0f} GB on a machine with {psutil.virtual_memory().total / 2**30:.0f} GB"
    try:
        (folder / "raw").mkdir(parents=True)
        for copy in range(copies):
            for path in paths:
                os.link(path, folder / "raw" / f"{copy}_{path.name}")
        in_child(ingest, folder / "raw", folder / "store.zarr")
        ours = compare(folder / "store.zarr", {}, repeats, report, title)
        shutil.rmtree(folder / "store.zarr")

        rates = {}
        rows = copies * sum(len(np.load(path, mmap_mode="r")) for path in paths)
        with open(folder / "x.bin", "wb") as file:
            for path in paths * copies:
                np.load(path).tofile(file)
        os.sync()
        for label, advice in (("np.memmap", "MADV_NORMAL"), ("np.memmap with MADV_RANDOM", "MADV_RANDOM")):
            x, order = (
                np.memmap(folder / "x.bin", "f4", "r", shape=(rows, 345)),
                np.random.default_rng().permutation(rows),
            )
            x._mmap.madvise(getattr(mmap, advice))
            batches = (x.take(order[at : at + 256], axis=0) for at in range(0, rows, 256))
            rates[f"{label}, 15 s with the page cache full"] = run_epochs([batches], limit=15)["rate"]
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    report.section(
        "The same through np.memmap",
        table(["Reader", "Rows/s"], [[name, f"{rate:,.0f}"] for name, rate in rates.items()]),
    )
    report.target("larger than memory, against np.memmap", ours / max(rates.values()), least=1)
