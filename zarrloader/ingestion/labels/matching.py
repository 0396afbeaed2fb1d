"""Matchers, which look up the files or samples that the key cells of a label table's line stand for."""

from __future__ import annotations

import posixpath
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence

from zarrloader.sources.registry import extensions
from zarrloader.tables.grid import clean

#: An extension begins with a letter, so the name 1.5 has none. It includes a compression, as in .nii.gz.
_ANY_EXTENSION = re.compile(r"(?<=[^/])\.[a-z][a-z0-9]{0,4}(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)


class Matcher(ABC):
    """Looks up key cells among some items, which are files or samples."""

    #: The names of the things that a table can label.
    items: Sequence[str | None]
    #: The word for one item in messages.
    noun: str

    @abstractmethod
    def match(self, *key: str) -> list[int]:
        """Return the numbers of the items that one line's key cells name."""

    def named_by(self, keys: set[str]) -> set[int]:
        """Return the numbers of all the items that the cells of one column name."""
        return {item for key in keys if key for item in self.match(key)}

    def item_of_each(self) -> Sequence[int]:
        """Return the item of each file or sample. They are the same, except where several samples share a key."""
        return range(len(self.items))

    def from_strict_to_loose(self) -> Iterator[Matcher]:
        """Yield this matcher, and then looser ones to try if it leaves some items without a line."""
        yield self


class IdentifierMatcher(Matcher):
    """Matches a sample by the value that it has in a field of identifiers."""

    noun = "sample"

    def __init__(self, identifiers: Sequence[str | None]) -> None:
        self.items = identifiers
        self._places: dict[str, list[int]] = defaultdict(list)
        for number, identifier in enumerate(identifiers):
            if name := clean(identifier or ""):
                self._places[name].append(number)

    def match(self, *key: str) -> list[int]:
        return self._places.get(key[0], [])

    def named_by(self, keys: set[str]) -> set[int]:
        return {item for key in self._places.keys() & keys for item in self._places[key]}


class FileMatcher(Matcher):
    """Matches a file by its path, by the end of its path or by a longer path, with or without the extension."""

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
        self._last_parts = {form.lower() for form in (*self._endings, *self._folded) if "/" not in form}

    def match(self, *key: str) -> list[int]:
        path = key[0].replace("\\", "/").removeprefix("./").strip("/")
        if "#" in path and path not in self._endings:  # Flickr8k numbers the captions of a.jpg as a.jpg#0, a.jpg#1...
            path = re.sub(r"(\.\w+)#[0-9]+$", r"\1", path)
        last = path.rpartition("/")[2].lower()
        if last not in self._last_parts and last.rpartition(".")[0] not in self._last_parts:
            return []  # the case for most cells of most columns, so it must be quick
        if found := self._whole.get(path) or self._endings.get(path) or self._folded.get(path.lower()):
            return found
        for ending in _endings(path)[1:]:
            if ending in self._whole:
                return self._whole[ending]
        return self._endings.get(without_extension(path), [])

    def from_strict_to_loose(self) -> Iterator[Matcher]:
        yield self
        yield AnyExtensionMatcher(self)


class AnyExtensionMatcher(Matcher):
    """Also matches cat.npy by cat.jpg, since tables often name the files that the arrays were made from."""

    noun = "file"

    def __init__(self, files: FileMatcher) -> None:
        self.items, self._files = files.items, files

    def match(self, *key: str) -> list[int]:
        found = self._files.match(*key)
        if found or "." not in key[0]:
            return found
        stem = without_any_extension(key[0])
        return [] if stem == key[0] else self._files.match(stem)


def without_extension(name: str) -> str:
    """Remove a name's extension if it is that of a known format of arrays."""
    stem, extension = posixpath.splitext(name)
    return stem if extension.lower() in extensions() else name


def without_any_extension(name: str) -> str:
    return _ANY_EXTENSION.sub("", name)


def _forms(name: str) -> set[str]:
    """Return a name with and without its extension."""
    forms = {name, posixpath.splitext(name)[0]}
    if name.endswith(".gz"):
        forms.add(without_any_extension(name))
    return forms


def _endings(path: str) -> list[str]:
    """Return a path, and each shorter one that is left when its leading folders are dropped one by one."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _folded(name: str) -> str:
    if name.isdigit():  # a spreadsheet turns the name 007 into the number 7
        return name.lstrip("0") or "0"
    return name.lower()
