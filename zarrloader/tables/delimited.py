"""CSV and TSV. The header finds every line, so that pages can then be parsed side by side."""

from __future__ import annotations

import re
from collections.abc import Generator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from zarrloader.arrays import Array
from zarrloader.sources.file import OpenSource
from zarrloader.sources.values import EXACT_INTEGERS
from zarrloader.tables import cells, spelling
from zarrloader.tables.cells import Cells, PossibleTypes, Seen
from zarrloader.tables.dialect import Dialect, find_dialect
from zarrloader.tables.pages import Page, Pager, StrayQuote, line_ends, outside_quotes, page_number, read_page
from zarrloader.tables.spelling import Spelling
from zarrloader.tables.table import MOST_COLUMNS, Block, Table, TableOptions, Unsettled
from zarrloader.text import listing, plural

#: A hasty header takes the types from about this much.
_GLANCED_BYTES = 128 << 10
_DIALECT_LINES = 4
#: The search for leading zeros makes several passes over this much, which stays in the processor's cache.
_SEARCHED_BYTES = 128 << 10
#: A number in a currency, a share, or a measurement with a remark such as <0.5.
_NEARLY_A_NUMBER = re.compile(r"[-+(<>$£¥€ ]*[0-9][0-9., ]*(e[+-]?[0-9]+)?[ %$£¥€)]*", re.IGNORECASE)
_JUDGED_CELLS = 50


class Delimited(Table):
    def __init__(self, file: OpenSource, pager: Pager, dialect: Dialect, has_quotes: bool, hasty: bool) -> None:
        self.delimiter = dialect.delimiter
        self._terminator, self._is_spaced, self._has_quotes = ord(dialect.terminator), dialect.is_spaced, has_quotes
        self._names = _distinct(dialect.names)
        self._pages: list[Page] = []
        self.columns = dict.fromkeys(self._names, Cells())
        #: For the columns whose first cells are mostly numbers, one that is nearly or not at all one.
        self.odd_cells: dict[str, str] = {}
        self._scan(file, pager, pager.start + pager.size_in_file(dialect.preamble.encode()), hasty)
        self._encoding = pager.encoding
        self.rows = sum(page.rows for page in self._pages)
        self.notices = [*pager.notices, *(f"{file.source.url} {remark}" for remark in dialect.remarks)]
        self._name_columns(file, dialect.names)

    def _name_columns(self, file: OpenSource, titles: list[str]) -> None:
        for title, name in zip(titles, self._names):
            if not title and not self.columns[name].seen & Seen.VALUE:  # spreadsheets save their empty margins
                del self.columns[name]
        self.indexes = (self._names[0],) if not titles[0] else ()
        if renamed := [name for title, name in zip(titles, self._names) if title and title != name]:
            self.notices.append(f"{file.source.url} repeats column names. The later ones become {listing(renamed, 4)}.")

    def _scan(self, file: OpenSource, pager: Pager, start: int, hasty: bool) -> None:
        rows, last_filled = 0, None
        blank = f"{self.delimiter} \t\r\n\x1a".encode()
        for offset, text, ends in pager.pages(start, self._line_ends):
            self._pages.append(Page(offset, pager.size_in_file(text), rows, self._count_rows(text, ends)))
            # Empty rows at the end are none, and whether these are at the end shows only later.
            if filled := _filled_length(text, blank):
                ends = ends[: np.searchsorted(ends, filled) + 1]
                whole, text = text, text[: ends[-1] + 1]
                page = Page(offset, pager.size_in_file(text), rows, self._count_rows(text, ends))
                if last_filled and last_filled[1].first_row + last_filled[1].rows < rows:
                    self.columns = {name: each.joined(Cells(seen=Seen.GAP)) for name, each in self.columns.items()}
                last_filled = len(self._pages) - 1, page
                if self.is_settled or not hasty:
                    self._survey(
                        file, text, ends, page, may_guess=hasty and offset + len(whole) - start > _GLANCED_BYTES
                    )
            rows += self._pages[-1].rows
        self._pages = [*self._pages[: last_filled[0]], last_filled[1]] if last_filled else []

    def _line_ends(self, text: bytes, is_last: bool) -> Array:
        ends = line_ends(text, self._terminator)
        return outside_quotes(text, ends, ord(self.delimiter), is_last) if self._has_quotes else ends

    def _count_rows(self, text: bytes, ends: Array) -> int:
        """An empty line is a row only where there is one column."""
        if len(self._names) == 1:
            return len(ends)
        lengths = np.diff(ends, prepend=-1) - 1
        only_return = np.frombuffer(text, np.uint8)[ends[lengths == 1] - 1] == ord("\r")
        return int(len(ends) - np.count_nonzero(lengths == 0) - np.count_nonzero(only_return))

    def _survey(self, file: OpenSource, text: bytes, ends: Array, page: Page, may_guess: bool) -> None:
        """With ``may_guess``, the first lines do for the whole file if they leave little doubt."""
        if may_guess and page.first_row == 0:
            glanced = ends[: np.searchsorted(ends, _GLANCED_BYTES) + 2]
            first_lines = text[: glanced[-1] + 1]
            self._survey(file, first_lines, glanced, page._replace(rows=self._count_rows(first_lines, glanced)), False)
            if all(map(_can_only_widen, self.columns.values())):
                self.is_settled = False
                return
        undecided = [name for name, each in self.columns.items() if not each.is_surely_text]
        strings = self._parse(file, text, page, dict.fromkeys(undecided or self._names[:1], pa.string()))
        self.columns |= spelling.examine(self.columns, strings, lambda row: file.source.url)

    def restart(self, row: int) -> int:
        return self._pages[page_number(self._pages, row)].first_row

    def blocks(self, file: OpenSource, row: int, wanted: Mapping[str, Any]) -> Generator[Block, None, None]:
        for page in self._pages[page_number(self._pages, row) :]:
            if page.rows:
                text = read_page(file, page, self._encoding)
                yield Block(page.first_row, page.first_row + page.rows, self._values(file, text, page, wanted))

    def _values(self, file: OpenSource, text: bytes, page: Page, wanted: Mapping[str, Spelling]) -> dict[str, Array]:
        numbers = {name: each for name, each in wanted.items() if each.is_plain_number}
        types = dict.fromkeys(wanted, pa.string())
        # Arrow's parser is several times faster than the checks of cells, but would read 007 and 0x7 as 7.
        if numbers and not _has_leading_zero(text, ord(self.delimiter)):
            with suppress(pa.ArrowInvalid):
                direct = {name: _parsed_type(each) for name, each in numbers.items()}
                columns = self._parse(file, text, page, types | direct)
                values = {name: _checked_numbers(columns.pop(name), each) for name, each in numbers.items()}
                return values | self._spelt(columns, wanted)
        return self._spelt(self._parse(file, text, page, types), wanted)

    def _spelt(self, strings: Mapping[str, Any], wanted: Mapping[str, Spelling]) -> dict[str, Array]:
        typed = [name for name in strings if wanted[name].fits]
        if not all(
            map(Spelling.allows, map(wanted.__getitem__, typed), cells.survey([strings[name] for name in typed]))
        ):
            raise _unsettled()
        if self._is_spaced:
            strings = {name: cells.trimmed(column) for name, column in strings.items()}
        try:
            return {name: spelling.convert(column, wanted[name]) for name, column in strings.items()}
        except ValueError:
            raise _unsettled() from None

    def _parse(self, file: OpenSource, text: bytes, page: Page, types: Mapping[str, Any]) -> dict[str, Any]:
        misfits = []

        def refuse(row: Any) -> str:
            misfits.append(row)
            return "error"

        parsing = csv.ParseOptions(
            delimiter=self.delimiter,
            quote_char='"' if self._has_quotes else False,
            newlines_in_values=self._has_quotes and b'"' in text,
            ignore_empty_lines=len(self._names) > 1,
            invalid_row_handler=refuse,
        )
        reading = csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=self._names)
        converting = csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=cells.NO_VALUE)
        try:
            table = csv.read_csv(pa.BufferReader(text), reading, parsing, converting)
        except pa.ArrowInvalid:
            if not misfits:
                raise
            row = misfits[0]
            cause = f"row {page.first_row + row.number:,} has {plural(row.actual_columns, 'cell')}"
            cause += f", and the header has {row.expected_columns:,}: {row.text[:80]!r}"
            if row.actual_columns > row.expected_columns:
                cause += f". A cell that holds {self.delimiter!r} needs quotes"
            raise file.damaged(cause) from None
        if table.num_rows != page.rows:
            raise file.damaged(f"its lines end in more than one way after row {page.first_row:,}")
        return {name: _one_array(column) for name, column in zip(types, table.columns)}


def _one_array(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _unsettled() -> Unsettled:
    return Unsettled("A table's cells have changed since they were surveyed. Run the same command again.")


def _filled_length(text: bytes, blank: bytes) -> int:
    """``len(text.rstrip(blank))``, mostly without a copy."""
    tail = text[-_SEARCHED_BYTES // 32 :]
    return len(text) - len(tail) + len(kept) if (kept := tail.rstrip(blank)) else len(text.rstrip(blank))


def _can_only_widen(found: Cells) -> bool:
    """Whether any cell that would change how the column is read is one that this way cannot read."""
    chosen = spelling.spelling_of(found)
    is_local = chosen.fits & (PossibleTypes.POINT | PossibleTypes.COMMA) or found.fits & PossibleTypes.LOCAL_DATE
    return bool(found.seen & Seen.VALUE) and not is_local and (bool(chosen.fits) or not found.fits)


def _parsed_type(wanted: Spelling) -> Any:
    return pa.int64() if wanted.fits == PossibleTypes.EXACT else pa.from_numpy_dtype(wanted.dtype)


def _checked_numbers(column: Any, wanted: Spelling) -> Array:
    if column.null_count and wanted.dtype.kind != "f":
        raise _unsettled()
    values = column.to_numpy(zero_copy_only=False).astype(wanted.dtype, copy=False)
    if wanted.fits == PossibleTypes.EXACT and (np.abs(values) >= EXACT_INTEGERS).any():
        column.cast(pa.float64())  # raises if it would round, which the slower way then looks into
    return values


def _has_leading_zero(text: bytes, delimiter: int) -> bool:
    """Whether any cell begins with a zero and then a digit or an x. It may be wrong only in saying so."""
    if re.match(rb"0[0-9xX]", text):
        return True
    for start in range(0, len(text) - 2, _SEARCHED_BYTES):
        part = np.frombuffer(text, np.uint8, min(_SEARCHED_BYTES + 2, len(text) - start), start)
        before, after = part[:-2], part[2:]
        suspect = (part[1:-1] == ord("0")) & ((before <= ord('"')) | (before == delimiter))
        suspect &= after >= ord("0")
        if suspect.any() and re.search(rb"[0-9xX]", after[suspect].tobytes()):
            return True
    return False


def _distinct(titles: list[str]) -> list[str]:
    names: dict[str, None] = {}
    taken = set(titles)
    for number, title in enumerate(titles, 1):
        name = title or f"column{number}"
        if name in names or (not title and name in taken):
            name = next(each for later in count(1) if (each := f"{name}_{later}") not in taken)
        taken.add(name)
        names[name] = None
    return list(names)


def describe(file: OpenSource, options: TableOptions) -> Table:
    pager = Pager(file, options.encoding)
    first = pager.first_lines(_DIALECT_LINES)
    text = first.decode(errors="ignore")  # of a character that is cut
    dialect = find_dialect(text, is_whole=pager.start + pager.size_in_file(text.encode()) >= file.size)
    if dialect is None:
        raise file.damaged("it is empty")
    if len(dialect.names) > MOST_COLUMNS:
        raise file.damaged(f"it has more than the limit of {MOST_COLUMNS:,} columns")
    try:
        return Delimited(file, pager, dialect, True, options.hasty)
    except StrayQuote as stray:
        if dialect.delimiter != "\t":
            raise file.damaged(
                f"a quoted cell is not closed, or goes on after its quote, in {stray.args[0]!r}"
            ) from None
    # Many programs write tabs and never quote.
    return Delimited(file, pager, dialect, False, options.hasty)
