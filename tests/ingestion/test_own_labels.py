"""The labels and the cells' names that files have keep their meaning."""

from dataclasses import replace

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from tests.support import everything
from tests.support.trees import save_tree
from zarrloader.ingestion.recipe import Recipe


def save_cells(path, kinds=("B", "T"), genes="pqr"):
    """A loom or an h5ad file, whose cells are named after its folder and itself."""
    path.parent.mkdir(parents=True, exist_ok=True)
    names = [f"{path.parent.name}-{path.stem}{number}" for number in range(len(kinds))]
    x = np.random.default_rng(list(names[0].encode())).random((len(kinds), len(genes)), "f4")
    if path.suffix == ".h5ad":
        obs = pd.DataFrame({"kind": pd.Categorical(kinds)}, index=names)
        anndata.AnnData(x, obs, pd.DataFrame(index=list(genes))).write_h5ad(path)
        return names
    with h5py.File(path, "w") as file:
        file["matrix"], file["row_attrs/Gene"] = x.T, np.array(list(genes), "S")
        file["col_attrs/CellID"], file["col_attrs/kind"] = np.array(names, "S"), np.array(kinds, "S")
    return names


def save_samples(root, folders, first=0):
    paths = [f"{folder}/{number}.npz" for folder in folders for number in range(3)]
    return save_tree(root, {path: {"x": np.full(4, n), "label": n % 3} for n, path in enumerate(paths, first)})


@pytest.mark.parametrize(
    ("folders", "field"),
    [(["subject0", "subject1", "subject2"], "subject"), (["bonn", "oslo", "rome"], "folder")],
)
def test_folders_leave_the_name_label_to_the_files(tmp_path, load, folders, field):
    found = load(save_samples(tmp_path, folders[:2]))
    assert found["label"].tolist() == [0, 1, 2] * 2
    repo = zl.ingest(save_samples(tmp_path, folders[2:], 6), load.repo.path, append=True)
    assert everything(repo, "label").tolist() == [0, 1, 2] * 3
    assert everything(repo, field).tolist() == np.repeat(folders, 3).tolist()


def test_a_level_that_is_picked_among_several_leaves_it_too(tmp_path, load):
    found = load(save_samples(tmp_path, ["bonn/1", "bonn/2", "oslo/3", "oslo/4"]))
    assert found["label"].tolist() == [0, 1, 2] * 4


def test_folders_that_were_named_label_stay_so_in_an_append(tmp_path, load):
    load(save_samples(tmp_path, ["a", "b"]), path_fields="label")
    found = everything(zl.ingest(save_samples(tmp_path, ["c"], 6), load.repo.path, append=True))
    assert found["label"].tolist() == list("aaabbbccc")
    assert found["label_1"].tolist() == [0, 1, 2] * 3


def test_folders_leave_the_name_label_to_a_label_table(tmp_path, load):
    save_tree(tmp_path / "raw", {"bonn/a.npy": np.zeros(4), "oslo/b.npy": np.ones(4)})
    (tmp_path / "labels.csv").write_text("file,label\na.npy,ill\nb.npy,well\n")
    found = load(tmp_path / "raw", labels=tmp_path / "labels.csv")
    assert found["label"].tolist() == ["ill", "well"]
    assert found["folder"].tolist() == ["bonn", "oslo"]
    assert load.repo.verify(sources=True) == []


@pytest.mark.parametrize(("files", "field"), [("a", "sample_id"), ("ab", "label")])
def test_a_folder_with_one_matrix_of_cells_is_no_class(tmp_path, load, files, field):
    for name in files:
        save_cells(tmp_path / f"baron/{name}.loom"), save_cells(tmp_path / f"muraro/{name}.loom")
    found = load(tmp_path)
    assert found.keys() & {"sample_id", "label"} == {field}
    assert found[field][[0, -1]].tolist() == ["baron", "muraro"]


def as_an_earlier_release(monkeypatch, **reading):
    """Make ingests read in this way, and record recipes without those keys."""
    parse, record = zl.ingestion.request.parse_recipe, Recipe.to_record
    monkeypatch.setattr("zarrloader.ingestion.request.parse_recipe", lambda **given: replace(parse(**given), **reading))
    monkeypatch.setattr(Recipe, "to_record", lambda self: {k: v for k, v in record(self).items() if k not in reading})


@pytest.mark.parametrize("name", ["a.loom", "a.h5ad"])
def test_a_cell_with_an_empty_label_has_none(tmp_path, load, name):
    save_cells(tmp_path / name, ["B", "", "T"])
    assert load(tmp_path)["kind"].tolist() == ["B", None, "T"]
    assert load.repo.categories("kind") == ["B", "T"]
    assert load.repo.verify(sources=True) == []


def test_an_empty_text_is_missing_in_an_array_of_labels_only(tmp_path, load):
    texts = np.array(["a", "", "b"])
    found = load(save_tree(tmp_path, {"a.npz": {"x": np.ones((3, 2)), "y": texts, "remark": texts}}))
    assert found["y"].tolist() == ["a", None, "b"]
    assert found["remark"].tolist() == ["a", "", "b"]


def test_a_file_whose_one_label_is_empty_has_none(tmp_path, load):
    save_tree(tmp_path, {f"{n}.npz": {"x": np.full(4, n), "label": text} for n, text in enumerate(["a", "", "b"])})
    assert load(tmp_path)["label"].tolist() == ["a", None, "b"]


def test_an_earlier_repository_keeps_its_empty_class(tmp_path, load, monkeypatch):
    save_cells(tmp_path / "a.loom", ["B", ""])
    with monkeypatch.context() as patch:
        as_an_earlier_release(patch, masks_empty_labels=False)
        load(tmp_path)
    assert len(zl.ingest(tmp_path, load.repo.path)) == 2
    save_cells(tmp_path / "b.loom", ["", "T"])
    repo = zl.ingest(tmp_path, load.repo.path, append=True)
    assert everything(repo, "kind").tolist() == ["B", "", "", "T"]
    assert repo.verify(sources=True) == []


def test_the_cells_of_two_formats_have_one_field_of_names(tmp_path, load):
    names = save_cells(tmp_path / "raw/a.loom") + save_cells(tmp_path / "raw/b.h5ad")
    found = load(tmp_path / "raw")
    assert "CellID" not in found
    assert found["obs_names"].tolist() == names
    assert load.repo.verify(sources=True) == []
    load.repo.export(tmp_path / "out.h5ad")
    assert anndata.read_h5ad(tmp_path / "out.h5ad").obs_names.tolist() == names


@pytest.mark.parametrize(
    ("first", "then", "field"), [("a.loom", "b.h5ad", "CellID"), ("a.h5ad", "b.loom", "obs_names")]
)
def test_appended_cells_have_their_names_in_the_stored_field(tmp_path, load, first, then, field):
    names = save_cells(tmp_path / first)
    load(tmp_path)
    names += save_cells(tmp_path / then)
    repo = zl.ingest(tmp_path, load.repo.path, append=True)
    assert everything(repo, field).tolist() == names
    assert repo.verify(sources=True) == []


@pytest.mark.parametrize(("kind", "axis"), [("loom", "auto"), ("npz", 0)])
def test_a_table_that_lacks_samples_is_no_reason_to_pair_files(tmp_path, kind, axis):
    for donor in ("baron", "muraro"):
        names = [f"{donor}-a{number}" for number in range(4)]
        if kind == "loom":
            save_cells(tmp_path / f"raw/{donor}/a.loom", list("BTBT"))
        else:
            save_tree(tmp_path / "raw", {f"{donor}/a.npz": {"x": np.ones((4, 2)), "id": np.array(names)}})
    lines = ["id,type", *(f"{name},B" for name in names), "baron-a0,T", "baron-a1,T"]
    (tmp_path / "types.csv").write_text("\n".join(lines))
    with pytest.raises(zl.ZarrloaderError, match="has no label for 2 samples") as error:
        zl.ingest(tmp_path / "raw", tmp_path / "repo", labels=tmp_path / "types.csv", sample_axis=axis)
    assert "same samples" not in str(error.value)


def test_two_donors_are_not_offered_as_the_same_cells(tmp_path, load, capsys):
    save_cells(tmp_path / "baron/a.loom"), save_cells(tmp_path / "muraro/a.loom")
    load(tmp_path)
    assert "same samples" not in capsys.readouterr().err


def test_an_append_counts_the_genes_that_it_fills_and_drops(tmp_path, load, capsys):
    save_cells(tmp_path / "a.loom", genes="pqr")
    load(tmp_path)
    save_cells(tmp_path / "b.loom", genes="rz")
    zl.ingest(tmp_path, load.repo.path, append=True, features="all")
    said = capsys.readouterr().err
    assert "Files lack 2 of the 3 features of x: p, q." in said
    assert "leaves out 1 that the repository lacks: z." in said
