"""Archives and compressed files give what the folder or file inside gives."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import random
import shutil
import tarfile
import tracemalloc
import zipfile
from contextlib import suppress

import h5py
import numpy as np
import pytest
import scipy.io

import zarrloader as zl
from tests.sources.test_fuzz import ROUNDS, mutate
from tests.support import everything, flip, same_bits, small_ingest
from zarrloader.ingestion.discover import headers
from zarrloader.ingestion.discover.listing import list_sources
from zarrloader.ingestion.request import make_request
from zarrloader.sources.file import OpenSource
from zarrloader.sources.packing import layers, streams
from zarrloader.storage import open_storage

X = np.random.default_rng(0).random((12, 4, 5)).astype("f4")
LABELS = ["cat"] * 6 + ["dög"] * 6
archives = pytest.mark.parametrize("name", ["a.zip", "stored.zip", "a.tar", "a.tar.gz", "a.TGZ", "a.tar.xz"])


def npy(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def classes(start=0, stop=12):
    return {f"{LABELS[i]}/{i}.npy": npy(X[i]) for i in range(start, stop)}


def pack(path, members):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED if "stored" in path.name else zipfile.ZIP_DEFLATED) as out:
            for name, data in members.items():
                out.writestr(name, data)
        return path
    with tarfile.open(path, {".tar": "w", ".xz": "w:xz"}.get(path.suffix, "w:gz")) as out:
        for name, data in members.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(data)
            out.addfile(entry, io.BytesIO(data))
    return path


def unpack(folder, members):
    for name, data in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@archives
def test_an_archive_gives_the_store_of_its_folder(tmp_path, load, name):
    members = classes() | {"README.md": b"hello", "__MACOSX/cat/._0.npy": b"junk"}
    found = load(pack(tmp_path / name, members))
    same_bits(found["x"], X)
    assert found["label"].tolist() == LABELS and found["source_file"].tolist() == list(classes())
    assert load.repo.verify(sources=True) == []
    assert load.repo.info()["id"] == zl.ingest(unpack(tmp_path / "loose", members), tmp_path / "r").info()["id"]


def test_a_tar_keeps_its_order_and_a_zip_takes_the_natural_one(tmp_path, load):
    members = dict(reversed(classes().items()))
    same_bits(load(pack(tmp_path / "a.tgz", members))["x"], X[::-1])
    assert load.repo.verify(sources=True) == []
    same_bits(load(pack(tmp_path / "a.zip", members))["x"], X)


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "loose"])
def test_every_format_is_read_inside_and_compressed(tmp_path, load, name):
    x = np.random.default_rng(0).random((5, 3000, 40))
    np.save(tmp_path / "0", np.asfortranarray(x[0])), np.savez_compressed(tmp_path / "1", x=x[1])
    scipy.io.savemat(tmp_path / "2.mat", {"x": x[2]}, do_compression=True)
    with h5py.File(tmp_path / "3.h5", "w") as file:
        file.create_dataset("x", data=x[3], compression="gzip")
    whole = npy(x[4])
    members = {
        "0.npy.gz": gzip.compress((tmp_path / "0.npy").read_bytes(), 1),
        "1.npz.xz": lzma.compress((tmp_path / "1.npz").read_bytes(), preset=0),
        "2.mat.bz2": bz2.compress((tmp_path / "2.mat").read_bytes()),
        "3.h5.gz": gzip.compress((tmp_path / "3.h5").read_bytes(), 1),
        "4.npy.gz": gzip.compress(whole[:999]) + gzip.compress(whole[999:], 1),  # as bgzip and pigz write
    }
    source = (unpack if name == "loose" else pack)(tmp_path / name, members)
    same_bits(load(source)["x"], x.reshape(-1, 40))
    assert load.repo.verify(sources=True) == []


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_buckets_shuffle_and_append(tmp_path, gcs, name):
    gcs.put(f"raw/{name}", pack(tmp_path / name, classes(0, 8)).read_bytes())
    source = f"gs://bucket/raw/{name}"
    small_ingest(source, tmp_path / "r", 100, 200, shuffle=True)
    gcs.put(f"raw/{name}", pack(tmp_path / name, classes()).read_bytes())
    repo = small_ingest(source, tmp_path / "r", 100, 200, append=True)
    found = everything(repo)
    order = [int(path.split("/")[1][:-4]) for path in found["source_file"]]
    assert sorted(order) == list(range(12)) != order and repo.verify(sources=True) == []
    same_bits(found["x"], X[order])

    gcs.put(f"raw/{name}", pack(tmp_path / name, classes(1) | {"cat/1.npy": npy(X[2])}).read_bytes())
    missing, changed = repo.verify(sources=True)
    assert "cat/0.npy is missing" in missing and "cat/1.npy does not match" in changed
    gcs.put(f"raw/{name}", b"junk" * 200)
    assert len(repo.verify(sources=True)) == 12


def test_worker_processes_read_members(tmp_path, load, monkeypatch):
    monkeypatch.setattr(headers, "MANY_FILES", 2)
    same_bits(load(pack(tmp_path / "a.tar.gz", classes()), workers=2)["x"], X)


def test_a_dask_cluster_reads_members(tmp_path, load):
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster, Client(cluster) as client:
        same_bits(load(pack(tmp_path / "a.tar.gz", classes()), scheduler=client)["x"], X)


def test_a_member_is_small_to_pickle(tmp_path):
    path = pack(tmp_path / "a.tar.gz", {f"{i}.npy": b"" for i in range(2000)})
    assert len(pickle.dumps(list_sources(make_request(path, "r")).sources[-1])) < 1000


@pytest.fixture
def decoded(monkeypatch):
    """The sizes of all decoded blocks."""
    sizes = []

    def counting(*arguments):
        for block in layers.decoded_blocks(*arguments):
            sizes.append(len(block))
            yield block

    monkeypatch.setattr(streams, "decoded_blocks", counting)
    return sizes


def test_a_compressed_tar_takes_a_few_passes_in_any_order(tmp_path, decoded):
    x = np.random.default_rng(0).integers(0, 2, (400, 1, 100_000), "u1") * np.uint8(np.arange(100_000) < 99)
    path = pack(tmp_path / "a.tar.gz", {f"{i}.npy": npy(part) for i, part in enumerate(x)})
    repo = small_ingest(path, tmp_path / "r", 1 << 18, 1 << 20, workers=1, layout="dense")
    same_bits(everything(repo, "x"), x[:, 0])
    assert sum(decoded) < 5 * x.nbytes

    decoded.clear()
    sources = list(enumerate(list_sources(make_request(path, "r")).sources))
    random.Random(0).shuffle(sources)
    tracemalloc.start()
    for number, source in sources:
        file = OpenSource(source)
        assert file.bytes(0, file.size) == npy(x[number])
        file.close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(decoded) < 10 * x.nbytes and peak < x.nbytes / 2
    del sources, source, file
    assert not streams._copies


@pytest.mark.parametrize("name", ["a.npz", "a.zip", "a.dat"])
def test_an_npz_stays_one_under_any_name(tmp_path, load, name):
    with open(tmp_path / name, "wb") as file:
        np.savez(file, X, np.arange(12))
    same_bits(load(tmp_path / name)["arr_0"], X)
    assert load.repo.verify(sources=True) == []


def test_a_few_named_arrays_zipped_by_hand_are_variables_and_a_series_is_files(tmp_path, load, capsys):
    found = load(pack(tmp_path / "a.zip", {"x.npy": npy(X), "y.npy": npy(np.arange(12))}))
    assert found["y"].tolist() == list(range(12)) and "read as an .npz" in capsys.readouterr().err
    same_bits(load(pack(tmp_path / "b.zip", {"p0.npy": npy(X[:6]), "p1.npy": npy(X[6:])}))["x"], X)


@pytest.mark.parametrize("packed", ["X", "y", "Xy"])
def test_compressed_files_pair_up(tmp_path, load, packed):
    for name, data in {"X": npy(X), "y": npy(np.arange(12))}.items():
        unpack(tmp_path, {f"{name}.npy.gz": gzip.compress(data)} if name in packed else {f"{name}.npy": data})
    found = load(tmp_path)
    same_bits(found["X"], X), same_bits(found["y"], np.arange(12))


@pytest.mark.parametrize("top_folder", [False, True])
def test_archives_as_splits(tmp_path, load, top_folder):
    for split in ("test", "train"):
        top = f"{split}/" if top_folder else ""
        pack(tmp_path / f"{split}.zip", {top + name: data for name, data in classes().items()})
    found = load(tmp_path)
    assert set(found) == {"x", "split", "label", "source_file", "source_row"}
    assert found["label"].tolist() == LABELS * 2 and found["split"].tolist() == ["test"] * 12 + ["train"] * 12


def test_archives_as_classes_and_as_parts(tmp_path, load):
    for folder, names in {"a": ("cat.zip", "dög.tar.gz"), "b": ("shard-0.tar", "shard-1.tar")}.items():
        for name, part in zip(names, np.split(X, 2)):
            pack(tmp_path / folder / name, {f"{i}.npy": npy(sample) for i, sample in enumerate(part)})
    assert load(tmp_path / "a")["label"].tolist() == LABELS
    found = load(tmp_path / "b")
    assert "label" not in found and found["x"].shape == (48, 5)


def test_patterns_start_at_each_archive(tmp_path):
    for name in ("a.zip", "b.tar"):
        pack(tmp_path / name, {"images/0.npy": npy(X), "other/0.npy": b"junk"})
    found = list_sources(make_request(tmp_path, "r", fields={"x": "images/{id}.npy"}))
    assert [source.name for source in found.sources] == ["a.zip/images/0.npy", "b.tar/images/0.npy"]
    assert found.anchors == ("", "a.zip/", "b.tar/")


def test_what_is_packed_beside_data_files_is_read_only_when_named(tmp_path, load, refused):
    folder = unpack(tmp_path / "data", {"a.npy": npy(X[:6]), "b.npy.gz": gzip.compress(npy(X[6:]))})
    pack(folder / "download.zip", {"a.npy": npy(X[:6]), "a2.npy": npy(X[:6]), "a3.npy": npy(X[:6])})
    refused(folder, "in the format of the samples: b.npy.gz", "members in the format of the samples: download.zip")
    same_bits(load(folder, ignore=["b.*", "*.zip"])["x"], X[:6])
    same_bits(load([folder, folder / "b.npy.gz"], ignore="*.zip")["x"], X)
    refused(sorted(folder.iterdir()), "packed copy", "a.npy")


@pytest.mark.parametrize("name", ["a.zip", "stored.zip", "a.tar.gz"])
def test_checksums_cover_what_is_not_read(tmp_path, load, refused, name):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["unused"] = X, np.random.default_rng(0).random(100_000)
    path = pack(tmp_path / name, {"0.h5": (tmp_path / "a.h5").read_bytes(), "1.h5": (tmp_path / "a.h5").read_bytes()})
    flip(path, 400_000)
    refused(path, name, "damaged", fields={"x": "x"})
    if "zip" in name:
        same_bits(load(path, fields={"x": "x"}, on_error="skip")["x"], X)


@pytest.mark.parametrize("cut", [1024 * 3, 1024 * 3 + 100, 1024 * 3 + 600])
def test_a_cut_tar_loses_nothing_in_silence(tmp_path, load, refused, cut):
    whole = pack(tmp_path / "data/a.tar", classes(0, 6)).read_bytes()
    (tmp_path / "data/b.tar").write_bytes(whole[:cut])
    refused(tmp_path / "data", "b.tar", "truncated")
    assert len(load(tmp_path / "data", on_error="skip", sample_axis="none")["x"]) == 6
    (tmp_path / "data/b.tar").write_bytes(whole + whole)
    refused(tmp_path / "data", "b.tar", "neither a member")


def test_links_in_a_tar(tmp_path, load, refused):
    folder = unpack(tmp_path / "loose", {"0.npy": npy(X)})
    os.link(folder / "0.npy", folder / "1.npy"), os.symlink("1.npy", folder / "2.npy")
    same_bits(load(shutil.make_archive(tmp_path / "a", "tar", folder))["x"], np.concatenate([X] * 3))
    os.symlink(folder / "0.npy", folder / "3.npy")
    refused(shutil.make_archive(tmp_path / "a", "tar", folder), "3.npy", "link", "no file in the archive")


def test_an_hdf5_link_in_an_archive_never_leads_to_the_disk(tmp_path, refused):
    with h5py.File(tmp_path / "other.h5", "w") as other, h5py.File(tmp_path / "a.h5", "w") as file:
        other["x"], file["y"], file["x"] = X, np.arange(12), h5py.ExternalLink("other.h5", "x")
    refused(pack(tmp_path / "a.zip", {"a.h5": (tmp_path / "a.h5").read_bytes()}), "other.h5", "Unpack")


def test_limits(tmp_path, refused, monkeypatch):
    refused(pack(tmp_path / "a.tar", {"../0.npy": npy(X)}), "leads out")
    refused(pack(tmp_path / "a.zip", {"b.tar": b"", "c.zip": b""}), "archive in an archive")
    data = bytearray(pack(tmp_path / "a.zip", classes()).read_bytes())
    data[data.index(b"PK\x01\x02") + 8] |= 1
    (tmp_path / "a.zip").write_bytes(data)
    refused(tmp_path / "a.zip", "cat/0.npy", "encrypted")
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("a/0.npy", npy(X))
    refused(tmp_path / "a.zip", "lzma", "Unpack")
    monkeypatch.setattr(layers, "_ALWAYS_UNPACKED", 1 << 20)
    refused(pack(tmp_path / "a.zip", {"0.npy.gz": gzip.compress(npy(np.zeros(1 << 21)))}), "times its size")


@pytest.mark.parametrize("name", ["a.zip", "stored.zip", "a.tar", "a.tar.gz"])
def test_mutated_archives(tmp_path, name):
    original, rng = pack(tmp_path / name, classes(4, 8)).read_bytes().rstrip(b"\0") + bytes(1536), random.Random(name)
    for _ in range(ROUNDS):
        open_storage(tmp_path).write(name, mutate(original, rng))
        with suppress(zl.ZarrloaderError):
            zl.inspect(tmp_path / name)


@pytest.mark.parametrize("source", ["", "*", "*/*.npy"])
def test_a_link_to_a_missing_folder_stops_the_run(tmp_path, load, refused, source):
    folder = unpack(tmp_path / "data", classes())
    os.symlink("../not-mounted/fox", folder / "fox"), os.symlink("gone", folder / "preview.jpg")
    refused(folder / source, "data/fox", "link to ../not-mounted/fox")
    same_bits(load(folder / source, on_error="skip")["x"], X)
    assert list(load.repo.info()["skipped"]) == ["fox"]
    refused(folder / "fox", "link to ../not-mounted/fox")


@archives
def test_commands_that_name_members_run(tmp_path, ingest, name):
    pack(tmp_path / name, {"d/X_1.npy": npy(X[:5]), "d/X_2.npy": npy(X[5:]), "d/X_all.npy": npy(X[::-1])})
    status, (parts, whole) = ingest(f"zarrloader ingest {name} --to repo")
    assert status == 1
    for command, values, files in ((parts, X, {"d/X_1.npy", "d/X_2.npy"}), (whole, X[::-1], {"d/X_all.npy"})):
        assert not ingest(f"{command} --overwrite")[0], ingest.said
        repo = zl.open(tmp_path / "repo")
        same_bits(everything(repo)["x"], values)
        assert set(everything(repo)["source_file"]) == files and repo.verify(sources=True) == []


def test_the_command_for_a_fold_in_an_archive_runs(tmp_path, ingest):
    members = {"fold1_train.npy": X[:8], "fold1_test.npy": X[8:], "fold2_train.npy": X[4:], "fold2_test.npy": X[:4]}
    pack(tmp_path / "a.tar", {name: npy(values) for name, values in members.items()})
    _, (command,) = ingest("zarrloader ingest a.tar --to repo")
    assert not ingest(command)[0], ingest.said
    assert sorted(everything(zl.open(tmp_path / "repo"))["x"].tolist()) == sorted(X.tolist())


def test_a_virtual_whole_in_an_archive_is_not_offered(tmp_path, ingest):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for number in range(2):
        with h5py.File(tmp_path / f"p{number}.h5", "w") as file:
            file["x"] = X[6 * number : 6 * number + 6]
        layout[6 * number : 6 * number + 6] = h5py.VirtualSource(f"p{number}.h5", "x", X[:6].shape)
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    pack(tmp_path / "a.tar", {path.name: path.read_bytes() for path in sorted(tmp_path.glob("*.h5"))})
    _, (command,) = ingest("zarrloader ingest a.tar --to repo")
    assert "Unpack it" in ingest.said
    assert not ingest(command)[0], ingest.said
    same_bits(everything(zl.open(tmp_path / "repo"))["x"], X)


def test_members_are_named_like_files(tmp_path, load, refused):
    archive = pack(tmp_path / "a.zip", {"1.npy": npy(X[:5]), "2.npy": npy(X[5:]), "inner.tar": b""})
    load(archive / "1.npy")
    same_bits(everything(zl.ingest(archive / "2.npy", load.repo.path, append=True))["x"], X)
    refused(archive / "3.npy", "No file was found")
    refused(archive / "inner.tar", "an archive in an archive")
