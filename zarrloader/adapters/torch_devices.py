"""Turns a loader's batches into tensors on the CPU, on a CUDA device or on any other device, for ``TorchDataset``."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from zarrloader.adapters.conversion import is_sparse, is_text, leaves, map_leaves, times_as_integers
from zarrloader.adapters.protocol import BatchSource
from zarrloader.arrays import Array
from zarrloader.batches.spec import Batch
from zarrloader.errors import UsageError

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


def _plain_tensors(batch: Batch) -> Batch:
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def _map_tensors(move: Any, batch: Any) -> Any:
    def moved(value: Any) -> Any:
        if isinstance(value, _CsrParts):
            return _CsrParts(move(value.indptr), move(value.indices), move(value.data), value.shape)
        return move(value) if isinstance(value, torch.Tensor) else value

    return map_leaves(moved, batch)


def _assembled(batch: Any, dense: bool) -> Any:
    """Build a dense or a sparse tensor from each ``_CsrParts`` in a batch."""

    def assemble(value: Any) -> Any:
        if not isinstance(value, _CsrParts):
            return value
        return value.dense() if dense else value.sparse()

    return map_leaves(assemble, batch)


class DeviceTransfer:
    """Brings a loader's batches to one device.

    This base class is for the CPU, where tensors share the batch's memory.
    """

    def __init__(self, source: BatchSource, device: Any) -> None:
        self.device = device
        self._source = source
        spec = source.spec
        has_lists = spec.varies and spec.shaping.ragged == "list"
        only_numbers = not has_lists and all(field.kind in ("number", "category") for field in spec.fields)
        self._is_plain = only_numbers and not (spec.sparse or spec.is_transformed)
        finish = _plain_tensors if self._is_plain else partial(map_leaves, _tensor)
        self._spec = replace(spec, finish=finish, finish_is_quick=self._is_plain)

    def batches(self) -> Iterator[Any]:
        batches = self._source.iterate(self._spec)
        is_ready = self._is_plain and self.device.type == "cpu"
        return batches if is_ready else self._received(batches)

    def _received(self, batches: Generator[Any, None, None]) -> Iterator[Any]:
        with closing(batches):
            for batch in batches:
                yield self._receive(batch)

    def _receive(self, batch: Any) -> Any:
        """Finish a batch on the consumer's thread."""
        return _assembled(batch, dense=False)


class _ConsumerThreadTransfer(DeviceTransfer):
    """For devices other than the CPU and CUDA.

    The consumer's thread copies, because MPS crashes if two threads use it.
    """

    def _receive(self, batch: Any) -> Any:
        return _assembled(_map_tensors(self._copy, batch), dense=False)

    def _copy(self, tensor: Any) -> Any:
        if self.device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
            raise UsageError(
                f"A batch holds {tensor.dtype}, which MPS lacks, and the loader never narrows values by itself. "
                "Cast that field in a transform or at ingest."
            )
        return tensor.to(self.device)


def _pinned(device: Any, size: int) -> Array:
    """Allocate page-locked memory, from which the GPU can copy without the CPU's help."""
    with torch.cuda.device(device):  # or this thread would start a context on the first GPU
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def _can_cross_as_csr(source: BatchSource) -> bool:
    """Whether sparse fields can be sent as CSR and made dense on the GPU, with the same result as on the CPU."""
    spec = source.spec
    if spec.sparse or spec.is_transformed or not any(field.layout == "sparse" for field in spec.fields):
        return False
    if source.pass_length() == 0:
        return False
    try:
        as_csr = source.example(replace(spec, sparse=True))
    except UsageError:  # another option needs them dense
        return False
    # Compare example batches, because SciPy changes some types, such as float16.
    pairs = zip(leaves(as_csr), leaves(source.example(spec)))
    return all((csr.dtype, csr.shape) == (dense.dtype, dense.shape) for csr, dense in pairs if is_sparse(csr))


def _send(device: Any, stream: Any, batch: Batch) -> Any:
    """Copy a batch to the GPU, on a loader thread, and wait until the copy is complete."""

    def copy(tensor: Any) -> Any:
        if not tensor.is_cpu:
            return tensor.to(device)
        # Most are pinned already, and then nothing is copied on the host.
        return tensor.pin_memory().to(device, non_blocking=True)

    on_host = map_leaves(_tensor, batch)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        on_device = _map_tensors(copy, on_host)
        copied = torch.cuda.Event(blocking=True)
        copied.record(stream)
    copied.synchronize()  # the loader reuses the host's memory as soon as this batch is dropped
    return on_device


class _CudaTransfer(DeviceTransfer):
    """For CUDA. The loader's threads copy batches from pinned memory, on a CUDA stream of their own."""

    def __init__(self, source: BatchSource, device: Any) -> None:
        super().__init__(source, device)
        spec = source.spec
        self._expands = _can_cross_as_csr(source)
        send = partial(_send, device, torch.cuda.Stream(device))
        self._spec = replace(spec, sparse=spec.sparse or self._expands, finish=send, finish_is_quick=False)
        if not spec.is_transformed:  # a transform makes new arrays
            self._spec = replace(self._spec, allocate=partial(_pinned, device))

    def _receive(self, batch: Any) -> Any:
        return _assembled(_map_tensors(self._keep, batch), dense=self._expands)

    def _keep(self, tensor: Any) -> Any:
        # Without this, PyTorch could reuse the tensor's memory while the consumer's stream still reads it.
        tensor.record_stream(torch.cuda.current_stream(self.device))
        return tensor


def transfer_to(source: BatchSource, device: Any) -> DeviceTransfer:
    kind = {"cpu": DeviceTransfer, "cuda": _CudaTransfer}.get(device.type, _ConsumerThreadTransfer)
    return kind(source, device)
