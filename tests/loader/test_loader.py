"""The basic promises of a loader: its rows, its epochs and its states."""

import gc
import itertools
import json
import pickle
import signal
import threading
import time
import weakref

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import zarrloader as zl
from tests.support import our_threads, rows_of, run, same_bits, small_ingest, write_parts
from zarrloader.store.reader import ArrayReader


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    """A repository with the splits "1", "2", ..., each of that many rows, over several windows."""
    folder, sizes = tmp_path_factory.mktemp("sized"), [1, 2, 7, 24, 61, 120, 257]
    size = np.random.default_rng(0).permutation(np.repeat(sizes, sizes))
    np.savez(folder / "a.npz", x=np.arange(len(size) * 32.0).reshape(-1, 32), size=size, kind=size.cumsum() % 3)
    repo = small_ingest(folder / "a.npz", folder / "repo")
    return repo, repo.split(by="size", window="9KB", lanes=24, epochs=1)


def steps_of(loaders, stop=None):
    """Each step's rows, in the order of their positions, after checking what every rank must do alike."""
    passes = [list(itertools.islice(loader, stop)) for loader in loaders]
    assert len({len(batches) for batches in passes}) == 1
    for batch in itertools.chain(*passes):
        valid = batch.get("_valid", np.ones(len(batch["x"]), bool))
        assert len(valid) and (batch["x"][valid, 0] == 32 * batch["_row"][valid]).all() and not batch["x"][~valid].any()
    return [[row for row in rows_of(step) if row >= 0] for step in zip(*passes)], passes


splits = st.sampled_from([1, 2, 7, 24, 61, 120, 257])
lasts = st.sampled_from(["keep", "drop", "pad"])


@pytest.mark.filterwarnings("ignore:.*leaves no batch")
@pytest.mark.filterwarnings("ignore:.*do not divide")
@given(splits, st.integers(1, 40), st.integers(1, 8), lasts, st.booleans())
def test_every_step_holds_the_same_rows_on_any_world_size(sized, rows, batch_size, world, last, shuffle):
    repo, manifest = sized
    options = {"last": last, "shuffle": shuffle, "return_rows": True, "world_size": world}
    loaders = [repo.loader(str(rows), batch_size, rank=rank, **options) for rank in range(world)]
    if last == "keep" and rows < world:
        with pytest.raises(zl.ZarrloaderError, match='last="pad"'):
            list(loaders[0])
        return
    for epoch in range(2):
        order = (manifest.order(str(rows), epoch) if shuffle else manifest.rows(str(rows))).tolist()
        expected = [order[i : i + batch_size * world] for i in range(0, rows, batch_size * world)]
        if last == "drop" and rows % (batch_size * world):
            expected.pop()
        if last == "keep" and len(expected[-1]) < world:
            expected[-2:] = [expected[-2] + expected[-1]]
        announced = [[batch.tolist() for batch in loader.sampler] for loader in loaders]
        steps, passes = steps_of(loaders)
        assert list(map(sorted, steps)) == list(map(sorted, expected)) and len(steps) == len(loaders[0])
        assert announced == [[batch["_row"].tolist() for batch in batches] for batches in passes]
        assert last == "keep" or all(len(batch["x"]) == batch_size for batch in itertools.chain(*passes))


@pytest.mark.filterwarnings("ignore:.*do not divide")
@given(splits, st.data(), st.sampled_from([None, "kind"]))
def test_resuming_anywhere_on_any_world_size_gives_each_row_once(sized, rows, data, balance):
    repo, options = sized[0], {"last": "pad", "return_rows": True, "balance": balance, "seed": 3}
    reference = repo.loader(str(rows), 50, **options)
    reference.set_epoch(4)
    expected, seen, state = steps_of([reference])[0], [], None
    for stop in (data.draw(st.integers(0, 9)), data.draw(st.integers(0, 9)), None):
        world, batch_size = data.draw(st.integers(1, 8)), data.draw(st.integers(1, 12))
        options["seed"] = None if state else 3
        loaders = [repo.loader(str(rows), batch_size, rank=r, world_size=world, **options) for r in range(world)]
        for loader in loaders:
            loader.load_state_dict(json.loads(state)) if state else None
            loader.set_epoch(4)
        seen += itertools.chain(*steps_of(loaders, stop)[0])
        (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
        assert len(state) < 1024
        if json.loads(state)["epoch"] == 5:
            break
        assert sorted(seen) == sorted(list(itertools.chain(*expected))[: json.loads(state)["position"]])
    assert sorted(seen) == sorted(itertools.chain(*expected))


@pytest.mark.parametrize("memory", ["100KB", None])
@pytest.mark.parametrize("batch_size", [1, 64, 700])
def test_batches_are_the_sources_bits_and_belong_to_the_caller(built, monkeypatch, memory, batch_size):
    repo, arrays = built
    monkeypatch.setattr("zarrloader.batches.memory._SMALL", 1)
    loader = repo.loader("train", batch_size, return_rows=True, threads=3, memory=memory)
    kept = [batch for _ in range(2) for number, batch in enumerate(loader) if number % 7 == 0]
    assert set(kept[0]) == {"x", "label", "patient", "counts", "_row"}
    for batch in kept:
        for name in ("x", "counts", "patient"):
            same_bits(batch[name], arrays[name][batch["_row"]])
        same_bits(batch["label"], batch["_row"] // 200)
        assert all(values.flags.writeable and values.flags.c_contiguous for values in batch.values())


def test_sparse_batches_text_and_padding(built):
    repo, arrays = built
    *_, batch = repo.loader("test", 100, fields=["counts", "name"], sparse=True, last="pad", return_rows=True)
    rows = repo.manifest().rows("test")[200:]
    assert isinstance(batch["counts"], scipy.sparse.csr_array) and batch["counts"].shape == (100, 200)
    batch["counts"].check_format()
    same_bits(batch["counts"].toarray()[:40], arrays["counts"][rows])
    assert batch["name"].tolist() == [*arrays["name"][rows], *[None] * 60] and batch["_valid"].sum() == 40


def test_the_order_differs_by_epoch_and_seed_but_not_by_process(built):
    repo = built[0]
    loader = repo.loader("train", return_rows=True)
    orders = [rows_of(loader), rows_of(loader), rows_of(repo.loader("train", return_rows=True, seed=1))]
    assert len(set(map(tuple, orders))) == 3 and loader.epoch == 2
    batches = f"zl.open({repo.path!r}).loader(return_rows=True)"
    code = f"import zarrloader as zl; print([row for batch in {batches} for row in batch['_row'].tolist()])"
    assert json.loads(run("-c", code).stdout) == orders[0]
    assert rows_of(pickle.loads(pickle.dumps(loader))) == repo.manifest().order("train", 2).tolist()


def test_peeks_restarts_and_loaded_states(built):
    repo = built[0]
    loader, order = repo.loader("train", 100, return_rows=True), repo.manifest().order("train", 0).tolist()
    next(iter(loader))
    assert rows_of(loader) == order
    assert loader.state_dict()["epoch"] == 1
    loader.load_state_dict(loader.state_dict(consumed=3))
    next(iter(loader))
    loader.set_epoch(0)
    assert rows_of(loader) == order[300:] and len(rows_of(loader)) == 960
    with pytest.warns(zl.ZarrloaderWarning, match="keeps being restarted"):
        for _ in range(4):
            next(iter(loader))


def test_a_state_from_elsewhere_is_refused(repo, tmp_path, capsys):
    loader = repo.loader("train", return_rows=True)
    state, order = loader.state_dict(consumed=1), rows_of(loader)
    repo.manifest().exclude(rows=order[:5])
    write_parts(tmp_path / "raw", first=1)
    other = zl.ingest(tmp_path / "raw", tmp_path / "other")
    other.split({"train": 0.8, "test": 0.2})
    for wrong, message in (
        (other.loader("train"), "other data"),
        (repo.loader("test"), "split='train'"),
        (repo.loader("train", balance="label"), "balance"),
        (repo.loader("train", manifest="default@3"), "manifest='default@2'"),
    ):
        with pytest.raises(zl.ZarrloaderError, match=message):
            wrong.load_state_dict(state)
    for damaged in ({}, state | {"position": 10**6}, state | {"format": 4}, None):
        with pytest.raises(zl.ZarrloaderError):
            loader.load_state_dict(damaged)
    latest = repo.loader("train", return_rows=True)
    latest.load_state_dict(state)
    assert rows_of(latest) == order[256:] and "Resuming on default@2" in capsys.readouterr().err


def test_resuming_reads_only_what_is_left(built, monkeypatch):
    chunks, original = [], ArrayReader.plan
    monkeypatch.setattr(ArrayReader, "plan", lambda reader, wanted: chunks.append(wanted) or original(reader, wanted))
    repo = zl.open(built[0].path)
    with repo.loader("train", 8, fields="x") as loader:
        loader.load_state_dict(loader.state_dict(consumed=115))
        assert len(list(loader)) == 5
    left = repo.manifest().order("train", 0)[920:] // repo.info()["chunk_rows"]
    assert chunks[0].tolist() == sorted(set(left.tolist()))


def test_ranks_are_detected_when_iteration_starts(built, monkeypatch, capsys):
    repo = built[0]
    loader = repo.loader("train", 60, return_rows=True)
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert rows_of(loader) == repo.manifest().order("train", 0)[1::2].tolist() and len(list(loader)) == len(loader) == 8
    assert capsys.readouterr().err.count("world_size=1") == 1
    assert len(repo.loader("train", 60, world_size=1)) == 16
    with pytest.warns(zl.ZarrloaderWarning, match="--lanes 3"):
        list(repo.loader("train", rank=0, world_size=3))


def test_a_transform_keeps_the_order_and_its_errors_arrive_in_turn(built):
    repo = built[0]
    order = repo.manifest().order("train", 0).tolist()

    def transform(batch):
        time.sleep(batch["_row"][0] % 3 / 500)
        if order[500] in batch["_row"]:
            raise ZeroDivisionError("mine")
        return batch | {"thread": threading.current_thread().name}

    seen = []
    with pytest.raises(ZeroDivisionError, match="mine"):
        seen.extend(repo.loader("train", 50, return_rows=True, transform=transform, threads=4))
    assert rows_of(seen) == order[:500] and seen[0]["thread"] == "zarrloader"


def test_no_thread_is_left_behind(built):
    gc.collect()
    for thread in our_threads():
        thread.join()
    loader = built[0].loader("train", 4)
    for _ in loader:
        break
    assert not our_threads()
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            signal.raise_signal(signal.SIGINT)
    assert not our_threads()
    list(loader)
    loader.close()
    assert not our_threads()
    list(loader)
    del loader
    assert not our_threads()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "trian"}, "Did you mean 'train'"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"memory": "plenty"}, "not a size"),
        ({"io": "drect"}, "Did you mean 'direct'"),
        ({"fields": []}, "batches would be empty"),
        ({"last": "padd"}, "Did you mean 'pad'"),
        ({"rank": 2, "world_size": 2}, "Ranks count from 0"),
        ({"manifest": "default@9"}, "versions of default are 1 to 2"),
        ({"balance": "label", "shuffle": False}, "cannot go with"),
    ],
)
def test_wrong_arguments(built, options, message):
    with pytest.raises(zl.ZarrloaderError, match=message):
        built[0].loader(**options)


def test_a_loader_that_its_own_transform_refers_to_is_freed(built):
    class Owner:
        def transform(self, batch):
            return batch

    owner = Owner()
    owner.loader = built[0].loader("train", transform=owner.transform)
    list(owner.loader)
    alive = weakref.ref(owner.loader)
    del owner
    for thread in our_threads():
        thread.join()
    gc.collect()
    assert alive() is None
