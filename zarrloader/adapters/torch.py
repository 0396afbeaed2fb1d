"""The adapter behind ``Loader.to_torch``. ``torch_devices.py`` does the conversion to tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from zarrloader.adapters.accelerate import AccelerateGuard
from zarrloader.adapters.lightning_fit import training_fit
from zarrloader.adapters.protocol import Adapter, BatchSource
from zarrloader.adapters.states import from_fixed_keys, with_fixed_keys
from zarrloader.adapters.torch_devices import DeviceTransfer, transfer_to
from zarrloader.arrays import Array
from zarrloader.loader.position import LoaderPosition


def _is_idle_worker() -> bool:
    """Whether this is a ``DataLoader``'s worker other than the first, which alone yields batches."""
    info = get_worker_info()
    return info is not None and info.id > 0


def _move_to_shared_memory(position: LoaderPosition) -> None:
    position.move_to(torch.empty(len(position.memory), dtype=torch.int64, device="cpu").share_memory_())


def _share_with_workers(position: LoaderPosition) -> None:
    """Keep the position in shared memory, so that a ``DataLoader``'s workers and their parent agree on the epoch."""
    memory = position.memory
    if not (isinstance(memory, torch.Tensor) and memory.is_shared()):
        _move_to_shared_memory(position)


class _LightningSampler:
    """The loader's sampler, as Lightning needs it."""

    #: One item of the dataset makes a batch. Lightning reads this for DeepSpeed.
    batch_size = 1

    def __init__(self, source: BatchSource) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source.sampler)

    def __iter__(self) -> Iterator[Array]:
        return iter(self._source.sampler)

    def set_epoch(self, epoch: int) -> None:
        # The fit sets the epoch of its training loaders, because Lightning's number can be ahead after a resume.
        fit = training_fit()
        if fit is None or not fit.trains_on(self._source):
            self._source.set_epoch(epoch)


class TorchDataset(Adapter, IterableDataset):
    """Whole batches of tensors, in the loader's order.

    In a ``DataLoader`` the first worker gives every batch and the others none. The loader's threads
    already work in parallel, and every further worker would read and hold the same windows again.
    """

    def __init__(self, source: BatchSource, device: Any) -> None:
        self._source = source
        self._device = torch.device("cpu" if device is None else device)
        self._transfer: DeviceTransfer | None = None
        self._accelerate = AccelerateGuard(source)
        #: The process that shares the position with its workers.
        self._owner = os.getpid()
        #: That process's current CUDA device when the dataset was pickled.
        self._owners_gpu: int | None = None
        _share_with_workers(source.position)

    def __getstate__(self) -> dict[str, Any]:
        self._notify_lightning()
        uses_cuda = self._device.type == "cuda" and torch.cuda.is_initialized()
        return vars(self) | {"_transfer": None, "_owners_gpu": torch.cuda.current_device() if uses_cuda else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _share_with_workers(self._source.position)  # a plain pickle or a deep copy has memory of its own

    @property
    def source(self) -> BatchSource:
        # Ranks that were spawned or forked from one process must not share a position, as workers do.
        if self._owner != os.getpid() and get_worker_info() is None:
            self._owner = os.getpid()
            _move_to_shared_memory(self._source.position)
        return self._source

    @property
    def sampler(self) -> _LightningSampler:
        """Yields each batch's row numbers."""
        return _LightningSampler(self.source)

    # Lightning's evaluation loops read this from whatever has a sampler.
    batch_sampler = sampler

    def _notify_lightning(self) -> None:
        if (fit := training_fit()) is not None and get_worker_info() is None:
            fit.place_new_loaders()

    def __len__(self) -> int:
        self._notify_lightning()
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        if _is_idle_worker():
            return iter(())
        source = self.source
        if (fit := training_fit()) is not None:
            fit.begin_pass(source, in_worker=get_worker_info() is not None)
            if fit.wants_no_batch(source):
                return iter(())
        self._accelerate.begin_pass()
        device = self._device_now()
        if self._transfer is None or self._transfer.device != device:
            self._transfer = transfer_to(source, device)
        batches = self._transfer.batches()
        if get_worker_info() is not None:
            source.position.run_in_worker()
        return batches

    def _device_now(self) -> Any:
        """Launchers choose a rank's GPU after the dataset is made. The loader's threads would not see that choice."""
        if self._device.type != "cuda" or self._device.index is not None:
            return self._device
        if get_worker_info() is not None and self._owners_gpu is not None:
            return torch.device("cuda", self._owners_gpu)
        return torch.device("cuda", torch.cuda.current_device())

    def set_epoch(self, epoch: int) -> None:
        source = self.source
        if not self._accelerate.takes_epoch(epoch):
            source.set_epoch(epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        if _is_idle_worker():
            return {}
        if consumed is None:
            self._accelerate.require_no_batch_ahead()
            self.source.position.require_no_worker_ahead()
        return with_fixed_keys(self.source.state_dict(consumed))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The callback leaves an empty state in a checkpoint, in place of the one that it loads itself.
        is_placeholder = state == {} and training_fit() is not None
        if not (_is_idle_worker() or is_placeholder):
            self.source.load_state_dict(from_fixed_keys(state))
