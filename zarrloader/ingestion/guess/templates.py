"""One pattern for many file names."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from zarrloader.ingestion.discover.kinds import as_folders, is_archive
from zarrloader.ingestion.guess.folders import is_split_level
from zarrloader.ingestion.guess.proposal import field_name
from zarrloader.ingestion.patterns import SPLIT_WORD, escape, outline
from zarrloader.ingestion.plan.reading import LABEL, SPLIT
from zarrloader.sources.packing.layers import without_compression
from zarrloader.text import EVALUATION_NAMES

_SPLIT_WORD = re.compile(SPLIT_WORD)
_TOKEN = re.compile(r"[0-9]+|[^\W\d_]+|.", re.DOTALL)
_ANY = "{_}"
_WORD_OR_SEPARATOR = re.compile(r"[^-_. ]+|.", re.DOTALL)
#: Beside a split's name, more words than this are the names of samples.
_FEW_WORDS = 20
#: As in X and X_test, where one name alone says that there are splits.
_FEW_NAMES = 4
_MOST_NUMBERS = 4
#: With more distinct words than this in their names, files are not named after classes.
_MOST_CLASSES = 1000


def levels_of(name: str) -> list[str]:
    """Its folders, then its own name without the extension."""
    *folders, file = without_compression(name).split("/")
    return [*map(sys.intern, folders), file.rpartition(".")[0] or file]


def split_word_level(paths: Sequence[list[str]]) -> int | None:
    """The first level in which every path names a split."""
    for number, level in enumerate(map(set, zip(*paths))):
        is_folder = number < len(paths[0]) - 1
        if (is_folder and is_split_level(level)) or all(map(_SPLIT_WORD.search, level)):
            return number
    return None


def partly_split_level(paths: Sequence[list[str]]) -> int | None:
    """The first level in which only some paths name a split, as in train, test and external."""
    for number, level in enumerate(map(set, zip(*paths))):
        words = split_words(level)
        if len(words) > 1 or (words & EVALUATION_NAMES and len(level) <= _FEW_NAMES):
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
    #: Whether each number that varies gets a placeholder of its own, and one that does not is spelt out.
    number_by_number: bool = False
    #: The placeholder for a few words that vary beside a split's name, as in train_cat.
    beside_split: str = LABEL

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
        return cls(tuple(names), classes_in_names, beside_split="kind" if LABEL in (*taken, *names) else LABEL)

    def pattern(self, names: Sequence[str], word: str = "") -> str | None:
        """``word`` is what names the family, whose digits are no number. None if there is no one pattern."""
        paths = [levels_of(name) for name in names]
        if len({len(path) for path in paths}) > 1:
            return None
        split = split_word_level(paths)
        partly = None if split is not None or self.classes_in_names else partly_split_level(paths)
        parts = []
        for number, level in enumerate(map(set, zip(*paths))):
            is_folder = number < len(paths[0]) - 1
            placeholder = self.folders[number] if is_folder and number < len(self.folders) else None
            if number == split:
                parts.append(self._with_split(level, word, is_folder))
            elif placeholder:
                parts.append(f"{{{placeholder}}}")
            elif is_folder:
                parts.append(self._side(level, word, is_folder) if len(level) == 1 else _ANY)
            elif number == partly and (with_split := _with_words_as(SPLIT, level)):
                parts.append(with_split)
            else:
                parts.append(self._side(level, word, is_folder))
        extensions = {name[len("/".join(path)) :].lower() for name, path in zip(names, paths)}
        return "/".join(parts) + (extensions.pop() if len(extensions) == 1 else f".{_ANY}")

    def _with_split(self, level: set[str], word: str, is_folder: bool) -> str:
        """A word that tells files apart must become a field, or rows that it keeps apart would be mixed."""
        if is_folder and is_split_level(level):
            return f"{{{SPLIT}}}"
        sides = []
        for side in _around_split(level):
            words = {tuple(re.findall(r"[^\W\d_]+", text)) for text in side}
            if not 1 < len(words) <= _FEW_WORDS or not (is_folder or len(words) < len(level)):
                sides.append(self._side(side, word, is_folder))
            elif len(set(map(len, words))) > 1 and any(set(one) < set(other) for one in words for other in words):
                return _with_words_as(SPLIT, level) or f"{{{SPLIT}}}"  # test_ood beside test is a split of its own
            else:
                sides.append(_with_words_as(self.beside_split, side) or self._side(side, word, is_folder))
        return f"{{{SPLIT}}}".join(sides)

    def _side(self, texts: set[str], word: str, is_folder: bool) -> str:
        if self.number_by_number and (by_number := _number_by_number(texts)):
            return by_number
        if len(texts) == 1:
            text = next(iter(texts))
            if (is_folder and not is_archive(text)) or re.search("[0-9]", word):
                return escape(text)
            # So that the next such file can be appended.
            return re.sub("[0-9]+(.*[0-9])?", _ANY, escape(text), count=1)
        if self.classes_in_names and not is_folder and (with_class := _with_words_as(LABEL, texts)):
            return with_class
        start, end = _shared_ends(texts, keeping_numbers=self.number_by_number)
        return escape(start) + _ANY + escape(end)


def _number_by_number(texts: set[str]) -> str | None:
    """For names that differ only in numbers, such as la_001_0000 and la_002_0000."""
    if len(set(map(outline, texts))) > 1:
        return None
    places = [set(place) for place in zip(*map(_TOKEN.findall, texts))]
    if sum(len(place) > 1 for place in places) > _MOST_NUMBERS:
        return None
    return "".join(_ANY if len(place) > 1 else escape(*place) for place in places)


def _with_words_as(placeholder: str, texts: set[str]) -> str | None:
    """The words in which names differ, apart from their numbers, as one placeholder."""
    tokens = map(_WORD_OR_SEPARATOR.findall, texts)
    # class3 is a class, but part3 is not.
    outlines = {tuple(word if "class" in word.lower() else outline(word) for word in each) for each in tokens}
    if not 1 < len(outlines) <= _MOST_CLASSES:
        return None
    start = os.path.commonprefix(list(outlines))
    end = os.path.commonprefix([each[len(start) :][::-1] for each in outlines])[::-1]
    if any(len(each) == len(start) + len(end) for each in outlines):  # data beside data_test
        start, end = (), ()
    before, after = (re.sub("[0-9]+", _ANY, escape("".join(side))) for side in (start, end))
    return f"{before}{{{placeholder}}}{after}"


def _around_split(texts: set[str]) -> Iterator[set[str]]:
    pieces = [_SPLIT_WORD.split(text, maxsplit=1) for text in texts]
    yield {before for before, _ in pieces}
    yield {after for _, after in pieces}


def _common_start(first: list[str], second: list[str]) -> list[str]:
    return first if second[: len(first)] == first else list(os.path.commonprefix([first, second]))


def _shared_ends(texts: set[str], keeping_numbers: bool) -> tuple[str, str]:
    """What all begin and end with, in whole words. Numbers are usually left out, as the next file may change them."""
    start = reduce(_common_start, map(_TOKEN.findall, texts))
    end = reduce(_common_start, (_TOKEN.findall(text)[len(start) :][::-1] for text in texts))
    if keeping_numbers:
        return "".join(start), "".join(end[::-1])
    return re.sub("[0-9].*", "", "".join(start)), re.sub(".*[0-9]", "", "".join(end[::-1]))
