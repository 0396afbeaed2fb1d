"""``StoredSources``, which finds the stored rows that came from each source, and hashes them.

Appends compare those hashes with the hashes of their own rows.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.ingestion.patterns import SPLIT
from zarrloader.ingestion.plan.subjects import ID, SUBJECT
from zarrloader.ingestion.record import SourceRecord, SourceRowRange
from zarrloader.sources.nifti import AFFINE
from zarrloader.store.schema import PROVENANCE, SOURCE_FILE, SOURCE_ROW, Field
from zarrloader.store.store import Store
from zarrloader.writing.row_hashes import RowHasher

_NO_ROWS = np.zeros(0, np.int64)


class HashedRows(NamedTuple):
    """A source's stored rows, in the order that they had in the source, and their hashes."""

    rows: Array
    hashes: Array


def first_fields(store: Store) -> list[Field]:
    """The fields that the first write made, in the types that they had then."""
    first = store.as_of(store.catalogue.history[0].id)
    return [field for name, field in first.fields.items() if name not in (*PROVENANCE, *first.catalogue.added)]


def _fields_from_paths(record: SourceRecord) -> set[str]:
    """The fields that came from paths, for an older store that records no hasher.

    They are its folder levels, its placeholders and its ``key=value`` folders.
    """
    recipe = record.recipes[0]
    placeholders = re.findall(r"\{(\w+)\}", " ".join(recipe.fields.values()))
    return {SPLIT, *(recipe.path_fields or ()), *placeholders, *re.findall("([^=/]+)=", record.sources[0].path)}


class StoredSources:
    """A source is named by its ``source_file`` code. Every method leaves out the erased rows."""

    def __init__(self, store: Store, record: SourceRecord | None = None) -> None:
        self.store, self.record = store, record or SourceRecord.of(store)
        #: For each source that has been looked up: its stored rows' ``source_row`` in ascending order, and those rows.
        self._own: dict[int, tuple[Array, Array]] = {}
        #: The hashes of first rows that the list of sources did not have, and that were computed from the store.
        self._found_first_rows: dict[int, int] = {}

    @cached_property
    def hasher(self) -> RowHasher:
        """Hashes the fields that come from the files' content.

        It omits those from paths, which renaming would change.
        """
        if self.record.hasher:
            return self.record.hasher
        fields, from_paths = first_fields(self.store), _fields_from_paths(self.record)
        return RowHasher.of_fields([field for field in fields if field.name not in from_paths] or fields)

    @cached_property
    def whole_hasher(self) -> RowHasher:
        """Hashes all the fields that the first write made.

        The exception is an ``id`` or ``subject`` that was taken from a NIfTI file's name, so that a renamed copy is
        recognised.
        """
        in_files, recipes = self.hasher.fields, self.record.recipes
        is_a_file_name = AFFINE in in_files and ID not in in_files and bool(recipes) and not recipes[0].fields
        names = {ID, SUBJECT}.difference(in_files) if is_a_file_name else ()
        return RowHasher.of_fields(each for each in first_fields(self.store) if each.name not in names)

    def parts(self, code: int) -> tuple[SourceRowRange, ...]:
        """The ranges of stored rows that this source has, in its order.

        Some may be stored under another source's name.
        """
        return self.record.sources[code].parts or (SourceRowRange(code, 0, self.next_row(code)),)

    def next_row(self, code: int) -> int:
        """The ``source_row`` that the next row of this source would get."""
        self.look_up([code])
        numbers, _ = self._own[code]
        return int(numbers[-1]) + 1 if len(numbers) else 0

    def rows(self, code: int) -> Array:
        """The source's stored rows in the source's order, whether or not the store is shuffled."""
        self.look_up([code])
        if not self.record.sources[code].parts and not len(self.store.erased):
            return self._own[code][1]
        found = [_NO_ROWS]
        for part in self.parts(code):
            numbers, rows = self._own[part.code]
            found.append(rows[slice(*np.searchsorted(numbers, [part.start, part.stop]))])
        rows = np.concatenate(found)
        return rows[~self._is_erased(rows)]

    def hashed_rows(self, codes: Collection[int], hasher: RowHasher, most: int | None = None) -> dict[int, HashedRows]:
        """The rows of each source, or its first ``most``, with their hashes. They are read in one pass.

        A row that equals an erased row is left out, just as it is left out of whatever is appended.
        """
        self.look_up(codes)
        of_each = [self.rows(code)[:most] for code in codes]
        rows = np.concatenate([_NO_ROWS, *of_each])
        hashes, is_kept = hasher.stored_hashes(self.store, rows), np.ones(len(rows), bool)
        for erased in self.record.erased:
            is_kept &= ~erased.has(hashes if erased.hasher == hasher else erased.hasher.stored_hashes(self.store, rows))
        places = (slice(*ends) for ends in pairwise(offsets_of(list(map(len, of_each))).tolist()))
        return {code: HashedRows(rows[at][is_kept[at]], hashes[at][is_kept[at]]) for code, at in zip(codes, places)}

    def parts_through(self, code: int, last_row: int) -> tuple[SourceRowRange, ...]:
        """The source's ``parts``, cut off after its stored row ``last_row``."""
        parts = self.parts(code)
        for count, part in enumerate(parts):
            numbers, rows = self._own[part.code]
            for number in numbers[rows == last_row].tolist():
                if part.start <= number < part.stop:
                    return (*parts[:count], part._replace(stop=number + 1))
        return parts

    def completed_record(self) -> SourceRecord:
        """The list of sources with the hashes that had to be computed, so that no later append computes them again."""
        return replace(self.record, hasher=self.hasher).with_first_rows(self._found_first_rows)

    def look_up(self, codes: Collection[int]) -> None:
        """Find the stored rows of many sources in one pass over the store, and keep them for the other methods."""
        parts = {part.code for code in codes for part in self.record.sources[code].parts}
        if not (wanted := sorted(code for code in {*codes, *parts} if code not in self._own)):
            return
        rows, files, numbers = map(np.concatenate, zip((_NO_ROWS,) * 3, *self._provenance(wanted)))
        order = np.lexsort((numbers, files))
        ends = np.searchsorted(files[order], wanted, "right").tolist()
        for code, start, stop in zip(wanted, [0, *ends], ends):
            self._own[code] = numbers[order[start:stop]], rows[order[start:stop]]

    def by_first_row(self, codes: Collection[int]) -> dict[int | None, list[int]]:
        """The sources, grouped by the hash of their first row. The key None has those whose first row was erased."""
        sources = self.record.sources
        if lacking := [code for code in codes if not sources[code].first_row and code not in self._found_first_rows]:
            rows = self._first_rows(lacking)
            hashes = self.hasher.stored_hashes(self.store, np.array(list(rows.values()), np.int64))
            self._found_first_rows |= dict(zip(rows, hashes.tolist()))
        known = self._found_first_rows | {
            code: int(sources[code].first_row, 16) for code in codes if sources[code].first_row
        }
        hashes = np.array(list(known.values()), np.uint64)
        is_erased = np.zeros(len(known), bool)
        for erased in self.record.erased:
            is_erased |= erased.has(hashes)
        wanted, found = set(codes), dict[int | None, list[int]]()
        for (code, first), gone in zip(known.items(), is_erased.tolist()):
            if code in wanted:
                found.setdefault(None if gone else first, []).append(code)
        return found

    def _first_rows(self, codes: list[int]) -> dict[int, int]:
        """The first remaining row of each source. All sources may be asked for, so their other rows are not kept."""
        in_parts = [code for code in codes if self.record.sources[code].parts]
        self.look_up(in_parts)
        found = {code: int(rows[0]) for code in in_parts if len(rows := self.rows(code))}
        least: dict[int, tuple[int, int]] = {}
        for rows, files, numbers in self._provenance(sorted(set(codes) - set(in_parts))):
            order = np.lexsort((numbers, files))
            order = order[~self._is_erased(rows[order])]
            firsts = order[np.flatnonzero(np.diff(files[order], prepend=-1))]
            for code, *place in zip(files[firsts].tolist(), numbers[firsts].tolist(), rows[firsts].tolist()):
                least[code] = min(least.get(code, (place[0], place[1])), (place[0], place[1]))
        return found | {code: row for code, (_, row) in least.items()}

    def _provenance(self, codes: list[int]) -> Iterator[tuple[Array, Array, Array]]:
        """One slab at a time: the stored rows of these sources, with their ``source_file`` and their ``source_row``."""
        for start, slab in self.store.slabs(self.store.fields[SOURCE_FILE]) if codes else ():
            files = slab.to_dense()
            if len(places := np.flatnonzero(np.isin(files, codes))):
                yield start + places, files[places], self.store.arrays[SOURCE_ROW].take(start + places)

    def _is_erased(self, rows: Array) -> Array:
        erased = self.store.erased
        return np.searchsorted(erased, rows, "right") > np.searchsorted(erased, rows)
