"""The rules that decide whether the files' own names hold classes, as in cat.0.jpg, or splits, as in train.npy.

``arrangements`` applies ``FILE_NAMES``. The folders above the files have their rules in ``levels``.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from zarrloader.ingestion.guess import words
from zarrloader.ingestion.guess.pattern_maker import names_some_splits
from zarrloader.ingestion.guess.rules import LIKELY, SURE, UNSURE, GuessRule, always
from zarrloader.ingestion.patterns import LABEL, MOST_IN_A_LEVEL, OPTIONAL

CLASSES, SPLITS, NOTHING = "the field label", "the field split", "no field"
_CLASS_AND_NUMBER = re.compile(r"(?P<label>[^\W\d_][^\d./]*?)(?P<between>[-_.]| \(?|)[0-9]+(?P<end>\)?)")


@dataclass(frozen=True)
class FileNameFacts:
    """What the rules know about the files."""

    #: Each file's folders, and then its name without the extension.
    paths: Sequence[list[str]]
    #: Whether the files are images, sounds or volumes.
    of_media: bool
    #: Whether folders, a variable or a table give the classes already.
    has_labels: bool

    @cached_property
    def own(self) -> set[str]:
        """The distinct names of the files, without folders and extensions."""
        return {path[-1] for path in self.paths}

    @cached_property
    def class_pattern(self) -> str | None:
        """The pattern for names such as cat.0 and dog.0, or None. In a held-out split, names may be bare numbers."""
        matches = [found for path in self.paths if (found := _CLASS_AND_NUMBER.fullmatch(path[-1]))]
        classes, forms = {found["label"] for found in matches}, {found.group("between", "end") for found in matches}
        if len(forms) != 1 or not 1 < len(classes) <= len(matches) / 2 or not all(map(words.could_be_a_label, classes)):
            return None
        between, end = forms.pop()
        if len(matches) == len(self.paths):
            return f"{{{LABEL}}}{between}{{_}}{end}"
        lacking = [path for path in self.paths if not _CLASS_AND_NUMBER.fullmatch(path[-1])]
        folders = {"/".join(path[:-1]) for path in lacking}
        if (
            len(between) != 1
            or any(between in path[-1] for path in lacking)
            or not all(map(words.is_held_out, folders))
        ):
            return None
        return f"{{{LABEL}{OPTIONAL}}}{between}{{_}}"

    @property
    def class_touches_number(self) -> bool:
        return "}{" in (self.class_pattern or "")

    @cached_property
    def parts_pattern(self) -> str | None:
        """The pattern for names such as 25_0_1_20170116, or None.

        The first part must recur, and the last makes no field.
        """
        if self.has_labels or not self.of_media or not all(name[0].isdigit() for name in self.own):
            return None
        for separator in "_-":
            counts = {name.count(separator) for name in self.own}
            firsts = {name.partition(separator)[0] for name in self.own}
            if len(counts) == 1 and 0 < min(counts) < MOST_IN_A_LEVEL and 1 < len(firsts) < len(self.own):
                middle = [f"{{part{number + 1}}}" for number in range(1, min(counts))]
                return separator.join([f"{{{LABEL}}}", *middle, "{_}"])
        return None


def _only_count(names: FileNameFacts) -> bool:
    return words.only_numbers_differ(names.own) and "class" not in min(names.own).lower() and not names.parts_pattern


def _are_class_and_number(names: FileNameFacts) -> bool:
    """This holds only for media. In an array's name, or with no separator, the word as often names
    a part or a place.
    """
    if names.has_labels or not names.of_media:
        return False
    return names.class_pattern is not None and not names.class_touches_number


FILE_NAMES: tuple[GuessRule[FileNameFacts], ...] = (
    GuessRule(_only_count, NOTHING, SURE, "they differ only in numbers"),
    GuessRule(lambda names: names_some_splits(names.own), SPLITS, UNSURE, "some of them name splits"),
    GuessRule(_are_class_and_number, CLASSES, LIKELY, "each is a word and a number, and nothing else gives classes"),
    GuessRule(always, NOTHING, LIKELY, "they need not be more than names"),
)
