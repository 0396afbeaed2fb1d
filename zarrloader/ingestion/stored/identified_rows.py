"""Recognises a stored row by its identifier and its values, in whichever file or batch it comes again."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from zarrloader.arrays import Array
from zarrloader.ingestion.record import SourceRowRange
from zarrloader.ingestion.stored.stored_sources import StoredSources
from zarrloader.rows import Rows
from zarrloader.store.schema import SOURCE_FILE, SOURCE_ROW
from zarrloader.writing.row_hashes import RowHasher

CALLED_AN_ID = re.compile(r"(^|[\W_])(?i:id|key|index|idx)$|[a-z]I[dD]$")


@dataclass(frozen=True)
class IdentifiedRows:
    """The stored rows, indexed by a field that has a different value in each of them."""

    stored: StoredSources
    #: Hashes only the identifier.
    key: RowHasher
    #: The sorted hashes of the stored identifiers, and the row that has each.
    keys: Array
    rows: Array

    def rows_with(self, keys: Array) -> Array:
        """The stored row for each hashed identifier, or -1."""
        places = np.searchsorted(self.keys, keys) % len(self.keys)
        return np.where(self.keys[places] == keys, self.rows[places], -1)

    def are_equal(self, rows: Array, hashes: Array) -> Array:
        """A mask of the rows whose values have these hashes, either as first written or as corrected since."""
        equal = np.zeros(len(rows), bool)
        for corrected in (False, True):
            left = (rows >= 0) & ~equal
            equal[left] = self.stored.hasher.stored_hashes(self.stored.store, rows[left], corrected) == hashes[left]
        return equal

    def has(self, slab: Mapping[str, Rows]) -> Array:
        rows = self.rows_with(self.key.hashes(slab))
        return self.are_equal(rows, self.stored.hasher.hashes(slab)) if (rows >= 0).any() else rows >= 0

    def parts(self, rows: Array) -> list[SourceRowRange]:
        """The ranges that these stored rows have in their source files."""
        if not len(rows):
            return []
        arrays, rows = self.stored.store.arrays, np.unique(rows)
        codes, numbers = arrays[SOURCE_FILE].take(rows), arrays[SOURCE_ROW].take(rows)
        order = np.lexsort((numbers, codes))
        ends = np.flatnonzero((np.diff(codes[order]) != 0) | (np.diff(numbers[order]) != 1)) + 1
        return [
            SourceRowRange(int(codes[run[0]]), int(numbers[run[0]]), int(numbers[run[-1]]) + 1)
            for run in np.split(order, ends)
        ]


def identified_rows(stored: StoredSources) -> IdentifiedRows | None:
    """Index the rows by the first id or time that differs in all of them.

    The result is None if there is no such field. Two equal rows may then really be two samples, so both are kept.
    """
    store = stored.store
    for name, form in stored.hasher.fields.items():
        field = store.fields.get(name)
        if field and not field.shape and (CALLED_AN_ID.search(name) or name == "obs_names" or field.kind == "time"):
            key, rows = RowHasher({name: form}), np.delete(np.arange(store.rows), store.erased)
            keys, places = np.unique(key.stored_hashes(store, rows), return_index=True)
            if len(keys) == len(rows) > 0:
                return IdentifiedRows(stored, key, keys, rows[places])
    return None
