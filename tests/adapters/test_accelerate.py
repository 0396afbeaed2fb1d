"""Accelerate in one process. torch_rank.py has it on two."""

import itertools

import pytest
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import zarrloader as zl
from tests.adapters.lightning_runs import Wrapper
from tests.support import rows_of

pytestmark = pytest.mark.frameworks


@pytest.fixture
def dataset(built):
    return built[0].loader("train", 100, fields="x", return_rows=True).to_torch()


@pytest.fixture
def order(built):
    return lambda epoch: built[0].manifest().order("train", epoch).tolist()


def prepared(dataset, **options):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    return accelerator.prepare(DataLoader(dataset, batch_size=None))


def test_it_leaves_the_dataset_alone(dataset):
    assert Accelerator(cpu=True).prepare(dataset) is dataset


def test_its_count_of_processes_outranks_variables(dataset, monkeypatch):
    Accelerator(cpu=True)
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert len(rows_of(dataset)) == 960


@pytest.mark.parametrize("dispatches", [True, False])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Wrapper], ids=["bare", "wrapper"])
def test_a_loaded_state_survives_its_count_of_epochs(dataset, order, wrap, dispatches):
    data = prepared(wrap(dataset), dispatch_batches=dispatches)
    dataset.set_epoch(3)
    dataset.load_state_dict(dataset.state_dict(consumed=2))
    assert [rows_of(data), rows_of(data)] == [order(3)[200:], order(4)]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Wrapper], ids=["bare", "wrapper"])
def test_an_epoch_that_the_user_sets_is_heeded(dataset, order, wrap):
    data = prepared(wrap(dataset))
    next(iter(data))
    data.set_epoch(5)
    assert rows_of(data) == order(5)


def test_a_state_never_counts_the_batch_that_it_has_fetched_ahead(dataset):
    batches = iter(prepared(dataset))
    next(batches)
    with pytest.raises(zl.ZarrloaderError, match="consumed=n"):
        dataset.state_dict()
    assert dataset.state_dict(consumed=1)["position"] == 100


def test_its_stateful_data_loader_resumes(built, dataset, order):
    first = prepared(dataset, use_stateful_dataloader=True)
    head = rows_of(itertools.islice(first, 3))
    second = prepared(
        built[0].loader("train", 100, fields="x", return_rows=True).to_torch(), use_stateful_dataloader=True
    )
    second.load_state_dict(first.state_dict())
    assert [head + rows_of(second), rows_of(second)] == [order(0), order(1)]
