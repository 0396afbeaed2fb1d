"""Ingest, beside the scripts that it replaces."""

import os
import shutil
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import data
from benchmarks.measure import (
    MB,
    back_memory,
    import_late_modules,
    in_child,
    read_through,
    reset_peak,
    size_of,
    table,
    timed,
    tree_peak,
)


def ours(source, target, options):
    import zarrloader as zl

    import_late_modules()
    shutil.rmtree(target, ignore_errors=True)
    os.sync()
    back_memory(min(2 << 30, 2 * size_of(source)))  # for the store's pages in the cache
    reset_peak()
    with tree_peak() as peak:
        seconds = timed(lambda: zl.ingest(source, target, **options))
    return seconds, peak[0]


def without_flushing(source, target, options):
    os.fsync = os.posix_fadvise = lambda *arguments: None
    return ours(source, target, options)


def _flushing(work, target, repeats, report):
    rows = []
    for name in ("records", "frames"):
        source = data.raw(work, name)
        read_through(source)
        runs = [[in_child(way, source, target, {})[0] for way in (ours, without_flushing)] for _ in range(repeats)]
        rows.append([name, *(f"{median(seconds):.2f}" for seconds in zip(*runs))])
    report.section("The cost of flushing", table(["Workload", "Seconds", "Without flushing"], rows))


def zarr_python(source, target):
    """Assign each file's arrays to sharded, checksummed arrays with our chunks, and no compressor."""
    import zarr

    paths = sorted(Path(source).iterdir())
    rows = sum(len(np.load(path, mmap_mode="r")) for path in paths)
    shutil.rmtree(target, ignore_errors=True)
    os.sync()
    start, at = time.perf_counter(), 0
    settings = {"dtype": "f4", "compressors": [zarr.codecs.Crc32cCodec()]}
    arrays = [
        zarr.create_array(
            f"{target}/{width}", shape=(rows, width), chunks=(step, width), shards=(65536, width), **settings
        )
        for width, step in ((345, 128), (5, 8192))
    ]
    for path in paths:
        with open(path, "rb") as file:
            for array in arrays:
                values = np.load(file)
                array[at : at + len(values)] = values
        at += len(values)
    return time.perf_counter() - start


def h5py_files(source):
    import h5py

    start = time.perf_counter()
    for path in sorted(Path(source).rglob("*.mat")):
        with h5py.File(path, "r") as file:
            file["signal"][:]
    return time.perf_counter() - start


def h5py_slabs(source):
    """The seconds for the whole loom at the better of two slab widths, each timed on an eighth of it."""
    import h5py
    import scipy.sparse

    with h5py.File(Path(source, "cells.loom")) as file:
        matrix = file["matrix"]
        eighth = matrix.shape[1] // 8

        def convert(first, width):
            return [scipy.sparse.csr_array(matrix[:, a : a + width].T) for a in range(first, first + eighth, width)]

        return 8 * min(timed(lambda: convert(0, 64)), timed(lambda: convert(eighth, 512)))


def anndata_size(folder, target):
    import anndata
    import zarr

    from benchmarks.readers import Reader

    blosc = zarr.codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")
    group = zarr.open_group(target, mode="w")
    anndata.io.write_elem(group, "X", Reader(Path(folder), 1).matrix(), dataset_kwargs={"compressors": [blosc]})
    return size_of(target)


def run(work, repeats, report):
    target, rows = work / "ingested.zarr", []
    cases = [
        ("records", "2GB", "assigning to zarr-python", lambda source: in_child(zarr_python, source, target), 3),
        ("classes", "1GB", "an h5py loop that only reads", lambda source: in_child(h5py_files, source), 1),
        ("cells", "1GB", "an h5py slab-to-CSR loop", lambda source: in_child(h5py_slabs, source), 4),
        ("table", "2GB", None, None, None),
        ("frames", "2GB", None, None, None),
        ("frames-deflated", "2GB", None, None, None),
    ]
    data.raw(work, "frames", "-deflated", 0.5, dtype=np.float64, save=np.savez_compressed)
    for name, memory, peer, baseline, least in cases:
        source, runs, theirs = data.raw(work, name), [], []
        read_through(source)
        for _ in range(min(repeats, 3) if peer else 1):
            theirs += [baseline(source)] if peer else []
            runs.append(in_child(ours, source, target, {"memory": memory, **data.OPTIONS.get(name, {})}))
        seconds, peak, size = median(run[0] for run in runs), max(run[1] for run in runs), size_of(target)
        beside = f"{median(theirs):.1f} s, {peer}" if peer else ""
        rows.append(
            [name, f"{size_of(source) / MB:,.0f}", f"{size / MB:,.0f}", f"{seconds:.1f}", f"{peak / MB:,.0f}", beside]
        )
        if peer:
            report.target(f"ingest of {name} against {peer}", median(theirs) / seconds, least=least)
            report.target(
                f"ingest of {name}: peak memory against --memory {memory}", peak / int(memory[0]) / 2**30, most=1
            )
        if name == "cells":
            reference = in_child(anndata_size, data.export(work, name)[1], target)
            report.target("cells: store size against anndata with Blosc LZ4", size / reference, most=1)
        if name == "frames-deflated":
            report.target(
                "frames as deflated float64: store size against the sources", size / size_of(source), most=1.15
            )
    _flushing(work, target, 2 * repeats - 1, report)
    shutil.rmtree(target)
    report.section("Ingest", table(["Workload", "Sources MB", "Store MB", "Seconds", "Peak memory MB", "Beside"], rows))
