"""Groups the rows of a plan by their files, and hashes them.

An append uses the hashes to find the rows that the store has already, and ``compare`` to check a file against them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, expand_ranges, rank_within
from zarrloader.ingestion.prepare import PreparedIngest
from zarrloader.ingestion.record import SourceRowRange
from zarrloader.ingestion.stored.erased_rows import were_erased
from zarrloader.ingestion.stored.stored_sources import StoredSources
from zarrloader.sources.file import Source
from zarrloader.store.schema import PROVENANCE
from zarrloader.writing.filtered_stream import FilteredStream
from zarrloader.writing.row_hashes import RowHasher
from zarrloader.writing.stream import slab_rows


@dataclass(eq=False)
class PlannedFile:
    """A file that gives rows. An append fills in the later attributes as it finds out which of those rows are new."""

    source: Source
    is_a_table: bool
    #: Whether the whole file is one sample.
    is_a_sample: bool = False
    #: The file's rows in the plan's stream, as ranges of (start, length).
    stretches: list[tuple[int, int]] = field(default_factory=list)
    #: If a stored source has the same name and the file has changed since, that source's ``source_file`` code.
    changed: int | None = None
    #: A mask of the file's rows that are to be added. None means all of them.
    is_new: Array | None = None
    #: Where the store holds the rows of this file that are not new.
    stored_parts: tuple[SourceRowRange, ...] = ()
    #: Whether another file of this append brings the same new rows. If so, this file is not recorded this time.
    is_superseded: bool = False

    @property
    def rows(self) -> int:
        return sum(length for _, length in self.stretches)

    @property
    def new_rows(self) -> int:
        return self.rows if self.is_new is None else int(self.is_new.sum())

    @property
    def places(self) -> Array:
        """The position of each of the file's rows in the plan's stream."""
        return expand_ranges(*np.array(self.stretches, np.int64).T)


class FileHashes(NamedTuple):
    """The hashes of a file's rows. Rows that equal an erased row are left out."""

    #: The position of each hashed row within the file.
    numbers: Array
    #: ``values`` covers what the file itself holds. ``whole`` also covers the fields from paths and label tables.
    values: Array
    whole: Array


def planned_files(prepared: PreparedIngest) -> list[PlannedFile]:
    """Return the files that give at least one row."""
    tables = {file.source.url for file in prepared.inventory.files if file.contents.table}
    files: dict[str, PlannedFile] = {}
    in_order = sorted(zip(prepared.plan.segments, prepared.stream.offsets.tolist()), key=lambda each: each[0].first_row)
    for segment, start in in_order:
        source = segment.source
        if (file := files.get(source.name)) is None:
            file = files[source.name] = PlannedFile(source, source.url in tables)
        main = next(iter(segment.extracts.values()), None)
        file.is_a_sample = not file.stretches and main is not None and main.axis is None
        file.stretches.append((start, segment.rows))
    return [file for file in files.values() if file.rows]


def hash_files(
    prepared: PreparedIngest, files: Sequence[PlannedFile], stored: StoredSources, memory: int
) -> dict[PlannedFile, FileHashes]:
    """Hash the rows of these files, in one pass over the plan's stream."""
    if not files:
        return {}
    mask = _mask_of(files, prepared.stream.rows)
    stream = FilteredStream(prepared.stream, mask)
    fields = [each for each in prepared.geometry.fields if each.name not in PROVENANCE]
    values, whole = stored.hasher, stored.whole_hasher
    found = np.empty((2, stream.rows), np.uint64)
    is_erased, at = np.empty(stream.rows, bool), 0
    with closing(stream.portion(fields, 0, stream.rows, memory, None).slabs()) as slabs:
        for slab in slabs:
            rows = slice(at, at := at + slab_rows(slab))
            found[:, rows] = values.hashes(slab)
            if whole != values:
                found[1, rows] = whole.hashes(slab)
            is_erased[rows] = were_erased(stored.record.erased, slab)
    hashed, read = {}, np.flatnonzero(mask)
    for file in files:
        places = np.searchsorted(read, file.places)
        numbers = np.flatnonzero(~is_erased[places])
        hashed[file] = FileHashes(numbers, *found[:, places[numbers]])
    return hashed


def hash_field(
    prepared: PreparedIngest, files: Sequence[PlannedFile], key: RowHasher, memory: int
) -> dict[PlannedFile, Array]:
    """Hash the one field of ``key`` in every row of the files. No other field is read."""
    mask = _mask_of(files, prepared.stream.rows)
    stream, fields = (
        FilteredStream(prepared.stream, mask),
        [each for each in prepared.geometry.fields if each.name in key.fields],
    )
    with closing(stream.portion(fields, 0, stream.rows, memory, None).slabs()) as slabs:
        hashes = np.concatenate([key.hashes(slab) for slab in slabs])
    read = np.flatnonzero(mask)
    return {file: hashes[np.searchsorted(read, file.places)] for file in files}


def _mask_of(files: Iterable[PlannedFile], rows: int) -> Array:
    mask = np.zeros(rows, bool)
    for file in files:
        for start, length in file.stretches:
            mask[start : start + length] = True
    return mask


def among(hashes: Array, others: Array) -> Array:
    """Return a mask of the ``hashes`` that occur in ``others``.

    A hash that occurs there twice matches at most twice.
    """
    others, (_, kinds) = np.sort(others), np.unique(hashes, return_inverse=True)
    return rank_within(kinds) < np.searchsorted(others, hashes, "right") - np.searchsorted(others, hashes)
