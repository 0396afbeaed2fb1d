"""Label tables, as spreadsheets save them, joined by name."""

from __future__ import annotations

import csv
import io
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from zarrloader.errors import SourceError
from zarrloader.ingestion.cells import DECIMAL, INTEGER
from zarrloader.sources.registry import extensions
from zarrloader.text import listing, plural

#: Finds the items that a table's name stands for.
Matcher = Callable[[str], list[int]]


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.rstrip("\0").strip())


def _without_extension(name: str) -> str:
    stem, extension = posixpath.splitext(name)
    return stem if extension.lower() in extensions() else name


def file_matcher(names: Sequence[str]) -> Matcher:
    """Matches a file by any ending of its path, with or without extension, or by a longer path."""
    endings: dict[str, list[int]] = {}
    whole: dict[str, list[int]] = {}
    for number, name in enumerate(map(_clean, names)):
        parts = name.split("/")
        for ending in ("/".join(parts[i:]) for i in range(len(parts))):
            for form in {ending, posixpath.splitext(ending)[0]}:
                endings.setdefault(form, []).append(number)
        for form in {name, posixpath.splitext(name)[0]}:
            whole.setdefault(form, []).append(number)
    folded: dict[str, list[int]] = {}
    for form, numbers in endings.items():
        # A spreadsheet turns the name 007 into the number 7.
        folded.setdefault((form.lstrip("0") or "0") if form.isdigit() else form.lower(), []).extend(numbers)

    def match(key: str) -> list[int]:
        key = key.replace("\\", "/").removeprefix("./")
        parts = key.split("/")
        found = whole.get(key) or endings.get(key) or folded.get(key.lower())
        longer = (whole.get("/".join(parts[i:])) for i in range(1, len(parts)))
        return found or next(filter(None, longer), None) or endings.get(_without_extension(key), [])

    return match


def identifier_matcher(identifiers: Sequence[str | None]) -> Matcher:
    places: dict[str, list[int]] = {}
    for number, identifier in enumerate(identifiers):
        places.setdefault(_clean(identifier or ""), []).append(number)
    return lambda key: places.get(key, []) if key else []


@dataclass
class Join:
    """A table's rows, and which of its columns holds names."""

    origin: str
    rows: list[tuple[int, list[str]]]  # line number and cells
    column: int
    matched: int
    delimiter: str
    #: Whether most names occur again and again, as when files are named after the classes in a column.
    repeats: bool


class Table:
    def __init__(self, origin: str, data: bytes) -> None:
        import charset_normalizer

        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise SourceError(f"{origin} is a workbook, not a text table. Save the sheet as CSV.")
        try:
            self.text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError:
            self.text = str(charset_normalizer.from_bytes(data, cp_isolation=["cp1252"], threshold=1).best() or "")
        if not self.text.strip():
            raise SourceError(f"{origin} is empty, or is not text. Save the table as CSV in UTF-8.")
        self.origin = origin

    def join(self, matcher: Matcher) -> Join | None:
        """The delimiter and column under which the most items are named."""
        best = None
        for delimiter in (d for d in ",;\t|" if d in self.text):
            reader = csv.reader(io.StringIO(self.text, newline=None), delimiter=delimiter, skipinitialspace=True)
            try:
                rows = [(reader.line_num, [_clean(cell) for cell in row]) for row in reader]
            except csv.Error:
                continue
            rows = [(line, cells) for line, cells in rows if sum(map(bool, cells))]
            for column in range(max((len(cells) for _, cells in rows), default=0)):
                keys = {cells[column] for _, cells in rows if column < len(cells) and len(cells) > 1}
                matched = len({item for key in keys if key for item in matcher(key)})
                # Row numbers can pass for the names 0, 1, 2...; a later column that does as well is likelier.
                index = best and best.delimiter == delimiter and _is_index(best)
                if matched and (best is None or matched > best.matched or (matched == best.matched and index)):
                    best = Join(self.origin, rows, column, matched, delimiter, len(rows) > 2 * len(keys))
        return best


def _is_index(join: Join) -> bool:
    return join.column == 0 and not join.rows[0][1][0]


def _outline(text: str) -> str:
    return re.sub(r"[0-9]+", "0", text)


def _header(join: Join, first: int) -> list[str]:
    """The last row before the first matched one that is no title, row of units or row of some other file."""
    data = [cells for _, cells in join.rows[first:]]
    names = {_outline(cells[join.column]) for cells in data if join.column < len(cells)}
    values = {(i, cell) for cells in data for i, cell in enumerate(cells) if cell and i != join.column}
    for number, (_, cells) in reversed(list(enumerate(join.rows[:first]))):
        key = _cell(cells, join.column)
        others = [(i, cell) for i, cell in enumerate(cells) if cell and i != join.column]
        like_data = key and (_outline(key) in names or key != _without_extension(key))
        repeats = others and all(pair in values or DECIMAL.fullmatch(pair[1]) for pair in others)
        above = join.rows[number - 1][1] if number else []
        units = key in ("", "-") and len(above) == len(cells) and all(above)
        if others and not (like_data or repeats or units):
            return cells
    return []


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _match_rows(join: Join, matcher: Matcher, items: Sequence[object], what: str) -> dict[int, int]:
    """For each item that the table names, the place of its row."""
    found: dict[int, int] = {}
    for place, (line, cells) in enumerate(join.rows):
        key = _cell(cells, join.column)
        numbers = list(dict.fromkeys(matcher(key))) if key else []
        if len(numbers) > 1:
            raise SourceError(
                f"{join.origin}, line {line}: {key!r} names several {what}s: "
                f"{listing((items[n] for n in numbers), 3)}. Make the names unique, for files by adding their folders."
            )
        if numbers and found.setdefault(numbers[0], place) != place:
            earlier = join.rows[found[numbers[0]]][0]
            raise SourceError(f"{join.origin}: {key!r} is repeated, on lines {earlier} and {line}. Remove one.")
    return found


def _column_names(join: Join, places: list[int]) -> dict[int, str]:
    """The columns that have values in some rows, apart from that of the names."""
    header, rows = _header(join, min(places)), [join.rows[place][1] for place in places]
    # R leaves out the name of the names column. An unquoted decimal comma looks much the same.
    one_short = header and join.column == 0 and all(len(cells) > len(header) and cells[-1] for cells in rows)
    if one_short and not any(all(map(INTEGER.fullmatch, cells[-2:])) for cells in rows):
        header = ["", *header]
    for place, cells in zip(places, rows):
        if header and any(cells[len(header) :]):
            line = join.rows[place][0]
            raise SourceError(
                f"{join.origin}, line {line} has more cells than the header. Quote values with {join.delimiter!r}."
            )
    columns = [i for i in range(max(map(len, rows))) if i != join.column and any(_cell(cells, i) for cells in rows)]
    if not header:
        return {i: "label" if i == columns[0] else f"column{i + 1}" for i in columns}
    # A nameless first column is a data frame's index.
    names = {i: header[i] or f"column{i + 1}" for i in columns if i or header[0]}
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise SourceError(f"{join.origin} has two columns named {repeated[0]!r}. Rename one.")
    return names


def joined_columns(join: Join, matcher: Matcher, items: Sequence[object], what: str) -> dict[str, list[str]]:
    """The cells of every other column, for each item in turn."""
    places = _match_rows(join, matcher, items, what)
    names = _column_names(join, list(places.values()))
    rows = [join.rows[places[number]][1] if number in places else [] for number in range(len(items))]
    if missing := [item for item, cells in zip(items, rows) if not any(_cell(cells, i) for i in names)]:
        raise SourceError(
            f"{join.origin} has no label for {plural(len(missing), what)}: {listing(missing, 5)}. "
            f"Add the missing rows, or leave those {what}s out."
        )
    return {name: [_cell(cells, i) for cells in rows] for i, name in names.items()}
