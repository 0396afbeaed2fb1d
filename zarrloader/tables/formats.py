"""Recognises a table's format, and has that format's module survey the file.

``sources.registry`` is given ``read_header``.
"""

from __future__ import annotations

import re

from zarrloader.sources import unread
from zarrloader.sources.file import OpenSource
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.protocol import Contents
from zarrloader.tables import workbook
from zarrloader.tables.table import TableOptions

PARQUET_MAGIC, ARROW_MAGIC, FEATHER_1_MAGIC = b"PAR1", b"ARROW1", b"FEA1"
#: An Arrow stream begins with a continuation mark, a length, and the start of a FlatBuffer.
_ARROW_STREAM = re.compile(rb"\xff{4}...\0[\x04-\x20]\0\0\0", re.DOTALL)
_JSON_OBJECT_LINE = re.compile(rb'(\xef\xbb\xbf)?\s*\{ *"[^\n]*(\}\r?\n\s*\{|\Z)')

#: The endings by which tables are found in a folder.
COLUMNAR_ENDINGS = (".parquet", ".pq", ".parq", ".arrow", ".arrows", ".feather", ".ipc")
_DELIMITED_ENDINGS, _JSON_LINES_ENDINGS = (".csv", ".tsv"), (".jsonl", ".ndjson")
TEXT_ENDINGS = (*_DELIMITED_ENDINGS, *_JSON_LINES_ENDINGS)
#: Files with these endings are read as tables only if the user names them.
MAYBE_DELIMITED_ENDINGS = (".txt", ".tab", ".data", ".part")
WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
#: A file with any other ending is a table if the user names it, and it begins with lines of text that have a digit.
_TEXT_WITH_NUMBERS = re.compile(rb"(?=.*[0-9])(?=.*[\r\n])[^\x00-\x08\x0e-\x19\x1b-\x1f]*", re.DOTALL)


def _format_of(file: OpenSource, head: bytes, by_name: bool) -> str | None:
    """The name of a table's format, or None. Text has no signature, so it is recognised only if ``by_name`` is set."""
    if head.startswith(PARQUET_MAGIC):
        return "parquet"
    if head.startswith((ARROW_MAGIC, FEATHER_1_MAGIC)) or _ARROW_STREAM.match(head):
        return "arrow"
    if head.startswith(workbook.MAGICS) and file.source.url.lower().endswith(WORKBOOK_ENDINGS):
        return "workbook"
    name = without_compression(file.source.url.lower()) if by_name else ""
    if name.endswith(_JSON_LINES_ENDINGS) or (name.endswith((".json", ".part")) and _JSON_OBJECT_LINE.match(head)):
        return "jsonl"
    if name.endswith((*_DELIMITED_ENDINGS, *MAYBE_DELIMITED_ENDINGS)):
        return "csv"
    is_unknown = by_name and unread.by_name(name) is None and not head.lstrip().startswith((b"{", b"[", b"<"))
    return "csv" if is_unknown and _TEXT_WITH_NUMBERS.fullmatch(head) else None


def read_header(options: TableOptions, file: OpenSource, head: bytes, by_name: bool) -> Contents | None:
    """Survey a table, or return None if the file is none. Its variables are made later, by ``variables``."""
    if not (format := _format_of(file, head, by_name)):
        return None
    from zarrloader.tables import arrow, arrow_columns, delimited, json_lines, missing_values, parquet, sheet

    readers = {"parquet": parquet, "arrow": arrow, "csv": delimited, "jsonl": json_lines, "workbook": sheet}
    with arrow_columns.arrow_errors_as_value_errors():
        if options.missing and format not in ("csv", "workbook"):
            table = readers[format].describe(file, options._replace(quick_survey=False))
            table = missing_values.WithMissingValues(table, file, options.missing)
        else:
            table = readers[format].describe(file, options)
    return Contents(format, notices=table.notices, table=table)
