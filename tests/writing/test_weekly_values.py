"""Scripts that run every week give rows and values again, with new ones among them."""

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from zarrloader.errors import SourceError, UsageError


def table(start, stop):
    numbers = np.arange(start, stop)
    return pd.DataFrame({"id": numbers, "label": np.where(numbers % 3, "cat", "dog"), "v": np.sin(numbers)})


def column(repo, name):
    return repo.read(np.delete(np.arange(len(repo)), repo.erased), name)[name].tolist()


@pytest.fixture
def repo(tmp_path):
    return zl.write(table(0, 20), tmp_path / "r")


@pytest.fixture
def append(tmp_path):
    def append(data, name=None, **options):
        if name is None:
            return zl.write(data, tmp_path / "r", append=True, **options)
        data.to_csv(tmp_path / name, index=False)
        return zl.ingest(tmp_path / name, tmp_path / "r", append=True, **options)

    return append


def test_rows_must_have_the_order_of_the_loader(repo):
    manifest = repo.split({"train": 0.8, "test": 0.2})

    def doubled(**options):
        return ({"twice": batch["id"] * 2} for batch in repo.loader("train", batch_size=5, **options))

    with pytest.raises(UsageError, match="rows has another order"):
        repo.add_fields(doubled(), rows=manifest.rows("train"))
    rows = np.concatenate([batch["_row"] for batch in repo.loader("train", batch_size=5, return_rows=True)])
    assert repo.add_fields(doubled(), rows=rows).read(rows)["twice"].tolist() == (rows * 2).tolist()
    repo.add_fields(doubled(shuffle=False), rows=manifest.rows("train"))


@pytest.mark.parametrize("replace", [False, True])
def test_labels_that_contradict_rows_are_refused(repo, replace):
    rows = [3, 5, 8, 13]
    part = table(0, 20).iloc[rows].assign(p=rows).sort_values("v")
    for data in (part[["id", "p"]], part[["id", "p"]].reset_index(drop=True), {"p": part["p"]}):
        with pytest.raises(UsageError, match="order") as refusal:
            repo.add_fields(data, rows=rows, replace=replace)
        assert "replace" not in str(refusal.value)
    assert repo.add_fields(part[["id", "p"]], rows=part.index, replace=replace).read(rows)["p"].tolist() == rows


def test_a_sorted_frame_is_joined_by_ids_that_count_the_rows(repo):
    data = table(0, 20).assign(p=np.arange(20) * 2).sort_values("v")[["id", "p"]]
    assert column(repo.add_fields(data), "p") == list(range(0, 40, 2))


def test_a_series_gives_the_field_its_name(repo):
    series = table(0, 20).sort_values("v").set_index("id")["v"].rename("p")
    assert column(repo.add_fields(series), "p") == table(0, 20)["v"].tolist()


def test_codes_do_not_replace_their_categories(repo):
    batches = ({"_row": batch["_row"], "label": batch["label"]} for batch in repo.loader(return_rows=True))
    with pytest.raises(SourceError, match="look like their codes"):
        repo.add_fields(batches, replace=True)


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_grown_table_without_ids_adds_its_new_rows(append, in_batches):
    for stop in (20, 100, 100, 110):
        data = table(0, stop)[["v"]]
        repo = append((data[at : at + 7] for at in range(0, stop, 7)) if in_batches else data)
        assert column(repo, "v") == data["v"].tolist()
    assert len(append(data, force=True)) == 220


@pytest.mark.parametrize("names", [(None,) * 4, ("1.csv", "2.csv", "3.csv", "3.csv")])
def test_stored_ids_in_another_order_are_not_stored_twice(append, names):
    for name, stop in zip(names, (20, 30, 30, 35)):
        repo = append(table(0, stop).sort_values("v"), name)
        assert sorted(column(repo, "id")) == list(range(stop))
    assert not repo.verify(sources=True)


def test_a_stored_id_with_other_values_is_a_new_row(repo, append):
    assert len(append(table(0, 5).assign(v=7.0))) == 25


def test_a_stored_batch_is_known_with_a_field_that_was_added_since(append):
    data = table(0, 20)[["v"]]
    append(data).add_fields({"p": np.arange(20.0)})
    assert len(append(data.assign(p=np.arange(20.0)))) == 20


@pytest.mark.parametrize("names", [(None, None), ("1.csv", "2.csv")])
def test_added_fields_are_filled_in_after_an_append(append, names):
    def values(rows):
        return {"class": np.arange(rows) % 3, "flag": np.arange(rows) > 4, "wide": np.ones((rows, 2), "float32")}

    append(table(0, 20), names[0]).add_fields(values(20)).erase(rows=[2])
    repo = append(table(20, 30), names[1])
    assert np.isnan(repo.read([20, 29])["class"]).all()
    with pytest.raises(UsageError, match="other values, as in row 0"):
        repo.add_fields({"class": np.arange(30) + 1})
    repo = repo.add_fields(values(30))
    for name, expected in values(30).items():
        assert column(repo, name) == np.delete(expected, 2, axis=0).tolist()


def test_a_growing_file_may_have_the_labels_that_were_filled_in(append):
    repo = append(table(0, 20).assign(label=lambda each: each["label"].where(each["id"] < 15)), "t.csv")
    with pytest.raises(SourceError, match="add-fields"):
        append(table(0, 25), "t.csv")
    repo.add_fields(table(0, 20)[["id", "label"]])
    for stop in (20, 25, 30):
        assert column(append(table(0, stop), "t.csv"), "label") == table(0, stop)["label"].tolist()


def test_a_repository_that_lacks_added_integers_joins_with_missing_values(repo, tmp_path):
    sources = [repo.add_fields({"class": np.arange(20)}).path, zl.write(table(20, 22), tmp_path / "other").path]
    with pytest.raises(SourceError, match="join both in a new place"):
        zl.ingest(sources[1], sources[0], append=True)
    np.testing.assert_array_equal(
        np.sort(column(zl.ingest(sources, tmp_path / "both"), "class")), [*range(20), np.nan, np.nan]
    )
