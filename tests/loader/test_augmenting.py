"""sample_transform, augment and worker processes."""

import itertools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import zarrloader as zl
from tests.support import PROJECT, rows_of
from tests.support.uneven import encoded, picture

pytestmark = pytest.mark.filterwarnings("ignore::zarrloader.ZarrloaderWarning")


def noisy(repo, batch_size=16, **options):
    def add_noise(sample, rng):
        return sample | {"noise": rng.random()}

    return repo.loader("train", batch_size, fields="x", return_rows=True, sample_transform=add_noise, **options)


def noise_by_row(*passes):
    return {row: noise for batch in itertools.chain(*passes) for row, noise in zip(batch["_row"], batch["noise"])}


def test_a_rows_augmentation_depends_on_seed_and_epoch_alone(built):
    repo = built[0]
    loader = noisy(repo)
    first, second = noise_by_row(loader), noise_by_row(loader)
    reseeded = noise_by_row(noisy(repo, seed=5))
    assert len({*first.values(), *second.values(), *reseeded.values()}) == 3 * 960
    assert noise_by_row(*(noisy(repo, 7, rank=rank, world_size=3, threads=rank + 1) for rank in range(3))) == first
    with noisy(repo, processes=2) as elsewhere:
        assert [noise_by_row(elsewhere), noise_by_row(elsewhere)] == [first, second]

    head, resumed = (
        list(itertools.islice(loader := noisy(repo), 9)),
        [noisy(repo, rank=r, world_size=2) for r in (0, 1)],
    )
    for each in resumed:
        each.load_state_dict(loader.state_dict())
    assert noise_by_row(head, *resumed) == first


def test_in_store_order_too(built):
    loader = noisy(built[0], shuffle=False)
    first = noise_by_row(loader)
    assert first == noise_by_row(*(noisy(built[0], shuffle=False, rank=rank, world_size=2) for rank in (0, 1)))
    assert not set(first.values()) & set(noise_by_row(loader).values())


def test_augment_follows_transform_and_resumes(built):
    def make(rank):
        functions = {"transform": lambda batch: len(batch["x"]), "augment": lambda rows, rng: rows + rng.random()}
        return built[0].loader("train", 48, rank=rank, world_size=2, **functions)

    loader = make(0)
    first, second, other = list(loader), list(loader), list(make(1))
    assert len({*first, *second, *other}) == 30 and set(map(int, first)) == {48}
    head, resumed = list(itertools.islice(loader := make(0), 4)), make(0)
    resumed.load_state_dict(loader.state_dict())
    assert head + list(resumed) == first


def test_crops_stack_and_tokens_are_padded(tmp_path):
    data = {"image": [encoded(picture(n)) for n in range(5)], "text": ["a" * n for n in range(1, 6)]}
    repo = zl.write(data, tmp_path / "r", dtype={"text": "text"})
    (batch,) = repo.loader(shuffle=False, sample_transform=lambda sample, rng: {"image": sample["image"][:8, :8]})
    np.testing.assert_array_equal(batch["image"], [picture(n)[:8, :8] for n in range(5)])
    tokenised = repo.loader(
        fields="text", shuffle=False, batch_size=4, sample_transform=lambda s, rng: {"ids": list(s["text"].encode())}
    )
    assert [(each["ids"].shape, each["ids_length"].tolist()) for each in tokenised] == [
        ((4, 4), [1, 2, 3, 4]),
        ((1, 5), [5]),
    ]


def workers():
    return [child for child in psutil.Process().children() if "LokyProcess" in " ".join(child.cmdline())]


def test_processes_pass_errors_on_at_their_batch_and_end_with_the_loader(built):
    class Odd(Exception):
        pass

    def fail_late(sample, rng):
        if sample["_row"] == bad_row:
            raise Odd("this row")
        return sample | {"pid": os.getpid()}

    bad_row, before = built[0].manifest().order("train")[500], workers()
    with built[0].loader("train", 16, return_rows=True, sample_transform=fail_late, processes=2) as loader:
        batches = []
        with pytest.raises(Odd, match="this row"):
            batches.extend(loader)
        assert len(rows_of(batches)) == 496 and os.getpid() not in batches[0]["pid"] and workers() != before
    assert workers() == before


def test_a_killed_process_is_an_error_and_the_next_pass_works(built, tmp_path):
    def die_once(batch):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    with built[0].loader("train", 64, transform=die_once, processes=2, return_rows=True) as loader:
        with pytest.raises(zl.ZarrloaderError, match="worker processes died"):
            list(loader)
        assert len(rows_of(loader)) == 960


def test_a_function_that_cannot_be_sent_is_named(built):
    lock = threading.Lock()
    with pytest.raises(zl.ZarrloaderError, match="cannot be sent"):
        list(built[0].loader("train", transform=lambda batch: lock and batch, processes=1))


SCRIPT = """
import os, sys, zarrloader as zl
loader = zl.open(sys.argv[1]).loader("train", 8, transform=lambda batch: os.getpid(), processes=2)
print(next(iter(loader)), flush=True)
input()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_nothing_outlives_a_script_without_a_main_guard(built, tmp_path, is_killed):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "train.py", built[0].path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=PROJECT) as script:
        worker = int(script.stdout.readline())
        children = psutil.Process(script.pid).children()
        assert worker in [child.pid for child in children]
        script.kill() if is_killed else script.communicate(b"\n", timeout=60)
    _, alive = psutil.wait_procs(children, timeout=10)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


@pytest.mark.parametrize(("batch_size", "ragged"), [(1, "pad"), (3, "pad"), (3, "flat")])
def test_an_empty_list_of_tokens_leaves_the_batch_integers(tmp_path, batch_size, ragged):
    repo = zl.write({"words": np.arange(3)}, tmp_path / "r")
    tokenise = lambda sample, rng: {"ids": [7] * sample["words"]}  # noqa: E731
    assert {
        batch["ids"].dtype.name for batch in repo.loader("all", batch_size, ragged=ragged, sample_transform=tokenise)
    } == {"int64"}
