"""Hashes whole rows, so that a write can recognise the rows that a store already holds or has erased.

Stores record these hashes, so the way in which they are computed is part of the format and must not change.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from zarrloader.arrays import TEXT, Array, as_bits
from zarrloader.casting import NUMBER_KINDS
from zarrloader.rows import Csr, Dense, Ragged, Rows, Streamed, as_ragged
from zarrloader.store.large_rows import slabs_of_rows
from zarrloader.store.schema import Field, LayoutName
from zarrloader.store.store import Store

_HASH = np.dtype(np.uint64)


class HashedAs(NamedTuple):
    """The form that a field's values are given before they are hashed."""

    dtype: str
    layout: LayoutName


@dataclass(frozen=True)
class RowHasher:
    """Hashes rows by some of their fields. A row's hash is the sum of a hash for each field.

    A row keeps its hash when a field later gets a wider type. A missing value adds nothing, just as a missing field
    does.
    """

    fields: Mapping[str, HashedAs]

    @classmethod
    def of_fields(cls, fields: Iterable[Field]) -> RowHasher:
        return cls({field.name: _as_stored(field) for field in fields})

    @classmethod
    def from_record(cls, recorded: Mapping[str, Any]) -> RowHasher:
        return cls({name: HashedAs(*form) for name, form in recorded.items()})

    def hashes(self, slab: Mapping[str, Rows]) -> Array:
        total = np.zeros(len(next(iter(slab.values()))), _HASH)
        for name, form in self.fields.items():
            if name in slab:
                total += _field_hashes(name, slab[name], form)
        return total

    def stored_hashes(self, store: Store, rows: Array, corrected: bool = False) -> Array:
        """The hashes of any stored rows, by the values that they were first written with.

        With ``corrected``, the hashes are of the values that the rows have now.
        """
        wanted, places = np.unique(rows, return_inverse=True)
        total = np.zeros(len(wanted), _HASH)
        for earlier, start, stop in [(store, 0, len(wanted))] if corrected else as_first_written(store, wanted):
            for field in (earlier.fields[name] for name in self.fields if name in earlier.fields):
                for place, stored in slabs_of_rows(earlier, field, wanted[start:stop]):
                    values = earlier.with_text(field, stored)
                    total[start:stop][place] += _field_hashes(field.name, values, self.fields[field.name])
        return total[places]


def as_first_written(store: Store, rows: Array) -> Iterator[tuple[Store, int, int]]:
    """Cut sorted rows into slices, each with the state of the store that has their original values."""
    history = store.catalogue.history
    ends = np.searchsorted(rows, [snapshot.rows for snapshot in history]).tolist()
    writes = [(snapshot, start, stop) for snapshot, start, stop in zip(history, [0, *ends], ends) if start < stop]
    for earlier, together in groupby(writes, lambda write: store.as_of(write[0].id)):
        first, *others = together
        yield earlier, first[1], (others[-1] if others else first)[2]


def _as_stored(field: Field) -> HashedAs:
    return HashedAs((TEXT if field.kind == "category" else field.dtype).name, field.layout)


def _field_hashes(name: str, rows: Rows, form: HashedAs) -> Array:
    # The field was dense when it was first written.
    if isinstance(rows, Ragged) and form.layout == "dense" and len(rows):
        return np.concatenate([_field_hashes(name, Dense(sample[None]), form) for sample in rows.samples()])
    rows = _in_layout(rows, form.layout)
    hashes, dtype = _hashes_of_bits(rows), np.dtype(form.dtype)
    if rows.dtype != dtype and {rows.dtype.kind, dtype.kind} <= NUMBER_KINDS - {"c"}:
        with np.errstate(all="ignore"):
            narrow = rows.converted(lambda values: values.astype(dtype))
            is_exact = _hashes_of_bits(narrow.converted(lambda values: values.astype(rows.dtype))) == hashes
        hashes = np.where(is_exact, _hashes_of_bits(narrow), hashes)
    mixed = _mixed(hashes ^ _HASH.type(xxh3_64_intdigest(name.encode())))
    if isinstance(rows, Dense) and not rows.sample_shape:
        mixed[is_missing(rows.values)] = 0
    return mixed


def is_missing(values: Array) -> Array:
    """A mask of the values that are None, NaN or NaT."""
    return np.equal(values, None) if values.dtype == TEXT else values != values  # type: ignore[call-overload]


def _in_layout(rows: Rows, layout: LayoutName) -> Rows:
    if isinstance(rows, Streamed):
        if layout != "sparse":
            return rows.in_layout(is_ragged=layout == "ragged")
        rows = rows.in_memory()
    if isinstance(rows, Csr):
        rows = rows.without_zeros() if layout == "sparse" else Dense(rows.to_dense())
    if isinstance(rows, Dense) and layout == "sparse" and len(rows.sample_shape) == 1:
        return Csr.from_dense(rows.values)
    if isinstance(rows, Dense) and layout == "ragged" and rows.sample_shape:
        return as_ragged(rows, len(rows.sample_shape))
    return rows


def _hashes_of_bits(rows: Rows) -> Array:
    """A hash of each row's bytes. A row that is a single number is its own hash, which saves a call for each row."""
    if isinstance(rows, Dense) and not rows.sample_shape and rows.dtype != TEXT and rows.dtype.itemsize <= 8:
        return as_bits(rows.values).astype(_HASH)
    return rows.hashes() if len(rows) else np.zeros(0, _HASH)


def _mixed(values: Array) -> Array:
    """Scramble hashes with the last step of SplitMix64, so that the hashes of different fields can be added up."""
    values = (values ^ (values >> 30)) * _HASH.type(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * _HASH.type(0x94D049BB133111EB)
    return values ^ (values >> 31)
