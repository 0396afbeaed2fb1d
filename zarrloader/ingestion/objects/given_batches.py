"""``GivenBatches``, which lets ``zl.write`` go through a generator's batches more than once.

A write may first have to compare the batches with the stored rows, and only then write them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

from zarrloader.errors import SourceError
from zarrloader.ingestion.objects.columns import GivenColumn
from zarrloader.ingestion.objects.containers import GivenBatch, batches_of, is_one_batch
from zarrloader.ingestion.objects.lookahead import with_settled_shapes
from zarrloader.rows import Rows
from zarrloader.writing.in_process import slab_spans
from zarrloader.writing.slab_file import Record, SlabFile


class GivenBatches:
    """A generator runs only once, so the batches that will be needed again are saved in a temporary file.

    Attributes
    ----------
    first : Batch
        Its fields are those of all batches. Its values last only until the next batch is drawn.
    is_whole : bool
        Whether the first batch is all there is.
    """

    def __init__(self, data: Any, cleanup: ExitStack) -> None:
        self._rest = with_settled_shapes((title, _with_coordinates(batch)) for title, batch in batches_of(data))
        self._drawn = next(self._rest, None)
        if self._drawn is None:
            raise SourceError("There are no rows to write. Give at least one.")
        self.first, self.is_whole, self._cleanup = self._drawn[1], is_one_batch(data), cleanup
        self._saved: list[Record] = []

    def batches(self, again_later: bool = False) -> Iterator[tuple[str, GivenBatch]]:
        """All batches, from the first on. Unless ``again_later`` is set, this must not be called another time."""
        for record in self._saved:
            (title, columns), slab = self._file.get(record)
            yield title, GivenBatch([_column(column, slab[column.spec.name]) for column in columns])
        while self._drawn is not None:
            yield self._drawn
            if self.is_whole:
                return
            if again_later:
                self._save(*self._drawn)
            self._drawn = next(self._rest, None)

    @cached_property
    def _file(self) -> SlabFile:
        return self._cleanup.enter_context(closing(SlabFile(None)))

    def _save(self, title: str, batch: GivenBatch) -> None:
        for start, stop in slab_spans([column.spec for column in batch.columns], 0, batch.rows):
            columns = [
                each._replace(read=None, gaps=None if each.gaps is None else each.gaps[start:stop])  # type: ignore[arg-type]
                for each in batch.columns
            ]
            slab = {each.spec.name: each.read(start, stop) for each in batch.columns}
            self._saved.append(self._file.put((title, columns), slab))


def _with_coordinates(batch: GivenBatch) -> GivenBatch:
    return batch._replace(columns=[*batch.columns, *batch.coordinates])


def _column(column: GivenColumn, rows: Rows) -> GivenColumn:
    return column._replace(rows=len(rows), read=lambda start, stop: rows[start:stop])
