"""Decides whether different files hold different fields of the same samples, as images/1.png and masks/1.png do.

``find_families`` tries each way to divide the files into families by a word in a folder or in the file's name. The
table ``FILE_PAIRS`` then says for each division whether the families pair up, or are just different samples, as classes
are. ``arrangements`` turns the answer into patterns.
"""

from __future__ import annotations

import math
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.discover.kinds import without_archive_ending
from zarrloader.ingestion.guess import words
from zarrloader.ingestion.guess.dated_files import by_quantities, dated_pattern, period_of
from zarrloader.ingestion.guess.levels import are_media
from zarrloader.ingestion.guess.pattern_maker import PatternMaker, levels_of, suffix_from
from zarrloader.ingestion.guess.rules import LIKELY, SURE, UNSURE, GuessRule, always, decide
from zarrloader.ingestion.patterns import SPLIT, SPLIT_WORD, compile_pattern, outline, picker
from zarrloader.ingestion.plan.interpretation import Reason
from zarrloader.ingestion.plan.volumes import are_volumes, difference_of_grids, kind_of_scan, names_a_mask
from zarrloader.sources.whole_files import NOTE
from zarrloader.text import listing

PAIRED, APART = "fields of the same samples", "different samples"
_MOST_FAMILIES = 16
#: More distinct numbers than this are taken to count samples, and not the channels of one sample.
_MOST_NUMBERED_FAMILIES = 5
#: If equal names are the only sign of pairing, it is offered only for up to this many families.
_MOST_UNNAMED_FAMILIES = 4
#: A lone file, such as a list of classes, is no family if it is smaller than this share of the largest family.
_STRAY_SHARE = 0.1
#: Families match if at least this share of the samples is in all of them. An error later names the other samples.
_MOST_PAIRED = 0.5
_SEPARATORS = re.compile(r"[-_. ]+")
_NUMBER_OR_SPLIT = re.compile(f"[0-9]+|{SPLIT_WORD}")


@dataclass(frozen=True)
class FileFamilies:
    """One way to divide the files into families, by a word in one level of their paths, such as image or mask.

    The rules in ``FILE_PAIRS`` look at these properties. If the families pair, each gives its own fields.
    """

    #: The files of each family, by its word. Inputs come before targets.
    files: Mapping[str, list[SourceFile]]
    #: The level of the paths that has the word. -1 is the file's own name, and None means one family of all files.
    level: int | None
    #: Each family's pattern, if those are known already. Otherwise a ``PatternMaker`` makes them.
    spelt: tuple[str | None, ...] = ()
    #: A cache of the latest patterns and keys. The proposal usually needs the same ones that the rules looked at.
    _latest: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def rule(self) -> GuessRule[FileFamilies]:
        return decide(FILE_PAIRS, self)

    @property
    def reason(self) -> Reason:
        return self.rule.about(f"the files named {listing(word or 'otherwise' for word in self.files)}")

    @cached_property
    def names(self) -> list[list[str]]:
        """Two lists of names for the families: their words, and their variables' names if each has only one variable.

        Both are dropped if a word is negated, since mask and no_mask are classes.
        """
        if any(words.is_negated(levels_of(files[0].source.name)[self.level or 0]) for files in self.files.values()):
            return [[]]
        examples = map(_one_of_each, self.files.values())
        inside = [{each.name for file in files for each in file.contents.variables} for files in examples]
        return [list(self.files), [min(own) for own in inside] if all(len(own) == 1 for own in inside) else []]

    @cached_property
    def quantities(self) -> list[str]:
        """The name of each family's largest variable, if all families have coordinates, as climate files do.

        Else empty.
        """
        inside = [files[0].contents.variables for files in self.files.values()]
        if not all(any(each.is_coordinate for each in own) for own in inside):
            return []
        return [max(own, key=lambda each: (not each.is_coordinate, math.prod(each.data.shape))).name for own in inside]

    @cached_property
    def kinds(self) -> list[set[Hashable]]:
        """For each family, the distinct combinations of axes, sample shapes and types that its files have."""
        return [{_kind(file, with_lengths=True) for file in _one_of_each(files)} for files in self.files.values()]

    @cached_property
    def of_volumes(self) -> bool:
        return all(map(are_volumes, self.files.values()))

    @property
    def lone_files(self) -> list[SourceFile]:
        """The one file of each family. It is empty if any family has several."""
        files = [own[0] for own in self.files.values() if len(own) == 1]
        return files if len(files) == len(self.files) else []

    def pattern_maker(self, taken: Sequence[str], classes_in_names: bool = False) -> PatternMaker:
        maker = PatternMaker.of(self.files, self.level, taken, classes_in_names)
        if len(self.files) == 1 or (classes_in_names and self._best[1] == PatternMaker.SPELLINGS[-1]):
            return maker
        return replace(maker, spelling=self._best[1])

    def overlaps(self) -> Iterator[tuple[float, str]]:
        """For each style of pattern in turn, yield the share of samples that all families have.

        Stop when it is enough.
        """
        maker = PatternMaker.of(self.files, self.level, list(self.files))
        for spelling in PatternMaker.SPELLINGS:
            keys = self.keys(self.patterns(replace(maker, spelling=spelling)))
            counts = Counter(key for own in keys for key in set(own.values()))
            overlap = list(counts.values()).count(len(keys)) / max(1, len(counts))
            if overlap < _MOST_PAIRED:
                self._latest.clear()
            yield overlap, spelling
            if overlap >= _MOST_PAIRED:
                return

    @cached_property
    def _best(self) -> tuple[float, str]:
        return max(self.overlaps(), key=lambda each: each[0])

    @property
    def overlap(self) -> float:
        """The share of the samples that have a file in every family, under the best style of pattern."""
        return self._best[0]

    @property
    def match(self) -> bool:
        """Whether enough samples have a file in every family, going by the files' names or by their times."""
        return self.overlap >= _MOST_PAIRED or self.share_a_period

    @cached_property
    def share_a_period(self) -> bool:
        """Whether each family has its own quantity over a common period, in files of any length."""
        if len(set(self.quantities)) < len(self.files):
            return False
        periods = [[each for file in own if (each := period_of(file))] for own in self.files.values()]
        return all(periods) and max(min(own)[0] for own in periods) <= min(max(own)[1] for own in periods)

    def patterns(self, maker: PatternMaker) -> list[str | None]:
        """Return each family's pattern, or None for a family that has none."""
        if self.spelt:
            return list(self.spelt)
        if self._latest.get("maker") != maker:
            names = ((word, [file.source.name for file in own]) for word, own in self.files.items())
            self._latest.update(maker=maker, patterns=[maker.pattern(own, word) for word, own in names])
        return self._latest["patterns"]

    def keys(self, patterns: Sequence[str | None]) -> list[dict[str, str]]:
        """For each family, map its files' names to the keys that they would pair by.

        A file that its family's pattern does not match gets its own name for a key.
        """
        # If one family has no {split}, as when the masks of all splits lie in one folder, the keys leave the split out.
        unused = SPLIT if any(text and "{split}" not in text and "{_}" in text for text in patterns) else ""
        if self._latest.get("keyed_by") != patterns:
            self._latest.update(keyed_by=None, keys=None)  # freed before the next are made
            keys = [_keys(text, own, unused) if text else {} for text, own in zip(patterns, self.files.values())]
            self._latest.update(keyed_by=patterns, keys=keys)
        return self._latest["keys"]


def _keys(text: str, files: Iterable[SourceFile], unused: str) -> dict[str, str]:
    pattern = compile_pattern(text)
    places = [place for place, name in enumerate(pattern.names) if name != unused]
    start = "/".join(pattern.names[place] for place in places)
    keys, pick = {}, picker(places)
    for source, _ in files:
        values = pattern.match(source.name)
        keys[source.name] = source.name if values is None else "/".join((start, *pick(values)))
    return keys


def _one_of_each(files: Iterable[SourceFile]) -> Iterable[SourceFile]:
    """Keep one file for each distinct header. Files with equal headers mostly share one ``Contents``."""
    return {id(file.contents): file for file in files}.values()


def _kind(file: SourceFile, with_lengths: bool) -> Hashable:
    arrays = [variable.data for variable in file.contents.variables]
    return frozenset((len(array.shape), array.shape[1:] if with_lengths else None, array.dtype) for array in arrays)


def _are_input_and_target(f: FileFamilies) -> bool:
    """Such families count as paired even if partners are missing, so that an error asks for those."""
    named = f.names[0]
    if sorted(map(str.lower, named)) == ["x", "y"]:
        return f.overlap > 0
    return words.name_input_and_target(named) and (all(named) or f.overlap > 0)


def _abbreviate_splits(f: FileFamilies) -> bool:
    """Whether the words have Tr, and Te or Ts, as imagesTr and imagesTs do."""
    mentioned = set().union(*map(words.words_in, f.files))  # words_in takes Ts for a plural, and gives t
    return "tr" in mentioned and not mentioned.isdisjoint({"te", "t"}) and words.name_input_and_target(f.names[0])


def _are_degraded_and_restored(f: FileFamilies) -> bool:
    is_named_so = {word.lower() for word in f.files} in ({"blur", "sharp"}, {"low", "high"}, {"hazy", "clear"})
    return is_named_so and all(map(are_media, f.files.values())) and f.overlap == 1


def _extend_the_others_names(f: FileFamilies) -> bool:
    """Whether files are named like a_mask.png beside a.png. Unpaired, the masks would be trained on as pictures."""
    if len(f.files) != 2 or "" not in f.files or not words.name_input_and_target(f.names[0]):
        return False
    plain, marked = ({file.source.name.rpartition(".")[0] for file in files} for files in f.files.values())
    word = max(f.files)
    return 2 * sum(name.removesuffix(suffix_from(word, name.rpartition("/")[2])) in plain for name in marked) > len(
        marked
    )


def _suggest_fields(f: FileFamilies) -> bool:
    return any(words.name_modalities(own) or (words.name_a_target(own) and words.inputs_in(own)) for own in f.names)


def _name_only_a_target(f: FileFamilies) -> bool:
    targets = ([name for name in own if words.names_a_target(name)] for own in f.names if words.name_a_target(own))
    return any(not all(map(words.could_name_a_class, own)) for own in targets)


def _cannot_be_joined(f: FileFamilies) -> bool:
    """Whether the families differ so much in shape or type that they could not be rows of one field."""
    kinds = f.kinds
    if any(len(own) > 1 for own in kinds):  # where samples differ in shape anyway, only their axes and types tell
        kinds = [{_kind(file, with_lengths=False) for file in files} for files in f.files.values()]
    if all(kinds[0] & own for own in kinds[1:]):
        return False
    # With one file in each family, the files may be parts of one array that were saved carelessly. So they must differ
    # more clearly.
    if any(file.contents.format != "npy" for file in f.lone_files):
        axis_counts = [{len(each.data.shape) for each in file.contents.variables} for file in f.lone_files]
        return all(axis_counts) and not set.intersection(*axis_counts)
    shapes = {each.data.shape for file in f.lone_files for each in file.contents.variables[:1]}
    return not f.lone_files or (len(shapes) > 1 and len({shape[:1] for shape in shapes}) == 1)


def _differ_only_in_type(f: FileFamilies) -> bool:
    arrays = [
        each.data for file in f.lone_files if file.contents.format == "npy" for each in file.contents.variables[:1]
    ]
    alike = len(arrays) == len(f.files) and len({array.shape for array in arrays}) == 1
    return alike and len({array.dtype.kind for array in arrays}) > 1


def _are_named_and_unlike(f: FileFamilies) -> bool:
    return (_suggest_fields(f) or _name_only_a_target(f)) and (_cannot_be_joined(f) or _differ_only_in_type(f))


def _are_cases_or_splits(f: FileFamilies) -> bool:
    """Whether the words name cases, as in a, a_seg, b and b_seg, or a split, as in test-volume beside volume."""
    several_masks = bool(f.lone_files) and sum(map(names_a_mask, f.files)) > 1
    return f.of_volumes and (several_masks or bool(words.split_words(f.files)))


def _are_volumes_and_masks(f: FileFamilies) -> bool:
    return f.of_volumes and 0 < sum(map(names_a_mask, f.names[0])) < len(f.files) and f.match


def _are_kinds_of_scans(f: FileFamilies) -> bool:
    """Such scans pair whatever their grids, since one field of both T1w and T2w would hide which is which."""
    return f.of_volumes and all(word and word == kind_of_scan(word) for word in f.files) and f.overlap > 0


def _are_volumes_of_one_case(f: FileFamilies) -> bool:
    """Whether the volumes of each case share a grid, and something else suggests that they belong together.

    The grid alone is not enough, because all scans that were registered to one template share it too.
    """
    if not f.of_volumes or not f.match:
        return False
    cases: dict[str, list[SourceFile]] = {}
    for keys, files in zip(f.keys(f.patterns(f.pattern_maker(list(f.files)))), f.files.values()):
        for file in files:
            cases.setdefault(keys.get(file.source.name, file.source.name), []).append(file)
    if 2 * sum(len(own) > 1 and not difference_of_grids(own[0], own[-1]) for own in cases.values()) <= len(cases):
        return False
    firsts = [own[0] for own in cases.values()]
    have_own_grids = any(difference_of_grids(firsts[0], other) for other in firsts)
    have_own_folders = f.level == -1 and 1 < len({posixpath.dirname(file.source.name) for file in firsts}) == len(cases)
    some_are_inputs = 0 < len(words.inputs_in(f.files)) < len(f.files)
    return have_own_grids or have_own_folders or some_are_inputs or _cannot_be_joined(f)


def _have_equal_numbers(f: FileFamilies) -> bool:
    """Whether a few families have exactly the same numbers in their names, as cat/1.jpg and dog/1.jpg do."""
    are_few = len(f.files) <= _MOST_UNNAMED_FAMILIES and len(set(map(len, f.files.values()))) == 1
    are_parts = f.lone_files and len(set(map(outline, f.files))) < len(f.files)
    return are_few and not are_parts and next(f.overlaps())[0] == 1


def _are_cells_with_shared_genes(f: FileFamilies) -> bool:
    firsts = [own[0].contents for own in f.files.values()]
    genes = (set(each.variables[0].features or ()) for each in firsts)
    return all(each.holds_cells for each in firsts) and bool(set.intersection(*genes))


FILE_PAIRS: tuple[GuessRule[FileFamilies], ...] = (
    GuessRule(lambda f: all(map(words.names_a_month, f.files)), APART, SURE, "they are named by months"),
    GuessRule(_are_cases_or_splits, APART, SURE, "they are named by cases or splits"),
    GuessRule(_abbreviate_splits, PAIRED, UNSURE, "some are targets, but Tr and Ts may be splits"),
    GuessRule(_are_input_and_target, PAIRED, SURE, "their names say input and target"),
    GuessRule(_extend_the_others_names, PAIRED, SURE, "some have the others' names and a word for a target"),
    GuessRule(_are_volumes_and_masks, PAIRED, SURE, "some of the volumes are named as masks"),
    GuessRule(_are_kinds_of_scans, PAIRED, SURE, "they are named as kinds of scans"),
    GuessRule(_are_volumes_of_one_case, PAIRED, SURE, "the volumes of each case lie on one grid"),
    GuessRule(_are_degraded_and_restored, PAIRED, LIKELY, "they are named as worse and better pictures"),
    GuessRule(lambda f: "mixture" in f.files and f.match, PAIRED, LIKELY, "a mixture lies beside its sources"),
    GuessRule(lambda f: len(set(f.quantities)) == len(f.files) and f.match, PAIRED, SURE, "each has its own quantity"),
    GuessRule(lambda f: len(set(f.quantities)) == 1 and f.match, APART, LIKELY, "they hold the same quantity"),
    GuessRule(lambda f: _are_named_and_unlike(f) and f.match, PAIRED, SURE, "both names and contents tell them apart"),
    GuessRule(
        lambda f: _suggest_fields(f) and f.match, PAIRED, LIKELY, "their names suggest fields, and the rest matches"
    ),
    GuessRule(lambda f: _name_only_a_target(f) and f.match, PAIRED, UNSURE, "a target is named, but no input"),
    GuessRule(lambda f: f.of_volumes, APART, SURE, "neither names nor grids pair the volumes"),
    GuessRule(lambda f: _cannot_be_joined(f) and f.match, PAIRED, LIKELY, "their shapes or types could not be joined"),
    GuessRule(lambda f: _differ_only_in_type(f) and f.match, PAIRED, UNSURE, "they differ only in type"),
    GuessRule(_are_cells_with_shared_genes, APART, SURE, "they count the same genes, so their cells differ"),
    GuessRule(_have_equal_numbers, APART, LIKELY, "equal numbers alone do not make pairs"),
    GuessRule(always, APART, SURE, "nothing speaks for pairing them"),
)


def may_be_absent(files: Sequence[SourceFile], lacking: Sequence[str] = (), present: Iterable[str] = ()) -> bool:
    """Whether it is normal for samples to lack a file of this family, so that its field should be optional.

    ``lacking`` and ``present`` have the paths of the samples without and with such a file. A picture without objects
    has no file of boxes, and masks are often not published for a test set or for faultless parts.
    """
    if files[0].contents.format == NOTE and files[0].contents.variables[0].data.elements:
        return True
    without, with_partners = ({name.rpartition("/")[0] for name in names} for names in (lacking, present))
    by_design = all(words.is_held_out(folder) or words.names_faultless(folder.rpartition("/")[2]) for folder in without)
    return bool(without) and by_design and without.isdisjoint(with_partners) and are_media(files)


def find_families(files: Sequence[SourceFile]) -> list[FileFamilies]:
    """Return the ways in which the files could be fields of the same samples, the likeliest first."""
    paths = [levels_of(file.source.name) for file in files]
    found: dict[Hashable, FileFamilies] = {}
    for level in [*range(min(map(len, paths)) - 1), -1]:
        texts = {path[level] for path in paths}
        for word_of in chain(_words_in(texts, is_folder=level >= 0), _kinds_of_scans_in(texts, files)):
            grouped: dict[str, list[SourceFile]] = {}
            for file, path in zip(files, paths):
                grouped.setdefault(word_of[path[level]], []).append(file)
            kept = {
                word: grouped[word]
                for word in sorted(grouped, key=words.names_a_target)
                if not _is_stray(word, grouped)
            }
            families = FileFamilies(kept, level)
            found.setdefault((_division(grouped), frozenset(grouped)), families)
    several = (families for families in found.values() if len(families.files) > 1)
    best_named: dict[Hashable, FileFamilies] = {}
    for families in sorted((each for each in several if each.rule[1:3] != (APART, SURE)), key=_likeliest_first):
        best_named.setdefault(_division(families.files), families)
    dated = _by_contents(files, best_named)
    return [dated] if dated else list(best_named.values())


def _by_contents(files: Sequence[SourceFile], by_names: Mapping[Hashable, FileFamilies]) -> FileFamilies | None:
    """Divide dated files by the quantities that they hold, if their names do not give the right division.

    That happens when names differ only in numbers, as u10 and u100 do, when a single year shows no pattern, or when
    daily files lie beside monthly ones.
    """
    if not (grouped := by_quantities(files)):
        return None
    named = by_names.get(_division(grouped))
    has_splits = any(re.search(SPLIT_WORD, file.source.name) for file in files)
    is_paired = named and named.rule.answer == PAIRED and (named.overlap >= _MOST_PAIRED or not named.share_a_period)
    if named and is_paired and (has_splits or not named.lone_files):
        return named if named is not next(iter(by_names.values())) else None
    families = named or FileFamilies(grouped, -1)  # the order of the families is that of the fields
    families = replace(families, spelt=tuple(map(dated_pattern, families.files.values())))
    return families if all(families.spelt) and families.rule[1:3] == (PAIRED, SURE) and families.match else None


def _likeliest_first(f: FileFamilies) -> tuple[float, ...]:
    support = f.rule.confidence if f.rule.answer == PAIRED else 0
    distinct = sum(len(own) == 1 and f.kinds.count(own) == 1 for own in f.kinds) / len(f.kinds)
    # Prefer whole words, so that a volume's field is called t1c, and not c.
    are_whole_words = (word in re.split(r"[\W_]", own[0].source.name) for word, own in f.files.items())
    is_garbled = f.of_volumes and not all(are_whole_words)
    return not f.match, -support, -f.overlap, -distinct, len(f.files), "" in f.files, is_garbled


def _division(grouped: Mapping[str, list[SourceFile]]) -> Hashable:
    """Return a key that is equal for two divisions into the same sets of files, whatever their words."""
    return frozenset((files[0].source.name, len(files)) for files in grouped.values())


def _is_stray(word: str, grouped: Mapping[str, list[SourceFile]]) -> bool:
    """Whether a word has only one file, which lies beside the families and is none itself, as mean.npy does."""
    if len(grouped[word]) > 1 or len(grouped) < 3 or words.is_surely_a_label(word):
        return False
    sizes = [sum(file.source.size for file in files) for files in grouped.values()]
    others_are_several = sum(len(files) > 1 for files in grouped.values()) >= 2
    small = grouped[word][0].source.size < _STRAY_SHARE * max(sizes)
    return words.describes_features(word) or (others_are_several and small)


def _without_numbers(text: str) -> str:
    return "_".join(filter(None, _SEPARATORS.split(_NUMBER_OR_SPLIT.sub(" ", text))))


def _known_word(text: str) -> str:
    """Return the word for a target in a name. This divides abc from abc_mask, where only some files have a word."""
    known = [word for word in _SEPARATORS.split(text) if words.names_a_target(word)]
    return _without_numbers(known[-1]) if known else ""


def _word_at(place: int, numbers_count: bool, text: str) -> str:
    parts = _SEPARATORS.split(text if numbers_count else _without_numbers(text))
    return parts[place] if place < len(parts) else ""


_WORD_FINDERS: list[Callable[[str], str]] = [
    _without_numbers,
    _known_word,
    *(partial(_word_at, place, False) for place in (0, -1, 1)),
    *(partial(_word_at, place, True) for place in (0, -1)),  # as in t1 and t2
]


def _words_in(texts: set[str], is_folder: bool) -> Iterator[dict[str, str]]:
    """Yield each way to give every text a word, such that there are a few distinct words beyond numbers and splits."""
    for word_of in [] if words.only_numbers_differ(texts) else _WORD_FINDERS:
        if word_of is _known_word and is_folder:
            continue  # it would make one family of all the other classes
        found, distinct = {}, set()
        for text in texts:
            found[text] = word_of(without_archive_ending(text))
            distinct.add(found[text])
            if len(distinct) > _MOST_FAMILIES:
                break
        else:
            count_samples = sum(map(str.isdigit, distinct)) > _MOST_NUMBERED_FAMILIES
            if len(set(map(_without_numbers, distinct))) > 1 and not count_samples:
                yield found


def _kinds_of_scans_in(texts: set[str], files: Sequence[SourceFile]) -> Iterator[dict[str, str]]:
    """Divide volumes by their kind of scan. ``_words_in`` misses T1w and T2w, which differ only in a number."""
    if are_volumes(files) and all(map(kind_of_scan, texts)):
        yield {text: kind_of_scan(text) for text in texts}
