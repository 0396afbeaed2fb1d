"""What a loader holds and reads, and what it says about that."""

import gc
import json
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import zarrloader as zl
from tests.support import rows_of, run, same_bits, small_ingest
from zarrloader.batches import memory
from zarrloader.store.reader import ArrayReader

MB = 1 << 20
GROWTH = """
import json, sys, scipy.sparse, zarrloader as zl
def memory(key): return int(open("/proc/self/status").read().split(key + ":")[1].split()[0]) >> 10
options = json.loads(sys.argv[3])
loader = zl.open(sys.argv[1]).loader("all", int(sys.argv[2]), memory="64MB", threads=8, sparse=True, **options)
before = memory("VmRSS")
rows = sum(batch["x"].shape[0] for _ in range(2) for batch in loader)
print(rows // 2, memory("VmHWM") - before)
"""


@pytest.fixture
def chunks_read(monkeypatch):
    """Those of the field x."""
    chunks, plan = [], ArrayReader.plan

    def counting(reader, wanted):
        chunks.extend(wanted.tolist() if reader.spec.path == "x" else [])
        return plan(reader, wanted)

    monkeypatch.setattr(ArrayReader, "plan", counting)
    return chunks


def growth(repo, batch_size, **options):
    done = run("-c", GROWTH, repo.path, batch_size, json.dumps(options))
    rows, megabytes = map(int, done.stdout.split())
    assert rows == len(repo)
    return megabytes, done.stderr


@pytest.mark.parametrize(("row_bytes", "batch_size"), [(2000, 256), (5 * MB, 4)])
def test_memory_holds_for_small_and_large_rows(tmp_path, row_bytes, batch_size):
    np.save(tmp_path / "x.npy", np.ones((300 * MB // row_bytes, row_bytes), np.uint8))
    repo = zl.ingest(tmp_path / "x.npy", tmp_path / "repo", sample_axis=0)
    repo.split({"all": 1}, window="24MB", replace=True)
    megabytes, notices = growth(repo, batch_size)
    assert megabytes < 64 + 40 and not notices


def test_memory_holds_for_rows_that_grow_in_their_batches(tmp_path):
    repo = zl.write({"x": np.ones((50_000, 2000), np.uint8)}, tmp_path / "repo")
    repo.split(window="12MB")
    megabytes, notices = growth(repo, 128, dtype={"x": "float64"})
    assert megabytes < 64 + 40 and not notices


@pytest.mark.parametrize("options", [{}, {"sequence": 1}])
def test_memory_holds_for_a_wide_added_field(tmp_path, options):
    repo = zl.write({"y": np.arange(14_000)}, tmp_path / "repo")
    repo = repo.add_fields({"x": np.ones((1000, 4096), "f4")} for _ in range(14))
    megabytes, notices = growth(repo, 64, **options)
    assert megabytes < 64 + 40 and "read in parts" in notices


def test_memory_holds_for_rows_of_one_byte(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3_000_000, np.uint8))
    repo = zl.ingest(tmp_path / "x.npy", tmp_path / "repo")
    repo.split({"all": 1}, window="200KB", replace=True, epochs=0)
    megabytes, notices = growth(repo, 4096)
    assert megabytes < 64 + 40 and not notices


def test_memory_holds_after_an_append_of_denser_rows(tmp_path):
    for name, values in (("thin", 5), ("thick", 2000)):
        indices = np.tile(np.arange(values, dtype=np.int32), 20_000)
        parts = (np.ones(len(indices), np.float32), indices, np.arange(20_001) * values)
        scipy.sparse.save_npz(tmp_path / f"{name}.npz", scipy.sparse.csr_array(parts, (20_000, 30_000)), False)
        repo = zl.ingest(tmp_path / f"{name}.npz", tmp_path / "repo", append=name == "thick")
    megabytes, notices = growth(repo, 64)
    assert megabytes < 64 + 40 and "read in parts" in notices and "--window" in notices


def test_too_little_memory_is_raised_with_one_notice(built, capsys):
    loader = built[0].loader("train", memory="1KB", return_rows=True)
    assert [rows_of(loader), rows_of(loader)] == [built[0].manifest().order("train", n).tolist() for n in (0, 1)]
    assert capsys.readouterr().err.count("memory is raised from 1") == 1


@given(st.integers(1, 300), st.integers(20_000, 400_000), st.booleans(), st.booleans(), st.sampled_from([1, 2, 4]))
def test_batches_do_not_depend_on_memory(built, batch_size, size, sparse, shuffle, world):
    repo, arrays = built
    options = {"sparse": sparse, "shuffle": shuffle, "rank": world - 1, "world_size": world, "return_rows": True}
    loader = repo.loader("train", batch_size, fields=["x", "counts", "name", "label"], memory=size, **options)
    for rows, batch in zip(list(loader.sampler), loader, strict=True):
        same_bits(batch["_row"], rows)
        same_bits(batch["x"], arrays["x"][rows])
        same_bits(batch["counts"].toarray() if sparse else batch["counts"], arrays["counts"][rows])
        same_bits(batch["label"], rows // 200)
        assert batch["name"].tolist() == arrays["name"][rows].tolist()


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_split_that_fits_is_read_once(built, chunks_read, split):
    repo, arrays = built
    loader = repo.loader(split, 50, return_rows=True)
    for _ in range(3):
        for batch in loader:
            same_bits(batch["x"], arrays["x"][batch["_row"]])
            batch["x"][:] = 0  # the caller's to change
    assert sorted(chunks_read) == np.unique(repo.manifest().rows(split) // repo.info()["chunk_rows"]).tolist()


def test_ranks_in_store_order_read_their_own_chunks(repo, chunks_read):
    repo.split({"all": 1}, replace=True)
    chunk_rows = repo.info()["chunk_rows"]
    for rank in range(4):
        list(repo.loader("all", 2 * chunk_rows, shuffle=False, rank=rank, world_size=4))
    assert len(chunks_read) <= len(repo) / chunk_rows + 4


def test_a_resume_with_fewer_rows_left_than_ranks(built):
    repo = built[0]
    state = repo.loader("train", 479).state_dict(consumed=2)
    batches = []
    for rank in range(4):
        loader = repo.loader("train", 8, rank=rank, world_size=4, return_rows=True)
        loader.load_state_dict(state)
        with pytest.warns(zl.ZarrloaderWarning, match='last="pad"'):
            batches += loader
        assert loader.epoch == 1
    assert [batch["counts"].shape for batch in batches] == [(0, 200), (0, 200), (1, 200), (1, 200)]
    assert rows_of(batches) == repo.manifest().order("train")[958:].tolist()
    assert {batch["label"].dtype for batch in batches} == {np.dtype(np.int64)}


def test_batches_lie_in_the_memory_that_an_adapter_gives(built, monkeypatch):
    monkeypatch.setattr(memory, "_SMALL", 1)
    given_out = []

    def allocate(size):
        given_out.append(np.empty(size, np.uint8))
        return given_out[-1]

    stream = built[0].loader("train", 32, fields="x")._stream
    spec = replace(stream.spec, allocate=allocate)
    for _ in range(12):
        for batch in stream.iterate(spec):
            assert any(np.shares_memory(batch["x"], own) for own in given_out)
    assert len(given_out) <= 4


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_direct_reads_give_the_same_batches(tmp_path, codec):
    x = np.random.default_rng(0).integers(0, 9, (5000, 333), np.int16)
    np.save(tmp_path / "x.npy", x)
    repo = small_ingest(tmp_path / "x.npy", tmp_path / "repo", 50_000, 400_000, codec=codec)
    for io in ("direct", "buffered"):
        found = np.concatenate([batch["x"] for batch in repo.loader(io=io)])
        same_bits(found, x[repo.manifest().order("all")])


def test_auto_reads_past_a_page_cache_that_is_too_small(built, monkeypatch):
    assert built[0].bench("train")["io"] == "buffered"
    monkeypatch.setattr("zarrloader.reading.setup.free_memory", lambda: 0)
    assert built[0].bench("train")["io"] == "direct"


def test_direct_reads_are_refused_with_a_cache(built, tmp_path):
    with pytest.raises(zl.ZarrloaderError, match="cache_dir"):
        zl.open(built[0].path, cache_dir=tmp_path).loader(io="direct")


def test_timings_add_up_over_passes(built):
    def slow(batch):
        time.sleep(0.01)
        return batch

    loader = built[0].loader("train", 96, transform=slow, threads=1)
    assert set(loader.timings().values()) == {0}
    list(loader), list(loader)
    timings = loader.timings()
    assert list(timings) == ["planning", "reading", "decoding", "transforming", "waited"]
    assert min(timings.values()) > 0 and timings["transforming"] >= 0.2


def test_bench_counts_real_rows_and_names_the_limit(built):
    def slow_pairs(batch):
        time.sleep(0.1)
        return batch["x"], batch["label"]

    result = built[0].bench("train", 100, last="pad", transform=slow_pairs)
    assert (result["rows"], result["limit"], result["kernel"]) == (960, "the transform", "compiled")


@pytest.mark.parametrize("in_a_mix", [False, True])
def test_closing_frees_the_memory_without_the_collector(tmp_path, monkeypatch, in_a_mix):
    repo = zl.write({"x": np.ones((20_000, 128), "f4")}, tmp_path / "repo")
    alive, empty = weakref.WeakValueDictionary(), np.empty

    def watched(shape, *arguments, **options):
        array = empty(shape, *arguments, **options)
        if array.nbytes > 1 << 20:
            alive[id(array)] = array
        return array

    monkeypatch.setattr(np, "empty", watched)
    gc.disable()
    try:
        for _ in range(5):
            with zl.mix({"a": repo.loader()}) if in_a_mix else repo.loader() as loader:
                batches = iter(loader)
                next(batches)
                assert alive
                del batches
            assert not alive
    finally:
        gc.enable()
