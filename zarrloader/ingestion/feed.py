"""Rows of the plan, read from the sources and converted, in bounded slabs."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.arrays import power_of_two, spans
from zarrloader.ingestion.bridge import Rows, join_rows
from zarrloader.ingestion.fields import FieldPlan
from zarrloader.ingestion.parts import Segment, cast
from zarrloader.rows import Csr
from zarrloader.sources.file import SMALL_FILE, OpenSource
from zarrloader.sources.sparse import canonical
from zarrloader.storage.parallel import abandoned
from zarrloader.store.schema import SOURCE_ROW

Slab = dict[str, Any]
#: Small enough to stay in the processor's cache from reading to writing.
_SLAB_BYTES = 4 << 20
_FETCHES = 32


@dataclass(frozen=True)
class Feed:
    """The segments that cover some rows. The first of them begins at row ``start``."""

    fields: list[FieldPlan]
    segments: list[Segment]
    start: int
    #: Memory for one task.
    budget: int
    scratch: str | None = None
    glance: bool = False

    def slabs(self, start: int, stop: int, cut: int) -> Iterator[Slab]:
        """The rows from ``start`` to ``stop``. No slab crosses a multiple of ``cut``."""
        held: list[Slab] = []
        size = 0
        for end, portion in self._portions(start, stop, cut):
            held.append(portion)
            size += sum(_size(rows) for rows in portion.values())
            if 2 * size >= min(_SLAB_BYTES, self.budget // 16) or end % cut == 0 or end == stop:
                yield {name: join_rows([part[name] for part in held]) for name in portion}
                held, size = [], 0

    def _portions(self, start: int, stop: int, cut: int) -> Iterator[tuple[int, Slab]]:
        wanted, at = [], self.start
        for segment in self.segments:
            if at < stop and at + segment.rows > start:
                wanted.append((segment, at))
            at += segment.rows
        cancelled = abandoned.get()
        with closing(self._opened([segment for segment, _ in wanted])) as files:
            for (segment, first), file in zip(wanted, files):
                with file.explained():
                    parts = {plan.name: segment.parts[plan.name] for plan in self.fields if plan.name in segment.parts}
                    readers = {name: part.reader(file) for name, part in parts.items()}
                    step = self._step(segment) if segment.rows > 1 else 1
                    for a, b in spans(max(start, first), min(stop, first + segment.rows), cut):
                        for low, high in spans(a - first, b - first, step):
                            if cancelled and cancelled.is_set():
                                raise CancelledError
                            yield (
                                first + high,
                                {p.name: _values(p, segment, readers.get(p.name), low, high) for p in self.fields},
                            )

    def _step(self, segment: Segment) -> int:
        """Rows to read at once: the same for all fields, so that those cut from one array share its reads."""
        parts = {part.data: part.row_bytes() for part in segment.parts.values()}
        row_bytes = max(sum(parts.values()), sum(plan.row_bytes for plan in self.fields))
        # HDF5 chunks are often 64 samples wide, and cutting through them is slower.
        return power_of_two(min(max(64, _SLAB_BYTES / row_bytes), self.budget / 16 / row_bytes))

    def _open(self, segment: Segment) -> OpenSource:
        sizes = {part.data: part.row_bytes() for part in segment.parts.values()}.values()
        large = sum(16 * size > max(sizes) for size in sizes)
        file = OpenSource(segment.source, min(256 << 20, self.budget // (4 * max(1, large))), self.scratch, self.glance)
        file.prefetch()
        return file

    def _opened(self, segments: list[Segment]) -> Any:
        """Each segment's file in turn, with small remote ones fetched well ahead."""
        if not (segments and segments[0].source.storage.remote):
            for segment in segments:
                with closing(self._open(segment)) as file:
                    yield file
            return
        largest = min(SMALL_FILE, max(segment.source.size for segment in segments))
        depth = max(1, min(_FETCHES, self.budget // 4 // max(1, largest)))
        ahead: deque[Future[OpenSource]] = deque()
        pool = ThreadPoolExecutor(depth, initializer=abandoned.set, initargs=(abandoned.get(),))
        try:
            for number in range(len(segments)):
                ahead.extend(pool.submit(self._open, s) for s in segments[number + len(ahead) : number + depth])
                with closing(ahead.popleft().result()) as file:
                    yield file
        finally:
            pool.shutdown(cancel_futures=True)


def _size(rows: Rows) -> int:
    if isinstance(rows, Csr):
        return rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes
    return rows.nbytes * (8 if rows.dtype.hasobject else 1)


def _values(plan: FieldPlan, segment: Segment, reader: Any, start: int, stop: int) -> Rows:
    if plan.name == SOURCE_ROW:
        return np.arange(segment.first + start, segment.first + stop, dtype=np.int64)
    if reader is None:
        out = np.empty((stop - start, *plan.shape), plan.dtype)
        out[...] = segment.values.get(plan.name)  # None is NaN, NaT or missing text
        return Csr.from_dense(out) if plan.layout == "sparse" else out
    parts = []
    while start < stop:
        parts.append(_converted(plan, reader(start, stop), segment))
        start += len(parts[-1])
    return join_rows(parts)


def _converted(plan: FieldPlan, rows: Rows, segment: Segment) -> Rows:
    values = rows.data if isinstance(rows, Csr) else rows
    if values.dtype != plan.dtype:
        values = cast(values, plan.dtype, plan.may_round, f"{segment.source.url}: in {plan.origin}, {plan.misfit}")
        rows = canonical(values, rows.indices, rows.indptr, rows.width) if isinstance(rows, Csr) else values
    if isinstance(rows, Csr):
        if plan.layout == "sparse":
            return rows
        rows = rows.to_dense()
    rows = rows.reshape(len(rows), *plan.shape)
    return Csr.from_dense(rows) if plan.layout == "sparse" else rows
