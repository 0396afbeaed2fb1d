"""How one field's values come out of one source."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array, DType
from zarrloader.errors import SourceError
from zarrloader.ingestion.bridge import Rows
from zarrloader.ingestion.options import Axis, Pick
from zarrloader.rows import Csr
from zarrloader.sources.dense import read_whole, shared_reader
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.protocol import Access, Data, RowReader
from zarrloader.sources.values import byte_count

WHOLE = slice(None)


class Part(NamedTuple):
    """An array whose ``axis`` runs over the samples, with ``pick`` applied to the other axes."""

    data: Data
    axis: Axis
    pick: Pick = ()

    def access(self, remote: bool) -> Access:
        return Access.RANDOM if self.axis is None else self.data.access(self.axis, remote)

    def row_bytes(self) -> float:
        """Memory that one sample takes as it is read."""
        data = self.data
        if self.axis is None:
            return byte_count(data.shape, data.dtype)
        size = byte_count(data.shape, data.dtype) if data.nonzeros is None else data.nonzeros * 12
        return 1 + size / max(1, data.shape[self.axis])

    def reader(self, file: OpenSource) -> RowReader:
        if self.axis is None:
            whole: Any = file.shared((self.data, None), lambda: read_whole(file, self.data))
            whole = _picked(whole[None], self.pick)
            return lambda start, stop: (
                np.broadcast_to(whole, (stop - start, *whole.shape[1:])) if stop - start > 1 else whole
            )
        inner = shared_reader(file, self.data, self.axis)
        return (lambda start, stop: _picked(inner(start, stop), self.pick)) if self.pick else inner


def _picked(rows: Rows, pick: Pick) -> Rows:
    if isinstance(rows, Csr):
        return rows.columns(np.atleast_1d(np.arange(rows.width)[pick[0]]))
    for axis in reversed(range(len(pick))):
        rows = rows[(*[WHOLE] * (axis + 1), pick[axis])]
    return rows


@dataclass
class Segment:
    """Consecutive rows from one source. A field that has no part has one value for all of them."""

    source: Source
    rows: int
    parts: dict[str, Part]
    values: dict[str, Any]
    #: The ``source_row`` of the first row.
    first: int = 0


def common_dtype(first: DType, second: DType) -> DType | None:
    """A type for both, which ``cast`` still checks value by value where it may be inexact."""
    if first == second:
        return first
    if {first.kind, second.kind} <= set("biufc") or first.kind == second.kind:
        both = np.result_type(first, second)
        return np.dtype(np.int64) if both.kind == "f" and {first.kind, second.kind} == set("iu") else both
    return None


def cast(values: Array, dtype: DType, may_round: bool, context: str) -> Array:
    """Convert, or refuse the first value that would change. ``may_round`` lets floats lose precision."""
    if values.dtype == dtype:
        return values
    if dtype == TEXT:
        return np.array([None if value != value else str(value) for value in values.reshape(-1).tolist()], TEXT)
    source = values.real if values.dtype.kind == "c" and dtype.kind != "c" else values
    with np.errstate(all="ignore"):
        out = source.astype(dtype)
        if may_round and dtype.kind in "fc":
            bad = np.isinf(out) & np.isfinite(source)
        else:
            back = out.real if dtype.kind == "c" and source.dtype.kind != "c" else out
            bad = (back.astype(source.dtype) != source) & ~((source != source) & (out != out))
            if dtype.kind in "iu" and source.dtype.kind in "iuf":  # a wrapped value can survive the round trip
                limits = np.iinfo(dtype)
                beyond = source >= np.float64(limits.max + 1) if source.dtype.kind == "f" else source > limits.max
                bad |= beyond | (source < limits.min)
            elif source.dtype.kind in "iu" and dtype.kind in "fc":
                bad |= back >= np.float64(np.iinfo(source.dtype).max + 1)
    if source is not values:
        bad |= values.imag != 0
    if bad.any():
        value = values[np.unravel_index(np.argmax(bad), bad.shape)]
        raise SourceError(context.replace("\0", f"the value {value} does not fit {dtype}"))
    return out


def scalar_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return () if math.prod(shape) == 1 else shape
