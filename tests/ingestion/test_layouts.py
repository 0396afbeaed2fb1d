"""Which files, variables, axes and folders an ingest takes."""

import numpy as np
import pytest

import zarrloader as zl
from tests.support import everything, same_bits
from tests.support.matfiles import save_mat

X = np.random.default_rng(0).random((12, 5))


def tree(root, names, value=lambda i: np.full((3, 2), float(i))):
    for i, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with open(root / name, "wb") as file:
            np.save(file, value(i))
    return root


def test_splits_and_classes_from_folders(tmp_path, load):
    names = ["eval/cat/1.npy", "eval/dog/1.npy", "train/cat/2.npy", "train/cat/10.NPY", "train/dog/1.npy"]
    litter = [".DS_Store", "train/cat/._2.npy", "__MACOSX/train/x.npy", "train/.ipynb_checkpoints/1.npy", "README"]
    found = load(tree(tmp_path, names + litter))
    assert found["source_file"].tolist() == names and found["x"][:, 0, 0].tolist() == [0, 1, 2, 3, 4]
    assert found["label"].tolist() == ["cat", "dog", "cat", "cat", "dog"]
    assert load.repo.manifest().splits == {"eval": 2, "train": 3}
    assert len(load([tmp_path / "train", tmp_path / "eval"])["split"]) == 5
    assert len(load(f"{tmp_path}/*/*/*.npy")["x"]) == 5
    assert load(tmp_path, path_fields="site/_", sample_axis=0)["site"].tolist() == ["eval"] * 6 + ["train"] * 9


def test_numbered_classes_and_a_class_called_train(tmp_path, load):
    assert load(tree(tmp_path / "a", [f"{i}/s.npy" for i in range(1, 13)]))["label"].tolist() == list(range(1, 13))
    found = load(tree(tmp_path / "b", ["bus/1.npy", "car/1.npy", "train/1.npy"]))
    assert found["label"].tolist() == ["bus", "car", "train"] and "split" not in found


def test_split_folders_alone_hold_batches(tmp_path, load):
    load(tree(tmp_path, ["train/a.npy", "train/b.npy", "test/a.npy"]))
    assert load.repo.manifest().splits == {"test": 3, "train": 6}


def test_batches_in_class_folders_and_odd_depths_ask(tmp_path, load, refused):
    tree(tmp_path / "a", ["u/1.npy", "v/1.npy"], lambda i: X[: 4 + i])
    refused(tmp_path / "a", "look like batches", "--sample-axis 0", "--sample-axis none")
    assert load(tmp_path / "a", sample_axis=0)["label"].tolist() == ["u"] * 4 + ["v"] * 5
    refused(tree(tmp_path / "b", ["train/u/1.npy", "train/2.npy"]), "train/2.npy", "different depths")


def test_awkward_paths(tmp_path, load, monkeypatch):
    folder = tree(tmp_path / "my dätä [v2] 100%20", ["a [1].npy", "b%41.npy"])
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (folder, f"{folder}/*.npy", f"~/{folder.name}", [folder / "b%41.npy", folder / "a [1].npy", folder]):
        assert load(source)["source_file"][::3].tolist() == ["a [1].npy", "b%41.npy"]
    assert len(zl.ingest(folder, f"~/{folder.name}/out [1].zarr")) == 6


def test_splits_in_variable_names_are_never_paired(tmp_path, load):
    y = np.arange(12)
    np.savez(tmp_path / "a.npz", X_test=X[6:], y_test=y[6:], X_train=X[:6], y_train=y[:6])
    np.savez(tmp_path / "b.npz", X=X[:6], y=y[:6], X_test=X[6:], y_test=y[6:])
    (tmp_path / "c").mkdir()
    np.savez(tmp_path / "c/1.npz", trainX=X[:6], train_y=y[:6])
    np.savez(tmp_path / "c/2.npz", testX=X[6:], test_y=y[6:])
    for name in ("a.npz", "b.npz", "c"):
        found = load(tmp_path / name)
        same_bits(found["X"], X), same_bits(found["y"], y)
        assert load.repo.manifest().rows("test").tolist() == list(range(6, 12))
        assert load.repo.verify(sources=True) == []


def test_the_axis_on_which_variables_agree(tmp_path, load, refused):
    np.savez(tmp_path / "a.npz", data=X.T, target=np.arange(12))
    same_bits(load(tmp_path / "a.npz")["data"], X)
    np.savez(tmp_path / "b.npz", data=X, feature_names=list("abcde"), subject=7)
    assert load(tmp_path / "b.npz").keys() == {"data", "source_file", "source_row"}
    assert load(tmp_path / "b.npz", sample_axis={"subject": "none"})["subject"].tolist() == [7] * 12
    np.savez(tmp_path / "c.npz", x=np.ones((12, 400)), pairs=np.ones((2, 12, 12)))
    refused(tmp_path / "c.npz", "--sample-axis pairs=1", "--sample-axis pairs=2")
    refused(tmp_path / "b.npz", "Did you mean 'data'", fields={"x": "dta"})
    refused(tmp_path / "b.npz", "axis 2", sample_axis=2)


def test_lone_variables_with_different_names_are_one_field(tmp_path, load):
    for i in range(3):
        save_mat(tmp_path / f"{i}.mat", {f"trial{i}": X[i : i + 2]}, "v7")
    assert load(tmp_path, sample_axis="none")["x"].shape == (3, 2, 5)


def test_files_that_disagree(tmp_path, load, refused):
    def two(name, first, second):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "a.npz", **first), np.savez(tmp_path / name / "b.npz", **second)
        return tmp_path / name

    same_bits(load(two("1", {"x": X.astype("f4")}, {"x": X}))["x"], np.concatenate([X.astype("f4"), X]))
    assert load(two("2", {"x": np.uint8([200])}, {"x": np.int8([-5])}))["x"].tolist() == [200, -5]
    refused(two("3", {"x": np.array([2**53 + 1])}, {"x": np.array([0.5])}), "a.npz", "b.npz", "9007199254740993")
    refused(two("4", {"x": X}, {"x": X[:, :4]}), "a.npz", "b.npz", "(5,)", "(4,)")
    refused(two("5", {"x": X, "y": X[:, 0]}, {"x": X}), "a.npz", "b.npz", "y")
    refused(two("6", {"x": X, "w": X[:, 0]}, {"x": X, "w": X[1:, 0]}), "a.npz", "b.npz")
    refused(two("7", {"x": X, "y": X[:, 0]}, {"x": X, "y": ["u"] * 12}), "a.npz", "b.npz", "text")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (300, "u1"),
        (-1, "u8"),
        (1.5, "i4"),
        (np.nan, "i8"),
        (1e40, "f4"),
        (2.0**63, "i8"),
        (1j, "f8"),
        (2, "?"),
        (2**63, "i8"),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused(tmp_path, refused, value, dtype):
    np.save(tmp_path / "a.npy", np.array([value] * 3))
    refused(tmp_path / "a.npy", "a.npy", np.dtype(dtype).name, dtype={"x": dtype})


def test_casts_that_are_fine(tmp_path, load):
    np.savez(tmp_path / "a.npz", x=X, y=np.arange(12.0), z=np.arange(12) % 2)
    found = load(tmp_path / "a.npz", dtype={"x": np.float16, "y": "uint8", "z": "category"})
    same_bits(found["x"], X.astype("f2")), same_bits(found["y"], np.arange(12, dtype="u1"))
    assert load.repo.categories("z") == ["0", "1"]


def test_unsafe_and_clashing_names_are_changed(tmp_path, load, capsys):
    np.savez(tmp_path / "a.npz", x=X, **{name: np.arange(12) for name in ("X", "manifests", "..", "_row", "x_feature")})
    assert set(load(tmp_path / "a.npz")) > {"x", "X_1", "manifests_1", "field", "row", "x_feature_1"}
    assert "becomes manifests_1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "word"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (None, "truncated"),
        (b"junk" * 9, "not a"),
    ],
)
def test_a_bad_file_stops_the_run_or_is_listed(tmp_path, load, refused, content, word):
    tree(tmp_path, ["a.npy", "b.npy", "c.npy"], lambda i: X[: 12 * (i < 2)])
    (tmp_path / "b.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1] if content is None else content)
    refused(tmp_path, "b.npy", word, "--on-error skip")
    same_bits(load(tmp_path, on_error="skip")["x"], X)
    assert word in load.repo.info()["skipped"]["b.npy"] and load.repo.info()["source_files"] == 2


def test_damage_that_shows_only_in_the_data_is_skipped_too(tmp_path, load):
    from tests.support import flip

    x = np.random.default_rng(0).random((5, 2000, 100))
    for i in range(5):
        np.savez(tmp_path / f"{i}.npz", x=x[i])
    flip(tmp_path / "1.npz", 1_500_000), flip(tmp_path / "3.npz", 1_500_000)
    same_bits(load(tmp_path, on_error="skip")["x"], x[::2].reshape(-1, 100))


def test_nothing_is_overwritten_unasked(tmp_path, capsys):
    source = tree(tmp_path / "raw", ["a.npy"])
    zl.ingest(source, tmp_path / "repo").split({"a": 0.5, "b": 0.5}, name="mine")
    (tmp_path / "repo/notes.txt").write_text("keep")
    with pytest.raises(zl.ZarrloaderError, match="already exists"):
        zl.ingest(source, tmp_path / "repo", fields={"other": "0"})
    for target in (source, source / "a.npy"):
        with pytest.raises(zl.ZarrloaderError, match="not a zarrloader repository"):
            zl.ingest(source, target, overwrite=True)
    with pytest.raises(zl.ZarrloaderError, match="does not fit"):
        zl.ingest(tree(tmp_path / "bad", ["a.npy"], lambda i: X), tmp_path / "repo", overwrite=True, dtype={"x": "i1"})
    assert zl.open(tmp_path / "repo").verify(sources=True) == []
    replaced = zl.ingest(tmp_path / "bad", tmp_path / "repo", overwrite=True, fields={"new": "0"})
    same_bits(everything(replaced, "new"), X)
    assert "discards its manifests: default (1 version), mine (1 version)" in capsys.readouterr().err
    assert (tmp_path / "repo/notes.txt").read_text() == "keep" and not (tmp_path / "repo/x").exists()


def test_inspect_describes_and_writes_nothing(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).random((9000, 50)), classes=["a", "b"])
    found = zl.inspect(tmp_path)
    assert [(v["name"], v["shape"], v["dtype"]) for v in found["variables"]] == [
        ("x", [9000, 50], "float64"),
        ("classes", [2], "text"),
    ]
    assert (found["rows"], list(found["fields"]), list(found["skipped"])) == (9000, ["x"], ["classes"])
    assert [(why["about"], why["answer"]) for why in found["reasons"]] == [("each file", "a batch of samples")]
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]
    assert found["estimated_bytes"] == pytest.approx(
        zl.ingest(tmp_path, tmp_path / "repo").info()["stored_bytes"], rel=0.1
    )


def test_bare_text_matrices_pair_by_their_names(tmp_path, load):
    y = np.arange(12) % 3
    for split, rows in (("test", slice(4)), ("train", slice(4, 12))):
        (tmp_path / "raw" / split / "signals").mkdir(parents=True)
        for name, values in {"X": X, "y": y, "subject": y + 11, "signals/acc_x": X[:, :3]}.items():
            np.savetxt(
                tmp_path / f"raw/{split}/{name}_{split}.txt", values[rows], "%d" if values.ndim == 1 else "%25.17e"
            )
    found = load(tmp_path / "raw")
    same_bits(found["X"], X), same_bits(found["acc_x"], X[:, :3])
    assert (found["y"].tolist(), found["subject"].tolist()) == (y.tolist(), (y + 11).tolist())
    assert load.repo.manifest().splits == {"test": 4, "train": 8}
    assert load.repo.verify(sources=True) == []
    assert len(zl.ingest(tmp_path / "raw", load.repo.path)) == 12
    assert zl.inspect(tmp_path / "raw")["rows"] == 12


def test_files_without_a_class_are_appended_to_numbered_classes(tmp_path):
    zl.ingest(tree(tmp_path / "raw", ["train/0/1.npy", "train/1/2.npy", "test/3.npy"]), tmp_path / "repo")
    np.save(tmp_path / "raw/test/4.npy", np.full((3, 2), 9.0))
    repo = zl.ingest(tmp_path / "raw", tmp_path / "repo", append=True)
    np.testing.assert_array_equal(everything(repo, "label"), [np.nan, 0, 1, np.nan])
