import copy
import itertools
import json
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import zarrloader as zl
from tests.loader.saved_states import FIXTURE, loader_for
from tests.support import PROJECT, rows_of, same_bits
from zarrloader.adapters.torch_devices import _can_cross_as_csr, _tensor
from zarrloader.adapters.wrappers import source_of
from zarrloader.loader.ranks import Ranks, running_trainers

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def orders(repo, *epochs):
    return [repo.manifest().order("train", epoch).tolist() for epoch in epochs]


def test_tensors_share_the_batches_memory(built):
    repo, arrays = built
    dataset = repo.loader("train", 100, return_rows=True).to_torch()
    assert [rows_of(dataset) for _ in range(3)] == orders(repo, 0, 1, 2) and len(dataset) == 10
    batch = next(iter(dataset))
    same_bits(batch["counts"].numpy(), arrays["counts"][batch["_row"]])
    made = np.ones((3, 2))
    shared = next(iter(repo.loader("train", transform=lambda batch: (made, made[::-1])).to_torch()))
    assert shared[0].data_ptr() == made.ctypes.data and shared[1].shape == (3, 2)


def test_sparse_fields_cross_as_csr(built):
    repo, arrays = built
    options = {"fields": ["counts", "name"], "shuffle": False}
    expected = arrays["counts"][repo.manifest().rows("train")[:256]]
    batch = next(iter(repo.loader("train", sparse=True, **options).to_torch()))
    assert batch["counts"].layout == torch.sparse_csr and batch["name"][0].startswith("sample")
    same_bits(batch["counts"].to_dense().numpy(), expected)
    same_bits(_tensor(next(iter(repo.loader("train", sparse=True, **options)))["counts"]).dense().numpy(), expected)
    batch = next(iter(repo.loader("train", **options).to_torch("meta")))
    assert (batch["counts"].device.type, batch["counts"].shape, batch["counts"].layout) == (
        "meta",
        (256, 200),
        torch.strided,
    )


def test_dtypes_are_the_same_on_every_device(built, tmp_path):
    halves = scipy.sparse.csr_array(np.eye(40, 300, dtype="f4"))
    repo = zl.write({"x": halves, "y": np.arange(40.0)}, tmp_path / "r", dtype={"x": "float16"})
    assert repo.fields["x"].layout == "sparse"
    for device in (None, "meta"):
        batch = next(iter(repo.loader().to_torch(device)))
        assert (batch["x"].dtype, batch["y"].dtype) == (torch.float16, torch.float64)
    # As CSR, float16 would reach a GPU as float32.
    assert not _can_cross_as_csr(source_of(repo.loader().to_torch()))
    assert _can_cross_as_csr(source_of(built[0].loader("train").to_torch()))
    with pytest.raises(zl.ZarrloaderError, match="float64, which MPS lacks"):
        next(iter(repo.loader(fields=["y"]).to_torch("mps")))


def test_the_consumers_thread_copies_to_other_devices(built):
    threads = set()

    class Watched(torch.Tensor):
        def to(self, device):
            threads.add(threading.current_thread())
            return super().to(device)

    loader = built[0].loader("train", transform=lambda batch: torch.from_numpy(batch["x"]).as_subclass(Watched))
    assert [batch.device.type for batch in loader.to_torch("meta")] == ["meta"] * 4
    assert threads == {threading.current_thread()}


def test_the_gpu_is_chosen_when_a_pass_starts(built, monkeypatch):
    dataset = built[0].loader("train").to_torch("cuda")  # without a GPU, any call to CUDA would fail
    for current in (1, 3):
        monkeypatch.setattr(torch.cuda, "current_device", lambda current=current: current)
        assert dataset._device_now() == torch.device("cuda", current)


def test_a_rank_that_was_forked_has_a_position_of_its_own(built):
    dataset = built[0].loader("train", 100).to_torch()
    rank = multiprocessing.get_context("fork").Process(target=dataset.set_epoch, args=(5,))
    rank.start()
    rank.join()
    assert (rank.exitcode, dataset.state_dict()["epoch"]) == (0, 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(built):
    repo, arrays = built
    for batch in repo.loader("train", 64, return_rows=True).to_torch("cuda"):
        assert batch["x"].is_cuda
        same_bits(batch["counts"].cpu().numpy(), arrays["counts"][batch["_row"].cpu()])


@pytest.mark.parametrize(
    ("workers", "persistent", "start"),
    [(0, False, None), (3, False, "fork"), (2, True, "fork"), (2, True, "spawn")],
)
def test_inside_a_data_loader(built, workers, persistent, start):
    loader = built[0].loader("train", 100, return_rows=True)
    list(loader)  # leaves threads and buffers for a fork to inherit
    data = DataLoader(
        loader.to_torch(), None, num_workers=workers, persistent_workers=persistent, multiprocessing_context=start
    )
    assert [rows_of(data), rows_of(data)] == orders(built[0], 1, 2) and len(data) == 10
    loader.set_epoch(7)
    head = rows_of(itertools.islice(data, 3))
    state = loader.state_dict(consumed=3)
    assert [head] == [order[:300] for order in orders(built[0], 7)] and (state["epoch"], state["position"]) == (7, 300)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_state_never_counts_what_a_worker_has_fetched_ahead(built, persistent):
    loader = built[0].loader("train", 100)
    dataset = loader.to_torch()
    data = DataLoader(dataset, None, num_workers=1, persistent_workers=persistent)
    list(data)
    assert (dataset.state_dict()["epoch"], dataset.state_dict()["position"]) == (1, 0)
    next(iter(data))
    for each in (dataset, loader):
        with pytest.raises(zl.ZarrloaderError, match=r"consumed=n.*StatefulDataLoader"):
            each.state_dict()
    state = dataset.state_dict(consumed=1)
    assert (state["epoch"], state["position"]) == (1, 100)
    del data
    next(iter(loader))
    assert dataset.state_dict() == state


@pytest.mark.parametrize("workers", [0, 2])
def test_stateful_data_loader(built, workers):
    def make():
        return StatefulDataLoader(built[0].loader("train", 100, return_rows=True).to_torch(), None, num_workers=workers)

    first, second = make(), make()
    list(first)
    head = rows_of(itertools.islice(first, 4))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert [head + rows_of(second), rows_of(second)] == orders(built[0], 1, 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_resumes_a_mix_with_a_new_source(built, tmp_path):
    def mixed(names):
        return zl.mix({name: built[0].loader("train", fields="x", return_rows=True) for name in names}, batch_size=100)

    before, after, expected = mixed("ab"), mixed("abc").to_torch(), mixed("abc")
    next(iter(before))
    expected.load_state_dict(before.state_dict())
    dcp.save({"data": before.to_torch()}, checkpoint_id=tmp_path)
    dcp.load({"data": after}, checkpoint_id=tmp_path)
    assert rows_of(after) == rows_of(expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_keeps_the_ways_of_an_old_state(tmp_path):
    before, after = (loader_for("gaps", rank=0, world_size=1) for _ in range(2))
    before.load_state_dict(json.loads((FIXTURE / "expected.json").read_text())["gaps"]["state"])
    dcp.save({"data": before.to_torch()}, checkpoint_id=tmp_path)
    dcp.load({"data": after.to_torch()}, checkpoint_id=tmp_path)
    assert after.state_dict() == before.state_dict()


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    return zl.write({"x": [np.arange(1 + row % 7) for row in range(60)]}, tmp_path_factory.mktemp("ragged") / "repo")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["weights", "group_by_length", "mix", "format 2"])
def test_a_distributed_checkpoint_is_refused_by_a_loader_without_its_options(ragged, tmp_path, kind):
    def make(**options):
        loader = ragged.loader(batch_size=10, shuffle=True, return_rows=True, **options)
        return zl.mix({"a": loader}, batch_size=10) if kind == "mix" else loader

    options = {"weights": np.arange(60.0)} if kind in ("weights", "format 2") else {"group_by_length": True}
    before, after, plain = make(**options), make(**options).to_torch(), make(**options)
    batches = iter(before)
    next(batches)
    state = before.state_dict() | {"format": 2} if kind == "format 2" else before.to_torch().state_dict()
    dcp.save({"data": state}, checkpoint_id=tmp_path)
    dcp.load({"data": after}, checkpoint_id=tmp_path)
    plain.load_state_dict(state)
    assert rows_of(after) == rows_of(plain) == rows_of(batches)
    with pytest.raises(zl.ZarrloaderError, match=f"saved with {next(iter(options))}"):
        dcp.load({"data": make().to_torch()}, checkpoint_id=tmp_path)


def test_a_spawned_worker_has_the_rank_of_its_parent(built, monkeypatch):
    monkeypatch.setitem(running_trainers, "test", lambda: Ranks(1, 2, "a trainer"))
    dataset = built[0].loader("train", 100, return_rows=True).to_torch()
    data = DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
    assert rows_of(data) == orders(built[0], 0)[0][1::2]


@pytest.mark.filterwarnings("ignore")
def test_ddp_killed_on_two_ranks_and_resumed_on_three(repo, tmp_path):
    repo.split(lanes=6)

    def launch(world, *more):
        script = [sys.executable, "-m", "tests.adapters.ddp_rank", repo.path, str(tmp_path), str(world)]
        ranks = [
            subprocess.Popen([*script, str(rank), *more], cwd=PROJECT, stderr=subprocess.PIPE) for rank in range(world)
        ]
        return [(rank.communicate()[1].decode()[-2000:], rank.returncode) for rank in ranks]

    assert all(status for _, status in launch(2, "kill"))
    results = launch(3)
    assert [status for _, status in results] == [0, 0, 0], results
    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    assert checkpoint["resumed_at"] == 2 * 20 * 8
    # Each row adds one to its own weight, so the model itself shows what was trained on.
    trained = checkpoint["model"]["weight"][:, 0].round().long().tolist()
    assert trained == np.isin(np.arange(1200), repo.manifest().rows("train")).tolist()


def test_to_torch_during_a_pass_leaves_the_position_moving(built):
    loader = built[0].loader("train", 10)
    batches = iter(loader)
    next(batches)
    loader.to_torch()
    next(batches), next(batches)
    assert loader.state_dict()["position"] == 30
