"""Turns cells that list several tags, such as ``rust scab`` or ``['cat', 'dog']``, into rows of 0 and 1.

This implements ``--dtype NAME=multihot``. The module also notices classes that were typed in two ways.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError
from zarrloader.text import format_size, listing, natural_key

#: The first of these that occurs in a column separates its tags. A tag may contain the later ones.
_SEPARATORS = (";", "|", ",", "\n", " ")
_LIST = re.compile(r"\[.*\]|\(.*\)|\{.*\}", re.DOTALL)
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
#: The whole matrix is held in memory, with a byte for each tag of each line.
_MOST_MATRIX_BYTES = 1 << 30


def multihot(cells: Sequence[str], origin: str, fixed: Sequence[str] | None = None) -> tuple[tuple[str, ...], Array]:
    """Return the tags, and a row of 0 and 1 for each cell. In an append, ``fixed`` has the store's tags."""
    distinct = list(dict.fromkeys(cells))
    if fixed is None:
        tags_of = _split_all(distinct)
        names = tuple(sorted({tag for tags in tags_of.values() for tag in tags}, key=natural_key))
    else:
        names, known = tuple(fixed), set(fixed)
        tags_of = {cell: _split_into_known(cell, known, origin) for cell in distinct}
    if not 0 < len(cells) * len(names) <= _MOST_MATRIX_BYTES:
        raise SourceError(
            f"{origin} has {len(names):,} tags for {len(cells):,} lines, and multihot holds 1 byte to "
            f"{format_size(_MOST_MATRIX_BYTES)}. Keep the column as text with --dtype NAME=text."
        )
    numbers = {name: number for number, name in enumerate(names)}
    matrix = np.zeros((len(cells), len(names)), np.uint8)
    for row, cell in zip(matrix, cells):
        row[[numbers[tag] for tag in tags_of[cell]]] = 1
    return names, matrix


def example_of_tags(cells: Sequence[str]) -> str | None:
    """Return a cell with several tags if the column seems to list tags, and None if its cells are names of several
    words.
    """
    distinct = list(dict.fromkeys(cells))
    tags_of = _split_all(distinct)
    several = [cell for cell, tags in tags_of.items() if len(tags) > 1]
    if not several:
        return None
    if _separator(distinct) in ";|" or all(map(_LIST.fullmatch, several)):
        return several[0]
    # Tags recur with other tags and in other positions. In "T cell" and "B cell", only one word recurs.
    cells_with = Counter(tag for tags in tags_of.values() for tag in set(tags))
    places = {(tag, place, len(tags)) for tags in tags_of.values() for place, tag in enumerate(tags)}
    recurring = sum(count > 1 for count in cells_with.values())
    return several[0] if 2 * recurring >= len(cells_with) and len(places) > len(cells_with) else None


def _separator(cells: Sequence[str]) -> str:
    return next((mark for mark in _SEPARATORS if any(mark in cell for cell in cells)), " ")


def _split_all(cells: Sequence[str]) -> dict[str, list[str]]:
    separator = _separator(cells)
    return {cell: _split(cell, separator) for cell in cells}


def _split(cell: str, separator: str) -> list[str]:
    if _LIST.fullmatch(cell):  # as pandas saves a list
        cell = cell[1:-1]
        if quoted := _QUOTED.findall(cell):
            return [single or double for single, double in quoted if single or double]
    return [tag for part in cell.split(separator) if (tag := part.strip())]


def _split_into_known(cell: str, known: set[str], origin: str) -> list[str]:
    """Split a cell into the store's tags.

    Each separator is tried, as a few new lines may not show which one is used.
    """
    for separator in _SEPARATORS:
        tags = _split(cell, separator)
        if known.issuperset(tags):
            return tags
    new = next(tag for tag in _split(cell, _separator([cell])) if tag not in known)
    raise SourceError(
        f"{origin}: the tag {new!r} in {cell!r} is not among the repository's, and an append cannot add one. "
        "Correct it, or ingest everything again with --overwrite."
    )


def near_duplicates(field: str, classes: Iterable[str | None]) -> list[str]:
    """Return a notice if some classes differ only in case or spacing.

    They are not merged: aA and AA may be genotypes.
    """
    spellings = defaultdict(list)
    for name in filter(None, dict.fromkeys(classes)):
        spellings["".join(name.split()).casefold()].append(name)
    alike = [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]
    if not alike:
        return []
    return [
        f"Some classes of {field} differ only in case or spacing: {listing(alike, 3)}. "
        "They are kept apart; if they are the same, spell them alike and ingest again."
    ]
