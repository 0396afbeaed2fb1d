"""What a column of a key can say about a file or a sample: its folder, its file's name, or a field's value."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from zarrloader.arrays import Array
from zarrloader.ingestion.labels.matching import (
    AnyExtensionMatcher,
    FileMatcher,
    IdentifierMatcher,
    Matcher,
    without_any_extension,
)


@dataclass(frozen=True, eq=False)
class Facet:
    name: str
    #: Its items are the distinct values.
    matcher: Matcher
    #: The number of each file's or sample's value.
    codes: Array
    is_field: bool = False
    #: Each line is looked up for every key that is tried.
    _seen: dict[str, int | None] = field(default_factory=dict)

    def code_of(self, cell: str) -> int | None:
        if cell not in self._seen:
            found = set(self.matcher.match(cell)) if cell else set()
            self._seen[cell] = found.pop() if len(found) == 1 else None
        return self._seen[cell]

    def for_rows(self, file_of_row: Array) -> Facet:
        return replace(self, codes=self.codes[file_of_row])


def field_facet(name: str, values: Sequence[str | None]) -> Facet:
    distinct, codes = _encoded([value or "" for value in values])
    return Facet(name, IdentifierMatcher(distinct), codes, is_field=True)


def path_facets(paths: Sequence[str]) -> list[Facet]:
    """Each file's path, name and folder, each folder level, and the words of names such as ``s01_run2.npy``."""
    names = [posixpath.basename(path) for path in paths]
    columns = [("file name", names), ("file", list(paths)), ("folder", [posixpath.dirname(path) for path in paths])]
    columns += [("folder", list(level)) for level in zip(*(path.split("/")[-2::-1] for path in paths))]
    words = [re.split(r"[_ -]+", without_any_extension(name)) for name in names]
    if len(set(map(len, words))) == 1 and len(words[0]) > 1:
        columns += [("part of the file name", list(column)) for column in zip(*words)]

    facets, seen = [], []
    for name, values in columns:
        if any(values) and values not in seen:
            seen.append(values)
            distinct, codes = _encoded(values)
            facets.append(Facet(name, AnyExtensionMatcher(FileMatcher(distinct)), codes))
    return facets


def _encoded(values: Sequence[str]) -> tuple[list[str], Array]:
    numbers: dict[str, int] = {}
    codes = np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)
    return list(numbers), codes
