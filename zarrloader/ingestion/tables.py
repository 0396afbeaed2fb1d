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

import numpy as np

from zarrloader.arrays import Array, text_array
from zarrloader.errors import SourceError
from zarrloader.sources.detect import EXTENSIONS
from zarrloader.text import listing, plural

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_DECIMAL = re.compile(r"[+-]?([0-9]{1,15}([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_NOT_A_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}

#: Finds the items that a table's name stands for.
Matcher = Callable[[str], list[int]]


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _without_extension(name: str) -> str:
    stem, extension = posixpath.splitext(name)
    return stem if extension.lower() in EXTENSIONS else name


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
        folded.setdefault(form.lstrip("0") or "0" if form.isdigit() else form.lower(), []).extend(numbers)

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
    """The last row before the first matched one that is neither a title nor the row of some other file."""
    data = [cells for _, cells in join.rows[first:]]
    names = {_outline(cells[join.column]) for cells in data if join.column < len(cells)}
    values = {(i, cell) for cells in data for i, cell in enumerate(cells) if cell and i != join.column}
    for _, cells in reversed(join.rows[:first]):
        key = cells[join.column] if join.column < len(cells) else ""
        others = [(i, cell) for i, cell in enumerate(cells) if cell and i != join.column]
        like_data = key and (_outline(key) in names or key != _without_extension(key))
        repeats = others and all(pair in values or _DECIMAL.fullmatch(pair[1]) for pair in others)
        if others and not like_data and not repeats:
            return cells
    return []


def joined_columns(join: Join, matcher: Matcher, items: Sequence[object], what: str) -> dict[str, list[str]]:
    """The cells of every other column, for each item in turn."""
    found: dict[int, tuple[int, list[str]]] = {}
    first = None
    for position, (line, cells) in enumerate(join.rows):
        key = cells[join.column] if join.column < len(cells) else ""
        numbers = matcher(key) if key else []
        if len(numbers) > 1 and (len({str(items[n]) for n in numbers}) > 1 or what != "file"):
            raise SourceError(
                f"{join.origin}, line {line}: {key!r} names several {what}s: "
                f"{listing((items[n] for n in numbers), 3)}. Make the names unique, for files by adding their folders."
            )
        for number in numbers:
            if number in found:
                raise SourceError(
                    f"{join.origin}: {key!r} is repeated, on lines {found[number][0]} and {line}. Remove one."
                )
            found[number] = line, cells
            first = position if first is None else first
    header = _header(join, first or 0)
    width = max(len(cells) for _, cells in found.values())
    if (
        header
        and len(header) + 1 == min(len(cells) for _, cells in found.values())
        and join.column == 0
        and all(c[-1] for _, c in found.values())
    ):
        cut_number = any(_INTEGER.fullmatch(c[-1]) and _INTEGER.fullmatch(c[-2]) for _, c in found.values())
        header = header if cut_number else ["", *header]  # R leaves out the name of the names column
    for line, cells in found.values():
        if header and any(cells[len(header) :]):
            raise SourceError(
                f"{join.origin}, line {line} has more cells than the header. Quote values with {join.delimiter!r}."
            )
    columns = [i for i in range(width) if i != join.column and any(any(c[i : i + 1]) for _, c in found.values())]
    if header:  # a nameless first column is a data frame's index
        columns = [i for i in columns if i or header[0]]
    missing = [
        item for n, item in enumerate(items) if n not in found or not any(any(found[n][1][i : i + 1]) for i in columns)
    ]
    if missing:
        raise SourceError(
            f"{join.origin} has no label for {plural(len(missing), what)}: {listing(missing, 5)}. "
            f"Add the missing rows, or leave those {what}s out."
        )
    names = [
        header[i] or f"column{i + 1}" if header else "label" if i == columns[0] else f"column{i + 1}" for i in columns
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SourceError(f"{join.origin} has two columns named {repeated[0]!r}. Rename one.")
    return {name: ["".join(found[n][1][i : i + 1]) for n in range(len(items))] for name, i in zip(names, columns)}


def typed(cells: Sequence[str], origin: str, as_text: bool, decimals: bool = True) -> Array:
    """Integers or floats if every cell is one, else text. An empty cell is missing."""
    different = set(cells)
    given = {cell for cell in different if cell.lower() not in _NOT_A_NUMBER} if decimals else different
    if given and not as_text:
        if all(_INTEGER.fullmatch(cell) for cell in given):
            if len({int(cell) for cell in given}) < len(given):  # 01 and 1 are different names
                return typed(cells, origin, True)
            if given == different:
                return np.array([int(cell) for cell in cells], np.int64)
        if decimals and all(_DECIMAL.fullmatch(cell) for cell in given):
            commas = [cell for cell in sorted(given) if "," in cell]
            if commas and (all(map(_GROUPED.fullmatch, commas)) or any("." in cell for cell in given)):
                raise SourceError(
                    f"{origin}: the comma in {commas[0]!r} may mark decimals or thousands. Save the numbers "
                    "without thousands separators and with a decimal point, or keep them as text with --dtype."
                )
            return np.array([float(c.replace(",", ".")) if c in given else np.nan for c in cells])
        if decimals and {cell.lower() for cell in different} <= {"true", "false"}:
            return np.array([cell.lower() == "true" for cell in cells])
    return text_array([cell or None for cell in cells])
