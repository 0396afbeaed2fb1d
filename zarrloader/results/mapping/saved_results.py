"""Reads the results that some calls of ``map`` have saved, in the order of their rows, for the commit."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.results.mapping.calls import MapCall
from zarrloader.results.mapping.parts import read_part, read_types
from zarrloader.results.mapping.values import ResultConverter
from zarrloader.rows import concatenate
from zarrloader.samples.base import Samples
from zarrloader.storage import Storage
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.unfinished_results import part_key
from zarrloader.writing.spool import NumberedRows
from zarrloader.writing.stream import is_streamed

_PARTS_AHEAD, _THREADS_FOR_A_DISK = 4, 2


class _PartSlice(NamedTuple):
    """The key of a part, and the slice of its entries that is used."""

    key: str
    entries: slice


def part_slices(calls: Sequence[MapCall], start: int, stop: int) -> list[_PartSlice]:
    """The parts that hold a range of positions. If two calls have computed the same sample, it is taken only once."""
    found = []
    for low, high, token in sorted((*part, call.token) for call in calls for part in call.parts):
        if max(low, start) < min(high, stop):
            found.append(_PartSlice(part_key(token, low, high), slice(max(low, start) - low, min(high, stop) - low)))
            start = high
    return found


def _read(storage: Storage, results: ResultConverter, portion: _PartSlice) -> NumberedRows:
    part, types = read_part(storage, portion.key)
    part = part.picked(portion.entries)
    return NumberedRows(part.numbers, results.in_latest_types(part.slab, types))


def join_types(storage: Storage, results: ResultConverter, call: MapCall, start: int, stop: int) -> None:
    """Widen the types in ``results`` to fit another call's parts, which may have sizes that this call has not seen."""
    keys = [portion.key for portion in part_slices([call], start, stop)]
    for types in parallel_map(partial(read_types, storage), keys, min(len(keys), storage.threads)):
        results.join(types, "in a batch that was computed earlier or by another rank")


def saved_batch(
    storage: Storage, results: ResultConverter, calls: Sequence[MapCall], start: int, stop: int
) -> NumberedRows:
    parts = [_read(storage, results, portion) for portion in part_slices(calls, start, stop)]
    slab = {name: concatenate([part.slab[name] for part in parts]) for name in results.types}
    return NumberedRows(np.concatenate([part.numbers for part in parts]), slab)


@dataclass(frozen=True)
class SavedResults:
    """The results of ``calls`` as an ``InRowOrder``.

    It serves the commit in place of the spool that ``add_fields`` has.
    """

    storage: Storage
    results: ResultConverter
    samples: Samples
    calls: Sequence[MapCall]
    #: A function that is applied to each part as it is read.
    adjust: Callable[[NumberedRows], NumberedRows] = lambda part: part

    @property
    def _portions(self) -> list[_PartSlice]:
        return part_slices(self.calls, 0, self.samples.rows)

    def _adjusted(self, portion: _PartSlice) -> NumberedRows:
        return self.adjust(_read(self.storage, self.results, portion))

    def __iter__(self) -> Generator[NumberedRows, None, None]:
        threads = _PARTS_AHEAD if self.storage.remote else _THREADS_FOR_A_DISK
        return parallel_map(self._adjusted, self._portions, threads, threads)

    def first(self) -> NumberedRows:
        return self._adjusted(self._portions[0])

    @property
    def _saved(self) -> Array:
        """A mask of the positions whose results are saved."""
        found = np.zeros(self.samples.rows, bool)
        for start, stop in (part for call in self.calls for part in call.parts):
            found[start:stop] = True
        return found

    def rows_with_values(self, rows: int) -> Array:
        """A mask of the rows that get a result, for a store of this many rows."""
        found = self.samples.members.mask(0, rows)
        found[found.copy()] = self._saved
        return found

    def between(self, start: int, stop: int) -> Iterator[tuple[int, int, NumberedRows | None]]:
        assert start == 0
        for part in self:
            first, end = int(part.numbers[0]), int(part.numbers[-1]) + 1
            # A streamed row must be alone in its range, or it would be loaded whole.
            if start < first and is_streamed(part.slab):
                yield start, (start := first), None
            yield start, end, part
            start = end
        if start < stop:
            yield start, stop, None
