"""Per-feature statistics in one streaming pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from zarrloader.arrays import spans
from zarrloader.errors import UsageError
from zarrloader.explore.layouts import explorer_of
from zarrloader.manifest.split_view import SplitView
from zarrloader.rows import Rows
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.schema import Field, field_type
from zarrloader.store.store import Store

#: Small enough that a slab's float64 copy stays in the processor's cache.
_SLAB_BYTES = 4 << 20


class Stats(dict[str, Any]):
    """``mean``, ``std``, ``min``, ``max``, ``nan_count`` and ``rows``, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def has_stats(field: Field) -> bool:
    return field.kind == "number" and field.dtype.kind != "c"


def field_stats(store: Store, name: str, split: SplitView | None) -> Stats:
    field = store.field(name)
    if not has_stats(field):
        raise UsageError(f"The field {name!r} holds {field_type(field)} values. Statistics need real numbers.")

    return accumulate(field, _slabs(store, field, None if split is None else split.members))


def _slabs(store: Store, field: Field, members: RowSet | None) -> Iterator[Rows]:
    for start, stop in spans(0, store.rows, store.slab_rows(field, _SLAB_BYTES)):
        mask = None if members is None else members.mask(start, stop)
        if mask is None or mask.all():
            yield store.slice(field, start, stop)
        elif mask.any():
            yield store.take(field, np.flatnonzero(mask) + start)


def accumulate(field: Field, slabs: Iterable[Rows]) -> Stats:
    """The statistics of one or more slabs."""
    moments_of = explorer_of(field).moments
    rows = 0
    total = None
    with np.errstate(all="ignore"):
        for slab in slabs:
            moments = moments_of(slab)
            total = (total or moments.of_no_rows()).merged(moments)
            rows += len(slab)
        assert total is not None
        flat = {
            "mean": np.where(total.count > 0, total.mean, np.nan),
            "std": np.sqrt(total.squares / total.count),
            "min": total.low,
            "max": total.high,
            "nan_count": rows - total.count,
        }
    return Stats({key: values.reshape(field.shape) for key, values in flat.items()}, rows=rows)
