"""Records the hashes of erased rows in the list of sources, so that no append brings those rows back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.ingestion.record import ErasedRows
from zarrloader.ingestion.stored.stored_sources import StoredSources
from zarrloader.rows import Rows
from zarrloader.store.store import Store
from zarrloader.text import plural


def sources_after_erasing(store: Store, rows: Array) -> dict[str, Any]:
    """The list of sources as it will be once these rows are erased. ``store`` must still have their values."""
    stored = StoredSources(store)
    record, hasher = stored.record, stored.hasher
    earlier = [each.hashes for each in record.erased if each.hasher == hasher]
    others = [each for each in record.erased if each.hasher != hasher]
    erased = ErasedRows(hasher, np.unique(np.concatenate([*earlier, hasher.stored_hashes(store, rows)])))
    # If a source's first row is erased, its hash is dropped. The next append then hashes the first row that is left.
    is_gone = erased.has(np.array([int(source.first_row or "0", 16) for source in record.sources], np.uint64))
    sources = tuple(replace(source, first_row="") if gone else source for source, gone in zip(record.sources, is_gone))
    return store.sources() | replace(record, sources=sources, erased=(*others, erased)).encode()


def were_erased(erased: Sequence[ErasedRows], slab: Mapping[str, Rows]) -> Array:
    """A mask of the slab's rows that equal an erased row."""
    found = np.zeros(len(next(iter(slab.values()))), bool)
    for each in erased:
        found |= each.has(each.hasher.hashes(slab))
    return found


def about_erased(count: int) -> str:
    return f"Left out {plural(count, 'row')} with the values of rows that were erased from the repository."
