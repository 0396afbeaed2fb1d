"""No file that could be samples, labels or splits is passed over, and litter stops nothing."""

import gzip
import io
import json
import pickle
import shlex
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import zarrloader as zl
from tests.support import everything
from zarrloader.ingestion.audit import preview, rules
from zarrloader.ingestion.discover.listing import list_sources
from zarrloader.ingestion.request import make_request

X = np.random.default_rng(0).random((12, 4, 5)).astype("f4")
KINDS = ["cat", "dog", "fox"] * 4
SPLITS = ["test"] * 5 + ["train"] * 7


def saved(save):
    out = io.BytesIO()
    save(out)
    return out.getvalue()


def npy(array):
    return saved(lambda out: np.save(out, array))


def png(number):
    return saved(lambda out: Image.new("RGB", (4, 3), (number, 0, 0)).save(out, "PNG"))


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def tgz(members):
    def save(out):
        with tarfile.open(fileobj=out, mode="w:gz") as tar:
            for name, data in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))

    return saved(save)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


PICTURES = {f"{SPLITS[i]}/img{i:02d}.png": png(i) for i in range(12)}
NUMBERED = {f"{i}.png": png(i) for i in range(12)}
BATCHES = {"test.npy": npy(X[:5]), "train.npy": npy(X[5:])}
TABLE = {"rows.csv": lines(["key,value", *(f"k{i}x,{i / 7}" for i in range(12))])}
LABELS = {"labels.csv": lines(["file,kind", *(f"img{i:02d}.png,{KINDS[i]}" for i in range(12))])}
#: Each mentions the samples, shares a stem or has as many lines, as far as such a file can.
LITTER = {
    "README.txt": lines(PICTURES),
    "LICENSE": lines(range(12)),
    ".labels.csv": LABELS["labels.csv"],
    "train.py": lines(range(7)),
    "train.log": lines(PICTURES),
    "run_log.csv": lines(["step,loss", *(f"{i},0.5" for i in range(12))]),
    "MD5SUMS": lines(f"{i:032x}  {name}" for i, name in enumerate(PICTURES)),
    "hashes.txt": lines(f"{i:064x}  {name}" for i, name in enumerate(PICTURES)),
    "classes.txt": lines(f"{i} {name}" for i, name in enumerate("abcde")),
    "config.yaml": lines(f"key{i}: 1" for i in range(12)),
    "model.pt": bytes(5000),
    "empty.csv.part": "",
}
STRAYS = {
    "a table of labels": (PICTURES, LABELS, rules.NAMES),
    "a table in UTF-16": (PICTURES, {"a.csv": LABELS["labels.csv"].encode("utf-16")}, rules.NAMES),
    "a table in a download": (PICTURES, {"more.tgz": tgz({"a.csv": LABELS["labels.csv"].encode()})}, rules.NAMES),
    "labels that are called a log": (PICTURES, {"driving_log.csv": LABELS["labels.csv"]}, rules.NAMES),
    "a short list": (PICTURES, {"hard.lst": "img03\nimg09\n"}, rules.NAMES),
    "a list of numbers as names": (NUMBERED, {"val.txt": "3\n9\n4\n"}, rules.NAMES),
    "numbers for longer names": (
        {f"img_{i:03d}.png": png(i) for i in range(30)},
        {"a.dat": lines(f"{i} cat" for i in range(29, 4, -1))},
        rules.NAMES,
    ),
    "COCO": (PICTURES, {"a.json": json.dumps({"images": [{"file_name": n} for n in list(PICTURES)[:9]]})}, rules.NAMES),
    "a list of keys": (TABLE, {"chosen.txt": "k3x\nk4x\nk9x\n"}, rules.NAMES),
    "row numbers of a split": (BATCHES, {"val_idx.txt": "1\n4\n6\n"}, rules.NAMES),
    "a few volumes": (PICTURES, {"depth/img01_d.nrrd": bytes(9)}, rules.STEMS),
    "files with the same numbers": (PICTURES, {f"gt/gt_{i}.pts": "1 2" for i in range(4)}, rules.STEMS),
    "a packed part": ({"a1.npy": npy(X[:5])}, {"a2.npy.gz": gzip.compress(npy(X[5:]))}, rules.FORMAT),
    "an array that is in no split": (BATCHES, {"mean.npy": npy(X[0])}, rules.FORMAT),
    "a line for each row": (BATCHES, {"kinds.txt": lines(KINDS)}, "as many rows as the samples"),
    "a line for each row of a split": (BATCHES, {"a.csv": lines(["kind", *KINDS[:7]])}, "as the split train"),
    "a list in JSON": (BATCHES, {"a.json": json.dumps({"kinds": KINDS})}, "as many rows"),
    "Parquet": (BATCHES, {"a.parquet": saved(pd.DataFrame({"kind": KINDS}).to_parquet)}, "as many rows"),
    "a file for each row": (BATCHES, {f"scans/s{i}.dcm": bytes(9) for i in range(12)}, "as many as the rows"),
    "pickled labels": (BATCHES, {"y.pkl": pickle.dumps(KINDS)}, rules.UNREADABLE),
    "pictures beside one array": ({"mean.npy": npy(X[0])}, PICTURES, rules.THE_DATA),
}


def run_all(ingest, commands):
    """Each command in turn, and the repository that it makes."""
    for command in commands:
        shutil.rmtree("repo", ignore_errors=True)
        assert ingest(command)[0] == 0, (command, ingest.said)
        yield zl.open("repo")


@pytest.mark.parametrize("name", STRAYS)
def test_a_stray_stops_the_run_and_every_command_runs(tmp_path, ingest, name):
    data, stray, reason = STRAYS[name]
    write(tmp_path / "data", data | stray | {"README.md": "hello"})
    status, commands = ingest("zarrloader ingest data --to repo")
    assert status == 1 and reason in ingest.said and min(stray) in ingest.said, ingest.said
    assert not (tmp_path / "repo").exists()
    assert reason in zl.inspect("data")["problem"]
    assert "--ignore" in commands[-1]
    clean = zl.ingest(write(tmp_path / "clean", data), "clean.zarr")
    for repo in run_all(ingest, commands):
        if reason != rules.THE_DATA and name != "a list of numbers as names":
            assert set(clean.manifest().splits) - {"all"} <= set(repo.manifest().splits)
            assert len(repo.fields) >= len(clean.fields)
    assert repo.info()["id"] == clean.info()["id"]


@pytest.mark.parametrize("data", [PICTURES, NUMBERED, BATCHES, TABLE], ids=["pictures", "numbered", "batches", "table"])
def test_litter_stops_nothing(tmp_path, data):
    previews = {f"previews/img{i:02d}.png": png(i) for i in range(12)} | {"preview.png": png(0), "doc/logo.png": png(0)}
    clean = zl.ingest(write(tmp_path / "clean", data), tmp_path / "a")
    littered = zl.ingest(write(tmp_path / "data", data | LITTER | previews), tmp_path / "b")
    assert littered.info()["id"] == clean.info()["id"]


def test_a_class_or_a_table_may_be_named_like_litter(tmp_path, load):
    fruit = {f"{kind}/{kind}_{i}.png": png(i) for kind in ("apple", "fig") for i in range(6)}
    assert len(load(write(tmp_path / "a", fruit))["image"]) == 12
    assert load(write(tmp_path / "b", {"jan.csv": "n,m\n1,2\n", "feb_log.csv": "n,m\n3,4\n"}))["n"].tolist() == [3, 1]


def test_tables_in_plain_text_are_the_data_where_nothing_else_is(tmp_path, load):
    files = {
        "iris.data": "5.1,3.5,setosa\n4.9,3.0,virginica\n4.7,3.2,setosa\n",
        "Index": "Index of iris\n",
        "a.txt": "Notes",
    }
    assert len(load(write(tmp_path, files))["source_row"]) == 3


def test_the_first_command_takes_the_labels_and_ignores_the_rest(tmp_path, ingest):
    write(tmp_path / "data", PICTURES | LABELS | {"boxes.json": json.dumps(dict.fromkeys(PICTURES, [1]))})
    _, commands = ingest("zarrloader ingest data --to repo")
    assert commands[0] == "zarrloader ingest data --to repo --labels data/labels.csv --ignore boxes.json"
    assert everything(next(run_all(ingest, commands)), "kind").tolist() == KINDS


def test_the_first_command_takes_further_samples_or_fields(tmp_path, ingest):
    write(tmp_path / "a", {"1.npy": npy(X[:5]), "2.npy.gz": gzip.compress(npy(X[5:]))})
    assert np.array_equal(everything(next(run_all(ingest, ingest("zarrloader ingest a --to repo")[1])), "x"), X)
    write(tmp_path / "b", {"X.npy": npy(X), "y.csv": lines(["kind", *KINDS])})
    repo = next(run_all(ingest, ingest("zarrloader ingest b --to repo --overwrite")[1]))
    assert KINDS in [values.tolist() for values in everything(repo).values()]


def test_the_commands_of_a_doubtful_guess_account_for_the_files_too(tmp_path, ingest):
    masks = {f"masks/img{i:02d}.png": png(i) for i in range(11)}
    write(tmp_path / "data", {f"images/img{i:02d}.png": png(i) for i in range(12)} | masks | LABELS)
    status, commands = ingest("zarrloader ingest data --to repo")
    assert status == 1 and "partner" in ingest.said
    assert {"kind" in repo.fields for repo in run_all(ingest, commands)} == {True}


@pytest.mark.parametrize("way", ["archive", "bucket"])
def test_archives_and_buckets_are_audited(tmp_path, ingest, request, way):
    files, source = PICTURES | {"labels.csv": LABELS["labels.csv"].encode()}, "data.tgz"
    (tmp_path / source).write_bytes(tgz(files))
    if way == "bucket":
        source, gcs = "gs://bucket/raw", request.getfixturevalue("gcs")
        for name, data in files.items():
            gcs.put(f"raw/{name}", data)
    status, commands = ingest(f"zarrloader ingest {source} --to repo")
    assert status == 1
    assert ["kind" in repo.fields for repo in run_all(ingest, commands)] == [True, False]


def test_a_download_beside_its_files_is_no_stray(tmp_path, monkeypatch, refused):
    write(tmp_path / "data", PICTURES | {"download.tar.gz": tgz(PICTURES)})
    assert len(zl.ingest(tmp_path / "data", tmp_path / "a")) == 12
    monkeypatch.setattr(preview, "MOST_BYTES_OF_A_FILE", 10)
    assert len(zl.ingest(tmp_path / "data", tmp_path / "b")) == 12
    refused(write(tmp_path / "data", {"val.tar.gz": tgz({"val/img99.png": png(99)})}), rules.FORMAT, "val.tar.gz")


def test_sources_and_patterns_choose(tmp_path, load, refused):
    data = write(tmp_path, PICTURES | LABELS)
    assert len(load(data / "*/*.png")["image"]) == 12
    assert len(load(data, fields={"x": "{split}/{id}.png"})["x"]) == 12
    refused(data, "labels.csv", fields={"x": "image"})


@pytest.mark.parametrize(
    ("glob", "left"),
    [
        ("b.npy", ["a.npy", "old/c[1].npy"]),
        ("old", ["a.npy", "b.npy"]),
        ("old/", ["a.npy", "b.npy"]),
        ("./data/b.npy", ["a.npy", "old/b.npy", "old/c[1].npy"]),
        ("{folder}/old/*.npy", ["a.npy", "b.npy"]),
        ("**/c[1].npy", ["a.npy", "b.npy", "old/b.npy", "old/c[1].npy"]),
        ("c[1].npy", ["a.npy", "b.npy", "old/b.npy"]),
        ("[bc]**.npy", ["a.npy"]),
        ("data", ["a.npy", "b.npy", "old/b.npy", "old/c[1].npy"]),
    ],
)
def test_what_a_glob_ignores(tmp_path, glob, left):
    folder = write(tmp_path / "data", dict.fromkeys(["a.npy", "b.npy", "old/b.npy", "old/c[1].npy"], npy(X)))
    found = list_sources(make_request(folder, tmp_path / "r", ignore=glob.format(folder=folder)))
    assert [source.name for source in found.sources] == left


def test_ignoring_everything_or_nonsense(tmp_path, refused):
    refused(write(tmp_path, BATCHES), "No data file", "*.npy", "--ignore", ignore="*.npy")
    refused(tmp_path, "--ignore cannot be", ignore=[3])


def test_appends_and_repeats_keep_what_is_ignored_and_stop_at_new_strays(tmp_path, ingest):
    data = write(tmp_path / "data", {"w1.npy": npy(X[:4]), "broken.npy": b"junk", "w1.txt": "a note"})
    zl.ingest("data", "repo", ignore=["broken.npy", "*.txt"])
    assert len(zl.ingest("data", "repo")) == 4
    write(data, {"w2.npy": npy(X[4:9]), "w2.txt": "a note"})
    assert len(zl.ingest("data", "repo", append=True)) == 9

    write(data, {"kinds.csv": lines(["kind", *KINDS[:9]])})
    status, (command,) = ingest("zarrloader ingest data --to repo")
    assert status == 1 and "add-fields" in ingest.said
    assert ingest(command)[0] == 0

    write(data, {"w3.npy.gz": gzip.compress(npy(X[9:]))})
    status, commands = ingest("zarrloader ingest data --to repo --append")
    assert status == 1 and len(zl.open("repo")) == 9
    assert ingest(commands[0])[0] == 0, ingest.said
    assert np.array_equal(everything(zl.open("repo"), "x"), X)


def test_an_append_stops_at_files_that_the_guessed_patterns_miss(tmp_path):
    data = write(
        tmp_path / "data", {f"{name}_1.npy": npy(values) for name, values in {"x": X, "y": X[:, 0, 0]}.items()}
    )
    zl.ingest(data, tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match=r"late/x_2\.npy"):
        zl.ingest(write(data, {"late/x_2.npy": npy(X + 1)}), tmp_path / "repo", append=True)


@pytest.mark.parametrize("data", [PICTURES, TABLE], ids=["pictures", "table"])
def test_our_own_files_may_lie_among_the_sources(tmp_path, ingest, data):
    write(tmp_path / "data", data)
    zl.write({"n": np.arange(12)}, "data/other.zarr")
    for _ in range(2):
        for command in (
            "ingest data --to data/repo",
            "ingest data --to data/repo --append",
            "split data/repo --ratios train=0.5,val=0.5 --replace --out data/train.json",
            "report data/repo --out data/report.html",
        ):
            assert ingest(f"zarrloader {command}")[0] == 0, ingest.said
    assert len(zl.ingest("data", "elsewhere")) == 12


@pytest.mark.parametrize("name", ["a $(x) 'b'*.txt", "-n.txt", "a\x1b[2J\nb.txt", "train/[x].txt"])
def test_file_names_stay_text(tmp_path, ingest, name):
    write(tmp_path / "data", BATCHES | {name: lines(KINDS)})
    status, commands = ingest("zarrloader ingest data --to repo")
    assert status == 1 and "\x1b" not in ingest.said and "\nb.txt" not in ingest.said
    assert shlex.split(commands[-1])[-2] == "--ignore"
    assert {len(repo) for repo in run_all(ingest, commands)} == {12}


def test_the_reading_is_bounded(tmp_path, monkeypatch, refused):
    asked = []
    monkeypatch.setattr(rules, "preview_of", lambda file, most: asked.append(most) or preview.preview_of(file, most))
    notes = {f"notes/{a}{b}.md5x": "text" for a in "abcdefghijklmnop" for b in "abcdefghijklmnop"}
    zl.ingest(write(tmp_path / "a", BATCHES | notes), tmp_path / "repo")
    assert len(asked) == rules.MOST_OPENED < len(notes)

    monkeypatch.setattr(rules, "MOST_BYTES_OF_A_FILE", 100_000)
    long = {"x.npy": npy(np.zeros(90_000)), "kinds.txt": "cat\n" * 90_000}
    refused(write(tmp_path / "b", long), "about as many rows as the samples")
