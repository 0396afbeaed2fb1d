"""Reads CSV, TSV and other delimited text.

``Delimited`` finds the dialect, the header and the footer. It then goes through the file once, to cut it into pages,
count their rows and survey their cells. After that, any page can be parsed by itself, so workers can share a file.
"""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from zarrloader.arrays import Array
from zarrloader.sources.file import OpenSource
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.values import EXACT_INTEGERS
from zarrloader.store.schema import safe_name
from zarrloader.tables import cell_formats, cells
from zarrloader.tables.cell_formats import CellFormat
from zarrloader.tables.cells import CellSurvey, CellTraits, PossibleTypes
from zarrloader.tables.dialect import Dialect, TextLine, find_dialect, hint_length
from zarrloader.tables.footer import SEARCHED_LINES, FooterFinder, is_plainly_a_row, refuse_subtotals
from zarrloader.tables.header import TableHeader, find_header
from zarrloader.tables.line_sample import NUMBER, TIME, WORD, LineSample
from zarrloader.tables.pages import Page, PageReader, StrayQuote, page_number, read_page
from zarrloader.tables.row_lines import RowLines
from zarrloader.tables.table import MOST_COLUMNS, NeedsFullSurvey, TableFile, TableOptions, TableRows
from zarrloader.text import listing, plural

#: A quick survey takes the columns' types from about this much text.
_QUICK_SURVEY_BYTES = 128 << 10
#: The least and the most lines in which the header is looked for, besides those that ``--header`` counts.
_LEAST_HEAD_LINES, _MOST_HEAD_LINES = 8, 200
_MOST_TAIL_CELLS = 20_000
#: The search for leading zeros makes several passes over this much at a time, which stays in the processor's cache.
_SEARCHED_BYTES = 128 << 10
#: A table without a header needs this many columns before a column of whole numbers looks like its classes.
_LEAST_WIDTH_FOR_CLASSES = 8


class _PageText(NamedTuple):
    """The text of a page during the survey, with the position at which each of its lines ends."""

    offset: int
    text: bytes
    ends: Array
    first_line: int

    def first(self, lines: int) -> _PageText:
        """The same page, cut to its first lines."""
        return self._replace(text=self.text[: self.ends[lines - 1] + 1] if lines else b"", ends=self.ends[:lines])


class Delimited(TableFile):
    """A surveyed file of delimited text. ``dialect`` is given for a workbook's sheet, and otherwise is found out."""

    def __init__(self, file: OpenSource, options: TableOptions, dialect: Dialect | None = None) -> None:
        self._options, url = options, file.source.url
        reader = PageReader(file, options.encoding)
        text = _head(file, reader, _LEAST_HEAD_LINES + (options.header or 0))
        dialect = dialect or find_dialect(text, without_compression(url.lower()).endswith(".csv"))
        lines = _first_lines(text, dialect, options.header or 0)
        if not lines:
            raise file.damaged("it is empty")
        if len(lines[-1].cells) > MOST_COLUMNS:
            raise file.damaged(f"it has more than the limit of {MOST_COLUMNS:,} columns")
        header = find_header(lines, dialect, options, url)
        head = header.rows
        self.delimiter, self.has_header, self._names = dialect.delimiter, bool(header.lines), _distinct(header.names)
        dialect = dialect.with_spacing_of(head.lines)
        self._lines = _row_lines(dialect, header)
        # A program that quotes even a plain word, as R does, leaves NA without quotes only for a missing value.
        quoted_word = re.compile(r'(^|{0}) ?"[A-Za-z]+"({0}|$)'.format(re.escape(dialect.delimiter)))
        self._quotes_texts = any('"' in line.text and quoted_word.search(line.text) for line in head.lines)
        self.notices = [f"{url} {remark}" for remark in header.remarks]
        self.skipped_by_option = header.skipped_by_option
        self.sentinels = {self._names[column]: number for column, number in head.sentinels().items()}
        above = text[: header.last.stop if header.last else hint_length(text)]
        try:
            self._scan(file, reader, above, head)
        except StrayQuote as stray:
            if dialect.delimiter not in "\t| ":
                cause = f"a quoted cell is not closed, or goes on after its quote, in {stray.args[0]!r}"
                raise file.damaged(cause) from None
            # Many programs write tabs, bars or spaces and never quote.
            self._lines = replace(self._lines, dialect=replace(dialect, has_quotes=False))
            self._scan(file, reader, above, head)
        self._encoding, self.notices = reader.encoding, [*reader.notices, *self.notices]
        self.rows = sum(page.rows for page in self._pages)
        if options.refuses_subtotals:  # whether the last line is a row has been settled with the footer
            refuse_subtotals(head, max(0, self.rows - 1), self._names, self._has_dtype(), url)
        self._name_columns(url, header.names)

    def _has_dtype(self) -> list[bool]:
        """Whether ``--dtype`` names each column. A field's name may have been made safe, or numbered as sample_1 is."""
        asked = {*self._options.with_dtype, *(name.removesuffix("_1") for name in self._options.with_dtype)}
        return [bool(asked) and (name in asked or safe_name(name) in asked) for name in self._names]

    def _name_columns(self, url: str, titles: list[str]) -> None:
        """Drop the empty columns that have no name, and note an unnamed index column and any repeated names."""
        for title, name in zip(titles, self._names):
            if not title and not self.columns[name].seen & CellTraits.VALUE:  # spreadsheets save their empty margins
                del self.columns[name]
        self.indexes = (self._names[0],) if not titles[0] else ()
        if renamed := [name for title, name in zip(titles, self._names) if title and title != name]:
            self.notices.append(f"{url} repeats column names. The later ones become {listing(renamed, 4)}.")

    def _scan(self, file: OpenSource, reader: PageReader, above: str, head: LineSample) -> None:
        """Count the rows of each page, and survey their cells. ``above`` is the text before the first row."""
        self._pages: list[Page] = []
        self.columns, self.is_fully_surveyed = dict.fromkeys(self._names, CellSurvey()), True
        rows, start = 0, reader.start + reader.size_in_file(above.encode())
        for part, is_last in self._filled_pages(reader, start, above.count(self._lines.dialect.terminator) + 1):
            if is_last:
                part = self._without_footer(file, part, head)
            if not part.text:
                continue
            page = self._page(part, rows, reader.size_in_file(part.text))
            self._pages.append(page)
            rows += page.rows
            if self._options.quick_survey and len(self._pages) == 1 and len(part.text) > _QUICK_SURVEY_BYTES:
                beginning = part.first(min(len(part.ends), int(np.searchsorted(part.ends, _QUICK_SURVEY_BYTES)) + 2))
                self._survey(file, beginning.text, self._page(beginning, 0, 0))
                self.is_fully_surveyed = not all(map(_can_only_widen, self.columns.values()))
                if self.is_fully_surveyed:  # start afresh, or the first cells would be counted twice
                    self.columns = {
                        name: each if each.is_surely_text else CellSurvey() for name, each in self.columns.items()
                    }
            if self.is_fully_surveyed:
                self._survey(file, part.text, page)

    def _page(self, part: _PageText, first_row: int, size: int) -> Page:
        is_row, has_other_lines = self._lines.choose(part.text, part.ends)
        return Page(part.offset, size, first_row, int(is_row.sum()), part.first_line, has_other_lines)

    def _filled_pages(self, reader: PageReader, start: int, line: int) -> Iterator[tuple[_PageText, bool]]:
        """Yield the pages up to the last line that is not empty, each with a flag that says whether it is the last."""
        waiting: list[_PageText] = []
        for offset, text, ends in reader.pages(start, self._lines.ends):
            is_filled = _filled_length(text, self._lines.padding) > 0
            if is_filled:
                yield from ((part, False) for part in waiting)
                waiting = []
            if is_filled or self._lines.keeps_empty_rows:
                waiting.append(_PageText(offset, text, ends, line))
            line += text.count(self._lines.dialect.terminator.encode()) if b'"' in text else len(ends)
        if waiting:
            yield self._without_empty_end(waiting[0]), True

    def _without_empty_end(self, part: _PageText) -> _PageText:
        filled = _filled_length(part.text, self._lines.padding)
        return part.first(int(np.searchsorted(part.ends, filled)) + 1 if filled else 0)

    def _without_footer(self, file: OpenSource, part: _PageText, head: LineSample) -> _PageText:
        """Cut any footer off the last page. This also looks for class columns, since it has the last rows at hand."""
        if not part.text:
            return part
        numbers, width = self._lines.numbers(part.text, part.ends, part.first_line), len(self._names)
        searched = min(len(numbers), SEARCHED_LINES, max(4, _MOST_TAIL_CELLS // width))
        start = int(part.ends[-searched - 1]) + 1 if searched < len(numbers) else 0
        last = self._lines.dialect.lines(part.text[start:].decode(), int(numbers[-searched]))
        lines = [line for line in last if self._lines.is_row(line.text.encode())]
        if not self.has_header and width >= _LEAST_WIDTH_FOR_CLASSES:  # such tables are often sorted by class
            both = LineSample([*head.lines[:SEARCHED_LINES], *lines], width, self._options.missing)
            self.class_columns = tuple(self._names[column] for column in both.class_columns())
        if self._options.footer is None and (not lines or is_plainly_a_row(lines[-1], head)):
            return part
        tail = LineSample(lines, width, self._options.missing)

        def above(line: int) -> _PageText:
            return self._without_empty_end(part.first(int(np.searchsorted(numbers, line))))

        def sums_above(line: TextLine) -> Array:
            rows = LineSample(
                list(self._lines.dialect.lines(above(line.number).text.decode())), width, self._options.missing
            )
            return np.nansum(rows.numbers, axis=0)

        finder = FooterFinder(head, tail, sums_above, is_whole=not self._pages)
        if self._options.footer is not None:
            if self._pages and self._options.footer > len(numbers):
                raise file.unread(f"its last {self._options.footer:,} lines are too long for a footer. Remove them")
            first_line = int(numbers[-1]) + 1 - self._options.footer
            if self._options.footer:
                self.skipped_by_option = {**self.skipped_by_option, "--footer": finder.row_from(first_line)}
            return above(first_line)
        first = finder.first_line(file.source.url, self._has_dtype())
        if first is None:
            return part
        self.notices.append(f"{file.source.url} ends with a footer from {first.shown} on, which is passed over.")
        return above(first.number)

    def _survey(self, file: OpenSource, text: bytes, page: Page) -> None:
        """Add a page's cells to the surveys of the columns that are not yet known to be text."""
        undecided = [name for name, each in self.columns.items() if not each.is_surely_text or each.may_be_codes]
        undecided = undecided or self._names[:1]
        strings = self._parse(file, text, page, dict.fromkeys(undecided, pa.string())) if page.rows else {}
        numbers = cache(lambda: self._line_numbers(text, page))
        self.columns |= cell_formats.extend_surveys(
            self.columns, strings, lambda row: f"{file.source.url}, line {numbers()[row]:,}"
        )

    def _line_numbers(self, text: bytes, page: Page) -> Array:
        """The line number of each of a page's rows, for messages."""
        ends = self._lines.ends(text, True)
        return self._lines.numbers(text, ends, page.first_line)[self._lines.choose(text, ends)[0]]

    def nearest_start(self, row: int) -> int:
        return self._pages[page_number(self._pages, row)].first_row

    def blocks(self, file: OpenSource, row: int, wanted: Mapping[str, Any]) -> Generator[TableRows, None, None]:
        for page in self._pages[page_number(self._pages, row) :]:
            if page.rows:
                text = read_page(file, page, self._encoding)
                yield TableRows(page.first_row, page.first_row + page.rows, self._values(file, text, page, wanted))

    def _values(self, file: OpenSource, text: bytes, page: Page, wanted: Mapping[str, CellFormat]) -> dict[str, Array]:
        """Parse a page, and convert its wanted columns."""
        numbers = {name: each for name, each in wanted.items() if each.is_plain_number}
        types, sentinels = dict.fromkeys(wanted, pa.string()), cells.numbers_among(self._options.missing)
        # Arrow parses numbers several times faster than we can check cells, but it would read 007 and 0x7 as 7.
        if numbers and not _has_leading_zero(text, ord(self._lines.dialect.delimiter[-1])):
            with suppress(pa.ArrowInvalid):
                direct = {name: _parsed_type(each) for name, each in numbers.items()}
                columns = self._parse(file, text, page, types | direct)
                values = {name: _checked_numbers(columns.pop(name), each, sentinels) for name, each in numbers.items()}
                return values | self._converted(columns, wanted)
        return self._converted(self._parse(file, text, page, types), wanted)

    def _converted(self, strings: Mapping[str, Any], wanted: Mapping[str, CellFormat]) -> dict[str, Array]:
        """Convert columns of strings, after checking that every cell fits its column's format."""
        typed = [name for name in strings if wanted[name].fits]
        if not all(
            map(CellFormat.allows, map(wanted.__getitem__, typed), cells.survey([strings[name] for name in typed]))
        ):
            raise _type_mismatch()
        try:
            return {name: cell_formats.convert(column, wanted[name]) for name, column in strings.items()}
        except ValueError:
            raise _type_mismatch() from None

    def _parse(self, file: OpenSource, text: bytes, page: Page, types: Mapping[str, Any]) -> dict[str, Any]:
        """Have Arrow parse a page into an array for each column in ``types``."""
        wrong_widths = []

        def refuse(row: Any) -> str:
            wrong_widths.append(row)
            return "error"

        dialect, missing, rows = self._lines.dialect, self._options.missing, text
        if page.has_other_lines:
            rows = self._lines.rows_only(text)
        rows = dialect.normalised(rows)
        if dialect.has_quotes and not (self._options.na_is_missing or cells.NA in missing) and b'"' in rows:
            inside_a_cell = rb"[^%b\r\n]" % re.escape(dialect.separator).encode()
            rows = re.sub(rb'"NA"(?<!%b"NA")(?!%b)' % (inside_a_cell, inside_a_cell), cells.QUOTED_NA.encode(), rows)
        if (self._quotes_texts or self._options.na_is_missing) and b"NA" in rows:
            missing = (*missing, cells.NA)
        parsing = csv.ParseOptions(
            delimiter=dialect.separator,
            quote_char='"' if dialect.has_quotes else False,
            newlines_in_values=dialect.has_quotes and b'"' in text,
            ignore_empty_lines=len(self._names) > 1,
            invalid_row_handler=refuse,
        )
        reading = csv.ReadOptions(use_threads=False, block_size=len(rows) + 1, column_names=self._names)
        converting = csv.ConvertOptions(
            column_types=types, include_columns=list(types), null_values=[*cells.NO_VALUE, *missing]
        )
        try:
            table = csv.read_csv(pa.BufferReader(rows), reading, parsing, converting)
        except pa.ArrowInvalid:
            if not wrong_widths:
                raise
            raise file.damaged(self._describe_wrong_width(wrong_widths[0], self._line_numbers(text, page))) from None
        if table.num_rows != page.rows:
            raise file.damaged(
                f"its lines end in more than one way after line {page.first_line:,}. Save it with one kind of line end"
            )
        columns = {name: _one_array(column) for name, column in zip(types, table.columns)}
        for name in (name for name in types if types[name] == pa.string()):
            columns[name] = cells.null_where_missing(
                cells.trimmed(columns[name]) if dialect.is_spaced else columns[name], missing
            )
        return columns

    def _describe_wrong_width(self, row: Any, numbers: Array) -> str:
        cause = f"line {numbers[min(row.number, len(numbers)) - 1]:,} has {plural(row.actual_columns, 'cell')}, and "
        cause += f"the {'header' if self.has_header else 'first row'} has {row.expected_columns:,}: {row.text[:80]!r}"
        if row.actual_columns > row.expected_columns:
            cause += f". A cell that holds {self.delimiter!r} needs quotes"
        return cause


def _head(file: OpenSource, reader: PageReader, least_lines: int) -> str:
    """The text of the file's first whole lines."""
    text = reader.first_lines(least_lines).decode(errors="ignore")  # of a character that is cut
    is_whole = reader.start + reader.size_in_file(text.encode()) >= file.size
    return text if is_whole else text[: max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1] or text


def _first_lines(text: str, dialect: Dialect, told: int) -> list[TextLine]:
    """Cut the first lines into cells. Comments do not count towards the limit, as some files begin with hundreds."""
    lines, counted, hint = [], 0, hint_length(text)
    for line in dialect.lines(text):
        if line.start >= hint and counted < _MOST_HEAD_LINES + told:
            lines.append(line)
            counted += not line.text.startswith("#")
        elif line.start >= hint:
            break
    return lines


def _row_lines(dialect: Dialect, header: TableHeader) -> RowLines:
    """Decide from the first rows which other lines may occur among the rows: empty ones, comments and the header."""
    head = header.rows
    kinds, width = head.column_kinds(0), len(header.names)
    # A line of only delimiters may be a row of missing values, as pandas writes one. That is unlikely if a column
    # has words, times or integers, because pandas writes the numbers of a column with gaps as decimals.
    has_keys = np.isin(kinds, (WORD, TIME)) | (
        (kinds == NUMBER) & (head.is_integer == (head.kinds == NUMBER)).all(axis=0)
    )
    # A repeated header is dropped only if it cannot be a row. A name such as 0, or a lone word, could be one.
    can_be_told = width > 1 or (kinds > WORD).all()
    repeatable = [line for line in header.lines if can_be_told and re.search(r"[^\W\d]", line.text)]
    hashes = sum(line.text.startswith("#") for line in head.lines)
    return RowLines(
        dialect,
        width,
        tuple(line.text.encode() for line in repeatable),
        keeps_empty_rows=width <= 2 or not has_keys.any(),
        has_comments=kinds[0] > WORD or (width > 1 and not hashes),
        has_text_first=kinds[0] <= WORD,
    )


def _one_array(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _type_mismatch() -> NeedsFullSurvey:
    return NeedsFullSurvey("A table's cells have changed since they were surveyed. Run the same command again.")


def _filled_length(text: bytes, blank: bytes) -> int:
    """Compute ``len(text.rstrip(blank))``, usually without copying the text."""
    tail = text[-_SEARCHED_BYTES // 32 :]
    return len(text) - len(tail) + len(kept) if (kept := tail.rstrip(blank)) else len(text.rstrip(blank))


def _can_only_widen(found: CellSurvey) -> bool:
    """Whether a column's format may be chosen from its first rows.

    That is safe if any later cell that would change the choice is sure to fail in the chosen format, so that it is
    noticed. It is not safe for a decimal mark or the order of a date.
    """
    chosen = cell_formats.format_of(found)
    is_local = chosen.fits & (PossibleTypes.POINT | PossibleTypes.COMMA) or found.fits & PossibleTypes.LOCAL_DATE
    return bool(found.seen & CellTraits.VALUE) and not is_local and (bool(chosen.fits) or found.is_surely_text)


def _parsed_type(wanted: CellFormat) -> Any:
    return pa.int64() if wanted.fits == PossibleTypes.EXACT else pa.from_numpy_dtype(wanted.dtype)


def _checked_numbers(column: Any, wanted: CellFormat, sentinels: list[float]) -> Array:
    if column.null_count and wanted.dtype.kind != "f":
        raise _type_mismatch()
    values = column.to_numpy(zero_copy_only=False).astype(wanted.dtype, copy=False)
    if wanted.fits == PossibleTypes.EXACT and (np.abs(values) >= EXACT_INTEGERS).any():
        column.cast(pa.float64())  # raises if a value would be rounded, and the page is then parsed as strings
    if sentinels and (is_missing := np.isin(values, sentinels)).any():
        if wanted.dtype.kind != "f":
            raise _type_mismatch()
        return np.where(is_missing, np.nan, values)
    return values


def _has_leading_zero(text: bytes, delimiter: int) -> bool:
    """Whether a cell may begin with a zero and then a digit or an x. It can give a false alarm, but misses none."""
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
    """Make the column names distinct. An empty name becomes columnN, and a repeated one gets a number."""
    names: dict[str, None] = {}
    taken = set(titles)
    for number, title in enumerate(titles, 1):
        name = title or f"column{number}"
        if name in names or (not title and name in taken):
            name = next(each for later in count(1) if (each := f"{name}_{later}") not in taken)
        taken.add(name)
        names[name] = None
    return list(names)


def describe(file: OpenSource, options: TableOptions) -> TableFile:
    return Delimited(file, options)
