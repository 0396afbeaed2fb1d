"""Which rows of a store follow one another, as a sequence needs them to."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.errors import UsageError
from zarrloader.manifest.labels import scalar_field
from zarrloader.manifest.stretches import looks_shuffled
from zarrloader.sampling.sequences import Runs
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.store import Store

_SLAB_ROWS = 1 << 20


def runs_in(store: Store, allowed: Array, series: str | None) -> Runs:
    """``allowed`` is a mask over the first rows of the store."""
    goes_on = _follows_in_its_source(store, allowed)
    if series is not None:
        for rows, (values,) in _with_the_row_before(store, [scalar_field(store, series)], allowed):
            goes_on[rows] &= values[1:] == values[:-1]
    return Runs.of(allowed, goes_on)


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
