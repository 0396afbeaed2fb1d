"""Per-feature statistics in one streaming pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.errors import UsageError
from zarrloader.rows import Csr, Rows
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.schema import Field, field_type
from zarrloader.store.store import Store


class Stats(dict[str, Any]):
    """``mean``, ``std``, ``min``, ``max``, ``nan_count`` and ``rows``, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def has_stats(field: Field) -> bool:
    return field.kind == "number" and field.dtype.kind != "c"


def field_stats(store: Store, name: str, members: RowSet | None) -> Stats:
    field = store.field(name)
    if not has_stats(field):
        raise UsageError(f"The field {name!r} holds {field_type(field)} values. Statistics need real numbers.")

    def slabs() -> Iterator[Rows]:
        for start, stop in spans(0, store.rows, store.slab_rows(field, 4 << 20)):
            mask = None if members is None else members.mask(start, stop)
            if mask is None or mask.all():
                yield store.slice(field, start, stop)
            elif mask.any():
                yield store.take(field, np.flatnonzero(mask) + start)

    return accumulate(field, slabs())


def accumulate(field: Field, slabs: Iterable[Rows]) -> Stats:
    """Merge each slab's count, mean and squared deviations, which stays exact where sums of squares cancel."""
    width, rows = math.prod(field.shape), 0
    count, mean, squares = np.zeros(width, np.int64), np.zeros(width), np.zeros(width)
    low = high = None
    with np.errstate(all="ignore"):
        for slab in slabs:
            n, centre, spread, least, most = (
                _sparse(slab) if isinstance(slab, Csr) else _dense(slab.to_dense().reshape(len(slab), -1))
            )
            rows += len(slab)
            weight, delta = n / np.maximum(count + n, 1), np.where(n > 0, centre - mean, 0)
            squares += spread + delta * delta * count * weight
            mean += delta * weight
            count += n
            low, high = (least, most) if low is None or high is None else (np.fmin(low, least), np.fmax(high, most))
        found = {"mean": np.where(count > 0, mean, np.nan), "std": np.sqrt(squares / count), "min": low, "max": high}
    found["nan_count"] = rows - count
    return Stats({key: np.reshape(values, field.shape) for key, values in found.items()}, rows=rows)  # type: ignore[arg-type]


def _dense(values: Array) -> tuple[Array, ...]:
    wide = values.astype(np.float64)
    missing = np.isnan(wide)
    gaps = missing.any()
    count = len(wide) - missing.sum(axis=0) if gaps else np.full(wide.shape[1], len(wide))
    if gaps:
        wide[missing] = 0
    mean = wide.sum(axis=0) / np.maximum(count, 1)
    wide -= mean
    if gaps:
        wide[missing] = 0
    return count, mean, np.einsum("ij,ij->j", wide, wide), np.fmin.reduce(values), np.fmax.reduce(values)


def _sparse(rows: Csr) -> tuple[Array, ...]:
    width, valid = rows.width, rows.data == rows.data
    zeros = len(rows) - np.bincount(rows.indices, minlength=width)
    columns, values = rows.indices[valid], rows.data[valid]
    count = zeros + np.bincount(columns, minlength=width)
    wide = values.astype(np.float64)
    mean = np.bincount(columns, wide, width) / np.maximum(count, 1)
    squares = np.bincount(columns, (wide - mean[columns]) ** 2, width) + zeros * mean**2
    seed = np.full(width, np.nan if values.dtype.kind == "f" else 0, values.dtype)
    seed[columns] = values
    seed[zeros > 0] = 0
    low, high = seed, seed.copy()
    np.minimum.at(low, columns, values)
    np.maximum.at(high, columns, values)
    return count, mean, squares, low, high
