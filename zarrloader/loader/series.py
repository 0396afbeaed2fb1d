"""Which rows of a store follow one another, as a sequence needs them to."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from zarrloader.arrays import Array, expand_ranges, spans
from zarrloader.errors import UsageError
from zarrloader.manifest.labels import read_labels, scalar_field, time_field
from zarrloader.manifest.stretches import looks_shuffled
from zarrloader.sampling.sequences import BySeries, Lineup, Runs
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.store import Store

_SLAB_ROWS = 1 << 20
#: Series alternate if fewer than this share of the rows follow one of their own. It never changes.
_MOST_REPEATS = 0.1
#: Times are only looked at for a notice, so a part of a large store will do.
_TIMED_ROWS = 1 << 20
_LONGEST_STEP = 1.5


def runs_in(store: Store, allowed: Array, series: str | None) -> tuple[Lineup, Runs]:
    """``allowed`` is a mask over the first rows of the store. The runs count in the lineup."""
    goes_on = _follows_in_its_source(store, allowed)
    if series is None:
        return Lineup(), Runs.of(allowed, goes_on)
    field = scalar_field(store, series)
    if not _alternates(store, field):
        for rows, (values,) in _with_the_row_before(store, [field], allowed):
            goes_on[rows] &= values[1:] == values[:-1]
        return Lineup(), Runs.of(allowed, goes_on)
    codes = read_labels(store, series).codes[: len(allowed)]
    lineup = BySeries(codes)
    follows = np.ones(len(allowed), bool)
    for by_row in (codes, np.cumsum(~goes_on)):
        follows[1:] &= np.diff(lineup.lined_up(by_row)) == 0
    return lineup, Runs.of(lineup.lined_up(allowed), follows)


def _alternates(store: Store, series: Field) -> bool:
    """By the rows before any append, so that the answer never changes."""
    values = store.slice(series, 0, min(store.catalogue.history[0].rows, _SLAB_ROWS)).to_dense()
    return bool(np.count_nonzero(values[1:] == values[:-1]) < _MOST_REPEATS * (len(values) - 1))


def uneven_times(store: Store, lineup: Lineup, runs: Runs, rows: int) -> str | None:
    """Words for the first place where the store's time, if it has one, does not move on as it mostly does."""
    field = time_field(store)
    if field is None:
        return None
    # Lining up needs every row.
    first = int(runs.starts[0])
    start, stop = (0, rows) if isinstance(lineup, BySeries) else (first, min(rows, first + _TIMED_ROWS))
    times = lineup.lined_up(store.slice(field, start, stop).to_dense())
    places = expand_ranges(runs.starts - start, np.maximum(np.minimum(runs.stops, stop) - runs.starts - 1, 0))
    steps = times[places + 1] - times[places]
    if not len(steps):
        return None
    usual = np.sort(steps)[len(steps) // 2]
    # Months differ in length, and clocks waver.
    odd = ~((times[places + 1] > times[places]) & (steps <= usual * _LONGEST_STEP))
    if not odd.any():
        return None
    place = places[odd.argmax()]
    return (
        f"Sequences follow the rows, and {field.name} does not always move on evenly within them: from "
        f"{times[place]} to {times[place + 1]}, for one. They need each series in order of time, and a value of "
        "series for each stretch that they may not leave."
    )


def _follows_in_its_source(store: Store, allowed: Array) -> Array:
    """A store that was rewritten from another has gaps where rows went to other splits."""
    goes_on = np.ones(len(allowed), bool)
    for rows, (files, numbers) in _with_the_row_before(store, store.pick(PROVENANCE), allowed):
        if looks_shuffled(files, numbers):
            raise UsageError(
                f"sequence needs the rows in the order of their sources, and {store.storage.url} was shuffled when "
                "it was written. Ingest it again without --shuffle: the loader shuffles the sequences."
            )
        goes_on[rows] = np.where(files[1:] == files[:-1], np.diff(numbers) == 1, numbers[1:] == 0)
    return goes_on


def _with_the_row_before(store: Store, fields: list[Field], allowed: Array) -> Iterator[tuple[slice, list[Array]]]:
    """Slabs of rows, and the fields' values from one row earlier on."""
    for start, stop in spans(1, len(allowed), _SLAB_ROWS):
        if allowed[start:stop].any():
            yield slice(start, stop), [store.slice(field, start - 1, stop).to_dense() for field in fields]
