"""Reads the saved results for patches, and blends them into whole rows for the commit."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from zarrloader.arrays import Array, Box, lengths_of
from zarrloader.results.mapping.blending import Covering, Overlap, bands
from zarrloader.results.mapping.parts import offsets_of_results, read_bytes
from zarrloader.results.mapping.saved_results import SavedResults, part_slices, saved_batch
from zarrloader.results.mapping.stitching import Stitching
from zarrloader.rows import Dense, Ragged, Rows, Streamed, concatenate
from zarrloader.rows.streamed import is_large
from zarrloader.storage.parallel import parallel_map
from zarrloader.writing.spool import NumberedRows

#: Small rows are stitched several at a time, until their patches take this many bytes.
_BYTES_AT_ONCE = 8 << 20
#: A large row is blended in bands of this many values. Each value takes some 25 bytes while that is done.
_BAND_VALUES = 2 << 20


@dataclass(frozen=True, kw_only=True)
class StitchedResults(SavedResults):
    """Gives whole rows in place of patches. It leaves out the rows of which any patch is missing."""

    stitching: Stitching
    #: For each part whose checksum has been checked: the offset at which each result's values begin.
    _checked: dict[str, dict[str, int]] = field(default_factory=dict)

    @cached_property
    def _places(self) -> Array:
        return np.flatnonzero(np.logical_and.reduceat(self._saved, self.stitching.first_positions[:-1]))

    def rows_with_values(self, rows: int) -> Array:
        found = np.zeros(rows, bool)
        found[self.stitching.rows[self._places]] = True
        return found

    def __iter__(self) -> Generator[NumberedRows, None, None]:
        return (self.adjust(self._stitched(places)) for places in self._groups())

    def first(self) -> NumberedRows:
        return next(iter(self))

    def _groups(self) -> list[Array]:
        """The rows in groups of consecutive ones that are stitched together. A large row is in a group of its own."""
        places, first_bytes = self._places, self.stitching.first_positions * self.stitching.patch_bytes
        starts, are_large = first_bytes[places], np.vectorize(is_large)(np.diff(first_bytes)[places])
        is_apart = (np.diff(places) > 1) | (np.diff(starts // _BYTES_AT_ONCE) > 0) | are_large[1:] | are_large[:-1]
        return np.split(places, np.flatnonzero(is_apart) + 1)

    def _stitched(self, places: Array) -> NumberedRows:
        stitching = self.stitching
        start, stop = stitching.first_positions[[places[0], places[-1] + 1]].tolist()
        if len(places) == 1 and is_large((stop - start) * stitching.patch_bytes):
            slab = {name: self._streamed(name, int(places[0]), start, stop) for name in stitching.specs}
        else:
            patches = saved_batch(self.storage, self.results, self.calls, start, stop).slab
            slab = {name: self._held(name, places, patches[name].to_dense()) for name in stitching.specs}
        return NumberedRows(stitching.rows[places], slab)

    def _held(self, name: str, places: Array, patches: Array) -> Rows:
        stitching, groups = self.stitching, list[Rows]()
        for alike in stitching.alike(places):
            start, stop = stitching.first_positions[[alike[0], alike[-1] + 1]] - stitching.first_positions[places[0]]
            rows = stitching.covering(name, alike[0]).blend_rows(patches[start:stop], len(alike))
            groups.append(Ragged.from_dense(rows) if stitching.specs[name].is_ragged else Dense(rows))
        return concatenate(groups)

    def _streamed(self, name: str, place: int, start: int, stop: int) -> Rows:
        covering, own = self.stitching.covering(name, place), part_slices(self.calls, start, stop)
        for key in (portion.key for portion in own if portion.key not in self._checked):
            self._checked[key] = offsets_of_results(self.storage, key)
        patch_bytes = math.prod(covering.patch_shape) * covering.dtype.itemsize
        locations = [
            (key, self._checked[key][name] + entry * patch_bytes)
            for key, entries in own
            for entry in range(entries.start, entries.stop)
        ]
        row = Streamed.of_boxes(covering.shape, covering.dtype, partial(self._bands, covering, locations))
        row = row.in_layout(self.stitching.specs[name].is_ragged)
        return row if is_large(row.nbytes) else row.in_memory()

    def _bands(self, covering: Covering, locations: list[tuple[str, int]], box: Box) -> Iterator[Array]:
        """Blend a box of a large row, band by band. Of each patch, only the bytes that a band needs are read."""
        shape, dtype, threads = covering.patch_shape, covering.dtype, self.storage.threads
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]

        def read(overlap: Overlap) -> tuple[Overlap, Array]:
            key, offset = locations[overlap.patch]
            start = sum(each.start * stride for each, stride in zip(overlap.in_patch, strides))
            last = sum((each.stop - 1) * stride for each, stride in zip(overlap.in_patch, strides))
            data = read_bytes(self.storage, key, offset + start, last + dtype.itemsize - start)
            return overlap, np.ndarray(lengths_of(overlap.in_patch), dtype, data, strides=strides)

        for band in bands(box, _BAND_VALUES):
            with closing(parallel_map(read, covering.overlaps(band), threads, threads)) as given:
                values = covering.blend(band, given)
            yield values
