"""One pattern for many file names."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from zarrloader.ingestion.discover.kinds import as_folders
from zarrloader.ingestion.guess.folders import is_split_level
from zarrloader.ingestion.guess.proposal import field_name
from zarrloader.ingestion.guess.words import outline
from zarrloader.ingestion.patterns import SPLIT_WORD, escape
from zarrloader.ingestion.plan.reading import LABEL, SPLIT
from zarrloader.sources.packing.layers import without_compression

_SPLIT_WORD = re.compile(SPLIT_WORD)
_TOKEN = re.compile(r"[0-9]+|[^\W\d_]+|.", re.DOTALL)
_ANY = "{_}"
_WORD_OR_SEPARATOR = re.compile(r"[^-_. ]+|.", re.DOTALL)
#: With more distinct words than this in their names, files are not named after classes.
_MOST_CLASSES = 1000


def levels_of(name: str) -> list[str]:
    """Its folders, then its own name without the extension."""
    *folders, file = without_compression(name).split("/")
    return [*folders, file.rpartition(".")[0] or file]


def split_word_level(paths: Sequence[list[str]]) -> int | None:
    """The first level in which every path names a split."""
    for number, level in enumerate(map(set, zip(*paths))):
        is_folder = number < len(paths[0]) - 1
        if (is_folder and is_split_level(level)) or all(map(_SPLIT_WORD.search, level)):
            return number
    return None


def split_words(names: Collection[str]) -> set[str]:
    return {found[0].lower() for name in names if (found := _SPLIT_WORD.search(name))}


@dataclass(frozen=True)
class Templater:
    """Makes patterns with the same placeholders for each of several families of files."""

    #: The folder levels that vary in any family, and the placeholder of each.
    folders: tuple[str | None, ...] = ()
    #: Whether words that vary in the files' own names are classes.
    classes_in_names: bool = False

    @classmethod
    def for_paths(
        cls, paths: Sequence[list[str]], field_level: int | None, taken: Collection[str], classes_in_names: bool = False
    ) -> Templater:
        """The level that tells the families apart is no placeholder, and no placeholder has a name that is taken."""
        levels = [as_folders(set(level)) for level in zip(*(path[:-1] for path in paths))]
        split = split_word_level(paths)
        varying = [n for n, folders in enumerate(levels) if len(folders) > 1 and n not in (field_level, split)]
        in_use = [*taken, SPLIT, *([LABEL] if classes_in_names else [])]
        names: list[str | None] = [None] * len(levels)
        for number in varying:
            numbered = len(set(map(outline, levels[number]))) == 1
            worded = [other for other in varying if len(set(map(outline, levels[other]))) > 1]
            each_a_sample = len({tuple(path[: number + 1]) for path in paths}) * len(taken) >= len(paths)
            is_class = number == (worded or varying)[0] and not (numbered and each_a_sample) and LABEL not in in_use
            names[number] = name = LABEL if is_class else field_name("folder", in_use)
            in_use.append(name)
        return cls(tuple(names), classes_in_names)

    def pattern(self, names: Sequence[str], word: str = "") -> str | None:
        """``word`` is what names the family, whose digits are no number. None if there is no one pattern."""
        paths = [levels_of(name) for name in names]
        if len({len(path) for path in paths}) > 1:
            return None
        split = split_word_level(paths)
        parts = []
        for number, level in enumerate(map(set, zip(*paths))):
            is_folder = number < len(paths[0]) - 1
            placeholder = self.folders[number] if is_folder and number < len(self.folders) else None
            if number == split and is_folder and is_split_level(level):
                parts.append(f"{{{SPLIT}}}")
            elif placeholder:
                parts.append(f"{{{placeholder}}}")
            elif is_folder and number != split:
                parts.append(escape(*level) if len(level) == 1 else _ANY)
            else:
                sides = _around_split(level) if number == split else [level]
                parts.append(f"{{{SPLIT}}}".join(self._side(side, word, is_folder) for side in sides))
        extensions = {name[len("/".join(path)) :].lower() for name, path in zip(names, paths)}
        return "/".join(parts) + (extensions.pop() if len(extensions) == 1 else f".{_ANY}")

    def _side(self, texts: set[str], word: str, is_folder: bool) -> str:
        if len(texts) == 1:
            text = next(iter(texts))
            if is_folder or re.search("[0-9]", word):
                return escape(text)
            # So that the next such file can be appended.
            return re.sub("[0-9]+(.*[0-9])?", _ANY, escape(text), count=1)
        if self.classes_in_names and not is_folder and (with_class := _with_class(texts)):
            return with_class
        start, end = _shared_ends(texts)
        return escape(start) + _ANY + escape(end)


def _with_class(texts: set[str]) -> str | None:
    """The words in which names differ, apart from their numbers, as {label}."""
    tokens = [_WORD_OR_SEPARATOR.findall(text) for text in texts]
    # class3 is a class, but part3 is not.
    outlines = {tuple(word if "class" in word.lower() else outline(word) for word in each) for each in tokens}
    if not 1 < len(outlines) <= _MOST_CLASSES:
        return None
    start = os.path.commonprefix(list(outlines))
    end = os.path.commonprefix([each[len(start) :][::-1] for each in outlines])[::-1]
    if any(len(each) == len(start) + len(end) for each in outlines):  # data beside data_test
        start, end = (), ()
    before, after = (re.sub("[0-9]+", _ANY, escape("".join(side))) for side in (start, end))
    return f"{before}{{{LABEL}}}{after}"


def _around_split(texts: set[str]) -> Iterator[set[str]]:
    pieces = [_SPLIT_WORD.split(text, maxsplit=1) for text in texts]
    yield {before for before, _ in pieces}
    yield {after for _, after in pieces}


def _shared_ends(texts: set[str]) -> tuple[str, str]:
    """What all begin and end with, in whole words and without numbers, which the next file may change."""
    tokens = [_TOKEN.findall(text) for text in texts]
    start = os.path.commonprefix(tokens)
    end = os.path.commonprefix([each[len(start) :][::-1] for each in tokens])
    return re.sub("[0-9].*", "", "".join(start)), re.sub(".*[0-9]", "", "".join(end[::-1]))
