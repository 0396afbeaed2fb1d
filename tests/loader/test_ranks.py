"""How a loader finds its rank and world size."""

import copy
import os
import pickle

from tests.support import run
from zarrloader.loader.ranks import RankChoice, Ranks, detect, running_trainers


def test_horovods_variables_outrank_those_of_the_job_around_it(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2", "RANK": "0", "WORLD_SIZE": "1"})
    assert detect()[:2] == (1, 2)


def test_a_trainer_outranks_variables_but_not_arguments(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "3", "WORLD_SIZE": "4"})
    monkeypatch.setitem(running_trainers, "test", lambda: Ranks(0, 1))
    assert RankChoice(None, None).resolve()[:2] == (0, 1)
    assert RankChoice(1, 2).resolve()[:2] == (1, 2)


def test_a_copy_forgets_the_ranks_that_a_framework_gave():
    choice = RankChoice(None, None)
    choice.follow(Ranks(1, 2, "a sharding"))
    assert copy.deepcopy(choice).resolve() == Ranks(0, 1)


def test_a_pickled_loader_takes_the_rank_of_the_process_that_loads_it(built, tmp_path, monkeypatch):
    with monkeypatch.context() as in_a_rank:
        in_a_rank.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "4"})
        (tmp_path / "loader").write_bytes(pickle.dumps(built[0].loader("train", 10)))
    code = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))))"
    assert run("-c", code, tmp_path / "loader").stdout.split() == ["96"]
