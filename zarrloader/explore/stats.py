"""Per-feature statistics in one streaming pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import spans
from zarrloader.batches.conversions import column_numbers
from zarrloader.batches.standardising import Standardiser
from zarrloader.errors import UsageError
from zarrloader.explore.layouts import explorer_of
from zarrloader.manifest.split_view import SplitView
from zarrloader.media import as_values
from zarrloader.order.rowset import RowSet
from zarrloader.rows import Dense, Ragged, Rows
from zarrloader.store.schema import Field, content_of, field_type, is_encoded
from zarrloader.store.sizes import decoded
from zarrloader.store.store import Store

#: Small enough that a slab's float64 copy stays in the processor's cache.
_SLAB_BYTES = 4 << 20


class Stats(dict[str, Any]):
    """``mean``, ``std``, ``min``, ``max``, ``nan_count`` and ``rows``, as keys and as attributes."""

    def __init__(self, field: Field, values: Mapping[str, Any], columns: tuple[int, ...] | None = None) -> None:
        super().__init__(values)
        spread = np.where(values["min"] == values["max"], 0, values["std"])
        #: A loader's ``transform`` that brings the field to mean 0 and standard deviation 1.
        self.standardise = Standardiser(field, columns, values["mean"], spread)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def has_stats(field: Field) -> bool:
    return field.kind == "number" and field.dtype.kind != "c"


def field_stats(store: Store, name: str, split: SplitView, features: Any = None) -> Stats:
    field = store.field(name)
    if features is not None:
        columns = column_numbers(
            store, field, features.get(name, features) if isinstance(features, Mapping) else features
        )
        whole = field_stats(store, name, split)
        chosen = {key: values if key == "rows" else values[list(columns)] for key, values in whole.items()}
        return Stats(field, chosen, columns)
    members = split.members
    if is_encoded(field):
        return _of_decoded(store, field, _slabs(store, field, members))
    if not has_stats(field):
        raise UsageError(f"The field {name!r} holds {field_type(field)} values. Statistics need real numbers.")
    return accumulate(field, _slabs(store, field, members))


def _of_decoded(store: Store, field: Field, slabs: Iterator[Rows]) -> Stats:
    """For each channel where all samples have the same ones. A sample at a time, since they grow when decoded."""
    shape = decoded(store, field).shape or (None,)

    def samples() -> Iterator[Rows]:
        for slab in slabs:
            assert isinstance(slab, Ragged)
            for row in range(len(slab)):
                (sample,) = as_values(slab[row : row + 1], content_of(field))
                yield Ragged.from_dense(np.zeros((1, 0)) if sample is None else sample[None])

    return accumulate(replace(field, shape=shape), samples())


def _slabs(store: Store, field: Field, members: RowSet) -> Iterator[Rows]:
    for start, stop in spans(0, store.rows, store.slab_rows(field, _SLAB_BYTES)):
        mask = members.mask(start, stop)
        if mask.all():
            yield store.slice(field, start, stop)
        elif mask.any():
            yield store.take(field, np.flatnonzero(mask) + start)


def feature_shape(field: Field) -> tuple[int, ...]:
    """The axes after the last that varies. Statistics are taken over all others."""
    shape = field.shape
    return shape[len(shape) - shape[::-1].index(None) :] if None in shape else shape


def accumulate(field: Field, slabs: Iterable[Rows]) -> Stats:
    """The statistics of one or more slabs."""
    moments_of = explorer_of(field).moments
    shape = feature_shape(field)
    rows = occurrences = 0
    total = None
    with np.errstate(all="ignore"):
        for slab in slabs:
            rows += len(slab)
            if isinstance(slab, Ragged):
                slab = Dense(slab.values.reshape(-1, *shape))
            if len(slab):
                moments = moments_of(slab)
                total = (total or moments.of_no_rows()).merged(moments)
                occurrences += len(slab)
        total = total or moments_of(Dense(np.full((1, *shape), np.nan)))  # every row is empty
        flat = {
            "mean": np.where(total.count > 0, total.mean, np.nan),
            "std": np.sqrt(total.squares / total.count),
            "min": total.low,
            "max": total.high,
            "nan_count": occurrences - total.count,
        }
    return Stats(field, {key: values.reshape(shape) for key, values in flat.items()} | {"rows": rows})
