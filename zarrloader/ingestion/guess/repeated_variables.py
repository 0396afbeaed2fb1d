"""Recognises files that have a group or a key for each sample, episode or class, as in ``data/demo_7/actions``.

Such variables should be rows of one field, and not a field each. Every variable's name starts as a "template" of its
own. If some templates differ only in one number or word, their "key", the table ``REPEATED_VARIABLES`` decides whether
the key runs over rows. If so, the key becomes a placeholder and the templates merge, here to
``data/demo_{episode}/actions``. That is repeated until nothing more merges. ``arrangements`` calls ``find_repeats``.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from itertools import combinations
from typing import NamedTuple

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.guess import words
from zarrloader.ingestion.guess.proposal import Omission, Proposal, field_name
from zarrloader.ingestion.guess.rules import LIKELY, SURE, GuessRule, always, decide
from zarrloader.ingestion.patterns import LABEL, SPLIT, SPLIT_WORD, escape, outline
from zarrloader.ingestion.plan.interpretation import Reason
from zarrloader.sources.dense import RecordMember
from zarrloader.sources.protocol import Variable
from zarrloader.text import TRAINING_NAMES, listing, natural_key

ROWS, FIELDS = "rows of one field", "a field each"
#: In a template, each placeholder is one private-use character, a "mark", so that it cannot clash with a name.
_FIRST_MARK = 0xE000
_MARKS = "\ue000-\ue00f"
#: A template begins with another such character and a slash. That character says which family of files it is from.
_FIRST_FAMILY = 0xE010
_MOST_PLACEHOLDERS = 4
#: Alternatives are made by overruling the first few answers that are only likely.
_MOST_DOUBTS = 3
#: From these numbers on, like groups or arrays are rows. Two groups may be two cameras, and three arrays three views.
_MANY_GROUPS, _MANY_ARRAYS = 3, 4
#: From this number on, names of one type are rows, since a table seldom has so many such columns and nothing else.
_MANY_NAMES = 50


class _KeyKind(Enum):
    """The parts of a name that could be a key, in the order in which they are tried."""

    SPLIT = re.compile(SPLIT_WORD)
    NUMBER = re.compile("[0-9]+")
    LEVEL = re.compile("(?<![^/.])[^/.\ue000-\ue0ff]+(?![^/.])")
    WORD = re.compile(r"[^\W\d_]+")


#: The variables that one template stands for, by the values of its placeholders.
_Leaves = dict[tuple[str, ...], Variable]


class _TemplateMerge(NamedTuple):
    """A template with a new placeholder, and the templates that it would replace, by their keys."""

    template: str
    members: dict[str, str]


class RepeatedVariables(NamedTuple):
    """One answer to which variables repeat."""

    #: For each family of files, the variable patterns by field name. They are empty if nothing repeats.
    fields: list[dict[str, str]]
    placeholders: tuple[str, ...]
    #: The description, the reasons and the omissions. The caller adds the fields, once it has patterns for the files.
    proposal: Proposal


def find_repeats(families: Sequence[Sequence[SourceFile]]) -> Iterator[RepeatedVariables]:
    """Yield the rules' answer first, and then the results of overruling one or two answers that were only likely.

    All the families get the same placeholders, so that their variables can pair.
    """
    variables = [_plain_variables(files) for files in families]
    likeliest = _TemplateMerger(variables, ())
    # overruling one may raise one more
    doubts = range(min(likeliest.doubts + 1, _MOST_DOUBTS) if likeliest.doubts else 0)
    seen = []
    for overruled in [(), *combinations(doubts, 1), *combinations(doubts, 2)]:
        repeats = (_TemplateMerger(variables, overruled) if overruled else likeliest).result()
        if repeats.fields not in seen:
            seen.append(repeats.fields)
            yield repeats


def _plain_variables(files: Sequence[SourceFile]) -> list[Variable]:
    """Return one variable for each distinct name. The list is empty if the format says what its variables mean."""
    found: dict[str, Variable] = {}
    if all(len(file.contents.variables) < 2 for file in files):
        return []
    for _, contents in files:
        if contents.format == "npy" or contents.format.startswith("netcdf"):
            return []
        for variable in contents.variables:
            if variable.name not in found:
                if variable.role != "plain" or variable.axis is not None or isinstance(variable.data, RecordMember):
                    return []
                found[variable.name] = variable
    return list(found.values())


def _size(leaves: _Leaves) -> int:
    return sum(math.prod(variable.data.shape) for variable in leaves.values())


def _is_scalar(leaves: _Leaves) -> bool:
    return all(math.prod(variable.data.shape) == 1 for variable in leaves.values())


def _from_level_of(mark: str, template: str) -> str:
    return template[template.rfind("/", 0, template.index(mark)) :]


def _without_overlap(merges: list[_TemplateMerge]) -> list[_TemplateMerge]:
    """Keep only the first merge that each template is in. A name with two split words is in two."""
    used: set[str] = set()
    kept = []
    for merge in merges:
        if used.isdisjoint(merge.members.values()):
            used.update(merge.members.values())
            kept.append(merge)
    return kept


class _TemplateMerger:
    """Merges templates for as long as the rules say that keys are rows.

    ``overruled`` has the positions, among the answers that are only likely, of those that are to be reversed.
    """

    def __init__(self, families: Sequence[list[Variable]], overruled: Collection[int]) -> None:
        self._families = len(families)
        self._templates: dict[str, _Leaves] = {
            f"{chr(_FIRST_FAMILY + number)}/{variable.name}": {(): variable}
            for number, variables in enumerate(families)
            for variable in variables
        }
        self._overruled = overruled
        self._rejected: set[frozenset[str]] = set()
        #: The names of the placeholders so far.
        self.names: list[str] = []
        #: For each placeholder, a few of its values, for the description.
        self._examples: list[str] = []
        self._reasons: list[Reason] = []
        #: How many answers so far were only likely.
        self.doubts = 0
        while len(self.names) < _MOST_PLACEHOLDERS and self._merge_once():
            pass

    def _merge_once(self) -> bool:
        """Add one placeholder, for the first set of merges whose keys are rows. Return whether there was such a set."""
        for kind in _KeyKind:
            for merges in self._candidates(kind):
                keys = frozenset(merges[0].members)
                if keys in self._rejected or (
                    kind in (_KeyKind.LEVEL, _KeyKind.WORD) and words.only_numbers_differ(keys)
                ):
                    continue
                facts = _SiblingFacts(kind, merges, self._templates)
                rule = decide(REPEATED_VARIABLES, facts)
                self.doubts += rule.confidence is LIKELY
                is_overruled = rule.confidence is LIKELY and self.doubts - 1 in self._overruled
                examples = listing(sorted({key for merge in merges for key in merge.members}, key=natural_key), 3)
                if rule.answer == ROWS or rule.confidence is LIKELY:
                    self._reasons.append(rule.about(f"the variables named with {examples}"))
                if (rule.answer == ROWS) != is_overruled:
                    self._apply(merges)
                    self.names.append(field_name(facts.placeholder(), self.names))
                    self._examples.append(examples)
                    return True
                self._rejected.add(keys)
        return False

    def _candidates(self, kind: _KeyKind) -> Iterator[list[_TemplateMerge]]:
        """Yield the sets of merges that would share one placeholder, starting with the set that has the most data."""
        mark = chr(_FIRST_MARK + len(self.names))
        members: dict[str, dict[str, str]] = {}
        for template in self._templates:
            for found in kind.value.finditer(template):
                members.setdefault(template[: found.start()] + mark + template[found.end() :], {})[found[0]] = template
        if kind is _KeyKind.SPLIT:  # each split may have names of its own below it
            splits = {word.lower() for own in members.values() for word in own}
            # std_dev and p_val are no splits.
            believable = splits & TRAINING_NAMES or any(len(own) > 1 for own in members.values())
            if not self.names and len(splits) > 1 and believable:
                yield _without_overlap([_TemplateMerge(*item) for item in members.items()])
            return
        several = [_TemplateMerge(*item) for item in members.items() if len(item[1]) > 1]
        several.sort(key=lambda merge: -sum(_size(self._templates[member]) for member in merge.members.values()))
        tried: set[frozenset[str]] = set()
        for lead in several:
            if (keys := frozenset(lead.members)) in tried:
                continue
            tried.add(keys)
            before = lead.template.partition(mark)[0]
            ending = _from_level_of(mark, lead.template)
            merges, used = [lead], set(lead.members.values())
            for template, own in members.items():
                # A template that lacks some keys is merged too, so that an error can name what it lacks.
                same_place = before[2:] != "" and template.startswith(before + mark)
                same_keys = len(own) > 1 and 2 * len(own.keys() & keys) >= len(own.keys() | keys)
                # In cat/1 and dog/2 the numbers count the same thing, though the two have no number in common.
                same_ending = kind is _KeyKind.NUMBER and _from_level_of(mark, template) == ending
                if (same_keys or same_ending or (same_place and own.keys() <= keys)) and used.isdisjoint(own.values()):
                    merges.append(_TemplateMerge(template, own))
                    used.update(own.values())
            yield merges

    def _apply(self, merges: list[_TemplateMerge]) -> None:
        for template, members in merges:
            self._templates[template] = {
                (*inner, key): variable
                for key, member in members.items()
                for inner, variable in self._templates.pop(member).items()
            }

    def result(self) -> RepeatedVariables:
        """Turn the merged templates into fields. Templates that most samples lack become omissions."""
        families: list[dict[str, str]] = [{} for _ in range(self._families)]
        if not self.names:
            return RepeatedVariables(
                families, (), Proposal(reasons=tuple(self._reasons), overruled=len(self._overruled))
            )
        templates = self._templates
        marks = {template: set(re.findall(f"[{_MARKS}]", template)) for template in templates}
        lead = max(templates, key=lambda template: (len(marks[template]), _size(templates[template])))
        taken, omissions = [], []
        for template, leaves in templates.items():
            in_most_groups = marks[template] == marks[lead] and 2 * len(leaves) >= len(templates[lead])
            shared_value = bool(marks[template]) and marks[template] < marks[lead] and _is_scalar(leaves)
            is_label = words.is_surely_a_label(self._plain_name(template))
            if in_most_groups or shared_value or (is_label and marks[template] == marks[lead]):
                taken.append(template)
            else:
                nbytes = _size(leaves) * next(iter(leaves.values())).data.dtype.itemsize
                omissions.append(Omission(self._pattern(template), nbytes, is_label, self._pattern(template)))

        leaves_of = [self._plain_name(template) for template in taken]
        for template, leaf in zip(taken, leaves_of):
            fields = families[ord(template[0]) - _FIRST_FAMILY]
            whole = re.sub(f"[^/.]*[{_MARKS}][^/.]*", "", template[2:])
            namesakes = [other for other, name in zip(taken, leaves_of) if name == leaf and other[0] == template[0]]
            fields[field_name(leaf if len(namesakes) == 1 else whole, fields)] = template
        # A placeholder is renamed if a field has its name.
        in_use = [name for fields in families for name in fields]
        self.names = [field_name("key", [*in_use, *self.names]) if name in in_use else name for name in self.names]
        used = [ord(mark) - _FIRST_MARK for mark in sorted(marks[lead])]
        described = [f"{{{self.names[number]}}} for {self._examples[number]}" for number in used]
        description = f"variables that repeat in a file as rows ({'; '.join(described)})"
        patterns = [{name: self._pattern(template) for name, template in fields.items()} for fields in families]
        proposal = Proposal((description,), {}, None, tuple(omissions), tuple(self._reasons), (), len(self._overruled))
        return RepeatedVariables(patterns, tuple(self.names[number] for number in used), proposal)

    def _pattern(self, template: str) -> str:
        return re.sub(f"[{_MARKS}]", lambda mark: f"{{{self.names[ord(mark[0]) - _FIRST_MARK]}}}", escape(template[2:]))

    @staticmethod
    def _plain_name(template: str) -> str:
        """Return a template's field name: its last level that is more than a counter such as
        demo_7. The default is x.
        """
        for level in reversed(re.split("[/.]", template[2:])):
            name = field_name(re.sub(f"[{_MARKS}]", "", level), (), fallback="")
            only_counts = name != level and (
                name in ("arr", "s") or words.names_samples(name) or words.names_batches(name)
            )
            if name and not only_counts:
                return name
        return "x"


class _SiblingFacts:
    """What the rules know about one set of merges. The first merge holds the most data."""

    def __init__(self, kind: _KeyKind, merges: list[_TemplateMerge], templates: Mapping[str, _Leaves]) -> None:
        self.kind, self.numbered, self.keys = kind, kind is _KeyKind.NUMBER, list(merges[0].members)
        self.fields = [[templates[member] for member in merge.members.values()] for merge in merges]
        merged = {member for merge in merges for member in merge.members.values()}
        #: The templates of arrays that these merges do not touch.
        self.outside = [leaves for name, leaves in templates.items() if name not in merged and not _is_scalar(leaves)]
        self.has_label = any(words.is_surely_a_label(re.sub(f"[{_MARKS}]", "", merge.template)) for merge in merges)

        before, _, after = merges[0].template.partition(max(re.findall(f"[{_MARKS}]", merges[0].template)))
        #: The text before the key in its level, such as demo_.
        self.prefix = re.split("[/.]", before)[-1]
        #: Whether the keys name groups, with variables inside, and not the variables themselves.
        self.are_groups = bool(re.search("[/.]", after))
        self.have_keys_below = bool(re.search(f"[{_MARKS}]", after))
        self.arrays = [variable.data for leaves in self.fields[0] for variable in leaves.values()]
        self.are_matrices = sum(length > 1 for length in self.arrays[0].shape) > 1
        lengths = [{key: variable.data.shape[:1] for key, variable in each.items()} for each in self.fields[0]]
        #: Whether the first merge's arrays differ in length from key to key.
        self.uneven = any(own != lengths[0] for own in lengths)
        #: For each merge, whether all its variables are single values.
        self.scalars = [all(map(_is_scalar, field)) for field in self.fields]

    def placeholder(self) -> str:
        """Choose the name of the placeholder, which becomes a field."""
        if self.kind is _KeyKind.SPLIT:
            return SPLIT
        if self.numbered:
            if words.words_in(self.prefix) & {"class", "label"}:
                return LABEL
            if words.names_episodes(self.prefix):
                return "episode"
            lengths_differ = len({array.shape[:1] for array in self.arrays}) > 1
            return "part" if words.names_batches(self.prefix) or lengths_differ else "id"
        are_ids = (
            any(self.scalars) or len(self.keys) >= _MANY_NAMES or len(set(map(outline, self.keys))) < len(self.keys)
        )
        if are_ids and not self.have_keys_below and not self.uneven:
            return "id"
        return "group" if self.has_label else LABEL


def _are_unlike(s: _SiblingFacts) -> bool:
    return len({(len(array.shape), array.dtype.kind) for array in s.arrays}) > 1


def _are_minor(s: _SiblingFacts) -> bool:
    return all(s.scalars) or any(_size(leaves) > sum(map(_size, s.fields[0])) for leaves in s.outside)


def _are_columns(s: _SiblingFacts) -> bool:
    """Whether another array is as long as each of these, as labels are beside the columns f0, f1 and so on."""
    ends = {length for length in (*s.arrays[0].shape[:1], *s.arrays[0].shape[-1:]) if length > 1}
    others = (variable.data.shape for leaves in s.outside for variable in leaves.values())
    return not s.uneven and any(ends & {*shape[:1], *shape[-1:]} for shape in others)


def _are_named_as_rows(s: _SiblingFacts) -> bool:
    return s.numbered and (words.names_batches(s.prefix) or words.names_samples(s.prefix))


def _are_numbered_with_a_value(s: _SiblingFacts) -> bool:
    return s.numbered and any(s.scalars) and (s.are_groups or not s.outside)


def _are_many_and_numbered(s: _SiblingFacts) -> bool:
    are_groups = s.are_groups or (len(s.fields) > 1 and s.are_matrices) or not s.prefix
    are_arrays = s.are_matrices or s.prefix == "arr_"
    return s.numbered and ((are_groups and len(s.keys) >= _MANY_GROUPS) or (are_arrays and len(s.keys) >= _MANY_ARRAYS))


def _are_named_as_fields(s: _SiblingFacts) -> bool:
    some = any(words.names_a_target(key) or words.describes_features(key) for key in s.keys)
    return len(s.keys) < _MANY_NAMES and (some or all(map(words.names_an_input, s.keys)))


def _are_names_of_rows(s: _SiblingFacts) -> bool:
    are_tables = s.uneven and (s.are_groups or s.are_matrices) and not any(map(words.names_an_input, s.keys))
    one_type = len({array.dtype for array in s.arrays}) == 1
    return one_type and not s.outside and (s.have_keys_below or len(s.keys) >= _MANY_NAMES or are_tables)


REPEATED_VARIABLES: tuple[GuessRule[_SiblingFacts], ...] = (
    GuessRule(lambda s: s.kind is _KeyKind.SPLIT, ROWS, SURE, "they are named as splits"),
    GuessRule(_are_unlike, FIELDS, SURE, "they differ in axes or type"),
    GuessRule(_are_minor, FIELDS, SURE, "they are single values, or smaller than another variable"),
    GuessRule(_are_columns, FIELDS, SURE, "another variable has an entry for each of their rows"),
    GuessRule(_are_named_as_rows, ROWS, SURE, "they are named as samples or parts"),
    GuessRule(_are_numbered_with_a_value, ROWS, SURE, "each number has a single value beside its arrays"),
    GuessRule(lambda s: len({array.shape[1:] for array in s.arrays}) > 1, FIELDS, SURE, "their rows differ in shape"),
    GuessRule(
        lambda s: s.numbered and s.uneven and (s.are_groups or not s.outside), ROWS, SURE, "they differ in length"
    ),
    GuessRule(lambda s: not s.uneven and _are_many_and_numbered(s), ROWS, LIKELY, "they are many, and alike"),
    GuessRule(lambda s: s.numbered, FIELDS, LIKELY, "they may be views or columns"),
    # The rest are for names that differ in a word.
    GuessRule(_are_named_as_fields, FIELDS, SURE, "they are named as inputs, targets or statistics"),
    GuessRule(lambda s: any(s.scalars), ROWS, SURE, "each name has a single value beside its arrays"),
    GuessRule(_are_names_of_rows, ROWS, LIKELY, "they have one type, and are many or differ in length"),
    GuessRule(always, FIELDS, LIKELY, "names usually stand for fields"),
)
