"""``Addition``: the rows that an ingest of files adds to a store, and the store's record of their sources."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.ingestion.adding.new_rows import NewRows
from zarrloader.ingestion.adding.new_sources import NarrowedAppend
from zarrloader.ingestion.adding.repeated_times import refuse_repeated_times
from zarrloader.ingestion.discover.names import relative
from zarrloader.ingestion.plan.plan import FieldOrigin, Plan
from zarrloader.ingestion.plan.times import periods_overlap, timed_rows
from zarrloader.ingestion.planned_files import PlannedFile
from zarrloader.ingestion.prepare import PreparedIngest
from zarrloader.ingestion.record import RecordedSource, SourceRecord, SourceRowRange
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.stored.stored_sources import StoredSources, first_fields
from zarrloader.store.erasure import hidden_name
from zarrloader.store.row_times import times_to_record
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.writing.filtered_stream import FilteredStream, Renumbering
from zarrloader.writing.row_hashes import RowHasher
from zarrloader.writing.specs import FieldSpec
from zarrloader.writing.stream import SeekableStream


@dataclass(frozen=True)
class Addition:
    """The rows to write, as a ``stream`` of ``specs``, and what the commit must record about their files."""

    prepared: PreparedIngest
    specs: list[FieldSpec]
    stream: SeekableStream
    #: The list of sources as it will be after the commit, except that it lacks the hashes of the new first rows.
    record: SourceRecord
    #: The names of the files that add rows.
    new_files: tuple[str, ...] = ()
    #: The codes of the stored sources whose rows were found again in these files.
    found: frozenset[int] = frozenset()
    notices: tuple[str, ...] = ()

    def document(self, first_rows: Mapping[int, int]) -> dict[str, Any]:
        """The catalogue's list of sources, completed with the hashes of first rows that the write has computed."""
        own = {code: hashed for code, hashed in first_rows.items() if not self.record.sources[code].parts}
        return {**self.record.with_first_rows(own).encode(), **self.prepared.plan.remembered}


def first_addition(prepared: PreparedIngest, request: IngestRequest) -> Addition:
    """The addition for a new repository, which has all the planned rows."""
    plan = prepared.plan
    in_files = {planned.name for planned in plan.fields if planned.origin is FieldOrigin.VARIABLE}
    empty = SourceRecord(
        prepared.inventory.root,
        optional=tuple(planned.name for planned in plan.fields if planned.optional) + plan.empty_columns,
        options=request.options(),
        hasher=RowHasher.of_fields(each.layout.field for each in prepared.geometry.fields if each.name in in_files),
    )
    rows: Counter[str] = Counter()
    for segment in plan.segments:
        rows[segment.source.name] += segment.rows
    sources = [RecordedSource(each.name, each.size, rows[each.name], each.stamp, 0) for each in plan.sources]
    dates = [spec for spec in plan.specs if spec.dtype.kind == "M" and not spec.shape]
    if times := _checked_times(prepared, request, to_record=not (len(dates) == 1 and dates[0].is_coordinate)):
        sources = [replace(each, times=times.get(each.path, ())) for each in sources]
    return Addition(prepared, plan.specs, prepared.stream, _with_sources(empty, sources, prepared))


def later_addition(prepared: PreparedIngest, narrowed: NarrowedAppend, suspect: Collection[str] = ()) -> Addition:
    """The addition for an append, which has only the rows that the store lacks. ``suspect`` is as in ``NewRows``."""
    plan, stored = prepared.plan, _with_hasher(narrowed.stored, prepared.plan)
    new = NewRows(prepared, stored, narrowed.changed, narrowed.request.force, suspect)
    old, files = stored.completed_record(), {file.source.name: file for file in new.files}
    to_record = any(source.times for source in old.sources)
    times = _checked_times(prepared, narrowed.request, to_record, stored.store, new.mask)
    sources, first_code = list(old.sources), len(old.sources)
    codes, shifts, names = [], [], []
    for source, name in zip(plan.sources, _spec_of_files(plan).categories):
        file = files.get(source.name)
        if file and file.is_superseded:  # none of its rows is written, so any numbers will do
            codes.append(0)
            shifts.append(0)
            continue
        code = file.changed if file and file.changed is not None else len(sources)
        if code == len(sources):
            # If all of a file's rows are erased ones, its name is hidden like that of the original.
            is_erased = file is not None and not file.new_rows and not file.stored_parts
            path, name = (hidden_name(source.name),) * 2 if is_erased else (source.name, name)
            sources.append(RecordedSource(path, source.size, 0, source.stamp, len(old.recipes)))
            names.append(name)
        shift = 0
        if file:
            sources[code], shift = _with_rows_of(file, code, sources[code], stored)
            if file.new_rows and not shift and source.name in times:
                sources[code] = replace(sources[code], times=times[source.name])
        codes.append(code)
        shifts.append(shift)

    stream: SeekableStream = prepared.stream
    if (mask := new.mask) is not None or narrowed.changed:
        renumbering = Renumbering(first_code, np.array(codes, _spec_of_files(plan).dtype), np.array(shifts))
        stream = FilteredStream(stream, np.ones(stream.rows, bool) if mask is None else mask, renumbering)
    return Addition(
        prepared,
        [replace(spec, categories=tuple(names)) if spec.name == SOURCE_FILE else spec for spec in plan.specs],
        stream,
        _with_sources(old, sources, prepared),
        new_files=tuple(file.source.name for file in new.files if file.new_rows),
        found=frozenset(part.code for file in new.files for part in file.stored_parts),
        notices=tuple(new.notices),
    )


def _checked_times(
    prepared: PreparedIngest,
    request: IngestRequest,
    to_record: bool,
    base: Store | None = None,
    is_new: Array | None = None,
) -> dict[str, tuple[tuple[int, int], ...]]:
    """Raise if rows repeat the times and values of others. With ``to_record``, return each file's times by its name."""
    assert prepared.interpretation is not None
    if not (to_record or base or periods_overlap(prepared.interpretation)):
        return {}
    timed, by_file = timed_rows(prepared.interpretation, prepared.inventory, prepared.plan), defaultdict(list)
    if not request.force:
        refuse_repeated_times(prepared, timed, request, base, is_new)
    for each in timed if to_record else ():
        by_file[each.source.name].append(each.times)
    return {name: times_to_record(np.concatenate(parts)) for name, parts in by_file.items()}


def _spec_of_files(plan: Plan) -> FieldSpec:
    return next(spec for spec in plan.specs if spec.name == SOURCE_FILE)


def _with_hasher(stored: StoredSources, plan: Plan) -> StoredSources:
    """Give an older store, which records no hasher, one for the fields that the plan takes from the files' content."""
    if stored.record.hasher:
        return stored
    elsewhere = {
        planned.name for planned in plan.fields if planned.origin not in (FieldOrigin.VARIABLE, FieldOrigin.NOWHERE)
    }
    hasher = RowHasher.of_fields(field for field in first_fields(stored.store) if field.name not in elsewhere)
    return StoredSources(stored.store, replace(stored.record, hasher=hasher)) if hasher.fields else stored


def _with_rows_of(
    file: PlannedFile, code: int, recorded: RecordedSource, stored: StoredSources
) -> tuple[RecordedSource, int]:
    """The source's updated entry, and the number to add to its new rows' ``source_row`` so that none is used twice."""
    recorded = replace(recorded, size=file.source.size, stamp=file.source.stamp, rows=recorded.rows + file.new_rows)
    if not file.stored_parts and file.changed is None:
        return recorded, 0
    parts, shift = file.stored_parts, 0
    if file.new_rows:
        assert file.is_new is not None
        first, last = np.flatnonzero(file.is_new)[[0, -1]].tolist()
        shift = 0 if file.changed is None else max(0, stored.next_row(code) - first)
        own = SourceRowRange(code, first + shift, last + 1 + shift)
        continues = bool(parts) and (parts[-1].code, parts[-1].stop) == own[:2]
        parts = (*parts[:-1], own._replace(start=parts[-1].start)) if continues else (*parts, own)
    return replace(recorded, parts=parts, first_row=""), shift


def _with_sources(old: SourceRecord, sources: list[RecordedSource], prepared: PreparedIngest) -> SourceRecord:
    plan = prepared.plan
    taken = {source.name for source in plan.sources if source.name in old.skipped}
    skipped = {path: reason for path, reason in old.skipped.items() if path not in taken}
    skipped |= {relative(url, old.root): cause for url, cause in sorted(prepared.inventory.damaged.items())}
    return replace(old, sources=tuple(sources), skipped=skipped, recipes=(*old.recipes, plan.recipe))
