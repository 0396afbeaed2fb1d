"""Where sequences end: at groups, ids, files and breaks in time."""

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from tests.loader.guarantees import epoch_of

HOUR = np.datetime64("2020-01-01T00")


def first_rows(repo, split=None, sequence=3, **options):
    return epoch_of(repo.loader(split, sequence=sequence, shuffle=False, return_rows=True, **options))


def within(*stretches, sequence=3):
    """The first rows of the sequences in stretches of so many rows, end to end."""
    starts = np.cumsum([0, *stretches])
    return [row for start, stop in zip(starts, starts[1:]) for row in range(start, stop - sequence + 1)]


def timed(tmp_path, times, **fields):
    return zl.write({"x": np.arange(len(times)), "time": np.asarray(times), **fields}, tmp_path / "r")


@pytest.mark.parametrize("rule", [{"group": "station"}, {"key": "station"}, {"group": ["site", "number"]}])
def test_a_sequence_stays_in_the_manifests_group(tmp_path, rule):
    station = np.arange(200) // 10
    repo = zl.write({"station": station, "site": station // 4, "number": station % 4}, tmp_path / "r")
    train = repo.split({"train": 0.7, "test": 0.3}, **rule).rows("train")
    assert first_rows(repo, "train") == [row for row in train if row % 10 < 8]
    assert first_rows(repo, "train", series=False) == [row for row in train if {row + 1, row + 2} <= set(train)]


def test_several_fields_make_a_series_together(tmp_path):
    rows = np.arange(24)
    repo = zl.write({"x": rows, "day": rows // 12, "sensor": rows % 2, "run": rows // 8}, tmp_path / "r")
    assert first_rows(repo, series=["day", "run"]) == within(8, 4, 4, 8)
    (batch,) = repo.loader(sequence=6, series=("day", "sensor"), shuffle=False)
    assert batch["x"].tolist() == [list(range(first, first + 12, 2)) for first in (0, 1, 12, 13)]


@pytest.fixture
def runs(tmp_path):
    for number, rows in enumerate((5, 7, 6)):
        (tmp_path / "data").mkdir(exist_ok=True)
        np.save(tmp_path / f"data/run_{number}.npy", np.zeros((rows, 2)))
    return tmp_path / "data"


def test_files_with_no_time_group_or_id_are_refused(runs, tmp_path):
    repo = zl.ingest(runs, tmp_path / "r")
    for make in (repo.loader, repo.dataset):
        with pytest.raises(zl.ZarrloaderError, match=r'3 files.*series="source_file".*series=False'):
            make(sequence=3, gaps=True)
    assert first_rows(repo, series="source_file") == within(5, 7, 6)
    assert first_rows(repo, series=False) == within(18)
    assert first_rows(repo, sequence=1) == list(range(18))


def test_only_the_files_of_the_split_count(runs, tmp_path):
    repo = zl.ingest(runs, tmp_path / "r")
    repo.split(holdout="source_file=run_1.npy")
    assert first_rows(repo, "test") == [5, 6, 7, 8, 9]


def test_all_that_was_written_is_one_file(tmp_path):
    zl.write({"x": np.arange(5)}, tmp_path / "r")
    assert first_rows(zl.write({"x": np.arange(5, 9)}, tmp_path / "r", append=True)) == within(9)


def test_a_placeholder_is_an_id_unless_it_counts_parts(runs, tmp_path):
    assert first_rows(zl.ingest(runs, tmp_path / "a", fields={"x": "run_{trial}.npy"})) == within(5, 7, 6)
    with pytest.raises(zl.ZarrloaderError, match="3 files"):
        first_rows(zl.ingest(runs, tmp_path / "b", fields={"x": "run_{part}.npy"}))


def test_a_partition_is_an_id(tmp_path):
    for name in ("station=a/year=2019", "station=a/year=2020", "station=b/year=2019"):
        (tmp_path / "data" / name).mkdir(parents=True)
        pd.DataFrame({"value": np.arange(4) / 2}).to_csv(tmp_path / "data" / name / "part.csv", index=False)
    assert first_rows(zl.ingest(tmp_path / "data", tmp_path / "r")) == within(8, 4)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (np.arange(12) // 4, within(4, 4, 4)),
        (np.arange(12) % 3, list(range(6))),
        (np.arange(12), within(12)),
        ([1, 1, 2, 1, 3, 3, 3, 2, 1, 1, 2, 2], within(12)),
    ],
    ids=["one after another", "in turns", "of rows", "of something else"],
)
def test_a_column_of_ids_counts_if_it_holds_series(tmp_path, ids, expected):
    pd.DataFrame({"unit_id": ids, "value": np.arange(12) / 2}).to_csv(tmp_path / "t.csv", index=False)
    assert first_rows(zl.ingest(tmp_path / "t.csv", tmp_path / "r")) == expected


def test_files_go_on_in_one_another_where_their_times_do(tmp_path):
    (tmp_path / "data").mkdir()
    for name, start in (("a", 0), ("b", 6), ("c", 0)):
        np.savez(tmp_path / f"data/{name}.npz", x=np.zeros((6, 2)), time=HOUR + start + np.arange(6))
    assert first_rows(zl.ingest(tmp_path / "data", tmp_path / "r")) == within(12, 6)


@pytest.mark.parametrize("step", ["100ms", "h", "D", "B", "W", "MS", "ME", "BME", "QS", "YE"])
def test_a_regular_step_is_followed_up_to_a_break_or_a_step_back(tmp_path, step):
    times = pd.date_range("2001-01-01", periods=41, freq=step).to_numpy()
    repo = timed(tmp_path, np.concatenate([times[:25], times[26:], times[:9]]))
    assert first_rows(repo) == first_rows(repo, series=False) == within(25, 15, 9)
    assert first_rows(repo, gaps=True) == within(49)


def test_a_weekend_is_a_break_where_other_weekends_have_rows(tmp_path):
    days = np.datetime64("2021-01-04") + np.delete(np.arange(20), [5, 6])
    assert first_rows(timed(tmp_path, days)) == within(5, 13)


def test_a_clock_may_waver(tmp_path):
    milliseconds = 1000 * np.arange(50) + np.random.default_rng(0).integers(-9, 9, 50)
    assert first_rows(timed(tmp_path, milliseconds.astype("M8[ms]"))) == within(50)


def test_a_missing_or_repeated_time_is_a_break(tmp_path):
    times = HOUR + np.array([*range(10), *range(9, 19)])
    times[4] = "NaT"
    assert first_rows(timed(tmp_path, times)) == within(4, 1, 5, 10)


def test_each_series_may_have_a_step_of_its_own(tmp_path):
    hours = [*range(40), *range(0, 60, 6), *range(66, 180, 6)]
    assert first_rows(timed(tmp_path, HOUR + np.array(hours))) == within(40, 10, 19)


def test_series_in_turns_have_breaks_of_their_own(tmp_path):
    hour, station = (np.delete(values, 7) for values in np.divmod(np.arange(16), 2))
    repo = timed(tmp_path, HOUR + hour, station=station)
    assert first_rows(repo, series="station") == [0, 1, 2, 4, 6, 7, 8, 9, 10]
    with pytest.raises(zl.ZarrloaderError, match="the same as in the row before.*series=FIELD"):
        first_rows(repo)


@pytest.mark.parametrize("hours", [np.random.default_rng(0).integers(1, 50, 30).cumsum(), -np.arange(30)])
def test_irregular_times_are_refused(tmp_path, hours):
    repo = timed(tmp_path, HOUR + hours)
    with pytest.raises(zl.ZarrloaderError, match="time.*irregular.*gaps=True"):
        first_rows(repo)
    assert first_rows(repo, gaps=True) == within(30)


def test_breaks_that_leave_no_sample_are_named(tmp_path):
    with pytest.raises(zl.ZarrloaderError, match="has 5 rows.*gaps=True"):
        first_rows(timed(tmp_path, HOUR + np.arange(20) + np.arange(20) // 5), sequence=6)


def test_of_several_fields_of_times_the_regular_one_counts(tmp_path):
    rows = np.arange(20)
    others = {"serviced": HOUR + rows // 7 * 100, "built": HOUR + 0 * rows, "took": (rows**2).astype("m8[s]")}
    assert first_rows(timed(tmp_path, HOUR + rows + rows // 12, **others)) == within(12, 8)


def test_held_out_times_have_no_say(tmp_path):
    repo = timed(tmp_path, HOUR + np.array([*range(0, 20, 2), *range(20, 110)]))
    repo.split({"train": 0.1, "test": 0.9}, ordered=True)
    assert first_rows(repo, "train") == within(10)
    assert first_rows(repo, "test") == list(range(10, 98))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gaps": True}, "need sequence"),
        ({"sequence": 2, "series": True}, "list of names or False"),
        ({"sequence": 2, "series": ["x", "y"]}, "no field 'y'"),
        ({"sequence": 2, "gaps": "1h"}, "True or False"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, options, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        zl.write({"x": np.arange(4)}, tmp_path / "r").loader(**options)
