"""What a table can name: files by their paths and folders, and samples by their fields."""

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
    """A field of text or whole numbers, with one value for each sample."""

    name: str
    read: Callable[[], Sequence[str | None]]
    #: Whether the format says that these are the samples' names.
    declared: bool = False


class SampleFields(NamedTuple):
    #: For each sample, the number of its file.
    file_of_row: Array
    #: The likeliest identifier first.
    fields: Sequence[KeyField]


@dataclass(frozen=True, eq=False)
class KeyComponent:
    """What one column of a key can say about a file or a sample: its folder, its file's name, or a field's value."""

    name: str
    #: Its items are the distinct values.
    matcher: Matcher
    #: The number of each file's or sample's value.
    codes: Array
    is_field: bool = False
    #: Each line is looked up for every key that is tried.
    _seen: dict[str, int | None] = field(default_factory=dict)

    @cached_property
    def is_of_named_folders(self) -> bool:
        """Whether a table that has its values must be about them. Splits and small numbers are in any table."""
        names = [str(name) for name in self.matcher.items]
        is_common = all(re.fullmatch("[0-9]{1,3}", name) or name.lower() in SPLIT_NAMES for name in names)
        return self.name == "folder" and len(names) > 1 and not is_common

    def code_of(self, cell: str) -> int | None:
        if cell not in self._seen:
            found = set(self.matcher.match(cell)) if cell else set()
            self._seen[cell] = found.pop() if len(found) == 1 else None
        return self._seen[cell]


class SampleLookup:
    """Some files and their samples. Thousands of tables may be joined to them, so each index is made only once.

    ``describe`` is called only for a table that does not simply name the files.
    """

    def __init__(self, names: Sequence[str], describe: Callable[[], SampleFields]) -> None:
        self.names, self.describe = names, cache(describe)

    def of_files(self, numbers: Array) -> SampleLookup:
        """``numbers`` are sorted."""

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
        """The fields that tell all samples apart, the likeliest first."""
        fields = self.describe().fields
        unique = (each for each in fields if each.declared or len(set(each.read())) == len(each.read()))
        return {each.name: IdentifierMatcher(each.read()) for each in unique}

    @cached_property
    def file_components(self) -> list[KeyComponent]:
        """Each file's path, name and folder, each folder level, and the words of names such as ``s01_run2.npy``."""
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
