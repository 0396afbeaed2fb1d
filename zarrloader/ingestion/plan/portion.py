"""Reads a range of a plan's rows from the source files. This is where an ingest reads its values.

``stream`` makes a ``SourcePortion`` for each task of ``writing``, which may run in another process. The portion yields
slabs, which are a few MB of consecutive rows, already in each field's type and layout.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, power_of_two
from zarrloader.errors import ZarrloaderError
from zarrloader.ingestion.plan.plan import PlannedField
from zarrloader.ingestion.plan.segments import FieldExtract, RowSegment
from zarrloader.ingestion.plan.small_files import alike_runs, read_joined
from zarrloader.media import with_decoded_shapes
from zarrloader.media.errors import UndecodableRow
from zarrloader.media.masks import require_aligned
from zarrloader.rows import Dense, Ragged, Rows, as_ragged, as_rows, concatenate
from zarrloader.sources.file import SMALL_FILE, OpenSource
from zarrloader.sources.protocol import RowReader
from zarrloader.storage.parallel import parallel_map, stop_if_abandoned
from zarrloader.store.schema import SOURCE_ROW
from zarrloader.writing.stream import (
    MOST_UNEVEN_ROWS,
    SLAB_BYTES,
    SLAB_SHARE,
    Slab,
    StoredField,
    is_streamed,
    join_slabs,
)

#: The share of a task's memory for the readers of one file. Files that are fetched ahead get as much again.
_READER_SHARE = 1 / 4
_MOST_READER_BYTES = 256 << 20
#: An array whose rows are at most this share of the largest array's is not counted when reader memory is divided.
_SMALL_ARRAY_SHARE = 1 / 16
#: The size of the Python objects around one field's rows. It outweighs the values if each file is one small sample.
_CONTAINER_BYTES = 300
#: HDF5 chunks are often this many samples wide, and cutting through them is slower.
_USUAL_CHUNK_SAMPLES = 64
#: The size of texts and ragged rows is unknown, so a few are read first. Each next read may be this many times larger.
_FIRST_UNEVEN_ROWS, _UNEVEN_GROWTH = 16, 8


class FieldToRead(NamedTuple):
    """A field, with how its values are converted (``planned``) and how they will be stored (``stored``)."""

    planned: PlannedField
    stored: StoredField

    @property
    def name(self) -> str:
        return self.planned.spec.name


@dataclass(frozen=True)
class SourcePortion:
    """The rows from ``start`` to ``stop``, counted from the beginning of the first of the ``segments``."""

    fields: Sequence[FieldToRead]
    segments: Sequence[RowSegment]
    start: int
    stop: int
    memory: int
    #: A folder for temporary files, for readers that cannot hold enough in memory.
    scratch: str | None = None
    #: Whether only a few rows are wanted, so that readers should not prepare for reading the rest.
    only_a_sample: bool = False

    def slabs(self) -> Generator[Slab, None, None]:
        """Yield the rows in order. Small reads are joined, and a row that is too large to hold is a slab by itself."""
        full = self._slab_bytes / 2
        held: list[Slab] = []
        size = 0
        with closing(self._small_slabs()) as small_slabs:
            for slab in small_slabs:
                if is_streamed(slab):
                    yield from [join_slabs(held), slab] if held else [slab]
                    held, size = [], 0
                    continue
                held.append(slab)
                size += sum(_CONTAINER_BYTES + rows.nbytes for rows in slab.values())
                if size >= full:
                    yield join_slabs(held)
                    held, size = [], 0
        if held:
            yield join_slabs(held)

    def _small_slabs(self) -> Generator[Slab, None, None]:
        first, row_bytes = 0, sum(field.stored.row_bytes for field in self.fields)
        runs = alike_runs(self.segments, self._slab_bytes, row_bytes)
        for are_joined, alike in groupby(runs, lambda run: len(run) > 1):
            for run in alike if are_joined else [[segment for (segment,) in alike]]:
                if are_joined and (slab := self._read_joined(run, first)):
                    yield slab
                else:
                    yield from self._read_in_turn(run, first)
                first += sum(segment.rows for segment in run)

    def _read_joined(self, run: list[RowSegment], first: int) -> Slab | None:
        """Read a run of small files at once.

        On any error return None, so that reading them one by one names the file.
        """
        stop_if_abandoned()
        slab = {}
        try:
            for field in self.fields:
                if field.name in run[0].extracts:
                    values = _converted(field.planned, as_rows(read_joined(run, field.name)), "")
                    if isinstance(values, Ragged):
                        values = with_decoded_shapes(
                            values, field.planned.spec.content, field.planned.spec.content_is_asked
                        )
                    slab[field.name] = field.stored.layout.adopt(values)
                else:
                    slab[field.name] = _make_joined_rows(field, run)
            self._check_masks(slab, run[0], 0)
        except (ZarrloaderError, ValueError):
            return None
        return {name: values[max(0, self.start - first) : self.stop - first] for name, values in slab.items()}

    def _read_in_turn(self, segments: list[RowSegment], first: int) -> Generator[Slab, None, None]:
        """Read segments one by one. No slab spans two of them, so files that are one sample each
        give slabs of one row.
        """
        visits = [list(run) for _, run in groupby(segments, lambda segment: segment.sources)]
        ahead = self._fetched_ahead
        with closing(parallel_map(self._open, visits, ahead, ahead)) as opened:
            for visit, (files, cleanup) in zip(visits, opened):
                with cleanup:
                    for segment in visit:
                        start, stop = max(0, self.start - first), min(segment.rows, self.stop - first)
                        yield from self._read(segment, files, start, stop)
                        first += segment.rows
                        for file in files.values():
                            file.forget_arrays()

    def _read(self, segment: RowSegment, files: Mapping[str, OpenSource], start: int, stop: int) -> Iterator[Slab]:
        readers = {}
        for field in self.fields:
            if extract := segment.extracts.get(field.name):
                readers[field.name] = _FieldReader(field, extract, files[segment.source_of(field.name).name])
        row_by_row = segment.rows == 1 or any(segment.extracts[name].is_streamed for name in readers)
        most = 1 if row_by_row else self._step(segment)
        arrays = {name: segment.extracts[name].data for name in readers}
        uneven = [name for name, data in arrays.items() if data.dtype == TEXT or data.elements]
        step = min(most, _FIRST_UNEVEN_ROWS) if uneven else most
        while start < stop:
            stop_if_abandoned()
            end = min(stop, (start // step + 1) * step)
            slab = {
                field.name: readers[field.name].read(start, end)
                if field.name in readers
                else _make_rows(field, segment, start, end)
                for field in self.fields
            }
            self._check_masks(slab, segment, start)
            if uneven and most > 1:
                row_bytes = sum(slab[name].nbytes for name in uneven) / (end - start)
                fitting = power_of_two(self._slab_bytes / row_bytes)
                step = min(most, MOST_UNEVEN_ROWS, _UNEVEN_GROWTH * step, fitting)
            yield slab
            start = end

    def _check_masks(self, slab: Slab, segment: RowSegment, first_row: int) -> None:
        for planned, _ in self.fields:
            if masks := {name: slab[name] for name in planned.masks if name in slab}:
                url, spec = segment.source_of(planned.name).url, planned.spec
                place = url if segment.rows == 1 else f"the rows from {first_row:,} on of {url}"
                require_aligned(spec.name, spec.content, spec.content_is_asked, slab[spec.name], masks, place)

    def _step(self, segment: RowSegment) -> int:
        """Return how many rows to read at once.

        It is the same for all fields, so that those cut from one array share reads.
        """
        row_bytes = max(sum(_array_row_bytes(segment)), sum(field.stored.row_bytes for field in self.fields))
        wanted = max(_USUAL_CHUNK_SAMPLES, SLAB_BYTES / row_bytes)
        return power_of_two(min(wanted, self.memory * SLAB_SHARE / row_bytes))

    @property
    def _slab_bytes(self) -> float:
        return min(SLAB_BYTES, self.memory * SLAB_SHARE)

    @property
    def _fetched_ahead(self) -> int:
        """How many segments' files are open at a time. Small files in a bucket are fetched well before their turn."""
        threads = self.segments[0].source.storage.threads
        if threads == 1:
            return 1
        largest = max(sum(min(SMALL_FILE, source.size) for source in segment.sources) for segment in self.segments)
        return max(1, min(threads, int(self.memory * _READER_SHARE // max(1, largest))))

    def _open(self, visit: list[RowSegment]) -> tuple[dict[str, OpenSource], ExitStack]:
        """Open the files that some consecutive segments share. Return them by name, with the stack that closes them."""
        sizes = _array_row_bytes(visit[0])
        large_arrays = sum(size > max(sizes) * _SMALL_ARRAY_SHARE for size in sizes)
        memory = min(_MOST_READER_BYTES, int(self.memory * _READER_SHARE) // max(1, large_arrays))
        files = {}
        with ExitStack() as cleanup:
            for source in visit[0].sources:
                files[source.name] = file = OpenSource(source, memory, self.scratch, self.only_a_sample)
                cleanup.callback(file.close)
                file.prefetch()
            return files, cleanup.pop_all()


def _array_row_bytes(segment: RowSegment) -> list[float]:
    """Return the bytes of one row of each array that a segment reads.

    An array counts once, however many fields use it.
    """
    # Files may share one description of their arrays, so the file is part of the key.
    arrays = {(each.data, id(each.partner)): each for extract in segment.extracts.values() for each in extract.arrays}
    return [extract.row_bytes() for extract in arrays.values()]


def _make_rows(field: FieldToRead, segment: RowSegment, start: int, stop: int) -> Rows:
    """Make the rows of a field that is not read from a file: ``source_row``, a constant, or missing values."""
    spec = field.planned.spec
    if spec.name == SOURCE_ROW:
        return Dense(np.arange(segment.first_row + start, segment.first_row + stop, dtype=np.int64))
    value = segment.constants.get(spec.name)
    if value is None:
        return field.stored.layout.missing(stop - start)
    values = np.empty((stop - start, *spec.shape), spec.dtype)
    values[...] = value
    return field.stored.layout.adopt(as_rows(values))


def _make_joined_rows(field: FieldToRead, run: list[RowSegment]) -> Rows:
    """Do what ``_make_rows`` does for a whole run of small files."""
    spec, rows = field.planned.spec, run[0].rows
    if spec.name == SOURCE_ROW:
        return Dense(np.add.outer([segment.first_row for segment in run], np.arange(rows, dtype=np.int64)).reshape(-1))
    values = np.empty((len(run), *spec.shape), spec.dtype)
    for number, segment in enumerate(run):
        if (value := segment.constants.get(spec.name)) is None:
            return concatenate([_make_rows(field, segment, 0, rows) for segment in run])
        values[number] = value
    return field.stored.layout.adopt(as_rows(values.repeat(rows, axis=0)))


def _converted(planned: PlannedField, rows: Rows, url: str) -> Rows:
    spec = planned.spec
    rows = as_ragged(rows, len(spec.shape)) if spec.is_ragged else rows.reshaped(spec.shape)
    if rows.dtype == spec.dtype:
        return rows
    return rows.converted(lambda values: planned.cast.apply(values, spec.dtype, f"{url}: in {planned.comes_from}"))


class _FieldReader:
    """Reads one field's rows from one segment, and converts them to the field's shape, type and layout."""

    def __init__(self, field: FieldToRead, extract: FieldExtract, file: OpenSource) -> None:
        self._field, self._extract, self._file = field, extract, file
        self._reader: RowReader | None = None

    def read(self, start: int, stop: int) -> Rows:
        if self._extract.is_streamed:
            row = self._extract.streamed(self._file, start)
            # An encoded image or sound is checked whole, and a single value has no axes, so neither can be streamed.
            is_array = self._field.planned.spec.content is None and math.prod(row.shape) > 1
            return self._converted(row if is_array else row.in_memory(), start)
        parts = []
        with self._file.reporting_damage():
            self._reader = self._reader or self._extract.reader(self._file)
            while start < stop:
                parts.append(self._converted(as_rows(self._reader(start, stop)), start))
                start += len(parts[-1])
        return concatenate(parts)

    def _converted(self, rows: Rows, first_row: int) -> Rows:
        rows = _converted(self._field.planned, rows, self._file.source.url)
        if isinstance(rows, Ragged):
            rows = self._examined(rows, first_row)
        return self._field.stored.layout.adopt(rows)

    def _examined(self, rows: Ragged, first_row: int) -> Ragged:
        """Check that encoded images or sounds can be decoded, and blame the file if one cannot."""
        planned = self._field.planned
        try:
            return with_decoded_shapes(rows, planned.spec.content, planned.spec.content_is_asked)
        except UndecodableRow as error:
            cause = error.cause.replace("FIELD", planned.name)
            if self._extract.axis is not None:
                way_on = f"To store the column undecoded, use --dtype {planned.name}=bytes"
                cause = f"in row {first_row + error.row:,} of {planned.comes_from}, {cause}. {way_on}"
            raise (self._file.unread if error.is_healthy else self._file.damaged)(cause) from None
