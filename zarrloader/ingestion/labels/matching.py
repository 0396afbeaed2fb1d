"""Which files or samples a name in a table stands for."""

from __future__ import annotations

import posixpath
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

from zarrloader.ingestion.labels.cells import clean
from zarrloader.sources.registry import extensions


class Matcher(ABC):
    #: What the table labels, and the word for one of them.
    items: Sequence[str | None]
    noun: str

    @abstractmethod
    def match(self, key: str) -> list[int]:
        """The numbers of the items that a cell names."""


class IdentifierMatcher(Matcher):
    noun = "sample"

    def __init__(self, identifiers: Sequence[str | None]) -> None:
        self.items = identifiers
        self._places: dict[str, list[int]] = defaultdict(list)
        for number, identifier in enumerate(identifiers):
            self._places[clean(identifier or "")].append(number)

    def match(self, key: str) -> list[int]:
        return self._places.get(key, []) if key else []


class FileMatcher(Matcher):
    """Matches a file by any ending of its path, with or without extension, or by a longer path."""

    noun = "file"

    def __init__(self, names: Sequence[str]) -> None:
        self.items = names
        self._whole: dict[str, list[int]] = defaultdict(list)
        self._endings: dict[str, list[int]] = defaultdict(list)
        self._folded: dict[str, list[int]] = defaultdict(list)
        for number, name in enumerate(map(clean, names)):
            for form in _forms(name):
                self._whole[form].append(number)
            for ending in _endings(name):
                for form in _forms(ending):
                    self._endings[form].append(number)
                    self._folded[_folded(form)].append(number)

    def match(self, key: str) -> list[int]:
        key = key.replace("\\", "/").removeprefix("./")
        if found := self._whole.get(key) or self._endings.get(key) or self._folded.get(key.lower()):
            return found
        for ending in _endings(key)[1:]:
            if ending in self._whole:
                return self._whole[ending]
        return self._endings.get(without_extension(key), [])


def without_extension(name: str) -> str:
    """A name without the extension of a data file."""
    stem, extension = posixpath.splitext(name)
    return stem if extension.lower() in extensions() else name


def _forms(name: str) -> set[str]:
    return {name, posixpath.splitext(name)[0]}


def _endings(path: str) -> list[str]:
    """A path, and then the same with one leading folder fewer each time."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _folded(name: str) -> str:
    if name.isdigit():  # a spreadsheet turns the name 007 into the number 7
        return name.lstrip("0") or "0"
    return name.lower()
