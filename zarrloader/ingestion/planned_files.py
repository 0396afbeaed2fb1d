"""The rows of a plan file by file, and their hashes."""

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
    """A file that gives rows, and what is known about them so far."""

    source: Source
    is_a_table: bool
    #: Whether all of the file is one sample.
    is_a_sample: bool = False
    #: Its rows in the plan's stream, as the start and the length of each stretch.
    stretches: list[tuple[int, int]] = field(default_factory=list)
    #: The code of the stored source that has its name, if the file has changed since.
    changed: int | None = None
    #: Which of its rows are added. None stands for all of them.
    is_new: Array | None = None
    #: Where the store has those of its rows that it holds already.
    stored_parts: tuple[SourceRowRange, ...] = ()
    #: Whether another file of this append brings its new rows. The record leaves it out until a later append.
    is_superseded: bool = False

    @property
    def rows(self) -> int:
        return sum(length for _, length in self.stretches)

    @property
    def new_rows(self) -> int:
        return self.rows if self.is_new is None else int(self.is_new.sum())

    @property
    def places(self) -> Array:
        return expand_ranges(*np.array(self.stretches, np.int64).T)


class FileHashes(NamedTuple):
    """Of a file's rows, without those that equal an erased one."""

    #: Which rows of the file they are.
    numbers: Array
    #: Of the values in the file, and of those together with the fields from paths and labels.
    values: Array
    whole: Array


def planned_files(prepared: PreparedIngest) -> list[PlannedFile]:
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
    """Read the files in one pass."""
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
    """For every row of the files, the hash of the one field that ``key`` has. No other field is read."""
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
    """Which hashes are among the others. One that is there twice accounts for the first two."""
    others, (_, kinds) = np.sort(others), np.unique(hashes, return_inverse=True)
    return rank_within(kinds) < np.searchsorted(others, hashes, "right") - np.searchsorted(others, hashes)
