import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import zarr
from PIL import Image
from typer.testing import CliRunner

import zarrloader as zl
from tests.support import rows_of, same_bits, small_ingest, small_write
from zarrloader.cli import app
from zarrloader.storage import open_storage
from zarrloader.store import transaction

ROWS = 120
NAMES = np.array(["alice", "bertram", "cecilia", "dagobert"])
ERASED = np.flatnonzero(np.arange(ROWS) // 5 % 4 == 1)
OTHERS = np.setdiff1d(np.arange(ROWS), ERASED)


def make_data(seed=0):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.random((ROWS, 8)),
        "patient": NAMES[np.arange(ROWS) // 5 % 4],
        "number": rng.integers(2**40, 2**62, ROWS),
        "when": rng.integers(2**40, 2**60, ROWS).astype("M8[ns]"),
        "note": [f"note {rng.integers(2**60)}" for _ in range(ROWS)],
        "tokens": [rng.integers(2**40, 2**62, rng.integers(1, 40)) for _ in range(ROWS)],
        "counts": scipy.sparse.csr_array(rng.random((ROWS, 300)) * (rng.random((ROWS, 300)) < 0.04)),
    }


def bytes_of(data, rows):
    """What some rows' values look like in a store without compression."""
    found = {data["note"][row].encode() for row in rows}
    for row in rows:
        arrays = (data["x"][row], data["number"][[row]], data["when"][[row]], data["tokens"][row])
        found |= {value.tobytes() for values in (*arrays, data["counts"][[row]].data) for value in values}
    return found


def still_in(place, wanted):
    storage = open_storage(place)
    stored = b"".join(map(storage.read, storage.list()))
    return {each for each in wanted if each in stored}


def same_rows(found, expected):
    np.testing.assert_equal(*({name: values.tolist() for name, values in rows.items()} for rows in (found, expected)))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    repo = small_write(make_data(), tmp_path_factory.mktemp("erase") / "repo", 256, 1024, codec="none")
    repo.split({"train": 0.75, "test": 0.25}, stratify="patient", epochs=1)
    return repo


@pytest.fixture
def repo(original, tmp_path):
    return zl.open(shutil.copytree(original.path, tmp_path / "repo"))


@pytest.mark.parametrize("place", ["local", "gcs"], indirect=True)
@pytest.mark.slow
def test_the_bytes_go_and_everything_else_stays(place):
    data = make_data()
    repo = small_write(data, place, 1024, 4096, codec="none")
    repo.split({"train": 0.75, "test": 0.25}, stratify="patient", epochs=1)
    secrets = bytes_of(data, ERASED) | {b"bertram"}
    assert still_in(place, secrets) == secrets
    before, data_id, train = repo.read(OTHERS), repo.info()["id"], repo.manifest().rows("train")

    repo = zl.open(repo.erase(where="patient=bertram").path)
    assert still_in(place, secrets) == set()
    same_rows(repo.read(OTHERS), before)
    same_bits(repo.erased, ERASED)
    assert (len(repo), repo.info()["id"], repo.verify()) == (ROWS, data_id, [])
    assert repo.categories("patient") == ["alice", "<erased 1>", "cecilia", "dagobert"]
    assert sorted(rows_of(repo.loader("train", return_rows=True))) == np.setdiff1d(train, ERASED).tolist()
    same_bits(repo.manifest("default@1").rows("all"), OTHERS)
    assert not open_storage(place).list("_staging")


def test_old_values_and_the_copies_for_other_readers_go_too(repo):
    first, second, third = make_data(), make_data(1), make_data(2)
    renamed = np.char.replace(first["patient"], "bertram", "berthold")
    repo = repo.add_fields({"x": second["x"], "patient": renamed, "tokens": second["tokens"]}, replace=True)
    repo = small_write(third | {"patient": ["alice"] * ROWS}, repo.path, append=True).erase(rows=ERASED)
    secrets = bytes_of(first, ERASED) | bytes_of(second, ERASED) | {b"bertram", b"berthold"}
    assert still_in(repo.path, secrets) == set()
    assert repo.verify() == []

    (old,) = repo.loader("all", ROWS, manifest="default@2", fields="x", shuffle=False)
    same_bits(old["x"], first["x"][OTHERS])
    group = zarr.open_group(repo.path, mode="r")
    same_bits(group["x"][:][OTHERS], second["x"][OTHERS])
    assert np.isnan(group["x"][:][ERASED]).all()
    assert set(group["patient"][:][ERASED]) == {-1}
    counts = scipy.sparse.csr_array(tuple(group[f"counts/{part}"][:] for part in ("data", "indices", "indptr")))
    counts.check_format(full_check=True)
    assert counts.has_canonical_format and not counts[ERASED].toarray().any()
    same_bits(counts[OTHERS].data, first["counts"][OTHERS].data)


def test_a_category_stays_while_another_row_has_it(repo):
    assert "bertram" in repo.erase(rows=ERASED[1:]).categories("patient")
    assert "bertram" not in repo.erase(rows=int(ERASED[0])).categories("patient")


def test_erasing_again_changes_nothing(repo):
    stale = zl.open(repo.path)
    repo.erase(where="patient=bertram")
    root = Path(repo.path, "zarr.json").read_bytes()
    for again in ({"where": "patient = bertram"}, {"rows": ERASED}, {"rows": "5-9"}, {"rows": []}):
        same_bits(stale.erase(**again).erased, ERASED)
    assert Path(repo.path, "zarr.json").read_bytes() == root
    assert len(repo.erase(where="patient=bertram,alice").erased) == 2 * len(ERASED)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({}, "Name the rows"),
        ({"where": "patient=cecila"}, "Did you mean 'cecilia'"),
        ({"where": "number=0"}, "No row .* meets number=0"),  # as the blank of an erased row would
        ({"where": "number>0"}, "would erase all"),
        ({"rows": [ROWS]}, "out of range"),
        ({"rows": [-1]}, "from 0 up"),
        ({"rows": np.ones(ROWS, bool)}, "row numbers"),
    ],
)
def test_a_mistake_erases_nothing(repo, request_, message):
    repo.erase(rows=[0])
    with pytest.raises(zl.ZarrloaderError, match=message):
        repo.erase(**request_)
    assert zl.open(repo.path).erased.tolist() == [0]


def test_blanks_are_not_handed_out_as_samples(repo):
    repo = repo.erase(rows=ERASED)
    for rows in (5, slice(None), [0, 5]):
        with pytest.raises(zl.ZarrloaderError, match="erased cannot be read: 5"):
            repo[rows]
    assert [sample["source_row"] for sample in repo] == OTHERS.tolist()
    dataset = repo.to_xarray()
    same_bits(dataset["sample"].values, OTHERS)
    same_bits(dataset["x"].values, make_data()["x"][OTHERS])
    assert repo.stats("number", split="all").min == make_data()["number"][OTHERS].min()


def test_a_reader_from_before_fails_with_the_cause(repo):
    early, loader = zl.open(repo.path), zl.open(repo.path).loader("train", fields="x")
    early.read([5])  # so that it holds the old index
    repo.erase(rows=ERASED)
    for read in (lambda: early.read([5], "x"), lambda: list(loader)):
        with pytest.raises(zl.ZarrloaderError, match="erased .* it was opened"):
            read()


def test_added_fields_bring_nothing_back(repo):
    data = make_data()
    repo = repo.erase(rows=ERASED).add_fields({"again": data["x"], "who": data["patient"]}, rows=slice(None))
    assert repo.read(OTHERS)["who"].tolist() == data["patient"][OTHERS].tolist()
    assert still_in(repo.path, bytes_of(data, ERASED)) == set()
    assert "bertram" not in repo.categories("who")
    assert np.isnan(zarr.open_group(repo.path, mode="r")["again"][:][ERASED]).all()
    assert repo.verify() == []


def test_caches_lose_the_rows(repo, tmp_path):
    secrets = {value.tobytes() for value in make_data()["x"][ERASED].ravel()}
    zl.open(repo.path, cache_dir=tmp_path / "here").read(slice(None))
    shutil.copytree(tmp_path / "here", tmp_path / "elsewhere")
    repo.erase(rows=ERASED)
    assert still_in(tmp_path / "here", secrets) == set()
    assert still_in(tmp_path / "elsewhere", secrets) == secrets
    same_bits(zl.open(repo.path, cache_dir=tmp_path / "elsewhere").read(OTHERS)["x"], make_data()["x"][OTHERS])
    assert still_in(tmp_path / "elsewhere", secrets) == set()


def test_names_of_files_go_and_no_append_brings_the_rows_back(tmp_path):
    def save(name):
        for folder in ("images", "masks"):
            (tmp_path / "raw" / folder).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "raw" / folder / f"{name}.npy", rng.random((3, 3)))

    rng = np.random.default_rng(0)
    for name in NAMES:
        save(name)
    options = {"fields": {"x": "images/{id}.npy", "y": "masks/{id}.npy"}, "sample_axis": "none", "codec": "none"}
    repo = small_ingest(tmp_path / "raw", tmp_path / "repo", **options).erase(where="id=bertram")
    assert still_in(repo.path, [b"bertram", b"masks/alice"]) == {b"masks/alice"}
    assert repo.verify(sources=True) == []
    save("emil")
    repo = zl.ingest(tmp_path / "raw", repo.path, append=True)
    assert [sample["id"] for sample in repo] == ["alice", "cecilia", "dagobert", "emil"]
    assert still_in(repo.path, [b"bertram"]) == set()


def test_a_copy_by_ingest_keeps_the_rows_erased(repo, tmp_path):
    copy = zl.ingest(repo.erase(rows=ERASED).path, tmp_path / "copy", shuffle=True)
    assert sorted(sample["source_row"] for sample in copy) == OTHERS.tolist()


def test_what_a_killed_append_left_goes_too(repo, monkeypatch):
    more = make_data(3)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(transaction.Transaction, "_roll_back_unless_resumable", lambda *_: None)
        patch.setattr(transaction.Transaction, "_publish", None)
        small_write(more, repo.path, append=True)
    assert still_in(repo.path, bytes_of(more, [0, 100]))
    assert repo.erase(rows=[0]).verify() == []
    assert still_in(repo.path, bytes_of(more, [0, 100])) == set()


@pytest.mark.parametrize("then", ["erase again", "append", "lose the staging folder"])
@pytest.mark.slow
def test_an_erase_that_stopped_after_its_commit_is_finished(repo, monkeypatch, capsys, then):
    secrets, others = bytes_of(make_data(), ERASED), repo.read(OTHERS)
    with monkeypatch.context() as patch:
        patch.setattr(transaction, "finish_erasing", lambda *_: 1 / 0)
        repo.erase(rows=ERASED)
    same_rows(zl.open(repo.path).read(OTHERS), others)
    assert repo.verify() == []
    assert "An erase is unfinished" in capsys.readouterr().err
    if then == "lose the staging folder":
        shutil.rmtree(Path(repo.path, "_staging"))
        assert "still holds erased rows" in repo.verify()[0]
    repo = small_write(make_data(4), repo.path, append=True) if then == "append" else repo.erase(rows=ERASED)
    assert still_in(repo.path, secrets) == set()
    assert repo.verify() == []


def test_a_shard_that_is_a_link_is_refused(repo, tmp_path):
    shard = Path(repo.path, "x/c/0/0")
    os.symlink(shutil.move(shard, tmp_path / "shard"), shard)
    with pytest.raises(zl.ZarrloaderError, match="is a link, so the rows would stay"):
        repo.erase(rows=[0])


def test_it_says_what_it_cannot_reach(repo, capsys):
    repo.manifest().exclude(where="patient=bertram")
    repo.erase(rows=ERASED)
    said = capsys.readouterr().err
    assert "caches on other machines" in said
    assert "a split's name or a message: default@3." in said


def test_the_command_asks_first(repo, monkeypatch):
    def erase(*options, answer=None):
        return CliRunner().invoke(app, ["erase", repo.path, "--where", "patient=bertram", *options], input=answer)

    assert "no terminal to ask on. Pass --force" in str(erase(answer="y\n").exception)
    with monkeypatch.context() as patch:
        patch.setattr("zarrloader.cli.erase.sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True)))
        assert erase(answer="n\n").exit_code == 1
        assert len(zl.open(repo.path).erased) == 0
        assert "Erase 5 rows of the 120" in erase("--rows", "0-9", answer="y\n").output
    assert json.loads(erase("--force", "--json").stdout) == {"erased": 25, "erased_in_all": 30}


def test_the_report_leaves_erased_rows_out(tmp_path):
    (tmp_path / "raw").mkdir()
    for number in range(4):
        Image.fromarray(np.full((5, 6, 3), number, np.uint8)).save(tmp_path / f"raw/{number}.png")
    repo = zl.ingest(tmp_path / "raw", tmp_path / "repo").add_fields({"score": np.arange(4.0)}, rows=slice(None))
    repo.erase(rows=[0, 2]).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert set(re.findall(r"Row (\d)", page)) == {"1", "3"}
    assert "Every row was examined" in page
