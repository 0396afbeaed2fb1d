"""Reads the arrays of many small, alike files as one array, so that a file costs little more than its system calls.

``portion`` uses this for each "run", which is some consecutive segments whose local files have the same layout.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import ChangedSource
from zarrloader.ingestion.plan.segments import RowSegment, picked_dense
from zarrloader.sources.dense import Stored
from zarrloader.sources.small_files import is_a_plain_file, read_same_range

#: Runs are made only if this many segments fit into one. For larger files the work for each does not matter.
_LEAST_IN_A_RUN = 8


def joinable_bytes(segment: RowSegment) -> int | None:
    """Return the size of a segment's arrays if all are uncompressed values in local files, and otherwise None."""
    size = 0
    for data, _, _, partner in segment.extracts.values():
        if type(data) is not Stored or not data.is_bare or not is_a_plain_file(partner or segment.source):
            return None
        size += data.nbytes
    return size or None


def alike_runs(segments: Sequence[RowSegment], most_bytes: float, row_bytes: float) -> Iterator[list[RowSegment]]:
    """Divide segments into runs of at most ``most_bytes``. A segment that cannot join others is a run by itself.

    ``row_bytes`` is the size of a stored row.
    """
    run: list[RowSegment] = []
    room, layout = 0.0, None
    for segment in segments:
        own = [
            (name, data, axis, pick, segment.rows, (partner or segment.source).layers)
            for name, (data, axis, pick, partner) in segment.extracts.items()
        ]
        if len(run) < room and own == layout:
            run.append(segment)
            continue
        if run:
            yield run
        size = joinable_bytes(segment)
        room = most_bytes // max(size, segment.rows * row_bytes) if size else 0
        run, layout, room = [segment], own, room if room >= _LEAST_IN_A_RUN else 0
    if run:
        yield run


def read_joined(run: Sequence[RowSegment], field: str) -> Array:
    """Read one field's samples from all the segments of a run."""
    data, axis, pick, _ = run[0].extracts[field]
    assert isinstance(data, Stored)
    sources = [segment.source_of(field) for segment in run]
    raw, were_read = read_same_range(sources, data.extent.offset + data.offset, data.nbytes)
    if not were_read.all():
        raise ChangedSource(sources[were_read.argmin()].url)
    arrays = data.from_bytes(raw)
    if axis is None:
        samples = picked_dense(arrays, pick)
        return samples if run[0].rows == 1 else samples.repeat(run[0].rows, axis=0)
    samples = np.moveaxis(arrays.reshape(len(run), *(data.shape or (1,))), axis + 1, 1)
    return picked_dense(samples.reshape(-1, *samples.shape[2:]), pick)
