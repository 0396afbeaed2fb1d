"""Helpers that many tests share."""

import re
import shlex
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np

import zarrloader as zl

PROJECT = Path(__file__).parents[2]


def small_ingest(sources, to, chunk_bytes=1024, shard_bytes=8192, **options):
    """``zl.ingest`` with tiny chunks and shards, so that a little data has many of both."""
    from zarrloader.ingestion.job import run_ingest
    from zarrloader.ingestion.request import make_request

    request = make_request(sources, to, **options)
    run_ingest(replace(request, settings=replace(request.settings, chunk_bytes=chunk_bytes, shard_bytes=shard_bytes)))
    return zl.open(to, storage_options=request.storage_options)


def small_write(data, to, chunk_bytes=1024, shard_bytes=8192, append=False, overwrite=False, **settings):
    """The same for ``zl.write``."""
    from zarrloader.ingestion.objects.write import WriteRequest, run_write
    from zarrloader.ingestion.request import mode_of
    from zarrloader.storage import open_storage
    from zarrloader.writing.specs import WriteSettings

    sizes = WriteSettings(chunk_bytes=chunk_bytes, shard_bytes=shard_bytes, **settings)
    run_write(data, WriteRequest(open_storage(to), mode_of(append, overwrite), sizes, {}))
    return zl.open(to)


def same_values(found, expected):
    """Each expected field has the same type and values, with missing ones in the same places."""
    for name, values in expected.items():
        values = values if isinstance(values, np.ndarray) else np.array(values, object if _is_text(values) else None)
        assert (name, found[name].dtype, found[name].shape) == (name, values.dtype, values.shape)
        np.testing.assert_array_equal(found[name], values, name)


def _is_text(values):
    return any(isinstance(value, str) for value in values)


def write_parts(folder, rows=1200, files=4, classes=6, first=0, sparse=False):
    """Class-sorted .npz files. Returns all their arrays, joined."""
    rng = np.random.default_rng(first)
    numbers = np.arange(rows)
    arrays = {
        "x": rng.standard_normal((rows, 16)).astype("f4"),
        "label": np.array([f"class {i}" for i in numbers * classes // rows]),
        "patient": numbers // 25 + 1000 * first,
    }
    if sparse:
        arrays["counts"] = (rng.integers(1, 9, (rows, 200)) * (rng.random((rows, 200)) < 0.04)).astype("i4")
        arrays["name"] = np.array([f"sample {first}/{i}" for i in numbers])
    folder.mkdir(exist_ok=True, parents=True)
    for number, part in enumerate(np.array_split(numbers, files), first):
        np.savez(folder / f"part_{number}.npz", **{key: values[part] for key, values in arrays.items()})
    return arrays


def same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


def everything(repo, field=None):
    arrays = repo.read(slice(None))
    return arrays if field is None else arrays[field]


def rows_of(batches):
    return [row for batch in batches for row in np.asarray(batch["_row"]).tolist()]


def digests(repo):
    return repo.info()["id"], {path: spec.shards for path, spec in repo._store.catalogue.arrays.items()}


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("zarrloader")]


def run(*command, status=0, **settings):
    """Run Python with these arguments, and check its exit status."""
    settings.setdefault("cwd", PROJECT)
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, **settings)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def flip(path, offset, bit=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= bit
    path.write_bytes(data)


def run_printed(text, containing):
    """Run the one ``zarrloader ingest`` command in a message that has these words."""
    (line,) = [line for line in re.findall(r"zarrloader ingest .*", str(text)) if containing in line]
    return run("-m", *shlex.split(line))
