"""Offers a plan's rows as the row stream that ``writing`` takes. It is the link between an ingest and the writer.

Besides portions of rows, the writer asks it for what reading will cost, for a few rows to choose codecs by, and for the
fingerprints that let an interrupted ingest resume.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from xxhash import xxh3_128_digest

from zarrloader.arrays import Array, offsets_of
from zarrloader.ingestion.discover import headers
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.ingestion.plan.portion import FieldToRead, SourcePortion
from zarrloader.ingestion.plan.segments import FieldExtract, RowSegment
from zarrloader.ingestion.plan.small_files import alike_runs
from zarrloader.order.randomness import derive
from zarrloader.sources.protocol import Access
from zarrloader.writing.stream import (
    SAMPLING_MEMORY,
    SLAB_BYTES,
    SeekableStream,
    Slab,
    StoredField,
    Workload,
    join_slabs,
)
from zarrloader.writing.worker_pool import PROCESS_START_SECONDS, lives_in_this_process

#: The rows that are sampled at one place come from at most this many files, if each holds only a row or two.
_MOST_SAMPLED_FILES = 32
#: A larger file that can only be decoded whole is sampled only if no other place has been.
_CHEAP_FILE_BYTES = 32 << 20
#: The estimates of the workload look at no more than this many segments.
_SEGMENTS_FOR_ROW_SIZE, _SEGMENTS_FOR_LOCKS = 100, 2000
#: Decoded bytes that one core reads through h5py in a second, as measured on a gzipped loom.
_LOCKED_BYTES_A_SECOND = 600 << 20
#: A field whose rows are less than this share of the largest field's is ignored in the cost of seeking.
_NEGLIGIBLE_SHARE = 1 / 64


class PlannedRows(SeekableStream):
    """The rows of a plan. ``SeekableStream`` documents the methods."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._segments = plan, plan.segments
        self._fields = {planned.name: replace(planned, spec=planned.spec.without_names()) for planned in plan.fields}
        #: The first row of each segment, and then the total number of rows.
        self.offsets = offsets_of([segment.rows for segment in plan.segments])
        features = [planned.spec.features for planned in plan.fields]
        self._how_read = derive(json.dumps([plan.recipe.to_record(), plan.labels_digest, features, plan.remembered]))

    @property
    def rows(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def workload(self) -> Workload:
        storage = self._plan.sources[0].storage
        row_bytes = max(_row_bytes(segment) for segment in self._segments[:_SEGMENTS_FOR_ROW_SIZE])
        locked_seconds = 0 if lives_in_this_process(storage) else self._locked_seconds(storage.remote)
        arrays = {id(extract.data) for segment in self._segments for extract in segment.extracts.values()}
        header_bytes = headers.FILE_BYTES * len(self._plan.sources) + headers.ARRAY_BYTES * len(arrays)
        return Workload(storage.remote, row_bytes, header_bytes, locked_seconds)

    def _locked_seconds(self, remote: bool) -> float:
        """Estimate the time that threads could not share: under h5py's lock, and under the GIL for each local file."""
        first = self._segments[:_SEGMENTS_FOR_LOCKS]
        locked_bytes = sum(
            extract.row_bytes() * segment.rows
            for segment in first
            for extract in segment.extracts.values()
            if extract.data.holds_lock
        )
        for_bytes = locked_bytes / _LOCKED_BYTES_A_SECOND
        # runs of small files are read without the GIL
        files = sum(len(run) == 1 for run in alike_runs(first, SLAB_BYTES, 0))
        for_files = 0 if remote else files / headers.MANY_FILES * PROCESS_START_SECONDS
        return (for_bytes + for_files) * len(self._segments) / len(first)

    @property
    def shuffle_barriers(self) -> list[int]:
        """The rows at which a declared split ends. A shuffle moves no row across them."""
        if self._plan.split_field is None:
            return []
        splits = [segment.constants.get(self._plan.split_field) for segment in self._segments]
        return [int(self.offsets[i]) for i in range(1, len(splits)) if splits[i] != splits[i - 1]]

    def portion(
        self, fields: Sequence[StoredField], start: int, stop: int, memory: int, scratch: str | None = None
    ) -> SourcePortion:
        covering = self._covering(start, stop)
        first = int(self.offsets[covering.start])
        wanted = [FieldToRead(self._fields[stored.name], stored) for stored in fields]
        return SourcePortion(wanted, self._segments[covering], start - first, stop - first, memory, scratch)

    def fingerprint(self, start: int, stop: int) -> str:
        """Return a digest of everything that these rows depend on: the recipe, the labels and the versions of their
        files.
        """
        covering = self._covering(start, stop)
        digest = hashlib.sha256(self._segment_digests[covering].tobytes())
        return derive(self._how_read, int(self.offsets[covering.start]), digest.hexdigest())

    @cached_property
    def _segment_digests(self) -> Array:
        return np.fromiter(map(_digest, self._segments), "V16", len(self._segments))

    def seek_cost(self, row: int) -> int:
        """Return how many rows must be decoded in vain in order to start reading at ``row``."""
        number = self._segment_at(row)
        segment, skipped = self._segments[number], row - int(self.offsets[number])
        extracts = list(segment.extracts.values())
        if not skipped or not extracts:
            return 0
        least = max(extract.row_bytes() for extract in extracts) * _NEGLIGIBLE_SHARE
        remote = segment.source.storage.remote
        is_packed = any(layer.coding != "plain" for layer in segment.source.layers)

        def cost(extract: FieldExtract) -> int:
            if extract.is_streamed:
                return skipped if is_packed or extract.data.is_forward_only else 0
            restart = 0 if is_packed else extract.data.nearest_start(skipped)
            costs = {Access.RANDOM: 0, Access.STREAM: skipped - restart, Access.WHOLE: segment.rows}
            return costs[extract.access(remote)]

        return max(cost(extract) for extract in extracts if extract.row_bytes() >= least)

    def samples(self, fields: Sequence[StoredField], count: int) -> Iterator[Slab]:
        """Yield up to ``count`` rows each from the start, the middle and the end, or from as near
        to those as is cheap.
        """
        ranges: dict[int, int] = {}
        for row in (0, self.rows // 2, max(0, self.rows - count)):
            number = self._segment_at(row)
            segment = self._segments[number]
            # The cost is judged as for a bucket, so that the same files give the same choices on any storage.
            costs = [segment.extracts[f.name].access(remote=True) for f in fields if f.name in segment.extracts]
            access = max(costs, default=Access.RANDOM)
            if access == Access.WHOLE and segment.source.size >= _CHEAP_FILE_BYTES and ranges:
                continue
            if access == Access.RANDOM:
                start, end = row, min(number + _MOST_SAMPLED_FILES, len(self._segments))
            else:
                start, end = int(self.offsets[number]), number + 1
            ranges[start] = min(start + count, int(self.offsets[end]))
        portions = (self.portion(fields, start, stop, SAMPLING_MEMORY) for start, stop in ranges.items())
        return (join_slabs(list(replace(portion, only_a_sample=True).slabs())) for portion in portions)

    def _segment_at(self, row: int) -> int:
        return int(np.searchsorted(self.offsets, row, "right")) - 1

    def _covering(self, start: int, stop: int) -> slice:
        return slice(self._segment_at(start), int(np.searchsorted(self.offsets, stop)))


def _digest(segment: RowSegment) -> bytes:
    parts = [f"{segment.rows}", *[f"{source.url}\0{source.stamp}\0{source.version}" for source in segment.sources]]
    parts += [f"{name}\0{segment.constants[name]!s}" for name in segment.constants]
    return xxh3_128_digest("\0".join(parts).encode(errors="surrogatepass"))


def _row_bytes(segment: RowSegment) -> float:
    return sum(extract.held_bytes() for extract in segment.extracts.values())
