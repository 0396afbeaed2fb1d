"""Write manifests/: the JSON Schema, and one manifest for each workload. Run by ``make schema``."""

import tempfile
from pathlib import Path

import numpy as np

import zarrloader as zl
from tests.support import PROJECT
from zarrloader.manifest.model import json_schema

FOLDER = PROJECT / "manifests"


def _values(shape, start=0):
    """From arithmetic alone, so that every NumPy release gives the same data id."""
    return (np.arange(start, start + np.prod(shape)).reshape(shape) * 37 % 1009).astype("f4")


def ingest_small(name, folder):
    """A miniature of a workload: the same layout and fields, with a few small rows."""
    raw = folder / "raw"
    raw.mkdir()
    if name == "classes":
        for i in range(40):
            (place := raw / ("train", "eval")[i % 2] / f"Class{1 + i // 20}").mkdir(parents=True, exist_ok=True)
            np.savez(place / f"s{i}.npz", signal=_values((4, 4), i))
    elif name == "cells":
        kinds = [f"type {i // 50}" for i in range(200)]
        np.savez(raw / "cells.npz", x=(_values((200, 60)) % 20 == 1).astype("i4"), ClusterName=kinds)
    else:
        for i in range(20):
            np.savez(raw / f"part_{i}.npz", x=_values((1000 if name == "records" else 10, 6), i))
    return zl.ingest(raw, folder / "repo")


SPLITS = {
    "classes": {"ratios": {"train": 0.8, "val": 0.2}, "within": "train", "stratify": "label"},
    "cells": {"ratios": {"train": 0.8, "test": 0.1, "eval": 0.1}, "stratify": "ClusterName"},
    "frames": {"ratios": {"train": 0.9, "test": 0.1}, "group": "source_file"},
    "records": {"ratios": {"train": 0.9, "test": 0.1}, "unit": "block", "window": "200KB", "lanes": 2},
    "table": {"holdout": "source_file=part_19.npz"},
}

if __name__ == "__main__":
    (FOLDER / "schema.json").write_text(json_schema())
    for name, options in SPLITS.items():
        with tempfile.TemporaryDirectory() as folder:
            (FOLDER / f"{name}.json").write_text(ingest_small(name, Path(folder)).split(epochs=2, **options).export())
