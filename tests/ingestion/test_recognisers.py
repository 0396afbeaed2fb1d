"""Layouts that ingest reads with no option, those that it leaves alone, and those that it asks about."""

import zipfile

import numpy as np
import pytest

import zarrloader as zl
from tests.support import everything
from tests.support.trees import save_tree

RNG = np.random.default_rng(0)
X, MASKS = RNG.random((12, 5, 6)).astype("f4"), RNG.integers(0, 2, (12, 5, 6)).astype("u1")
ROWS, Y = X[:, 0], np.arange(12) % 3
MANY = np.arange(420.0).reshape(140, 3)
THIRDS = [slice(0, 3), slice(3, 7), slice(7, 12)]
TEST_TRAIN = ["test"] * 4 + ["train"] * 8
CAT_DOG = ["cat"] * 6 + ["dog"] * 6


def each(*patterns):
    """A file or key for each of the twelve samples."""
    return {
        name.format(i=i, split=TEST_TRAIN[i], label=CAT_DOG[i], pair=i // 2, word="abcdefghijkl"[i] * 3): values[i]
        for name, values in patterns
        for i in range(12)
    }


def parts(*patterns):
    return {name.format(i): values[rows] for name, values in patterns for i, rows in enumerate(THIRDS)}


def by_split(*patterns):
    return {name.format(s): values[np.array(TEST_TRAIN) == s] for name, values in patterns for s in ("test", "train")}


RECOGNISED = {
    "two files": ({"X.npy": X, "Y.npy": X + 1}, {"X": X, "Y": X + 1}),
    "two files of other names": ({"eeg.npy": X, "stage.npy": Y}, {"eeg": X, "stage": Y}),
    "two files with a shared word": ({"clean_x.npy": X, "clean_y.npy": X + 1}, {"x": X, "y": X + 1}),
    "two files with named variables": ({"a.npz": {"X": X}, "b.npz": {"Y": X + 1}}, {"a": X, "b": X + 1}),
    "a split of another name": (
        {f"{n}_{s}.npy": v[rows] for n, v in (("X", X), ("y", Y)) for s, rows in zip(("ext", "test", "train"), THIRDS)},
        {"X": X, "y": Y, "split": ["ext"] * 3 + ["test"] * 4 + ["train"] * 5},
    ),
    "two test sets": (
        {f"{s}_{n}.npy": v[r] for n, v in (("x", X), ("y", Y)) for s, r in zip(("test_ood", "test", "train"), THIRDS)},
        {"x": X, "y": Y, "split": ["test_ood"] * 3 + ["test"] * 4 + ["train"] * 5},
    ),
    "split and class in one name": (each(("{split}_{label}/{i}.npy", X)), {"x": X, "label": CAT_DOG}),
    "a channel's number on one side": (
        each(("imagesTr/la_{i}_0000.npy", X), ("labelsTr/la_{i}.npy", MASKS)),
        {"imagesTr": X, "labelsTr": MASKS},
    ),
    "modalities": (
        each(("p{i}/p{i}_t1.npy", X), ("p{i}/p{i}_t2.npy", X + 1), ("p{i}/p{i}_seg.npy", X + 2)),
        {"t1": X, "t2": X + 1, "seg": X + 2},
    ),
    "four files": (by_split(("X_{}.npy", X), ("y_{}.npy", Y)), {"X": X, "y": Y, "split": TEST_TRAIN}),
    "glued names": (by_split(("{}X.npy", X), ("{}Y.npy", Y)), {"X": X, "Y": Y, "split": TEST_TRAIN}),
    "in split folders": (by_split(("{}/x.npy", X), ("{}/y.npy", Y)), {"x": X, "y": Y, "split": TEST_TRAIN}),
    "folders": (
        each(("{split}/images/{i}.npy", X), ("{split}/masks/{i}.npy", MASKS)),
        {"images": X, "masks": MASKS, "split": TEST_TRAIN},
    ),
    "folders named with splits": (
        each(("{split}_images/{i}.npy", X), ("{split}_labels/{i}.npy", Y)),
        {"images": X, "labels": Y, "split": TEST_TRAIN},
    ),
    "folders and prefixes": (each(("ct/ct_{i}.npy", X), ("seg/seg_{i}.npy", MASKS)), {"ct": X, "seg": MASKS}),
    "a suffix on one": (each(("{word}.npy", X), ("{word}_mask.npy", MASKS)), {"x": X, "mask": MASKS}),
    "a folder for each sample": (each(("s{i}/image.npy", X), ("s{i}/label.npy", Y)), {"image": X, "label": Y}),
    "paired shards": (parts(("data_{}.npy", X), ("labels_{}.npy", Y)), {"data": X, "labels": Y}),
    "three fields": (parts(("{}-u.npy", X), ("{}-v.npy", ROWS), ("{}-w.npy", Y)), {"u": X, "v": ROWS, "w": Y}),
    "split files": (
        {"train.npz": {"x": X[4:], "y": Y[4:]}, "test.npz": {"x": X[:4], "y": Y[:4]}},
        {"x": X, "y": Y, "split": TEST_TRAIN},
    ),
    "split shards": (
        {"d-train-1.npy": X[4:9], "d-train-2.npy": X[9:], "d-test.npy": X[:4]},
        {"x": X, "split": TEST_TRAIN},
    ),
    "splits and classes": (each(("{split}_set/{label}/{i}.npy", X)), {"x": X, "split": TEST_TRAIN, "label": CAT_DOG}),
    "episodes": (
        {"a.h5": parts(("data/demo_{}/obs/state", ROWS), ("data/demo_{}/actions", X[:, 1, :2])) | {"total": 12}},
        {"state": ROWS, "actions": X[:, 1, :2], "episode": [0] * 3 + [1] * 4 + [2] * 5},
    ),
    "episodes with a result": (
        {"a.h5": parts(("ep{}/obs", ROWS), ("ep{}/act", Y)) | {f"ep{i}/won": i % 2 for i in range(3)}},
        {"obs": ROWS, "act": Y, "won": [0] * 3 + [1] * 4 + [0] * 5},
    ),
    "a group for each sample": ({"a.h5": each(("{word}/image", X), ("{word}/label", Y))}, {"image": X, "label": Y}),
    "groups in splits and classes": (
        {"a.h5": each(("{split}/{label}/{i}", X))},
        {"x": X, "split": TEST_TRAIN, "label": CAT_DOG},
    ),
    "a group for each field": ({"a.h5": each(("images/{i}", X), ("masks/{i}", MASKS))}, {"images": X, "masks": MASKS}),
    "a key for each sample": ({"a.npz": each(("arr_{i}", ROWS))}, {"x": ROWS}),
    "a key for each class": ({"a.npz": {"cat": X[:5], "dog": X[5:]}}, {"x": X, "label": ["cat"] * 5 + ["dog"] * 7}),
    "a scalar label": ({f"{i}.npz": {"x": ROWS[i], "y": Y[i]} for i in range(12)}, {"x": ROWS, "y": Y}),
    "a picture and its mask": (
        {f"{i}.npz": {"image": X[i], "label": MASKS[i]} for i in range(12)},
        {"image": X, "label": MASKS},
    ),
    "subjects below classes": (each(("{label}/s{pair}/{i}.npy", X)), {"x": X, "label": CAT_DOG}),
    "uneven depth": (
        {f"{CAT_DOG[i]}/{'z/' * (i % 6 > 3)}{i}.npy": X[i] for i in range(12)},
        {"x": X, "label": CAT_DOG},
    ),
}
AS_BEFORE = {
    "classes with the same names": (
        {f"{CAT_DOG[i]}/{i % 6}.npy": X[i] for i in range(12)},
        {"x": X, "label": CAT_DOG},
    ),
    "classes called mask and no_mask": (
        {f"{['mask', 'no_mask'][i // 6]}/{i % 6}.npy": X[i] for i in range(12)},
        {"x": X, "label": ["mask"] * 6 + ["no_mask"] * 6},
    ),
    "letters as classes": (
        {f"{letter}/{i}.npy": X[2 * n + i] for n, letter in enumerate("UVWXYZ") for i in range(2)},
        {"x": X, "label": np.repeat(list("UVWXYZ"), 2)},
    ),
    "target and nontarget": (
        {f"{['nontarget', 'target'][i // 6]}/{i % 6}.npy": X[i] for i in range(12)},
        {"x": X, "label": ["nontarget"] * 6 + ["target"] * 6},
    ),
    "an attention mask": (
        {f"{i}.npz": {"input_ids": ROWS[6 * i : 6 * i + 6], "attention_mask": MASKS[:6, 0]} for i in range(2)},
        {"input_ids": ROWS},
    ),
    "statistics": (
        {"a.npz": {"mean": ROWS, "std_dev": ROWS + 1, "p_val": ROWS + 2}},
        {"mean": ROWS, "p_val": ROWS + 2},
    ),
    "numbered columns": ({"a.npz": {f"f{i}": ROWS[:, i] for i in range(6)} | {"y": Y}}, {"f3": ROWS[:, 3], "y": Y}),
    "two cameras": ({"a.h5": {"cam1/rgb": X, "cam2/rgb": X + 1, "action": Y}}, {"cam2_rgb": X + 1, "action": Y}),
    "like variables": ({"a.npz": {"u": X, "v": X + 1, "w": X + 2}}, {"u": X, "w": X + 2}),
    "years and months": ({f"{2020 + i // 2}/0{i % 2}/a.npy": X[3 * i : 3 * i + 3] for i in range(4)}, {"x": X}),
    "parts of two widths": ({"a.npy": X[:6], "b.npy": X[6:].astype("f8")}, {"x": X}),
}


def assert_has(repo, expected):
    found = everything(repo)
    assert {name: found[name].tolist() for name in expected} == {k: np.array(v).tolist() for k, v in expected.items()}
    assert repo.verify(sources=True) == []


@pytest.mark.parametrize("name", RECOGNISED)
def test_recognised_and_said_as_a_command(tmp_path, ingest, name):
    files, expected = RECOGNISED[name]
    save_tree(tmp_path / "data", files)
    status, commands = ingest("zarrloader ingest data --to repo")
    assert status == 0, ingest.said
    assert_has(zl.open("repo"), expected)
    guessed = zl.open("repo").info()["id"]
    assert ingest(commands[0])[0] == 0 and "The sources are read with" not in ingest.said
    assert zl.open("repo").info()["id"] == guessed


@pytest.mark.parametrize("name", AS_BEFORE)
def test_what_only_looks_like_such_a_layout(tmp_path, name):
    files, expected = AS_BEFORE[name]
    assert_has(zl.ingest(save_tree(tmp_path / "data", files), tmp_path / "repo"), expected)


def test_the_same_classes_in_several_sources(tmp_path):
    save_tree(tmp_path, {f"{['north', 'south'][i % 2]}/{CAT_DOG[i]}/{i}.npy": X[i] for i in range(12)})
    order = [*range(0, 12, 2), *range(1, 12, 2)]
    repo = zl.ingest([tmp_path / "north", tmp_path / "south"], tmp_path / "repo")
    assert_has(repo, {"x": X[order], "label": np.array(CAT_DOG)[order]})


ASKED = {
    "a label for each file of rows": (
        {f"{i}.npz": {"x": ROWS[rows], "label": i} for i, rows in enumerate(THIRDS)},
        "The labels label would be left out",
        {"x": ROWS, "label": [0] * 3 + [1] * 4 + [2] * 5},
    ),
    "batches or samples": (
        {f"{name}_{i}.npy": ROWS[6 * i : 6 * i + 6] + (name == "y") for name in "xy" for i in range(2)},
        "more than one way",
        {"x": ROWS, "y": ROWS + 1},
    ),
    "a file that names no split": (
        {"extra.npy": X[:3], "test.npy": X[3:7], "train.npy": X[7:]},
        "more than one way",
        {"x": X, "split": ["extra"] * 3 + ["test"] * 4 + ["train"] * 5},
    ),
    "classes named like fields": (
        {f"{['action', 'rest_state'][i // 6]}/{i}.npy": X[i] for i in range(12)},
        "no partner",
        {"x": X, "label": ["action"] * 6 + ["rest_state"] * 6},
    ),
    "a whole beside its splits": (
        by_split(("X_{}.npy", X), ("y_{}.npy", Y)) | {"X.npy": X, "y.npy": Y},
        "each row twice",
        {"X": X, "y": Y, "split": TEST_TRAIN},
    ),
    "folds": (
        by_split(("fold1_{}.npy", X), ("fold2_{}.npy", X[::-1])),
        "cross-validation",
        {"x": X, "split": TEST_TRAIN},
    ),
    "a whole beside many parts": (
        {f"X_{i}.npy": MANY[2 * i : 2 * i + 2] for i in range(70)} | {"X_all.npy": MANY},
        "each row twice",
        {"x": MANY},
    ),
    "folds of many files": (
        {f"fold{k}/{'test' if i % 2 == k else 'train'}/cat/{i}.npy": MANY[i] for k in (0, 1) for i in range(70)},
        "cross-validation",
        {"x": [*MANY[0:70:2], *MANY[1:70:2]], "split": ["test"] * 35 + ["train"] * 35},
    ),
    "before, after and change": (
        each(("A/{i}.npy", X), ("B/{i}.npy", X + 1), ("label/{i}.npy", MASKS)),
        "more than one way",
        {"A": X, "B": X + 1, "label": MASKS},
    ),
    "parts or fields": ({"a.npy": X, "b.npy": MASKS}, "more than one way", {"a": X, "b": MASKS}),
    "most of the data": ({"a.npz": {"x": ROWS[:7, :2], "images": X[:3]}}, "left out", {"images": X[:3]}),
}


@pytest.mark.parametrize("name", ASKED)
def test_it_stops_and_one_of_its_commands_is_right(tmp_path, ingest, name):
    files, words, expected = ASKED[name]
    save_tree(tmp_path / "data", files)
    status, commands = ingest("zarrloader ingest data --to repo")
    assert status == 1 and words in ingest.said and not (tmp_path / "repo").exists()
    results = []
    for command in commands:
        assert ingest(f"{command} --overwrite")[0] == 0
        results.append({name: values.tolist() for name, values in everything(zl.open("repo")).items()})
    wanted = {name: np.array(values).tolist() for name, values in expected.items()}
    assert any(all(found.get(name) == values for name, values in wanted.items()) for found in results)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"X_train.npy": X, "y_train.npy": Y, "X_test.npy": X}, ["X_test.npy has no partner y_test.npy"]),
        (
            {"images/a.npy": X[0], "images/b.npy": X[1], "masks/a.npy": X[2]},
            ["images/b.npy has no partner masks/b.npy"],
        ),
        ({"X.npy": X, "y.npy": Y[:11]}, ["y.npy", "12 samples"]),
        ({"train.npz": {"x": X, "y": Y}, "test.npz": {"x": X}}, ["test.npz", "'y'"]),
        ({"a.npz": {"arr_0": X[:7], "arr_1": Y[:7], "arr_2": X[7:], "arr_3": Y[7:]}}, ["arr_2", "left out"]),
        ({"a.npz": {"x": X, "y": np.array(CAT_DOG, object)}}, ["labels y would be left out", "pickle"]),
    ],
)
def test_what_is_incomplete_is_named(tmp_path, refused, files, words):
    refused(save_tree(tmp_path, files), *words)


def test_an_append_goes_by_the_recognised_patterns(tmp_path):
    raw = save_tree(tmp_path / "raw", {"data_0.npy": X[:3], "labels_0.npy": Y[:3]})
    zl.ingest(raw, tmp_path / "repo")
    save_tree(raw, parts(("data_{}.npy", X), ("labels_{}.npy", Y)))
    assert_has(zl.ingest(raw, tmp_path / "repo", append=True), {"data": X, "labels": Y})


def test_named_fields_get_their_splits_unless_paths_are_to_make_no_fields(tmp_path, load):
    save_tree(tmp_path, {"train.npz": {"x": X[4:]}, "test.npz": {"x": X[:4]}})
    assert load(tmp_path, fields={"a": "x[:, 0]"})["split"].tolist() == TEST_TRAIN
    assert "split" not in load(tmp_path, path_fields="none")


@pytest.mark.parametrize("by_field", [True, False])
def test_pairs_in_archives(tmp_path, by_field):
    save_tree(tmp_path / "raw", each(("images/{i}.npy", X), ("masks/{i}.npy", MASKS)))
    (tmp_path / "data").mkdir()
    for path in (tmp_path / "raw").rglob("*.npy"):
        name = f"{path.parent.name}.zip" if by_field else f"shard-{int(path.stem) // 6}.zip"
        with zipfile.ZipFile(tmp_path / "data" / name, "a") as archive:
            archive.write(path, f"{'all' if by_field else path.parent.name}/{path.name}")
    repo = zl.ingest(tmp_path / "data", tmp_path / "repo")
    assert list(repo.fields) == ["images", "masks", "source_file", "source_row"]
    assert_has(repo, {"images": X, "masks": MASKS})
