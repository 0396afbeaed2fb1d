"""Finds the lines above a delimited table's first row: titles, comments, column names and units.

A line is judged by comparing the kinds of its cells with those of the lines below it. If it could be a header or a row,
ingest stops and asks for ``--header``.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from zarrloader.arrays import Array
from zarrloader.tables.dialect import COMMENT_MARKS, Dialect, TextLine
from zarrloader.tables.line_sample import EMPTY, NUMBER, TIME, WORD, LineSample
from zarrloader.tables.table import SuggestedOptions, TableOptions, UnclearTable
from zarrloader.text import listing, plural

_MOST_ROWS, _MOST_CELLS = 100, 100_000
_MOST_PADDED_TITLES, _MOST_FURTHER_LINES = 30, 4
_UNIT = re.compile(
    r"[\u2013\u2014]|"
    r"[\[(].*[\])]|[-=_]*|[%‰$€£¥]|°.?|(deg(rees?)?[ _]?)[a-zA-Z]*|(in )?(EUR|USD|GBP|CHF|JPY)|units?|text|date|time|"
    r"[ymdhs]{2,4}([-/.: ][ymdhs]{2,4})*|UTC|count|ppm|ppb|psi|rpm|bpm|mph|dB|percent|years?|days?|hours?|[CFK]|"
    r"([kMhcmµμunp]?(m|g|s|l|L|mol|Pa|Hz|W|Wh|V|A|J|N|bar|rad)|min|sec|h|hr|d|yr|mo|dy|mn|ft|in|mi|nmi|lb|kt)"
    r"(\^?-?[1-3²³])?([/·* ]\w{1,4}(\^?-?[1-3²³])?)*|[YMDHS]{2,4}([-/.: ][YMDHS]{2,4})*"
)
_DASHES = {"-", "--", "---", "\u2013", "\u2014"}
_SENTENCE = re.compile(r"(\S++\s++){4}.*[^?:]|.*[a-z] ?[.!]", re.DOTALL)
_EXTENSION = re.compile(r".+(\.[A-Za-z]\w{1,4})")


@dataclass
class TableHeader:
    """What was found at the top of a table."""

    #: The name of each column, or "" for a column without a name.
    names: list[str]
    #: The lines of names and units. They may be repeated further down, if files were joined.
    lines: list[TextLine]
    #: The last line above the rows, if there is any.
    last: TextLine | None
    #: The table's first rows.
    rows: LineSample
    #: Notices for the user. Each completes a sentence that begins with the file's name.
    remarks: list[str] = field(default_factory=list)
    #: See ``TableFile.skipped_by_option``.
    skipped_by_option: dict[str, str | None] = field(default_factory=dict)


class _FirstLine(Enum):
    """What a line is judged to be, when it is compared with the lines below it."""

    NAMES = auto()
    #: Names that are numbers, such as years or wavelengths.
    NUMBERED_NAMES = auto()
    #: Text above text, whose cells do not occur again in their columns.
    PROBABLY_NAMES = auto()
    ROW = auto()
    #: With these two the ingest stops. They differ in which option the error suggests first.
    PERHAPS_NAMES = auto()
    PERHAPS_ROW = auto()


def find_header(lines: list[TextLine], dialect: Dialect, options: TableOptions, url: str) -> TableHeader:
    """Find the header among a file's first lines that are not blank, or take it from ``--header``."""
    if options.header:
        above = [line for line in lines if line.number <= options.header]
        width = _width(lines[len(above) :] or lines)
        header = _with_names(above, _lines_of_names(above, width, dialect), _rows(lines[len(above) :], width, options))
        if len(header.lines) > 1 and header.rows.lines:
            is_row = (
                _judge(LineSample([header.lines[-1], *header.rows.lines], width, options.missing), 0) is _FirstLine.ROW
            )
            header.skipped_by_option = {"--header": header.lines[-1].shown if is_row else None}
        return header
    width = _width(lines)
    if options.header == 0:
        comments = _count_while([_is_comment(line, width) for line in lines])
        return _with_names(lines[:comments], [], _rows(lines[comments:], width, options))
    return _HeaderFinder(lines, width, dialect, options, url).header()


def _count_while(flags: Sequence[bool]) -> int:
    """The number of true flags before the first false one."""
    return next((number for number, flag in enumerate(flags) if not flag), len(flags))


def _width(lines: Sequence[TextLine]) -> int:
    """The number of columns, which is the commonest number of cells. Titles have fewer, and a header may lack one."""
    rows = [line for line in lines if not line.text.startswith(COMMENT_MARKS)] or lines
    widths = [len(line.cells) for line in rows]
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width == widths[0] > 1, width))


def _is_comment(line: TextLine, width: int) -> bool:
    return line.text.startswith(COMMENT_MARKS) and (len(line.cells) != width or line.text[1:2] in ("", " ", "#"))


def _uncommented(line: TextLine, dialect: Dialect) -> TextLine:
    """Remove the comment mark from a line's cells, because ``numpy.savetxt`` writes its header as a comment."""
    bare = next(dialect.lines(line.text[2:]), None) if line.text.startswith(("# ", "% ")) else None
    return line._replace(cells=bare.cells) if bare else line


def _fitted(line: TextLine, width: int, dialect: Dialect, below: Sequence[TextLine] = ()) -> TextLine | None:
    """The line with exactly one cell for each of ``width`` columns, or None if it cannot be the names of so many."""
    own = _uncommented(line, dialect).cells
    if len(own) == width - 1 > 0 and not line.text.startswith(COMMENT_MARKS):
        if below and not any(row.cells[-1] for row in below if len(row.cells) == width):
            own = [*own, ""]  # every row ends with a delimiter
        elif (dialect.delimiter in "\t " and width > 2) or line.text.startswith('"'):
            own = ["", *own]  # R gives its row names no column name
    return line._replace(cells=own[:width]) if len(own) >= width and not any(own[width:]) else None


def _lines_of_names(above: Sequence[TextLine], width: int, dialect: Dialect) -> list[TextLine]:
    """The lines that name the columns, among those that ``--header`` skips.

    They are the last consecutive lines that have a cell for each column.
    """
    found: list[TextLine] = []
    for line in reversed(above):
        fitted = _fitted(line, width, dialect)
        if found and (fitted is None or line.number + 1 < found[0].number):
            break
        found[:0] = [fitted] if fitted else []
    return found


def _first_whole(lines: Sequence[TextLine], width: int) -> list[TextLine]:
    """The first lines that have a cell for each column, as many as are worth classifying."""
    return [line for line in lines if len(line.cells) == width][: max(4, min(_MOST_ROWS, _MOST_CELLS // width))]


def _rows(lines: Sequence[TextLine], width: int, options: TableOptions) -> LineSample:
    return LineSample(_first_whole(lines, width), width, options.missing)


def _with_names(above: list[TextLine], named: list[TextLine], rows: LineSample) -> TableHeader:
    names = _names(named) if named else [f"column{number}" for number in range(1, rows.width + 1)]
    return TableHeader(names, named, above[-1] if above else None, rows)


def _names(lines: list[TextLine]) -> list[str]:
    """The columns' names, from a header of one or more lines.

    The first line that tells all columns apart gives them. Without such a line, each column's cells are joined from top
    to bottom.
    """
    lines = [lines[0], *(line for line in lines[1:] if not _are_units(line))]
    named = [column for column in zip(*(line.cells for line in lines)) if any(column)]
    complete = [line for line in lines if len(set(line.filled)) == len(named)]
    if complete or len(lines) == 1:
        return (complete or lines)[0].cells
    names, heading = [], ""
    for top, *others in zip(*(line.cells for line in lines)):
        heading = top or heading  # a merged cell is saved in its first column
        names.append(" ".join(filter(None, [heading, *others])) if top or any(others) else "")
    return names


def _are_units(line: TextLine) -> bool:
    return all(map(_is_a_unit, line.cells))


def _is_a_unit(cell: str) -> bool:
    return bool(_UNIT.fullmatch(cell.removeprefix("#")))


class _HeaderFinder:
    """Finds the header of a table for which ``--header`` is not given."""

    def __init__(self, lines: list[TextLine], width: int, dialect: Dialect, options: TableOptions, url: str) -> None:
        self._lines, self._width, self._dialect, self._url = lines, width, dialect, url
        self._missing, self._with_dtype = options.missing, options.with_dtype

    def header(self) -> TableHeader:
        start, sample = self._start()
        verdict, first, titles = _judge(sample, 0), sample.lines[0], self._lines[:start]
        if verdict in (_FirstLine.PERHAPS_NAMES, _FirstLine.PERHAPS_ROW):
            as_row = SuggestedOptions("If it is a row", header=titles[-1].number if titles else 0)
            ways = [SuggestedOptions("If it names the columns", header=first.number), as_row]
            ways = ways[::-1] if verdict is _FirstLine.PERHAPS_ROW else ways
            raise UnclearTable(f"{self._url}: {first.shown} could be a header or a row.", ways)
        self._require_titles(titles, first, verdict)
        if len(first.cells) != self._width:
            raise UnclearTable(
                f"{self._url}: {first.shown} has another number of cells than the rows.",
                [SuggestedOptions("If it is a title", header=first.number)],
            )
        count = 0 if verdict is _FirstLine.ROW else self._count_lines_of_names(sample)
        named = list(sample.lines[:count])
        above = [line for line in self._lines if line.number <= named[-1].number] if named else titles
        header = _with_names(above, named, sample.below(count))
        if plain := [line for line in titles if not line.text.startswith(COMMENT_MARKS)]:
            header.remarks.append(f"begins with {plain[0].text[:60]!r}, which is taken for a title and passed over.")
        shown = listing(first.cells, 4)
        if verdict is _FirstLine.ROW:
            header.remarks.append(
                f"has no header: its first line ({shown}) is taken as a row, and the columns are named column1 and so "
                f"on. If that line does name them, pass --header {first.number}."
            )
        elif verdict is _FirstLine.NUMBERED_NAMES:
            header.remarks.append(
                f"has numbers in its first line ({shown}), which is taken as the header. If it is a row, pass "
                "--header none."
            )
        elif count > 1:
            header.remarks.append(
                f"has {plural(count, 'line')} of header, from which the columns get the names "
                f"{listing(header.names, 4)}."
            )
        return header

    def _sample(self, start: int) -> LineSample:
        """Classify the line at ``start``, which may be a header, and the complete lines below it."""
        first, *others = self._lines[start:]
        fitted = (_fitted(line, self._width, self._dialect) if _is_comment(line, 0) else line for line in others[:4])
        below = _first_whole([line for line in (*fitted, *others[4:]) if line], self._width)
        return LineSample(
            [_fitted(first, self._width, self._dialect, others) or first, *below], self._width, self._missing
        )

    def _start(self) -> tuple[int, LineSample]:
        """Find the first line that is neither a title nor a comment.

        Return its index, and the sample that begins there.
        """
        lines, width = self._lines, self._width
        fitted = [_fitted(line, width, self._dialect, lines[number + 1 :]) for number, line in enumerate(lines[:1000])]

        def is_title(line: TextLine | None) -> bool:
            return line is None or (len(line.filled) == 1 and (width > 2 or (width == 2 and not line.cells[1])))

        start = _count_while(
            [is_title(each) or line.text.startswith(COMMENT_MARKS) for line, each in zip(lines, fitted)]
        )
        if start == len(fitted):  # no line would be left, so these lines are not titles
            start = _count_while([each is None for each in fitted]) % len(fitted)
        # A spreadsheet pads its titles, which may fill a few cells, as in "Exported,2021-03-04,,,".
        later = start + _count_while([2 * len(line.filled) <= width for line in lines[start:][:_MOST_PADDED_TITLES]])
        may_be_names = start < later < len(fitted) and fitted[later] and width > 2
        if may_be_names and _judge(sample := self._sample(later), 0) is _FirstLine.NAMES:
            return later, sample
        sample = self._sample(start)
        if start and _judge(sample, 0) not in (_FirstLine.NAMES, _FirstLine.NUMBERED_NAMES):
            return self._start_among_titles(start, fitted, not (sample.kinds > WORD).any()) or (start, sample)
        return start, sample

    def _start_among_titles(
        self, start: int, fitted: list[TextLine | None], is_above_text: bool
    ) -> tuple[int, LineSample] | None:
        """Look again at the lines that were taken for titles, because the line after them is no clear header.

        One of them may name the columns in a comment, or they may be rows with missing values.
        """
        marked = [bool(own) and line.text.startswith(COMMENT_MARKS) for line, own in zip(self._lines, fitted[:start])]
        for number in reversed(np.flatnonzero(marked).tolist()):
            own = fitted[number]
            is_remark = self._width == 1 and is_above_text and " " in self._lines[number].text[2:]
            if own and (len(own.filled) > 1 or self._width == 1) and not is_remark:
                are_units = self._width > 1 and 2 * sum(map(_is_a_unit, own.cells)) > self._width
                number -= bool(are_units and number and marked[number - 1])
                # Rows may begin with such a mark too, as colours do.
                while number and marked[number - 1] and not _is_comment(self._lines[number - 1], self._width):
                    number -= 1
                return number, self._sample(number)
        whole = start - _count_while([each is not None for each in fitted[:start][::-1]])
        if whole < start and (sample := self._sample(whole)).kinds[0].max() > WORD:
            return whole, sample
        return None

    def _require_titles(self, titles: list[TextLine], first: TextLine, verdict: _FirstLine) -> None:
        """Stop unless the lines above ``first`` are certainly titles.

        Above a clear header they always are. Otherwise each must be a comment, be set apart by a blank line, or be
        words alone.
        """
        if verdict in (_FirstLine.NAMES, _FirstLine.NUMBERED_NAMES):
            return
        for line in titles:
            is_set_apart = verdict is _FirstLine.PROBABLY_NAMES and titles[-1].number + 1 < first.number
            has_words = len(line.filled) == 1 or (self._dialect.is_aligned and len(line.cells) > self._width + 1)
            is_alone = has_words and (self._width > 2 or " " in line.text or verdict is _FirstLine.PROBABLY_NAMES)
            is_alone = is_alone and bool(re.search(r"[^\W\d]{2}", line.text))
            if not (_is_comment(line, self._width) or is_set_apart or is_alone):
                last = titles[-1].number if verdict is _FirstLine.ROW else first.number
                raise UnclearTable(
                    f"{self._url}: {line.shown} has {plural(len(line.cells), 'cell')}, and {first.shown} has "
                    f"{len(first.cells):,}. If a cell holds {self._dialect.delimiter!r}, it needs quotes.",
                    [SuggestedOptions(f"If the rows begin after line {last:,}", header=last)],
                )

    def _count_lines_of_names(self, sample: LineSample) -> int:
        """Count the header's lines.

        A further line belongs to it if it has no value in any column of numbers or times.
        """
        lines, kinds = sample.lines, sample.kinds
        typed = sample.column_kinds(1) > WORD
        has_no_value = [not (row[typed] > WORD).any() for row in kinds[1 : 1 + _MOST_FURTHER_LINES]]
        count = 1 + _count_while(has_no_value)
        # Words that also come further down say nothing, and nor does a row of missing values.
        pure = typed & ~_has_words_among_values(sample, count)
        while count > 1 and not (kinds[count - 1][pure] == WORD).any() and not _is_rule(lines[count - 1]):
            count -= 1
        count = max(count, 1 + _count_while([line.cells == lines[0].cells for line in lines[1:]]))
        count += count == 1 and _has_dashes_for_units(sample, self._missing, self._with_dtype)
        distinct = [line for line in lines[1:count] if line.cells != lines[0].cells and not _are_units(line)]
        if not distinct:
            return count
        # Headings above groups of columns leave cells empty or repeat, and the line below names every column.
        upper = lines[0]
        has_groups = len(set(upper.filled)) < len(upper.filled) or "" in upper.cells[1:]
        if has_groups and len(distinct) == 1 and len(distinct[0].filled) >= self._width - 1:
            return count
        if {upper.cells[column] for column in np.flatnonzero(typed & (kinds[1] == WORD))} <= self._with_dtype:
            return 1  # --dtype says what becomes of these words
        ways = [
            SuggestedOptions("If it is part of the header", header=lines[count - 1].number),
            SuggestedOptions("If it is a row", header=lines[0].number),
        ]
        cause = f"{distinct[0].shown} has words where the lines below have numbers or dates"
        raise UnclearTable(f"{self._url}: {cause}.", ways)


def _is_rule(line: TextLine) -> bool:
    """Whether a line only underlines the header, as in ``---,---``."""
    return all(re.fullmatch("[-=_]{3,}", cell) for cell in line.cells)


def _has_dashes_for_units(sample: LineSample, missing: Collection[str], with_dtype: Collection[str]) -> bool:
    """Whether the second line is a line of units that has only dashes.

    A row of missing values would still have its name or time, and such dashes would occur in other rows too.
    """
    if len(sample.lines) < 3 or sample.width < 3:
        return False
    dashes, kinds = set(sample.lines[1].filled), sample.column_kinds(2)
    if not dashes or not dashes <= _DASHES - set(missing):
        return False
    columns = zip(sample.lines[0].cells, sample.lines[1].cells, kinds)
    if not any(cell and kind > WORD and name not in with_dtype for name, cell, kind in columns):
        return False  # in text a dash is a value, and --dtype says what becomes of it
    always_named = np.isin(kinds, (WORD, TIME)) & (sample.kinds[2:] != EMPTY).all(axis=0)
    return bool(always_named.any()) and all(dashes.isdisjoint(line.cells) for line in sample.lines[2:])


def _has_words_among_values(sample: LineSample, first: int) -> Array:
    """For each column, whether it has words in the rows from line ``first`` on.

    Only lines that look like rows count, because other words may be a footer or a repeated header.
    """
    kinds = sample.kinds[first:]
    has_values = (kinds > WORD).any(axis=1) & (kinds[:, 0] == sample.column_kinds(first)[0])
    return (kinds[has_values] == WORD).any(axis=0)


def _judge(sample: LineSample, line: int) -> _FirstLine:
    """Judge a line by the columns that have numbers, times or flags below it. Words above such columns are names."""
    own, below = sample.kinds[line], sample.column_kinds(line + 1)
    typed = below > WORD
    unlike = typed & (own != EMPTY) & (own != below)
    like = typed & (own == below)
    if not like.any():
        if unlike.any():
            return _FirstLine.NAMES
        has_numbered_names = len(sample.lines) > 1 and _judge_numbers(sample, line) is _FirstLine.NUMBERED_NAMES
        return _FirstLine.NUMBERED_NAMES if has_numbered_names else _judge_text(sample, line)
    unlike &= ~_has_words_among_values(sample, line + 1)
    if not unlike.any():
        return _judge_numbers(sample, line)
    is_header = unlike.sum() >= like.sum() or _is_monotonic(sample.numbers[line][like])
    return _FirstLine.NAMES if is_header else _FirstLine.PERHAPS_ROW


def _judge_text(sample: LineSample, line: int) -> _FirstLine:
    """Judge a line when no column of numbers helps. It is a row if its cells recur, or resemble the cells below."""
    first, body = sample.lines[line].cells, [each.cells for each in sample.lines[line + 1 :]]
    if not body:
        return _FirstLine.ROW if (sample.kinds[line] > WORD).any() else _FirstLine.PROBABLY_NAMES
    if len(first) > 1 and first in body and 2 * body.count(first) < len(body):  # the header comes again
        others = [row for row in body if row != first]
        if not any(cell in column for cell, column in zip(first, zip(*others))):
            return _FirstLine.PROBABLY_NAMES
    filled = [(cell, column) for cell, column in zip(first, zip(*body)) if cell]
    recurring = sum(cell in column for cell, column in filled)
    extensions = ((found[1], column) for cell, column in filled if (found := _EXTENSION.fullmatch(cell)))
    names_a_file = any(column[0].endswith(extension) for extension, column in extensions)
    if names_a_file or 2 * recurring >= len(filled):
        return _FirstLine.ROW
    is_numbered = any(_outline(cell) != cell and _outline(cell) == _outline(column[0]) for cell, column in filled)
    is_prose = any(_SENTENCE.fullmatch(cell) and _SENTENCE.fullmatch(column[0]) for cell, column in filled)
    has_one_length = len(body) > 3 and all(
        len(cell) > 5 and set(map(len, column)) == {len(cell)} for cell, column in filled
    )
    return (
        _FirstLine.PERHAPS_ROW if recurring or is_numbered or is_prose or has_one_length else _FirstLine.PROBABLY_NAMES
    )


def _outline(cell: str) -> str:
    """A cell with # for each run of digits, so that img_1 and img_27 are equal."""
    return re.sub(r"\d+", "#", cell)


def _is_monotonic(values: Array) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())


def _judge_numbers(sample: LineSample, line: int) -> _FirstLine:
    """Judge a line that has numbers above numbers.

    It may still be a header, since pandas names columns 0, 1, 2, and people name them by rising years or wavelengths.
    """
    first, body = sample.lines[line].cells, [each.cells for each in sample.lines[line + 1 :]]
    is_number = sample.kinds[line] == NUMBER
    values, below = sample.numbers[line][is_number], sample.numbers[line + 1 :, is_number]
    spelt = [cell for cell, flag in zip(first, is_number) if flag]
    if len(spelt) + (not first[0]) > 1 and spelt == list(map(str, range(len(spelt)))):
        texts_recur = any(cell in column for cell, column in zip(first, zip(*body)) if cell and cell not in spelt)
        is_like_rows = first in body or texts_recur or (len(spelt) == 2 and sample.is_integer[line:, is_number].all())
        return _FirstLine.PERHAPS_NAMES if is_like_rows and first[0] else _FirstLine.NUMBERED_NAMES
    if len(values) < 3 or not _is_monotonic(values):
        return _FirstLine.ROW
    outlines = ({_outline(cell) for cell in column} for column in zip(*body))
    texts = [
        (cell, seen) for cell, kind, seen in zip(first, sample.kinds[line], outlines) if kind not in (EMPTY, NUMBER)
    ]
    has_names = not first[0] or (bool(texts) and not any(_outline(cell) in seen for cell, seen in texts))
    is_steady, is_long = np.allclose(np.diff(values), values[1] - values[0]), len(values) >= 8
    are_whole_above_fractions = (
        sample.is_integer[line, is_number].all() and not sample.is_integer[line + 1 :, is_number].any()
    )
    are_years = has_names and values.min() >= 100
    if not (is_long or are_years or (is_steady and (len(values) >= 5 or are_whole_above_fractions))):
        return _FirstLine.ROW
    rows_are_alike = 2 * sum(map(_is_monotonic, below)) >= len(below)
    if has_names and (is_steady or (is_long and not rows_are_alike)):
        return _FirstLine.NUMBERED_NAMES
    return _FirstLine.ROW if rows_are_alike and not are_years else _FirstLine.PERHAPS_NAMES
