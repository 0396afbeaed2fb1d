"""``FilteredStream``, which leaves some rows out of another stream. An append uses it to skip rows that are stored."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from zarrloader.arrays import Array, offsets_of
from zarrloader.order.randomness import derive
from zarrloader.rows import Dense
from zarrloader.store.schema import SOURCE_FILE, SOURCE_ROW
from zarrloader.writing.stream import SLAB_BYTES, Portion, SeekableStream, Slab, StoredField, Workload, slab_rows


class Renumbering(NamedTuple):
    """Changes ``source_file`` and ``source_row`` on the way.

    For each source with a code from ``first`` on, ``codes`` has the code to store, and ``shifts`` has the number to add
    to its ``source_row``.
    """

    first: int
    codes: Array
    shifts: Array

    def applied(self, slab: Slab) -> Slab:
        if SOURCE_FILE not in slab:
            return slab
        places = slab[SOURCE_FILE].to_dense() - self.first
        numbers = slab[SOURCE_ROW].to_dense() + self.shifts[places]
        return slab | {SOURCE_FILE: Dense(self.codes[places]), SOURCE_ROW: Dense(numbers)}


class FilteredStream(SeekableStream):
    """The rows of ``inner`` for which ``mask`` is true."""

    def __init__(self, inner: SeekableStream, mask: Array, renumbering: Renumbering | None = None) -> None:
        self._inner, self._renumbering = inner, renumbering
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        self._starts, self._stops = edges[::2], edges[1::2]
        self._offsets = offsets_of(self._stops - self._starts)
        numbers = [edges, renumbering.codes, renumbering.shifts] if renumbering else [edges]
        self._fingerprint = xxh3_64_hexdigest(np.concatenate(numbers).tobytes())

    @property
    def rows(self) -> int:
        return int(self._offsets[-1])

    @property
    def workload(self) -> Workload:
        return self._inner.workload

    @property
    def shuffle_barriers(self) -> list[int]:
        kept_before = (
            int((np.minimum(self._stops, row) - np.minimum(self._starts, row)).sum())
            for row in self._inner.shuffle_barriers
        )
        return sorted(set(kept_before) - {0, self.rows})

    def portion(
        self, fields: Sequence[StoredField], start: int, stop: int, memory: int, scratch: str | None
    ) -> Portion:
        runs = slice(self._run_at(start), self._run_at(stop - 1) + 1)
        starts = np.maximum(self._starts[runs], self._inner_row(start))
        stops = np.minimum(self._stops[runs], self._inner_row(stop - 1) + 1)
        # It is quicker to read through a gap and drop its rows than to start a new portion, unless the gap is large.
        small = SLAB_BYTES / sum(field.row_bytes for field in fields)
        gaps = starts[1:] - stops[:-1]
        large: list[int] = np.flatnonzero(gaps > small).tolist()
        cuts = [i + 1 for i in large if gaps[i] > self._inner.seek_cost(int(starts[i + 1]))]
        reads = [
            _PortionWithRanges(
                self._inner.portion(fields, int(starts[low]), int(stops[high - 1]), memory, scratch),
                starts[low:high],
                stops[low:high],
            )
            for low, high in pairwise([0, *cuts, len(starts)])
        ]
        return _FilteredPortion(reads, self._renumbering)

    def fingerprint(self, start: int, stop: int) -> str:
        return derive(self._fingerprint, self._inner.fingerprint(self._inner_row(start), self._inner_row(stop - 1) + 1))

    def seek_cost(self, row: int) -> int:
        return self._inner.seek_cost(self._inner_row(row))

    def _run_at(self, row: int) -> int:
        return int(np.searchsorted(self._offsets, row, "right")) - 1

    def _inner_row(self, row: int) -> int:
        run = self._run_at(row)
        return int(self._starts[run] + row - self._offsets[run])


class _PortionWithRanges(NamedTuple):
    """A portion of the inner stream, and the ranges of its rows to keep. It begins and ends with a kept row."""

    portion: Portion
    starts: Array
    stops: Array


@dataclass(frozen=True)
class _FilteredPortion:
    reads: Sequence[_PortionWithRanges]
    renumbering: Renumbering | None

    def slabs(self) -> Generator[Slab, None, None]:
        for portion, starts, stops in self.reads:
            at = int(starts[0])
            with closing(portion.slabs()) as slabs:
                for slab in slabs:
                    rows = np.arange(at, at := at + slab_rows(slab))
                    kept = np.flatnonzero(rows < stops[np.searchsorted(starts, rows, "right") - 1])
                    if len(kept) < len(rows):
                        slab = {name: values[kept] for name, values in slab.items()}
                    if len(kept):
                        yield self.renumbering.applied(slab) if self.renumbering else slab
