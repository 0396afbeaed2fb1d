"""The saved results of some calls, read back in the order of their rows."""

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
    """The entries of a part that are used."""

    key: str
    entries: slice


def part_slices(calls: Sequence[MapCall], start: int, stop: int) -> list[_PartSlice]:
    """Two calls may have computed the same samples, and each is taken once."""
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
    """Results in lists may have sizes in another call's parts that this call has not met."""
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
    """Takes the place of the spool of ``add_fields``."""

    storage: Storage
    results: ResultConverter
    samples: Samples
    calls: Sequence[MapCall]
    #: Is applied to each part as it is read.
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
        """A mask over the positions."""
        found = np.zeros(self.samples.rows, bool)
        for start, stop in (part for call in self.calls for part in call.parts):
            found[start:stop] = True
        return found

    def rows_with_values(self, rows: int) -> Array:
        """A mask over a store of so many rows."""
        found = self.samples.members.mask(0, rows)
        found[found.copy()] = self._saved
        return found

    def between(self, start: int, stop: int) -> Iterator[tuple[int, int, NumberedRows | None]]:
        assert start == 0
        for part in self:
            first, end = int(part.numbers[0]), int(part.numbers[-1]) + 1
            if start < first and is_streamed(part.slab):  # beside other rows, it would have to be held
                yield start, (start := first), None
            yield start, end, part
            start = end
        if start < stop:
            yield start, stop, None
