"""Fields that lie in separate files, told apart by a folder, a prefix or a suffix."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.discover.kinds import without_archive_ending
from zarrloader.ingestion.guess.templates import Templater, levels_of
from zarrloader.ingestion.guess.words import (
    could_name_a_class,
    describes_features,
    is_negated,
    is_surely_a_label,
    names_a_modality,
    names_a_target,
    names_an_input,
    only_numbers_differ,
)
from zarrloader.ingestion.patterns import SPLIT_WORD, compile_pattern, outline

_MOST_FAMILIES = 16
#: With nothing but equal names for it, pairing is worth mentioning only for a few folders or prefixes.
_MOST_UNNAMED_FAMILIES = 4
#: A lone file beside the families, such as the class names, is left out if it takes less than this share.
_STRAY_SHARE = 0.1
#: Families pair if this share of the samples is in all of them. The rest are then named.
_MOST_PAIRED = 0.5
_SEPARATORS = re.compile(r"[-_. ]+")
_NUMBER_OR_SPLIT = re.compile(f"[0-9]+|{SPLIT_WORD}")


class Support(IntEnum):
    """How much speaks for pairing."""

    POSSIBLE = 1
    TIED = 2
    LIKELY = 3
    SURE = 4


@dataclass(frozen=True)
class Families:
    #: By the word that names each, with the inputs first.
    files: Mapping[str, list[SourceFile]]
    #: Files that belong to none.
    strays: list[SourceFile]
    #: The level of the path that has the word, and whether that is a folder.
    level: int
    in_folders: bool
    support: Support
    #: The share of the samples that every family has.
    overlap: float
    #: The share of the families whose files are all alike, and unlike those of the other families.
    distinct_share: float
    #: As in the ``Templater`` under which they pair.
    number_by_number: bool


def find_families(files: Sequence[SourceFile]) -> list[Families]:
    """The ways in which the files could be fields of the same samples, the likeliest first."""
    paths = [levels_of(file.source.name) for file in files]
    found, seen = [], set()
    for level in [*range(min(map(len, paths)) - 1), -1]:
        texts = {path[level] for path in paths}
        if only_numbers_differ(texts):
            continue
        for word_of in _WORD_FINDERS:
            if word_of is _known_word and level >= 0:
                continue  # it would make one family of all the other classes
            words = _words(texts, word_of)
            if words is None:
                continue
            grouped: dict[str, list[SourceFile]] = {}
            for file, path in zip(files, paths):
                grouped.setdefault(words[path[level]], []).append(file)
            if (named := (_division(grouped), frozenset(grouped))) not in seen:
                seen.add(named)
                if families := _judge(grouped, level):
                    found.append(families)
    found.sort(key=_likeliest_first)
    best_named: dict[Hashable, Families] = {}
    for families in found:
        best_named.setdefault(_division(families.files), families)
    return list(best_named.values())


def _likeliest_first(families: Families) -> tuple[float, ...]:
    hardly_pair = families.overlap < _MOST_PAIRED
    one_is_nameless = "" in families.files
    fit = (-families.support, -families.overlap, -families.distinct_share)
    return hardly_pair, *fit, len(families.files), one_is_nameless


def _division(grouped: Mapping[str, list[SourceFile]]) -> Hashable:
    """Equal for families that hold the same files under other words."""
    return frozenset((files[0].source.name, len(files)) for files in grouped.values())


def _without_numbers(text: str) -> str:
    return "_".join(filter(None, _SEPARATORS.split(_NUMBER_OR_SPLIT.sub(" ", text))))


def _known_word(text: str) -> str:
    """As in abc and abc_mask, where only some of the files have a word at all."""
    known = [word for word in _SEPARATORS.split(text) if names_a_target(word)]
    return _without_numbers(known[-1]) if known else ""


def _word_at(place: int, numbers_count: bool, text: str) -> str:
    words = _SEPARATORS.split(text if numbers_count else _without_numbers(text))
    return words[place] if place < len(words) else ""


_WORD_FINDERS: list[Callable[[str], str]] = [
    _without_numbers,
    _known_word,
    *(partial(_word_at, place, False) for place in (0, -1, 1)),
    *(partial(_word_at, place, True) for place in (0, -1)),  # as in t1 and t2
]


def _words(texts: set[str], word_of: Callable[[str], str]) -> dict[str, str] | None:
    """None unless there are a few different words, which are no mere numbers or splits."""
    words, distinct = {}, set()
    for text in texts:
        words[text] = word = word_of(without_archive_ending(text))
        distinct.add(word)
        if len(distinct) > _MOST_FAMILIES:
            return None
    only_numbers_or_splits = len(set(map(_without_numbers, distinct))) < 2
    return None if only_numbers_or_splits else words


def _judge(grouped: dict[str, list[SourceFile]], level: int) -> Families | None:
    """The files under each word as families, unless too little speaks for pairing them."""
    stray_words = [word for word in grouped if _is_stray(word, grouped)]
    words = sorted((word for word in grouped if word not in stray_words), key=names_a_target)
    families = {word: grouped[word] for word in words}
    if len(families) < 2:
        return None

    by_names = _support_by_names(families, level)
    by_contents = _contents_differ(list(families.values()))
    has_evidence = bool(by_names or by_contents)
    same_count = len({len(files) for files in families.values()}) == 1
    few_of_one_size = same_count and len(families) <= _MOST_UNNAMED_FAMILIES
    if not (has_evidence or few_of_one_size):
        return None

    overlap, number_by_number = _best_overlap(families, level, try_harder=has_evidence)
    one_file_each = all(len(files) == 1 for files in families.values())
    support = _support(words, by_names, by_contents, overlap, one_file_each)
    if support is None:
        return None
    return Families(
        files=families,
        strays=[file for word in stray_words for file in grouped[word]],
        level=level,
        in_folders=level >= 0,
        support=support,
        overlap=overlap,
        distinct_share=_distinct_share(list(families.values())),
        number_by_number=number_by_number,
    )


def _support_by_names(families: Mapping[str, list[SourceFile]], level: int) -> Support | None:
    as_written = (levels_of(files[0].source.name)[level] for files in families.values())
    if any(map(is_negated, as_written)):
        return None
    return _names_say_pair(list(families)) or _variables_say_pair(list(families.values()))


def _best_overlap(families: Mapping[str, list[SourceFile]], level: int, try_harder: bool) -> tuple[float, bool]:
    """The share of the samples that pair up, and whether that takes a placeholder for each number in the names."""
    paths = [levels_of(file.source.name) for files in families.values() for file in files]
    templater = Templater.for_paths(paths, level, list(families))
    overlap = _overlap(templater, families)
    if overlap >= _MOST_PAIRED or not try_harder:
        return overlap, False
    finer = _overlap(replace(templater, number_by_number=True), families)
    return max(overlap, finer), finer > overlap


def _distinct_share(families: Sequence[list[SourceFile]]) -> float:
    kinds = _kinds(families, with_lengths=True)
    return sum(len(own) == 1 and kinds.count(own) == 1 for own in kinds) / len(kinds)


def _is_stray(word: str, grouped: Mapping[str, list[SourceFile]]) -> bool:
    if len(grouped[word]) > 1 or len(grouped) < 3 or is_surely_a_label(word):
        return False
    sizes = [sum(file.source.size for file in files) for files in grouped.values()]
    others_are_several = sum(len(files) > 1 for files in grouped.values()) >= 2
    small = grouped[word][0].source.size < _STRAY_SHARE * max(sizes)
    return describes_features(word) or (others_are_several and small)


def _overlap(templater: Templater, families: Mapping[str, list[SourceFile]]) -> float:
    families_with: Counter[str] = Counter()
    for word, files in families.items():
        families_with.update(set(_keys(templater, files, word)))
    return sum(count == len(families) for count in families_with.values()) / max(1, len(families_with))


def _keys(templater: Templater, files: list[SourceFile], word: str) -> Iterator[str]:
    names = [file.source.name for file in files]
    if text := templater.pattern(names, word):
        pattern = compile_pattern(text)
        matches = (values for values in map(pattern.match, names) if values is not None)
        yield from ("/".join((*pattern.names, *values)) for values in matches)


def _names_say_pair(words: Sequence[str]) -> Support | None:
    """x and y, or images and masks. The files without a word of their own are inputs."""
    targets = [word for word in words if names_a_target(word)]
    inputs = [word for word in words if names_an_input(word) or not word]
    if all(map(names_a_modality, words)):
        return Support.LIKELY
    if not targets or len(targets) == len(words) or 2 * (len(targets) + len(inputs)) < len(words):
        return None
    if not inputs:
        return None if all(map(could_name_a_class, targets)) else Support.TIED
    return Support.LIKELY if all(map(could_name_a_class, [*inputs, *targets])) else Support.SURE


def _variables_say_pair(families: Sequence[list[SourceFile]]) -> Support | None:
    """As when a.mat holds only X, and b.mat only Y."""
    names = [{variable.name for file in files for variable in file.contents.variables} for files in families]
    if any(len(own) != 1 for own in names):
        return None
    support = _names_say_pair([own.pop() for own in names])
    return min(support, Support.LIKELY) if support else None


def _contents_differ(families: Sequence[list[SourceFile]]) -> Support | None:
    """Whether no two families could be joined end to end as they are."""
    if _hold_other_quantities(families):
        return Support.SURE
    if _are_of_one_kind(families):
        return None
    if any(len(files) > 1 for files in families):
        return Support.LIKELY
    return _lone_files_differ([file for (file,) in families])


def _are_of_one_kind(families: Sequence[list[SourceFile]]) -> bool:
    """Whether every family has a file with the shapes and types of one in the first."""
    kinds = _kinds(families, with_lengths=True)
    if any(len(own) > 1 for own in kinds):  # where samples differ in shape anyway, only their axes and types tell
        kinds = _kinds(families, with_lengths=False)
    return all(kinds[0] & own for own in kinds[1:])


def _lone_files_differ(files: Sequence[SourceFile]) -> Support | None:
    """With one file each, the parts of one array may just have been saved carelessly, so it takes more to tell."""
    if any(file.contents.format != "npy" for file in files):
        axis_counts = [{len(variable.data.shape) for variable in file.contents.variables} for file in files]
        none_in_common = all(axis_counts) and not set.intersection(*axis_counts)
        return Support.LIKELY if none_in_common else None

    arrays = [file.contents.variables[0].data for file in files if file.contents.variables]
    if len({array.shape[:1] for array in arrays}) > 1:
        return None  # fields of the same samples would have as many rows
    if len({array.shape for array in arrays}) > 1:
        return Support.LIKELY
    if len({array.dtype.kind for array in arrays}) > 1:
        return Support.TIED
    return None


def _hold_other_quantities(families: Sequence[list[SourceFile]]) -> bool:
    """Climate archives keep each variable in files of its own, which repeat the coordinates."""
    largest = []
    for files in families:
        variables = files[0].contents.variables
        if not any(variable.is_coordinate for variable in variables):
            return False
        largest.append(max(variables, key=lambda each: (not each.is_coordinate, math.prod(each.data.shape))).name)
    return len(set(largest)) == len(families)


def _kinds(families: Sequence[list[SourceFile]], with_lengths: bool) -> list[set[Hashable]]:
    return [{_kind(file, with_lengths) for file in files} for files in families]


def _kind(file: SourceFile, with_lengths: bool) -> Hashable:
    arrays = [variable.data for variable in file.contents.variables]
    return frozenset((len(array.shape), array.shape[1:] if with_lengths else None, array.dtype) for array in arrays)


def _support(
    words: Sequence[str], by_names: Support | None, by_contents: Support | None, overlap: float, one_file_each: bool
) -> Support | None:
    x_and_y = {word.lower() for word in words} == {"x", "y"}
    if (by_names is Support.SURE and (overlap or all(words))) or (by_names and x_and_y and overlap):
        return Support.SURE  # even where partners are missing, which are then asked for
    if overlap < _MOST_PAIRED:
        return None
    if by_names and by_contents:
        return Support.SURE
    if by_names or by_contents:
        return by_names or by_contents
    numbered = len(set(map(outline, words))) < len(words)
    return Support.POSSIBLE if overlap == 1 and not (one_file_each and numbered) else None
