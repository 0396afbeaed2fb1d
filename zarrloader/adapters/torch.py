"""PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from zarrloader.adapters.conversion import is_sparse, is_text, map_leaves, times_as_integers
from zarrloader.adapters.protocol import Adapter, BatchSource
from zarrloader.arrays import Array
from zarrloader.loader.batch_spec import Batch
from zarrloader.loader.position import Position

_SIGNED_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _CsrParts(NamedTuple):
    """A CSR matrix on its way to a device."""

    indptr: Any
    indices: Any
    data: Any
    shape: tuple[int, int]

    def dense(self) -> Any:
        rows = torch.repeat_interleave(self.indptr.diff().long(), output_size=len(self.data))
        out = torch.zeros(self.shape, dtype=self.data.dtype, device=self.data.device)
        # As signed integers, because indexed assignment lacks the wider unsigned types.
        bits = _SIGNED_OF_SIZE.get(out.element_size(), out.dtype)
        out.view(bits)[rows, self.indices.long()] = self.data.view(bits)
        return out

    def sparse(self) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(self.indptr, self.indices, self.data, self.shape, check_invariants=False)


def _tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if is_text(value):
            return value.tolist()
        value = times_as_integers(value)
        # A transform may return a flipped or read-only view, which torch cannot share.
        shareable = value.flags.writeable and min(value.strides, default=0) >= 0
        return torch.from_numpy(value if shareable else value.copy())
    if is_sparse(value):
        value = value.tocsr()
        indptr, indices, data = map(torch.from_numpy, (value.indptr, value.indices, value.data))
        return _CsrParts(indptr, indices, data, value.shape)
    return value


def _share_batch(batch: Batch) -> Batch:
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def _other_worker() -> bool:
    info = get_worker_info()
    return info is not None and info.id > 0


def _target_device(device: Any) -> Any:
    """None where batches stay on the CPU."""
    if device is None:
        return None
    device = torch.device(device)
    if device.type == "cpu":
        return None
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())  # each thread has its own current one
    return device


def _pinned(device: Any, size: int) -> Array:
    """Memory that the device copies from by itself."""
    with torch.cuda.device(device):  # or this thread would start a context on the first GPU
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def _share_with_workers(position: Position) -> None:
    """The epoch must reach persistent workers, and come back from short-lived ones."""
    memory = position.memory
    if not (isinstance(memory, torch.Tensor) and memory.is_shared()):
        position.move_to(torch.empty(len(memory), dtype=torch.int64, device="cpu").share_memory_())


class _Sent(NamedTuple):
    """A batch that a loader thread has copied."""

    batch: Any
    #: Those of its tensors that were made on the loader's own CUDA stream.
    from_our_stream: list[Any]


class TorchDataset(Adapter, IterableDataset):
    """Whole batches of tensors, in the loader's order.

    In a ``DataLoader`` the first worker gives every batch and the others none. The loader's threads
    already work in parallel, and every further worker would read and hold the same windows again.
    """

    def __init__(self, source: BatchSource, device: Any) -> None:
        self._source = source
        self._device = _target_device(device)
        self._stream: Any = None
        self.sampler = source.sampler  # Lightning looks for `sampler.set_epoch`
        _share_with_workers(source.position)

        spec = source.spec
        has_lists = spec.varies and spec.shaping.ragged == "list"
        only_numbers = not has_lists and all(field.kind in ("number", "category") for field in spec.fields)
        # Plain batches need nothing but `from_numpy`, and nothing at all on the consumer's thread.
        self._plain = only_numbers and not (self._device or spec.sparse or spec.is_transformed)
        # Sparse fields cross to the device as CSR, unless a transform expects to see them dense.
        self._expand_on_device = self._device is not None and not (spec.sparse or spec.is_transformed)
        finish = _share_batch if self._plain else self._send
        self._spec = replace(
            spec, sparse=spec.sparse or self._expand_on_device, finish=finish, finish_is_quick=self._plain
        )
        if self._device and self._device.type == "cuda" and not spec.is_transformed:  # a transform makes new arrays
            self._spec = replace(self._spec, allocate=partial(_pinned, self._device))

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchDataset, (self._source, self._device)

    def _send(self, batch: Batch) -> _Sent:
        """Runs on a loader thread."""
        on_host = map_leaves(_tensor, batch)
        if self._device is None:
            return _Sent(on_host, [])
        moved = []

        def move(value: Any) -> Any:
            if isinstance(value, _CsrParts):
                return _CsrParts(move(value.indptr), move(value.indices), move(value.data), value.shape)
            if not isinstance(value, torch.Tensor):
                return value
            if self._stream is not None and value.is_cpu:
                # Most are pinned already, and then nothing is copied on the host.
                value = value.pin_memory().to(self._device, non_blocking=True)
            else:
                value = value.to(self._device)
            moved.append(value)
            return value

        if self._stream is None:
            return _Sent(map_leaves(move, on_host), [])
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            on_device = map_leaves(move, on_host)
            copied = torch.cuda.Event(blocking=True)
            copied.record(self._stream)
        copied.synchronize()  # the loader reuses the host's memory as soon as this batch is dropped
        return _Sent(on_device, moved)

    def _receive(self, batches: Any) -> Iterator[Any]:
        def build(value: Any) -> Any:
            if not isinstance(value, _CsrParts):
                return value
            return value.dense() if self._expand_on_device else value.sparse()

        with closing(batches):
            for sent in batches:
                # Or their memory would be reused while the consumer's stream still reads it.
                for tensor in sent.from_our_stream:
                    tensor.record_stream(torch.cuda.current_stream(self._device))
                yield map_leaves(build, sent.batch)

    def __iter__(self) -> Iterator[Any]:
        if _other_worker():
            return iter(())
        if self._device and self._device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        batches = self._source.iterate(self._spec)
        return batches if self._plain else self._receive(batches)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        return {} if _other_worker() else super().state_dict(consumed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not _other_worker():
            super().load_state_dict(state)
