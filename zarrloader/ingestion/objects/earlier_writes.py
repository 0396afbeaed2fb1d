"""Find an earlier write that had the same rows as this one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from zarrloader.arrays import Array
from zarrloader.ingestion.stored.erased_rows import were_erased
from zarrloader.ingestion.stored.stored_sources import StoredSources
from zarrloader.writing.stream import Slab

#: The rows so far are compared whenever they have grown this many times, so that a difference shows early.
_GROWTH = 8


def equal_write(slabs: Iterable[Slab], names: Collection[str], stored: StoredSources, codes: list[int]) -> int | None:
    """The one of these writes that had the same rows in the same order. ``names`` are the fields that the data gives.

    Erased rows count on neither side. Slabs are drawn only for as long as some write could be equal.
    """
    hasher, parts, rows, compared = stored.hasher_with(names), list[Array](), 0, 0
    for slab in without_erased(slabs, stored) if codes else ():
        if not parts:
            by_first_row = stored.by_first_row(codes)
            first = int(stored.hasher.hashes({name: values[:1] for name, values in slab.items()})[0])
            codes = [*by_first_row.get(first, ()), *by_first_row.get(None, ())]
        parts.append(hasher.hashes(slab) if codes else np.zeros(0, np.uint64))
        rows += len(parts[-1])
        if rows > _GROWTH * compared:
            parts, compared = [ours := np.concatenate(parts)], rows
            codes = [
                code
                for code, (_, theirs) in stored.hashed_rows(codes, hasher, most=rows).items()
                if len(stored.rows(code)) >= rows and np.array_equal(ours[: len(theirs)], theirs)
            ]
        if not codes:
            return None
    ours = np.concatenate([np.zeros(0, np.uint64), *parts])
    found = stored.hashed_rows(codes if rows else [code for code in codes if not len(stored.rows(code))], hasher)
    return next((code for code, (_, theirs) in found.items() if np.array_equal(ours, theirs)), None)


def without_erased(slabs: Iterable[Slab], stored: StoredSources, counts: list[int] | None = None) -> Iterator[Slab]:
    """``counts`` gets the number of rows that are left out of each slab."""
    for slab in slabs:
        is_erased = were_erased(stored.record.erased, slab)
        if counts is not None:
            counts.append(int(is_erased.sum()))
        if not is_erased.any():
            yield slab
        elif len(kept := np.flatnonzero(~is_erased)):
            yield {name: rows[kept] for name, rows in slab.items()}
