"""A source that is replaced between the reading of its header and that of its values."""

import os

import h5py
import numpy as np
import pytest

import zarrloader as zl
from tests.support import everything, same_bits, small_ingest
from zarrloader.ingestion import job
from zarrloader.ingestion.adding import planning

OLD = np.random.default_rng(0).random((300, 8))
REPLACEMENTS = {
    "narrower, of the same size": np.random.default_rng(1).random((600, 8), np.float32),
    "shorter": OLD[:100].astype("f4"),
    "other values": OLD + 1,
}


def save(path, values):
    """Atomically, and with the old file's time, as `rsync -t` or a coarse clock may leave it."""
    temporary = path.with_name("saving")
    if path.suffix == ".h5":
        with h5py.File(temporary, "w") as file:
            file.create_dataset("x", data=values, chunks=(50, 8))
    else:
        with open(temporary, "wb") as file:
            np.save(file, values) if path.suffix == ".npy" else np.savez(file, x=values)
    os.utime(temporary, (1e9, 1e9))
    os.replace(temporary, path)


def before(monkeypatch, stage, action):
    module = job if hasattr(job, stage) else planning
    original = getattr(module, stage)

    def once(*arguments):
        monkeypatch.setattr(module, stage, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(module, stage, once)


@pytest.mark.parametrize("stage", ["read_headers", "prepare", "write_shards", "require_unchanged"])
@pytest.mark.parametrize("new", REPLACEMENTS.values(), ids=REPLACEMENTS)
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.h5"])
def test_it_stops_and_a_rerun_stores_the_new_file(tmp_path, monkeypatch, name, new, stage):
    save(tmp_path / name, OLD)
    before(monkeypatch, stage, lambda: save(tmp_path / name, new))
    with pytest.raises(zl.ZarrloaderError, match=f"{name}: it changed"):
        small_ingest(tmp_path / name, tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match="unfinished|no zarrloader repository"):
        zl.open(tmp_path / "repo")
    same_bits(everything(small_ingest(tmp_path / name, tmp_path / "repo"), "x"), new)


@pytest.mark.parametrize("files", [2, 40])
def test_in_a_bucket(gcs, tmp_path, monkeypatch, files):
    def upload(number, values):
        save(tmp_path / "a.npy", values)
        gcs.put(f"raw/{number}.npy", (tmp_path / "a.npy").read_bytes())

    for number in range(files):
        upload(number, OLD)
    before(monkeypatch, "write_shards", lambda: upload(1, REPLACEMENTS["narrower, of the same size"]))
    with pytest.raises(zl.ZarrloaderError, match="raw/1.npy: it changed"):
        zl.ingest("gs://bucket/raw", tmp_path / "repo", sample_axis=0)


def test_a_file_that_a_link_leads_to(tmp_path, monkeypatch):
    save(tmp_path / "values.h5", OLD)
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file["x"] = h5py.ExternalLink("values.h5", "x")
    before(monkeypatch, "write_shards", lambda: save(tmp_path / "values.h5", OLD + 1))
    with pytest.raises(zl.ZarrloaderError, match="main.h5: .*values.h5 changed"):
        zl.ingest(tmp_path / "main.h5", tmp_path / "repo")


def test_skipping_leaves_it_out_by_name(tmp_path, monkeypatch):
    (tmp_path / "raw").mkdir()
    for name in "abc":
        save(tmp_path / f"raw/{name}.npy", OLD)
    before(monkeypatch, "write_shards", lambda: save(tmp_path / "raw/b.npy", OLD + 1))
    repo = small_ingest(tmp_path / "raw", tmp_path / "repo", on_error="skip", sample_axis=0)
    same_bits(everything(repo, "x"), np.concatenate([OLD, OLD]))
    assert "changed" in repo.info()["skipped"]["b.npy"]
