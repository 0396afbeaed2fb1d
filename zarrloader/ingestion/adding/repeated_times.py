"""Stops an ingest that would store the same values for the same times twice, as overlapping downloads would.

Shared times alone prove nothing, because forecast runs, ensemble members and stations share theirs by design. So a few
of the rows with shared times are compared, between files that are neighbours by name or in time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.ignoring import globs_for
from zarrloader.ingestion.plan.plan import FieldOrigin
from zarrloader.ingestion.plan.times import TimedRows
from zarrloader.ingestion.prepare import PreparedIngest
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import Source
from zarrloader.store.row_times import RECORDED_TIME, row_times
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.text import plural
from zarrloader.writing.stream import SAMPLING_MEMORY, join_slabs

#: Small rows are compared up to this many bytes at a time, so that they are not equal by chance.
_BYTES_COMPARED = 8192
#: Rows with fewer distinct values than this prove nothing. The rainfall of any two dry days is equal.
_FEWEST_DISTINCT = 4
#: Each download packs its values into integers with its own scale, so equal values may differ by a few steps of that.
_STEPS_APART = 4


@dataclass(frozen=True, eq=False)
class _TimesOfFile:
    name: str
    #: The file's row numbers, in the store or in the plan's stream, and those rows' times.
    rows: Array
    times: Array
    #: None if the file is in the store already.
    new: TimedRows | None = None


def refuse_repeated_times(
    prepared: PreparedIngest,
    timed: Sequence[TimedRows],
    request: IngestRequest,
    base: Store | None,
    is_new: Array | None,
) -> None:
    """Raise if new rows repeat others. ``is_new`` masks the added rows of the plan's stream, or is None for all."""
    files = [file for each in timed if len((file := _new_file(each, is_new)).rows)]
    if base and files:
        files += _stored_files(base, min(file.times.min() for file in files), max(file.times.max() for file in files))
    comparer = _RepeatFinder(prepared, base)
    for one, other in _neighbours(files):
        shared, ours, theirs = np.intersect1d(one.times, other.times, return_indices=True)
        if len(shared) and comparer.finds_repeats(one, one.rows[ours], other, other.rows[theirs]):
            raise _refusal(one, other, len(shared), prepared.plan.sources, request)


def _new_file(timed: TimedRows, is_new: Array | None) -> _TimesOfFile:
    rows = timed.start + np.arange(len(timed.times))
    added = slice(None) if is_new is None else is_new[rows]
    return _TimesOfFile(timed.source.name, rows[added], timed.times[added], timed)


def _stored_files(base: Store, first: np.datetime64, last: np.datetime64) -> Iterator[_TimesOfFile]:
    """The stored files, each with those of its rows whose times lie in this period."""
    if (stored := row_times(base)) is None:
        return
    times = stored.read(0, base.rows)
    times = (times + np.timedelta64(500, "us")).astype(RECORDED_TIME)  # rounded to the nearest, as the files' times are
    rows = np.setdiff1d(np.flatnonzero((first <= times) & (times <= last)), base.erased)
    if len(rows):
        codes, names = base.arrays[SOURCE_FILE].take(rows), base.categories(SOURCE_FILE)
        order = np.argsort(codes, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
            yield _TimesOfFile(names[codes[own[0]]], rows[own], times[rows[own]])


def _neighbours(files: Sequence[_TimesOfFile]) -> Iterator[tuple[_TimesOfFile, _TimesOfFile]]:
    """The pairs of neighbouring files whose periods overlap. The second file of a pair is always a new one."""
    periods = {file: (file.times.min(), file.times.max()) for file in files}
    in_time = sorted(files, key=periods.__getitem__)

    def ending_later(old: _TimesOfFile, new: _TimesOfFile) -> _TimesOfFile:
        return old if periods[old][1] > periods[new][1] else new

    by_name = pairwise(sorted(files, key=lambda file: file.name))
    for one, other in dict.fromkeys([*zip(accumulate(in_time, ending_later), in_time[1:]), *by_name]):
        if (one.new or other.new) and periods[one][0] <= periods[other][1] and periods[other][0] <= periods[one][1]:
            yield (one, other) if other.new else (other, one)


class _RepeatFinder:
    """Compares the numbers that two files hold. Coordinates, and fields that come from paths, are not compared."""

    def __init__(self, prepared: PreparedIngest, base: Store | None) -> None:
        self._stream, self._base = prepared.stream, base
        self._keys = {
            each.name: each.key
            for each in prepared.plan.fields
            if each.origin is FieldOrigin.VARIABLE and each.spec.dtype.kind in "iuf"
            if not (each.spec.is_ragged or each.spec.is_coordinate)
        }
        self._fields = [each for each in prepared.geometry.fields if each.name in self._keys]
        # Reads are cached, because a file is compared with the one before it and then with the one after it.
        self._read_new: Callable[[int, int], dict[str, Array]] = lru_cache(4)(self._read_stream)

    def finds_repeats(self, one: _TimesOfFile, ours: Array, other: _TimesOfFile, theirs: Array) -> bool:
        """Whether two files have the same values in their rows ``ours`` and ``theirs``, which have the same times.

        The middle and the end are compared. The first rows prove nothing, since simulations may begin alike.
        """
        if not self._fields:
            return False
        reach = _BYTES_COMPARED // sum(field.row_bytes for field in self._fields)
        for place in {len(ours) // 2, len(ours) - 1}:
            near = (abs(ours - ours[place]) <= reach) & (abs(theirs - theirs[place]) <= reach)
            first, second = self._values(one, ours[near]), self._values(other, theirs[near])
            margins = {
                name: _STEPS_APART * max(file.new.scales.get(key, 0) for file in (one, other) if file.new)
                for name, key in self._keys.items()
            }
            are_equal = all(np.allclose(first[name], second[name], 0, margins[name], True) for name in margins)
            if are_equal and any(_varies(first[name], margins[name]) for name in margins):
                return True
        return False

    def _values(self, file: _TimesOfFile, rows: Array) -> dict[str, Array]:
        if self._base and not file.new:
            return {name: self._base.dense(self._base.field(name), rows) for name in self._keys}
        start = int(rows.min())
        return {name: values[rows - start] for name, values in self._read_new(start, int(rows.max()) + 1).items()}

    def _read_stream(self, start: int, stop: int) -> dict[str, Array]:
        portion = replace(self._stream.portion(self._fields, start, stop, SAMPLING_MEMORY), only_a_sample=True)
        with closing(portion.slabs()) as slabs:
            return {name: rows.to_dense() for name, rows in join_slabs(list(slabs)).items()}


def _varies(values: Array, margin: float) -> bool:
    """Whether there are enough distinct values. Values within a few margins of each other count as one."""
    values = values[np.isfinite(values)]
    return len(np.unique(values // (_STEPS_APART * margin) if margin else values)) >= _FEWEST_DISTINCT


def _refusal(
    one: _TimesOfFile, other: _TimesOfFile, shared: int, sources: Sequence[Source], request: IngestRequest
) -> SourceError:
    lines = [
        f"{other.name} shares {plural(shared, 'time')} with {one.name}{'' if one.new else ' in the repository'}, and "
        "has the same values there. Those rows would be stored twice, so a split could hold out a row that it also "
        f"trains on. Nothing was written. Cut those times from {other.name}, as xarray's drop_sel does, or go on"
    ]
    if needless := [file.new.source for file in (other, one) if file.new and len(file.new.times) == shared]:
        kept = [source.url for source in sources if source.url != needless[0].url]
        ignoring = request.with_recipe(ignore=(*request.recipe.ignore, *globs_for(needless[:1], kept)))
        lines += [f"  without {needless[0].name}, which has no other times:", f"    {ignoring.command()}"]
    lines += ["  with those rows twice (force=True):", f"    {replace(request, force=True).command()}"]
    return SourceError("\n".join(lines))
