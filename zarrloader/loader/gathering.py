"""Stored rows to the rows of samples: sequences are unfolded, features chosen and types changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zarrloader import kernel
from zarrloader.arrays import Array, expand_ranges
from zarrloader.casting import Cast
from zarrloader.loader.batch_spec import BATCH_CODES, PLACE, START, BatchSpec, Gathered
from zarrloader.loader.subset import lineup_of
from zarrloader.manifest.split_view import SplitView
from zarrloader.rows import Csr, Dense, Rows, as_rows, concatenate
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import ROW, SOURCE, Field

#: Some consecutive samples of what was read: where they start and where they stop.
Part = tuple[Gathered, int, int]

_CAST = Cast(may_round=True, advice=": it would overflow or lose a fraction. Choose a wider dtype.")


class _Columns:
    """Some columns of a field. Sparse rows are never expanded for it."""

    def __init__(self, numbers: Sequence[int], width: int, keeps_indices_sorted: bool) -> None:
        self._numbers = np.array(numbers)
        self._marks = np.isin(np.arange(width), self._numbers)
        self._new_numbers = np.zeros(width, np.int32)
        self._new_numbers[self._numbers] = np.arange(len(numbers))
        self._must_sort = keeps_indices_sorted and bool((np.diff(self._numbers) < 0).any())

    def of(self, rows: Rows) -> Rows:
        if not isinstance(rows, Csr):
            return rows.columns(self._numbers)
        places = kernel.marked_places(rows.indices, self._marks)
        indices = self._new_numbers.take(rows.indices.take(places))
        chosen = Csr(rows.data.take(places), indices, np.searchsorted(places, rows.indptr), len(self._numbers))
        return chosen.transposed().transposed() if self._must_sort else chosen


class Gatherer:
    def __init__(self, spec: BatchSpec, new_codes: Mapping[str, Array] | None = None) -> None:
        """``new_codes`` has, for some categorical fields, what each code becomes. The last is for a missing value."""
        self._spec = spec
        self._new_codes = new_codes or {}
        self._fields = {field.name: field for field in spec.fields}
        conversions = [each for each in spec.conversions if each.field in self._fields]
        self._dtypes = {each.field: each.dtype for each in conversions if each.dtype is not None}
        self._columns = {
            each.field: _Columns(each.columns, self._fields[each.field].shape[0], spec.sparse)
            for each in conversions
            if each.columns
        }
        #: Whether the samples of one part are views of it.
        self.only_cuts = not (conversions or spec.sequence or new_codes)

    def join(self, parts: Sequence[Part]) -> Gathered:
        if not parts:  # a rank may have no row left for the last step
            numbers = Dense(np.zeros(0, np.int64))
            nothing = {field.name: layout_of(self._spec.as_given(field)).empty() for field in self._spec.fields}
            return nothing | {ROW: numbers, SOURCE: numbers, PLACE: Dense(np.zeros((0, 2), np.int64))}
        first, *others = map(self._samples, parts)
        if not others:
            return first
        return {name: concatenate([rows, *(other[name] for other in others)]) for name, rows in first.items()}

    def _samples(self, part: Part) -> Gathered:
        content, start, stop = part
        if self.only_cuts:
            return {name: rows[start:stop] for name, rows in content.items()}
        length = self._spec.sequence
        samples = {}
        for name, rows in content.items():
            if name not in self._fields:
                samples[name] = rows[start:stop]
            elif length is None:
                samples[name] = self._converted(name, rows[start:stop])
            else:
                unfolded = self._converted(name, _unfolded(rows, content[START].to_dense()[start:stop], length))
                samples[name] = _folded(unfolded, length)
        return samples

    def _converted(self, name: str, rows: Rows) -> Rows:
        if name in self._columns:
            rows = self._columns[name].of(rows)
        if name in self._new_codes:
            rows = rows.converted(self._new_codes[name].take)
        if name in self._dtypes:
            rows = rows.converted(partial(_CAST.apply, dtype=self._dtypes[name], where=f"In {name}"))
        return rows


def _unfolded(rows: Rows, starts: Array, length: int) -> Rows:
    """``length`` rows from each start on, end to end."""
    if type(rows) is not Dense:
        return rows[expand_ranges(starts, np.full(len(starts), length))]
    # As one item each, the rows of a sample take a single copy.
    values = np.ascontiguousarray(rows.values)
    every_sample = as_strided(
        values, (len(values) - length + 1, length * values[0].size), (values.strides[0], values.itemsize)
    )
    return Dense(every_sample[starts].reshape(-1, *values.shape[1:]))


def _folded(rows: Rows, length: int) -> Rows:
    values = rows.to_dense()
    return as_rows(values.reshape(-1, length, *values.shape[1:]))


def read_part(split: SplitView, spec: BatchSpec, rows: Array) -> Part:
    """These samples, read apart from any pass."""
    content: Gathered = {ROW: Dense(rows), PLACE: Dense(np.zeros((len(rows), 2), np.int64))}
    wanted = rows
    if spec.sequence is not None:
        wanted, starts = lineup_of(split).rows_under(rows, spec.sequence)
        content[START] = Dense(starts)
    content |= {field.name: _with_wide_codes(field, split.store.take(field, wanted)) for field in spec.fields}
    return content, 0, len(rows)


def _with_wide_codes(field: Field, stored: Rows) -> Rows:
    """As the kernel gives them."""
    return Dense(stored.to_dense().astype(BATCH_CODES)) if field.kind == "category" else stored
