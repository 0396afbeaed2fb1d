"""What grows: ingest memory for long texts, many categories and many files, and metadata over many appends."""

import shutil
from pathlib import Path

import h5py
import numpy as np

import zarrloader as zl
from benchmarks import data
from benchmarks.ingesting import ours
from benchmarks.measure import MB, in_child, size_of, table, timed

MEMORY = 300 * MB
DOCUMENTS, DOCUMENT_BYTES = 50_000, 20_000


def _documents(rng, count):
    words = rng.integers(ord("a"), ord("z") + 1, (4000, 8), np.uint8)
    words[:, -1] = ord(" ")
    return (
        words[rng.integers(0, len(words), (count, DOCUMENT_BYTES // 8))]
        .reshape(count, -1)
        .view(f"S{DOCUMENT_BYTES}")[:, 0]
    )


def _long_texts(path, distinct, dtype):
    with h5py.File(path, "w") as file:
        file["x"] = np.zeros((DOCUMENTS, 4), np.float32)
        texts = file.create_dataset("text", (DOCUMENTS,), dtype)
        for start in range(0, DOCUMENTS, 1000):
            texts[start : start + 1000] = _documents(np.random.default_rng(start % distinct), 1000).astype(dtype)
    return path


def _categories(path):
    names = np.char.add("customer-", np.random.default_rng(0).permutation(1_000_000).astype("U7"))
    np.savez(path, x=np.zeros((len(names), 4), np.float32), customer=names)
    return path


def _cases(work, folder):
    """Each source is made when its turn comes."""
    texts = folder / "texts.h5"
    yield "1 GB of 20 KB texts", _long_texts(texts, DOCUMENTS, h5py.string_dtype()), {}
    yield "the same with --shuffle", texts, {"shuffle": True}
    yield "the same padded to one length", _long_texts(texts, DOCUMENTS, f"S{DOCUMENT_BYTES}"), {}
    yield "the same with each text twice, so categories", _long_texts(texts, DOCUMENTS // 2, h5py.string_dtype()), {}
    yield "a million categories", _categories(folder / "names.npz"), {"dtype": {"customer": "category"}}
    np.save(folder / "rows.npy", np.random.default_rng(0).random((8, MEMORY // 6 // 8)))
    yield "rows of a sixth of the memory", folder / "rows.npy", {"sample_axis": 0}
    yield "200,000 files in class folders", _class_folders(work / "raw/many"), {}
    yield "200,000 files in pairs", data.raw(work, "pairs", "-large", 10), {}


def _class_folders(folder):
    if not (folder / "9/199999.npy").exists():
        for number in range(200_000):
            (folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
            np.save(folder / f"{number % 10}/{number}.npy", np.full((8, 8), number, np.float32))
    return folder


def _memory(work, folder, report):
    lines = []
    for name, source, options in _cases(work, folder):
        seconds, peak = in_child(ours, source, folder / "store.zarr", options | {"memory": MEMORY})
        lines.append([name, f"{seconds:.1f}", f"{peak / MB:,.0f}"])
        report.target(f"{name}: peak against --memory {MEMORY // MB}MB", peak / MEMORY, most=1)
    report.section("Ingest within a small budget", table(["Sources", "Seconds", "Peak memory MB"], lines))


def _appends(folder, report):
    rng, path, lines, metadata = np.random.default_rng(0), folder / "appended.zarr", [], {}

    def add(number, patients):
        patient = 1000 * number + np.repeat(np.arange(patients), rng.integers(20, 60, patients))
        np.savez(folder / f"day_{number}.npz", x=rng.random((len(patient), 4), np.float32), patient=patient)
        return zl.ingest(folder / f"day_{number}.npz", path, append=True)

    add(0, 10).split({"train": 0.8, "test": 0.2}, group="patient")
    for number in range(1, 301):
        seconds = timed(lambda number=number: add(number, int(rng.integers(1, 4))))
        if number in (30, 300):
            repo = zl.open(path)
            metadata[number] = size_of(path / "manifests") + size_of(path / "_catalogue")
            share = repo.manifest().splits["train"] / len(repo)
            lines.append([number, f"{metadata[number] >> 10:,}", f"{100 * share:.1f}", f"{seconds:.2f}"])
    report.section("Many small appends", table(["Appends", "Metadata KB", "% in train", "Seconds for the last"], lines))
    report.target("metadata after 300 appends against 30", metadata[300] / metadata[30], most=11)


def run(work, repeats, report):
    folder = Path(work) / "growth"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    _appends(folder, report)
    _memory(work, folder, report)
    shutil.rmtree(folder)
