"""Every rank and every trial runs the same script, often at the same moment."""

import json

import pytest

import zarrloader as zl
from tests.support import run, write_parts

#: The processes are forked once everything is imported, which is quicker than starting each, and then start together.
SCRIPT = """
import json, multiprocessing, sys
import numpy as np
import zarrloader as zl, zarrloader.api, zarrloader.ingestion.job, zarrloader.ingestion.objects.write

call, raw, place = sys.argv[1:]
if "://" in place:
    import gcsfs

def batches():
    for number in range(4):
        yield {"x": np.random.default_rng(number).random((300, 16))}

def script(number):
    barrier.wait()
    if call == "write":
        repo = zl.write(batches(), place)
    else:
        repo = zl.ingest(raw, place, append=call == "append")
    manifest = repo.split({"train": 0.8, "test": 0.2})
    return repo.info()["id"], manifest.version, manifest.rows("test").tolist()

context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
with context.Pool(8) as pool:
    print(json.dumps(pool.map(script, range(8), chunksize=1)))
"""


def check_eight_at_once(call, raw, place):
    results = json.loads(run("-c", SCRIPT, call, raw, place, timeout=300).stdout)
    repo = zl.open(place)
    assert results == [[repo.info()["id"], 2, repo.manifest().rows("test").tolist()]] * 8
    assert len(repo) == 1200
    assert repo.manifest().version == 2  # the ingest's and the split's
    assert repo.verify() == []


@pytest.mark.parametrize("call", ["ingest", "append", "write"])
def test_eight_processes_end_with_one_store_and_one_split(tmp_path, call):
    write_parts(tmp_path / "raw")
    check_eight_at_once(call, tmp_path / "raw", tmp_path / "raw/data.zarr")


def test_eight_processes_on_the_bucket_emulator(tmp_path, emulator):
    write_parts(tmp_path / "raw")
    check_eight_at_once("ingest", tmp_path / "raw", "gs://bucket/data.zarr")


def test_eight_processes_in_a_bucket(tmp_path, gcs):
    write_parts(tmp_path / "raw")
    check_eight_at_once("append", tmp_path / "raw", "gs://bucket/data.zarr")
