"""Situations in which a loader could wait for ever."""

import os
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

import zarrloader as zl
from tests.support import rows_of

pytestmark = pytest.mark.timeout(60)


def test_a_repository_of_text_alone(tmp_path):
    texts = np.array([f"sentence number {number}" for number in range(3000)])
    np.savez(tmp_path / "a.npz", text=texts)
    repo = zl.ingest(tmp_path / "a.npz", tmp_path / "repo")
    assert repo.fields["text"].kind == "text"
    seen = [text for batch in repo.loader(batch_size=64) for text in batch["text"]]
    assert seen == texts[repo.manifest().order("all")].tolist()


@pytest.mark.parametrize("error", [CancelledError, StopIteration, SystemExit, KeyboardInterrupt, GeneratorExit])
def test_whatever_a_transform_raises_reaches_the_consumer(built, error):
    def transform(batch):
        raise error("mine")

    with pytest.raises(RuntimeError if error is StopIteration else error):
        list(built[0].loader("train", transform=transform))


@pytest.mark.parametrize("allowed", range(5))
def test_threads_that_fail_to_start(built, monkeypatch, allowed):
    started, start = [], threading.Thread.start

    def start_a_few(thread):
        if len(started) >= allowed:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", start_a_few)
    loader = built[0].loader("train", return_rows=True, threads=4, transform=dict)
    if allowed < 3:  # one each to plan, to read and to transform
        with pytest.raises(zl.ZarrloaderError, match="cannot start a thread.*ulimit"):
            list(loader)
        monkeypatch.undo()
    assert rows_of(loader) == built[0].manifest().order("train").tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("memory", ["100KB", None])
def test_a_forked_child_goes_on_with_its_parents_iterator(built, memory):
    repo = built[0]
    order = repo.manifest().order("train").tolist()
    batches = iter(repo.loader("train", 7, return_rows=True, memory=memory))
    next(batches)
    child = os.fork()
    if not child:
        try:
            os._exit(0 if rows_of(batches) == order[7:] else 1)
        finally:
            os._exit(2)
    assert rows_of(batches) == order[7:]
    assert os.waitpid(child, 0)[1] == 0
