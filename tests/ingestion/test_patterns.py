"""Patterns in --field: what they name, how they pair, and that they work with everything else."""

import os
import random
import shutil

import h5py
import numpy as np
import pytest

import zarrloader as zl
from tests.support import digests, everything, same_bits, small_ingest
from tests.support.trees import save_tree
from zarrloader.ingestion.patterns import Pattern
from zarrloader.storage import open_storage

RNG = np.random.default_rng(0)
X, Y = RNG.random((30, 4, 5)).astype("f4"), RNG.integers(0, 2, (30, 4, 5)).astype("u1")
PAIRS = {"image": "{split}/images/{id}.npy", "mask": "{split}/masks/{id}_m.npy"}


def save_pairs(folder, numbers):
    for i in numbers:
        split = "val" if i % 5 == 0 else "train"
        save_tree(folder, {f"{split}/images/{i}.npy": X[i], f"{split}/masks/{i}_m.npy": Y[i]})
    return folder


def assert_paired(repo, numbers):
    found = everything(repo)
    assert sorted(found["id"].tolist()) == list(numbers)
    same_bits(found["image"], X[found["id"]]), same_bits(found["mask"], Y[found["id"]])
    assert found["source_file"].tolist() == [f"{s}/images/{i}.npy" for s, i in zip(found["split"], found["id"])]
    assert found["id"][repo.manifest().rows("val")].tolist() == [i for i in found["id"] if i % 5 == 0]
    assert repo.verify(sources=True) == []


@pytest.mark.parametrize(
    ("pattern", "path", "values"),
    [
        ("{a}/{b}.npy", "x/y.NPY", ("x", "y")),
        ("{a}.npy", "x/y.npy", None),
        ("{id}/{id}_img.npy", "7/8_img.npy", None),
        ("{_}_{split}_{_}.npz", "a_b_train_part_1.npz", ("a_b", "train", "part_1")),
        ("{split}{_}.npz", "validation2.npz", ("validation", "2")),
        ("{split}{_}.npz", "test.npz", ("test", "")),
        ("{split}.npz", "fold3.npz", ("fold3",)),
        ("{{a}}+[1]/*.npy", "{a}+[1]/b.npy", ("b",)),
        ("café/{a}.npy", "cafe\u0301/e\u0301.npy", ("é",)),
    ],
)
def test_what_a_pattern_matches(pattern, path, values):
    assert Pattern(pattern).match(path) == values


def test_any_text_is_a_pattern_or_a_usage_error():
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        text = "".join(rng.choices(["{", "}", "{a}", "{_}", "{split}", "{1}", "*", "/", ".", "\\", "(", "$", "é"], k=6))
        try:
            pattern = Pattern(text)
        except zl.ZarrloaderError:
            refused += 1
        else:
            assert pattern.match(pattern.fill(dict.fromkeys(pattern.names, "train"))) is not None or "{split}" in text
    assert 0 < refused < 2000


def test_files_pair_on_their_values_and_come_in_natural_order(tmp_path):
    repo = zl.ingest(save_pairs(tmp_path / "raw", range(12)), tmp_path / "repo", fields=PAIRS)
    assert_paired(repo, range(12))
    assert everything(repo, "id").tolist() == [1, 2, 3, 4, 6, 7, 8, 9, 11, 0, 5, 10]
    assert repo.info()["source_files"] == 24


@pytest.mark.parametrize("options", [{}, {"shuffle": True}])
def test_in_buckets_shuffled_and_appended(tmp_path, place, options):
    storage = open_storage(place)

    def upload(numbers):
        save_pairs(tmp_path / "raw", numbers)
        for path in (tmp_path / "raw").rglob("*.npy"):
            if storage.stat(key := f"raw/{path.relative_to(tmp_path / 'raw')}") is None:
                storage.write(key, path.read_bytes())

    upload(range(7))
    small_ingest(f"{place}/raw", f"{place}/repo", fields=PAIRS, **options)
    upload(range(7, 11))
    assert_paired(zl.ingest(f"{place}/raw", f"{place}/repo", append=True, **options), range(11))


def test_a_resume_redoes_what_a_changed_partner_affects(tmp_path, monkeypatch, capsys):
    raw = save_pairs(tmp_path / "raw", range(30))
    np.save(raw / "train/masks/1_m.npy", Y[2])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("zarrloader.ingestion.job.commit_rows", lambda *args: (_ for _ in ()).throw(KeyboardInterrupt))
        small_ingest(raw, tmp_path / "repo", 256, 512, fields=PAIRS)
    np.save(raw / "train/masks/1_m.npy", Y[1])
    repo = small_ingest(raw, tmp_path / "repo", 256, 512, fields=PAIRS)
    assert "Resuming: 14 of 15 shards" in capsys.readouterr().err
    assert_paired(repo, range(30))
    assert digests(repo) == digests(small_ingest(raw, tmp_path / "fresh", 256, 512, fields=PAIRS))


def test_a_file_without_its_partner_is_named_or_waits_for_it(tmp_path, refused):
    raw = save_pairs(tmp_path / "raw", range(8))
    (raw / "train/masks/3_m.npy").unlink(), (raw / "val/images/5.npy").unlink()
    refused(raw, "train/images/3.npy has no partner train/masks/3_m.npy", "val/masks/5_m.npy", fields=PAIRS)
    (raw / "train/masks/4_m.npy").write_bytes(b"junk")
    repo = zl.ingest(raw, tmp_path / "repo", fields=PAIRS, on_error="skip")
    assert_paired(repo, [0, 1, 2, 6, 7])
    assert len(repo.info()["skipped"]) == 4 and "no partner" in repo.info()["skipped"]["train/images/4.npy"]
    grown = zl.ingest(save_pairs(raw, [3, 4, 5]), repo.path, append=True)
    assert_paired(grown, range(8))
    assert grown.info()["skipped"] == {}


def test_verify_and_append_notice_a_changed_partner(tmp_path):
    raw = save_pairs(tmp_path / "raw", range(8))
    repo = zl.ingest(raw, tmp_path / "repo", fields=PAIRS)
    os.utime(raw / "train/masks/2_m.npy", (1, 1))
    assert len(zl.ingest(raw, repo.path, append=True)) == 8
    assert len(zl.ingest(shutil.copytree(raw, tmp_path / "moved"), repo.path, append=True)) == 8
    np.save(raw / "train/masks/2_m.npy", 1 - Y[2])
    (problem,) = repo.verify(sources=True)
    assert "masks/2_m.npy does not match" in problem and "stored row 1 in mask" in problem
    with pytest.raises(zl.ZarrloaderError, match="masks/2_m.npy has changed"):
        zl.ingest(raw, repo.path, append=True)
    np.save(raw / "train/masks/2_m.npy", Y[2, :3])
    (raw / "val/masks/5_m.npy").unlink()
    problems = " ".join(repo.verify(sources=True))
    assert "masks/2_m.npy" in problems and "5_m.npy is missing" in problems and "/3" not in problems


def test_another_folder_with_the_same_names_and_the_same_labels_is_appended(tmp_path):
    labels = np.arange(10) % 2
    for day, rows in (("monday", X[:10]), ("tuesday", X[10:20])):
        save_tree(tmp_path / day, {"X.npy": rows, "y.npy": labels, "notes.npy": np.array([{}])})
    zl.ingest(tmp_path / "monday", tmp_path / "repo", fields={"x": "X.npy", "y": "y.npy"})
    repo = zl.ingest(tmp_path / "tuesday", tmp_path / "repo", append=True)
    same_bits(everything(repo, "x"), X[:20]), same_bits(everything(repo, "y"), np.tile(labels, 2))
    assert repo.verify(sources=True) == [] and len(zl.ingest(tmp_path / "tuesday", repo.path, append=True)) == 20


def test_a_file_with_fewer_placeholders_serves_several_samples(tmp_path):
    fields = {"x": "{subject}/trial_{_}.npy", "age": "{subject}/age.npy"}
    raw = save_tree(
        tmp_path / "raw", {"ann/trial_1.npy": X[0], "ann/age.npy": 31, "bo/trial_1.npy": X[1], "bo/age.npy": 47}
    )
    zl.ingest(raw, tmp_path / "repo", fields=fields)
    repo = zl.ingest(save_tree(raw, {"ann/trial_2.npy": X[2]}), tmp_path / "repo", append=True)
    same_bits(everything(repo, "x"), X[:3])
    assert everything(repo, "age").tolist() == [31, 47, 31] and repo.info()["source_files"] == 5
    assert repo.verify(sources=True) == []


def test_groups_in_files(tmp_path, load, refused):
    for day in range(2):
        with h5py.File(tmp_path / f"day{day}.h5", "w") as file:
            for episode, rows in ((2, slice(0, 4)), (10, slice(4, 7))):
                file[f"data/demo_{episode}/obs/state"], file[f"data/demo_{episode}/actions"] = X[rows] + day, Y[rows, 0]
    fields = {"state": "data/demo_{episode}/obs/state", "action": "/data/demo_{episode}/actions[:, :2]"}
    found = load(tmp_path, fields=fields)
    same_bits(found["state"], np.concatenate([X[:7], X[:7] + 1])), same_bits(found["action"][:7], Y[:7, 0, :2])
    assert found["episode"].tolist() == ([2] * 4 + [10] * 3) * 2 and found["source_row"].tolist() == [*range(7)] * 2
    assert load.repo.verify(sources=True) == []
    with h5py.File(tmp_path / "day1.h5", "a") as file:
        del file["data/demo_10/actions"]
    refused(tmp_path, "day1.h5::data/demo_10/obs/state has no partner day1.h5::data/demo_10/actions", fields=fields)
    assert len(load(tmp_path, fields=fields, on_error="skip")["state"]) == 11


def test_a_key_for_each_sample_or_class(tmp_path, load):
    np.savez(tmp_path / "a.npz", P10=X[1], P9=X[0], Q007=X[2])
    found = load(tmp_path, fields={"x": "{protein}"}, sample_axis="none")
    same_bits(found["x"], X[:3])
    assert found["protein"].tolist() == ["P9", "P10", "Q007"]
    assert load(tmp_path, fields={"x": "{label}"})["label"].tolist() == ["P9"] * 4 + ["P10"] * 4 + ["Q007"] * 4
    assert load(tmp_path, fields={"x": "Q{id}"}, sample_axis="none")["id"].tolist() == ["007"]


def test_samples_in_files_pair_with_keys_in_one_file(tmp_path, load):
    save_tree(tmp_path, {"b.npy": X[1], "a.npy": X[0]})
    np.savez(tmp_path / "labels.npz", b=7, a=3)
    found = load(tmp_path, fields={"x": "{id}.npy", "y": "labels.npz::{id}"})
    same_bits(found["x"], X[:2])
    assert found["y"].tolist() == [3, 7]


def test_the_more_exact_pattern_gets_a_file_and_a_variable_wins_over_a_file(tmp_path, load):
    save_tree(tmp_path / "a", {"1.npy": X[0], "1_mask.npy": Y[0], "2.npy": X[1], "2_mask.npy": Y[1]})
    found = load(tmp_path / "a", fields={"x": "{id}.npy", "y": "{id}_mask.npy"})
    same_bits(found["x"], X[:2]), same_bits(found["y"], Y[:2])
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["b.h5"], file["{odd}"] = X, Y
    found = load(tmp_path / "b.h5", fields={"x": "b.h5", "y": "{odd}"})
    same_bits(found["x"], X), same_bits(found["y"], Y)


def test_anonymous_placeholders_pair_unless_the_named_ones_suffice(tmp_path, load, refused):
    save_tree(tmp_path, {"x_1_mon.npy": X[:3], "y_1_tue.npy": np.arange(3)})
    assert load(tmp_path, fields={"x": "x_{part}_{_}.npy", "y": "y_{part}_*.npy"})["y"].tolist() == [0, 1, 2]
    refused(tmp_path, "no partner", fields={"x": "x_{_}.npy", "y": "y_{_}.npy"})


def test_a_name_that_fits_in_two_ways_is_mentioned(tmp_path, load, capsys):
    save_tree(tmp_path, {"sea_lion_1.npy": X[0], "cat_2.npy": X[1]})
    assert load(tmp_path, fields={"x": "{label}_{id}.npy"})["label"].tolist() == ["cat", "sea_lion"]
    assert "more than one way. It is read as label=sea_lion, id=1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"x": "imgs/{id}.npy"}, ["matches no file", "train/images/1.npy"]),
        ({"x": "X.npy"}, ["matches no file"]),
        ({"x": "{split}/images/{a}.npy", "y": "{split}/masks/{b}_m.npy"}, ["cannot be paired"]),
        ({"id": "{split}/images/{id}.npy"}, ["{id} becomes a field"]),
        ({"x": "{a}{b}.npy"}, ["touch"]),
        ({"x": "train/images/{id}.npy::pixels"}, ["has no variable 'pixels'"]),
        ({"x": "train/images/{id}.npy", "y": "val/masks/{id}_m.npy"}, ["no partner", "say with --field how they pair"]),
    ],
)
def test_mistakes_are_named(tmp_path, refused, fields, words):
    refused(save_pairs(tmp_path, range(3)), *words, fields=fields)


def test_partners_must_have_the_same_rows(tmp_path, refused):
    save_tree(tmp_path, {"X.npy": X, "y.npy": np.arange(29)})
    refused(tmp_path, "X.npy", "30 samples", "y.npy", fields={"x": "X.npy", "y": "y.npy"})


def test_an_optional_partner_is_missing_where_it_has_no_file(tmp_path):
    x = np.arange(24.0).reshape(4, 2, 3)
    raw = save_tree(tmp_path / "raw", {"x/0.npy": x[0], "x/1.npy": x[1], "x/2.npy": x[2], "y/1.npy": -x[1]})
    zl.ingest(raw, tmp_path / "repo", fields={"x": "x/{id}.npy", "y": "y/{id}.npy?"}, sample_axis="none")
    repo = zl.ingest(save_tree(raw, {"x/3.npy": x[3]}), tmp_path / "repo", append=True)
    found = repo.read(slice(None))
    np.testing.assert_array_equal(found["x"], x)
    np.testing.assert_array_equal(found["y"], np.where(np.arange(4)[:, None, None] == 1, -x, np.nan))
    assert repo.verify(sources=True) == []


def test_an_optional_placeholder_is_missing_where_a_name_lacks_it(tmp_path, load):
    save_tree(tmp_path, dict.fromkeys(["a/cat.0.npy", "a/dog.0.npy", "b/1.npy"], np.ones(3)))
    found = load(tmp_path, fields={"x": "{_}/{label?}.{_}.npy"}, sample_axis="none")
    assert found["label"].tolist() == ["cat", "dog", None]


@pytest.mark.parametrize(
    ("names", "values"),
    [
        (["0.01", "0.1"], [0.01, 0.1]),
        (["3", "-5"], [3, -5]),
        (["007", "010"], ["007", "010"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["false", "true"], ["false", "true"]),
    ],
)
def test_a_number_in_a_path_stays_a_number(tmp_path, load, names, values):
    save_tree(tmp_path, {f"{name}/run_{name}.npy": np.ones((1, 2)) for name in names})
    found = load(tmp_path, fields={"u": "{_}/run_{eta}.npy"}, path_fields="folder")
    assert found["eta"].tolist() == values
    assert found["folder"].tolist() == values


@pytest.mark.parametrize("train", ["_train", ""])
def test_a_command_that_names_the_fields_keeps_every_split(tmp_path, ingest, train):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(f"X{train}", (100, 8), "f4", chunks=(10, 8))[:80] = 1
        file[f"y{train}"], file["X_test"], file["y_test"] = np.arange(100), np.ones((20, 8), "f4"), np.arange(20)
    _, (command, *_) = ingest("zarrloader ingest a.h5 --to repo")
    assert ingest(command)[0] == 0
    assert zl.open("repo").manifest().splits == {"train": 100, "test": 20}
