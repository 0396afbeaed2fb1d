"""Writes and reads a part: the file in which a call of ``map`` saves the results of some consecutive batches.

A part has a header in JSON, then the arrays end to end, and then a checksum. It is not compressed, so that any range of
a large result can be read alone.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from zarrloader.arrays import TEXT, Array, as_bytes, text_array
from zarrloader.errors import StoreError
from zarrloader.results.mapping.values import ResultType
from zarrloader.rows import Csr, Dense, Encoded, Ragged, Rows, Text, concatenate
from zarrloader.storage import Storage
from zarrloader.writing.specs import FieldSpec
from zarrloader.writing.spool import NumberedRows

#: A part begins with the size and the checksum of its header.
_START = struct.Struct("<QQ")
_CHECKSUM_BYTES = 8
#: Every array begins at a multiple of this, so that it can be used without being copied.
_ALIGNMENT = 16
_HEADER_BYTES = 4096
#: Smaller arrays are joined before they are written, which is quicker than passing each one to the system.
_LARGE_BYTES = 16 << 10


class PartLost(StoreError):
    """A part has been deleted or damaged, perhaps by a power cut. Its results can be computed again."""

    def __init__(self, storage: Storage, key: str) -> None:
        super().__init__(f"The intermediate file {storage.name(key)} cannot be read back. Run the same call again.")
        self.key = key


def write_part(storage: Storage, key: str, batches: Sequence[NumberedRows], types: Mapping[str, ResultType]) -> None:
    arrays: list[list[Array]] = [[batch.numbers for batch in batches]]
    described = {}
    for name, (spec, *flags) in types.items():
        container, own = _arrays_of([batch.slab[name] for batch in batches])
        arrays += own
        settings = (spec.shape, spec.dtype.str, spec.source_nonzeros, spec.mean_values, spec.content)
        described[name] = (container, flags, *settings)
    arrays = [each if each[0].nbytes >= _LARGE_BYTES else [np.concatenate(each)] for each in arrays]
    shapes = [(each[0].dtype.str, sum(map(len, each)), *each[0].shape[1:]) for each in arrays]
    header = json.dumps({"results": described, "arrays": shapes}).encode()

    buffers = _padded([_START.pack(len(header), xxh3_64_intdigest(header)), header])
    for portions in arrays:
        buffers += _padded(list(map(as_bytes, portions)))
    checksum = xxh3_64()
    for buffer in buffers:
        checksum.update(buffer)
    storage.write_unflushed(key, [*buffers, checksum.digest()])


def _padded(buffers: list[Any]) -> list[Any]:
    return [*buffers, bytes(-sum(map(len, buffers)) % _ALIGNMENT)]


def _arrays_of(batches: list[Rows]) -> tuple[str, list[list[Array]]]:
    """The name of the rows' container, and that container's arrays. Each array is a list of consecutive pieces."""
    if type(batches[0]) is Dense:
        return "dense", [[rows.to_dense() for rows in batches]]
    rows = concatenate(batches)
    if isinstance(rows, Csr):
        return "sparse", [[rows.data], [rows.indices], [rows.indptr]]
    if isinstance(rows, Ragged):
        return "encoded" if isinstance(rows, Encoded) else "ragged", [[rows.values], [rows.offsets], [rows.shapes]]
    return "text", [[np.frombuffer(json.dumps(rows.to_dense().tolist()).encode(), np.uint8)]]


def _rows_of(container: str, spec: FieldSpec, arrays: Iterator[Array]) -> Rows:
    if container == "dense":
        return Dense(next(arrays))
    if container == "text":
        return Text(text_array(json.loads(next(arrays).tobytes())))
    if container == "sparse":
        return Csr(next(arrays), next(arrays), next(arrays), spec.shape[0])
    return (Encoded if container == "encoded" else Ragged)(next(arrays), next(arrays), next(arrays))


def read_types(storage: Storage, key: str) -> dict[str, ResultType]:
    with _checked(storage, key), storage.open(key) as reader:
        data = reader.read(0, _HEADER_BYTES)
        if (size := _START.size + _START.unpack_from(data)[0]) > len(data):
            data = storage.read(key)[:size]
        return _types_in(_header(data)[0])


def read_part(storage: Storage, key: str) -> tuple[NumberedRows, dict[str, ResultType]]:
    header, _, arrays = _contents(storage, key)
    rest, types = iter(arrays[1:]), _types_in(header)
    slab = {name: _rows_of(own[0], types[name].spec, rest) for name, own in header["results"].items()}
    return NumberedRows(arrays[0], slab), types


def offsets_of_results(storage: Storage, key: str) -> dict[str, int]:
    """Check a part whose results are all dense, and return the offset at which each result begins."""
    header, offsets, _ = _contents(storage, key)
    return dict(zip(header["results"], offsets[1:], strict=True))


def read_bytes(storage: Storage, key: str, start: int, count: int) -> bytes:
    """Read some bytes of a part, without any check. ``offsets_of_results`` must have checked the part."""
    with _checked(storage, key), storage.open(key) as reader:
        return reader.read(start, count)


def _contents(storage: Storage, key: str) -> tuple[dict[str, Any], list[int], list[Array]]:
    """Read and check a part. Return its header, the offset of each array, and the arrays."""
    with _checked(storage, key):
        data = memoryview(storage.read(key))
        if xxh3_64(data[:-_CHECKSUM_BYTES]).digest() != data[-_CHECKSUM_BYTES:]:
            raise ValueError
        header, at = _header(data)
        offsets, arrays = [], []
        for dtype, *shape in header["arrays"]:
            offsets.append(at := at + -at % _ALIGNMENT)
            arrays.append(np.frombuffer(data, dtype, int(np.prod(shape)), at).reshape(shape))
            at += arrays[-1].nbytes
        return header, offsets, arrays


@contextmanager
def _checked(storage: Storage, key: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, struct.error):
        raise PartLost(storage, key) from None


def _header(data: Any) -> tuple[dict[str, Any], int]:
    """The header, and the offset at which it ends."""
    size, checksum = _START.unpack_from(data)
    header = bytes(data[_START.size : _START.size + size])
    if xxh3_64_intdigest(header) != checksum:
        raise ValueError
    return json.loads(header), _START.size + size


def _types_in(header: Mapping[str, Any]) -> dict[str, ResultType]:
    types = {}
    for name, (container, flags, shape, dtype, nonzeros, mean, content) in header["results"].items():
        dtype = TEXT if container == "text" else np.dtype(dtype)
        spec = FieldSpec(name, tuple(shape), dtype, source_nonzeros=nonzeros, mean_values=mean, content=content)
        types[name] = ResultType(spec, *flags)
    return types
