"""Describes what a label table can name: files by their paths and folders, and samples by their fields."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.ingestion.labels.matching import (
    AnyExtensionMatcher,
    FileMatcher,
    IdentifierMatcher,
    Matcher,
    without_any_extension,
)
from zarrloader.ingestion.patterns import SPLIT_NAMES


class KeyField(NamedTuple):
    """A field that could identify samples. It has one text or whole number for each."""

    name: str
    #: Reads the values as text. That may be slow, so it is called only when needed.
    read: Callable[[], Sequence[str | None]]
    #: Whether the format says that these are the samples' names, as AnnData does of its index.
    declared: bool = False


class SampleFields(NamedTuple):
    """The samples of some files."""

    #: For each sample, the number of its file.
    file_of_row: Array
    #: The fields that could identify them, the likeliest first.
    fields: Sequence[KeyField]


@dataclass(frozen=True, eq=False)
class KeyComponent:
    """Something that one column of a compound key could hold: a folder, a file's name or part of it, or a field's
    value.
    """

    name: str
    #: A matcher whose items are the distinct values.
    matcher: Matcher
    #: For each file or sample, the number of its value among those items.
    codes: Array
    is_field: bool = False
    #: A cache for ``code_of``, since every line is looked up again for each key that is tried.
    _seen: dict[str, int | None] = field(default_factory=dict)

    @cached_property
    def is_of_named_folders(self) -> bool:
        """Whether the values are folder names that no table has by chance, unlike splits and small numbers."""
        names = [str(name) for name in self.matcher.items]
        is_common = all(re.fullmatch("[0-9]{1,3}", name) or name.lower() in SPLIT_NAMES for name in names)
        return self.name == "folder" and len(names) > 1 and not is_common

    def code_of(self, cell: str) -> int | None:
        """Return the number of the value that a cell names, or None unless it names exactly one."""
        if cell not in self._seen:
            found = set(self.matcher.match(cell)) if cell else set()
            self._seen[cell] = found.pop() if len(found) == 1 else None
        return self._seen[cell]


class SampleLookup:
    """Some files and their samples, with the matchers for them. Each matcher is built once, for any number of tables.

    ``describe`` gives the samples' fields. It is called only for a table that does not simply name the files.
    """

    def __init__(self, names: Sequence[str], describe: Callable[[], SampleFields]) -> None:
        self.names, self.describe = names, cache(describe)

    def of_files(self, numbers: Array) -> SampleLookup:
        """Return a lookup of only these files. ``numbers`` must be sorted."""

        def describe() -> SampleFields:
            file_of_row, fields = self.describe()
            rows = self.rows_of(numbers)
            chosen = [each._replace(read=cache(partial(_picked, each, rows))) for each in fields]
            return SampleFields(np.searchsorted(numbers, file_of_row[rows]), chosen)

        return SampleLookup([self.names[number] for number in numbers], describe)

    def rows_of(self, files: Array) -> Array:
        return np.flatnonzero(np.isin(self.describe().file_of_row, files))

    @cached_property
    def files(self) -> FileMatcher:
        return FileMatcher(self.names)

    @cached_property
    def identifiers(self) -> dict[str, IdentifierMatcher]:
        """A matcher for each field that tells all samples apart, the likeliest first."""
        fields = self.describe().fields
        unique = (each for each in fields if each.declared or len(set(each.read())) == len(each.read()))
        return {each.name: IdentifierMatcher(each.read()) for each in unique}

    @cached_property
    def file_components(self) -> list[KeyComponent]:
        """Each file's name, path and folder, each of its folder levels, and the words of a name such as
        ``s01_run2.npy``.
        """
        paths = list(self.names)
        names = [posixpath.basename(path) for path in paths]
        columns = [("file name", names), ("file", paths), ("folder", [posixpath.dirname(path) for path in paths])]
        columns += [("folder", list(level)) for level in zip(*(path.split("/")[-2::-1] for path in paths))]
        words = [re.split(r"[_ -]+", without_any_extension(name)) for name in names]
        if len(set(map(len, words))) == 1 and len(words[0]) > 1:
            columns += [("part of the file name", list(column)) for column in zip(*words)]

        components, seen = [], []
        for name, values in columns:
            if any(values) and values not in seen:
                seen.append(values)
                distinct, codes = _encoded(values)
                components.append(KeyComponent(name, AnyExtensionMatcher(FileMatcher(distinct)), codes))
        return components

    @cached_property
    def sample_components(self) -> list[KeyComponent]:
        """Each sample's fields, followed by the components of its file."""
        file_of_row, fields = self.describe()
        components = []
        for each in fields:
            distinct, codes = _encoded([value or "" for value in each.read()])
            components.append(KeyComponent(each.name, IdentifierMatcher(distinct), codes, is_field=True))
        return components + [
            replace(component, codes=component.codes[file_of_row]) for component in self.file_components
        ]


def _picked(key_field: KeyField, rows: Array) -> list[str | None]:
    values = key_field.read()
    return [values[row] for row in rows]


def _encoded(values: Sequence[str]) -> tuple[list[str], Array]:
    numbers: dict[str, int] = {}
    codes = np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)
    return list(numbers), codes
