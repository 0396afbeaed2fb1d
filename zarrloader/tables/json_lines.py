"""Reads a data table in JSON Lines, with an object on each line.

Any line may add a key, so the survey reads them all.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json

from zarrloader.arrays import TEXT, Array
from zarrloader.rows import Ragged
from zarrloader.sources.file import OpenSource
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.protocol import MOST_DEPTH
from zarrloader.sources.unread import JSON
from zarrloader.tables import arrow_columns, cell_formats, cells
from zarrloader.tables.arrow_columns import ArrowSurvey
from zarrloader.tables.cells import CellSurvey
from zarrloader.tables.pages import Page, PageReader, line_ends, page_number, read_page
from zarrloader.tables.table import MOST_COLUMNS, TableFile, TableOptions, TableRows

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_OPENING, _CLOSING = b"[{", b"]}"
_LARGEST = sys.float_info.max
#: Valid JSON for what Python writes. The largest float stands in for infinity, and is turned back after parsing.
_STAND_INS = {b"NaN": b"null", b"Infinity": repr(_LARGEST).encode()}
_ISO_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


class _JsonLines(TableFile):
    def __init__(self, file: OpenSource, reader: PageReader) -> None:
        self._schema = pa.schema([])
        self._pages: list[Page] = []
        #: The survey of each column of strings, which shows whether the strings are all times.
        self._strings: dict[str, CellSurvey] = {}
        self._has_infinity = False
        self.columns = {}
        self.rows = 0
        for offset, text, ends in reader.pages(reader.start, lambda text, is_last: line_ends(text, ord("\n"))):
            if text.strip():
                _require_shallow(file, text, ends)
                self._has_infinity |= b"Infinity" in text
                rows = self._survey(file, _as_strict_json(text))
                self._pages.append(Page(offset, reader.size_in_file(text), self.rows, rows))
                self.rows += rows
        self._encoding, self.notices = reader.encoding, reader.notices
        self.columns = {name: self._final_survey(name) for name in arrow_columns.leaf_types(self._schema)}

    def _survey(self, file: OpenSource, text: bytes) -> int:
        """Add a page to the schema and to the columns' surveys, and return its number of rows."""
        try:
            table = _parse_with_inferred_types(text)
            self._schema = pa.unify_schemas([self._schema, table.schema], promote_options="permissive")
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            if "changed from" not in str(error) and "incompatible" not in str(error):
                raise ValueError(f"{error}, counted from row {self.rows:,}") from None
            cause = f"a key holds values of different kinds ({str(error)[:200]})"
            raise file.unread(f"{cause}. Give them one kind, or null where there is none") from None
        if len(self._schema) > MOST_COLUMNS:
            raise file.damaged(f"it has more than the limit of {MOST_COLUMNS:,} keys")
        columns = dict(arrow_columns.leaves(table))
        for name in self.columns.keys() | columns.keys():
            earlier = self.columns.get(name, ArrowSurvey(has_gaps=self.rows > 0))
            self.columns[name] = earlier.joined(
                arrow_columns.survey(columns[name]) if name in columns else ArrowSurvey(has_gaps=True)
            )
            if name in columns and columns[name].type == pa.string():
                self._survey_strings(name, columns[name].combine_chunks())
        return int(table.num_rows)

    def _survey_strings(self, name: str, strings: Any) -> None:
        found, given = self._strings.get(name, CellSurvey()), strings.drop_null()
        if found.fits and len(given):
            is_like_a_time = _ISO_DAY.match(given[0].as_py())
            found = found.joined(cells.survey([strings])[0]) if is_like_a_time else CellSurvey(0)
            self._strings[name] = cell_formats.without_impossible_times(found, strings)

    def _final_survey(self, name: str) -> ArrowSurvey:
        """A column's survey after the last page. Strings that are all times become times."""
        found: ArrowSurvey = self.columns.get(name, ArrowSurvey())
        if name in self._strings and (times := cell_formats.format_of(self._strings[name])).dtype.kind == "M":
            return replace(found, element=times.dtype)
        # Beside fractions, large integers are measurements like the others.
        return replace(found, is_huge=False) if found.element == np.float64 else found

    def nearest_start(self, row: int) -> int:
        return self._pages[page_number(self._pages, row)].first_row

    def blocks(self, file: OpenSource, row: int, wanted: Mapping[str, Any]) -> Generator[TableRows, None, None]:
        for page in self._pages[page_number(self._pages, row) :]:
            table = _parse(_as_strict_json(read_page(file, page, self._encoding)), self._schema)
            columns = ((name, column) for name, column in arrow_columns.leaves(table) if name in wanted)
            values = {name: self._values(name, column, wanted[name]) for name, column in columns}
            yield TableRows(page.first_row, page.first_row + table.num_rows, values)

    def _values(self, name: str, column: Any, wanted: ArrowSurvey) -> Array | Ragged:
        if column.type == pa.string() and wanted.dtype != TEXT:
            return cell_formats.convert(column.combine_chunks(), cell_formats.format_of(self._strings[name]))
        values = arrow_columns.convert(column, wanted)
        if self._has_infinity and values.dtype == np.float64:
            return (
                replace(values, values=_with_infinity(values.values))
                if isinstance(values, Ragged)
                else _with_infinity(values)
            )
        return values


def _with_infinity(values: Array) -> Array:
    return np.where(np.abs(values) == _LARGEST, np.copysign(np.inf, values), values)


def _as_strict_json(text: bytes) -> bytes:
    """Replace the NaN and Infinity that Python writes, which not every version of Arrow reads."""
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    return re.sub(_STRING.pattern + b"|NaN|Infinity", lambda found: _STAND_INS.get(found[0], found[0]), text)


def _parse(text: bytes, schema: Any = None) -> Any:
    reading = json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    return json.read_json(pa.BufferReader(text), reading, json.ParseOptions(explicit_schema=schema))


def _parse_with_inferred_types(text: bytes) -> Any:
    """Let Arrow infer the types, but undo two of its choices.

    It takes some strings for times, and it rounds integers beyond int64 to floats.
    """
    table = _parse(text)
    schema = pa.schema([field.with_type(_with_times_as_text(field.type)) for field in table.schema])
    if schema != table.schema:
        table = _parse(text, schema)
    for number, column in enumerate(table.columns):
        if column.type == pa.float64() and 2**63 <= (pc.max(column).as_py() or 0) <= 2**64:
            with suppress(pa.ArrowInvalid):
                table = _parse(text, table.schema.set(number, table.field(number).with_type(pa.uint64())))
    return table


def _with_times_as_text(kind: Any) -> Any:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_with_times_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _require_shallow(file: OpenSource, text: bytes, ends: Array) -> None:
    """Refuse deep nesting, on which Arrow's parser would overflow its stack.

    Only lines with many brackets can have it.
    """
    characters = np.frombuffer(text, np.uint8)
    openings = np.flatnonzero((characters == _OPENING[0]) | (characters == _OPENING[1]))
    in_line = np.diff(np.searchsorted(openings, ends), prepend=0)
    if in_line.max() <= MOST_DEPTH and text.count(b"}\n") + text.count(b"}\r\n") >= len(ends) - 1:
        return
    outside = np.frombuffer(_STRING.sub(b"", text), np.uint8)
    brackets = outside[np.isin(outside, list(_OPENING + _CLOSING))]
    if len(brackets) and np.cumsum(np.where(np.isin(brackets, list(_OPENING)), 1, -1)).max() > MOST_DEPTH:
        raise file.damaged(f"it is nested past the limit of {MOST_DEPTH} levels")


def describe(file: OpenSource, options: TableOptions) -> TableFile:
    reader = PageReader(file, options.encoding)
    table = _JsonLines(file, reader) if reader.first_lines(1).lstrip().startswith(b"{") else None
    # A .json file of one line is probably an ordinary JSON document, and not a table with one row.
    if table is None or (table.rows == 1 and without_compression(file.source.url.lower()).endswith(".json")):
        raise file.unread(JSON.cause)
    return table
