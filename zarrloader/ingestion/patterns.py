"""Parses and matches patterns, which are paths with placeholders, such as ``images/{label}/{id}.png``.

It also takes apart the value of a ``--field``, which the code calls ``where``. That value is ``VARIABLE``, ``FILES`` or
``FILES::VARIABLE``, and may end in a NumPy index and in ``?``. A "level" is one part of a path between slashes.
"""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter

from zarrloader.errors import UsageError
from zarrloader.text import EVALUATION_NAMES, TRAINING_NAMES

#: The field whose values become the splits of the first manifest, and the field that class folders give.
SPLIT, LABEL = "split", "label"
#: The placeholder ``{_}`` is anonymous, which means that it makes no field.
ANONYMOUS = "_"
#: Separates the files from the variable in a ``--field``.
FILES_END = "::"
#: After a ``--field``, a placeholder's name or a level of ``--path-fields``, this says that some samples lack it.
OPTIONAL = "?"
#: The most placeholders in one level. The time that matching takes grows steeply with their number.
MOST_IN_A_LEVEL = 5

_TOKEN = re.compile(r"\{\{|\}\}|\{(?P<name>\w+)(?P<optional>\?)?\}|\*|.", re.DOTALL)
_NUMBER = re.compile("[0-9]+")
SPLIT_NAMES = TRAINING_NAMES | EVALUATION_NAMES
_SPLIT_WORDS = "|".join(sorted(SPLIT_NAMES, key=lambda word: (-len(word), word)))
#: A regular expression for a split's name as a word of its own. It also finds the name in camel case, and in words such
#: as xtrain, trainset and trainannot.
SPLIT_WORD = (
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?<=[XY])|(?<=(?<![A-Za-z])[xy]))"
    rf"(?i:{_SPLIT_WORDS})(?=(?:[xy]|annot|set)?(?![a-z]))"
)
_INDEX = re.compile(r"\[[-\d\s:,.\[\]]*\]$")
_EXTENSION = re.compile(r"\.\w+$")

#: The texts that a pattern's placeholders have matched, in the order of ``Pattern.names``.
Values = tuple[str, ...]


class Pattern:
    """Each placeholder matches within one level. ``{_}``, or ``*``, may also match nothing.

    ``{name?}`` may be absent, together with the character after it, or with the one before it if it ends a name.

    Attributes
    ----------
    names : tuple of str
        The placeholders, each once. Anonymous ones are numbered, as in ``_1``.
    literal_length : int
        How much is spelt out. Of two patterns that match a path, the one with more is the more exact.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: tuple[str, ...] = ()
        self.literal_length = 0
        #: Literal text, or the number of a placeholder.
        self._parts: list[str | int] = []
        self._optional: list[int] = []
        for token in _TOKEN.finditer(unicodedata.normalize("NFC", text)):
            name = ANONYMOUS if token[0] == "*" else token["name"]
            if name is None:
                self._parts.append(token[0][0])
                self.literal_length += 1
                continue
            if is_anonymous(name):
                name = f"{ANONYMOUS}{1 + sum(map(is_anonymous, self.names))}"
            if name not in self.names:
                self.names += (name,)
            if token["optional"]:
                self._optional.append(len(self._parts))
            self._parts.append(self.names.index(name))
        self._check()
        # A known word is tried first, so that {_}_{split}_{_} finds the split in a_b_train_part_1.
        splits = [SPLIT_WORD, "[^/]+"] if SPLIT in self.names else ["[^/]+"]
        if self._split_touches_another:
            splits.pop()
        self._regexes = [self._compile(split, lazy=False) for split in splits]
        #: The longest literal text that every path must have. Looking for it rules most others out sooner.
        spelt = "".join(part if isinstance(part, str) else "\0" for part in self._parts).rpartition(".")[0]
        #: The longest literal text that every matching path has. Looking for it is faster than the regex.
        self._needed = "" if self._optional else max(spelt.split("\0"), key=len)
        self._lazy_regexes = [self._compile(split, lazy=True) for split in splits]

    def match(self, path: str) -> Values | None:
        """Return the placeholders' values, or None if the path does not fit.

        If a path fits in several ways, the earlier placeholders take as much as they can.
        """
        return _first_match(self._regexes, path) if self._needed in path or not path.isascii() else None

    @property
    def may_fit_several_ways(self) -> bool:
        return self._most_in_a_level > 1

    def fits_another_way(self, path: str) -> bool:
        """Whether a named placeholder would get another value if the earlier ones took as little as they can."""
        greedy, lazy = self.match(path) or (), _first_match(self._lazy_regexes, path) or ()
        return any(a != b and not is_anonymous(name) for name, a, b in zip(self.names, greedy, lazy))

    def fill(self, values: dict[str, str]) -> str:
        """Return the pattern's text with these values put in. The other placeholders stay as they are."""
        filled = [values.get(name, "*" if is_anonymous(name) else f"{{{name}}}") for name in self.names]
        return "".join(part if isinstance(part, str) else filled[part] for part in self._parts)

    def _touching(self) -> Iterator[tuple[str, str]]:
        """Yield the names of each two placeholders that have no text between them."""
        for first, second in zip(self._parts, self._parts[1:]):
            if isinstance(first, int) and isinstance(second, int):
                yield self.names[first], self.names[second]

    @property
    def _split_touches_another(self) -> bool:
        return any(SPLIT in pair for pair in self._touching())

    @property
    def _most_in_a_level(self) -> int:
        levels = "".join("\0" if isinstance(part, int) else part for part in self._parts).split("/")
        return max(level.count("\0") for level in levels)

    def _check(self) -> None:
        optional = {self.names[part] for place in self._optional if isinstance(part := self._parts[place], int)}
        for first, second in self._touching():
            is_clear = SPLIT in (first, second) or (is_anonymous(second) and not is_anonymous(first))
            if not is_clear or optional & {first, second}:
                raise UsageError(f"Two placeholders touch in {self.text!r}. Put what separates them in between.")
        if self._most_in_a_level > MOST_IN_A_LEVEL:
            raise UsageError(f"{self.text!r} has more than {MOST_IN_A_LEVEL} placeholders in one level. Use fewer.")

    def _compile(self, split: str, lazy: bool) -> re.Pattern[str]:
        pieces, seen = [], set()
        for part in self._parts:
            if isinstance(part, str):
                pieces.append(re.escape(part))
            elif part in seen:
                pieces.append(f"(?P=p{part})")
            else:
                seen.add(part)
                name = self.names[part]
                anything = ("[^/]*" if is_anonymous(name) else "[^/]+") + ("?" if lazy else "")
                if any(first == name and second != SPLIT for first, second in self._touching()):
                    anything = "[^/]*[^/0-9]"  # {label}{_} leaves the number at the end to {_}
                pieces.append(f"(?P<p{part}>{split if name == SPLIT else anything})")
        extension = _EXTENSION.search(self.text)
        last = len(pieces) - 1 - (len(extension[0]) if extension else 0)
        for place in self._optional:
            first = max(0, place - 1) if place == last else place
            pieces[first] = "(?:" + pieces[first]
            pieces[place if place == last else place + 1] += ")?"
        regex = "".join(pieces)
        # Folders are searched for extensions in any letter case, so a pattern's extension ignores case too.
        return re.compile(re.sub(r"\\\.(\w+(?:\\\.(?i:gz|bz2|xz))?)$", r"\\.(?i:\1)", regex))


def _first_match(regexes: list[re.Pattern[str]], path: str) -> Values | None:
    if not path.isascii():  # macOS and Linux spell an accented letter differently
        path = unicodedata.normalize("NFC", path)
    for regex in regexes:
        if found := regex.fullmatch(path):
            return tuple(map(sys.intern, found.groups("")))  # many files have equal values, so this saves memory
    return None


def picker(places: Sequence[int]) -> Callable[[Values], Values]:
    """Return a function that picks the values at these positions, always as a tuple."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def is_anonymous(name: str) -> bool:
    return name.startswith(ANONYMOUS)


@lru_cache(maxsize=1024)
def compile_pattern(text: str) -> Pattern:
    return Pattern(text)


def outline(name: str) -> str:
    """Replace every number in a name by 0, so that names which differ only in their numbers become equal."""
    return _NUMBER.sub("0", name)


def escape(literal: str) -> str:
    """Double the braces in a text, so that a pattern takes it literally."""
    return literal.replace("{", "{{").replace("}", "}}")


def split_index(where: str) -> tuple[str, str]:
    """Split a ``--field``'s value into the text before its NumPy index, and that index, which may be empty."""
    where = where.removesuffix(OPTIONAL)
    found = _INDEX.search(where)
    return (where[: found.start()], found[0]) if found else (where, "")


def listed_parts(text: str) -> list[str]:
    """Split a text at its commas, except at those inside the brackets of an index."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "[") - (character == "]")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def files_part(where: str) -> Pattern | None:
    """Return the pattern for the files of a ``--field``. None if the value has neither ``::`` nor an extension."""
    files, mark, _ = split_index(where)[0].partition(FILES_END)
    return compile_pattern(files.removeprefix("./")) if mark or _EXTENSION.search(files) else None


def file_patterns(fields: Mapping[str, str]) -> set[Pattern]:
    return {pattern for where in fields.values() if (pattern := files_part(where))}


def may_pair_files(fields: Mapping[str, str]) -> bool:
    """Whether a row could come from several files."""
    return len({files_part(where) for where in fields.values()}) > 1


def serves_several(name: str, fields: Mapping[str, str], anchors: Collection[str]) -> bool:
    """Whether a file may be paired with several others, as a subject's one label file is with each of its trials."""
    patterns = file_patterns(fields)
    most = max((len(pattern.names) for pattern in patterns), default=0)
    some_name_no_files = any(files_part(where) is None for where in fields.values())
    shared = (pattern for pattern in patterns if len(pattern.names) < most or some_name_no_files)
    return any(match_below(pattern, name, anchors) for pattern in shared)


def match_below(pattern: Pattern, name: str, anchors: Collection[str]) -> tuple[str, Values] | None:
    """Match a source's name against a pattern that may start at any of the folders in ``anchors``.

    Return the outermost such folder that fits, and the placeholders' values. An anchor is given as a prefix of names,
    so it is empty for the root and otherwise ends in a slash.
    """
    start, untried = 0, len(anchors)
    while True:
        if (anchor := name[:start]) in anchors:
            if not name.startswith("../", start) and (values := pattern.match(name[start:])) is not None:
                return anchor, values
            untried -= 1
        if not (untried and (start := name.find("/", start) + 1)):
            return None
