"""Finds out which rows continue the series of the row before. Sequences and offsets in rows both rely on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.errors import UsageError
from zarrloader.manifest.labels import read_labels, scalar_field
from zarrloader.manifest.ordered_cuts import looks_shuffled
from zarrloader.order.sequences import InterleavedSeriesOrder, SeriesOrder
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.store import Store

_SLAB_ROWS = 1 << 20
#: If fewer than this share of the rows have the same `series` value as the row before, the series are taken to be
#: interleaved. This decides which samples exist, so it must never change.
_MOST_REPEATS = 0.1
#: An interleaved series is taken to have lost a row if its next row is this many times as far away as usual.
_MISSED_TURN = 1.5


def series_fields(series: Any) -> tuple[str, ...] | None:
    """Check the option ``series``, and return its field names. None means that ``default_series`` chooses them."""
    if series is None:
        return None
    names = () if series is False else tuple(series) if isinstance(series, list | tuple) else (series,)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"series must be a field's name, a list of names or False, not {series!r}.")
    return tuple(dict.fromkeys(names))


def find_series_order(store: Store, allowed: Array, series: Sequence[str]) -> tuple[SeriesOrder, Array]:
    """The order in which sequences run through the rows, and whether each place in it continues the one before.

    ``allowed`` is a mask over the first rows of the store. A place continues another only if both rows are allowed.
    """
    goes_on = _follows_in_its_source(store, allowed)
    fields = [scalar_field(store, name) for name in series]
    if any(_alternates(store, field) for field in fields):
        series_order, follows = _by_series(read_labels(store, series).codes[: len(allowed)], store.erased)
        follows[1:] &= np.diff(series_order.arranged(np.cumsum(~goes_on))) == 0
    else:
        series_order, follows = SeriesOrder(), goes_on
        for rows, columns in _with_the_row_before(store, fields, allowed):
            for values in columns:
                follows[rows] &= values[1:] == values[:-1]
    own = series_order.arranged(allowed)
    follows[0] = False
    follows[1:] &= own[1:] & own[:-1]
    return series_order, follows


def _by_series(codes: Array, erased: Array) -> tuple[SeriesOrder, Array]:
    """For interleaved series: their order, and whether each place continues the series of the place before."""
    erased = erased[erased < len(codes)]
    if len(erased):  # erased rows have blank values, which could equal those of a real series
        codes = codes.astype(np.int64) + 1
        codes[erased] = 0
    series_order = InterleavedSeriesOrder(codes)
    follows = np.ones(len(codes), bool)
    follows[1:] = np.diff(series_order.arranged(codes)) == 0
    if len(erased):
        # Nothing records which series an erased row belonged to. The only sign is that a series skips a row there.
        rows = series_order.arranged(np.arange(len(codes)))
        distances = np.diff(rows)
        within_series = distances[follows[1:] & (series_order.arranged(codes)[1:] > 0)]
        series_order.spacing = int(np.median(within_series)) if len(within_series) else 1
        passes_erased = np.diff(np.searchsorted(erased, rows)) > 0
        follows[1:] &= ~(passes_erased & (distances >= _MISSED_TURN * series_order.spacing))
    return series_order, follows


def _alternates(store: Store, series: Field) -> bool:
    """Whether the series are interleaved. Only rows from before any append count, so that the answer never changes."""
    values = store.slice(series, 0, min(store.catalogue.history[0].rows, _SLAB_ROWS)).to_dense()
    is_there = np.ones(len(values), bool)
    is_there[store.erased[store.erased < len(values)]] = False
    repeats = (values[1:] == values[:-1]) & is_there[1:] & is_there[:-1]
    return bool(np.count_nonzero(repeats) < _MOST_REPEATS * np.count_nonzero(is_there[1:] | is_there[:-1]))


def _follows_in_its_source(store: Store, allowed: Array) -> Array:
    """For each row, whether it is the next row of the same source file or the first row of another.

    A store that was rewritten from another store has gaps where rows went to other splits.
    """
    goes_on = np.ones(len(allowed), bool)
    for rows, (files, numbers) in _with_the_row_before(store, store.pick(PROVENANCE), allowed):
        if looks_shuffled(files, numbers):
            raise UsageError(
                f"Counting rows needs them in the order of their sources, and {store.storage.url} was shuffled when "
                "it was written. Ingest it again without --shuffle: the loader shuffles the samples."
            )
        goes_on[rows] = np.where(files[1:] == files[:-1], np.diff(numbers) == 1, numbers[1:] == 0)
    return goes_on


def _with_the_row_before(store: Store, fields: list[Field], allowed: Array) -> Iterator[tuple[slice, list[Array]]]:
    """Yield slices of rows with the fields' values. The values begin one row earlier, so that rows can be compared."""
    for start, stop in spans(1, len(allowed), _SLAB_ROWS):
        if allowed[start:stop].any():
            yield slice(start, stop), [store.slice(field, start - 1, stop).to_dense() for field in fields]
