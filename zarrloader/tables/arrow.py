"""Reads Arrow's file format, also called Feather, and Arrow's streams, in which Hugging Face saves data sets."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import pyarrow as pa
from pyarrow import feather

from zarrloader.arrays import offsets_of, spans
from zarrloader.sources.file import OpenSource
from zarrloader.sources.file_object import FileObject
from zarrloader.tables import arrow_columns
from zarrloader.tables.formats import ARROW_MAGIC, FEATHER_1_MAGIC
from zarrloader.tables.table import TableFile, TableOptions, TableRows

#: One record batch may be the whole file, so it is converted to NumPy arrays this much at a time.
_CONVERTED_BYTES = 4 << 20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Arrow(TableFile):
    def __init__(self, file: OpenSource) -> None:
        head = file.bytes(0, len(ARROW_MAGIC))
        self._has_footer, self._is_feather_1 = head == ARROW_MAGIC, head.startswith(FEATHER_1_MAGIC)
        schema, batches = self._open(file, 0)
        self.columns = {name: arrow_columns.ArrowSurvey() for name in arrow_columns.leaf_types(schema)}
        self.indexes = arrow_columns.index_columns(schema)
        self.notices = arrow_columns.notices_of(schema, file.source.url)
        lengths = []
        for batch in batches:
            arrow_columns.survey_all(batch, self.columns)
            lengths.append(batch.num_rows)
        #: The first row of each record batch, and then the number of rows.
        self._firsts: list[int] = offsets_of(lengths).tolist()
        self.rows = self._firsts[-1]
        is_stream = not (self._has_footer or self._is_feather_1)
        if is_stream and file.bytes(file.size - len(_END_OF_STREAM), len(_END_OF_STREAM)) != _END_OF_STREAM:
            self.notices.append(f"{file.source.url} lacks the mark of a stream's end, so it may have been cut short.")

    def nearest_start(self, row: int) -> int:
        return self._firsts[bisect_right(self._firsts, row) - 1] if self._has_footer else 0

    def blocks(self, file: OpenSource, row: int, wanted: Mapping[str, Any]) -> Generator[TableRows, None, None]:
        first = self.nearest_start(row)
        for batch in self._open(file, bisect_right(self._firsts, first) - 1 if self._has_footer else 0)[1]:
            columns = {name: column for name, column in arrow_columns.leaves(batch) if name in wanted}
            step = max(1, _CONVERTED_BYTES * batch.num_rows // max(1, batch.nbytes))
            for low, high in spans(max(0, row - first), batch.num_rows, step):
                values = {
                    name: arrow_columns.convert(column[low:high], wanted[name]) for name, column in columns.items()
                }
                yield TableRows(first + low, first + high, values)
            first += batch.num_rows

    def _open(self, file: OpenSource, first_batch: int) -> tuple[Any, Iterator[Any]]:
        """Return the schema, and an iterator over the record batches from ``first_batch`` on."""
        if self._has_footer and file.source.layers:
            file.download()
        source = file.cleanup.enter_context(pa.OSFile(file.path)) if file.path else FileObject(file)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        if self._is_feather_1:
            reader = feather.read_table(source, use_threads=False)
            batches = iter(reader.to_batches())
        elif self._has_footer:
            reader = pa.ipc.open_file(source, options=options)
            batches = map(reader.get_batch, range(first_batch, reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(source, options=options)
        return reader.schema, map(_validated, batches)


def _validated(batch: Any) -> Any:
    """Check a batch, because Arrow's functions trust its offsets, and damaged ones could crash the process."""
    batch.validate(full=True)
    return batch


def describe(file: OpenSource, options: TableOptions) -> TableFile:
    return Arrow(file)
