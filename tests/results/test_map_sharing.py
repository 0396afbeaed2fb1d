"""``map`` on several ranks, beside other jobs and writers, and after kills."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import zarrloader as zl
from tests.results.map_processes import model, side_by_side
from tests.support import flip, our_threads
from zarrloader.results.mapping import sharing
from zarrloader.storage import open_storage

X = np.random.default_rng(0).standard_normal((1200, 6)).astype("f4")
#: The first rows of the batches of 20.
BATCHES = list(range(0, len(X), 20))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return zl.write({"x": X}, tmp_path_factory.mktemp("map") / "repo").path


@pytest.fixture
def repo(original, tmp_path):
    return zl.open(shutil.copytree(original, tmp_path / "repo"))


def is_done(path, scale=2, version=2):
    repo = zl.open(path)
    np.testing.assert_array_equal(repo.read(slice(None), "y")["y"], model(X, scale))
    assert repo.manifest().version == version
    assert not open_storage(path).list("_staging")
    return True


class Model:
    """Remembers the first row of each batch, and calls ``at[n]`` before the batch with that count."""

    def __init__(self, scale=2, at=None, of=model):
        self.scale, self.at, self.of, self.batches = scale, at or {}, of, []

    def __call__(self, batch):
        self.at.get(len(self.batches), lambda: None)()
        self.batches.append(int(batch["_row"][0]))
        return {"y": self.of(batch["x"], self.scale)}

    def over(self, repo, batch_size=20, **options):
        return repo.map(self, batch_size=batch_size, return_rows=True, **options)


def raising(kind):
    def stop():
        raise kind

    return stop


def interrupted(repo, after, kind=KeyboardInterrupt, **options):
    with pytest.raises(kind):
        Model(at={after: raising(kind)}, **options).over(repo)


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(call) for call in calls]


def ranks(count, **settings):
    return [{"ranks": [rank, count], "together": count, **settings} for rank in range(count)]


@pytest.mark.parametrize("place", ["local", "gcs"], indirect=True)
def test_three_ranks_share_the_work_and_commit_one_version(place, tmp_path):
    zl.write({"x": X}, place)
    first, again = side_by_side(place, tmp_path, ranks(3), ranks(3))
    assert is_done(place)
    for outcome in (*first, *again):
        assert (outcome["version"], outcome["sum"]) == (2, float(model(X).sum()))
    for rank, outcome in enumerate(first):
        assert set(BATCHES[20 * rank : 20 * rank + 20]) <= set(outcome["batches"])
    # Two ranks compute the first batch too, and the one that commits checks three batches of each other.
    assert sum(len(outcome["batches"]) for outcome in first) <= 60 + 2 + 6
    assert max(len(outcome["batches"]) for outcome in again) == 3


def test_killed_ranks_resume_on_another_world_size_and_only_with_their_model(repo, tmp_path):
    killed, (other,), resumed = side_by_side(repo.path, tmp_path, ranks(3, dies_at=16), [{"scale": 3}], ranks(2))
    assert [outcome["code"] for outcome in killed] == [-signal.SIGKILL] * 3
    assert "replace=True" in other["error"]
    assert is_done(repo.path)
    assert [outcome["version"] for outcome in resumed] == [2, 2]
    assert sum(len(outcome["batches"]) for outcome in resumed) <= 14 + 2 + 10


def test_the_other_ranks_finish_the_share_of_a_killed_one(repo, tmp_path):
    calls = ranks(3, patience=0.5)
    calls[0]["dies_at"] = 5
    ((killed, *others),) = side_by_side(repo.path, tmp_path, calls)
    assert killed["code"] == -signal.SIGKILL
    assert [outcome["version"] for outcome in others] == [2, 2]
    np.testing.assert_array_equal(zl.open(repo.path).read(slice(None), "y")["y"], model(X))


def test_a_kill_at_any_stage_leaves_all_or_nothing(original, tmp_path):
    writes = [("replace", name) for name in ("holder.json", r"/600-\d+.part", "/y/c/0/0", r"repo \d/zarr.json")]
    writes += [("unlink", name) for name in ("journal.json", r"/600-\d+.part", "call.json")]
    paths = [str(shutil.copytree(original, tmp_path / f"repo {number}")) for number in range(len(writes))]
    (killed,) = side_by_side("", tmp_path, [{"path": path, "dies_at_write": n} for path, n in zip(paths, writes)])
    assert {outcome["code"] for outcome in killed} == {-signal.SIGKILL}
    assert ["y" in zl.open(path).fields for path in paths] == [False] * 4 + [True] * 3
    for path in paths:
        repo = Model().over(zl.open(path))
        np.testing.assert_array_equal(repo.read(slice(None), "y")["y"], model(X))
        assert (repo.manifest().version, repo.verify()) == (2, [])
        assert not list(Path(path).glob("_staging/results/*/*"))


def test_a_rank_that_calls_alone_does_everything_in_store_order(repo, monkeypatch, caplog):
    monkeypatch.setattr(sharing, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    (alone := Model()).over(repo)
    assert alone.batches == BATCHES
    assert "world_size=1" in caplog.text
    assert "y" in (late := Model()).over(repo, rank=2).fields
    assert len(late.batches) == 3
    assert is_done(repo.path)


def test_ranks_with_missing_results_or_replace_do_not_start_again(repo):
    def with_gaps(x, scale):
        return np.where(x[:, :1] > 1, np.float32("nan"), x * scale)

    for scale, version in ((2, 2), (3, 3), (3, 3)):
        barrier = threading.Barrier(3)
        models = [Model(scale, {1: barrier.wait}, with_gaps) for _ in range(3)]
        calls = (lambda r=r: models[r].over(repo, rank=r, world_size=3, replace=True) for r in range(3))  # noqa: B023
        assert [call.result().manifest().version for call in at_once(*calls)] == [version] * 3
        assert sum(len(each.batches) for each in models) < 80


def agreeing_at_the_ends(x, scale):
    """The results of any two such functions differ in only a single row."""
    return np.where(x == X[333], model(x, scale), model(x))


@pytest.mark.parametrize("world_size, of", [(1, agreeing_at_the_ends), (2, model)])
def test_trials_at_the_same_moment_never_mix(repo, world_size, of):
    barrier = threading.Barrier(2 * world_size)
    calls = [
        lambda s=scale, r=rank: Model(s, {10: barrier.wait}, of).over(repo, rank=r, world_size=world_size)
        for scale in (3, 4)
        for rank in range(world_size)
    ]
    outcomes = at_once(*calls)
    won = [outcome.exception() is None for outcome in outcomes]
    assert won in ([True] * world_size + [False] * world_size, [False] * world_size + [True] * world_size)
    assert all("replace=True" in str(outcome.exception()) for outcome in outcomes if outcome.exception())
    now = zl.open(repo.path)
    np.testing.assert_array_equal(now.read(slice(None), "y")["y"], of(X, 3 if won[0] else 4))
    assert now.manifest().version == 2


def test_a_call_resumes_with_another_batch_size_after_an_append_and_a_new_field(tmp_path):
    repo = zl.write({"x": X[:1000]}, tmp_path / "repo")
    interrupted(repo, 40, MemoryError)
    zl.write({"x": X[1000:]}, repo.path, append=True).add_fields({"z": np.arange(len(X))})
    (resumed := Model()).over(zl.open(repo.path), batch_size=50)
    assert resumed.batches == [0, 750, 350][: len(resumed.batches) - 8] + list(range(800, 1200, 50))
    assert is_done(repo.path, version=4)


def test_a_call_resumes_in_a_bucket(emulator):
    repo = zl.write({"x": X}, "gs://bucket/mapped")
    interrupted(repo, 50)
    (resumed := Model()).over(repo)
    assert resumed.batches == [0, 980, 480, *BATCHES[50:]]
    assert is_done(repo.path)


def test_another_model_needs_replace_after_an_interruption_and_not_after_an_error(repo):
    interrupted(repo, 30)
    with pytest.raises(zl.ZarrloaderError, match=r"interrupted map.*'y'.*replace=True"):
        Model(3).over(repo)
    assert is_done(Model(3).over(repo, replace=True).path, 3)
    with pytest.raises(ZeroDivisionError):
        Model(4, {30: raising(ZeroDivisionError)}).over(repo, replace=True)
    assert is_done(Model(5).over(repo, replace=True).path, 5, version=3)
    with pytest.raises(ZeroDivisionError):
        repo.map(lambda batch: {"z": batch["x"] if batch["x"][0, 0] != X[512, 0] else 1 / 0})
    assert "z" in repo.map(lambda batch: {"z": batch["x"] + 1}).fields
    assert not our_threads()


def test_models_that_agree_on_most_batches_are_told_apart(repo):
    def rare(x, scale):
        return np.isin(x[:, 0], X[[130, 131][: scale - 1], 0])

    interrupted(repo, 50, of=rare)
    with pytest.raises(zl.ZarrloaderError, match="interrupted map"):
        Model(3, of=rare).over(repo)
    repo = Model(2, of=rare).over(repo)
    with pytest.raises(zl.ZarrloaderError, match="as in row 131"):
        Model(3, of=rare).over(repo)


def test_results_from_before_a_correction_of_the_inputs_are_not_used(repo):
    interrupted(repo, 50)
    corrected = repo.add_fields({"x": np.zeros((1, 6), "f4")}, rows=[333], replace=True)
    assert not Model().over(corrected).read([333])["y"].any()
    with pytest.raises(zl.ZarrloaderError, match="as in row 333"):
        Model().over(corrected.add_fields({"x": X[[333]]}, rows=[333], replace=True))


def test_a_damaged_part_is_computed_again(repo):
    interrupted(repo, 50)
    (first,), (second,) = (Path(repo.path).glob(f"_staging/results/*/{start}-*.part") for start in (120, 240))
    flip(first, -20)
    second.write_bytes(b"")
    (resumed := Model()).over(repo)
    assert {120, 240} <= set(resumed.batches)
    assert len(resumed.batches) <= 10 + 6 + 3
    assert is_done(repo.path)


def test_other_writers_go_on_beside_a_running_call_and_leave_its_work(repo):
    def write():
        zl.write({"x": X[:5]}, repo.path, append=True, force=True).add_fields({"z": np.arange(1205)})

    mapped = (running := Model(at={30: write})).over(repo)
    assert running.batches == BATCHES
    np.testing.assert_array_equal(mapped.read(slice(None), "y")["y"], np.vstack([model(X), np.full((5, 6), np.nan)]))


def holding(path, row):
    return [file for file in Path(path).rglob("*") if file.is_file() and model(X[row]).tobytes() in file.read_bytes()]


def test_erase_reaches_unfinished_results_and_only_ours(repo):
    interrupted(repo, 30)
    (part,) = holding(repo.path, 7)
    theirs = [part.with_name("notes.txt"), part.parents[1] / "mine" / part.name]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    repo.erase(rows=[7])
    assert sorted(file for file in Path(repo.path, "_staging").rglob("*") if file.is_file()) == sorted(theirs)
    np.testing.assert_array_equal(Model().over(repo).read(slice(8, None), "y")["y"], model(X[8:]))
    assert all(file.exists() for file in theirs)


def test_erase_stops_a_running_call(repo):
    with pytest.raises(zl.ZarrloaderError, match="erased"):
        Model(at={30: lambda: zl.open(repo.path).erase(rows=[7, 610])}).over(repo)
    assert not Path(repo.path, "_staging").exists()


def test_an_overwrite_takes_unfinished_results_with_it(repo):
    interrupted(repo, 30)
    zl.write({"x": X[::-1]}, repo.path, overwrite=True)
    assert not Path(repo.path, "_staging").exists()


def test_nothing_is_written_through_a_link(repo, tmp_path):
    (tmp_path / "mine").mkdir()
    Path(repo.path, "_staging").symlink_to(tmp_path / "mine")
    with pytest.raises(zl.ZarrloaderError, match="is a link"):
        Model().over(repo)
    assert not list((tmp_path / "mine").iterdir())
