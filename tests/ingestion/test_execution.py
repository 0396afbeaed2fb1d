"""The same result on any workers, within the budget, with or without a shuffle."""

import json
import os
import signal
import threading
import time

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

import zarrloader as zl
from tests.support import digests, everything, run, same_bits, small_ingest, write_parts
from zarrloader.ingestion.discover import headers
from zarrloader.sources.extent import ExtentDecoder

ON_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.slow
def test_digests_do_not_depend_on_workers_or_memory(tmp_path, shuffle, monkeypatch):
    arrays = write_parts(tmp_path / "raw", sparse=True)
    settings = [{"workers": 1}, {"workers": 3}, {"memory": 100_000}]
    repos = [small_ingest(tmp_path / "raw", tmp_path / str(i), shuffle=shuffle, **s) for i, s in enumerate(settings)]
    monkeypatch.setattr(headers, "MANY_FILES", 1)
    monkeypatch.setattr(headers, "_PAUSE_SECONDS", -1)
    repos.append(small_ingest(tmp_path / "raw", tmp_path / "processes", shuffle=shuffle, workers=2))
    assert all(digests(repo) == digests(repos[0]) for repo in repos)
    assert (
        digests(small_ingest(tmp_path / "raw", tmp_path / "zstd", shuffle=shuffle, codec="zstd"))[0]
        == digests(repos[0])[0]
    )

    found = everything(repos[2])
    origin = np.array([300 * int(name[5]) for name in found["source_file"]]) + found["source_row"]
    assert sorted(origin) == list(range(1200)) and (abs(np.corrcoef(origin, range(1200))[0, 1]) < 0.1) == shuffle
    for name, values in arrays.items():
        assert found[name].tolist() == values[origin].tolist()
    assert repos[2].verify(sources=True) == []


def test_a_shuffle_keeps_each_declared_split_in_one_run(tmp_path):
    write_parts(tmp_path / "raw/train", 300), write_parts(tmp_path / "raw/test", 100, first=7)
    first, second = (small_ingest(tmp_path / "raw", tmp_path / str(seed), shuffle=True, seed=seed) for seed in (0, 1))
    assert first.manifest().rows("train").tolist() == list(range(100, 400))
    assert everything(first, "source_row").tolist() != everything(second, "source_row").tolist()


@pytest.mark.parametrize("kind", ["deflated", "fortran", "csc"])
@pytest.mark.slow
def test_a_source_is_not_decoded_once_for_each_shard(tmp_path, monkeypatch, kind):
    rng = np.random.default_rng(0)
    x = rng.random((3000, 300)) * (rng.random((3000, 300)) < (0.1 if kind == "csc" else 1))
    for i in range(3):
        if kind == "csc":
            scipy.sparse.save_npz(tmp_path / f"{i}.npz", scipy.sparse.csc_array(x))
        else:
            np.savez_compressed(tmp_path / f"{i}.npz", x=np.asfortranarray(x) if kind == "fortran" else x)
    fed, original = [], ExtentDecoder._input
    monkeypatch.setattr(ExtentDecoder, "_input", lambda *a: fed.append(len(data := original(*a))) or data)
    repo = small_ingest(tmp_path, tmp_path / "repo", 1 << 13, 1 << 16, memory="8MB")
    same_bits(everything(repo, "x"), np.concatenate([x] * 3))
    assert len(repo) / repo._store.catalogue.shard_rows > 30
    assert sum(fed) < 3 * sum(path.stat().st_size for path in tmp_path.glob("*.npz"))


MEASURED_INGEST = """
import sys, zarrloader as zl, zarrloader.api, zarrloader.ingestion.job, h5py
def memory(key): return int(open("/proc/self/status").read().split(key + ":")[1].split()[0]) >> 10
imports = memory("VmRSS")
zl.ingest(sys.argv[1], sys.argv[2], memory="200MB", shuffle=sys.argv[3] == "shuffle")
print(imports, memory("VmHWM"))
"""


@pytest.mark.parametrize("kind", ["plain", "fortran", "gene-major", "shuffle"])
def test_peak_memory_with_a_source_larger_than_the_budget(tmp_path, kind):
    path, shape = tmp_path / "big.dat", (40_000, 2_000)
    if kind == "gene-major":
        with h5py.File(path, "w") as file:
            matrix = file.create_dataset("matrix", shape[::-1], "f4", chunks=(1, shape[0]), compression="lzf")
            for gene in range(shape[1]):
                matrix[gene] = np.full(shape[0], gene + 1)
            file["col_attrs/n"] = np.arange(shape[0])
    else:
        np.lib.format.open_memmap(path, "w+", "f4", shape, fortran_order=kind == "fortran")[:] = np.arange(shape[1]) + 1
    if not os.path.exists("/proc/self/status"):
        pytest.skip("needs Linux")
    imports, peak = map(int, run("-c", MEASURED_INGEST, path, tmp_path / "repo", kind).stdout.split())
    # The docs allow the interpreter 100 MB of the budget. What heavier libraries take beyond that is not the ingest's.
    assert peak - max(0, imports - 100) < 200
    assert zl.open(tmp_path / "repo").read([-1])["x"][0].tolist() == list(range(1, shape[1] + 1))
    path.unlink()


def test_a_budget_too_small_for_one_sample_is_refused(tmp_path, refused):
    np.save(tmp_path / "a.npy", np.ones((2, 1 << 20)))
    refused(tmp_path / "a.npy", "--memory", "Raise it to", memory="10MB")


def test_verify_sources_finds_changed_and_missing_files(tmp_path):
    arrays = write_parts(tmp_path / "raw", sparse=True)
    repo = small_ingest(tmp_path / "raw", tmp_path / "repo", shuffle=True)
    part = {key: values[300:600].copy() for key, values in arrays.items()}
    part["counts"][17, 5] += 1
    np.savez(tmp_path / "raw/part_1.npz", **part)
    (tmp_path / "raw/part_2.npz").unlink()
    np.savez(tmp_path / "raw/part_3.npz", x=np.ones((300, 2)))
    problems = json.dumps(repo.verify(sources=True))
    assert all(word in problems for word in ("part_1.npz", "row 17", "counts", "part_2.npz is missing", "part_3.npz"))
    assert "part_0" not in problems


def test_a_dask_cluster_that_loses_a_worker(tmp_path):
    from distributed import Client, LocalCluster

    write_parts(tmp_path / "raw", 4_800, 16, sparse=True)
    expected = digests(small_ingest(tmp_path / "raw", tmp_path / "local"))
    with LocalCluster(n_workers=2, threads_per_worker=1, **ON_LOOPBACK) as cluster, Client(cluster) as client:
        victim, seen = next(iter(client.run(os.getpid).values())), []

        def kill():
            while len(pieces := list((tmp_path / "repo").glob("_staging/pieces/rows*"))) < 3:
                time.sleep(0.005)
            os.kill(victim, signal.SIGKILL)
            seen.append(len(pieces))

        threading.Thread(target=kill, daemon=True).start()
        repo = small_ingest(tmp_path / "raw", tmp_path / "repo", scheduler=cluster.scheduler_address)
        assert digests(repo) == expected and seen[0] < len(expected[1]["x"])
        assert len(zl.ingest(tmp_path / "raw/part_0.npz", tmp_path / "by client", scheduler=client)) == 300


@pytest.mark.slow
def test_a_cluster_reads_tables_zarr_stores_and_repositories(tmp_path):
    from distributed import LocalCluster

    frame = pd.DataFrame({"a": np.arange(500) / 4, "n": np.arange(500), "kind": ["p", "q"] * 250})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    zarr.save_group(tmp_path / "t.zarr", a=frame["a"].to_numpy(), n=frame["n"].to_numpy())
    zl.write(frame, tmp_path / "written")

    with LocalCluster(n_workers=1, threads_per_worker=2, **ON_LOOPBACK) as cluster:
        for name in ("t.csv", "t.parquet", "t.jsonl", "t.zarr", "written"):
            repo = zl.ingest(tmp_path / name, tmp_path / "repo", scheduler=cluster.scheduler_address, overwrite=True)
            read = repo.read(slice(None), ["a", "n"])
            assert read["a"].tolist() == frame["a"].tolist() and read["n"].tolist() == frame["n"].tolist()
        for stop in (200, 500):  # the table grows, and gets its first empty cell
            frame.astype({"n": "Int64"}).replace({"n": {499: None}})[:stop].to_csv(tmp_path / "t.csv", index=False)
            repo = zl.ingest(tmp_path / "t.csv", tmp_path / "grown", scheduler=cluster.scheduler_address, append=True)
        np.testing.assert_array_equal(repo.read(slice(None), "n")["n"], [*range(499), np.nan])
