"""Keys of several columns, and keys that samples share."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest

import zarrloader as zl


def table(folder, /, **columns):
    pd.DataFrame(columns).sample(frac=1, random_state=0).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@pytest.mark.parametrize("path", ["{}.h5ad", "{}/filtered.h5ad", "GSM_{}_counts.h5ad"])
def test_sample_and_barcode(tmp_path, load, refused, path):
    for sample in "ab":
        cells = anndata.AnnData(np.eye(3, dtype="f4"), obs=pd.DataFrame(index=["AC", "GT", "TT"]))
        cells.write_h5ad(made(tmp_path / "raw" / path.format(sample)))
    columns = {"barcode": ["AC", "GT", "TT"] * 3, "type": list("uvwxyzqrs"), "sample": list("aaabbbccc")}
    labels = table(tmp_path, **columns)
    assert load(tmp_path / "raw", labels=labels, sample_axis=0)["type"].tolist() == list("uvwxyz")
    assert load.repo.verify(sources=True) == []
    zl.ingest(tmp_path / "raw", load.repo.path, append=True, labels=labels)
    short = table(tmp_path, **{name: cells[:5] for name, cells in columns.items()})
    refused(tmp_path / "raw", "no label for 1 sample", "TT + b", labels=short, sample_axis=0)


def test_folder_and_file_name(tmp_path, load):
    folders, names = np.repeat(["test", "train", "val"], 2), ["0.jpg", "1.jpg"] * 3
    for number, folder in enumerate(folders):
        np.save(made(tmp_path / "raw" / folder / f"{number % 2}.npy"), np.full((2, 3), number))
    found = load(tmp_path / "raw", labels=table(tmp_path, folder=folders, name=names, y=[5, 6, 7, 8, 9, 4]))
    assert found["y"].tolist() == [5, 6, 7, 8, 9, 4] and found["x"].shape == (6, 2, 3)


def test_several_fields(tmp_path, load, refused):
    subject, trial = [1, 1, 2, 2], [1, 2, 1, 2]
    np.savez(tmp_path / "a.npz", x=np.eye(4), subject=subject, trial=trial)
    found = load(tmp_path / "a.npz", labels=table(tmp_path, Trial=trial, Subject=subject, y=list("abcd")))
    assert found["y"].tolist() == list("abcd")
    refused(tmp_path / "a.npz", "two ways", labels=table(tmp_path, p=trial, q=subject, y=list("abcd")))
    refused(tmp_path / "a.npz", "no label", labels=table(tmp_path, subject=[1, 2], trial=[1, 2], y=list("ad")))


def test_samples_share_a_line_only_if_the_header_names_their_field(tmp_path, load, refused):
    np.savez(tmp_path / "a.npz", x=np.eye(4), patient=[1, 0, 0, 1])
    found = load(tmp_path / "a.npz", labels=table(tmp_path, patient=[0, 1], age=[30, 40]))
    assert found["age"].tolist() == [40, 30, 30, 40]
    refused(tmp_path / "a.npz", "never by row order", labels=table(tmp_path, sick=[0, 1], age=[30, 40]))


def test_a_short_table_is_not_joined_by_its_labels(tmp_path, refused):
    np.savez(tmp_path / "a.npz", x=np.eye(3), cell=["c0", "c1", "c2"], y=[0, 1, 1])
    refused(tmp_path / "a.npz", "no label", "c2", labels=table(tmp_path, id=["c0", "c1"], y=[0, 1]))


@pytest.mark.parametrize(("axis", "repeats"), [("none", 1), (0, 2)])
def test_a_placeholder_is_a_key(tmp_path, load, axis, repeats):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for episode in (3, 4, 10):
            file[f"demo_{episode}/state"] = np.full((2, 3), episode)
    labels = table(tmp_path, episode=[10, 3, 4], task=list("cab"))
    found = load(tmp_path / "a.h5", fields={"x": "demo_{episode}/state"}, sample_axis=axis, labels=labels)
    assert found["task"].tolist() == np.repeat(list("abc"), repeats).tolist()
    assert load.repo.verify(sources=True) == []
