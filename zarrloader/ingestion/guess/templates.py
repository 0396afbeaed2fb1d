"""One pattern for many file names."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from zarrloader.ingestion.guess.folders import IGNORED, is_split_level, name_levels
from zarrloader.ingestion.guess.proposal import field_name
from zarrloader.ingestion.guess.words import outline
from zarrloader.ingestion.patterns import SPLIT_WORD, escape
from zarrloader.ingestion.plan.reading import LABEL, SPLIT

_SPLIT_WORD = re.compile(SPLIT_WORD)
_TOKEN = re.compile(r"[0-9]+|[^\W\d_]+|.", re.DOTALL)
_ANY = "{_}"
#: Where a class may stand in a file's name.
CLASS_PLACES = (
    re.compile(r"(?P<before>)(?P<label>.*[^\W\d_].*?)(?P<after>[-_. ][0-9]+)"),
    re.compile(r"(?P<before>[0-9]+[-_. ])(?P<label>.*[^\W\d_].*)(?P<after>)"),
    re.compile(r"(?P<before>)(?P<label>.*[^\W\d_].*)(?P<after>)"),
)


def levels_of(name: str) -> list[str]:
    """Its folders, then its own name without the extension."""
    return posixpath.splitext(name)[0].split("/")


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
    #: Where the class is in the files' own names, if it is there.
    class_place: re.Pattern[str] | None = None

    @classmethod
    def for_paths(cls, paths: Sequence[list[str]], field_level: int | None, taken: Collection[str]) -> Templater:
        """The level that tells the families apart is no placeholder, and no placeholder has a name that is taken."""
        levels = [set(level) for level in zip(*(path[:-1] for path in paths))]
        split = split_word_level(paths)
        varying = [n for n, folders in enumerate(levels) if len(folders) > 1 and n not in (field_level, split)]
        in_use = [*taken, SPLIT]
        names: list[str | None] = [None] * len(levels)
        for number in varying:
            numbered = len(set(map(outline, levels[number]))) == 1
            alone = LABEL in name_levels([levels[n] for n in varying]) or number == varying[0]
            each_a_sample = len({tuple(path[: number + 1]) for path in paths}) * len(taken) >= len(paths)
            is_class = alone and not (numbered and each_a_sample) and LABEL not in in_use
            names[number] = name = LABEL if is_class else field_name("folder", in_use)
            in_use.append(name)
        return cls(tuple(names))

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
            elif placeholder and placeholder != IGNORED:
                parts.append(f"{{{placeholder}}}")
            elif is_folder and number != split:
                parts.append(escape(*level) if len(level) == 1 else _ANY)
            else:
                sides = _around_split(level) if number == split else [level]
                parts.append(f"{{{SPLIT}}}".join(self._side(side, word, is_folder) for side in sides))
        extensions = {posixpath.splitext(name)[1].lower() for name in names}
        return "/".join(parts) + (extensions.pop() if len(extensions) == 1 else f".{_ANY}")

    def _side(self, texts: set[str], word: str, is_folder: bool) -> str:
        if len(texts) == 1:
            text = next(iter(texts))
            if is_folder or re.search("[0-9]", word):
                return escape(text)
            # So that the next such file can be appended.
            return re.sub("[0-9]+(.*[0-9])?", _ANY, escape(text), count=1)
        start, end = _shared_ends(texts)
        middles = {text[len(start) : len(text) - len(end)] for text in texts}
        return escape(start) + (self._with_class(middles) or _ANY) + escape(end)

    def _with_class(self, middles: set[str]) -> str | None:
        if self.class_place is None or LABEL in self.folders:
            return None
        found = [each for middle in middles if (each := self.class_place.fullmatch(middle))]
        if len(found) < len(middles) or len({each["label"] for each in found}) < 2:
            return None
        before, after = ({outline(each[side]) for each in found} for side in ("before", "after"))
        if len(before) > 1 or len(after) > 1:
            return None
        return f"{before.pop()}{{{LABEL}}}{after.pop()}".replace("0", _ANY)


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
