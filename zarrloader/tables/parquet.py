"""Reads Parquet. Its metadata tells most of what the survey needs, so only some columns have to be read for that."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from zarrloader.arrays import TEXT, offsets_of, power_of_two
from zarrloader.sources.file import OpenSource
from zarrloader.sources.file_object import FileObject
from zarrloader.sources.values import EXACT_INTEGERS
from zarrloader.tables import arrow_columns
from zarrloader.tables.arrow_columns import ArrowSurvey
from zarrloader.tables.table import TableFile, TableOptions, TableRows

#: The size of a record batch. Each column of a batch costs some calls, so a wide table needs large ones. A preview
#: needs only a few rows.
_BATCH_BYTES, _PREVIEW_BYTES = 16 << 20, 1 << 20
#: The most rows in a record batch. Dictionary encoding makes long texts and lists look small in the metadata, so they
#: get the lower limit.
_MOST_ROWS, _MOST_ROWS_OF_UNKNOWN_SIZE = 1 << 16, 1 << 11
#: Each column is read through a buffer, because otherwise a whole row group would be in memory. A large buffer is worth
#: its memory only in a bucket, where each read is a request.
_LEAST_BUFFER_BYTES, _LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 16 << 10, 64 << 10, 1 << 20


class Parquet(TableFile):
    def __init__(self, reader: Any) -> None:
        metadata = reader.metadata
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        #: The first row of each row group, and then the number of rows.
        self._firsts: list[int] = offsets_of([group.num_rows for group in groups]).tolist()
        self._stored_row_bytes = max((group.total_byte_size / max(1, group.num_rows) for group in groups), default=1)
        types = arrow_columns.leaf_types(reader.schema_arrow)
        self._outermost = {name: outer for name, (outer, _) in types.items()}
        self.rows = self._firsts[-1]
        self.columns = {}
        for kind, names in groupby(types, lambda name: types[name][1]):  # wide tables have long runs of one type
            self.columns |= dict.fromkeys(names, arrow_columns.survey(pa.nulls(0, kind)))
        self.indexes = arrow_columns.index_columns(reader.schema_arrow)

    def nearest_start(self, row: int) -> int:
        return self._firsts[bisect_right(self._firsts, row) - 1]

    def blocks(self, file: OpenSource, row: int, wanted: Mapping[str, Any]) -> Generator[TableRows, None, None]:
        row_bytes = sum(each.row_bytes for each in wanted.values())
        most = (
            _MOST_ROWS_OF_UNKNOWN_SIZE
            if any(each.dtype == TEXT or each.elements for each in wanted.values())
            else _MOST_ROWS
        )
        start = self.nearest_start(row)
        for batch in self.batches(file, row, wanted, row_bytes, most):
            stop = start + batch.num_rows
            if stop > row:
                columns = ((name, column) for name, column in arrow_columns.leaves(batch) if name in wanted)
                yield TableRows(
                    start, stop, {name: arrow_columns.convert(column, wanted[name]) for name, column in columns}
                )
            start = stop

    def batches(self, file: OpenSource, row: int, names: Iterable[str], row_bytes: float, most: int) -> Iterator[Any]:
        """Yield record batches of the named columns, from the start of the row group that holds ``row``."""
        outermost = list(dict.fromkeys(self._outermost[name] for name in names))
        batch_bytes = _PREVIEW_BYTES if file.is_preview else min(_BATCH_BYTES, file.budget // 2)
        size = batch_bytes / max(1, row_bytes, self._stored_row_bytes)
        reader = _open(file, len(outermost))
        # One row group at a time, because a reader keeps the buffers of all that it is given.
        for group in range(bisect_right(self._firsts, row) - 1, len(self._firsts) - 1):
            yield from reader.iter_batches(min(most, power_of_two(size)), [group], outermost, use_threads=False)


def _open(file: OpenSource, columns: int) -> Any:
    if file.source.layers and any(layer.coding != "plain" for layer in file.source.layers):
        file.download()
    most = _LOCAL_BUFFER_BYTES if file.path else _REMOTE_BUFFER_BYTES
    return pq.ParquetFile(
        file.cleanup.enter_context(pa.OSFile(file.path)) if file.path else FileObject(file),
        buffer_size=min(most, max(_LEAST_BUFFER_BYTES, file.budget // 4 // max(1, columns))),
        pre_buffer=False,
        # Nanoseconds would wrap around for the years 1 and 9999, which Spark's users write for "always".
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )


def describe(file: OpenSource, options: TableOptions) -> TableFile:
    """Survey a file. Only the columns whose type depends on their values are read, such as lists and integers."""
    reader = _open(file, 1)
    table = Parquet(reader)
    table.notices = arrow_columns.notices_of(reader.schema_arrow, file.source.url)
    types = arrow_columns.leaf_types(reader.schema_arrow)
    unknown = [name for name, (_, kind) in types.items() if not arrow_columns.is_known_by_type(kind)]
    if options.quick_survey:
        counted = _from_statistics(reader, {name: table.columns[name] for name in unknown if name == types[name][0]})
        table.columns |= counted
        table.is_fully_surveyed = not unknown
        unknown = [name for name in unknown if name not in counted]

    found: dict[str, ArrowSurvey] = {}
    seen = 0
    for batch in table.batches(file, 0, unknown, 1, _MOST_ROWS_OF_UNKNOWN_SIZE) if unknown else ():
        arrow_columns.survey_all(batch, found)
        seen += batch.num_rows
        if options.quick_survey and all(each.lengths is not None for each in found.values()):
            break
    for name in found.keys() & set(unknown):
        table.columns[name] = replace(found[name], nbytes=found[name].nbytes * table.rows // max(1, seen))
    return table


def _from_statistics(reader: Any, columns: Mapping[str, ArrowSurvey]) -> dict[str, ArrowSurvey]:
    """Survey integer and boolean columns from the metadata alone, if every row group has counted their nulls."""
    metadata, found = reader.metadata, {}
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    for number in range(metadata.num_columns):
        name = reader.schema.column(number).path
        column = columns.get(name)
        if column is None or column.lengths != () or column.dtype.kind not in "biu":
            continue
        statistics = [group.column(number).statistics for group in groups]
        if all(each is not None and each.has_null_count for each in statistics):
            ends = (end for each in statistics if each.has_min_max for end in (each.min, each.max))
            is_huge = any(abs(end) > EXACT_INTEGERS for end in ends)
            found[name] = replace(column, has_gaps=any(each.null_count for each in statistics), is_huge=is_huge)
    return found
