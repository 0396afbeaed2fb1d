"""Makes one pattern, such as ``{split}/img_{_}.png``, from the paths of many files.

The guess uses such patterns as its ``--field`` values. They are recorded, so they should match the files of a later
append too.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from zarrloader.errors import UsageError
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.discover.kinds import is_archive
from zarrloader.ingestion.guess.dated_files import first_times
from zarrloader.ingestion.guess.levels import IGNORED, IN_PATTERNS, FolderTree, are_media, is_split_level
from zarrloader.ingestion.guess.proposal import field_name
from zarrloader.ingestion.guess.rules import SURE, GuessRule, always
from zarrloader.ingestion.guess.words import only_numbers_differ, split_words
from zarrloader.ingestion.patterns import LABEL, SPLIT, SPLIT_WORD, compile_pattern, escape, outline
from zarrloader.ingestion.plan.interpretation import Reason
from zarrloader.sources.packing.layers import without_compression
from zarrloader.text import EVALUATION_NAMES, listing

_SPLIT_WORD = re.compile(SPLIT_WORD)
_TOKEN = re.compile(r"[0-9]+|[^\W\d_]+|.", re.DOTALL)
_ANY = "{_}"
_SPLITS: GuessRule[object] = GuessRule(always, f"the field {SPLIT}", SURE, "each mentions a split")
_WORD_OR_SEPARATOR = re.compile(r"[^-_. ]+|.", re.DOTALL)
#: If more distinct words than this stand beside a split's name, they are the names of samples and not classes.
_FEW_WORDS = 20
#: Among up to this many names, one held-out name is enough to declare splits, as in X and X_test.
_FEW_NAMES = 4
_MOST_NUMBERS = 4
#: With more distinct words than this in their names, files are not named after classes.
_MOST_CLASSES = 1000


def levels_of(name: str) -> list[str]:
    """Split a path into its folders and the file's own name, without the extension."""
    folder, slash, file = without_compression(name).rpartition("/")
    return [*_folders_in(folder + slash), file.rpartition(".")[0] or file]


@lru_cache(1024)
def _folders_in(prefix: str) -> list[str]:
    return [sys.intern(folder) for folder in prefix.split("/")[:-1]]


def split_word_level(paths: Sequence[list[str]]) -> int | None:
    """Return the number of the first level in which every path names a split, if there is one."""
    for number in range(min(map(len, paths), default=0)):
        level, is_folder = {path[number] for path in paths}, number < len(paths[0]) - 1
        if (is_folder and is_split_level(level)) or all(map(_SPLIT_WORD.search, level)):
            return number
    return None


def _representative_paths(families: list[list[str]]) -> list[list[list[str]]]:
    """Return each family's paths as levels. To save time, one file stands for its whole folder where that is safe.

    It is not safe if the files lie at different depths, or if their own names could be the level of splits.
    """
    few = [[levels_of(name) for name in {name.rpartition("/")[0]: name for name in own}.values()] for own in families]
    examples = [path for own in few for path in own]
    if len(set(map(len, examples))) == 1 and not all(_SPLIT_WORD.search(path[-1]) for path in examples):
        return few
    return [list(map(levels_of, own)) for own in families]


def suffix_from(word: str, name: str) -> str:
    """Return the end of a name from the separator before ``word``, such as _mask. Empty if the name lacks the word."""
    found = re.search(f"[-_. ]{re.escape(word)}.*", name) if word else None
    return found[0] if found else ""


def names_some_splits(names: Collection[str]) -> bool:
    """Whether some of the names are splits, as in train, test and external, or in X and X_test."""
    found = split_words(names)
    return len(found) > 1 or (bool(found & EVALUATION_NAMES) and len(names) <= _FEW_NAMES)


@dataclass(frozen=True)
class PatternMaker:
    """Makes a pattern for each family of files. The patterns have the same placeholders, so that the files can pair."""

    #: The styles of pattern for a file's own name. "ends" keeps the beginning and end that all names share. "numbers"
    #: keeps everything but the numbers that vary. "{_}" keeps only the suffix with the family's word.
    SPELLINGS: ClassVar = ("ends", "numbers", _ANY)

    #: The placeholder for each folder level that varies, by the level's number.
    folders: Mapping[int, str]
    reasons: tuple[Reason, ...]
    #: Whether words that vary in the files' own names are classes.
    classes_in_names: bool
    #: The placeholder for a few words that vary beside a split's name, as in train_cat.
    beside_split: str
    #: One of ``SPELLINGS``, or a ready pattern for the files' own names.
    spelling: str = "ends"

    @classmethod
    def of(
        cls,
        families: Mapping[str, Sequence[SourceFile]],
        field_level: int | None,
        taken: Collection[str],
        classes_in_names: bool = False,
    ) -> PatternMaker:
        """Choose the placeholders for these families. None of them gets a name that is ``taken``.

        ``field_level`` is the level that tells the families apart, so it gets no placeholder.
        """
        files = [file for own in families.values() for file in own]
        paths = _representative_paths([[source.name for source, _ in own] for own in families.values()])
        folders = [{tuple(path[:-1]) for path in own} for own in paths]
        samples = len(files) / max(1, len(taken))
        tree = FolderTree(set().union(*folders), are_media(files), samples=samples, starts=first_times(files))
        split = split_word_level([path for own in paths for path in own])
        for level in tree.levels:
            is_fixed = all(len({path[level.number] for path in own}) == 1 for own in folders)
            if (
                level.number in (field_level, split)
                or not level.varies
                or (is_fixed and len(level.folders) < len(paths))
            ):
                tree.named[level.number] = IGNORED
        in_use = [*taken, SPLIT, *([LABEL] if classes_in_names else [])]
        reasons, names = tree.name_levels(IN_PATTERNS, in_use), dict[int, str]()
        if split is not None:
            examples = listing(sorted({path[split] for own in paths for path in own}), 3)
            reasons = (_SPLITS.about(f"the names {examples}"), *reasons)
        for number, name in sorted(tree.named.items()):
            if name != IGNORED:
                names[number] = field_name(name, [*in_use, *names.values()])
        return cls(names, reasons, classes_in_names, "kind" if LABEL in (*taken, *names.values()) else LABEL)

    def pattern(self, names: Sequence[str], word: str = "") -> str | None:
        """Return one pattern that matches all the ``names``, or None if there is none.

        ``word`` is the word that names their family. Digits in it, as in t1, are kept and not taken for a number.
        """
        paths = [levels_of(name) for name in names]
        if len({len(path) for path in paths}) > 1:
            return None
        levels, split = list(map(set, zip(*paths))), split_word_level(paths)
        may_name_splits = split is None and not self.classes_in_names and not any(map(names_some_splits, levels[:-1]))
        parts = []
        for number, level in enumerate(levels):
            is_folder = number < len(levels) - 1
            repeats_split = not is_folder and self.spelling == "numbers" and all(map(_SPLIT_WORD.search, level))
            if number == split or repeats_split:
                parts.append(self._with_split(level, word, is_folder))
            elif is_folder:
                varies = number in self.folders or len(level) > 1
                parts.append(
                    f"{{{self.folders.get(number, IGNORED)}}}" if varies else self._without_split(level, word, True)
                )
            elif may_name_splits and names_some_splits(level):
                parts.append(_with_words_as(SPLIT, level) or self._without_split(level, word, False))
            elif self.spelling == _ANY:
                parts.append(_ANY + escape(suffix_from(word, min(level, key=len))))
            else:
                parts.append(self.spelling if "{" in self.spelling else self._without_split(level, word, False))
        extensions = {name[len("/".join(path)) :].lower() for name, path in zip(names, paths)}
        try:
            return compile_pattern("/".join(parts) + (extensions.pop() if len(extensions) == 1 else f".{_ANY}")).text
        except UsageError:  # its placeholders touch, or are too many
            return None

    def _with_split(self, level: set[str], word: str, is_folder: bool) -> str:
        """Return the pattern for a level whose names contain a split.

        Any other word that varies there gets a named placeholder. Otherwise rows that the word keeps apart would be
        mixed.
        """
        if is_folder and is_split_level(level):
            return f"{{{SPLIT}}}"
        sides = []
        for side in map(set, zip(*(_SPLIT_WORD.split(text, maxsplit=1) for text in level))):
            words = {tuple(re.findall(r"[^\W\d_]+", text)) for text in side}
            if not 1 < len(words) <= _FEW_WORDS or not (is_folder or len(words) < len(level)):
                sides.append(self._without_split(side, word, is_folder))
            elif len(set(map(len, words))) > 1 and any(set(one) < set(other) for one in words for other in words):
                return _with_words_as(SPLIT, level) or f"{{{SPLIT}}}"  # test_ood beside test is a split of its own
            else:
                sides.append(_with_words_as(self.beside_split, side) or self._without_split(side, word, is_folder))
        return f"{{{SPLIT}}}".join(sides)

    def _without_split(self, texts: set[str], word: str, is_folder: bool) -> str:
        """Return the pattern for some texts that have no split: a whole level, or the part before
        or after the split.
        """
        if self.spelling == "numbers" and (by_number := _number_by_number(texts)):
            return by_number
        if len(texts) == 1:
            text = next(iter(texts))
            if (is_folder and not is_archive(text)) or re.search("[0-9]", word):
                return escape(text)
            # Even a single name has its numbers replaced, so that the next such file can be appended.
            return re.sub("[0-9]+(.*[0-9])?", _ANY, escape(text), count=1)
        if self.classes_in_names and not is_folder and (with_class := _with_words_as(LABEL, texts)):
            return with_class
        start, end = _shared_ends(texts, keeping_numbers=self.spelling == "numbers")
        return escape(start) + _ANY + escape(end)


def _number_by_number(texts: set[str]) -> str | None:
    """Return a pattern with {_} for each number that varies, as for la_001_0000 and la_002_0000. None if words vary
    too.
    """
    if not only_numbers_differ(texts):
        return None
    places = [set(place) for place in zip(*map(_TOKEN.findall, texts))]
    if sum(len(place) > 1 for place in places) > _MOST_NUMBERS:
        return None
    return "".join(_ANY if len(place) > 1 else escape(*place) for place in places)


def _with_words_as(placeholder: str, texts: set[str]) -> str | None:
    """Return a pattern in which ``placeholder`` stands for the words in which the texts differ, or None if none do."""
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


def _common_start(texts: Iterator[list[str]]) -> list[str]:
    start = next(texts)
    while start and (other := next(texts, None)) is not None:
        if other[: len(start)] != start:
            start = list(os.path.commonprefix([start, other]))
    return start


def _shared_ends(texts: set[str], keeping_numbers: bool) -> tuple[str, str]:
    """Return the whole words that all texts begin with, and those that they end with.

    Without ``keeping_numbers`` both stop short of any number, since the next file may have another one.
    """
    start = _common_start(map(_TOKEN.findall, texts))
    end = _common_start(_TOKEN.findall(text)[len(start) :][::-1] for text in texts)
    if keeping_numbers:
        return "".join(start), "".join(end[::-1])
    return re.sub("[0-9].*", "", "".join(start)), re.sub(".*[0-9]", "", "".join(end[::-1]))
