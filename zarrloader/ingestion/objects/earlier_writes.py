"""Finds the rows of a ``zl.write`` that are stored already, so that running a script twice adds nothing twice."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.ingestion.stored.erased_rows import were_erased
from zarrloader.ingestion.stored.identified_rows import IdentifiedRows
from zarrloader.ingestion.stored.stored_sources import StoredSources
from zarrloader.writing.stream import Slab, slab_rows

#: Rows are compared in steps, each this many times as long as the last, so that a difference is found early.
_GROWTH = 8


class StoredPrefix(NamedTuple):
    """The earlier writes whose rows the data begins with, one after another. Erased rows are ignored on both sides."""

    codes: tuple[int, ...] = ()
    rows: int = 0
    #: Whether the data has no other rows than these.
    is_all: bool = False


class _Hashes:
    """The hashes of the data's rows. Slabs are taken from the data only as far as hashes are asked for."""

    def __init__(self, slabs: Iterator[Slab], stored: StoredSources) -> None:
        self._slabs, self._values, self.hasher = slabs, stored.hasher, stored.whole_hasher
        self._hashes = np.zeros((2, 0), np.uint64)

    def between(self, start: int, stop: int) -> Array:
        """Two lines of hashes for a range of rows: by ``StoredSources.hasher``, and by its ``whole_hasher``."""
        parts, rows = [self._hashes], self._hashes.shape[1]
        while rows < stop and (slab := next(self._slabs, None)) is not None:
            values = self._values.hashes(slab)
            parts.append(np.stack([values, values if self.hasher == self._values else self.hasher.hashes(slab)]))
            rows += len(values)
        if len(parts) > 1:
            self._hashes = np.concatenate(parts, axis=1)
        return self._hashes[:, start:stop]


def stored_prefix(slabs: Iterable[Slab], stored: StoredSources, codes: list[int]) -> StoredPrefix:
    """Find which of the earlier writes ``codes`` the data begins with.

    Fields that were added later are not compared.
    """
    if not codes:
        return StoredPrefix()
    ours, by_first_row = _Hashes(without_erased(slabs, stored), stored), stored.by_first_row(codes)
    found, at = tuple[int, ...](), 0
    while len(first := ours.between(at, at + 1)[0]):
        alike = [
            code for code in (*by_first_row.get(int(first[0]), ()), *by_first_row.get(None, ())) if code not in found
        ]
        rows, code = max(_equal_writes(ours, at, stored, alike), default=(0, 0))
        if not rows:
            return StoredPrefix(found, at)
        if not found:
            stored.look_up(codes)  # all in one pass, since a table that has grown has the rows of them all
        found, at = (*found, code), at + rows
    if not found:
        found = tuple(code for code, each in stored.hashed_rows(codes, ours.hasher, 1).items() if not len(each.rows))[
            :1
        ]
    return StoredPrefix(found, at, is_all=bool(found))


def _equal_writes(ours: _Hashes, at: int, stored: StoredSources, codes: list[int]) -> Iterator[tuple[int, int]]:
    """For each of these writes that the data repeats from row ``at`` on: its number of rows, and its code."""
    most = _GROWTH
    while codes:
        found, codes = stored.hashed_rows(codes, ours.hasher, most), []
        for code, (_, theirs) in found.items():
            if np.array_equal(ours.between(at, at + len(theirs))[1], theirs):
                if len(stored.rows(code)) > most:
                    codes.append(code)
                else:
                    yield len(theirs), code
        most *= _GROWTH


def without_stored(
    slabs: Iterable[Slab], first: int, known: IdentifiedRows | None, counts: list[int]
) -> Iterator[Slab]:
    """Leave out the first ``first`` rows, and the rows that are ``known``.

    Each slab adds their number to ``counts``.
    """
    for slab in slabs:
        is_stored = np.arange(slab_rows(slab)) < first
        if known and not is_stored.all():
            is_stored |= known.has(slab)
        first -= len(is_stored)
        counts.append(int(is_stored.sum()))
        yield from _without(slab, is_stored)


def _without(slab: Slab, unwanted: Array) -> Iterator[Slab]:
    if not unwanted.any():
        yield slab
    elif len(kept := np.flatnonzero(~unwanted)):
        yield {name: rows[kept] for name, rows in slab.items()}


def without_erased(slabs: Iterable[Slab], stored: StoredSources, counts: list[int] | None = None) -> Iterator[Slab]:
    """Leave out the rows that equal erased ones. Each slab adds their number to ``counts``."""
    for slab in slabs:
        is_erased = were_erased(stored.record.erased, slab)
        if counts is not None:
            counts.append(int(is_erased.sum()))
        yield from _without(slab, is_erased)
