"""PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from zarrloader.adapters.protocol import Adapter, Batches, is_sparse, map_leaves
from zarrloader.loader.batches import Batch


class _Parts(NamedTuple):
    """A CSR matrix on its way to a device."""

    indptr: Any
    indices: Any
    data: Any
    shape: tuple[int, int]

    def dense(self) -> Any:
        rows = torch.repeat_interleave(self.indptr.diff().long(), output_size=len(self.data))
        out = torch.zeros(self.shape, dtype=self.data.dtype, device=self.data.device)
        # As signed integers, because indexed assignment lacks the wider unsigned types.
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(out.element_size(), out.dtype)
        out.view(bits)[rows, self.indices.long()] = self.data.view(bits)
        return out

    def sparse(self) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(self.indptr, self.indices, self.data, self.shape, check_invariants=False)


def _tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OU":
            return value.tolist()
        if value.dtype.kind in "mM":
            value = value.view(np.int64)
        # A transform may return a flipped or read-only view, which torch cannot share.
        shareable = value.flags.writeable and min(value.strides, default=0) >= 0
        return torch.from_numpy(value if shareable else value.copy())
    if is_sparse(value):
        value = value.tocsr()
        return _Parts._make([*map(torch.from_numpy, (value.indptr, value.indices, value.data)), value.shape])
    return value


def _share_batch(batch: Batch) -> Batch:
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def _other_worker() -> bool:
    info = get_worker_info()
    return info is not None and info.id > 0


class TorchDataset(Adapter, IterableDataset):
    """Whole batches of tensors, in the loader's order.

    In a ``DataLoader`` the first worker gives every batch and the others none. The loader's threads
    already work in parallel, and every further worker would read and hold the same windows again.
    """

    def __init__(self, loader: Batches, device: Any) -> None:
        self._loader = loader
        self._device = None if device is None or torch.device(device).type == "cpu" else torch.device(device)
        if self._device and self._device.type == "cuda" and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())  # each thread has its own current one
        self._stream: Any = None
        # Lightning looks for `sampler.set_epoch`.
        self.sampler = loader.sampler
        cursor = loader.sampler._cursor
        if not (isinstance(cursor.owner, torch.Tensor) and cursor.owner.is_shared()):
            # The epoch must reach persistent workers, and come back from short-lived ones.
            cursor.share(torch.from_numpy(cursor.values.copy()).share_memory_())

        form = loader._form
        self._expand = not form.sparse
        self._plain = not (self._device or form.sparse or form.transform) and all(
            field.kind in ("number", "category") for field in form.fields
        )
        # Sparse fields cross to the device as CSR, unless a transform expects to see them dense.
        sparse = form.sparse or bool(self._device and not form.transform)
        self._form = replace(form, sparse=sparse, finish=_share_batch if self._plain else self._send)

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchDataset, (self._loader, self._device)

    def _send(self, batch: Batch) -> tuple[Any, Any, list[Any]]:
        """Runs on a loader thread. Gives the batch, the event that ends its copy, and the tensors copied."""
        tensors, sent, device = map_leaves(_tensor, batch), [], self._device

        def move(value: Any) -> Any:
            if isinstance(value, _Parts):
                return _Parts._make([*map(move, value[:3]), value.shape])
            if not isinstance(value, torch.Tensor):
                return value
            pin = self._stream is not None and value.is_cpu
            sent.append((value.pin_memory() if pin else value).to(device, non_blocking=pin))
            return sent[-1]

        if self._stream is None:
            return map_leaves(move, tensors) if device else tensors, None, sent
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            return map_leaves(move, tensors), self._stream.record_event(), sent

    def _receive(self, batches: Any) -> Iterator[Any]:
        def build(value: Any) -> Any:
            if not isinstance(value, _Parts):
                return value
            return value.dense() if self._expand and not self._form.transform else value.sparse()

        with closing(batches):
            for batch, copied, sent in batches:
                if copied is not None:
                    stream = torch.cuda.current_stream(self._device)
                    stream.wait_event(copied)
                    for tensor in sent:  # or the allocator would reuse its memory while this stream reads it
                        tensor.record_stream(stream)
                yield map_leaves(build, batch)

    def __iter__(self) -> Iterator[Any]:
        if _other_worker():
            return iter(())
        if self._device and self._device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        batches = self._loader._iterate(self._form)
        return batches if self._plain else self._receive(batches)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        return {} if _other_worker() else super().state_dict(consumed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not _other_worker():
            super().load_state_dict(state)
