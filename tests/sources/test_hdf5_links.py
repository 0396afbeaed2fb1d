"""Values that lie in other files: external links, virtual datasets and external storage."""

import h5py
import numpy as np
import pytest

import zarrloader as zl
from tests.sources.test_hdf5 import write
from tests.support import everything, same_bits, small_ingest

X = np.random.default_rng(0).normal(size=(12, 4, 6)).astype("f4")
Y = np.arange(12)


def write_virtual(path, pieces, shape=X.shape):
    """``pieces`` are places in the virtual dataset, each with its source."""
    layout = h5py.VirtualLayout(shape, "f4")
    for place, source in pieces:
        layout[place] = source
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
        file["y"] = Y
    return path


def write_whole(folder, kind, prefix=""):
    """all.h5, whose x is X, and the files that hold the values."""
    folder.mkdir(exist_ok=True)
    whole = folder / "all.h5"
    if kind == "virtual":
        write(folder / "p0.h5", x=X[:6]), write(folder / "p1.h5", x=X[6:])
        sources = [h5py.VirtualSource(f"{prefix}p{n}.h5", "x", (6, 4, 6)) for n in (0, 1)]
        return write_virtual(whole, zip((np.s_[:6], np.s_[6:]), sources))
    if kind == "link":
        write(folder / "p1.h5", g__values=X)
        return write(whole, x=h5py.ExternalLink(f"{prefix}p1.h5", "/g/values"), y=Y)
    (folder / "p0.bin").write_bytes(b"head" + X[:5].tobytes()), (folder / "p1.bin").write_bytes(X[5:].tobytes())
    with h5py.File(write(whole, y=Y), "r+") as file:
        stretches = [(f"{prefix}p0.bin", 4, X[:5].nbytes), (f"{prefix}p1.bin", 0, h5py.h5f.UNLIMITED)]
        file.create_dataset("x", X.shape, "f4", external=stretches)
    return whole


KINDS = pytest.mark.parametrize("kind", ["virtual", "link", "storage"])


@KINDS
@pytest.mark.parametrize("prefix", ["", "raw/", "/where/it/was/written/"])
def test_followed_inside_the_folder_and_never_twice(tmp_path, load, kind, prefix):
    whole = write_whole(tmp_path / "raw", kind, prefix)
    for source in (whole, whole.parent):
        found = load(source)
        same_bits(found["x"], X), same_bits(found["y"], Y)
    assert load.repo.verify(sources=True) == []
    assert len(everything(zl.ingest(whole.parent, load.repo.path, append=True), "y")) == 12


@KINDS
def test_followed_in_a_bucket(tmp_path, gcs, load, kind):
    for path in write_whole(tmp_path / "raw", kind).parent.iterdir():
        gcs.put(f"raw/{path.name}", path.read_bytes())
    same_bits(load("gs://bucket/raw")["x"], X)


@KINDS
def test_a_missing_target_is_an_error(tmp_path, load, refused, kind):
    whole = write_whole(tmp_path, kind)
    next(tmp_path.glob("p1.*")).unlink()
    refused(whole, "p1.", "missing"), refused(whole, "p1.", "missing", fields={"x": "x"})
    same_bits(load(whole, fields={"y": "y"})["y"], Y)


@KINDS
def test_a_target_outside_is_refused_only_when_selected(tmp_path, load, refused, kind):
    (tmp_path / "raw/inner").mkdir(parents=True)
    whole = write_whole(tmp_path / "raw", kind, "../").rename(tmp_path / "raw/inner/all.h5")
    refused(whole, "outside the source folder")
    same_bits(load(whole, fields={"y": "y"})["y"], Y)
    same_bits(load(tmp_path / "raw")["x"], X)
    assert load.repo.verify(sources=True) == []


def test_an_unrelated_link_is_only_mentioned(tmp_path, load, capsys):
    links = {"meta__calibration": h5py.ExternalLink("../c.h5", "/c"), "alias": h5py.SoftLink("/meta/calibration/a")}
    same_bits(load(write(tmp_path / "a.h5", x=X, **links))["x"], X)
    assert "meta/calibration" in capsys.readouterr().err


def test_linked_groups_and_loops(tmp_path, load, refused):
    for number in range(12):
        write(tmp_path / f"p{number}.h5", image=X[number], label=Y[number])
    links = {f"s{number}": h5py.ExternalLink(f"p{number}.h5", "/") for number in range(12)}
    whole, fields = write(tmp_path / "all.h5", **links), {"x": "s{n}/image", "y": "s{n}/label"}
    same_bits(load(whole, fields=fields, sample_axis="none")["x"], X)
    (tmp_path / "p3.h5").unlink()
    refused(whole, "p3.h5", "missing", fields=fields, sample_axis="none")
    refused(write(tmp_path / "a.h5", x=h5py.ExternalLink("a.h5", "x")), "loop")


@pytest.mark.parametrize("axis", [0, 2])
def test_stacked_interleaved_and_cropped_pieces(tmp_path, load, axis):
    write(tmp_path / "p.h5", even=X[::2].astype("f8"), wide=np.pad(X, 1), **{f"s{n}": X[n] for n in (1, 3, 5)})
    wide = h5py.VirtualSource("p.h5", "wide", (14, 6, 8))
    pieces = [
        (np.s_[::2], h5py.VirtualSource("p.h5", "even", (6, 4, 6))),
        *((n, h5py.VirtualSource("p.h5", f"s{n}", (4, 6))) for n in (1, 3, 5)),
        (np.s_[7::2, :2], wide[8:13:2, 1:3, 1:7]),
        (np.s_[7::2, 2:], wide[8:13:2, 3:5, 1:7]),
    ]
    found = load(write_virtual(tmp_path / "all.h5", pieces), fields={"x": "x"}, sample_axis=axis)
    same_bits(found["x"], np.moveaxis(X, axis, 0))


def test_rows_that_no_part_gives(tmp_path, refused):
    write(tmp_path / "p.h5", x=X[:6])
    refused(
        write_virtual(tmp_path / "all.h5", [(np.s_[:6], h5py.VirtualSource("p.h5", "x", (6, 4, 6)))]), "never written"
    )


def test_parts_with_more_than_is_taken_or_that_are_stored(tmp_path, refused):
    whole = write_whole(tmp_path / "raw", "virtual")
    zl.ingest(tmp_path / "raw/p*.h5", tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match="twice"):
        zl.ingest(whole, tmp_path / "repo", append=True)
    write(tmp_path / "raw/p1.h5", x=X[6:], label=Y[6:])
    refused(tmp_path / "raw", "p1.h5", "label", "twice", "zarrloader ingest")


@pytest.mark.parametrize("kind", ["virtual", "link"])
def test_a_changed_target_is_seen_by_resume_verify_and_append(tmp_path, kind, monkeypatch):
    whole = write_whole(tmp_path / "raw", kind)

    def change(x):
        write(tmp_path / "raw/p1.h5", **({"x": x[6:]} if kind == "virtual" else {"g__values": x}))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("zarrloader.ingestion.job.commit_rows", interrupt)
        small_ingest(whole, tmp_path / "repo", 128, 256)
    change(changed := np.concatenate([X[:6], -X[6:]]))
    repo = small_ingest(whole, tmp_path / "repo", 128, 256)
    same_bits(everything(repo, "x"), changed)
    change(X)
    assert "row 6" in repo.verify(sources=True)[0]
    with pytest.raises(zl.ZarrloaderError, match="has changed"):
        zl.ingest(whole, tmp_path / "repo", append=True)
