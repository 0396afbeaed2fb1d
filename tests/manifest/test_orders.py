"""What the order's algorithm decides in a repository: the manifest's format, and the ranks' shares."""

import json

import numpy as np
import pytest

import zarrloader as zl
from zarrloader.errors import ZarrloaderWarning

ROWS = 1002


@pytest.fixture
def repo(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.arange(ROWS * 4.0).reshape(ROWS, 4))
    return zl.ingest(tmp_path / "rows.npz", tmp_path / "repo")


def reorder(repo, **settings):
    content = json.loads(repo.manifest().export())
    content["order"] |= settings
    return repo.commit(content)


def test_the_algorithm_can_be_changed_and_changed_back(repo):
    first = repo.manifest().order("all").tolist()
    assert reorder(repo, algorithm="spread-1").order("all").tolist() != first
    assert reorder(repo, algorithm="spread-2").order("all").tolist() == first


def test_a_state_does_not_pass_to_the_other_algorithm(repo):
    state = repo.loader("all", 8).state_dict()
    older = reorder(repo, algorithm="spread-1")
    with pytest.raises(zl.ZarrloaderError, match="another order"):
        repo.loader("all", 8, manifest=older).load_state_dict(state)


def test_epochs_in_groups_are_recorded_and_replayed(repo, monkeypatch):
    monkeypatch.setattr("zarrloader.manifest.planner.MOST_SEGMENTS", 128)
    manifest = reorder(repo, block_rows=1, window_blocks=20, lanes=4)
    assert manifest.check() == []
    rows = [row for batch in repo.loader("all", 64, return_rows=True) for row in batch["_row"]]
    assert rows == manifest.order("all").tolist()


@pytest.mark.parametrize(("algorithm", "first_batch"), [("spread-1", [1, 4, 7, 10]), ("spread-2", [4, 5, 6, 7])])
def test_a_ranks_batches_in_store_order(repo, algorithm, first_batch):
    reorder(repo, algorithm=algorithm, block_rows=5, window_blocks=40)
    loader = repo.loader("all", 4, shuffle=False, rank=1, world_size=3, return_rows=True)
    sampled = [batch.tolist() for batch in loader.sampler]
    assert sampled[0] == first_batch
    assert sampled == [batch["_row"].tolist() for batch in loader]


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_sampler_resumes_with_fewer_rows_than_ranks(repo, shuffle):
    state = repo.loader("all", 8, shuffle=shuffle).state_dict() | {"position": ROWS - 2}
    batches = []
    for rank in range(4):
        loader = repo.loader("all", 8, shuffle=shuffle, rank=rank, world_size=4)
        loader.load_state_dict(state)
        with pytest.warns(ZarrloaderWarning, match='2 rows left for 4 ranks.*2 ranks a batch of zero rows.*last="pad"'):
            (batch,) = loader.sampler
        batches.append(batch.tolist())
    order = repo.manifest().order("all") if shuffle else range(ROWS)
    assert batches == [[order[-2]], [order[-1]], [], []]
