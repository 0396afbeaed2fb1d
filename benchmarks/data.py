"""The workloads' sources and stores, made once under the work folder."""

import shutil

import numpy as np

import zarrloader as zl
from examples.workloads import generate

BATCH = {"records": 256, "table": 256, "frames": 32, "classes": 64, "cells": 256}
OPTIONS = {
    "table": {"fields": {"x": "f0..f79", "label": "label"}},
    "stations": {"fields": {"x": "*", "station": "station"}, "dtype": {"x": "float32"}},
}


def raw(work, name, variant="", scale=1.0, **options):
    folder = work / "raw" / (name + variant)
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        generate(name, partial, scale, **options).rename(folder)
    return folder


def store(work, name, variant="", scale=1.0):
    """Ingested with default settings. The manifest "all" has one split of every row."""
    path = work / (name + variant) / "store.zarr"
    if not (path / "manifests/all").exists():
        source = raw(work, name, variant, scale)
        zl.ingest(source, path, **OPTIONS.get(name, {})).split({"all": 1}, name="all")
    return zl.open(path)


def classes_of(repo):
    """Each row's class, as a code."""
    name = next(name for name in ("label", "ClusterName", "y") if name in repo.fields)
    values = repo.read(slice(None), name)[name]
    return np.unique(values[:, 0] if values.ndim > 1 else values, return_inverse=True)[1]


def export(work, name):
    """The main field as plain NumPy files, which the peers are prepared from."""
    repo, folder = store(work, name), work / name
    field = next(iter(repo.fields))
    if name == "cells" and not (folder / "indptr.npy").exists():
        matrix = next(iter(repo.loader("all", len(repo), manifest="all", shuffle=False, sparse=True)))[field]
        for part in ("data", "indices", "indptr"):
            np.save(folder / f"{part}.npy", getattr(matrix, part))
    elif name != "cells" and not (folder / "x.npy").exists():
        np.save(folder / "x.npy", repo.read(slice(None), field)[field])
    return repo, folder
