"""PyTorch."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from zarrloader.adapters import lightning
from zarrloader.adapters.callers import caller, is_a
from zarrloader.adapters.protocol import Adapter, BatchSource
from zarrloader.adapters.torch_devices import Route, route_to
from zarrloader.arrays import Array
from zarrloader.errors import UsageError, ZarrloaderWarning
from zarrloader.loader.position import Position


def _other_worker() -> bool:
    info = get_worker_info()
    return info is not None and info.id > 0


def _move_to_shared_memory(position: Position) -> None:
    position.move_to(torch.empty(len(position.memory), dtype=torch.int64, device="cpu").share_memory_())


def _share_with_workers(position: Position) -> None:
    """The epoch must reach persistent workers, and come back from short-lived ones."""
    memory = position.memory
    if not (isinstance(memory, torch.Tensor) and memory.is_shared()):
        _move_to_shared_memory(position)


def _warn_of_added_axis() -> None:
    fetcher = caller("torch._IterableDatasetFetcher")
    # With a collate_fn of their own, users have said what becomes of the batches.
    if getattr(fetcher, "auto_collation", False) and fetcher.collate_fn is default_collate:
        warnings.warn(
            "The dataset yields whole batches, and this DataLoader stacks them along one more axis. "
            "Use DataLoader(dataset, batch_size=None), or iterate the dataset directly.",
            ZarrloaderWarning,
            stacklevel=3,
        )


def _warn_of_plain_trainer() -> None:
    trainer = caller("transformers.Trainer")
    if trainer is not None and not is_a(trainer, "zarrloader.Trainer"):
        warnings.warn(
            "By itself, Hugging Face's Trainer batches and shards the dataset again, and cannot resume it. "
            "Use this one: from zarrloader.adapters.transformers import Trainer",
            ZarrloaderWarning,
            stacklevel=3,
        )


def _refuse_second_sharding(source: BatchSource) -> None:
    prepared = caller("accelerate.IterableDatasetShard", "accelerate.DataLoaderDispatcher")
    if prepared is None:
        return
    processes = getattr(prepared, "state", prepared).num_processes
    if processes > 1 and source.rank_choice.resolve().world_size > 1:
        raise UsageError(
            "The loader shards itself, and Accelerate would shard it again and lose rows. "
            "Do not pass its DataLoader to accelerator.prepare: iterate loader.to_torch(accelerator.device) directly."
        )


class _Sampler:
    """The loader's sampler, with the dataset's ``set_epoch``."""

    #: One item of the dataset makes a batch. Lightning reads this for DeepSpeed.
    batch_size = 1

    def __init__(self, dataset: TorchDataset, source: BatchSource) -> None:
        self._sampler = source.sampler
        self.set_epoch = dataset.set_epoch

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Array]:
        return iter(self._sampler)


class TorchDataset(Adapter, IterableDataset):
    """Whole batches of tensors, in the loader's order.

    In a ``DataLoader`` the first worker gives every batch and the others none. The loader's threads
    already work in parallel, and every further worker would read and hold the same windows again.
    """

    def __init__(self, source: BatchSource, device: Any) -> None:
        self._source = source
        self._device = torch.device("cpu" if device is None else device)
        self._route: Route | None = None
        self._progress = lightning.LightningProgress(source)
        #: The process that shares the position with its workers.
        self._home = os.getpid()
        #: Its current CUDA device when the dataset was pickled.
        self._homes_gpu: int | None = None
        _share_with_workers(source.position)

    def __getstate__(self) -> dict[str, Any]:
        uses_cuda = self._device.type == "cuda" and torch.cuda.is_initialized()
        return vars(self) | {"_route": None, "_homes_gpu": torch.cuda.current_device() if uses_cuda else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _share_with_workers(self._source.position)  # a plain pickle or a deep copy has memory of its own

    def _settle(self) -> None:
        """Ranks that were spawned or forked from one process must not share a position, as workers do."""
        if self._home != os.getpid() and get_worker_info() is None:
            self._home = os.getpid()
            _move_to_shared_memory(self._source.position)

    @property
    def sampler(self) -> _Sampler:
        """Yields each batch's row numbers. Lightning sets the epoch through it."""
        return _Sampler(self, self._source)

    # Lightning's evaluation loops read this from whatever has a sampler.
    batch_sampler = sampler

    def __len__(self) -> int:
        # Trainers ask for the length before anything else, so this is where they are met.
        self._settle()
        _warn_of_plain_trainer()
        if (loop := lightning.calling_loop()) is not None:
            lightning.follow_strategy(self._source, loop.trainer)
            data_loader = caller("torch.DataLoader")
            if data_loader is not None and data_loader.dataset is self:
                lightning.connect(data_loader, self._source.position)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        if _other_worker():
            return iter(())
        self._settle()
        _refuse_second_sharding(self._source)
        _warn_of_added_axis()
        device = self._device_now()
        if self._route is None or self._route.device != device:
            self._route = route_to(self._source, device)
        return self._route.batches()

    def _device_now(self) -> Any:
        """Launchers choose a rank's GPU after the dataset is made. The loader's threads would not see that choice."""
        if self._device.type != "cuda" or self._device.index is not None:
            return self._device
        if get_worker_info() is not None and self._homes_gpu is not None:
            return torch.device("cuda", self._homes_gpu)
        return torch.device("cuda", torch.cuda.current_device())

    def set_epoch(self, epoch: int) -> None:
        self._settle()
        self._progress.set_epoch(epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        return {} if _other_worker() else self._progress.state_dict(consumed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not _other_worker():
            self._settle()
            self._progress.load_state_dict(state)


def source_of(data: Any) -> BatchSource | None:
    """What is behind one of these datasets, or behind a ``DataLoader`` around one. None for other data."""
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if not isinstance(dataset, TorchDataset):
        return None
    dataset._settle()  # noqa: SLF001
    return dataset._source  # noqa: SLF001
