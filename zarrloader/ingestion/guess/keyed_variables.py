"""A group or a key for each sample, episode or class inside a file, as in ``data/demo_7/actions``.

Every variable starts as a template of its own. Where templates differ only in one number or word, and that
runs over rows and not over fields, it becomes a placeholder and they merge.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.guess.proposal import Omission, field_name
from zarrloader.ingestion.guess.words import (
    describes_features,
    is_surely_a_label,
    names_a_target,
    names_an_input,
    names_batches,
    names_samples,
    words_in,
)
from zarrloader.ingestion.patterns import SPLIT_WORD, escape, outline
from zarrloader.ingestion.plan.reading import LABEL, SPLIT
from zarrloader.sources.dense import Member
from zarrloader.sources.protocol import Variable
from zarrloader.text import TRAINING_NAMES, listing, natural_key

#: In a template, each placeholder is one character from here on, which no name holds.
_FIRST_MARK = 0xE000
_MARKS = "\ue000-\ue00f"
#: A template begins with one of these and a slash, which says in which family of files it is.
_FIRST_FAMILY = 0xE010
_MOST_PLACEHOLDERS = 4
#: Two like groups may be two cameras, and three like arrays three views. More are rows.
_MANY_GROUPS, _MANY_ARRAYS = 3, 4
#: A table seldom has so many columns of one type and nothing else.
_MANY_NAMES = 50


class _Kind(Enum):
    """What a placeholder would stand for, in the order in which they are tried."""

    SPLIT = re.compile(SPLIT_WORD)
    NUMBER = re.compile("[0-9]+")
    LEVEL = re.compile("(?<![^/.])[^/.\ue000-\ue0ff]+(?![^/.])")
    WORD = re.compile(r"[^\W\d_]+")


class _Verdict(Enum):
    ROWS = auto()
    LIKELY_ROWS = auto()
    LIKELY_FIELDS = auto()
    FIELDS = auto()


#: A template's variables, by the values of its placeholders.
_Leaves = dict[tuple[str, ...], Variable]


class _Merge(NamedTuple):
    """Templates that would become one, by the text in which they differ."""

    template: str
    members: dict[str, str]


@dataclass(frozen=True)
class KeyedVariables:
    #: For each family of files, field names and variable patterns. Empty where each variable is a field of its own.
    fields: list[dict[str, str]]
    placeholders: tuple[str, ...]
    description: str
    omissions: tuple[Omission, ...]
    #: How many of the decisions could have gone the other way.
    doubts: int


def find_keyed_variables(families: Sequence[Sequence[SourceFile]], overruled: Collection[int] = ()) -> KeyedVariables:
    """Families of files share their placeholders. ``overruled`` numbers the doubts to settle the other way."""
    merger = _Merger([_plain_variables(files) for files in families], overruled)
    while len(merger.names) < _MOST_PLACEHOLDERS and merger.merge_once():
        pass
    return merger.result() if merger.names else KeyedVariables([{} for _ in families], (), "", (), merger.doubts)


def _plain_variables(files: Sequence[SourceFile]) -> list[Variable]:
    """Each name once. None where the format itself says what its variables are."""
    found: dict[str, Variable] = {}
    if all(len(file.contents.variables) < 2 for file in files):
        return []
    for _, contents in files:
        if contents.format == "npy" or contents.format.startswith("netcdf"):
            return []
        for variable in contents.variables:
            if variable.name not in found:
                if variable.role != "plain" or variable.axis is not None or isinstance(variable.data, Member):
                    return []
                found[variable.name] = variable
    return list(found.values())


def _size(leaves: _Leaves) -> int:
    return sum(math.prod(variable.data.shape) for variable in leaves.values())


def _is_scalar(leaves: _Leaves) -> bool:
    return all(math.prod(variable.data.shape) == 1 for variable in leaves.values())


def _long_axes(variable: Variable) -> int:
    return sum(length > 1 for length in variable.data.shape)


def _from_level_of(mark: str, template: str) -> str:
    return template[template.rfind("/", 0, template.index(mark)) :]


def _without_overlap(merges: list[_Merge]) -> list[_Merge]:
    """A name with two split words is in two merges, of which the first counts."""
    used: set[str] = set()
    kept = []
    for merge in merges:
        if used.isdisjoint(merge.members.values()):
            used.update(merge.members.values())
            kept.append(merge)
    return kept


class _Merger:
    def __init__(self, families: Sequence[list[Variable]], overruled: Collection[int]) -> None:
        self._families = len(families)
        self._templates: dict[str, _Leaves] = {
            f"{chr(_FIRST_FAMILY + number)}/{variable.name}": {(): variable}
            for number, variables in enumerate(families)
            for variable in variables
        }
        self._overruled = overruled
        self._rejected: set[frozenset[str]] = set()
        #: The placeholders so far, and a few values of the last one.
        self.names: list[str] = []
        self._examples: list[str] = []
        self.doubts = 0

    def merge_once(self) -> bool:
        for kind in _Kind:
            for merges in self._candidates(kind):
                keys = frozenset(merges[0].members)
                mere_numbers = kind in (_Kind.LEVEL, _Kind.WORD) and len(set(map(outline, keys))) == 1
                if keys in self._rejected or mere_numbers:
                    continue
                if self._decide(_Evidence(kind, merges, self._templates).verdict()):
                    self._apply(kind, merges)
                    return True
                self._rejected.add(keys)
        return False

    def _candidates(self, kind: _Kind) -> Iterator[list[_Merge]]:
        """Sets of merges that share their keys, the one with the most data first."""
        mark = chr(_FIRST_MARK + len(self.names))
        members: dict[str, dict[str, str]] = {}
        for template in self._templates:
            for found in kind.value.finditer(template):
                members.setdefault(template[: found.start()] + mark + template[found.end() :], {})[found[0]] = template
        if kind is _Kind.SPLIT:  # each split may have names of its own below it
            words = {word.lower() for own in members.values() for word in own}
            # std_dev and p_val are no splits.
            believable = words & TRAINING_NAMES or any(len(own) > 1 for own in members.values())
            if not self.names and len(words) > 1 and believable:
                yield _without_overlap([_Merge(*item) for item in members.items()])
            return
        several = [_Merge(*item) for item in members.items() if len(item[1]) > 1]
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
                # One that lacks keys comes along too, so that what it lacks is named.
                same_place = before[2:] != "" and template.startswith(before + mark)
                same_keys = len(own) > 1 and 2 * len(own.keys() & keys) >= len(own.keys() | keys)
                # cat/1 and dog/2 count the same thing, with other numbers.
                same_ending = kind is _Kind.NUMBER and _from_level_of(mark, template) == ending
                if (same_keys or same_ending or (same_place and own.keys() <= keys)) and used.isdisjoint(own.values()):
                    merges.append(_Merge(template, own))
                    used.update(own.values())
            yield merges

    def _decide(self, verdict: _Verdict) -> bool:
        rows = verdict in (_Verdict.ROWS, _Verdict.LIKELY_ROWS)
        if verdict in (_Verdict.LIKELY_ROWS, _Verdict.LIKELY_FIELDS):
            self.doubts += 1
            if self.doubts - 1 in self._overruled:
                return not rows
        return rows

    def _apply(self, kind: _Kind, merges: list[_Merge]) -> None:
        name = _Evidence(kind, merges, self._templates).placeholder()
        for template, members in merges:
            self._templates[template] = {
                (*inner, key): variable
                for key, member in members.items()
                for inner, variable in self._templates.pop(member).items()
            }
        self.names.append(field_name(name, self.names))
        self._examples.append(listing(sorted({key for merge in merges for key in merge.members}, key=natural_key), 3))

    def result(self) -> KeyedVariables:
        templates = self._templates
        marks = {template: set(re.findall(f"[{_MARKS}]", template)) for template in templates}
        lead = max(templates, key=lambda template: (len(marks[template]), _size(templates[template])))
        taken, omissions = [], []
        for template, leaves in templates.items():
            in_most_groups = marks[template] == marks[lead] and 2 * len(leaves) >= len(templates[lead])
            shared_value = bool(marks[template]) and marks[template] < marks[lead] and _is_scalar(leaves)
            is_label = is_surely_a_label(self._plain_name(template))
            if in_most_groups or shared_value or (is_label and marks[template] == marks[lead]):
                taken.append(template)
            else:
                nbytes = _size(leaves) * next(iter(leaves.values())).data.dtype.itemsize
                omissions.append(Omission(self._pattern(template), nbytes, is_label, self._pattern(template)))

        leaves_of = [self._plain_name(template) for template in taken]
        families: list[dict[str, str]] = [{} for _ in range(self._families)]
        for template, leaf in zip(taken, leaves_of):
            fields = families[ord(template[0]) - _FIRST_FAMILY]
            whole = re.sub(f"[^/.]*[{_MARKS}][^/.]*", "", template[2:])
            namesakes = [other for other, name in zip(taken, leaves_of) if name == leaf and other[0] == template[0]]
            fields[field_name(leaf if len(namesakes) == 1 else whole, fields)] = template
        # A placeholder gives way to a variable of its name.
        in_use = [name for fields in families for name in fields]
        self.names = [field_name("key", [*in_use, *self.names]) if name in in_use else name for name in self.names]
        used = [ord(mark) - _FIRST_MARK for mark in sorted(marks[lead])]
        described = [f"{{{self.names[number]}}} for {self._examples[number]}" for number in used]
        description = f"variables that repeat in a file as rows ({'; '.join(described)})"
        patterns = [{name: self._pattern(template) for name, template in fields.items()} for fields in families]
        return KeyedVariables(
            patterns, tuple(self.names[number] for number in used), description, tuple(omissions), self.doubts
        )

    def _pattern(self, template: str) -> str:
        return re.sub(f"[{_MARKS}]", lambda mark: f"{{{self.names[ord(mark[0]) - _FIRST_MARK]}}}", escape(template[2:]))

    @staticmethod
    def _plain_name(template: str) -> str:
        """The last level that says more than that it is numbered."""
        for level in reversed(re.split("[/.]", template[2:])):
            name = field_name(re.sub(f"[{_MARKS}]", "", level), (), fallback="")
            only_counts = name != level and (name in ("arr", "s") or names_samples(name) or names_batches(name))
            if name and not only_counts:
                return name
        return "x"


class _Evidence:
    """What speaks for some merges, of which the first holds the most data."""

    def __init__(self, kind: _Kind, merges: list[_Merge], templates: Mapping[str, _Leaves]) -> None:
        self._kind = kind
        self._keys = list(merges[0].members)
        self._families = [[templates[member] for member in merge.members.values()] for merge in merges]
        merged = {member for merge in merges for member in merge.members.values()}
        others = {template: leaves for template, leaves in templates.items() if template not in merged}
        self._outside = [leaves for leaves in others.values() if not _is_scalar(leaves)]
        self._has_label = any(is_surely_a_label(re.sub(f"[{_MARKS}]", "", merge.template)) for merge in merges)

        template = merges[0].template
        mark = max(re.findall(f"[{_MARKS}]", template))
        self._before, _, after = template.partition(mark)
        self._is_group = bool(re.search("[/.]", after))
        self._has_keys_below = bool(re.search(f"[{_MARKS}]", after))
        self._lead = [variable for leaves in self._families[0] for variable in leaves.values()]
        lengths = [{key: variable.data.shape[:1] for key, variable in each.items()} for each in self._families[0]]
        self._uneven = any(own != lengths[0] for own in lengths)
        self._lengths_differ = len({variable.data.shape[:1] for variable in self._lead}) > 1
        scalars = [all(map(_is_scalar, family)) for family in self._families]
        self._has_scalar = any(scalars) and not all(scalars)
        self._only_scalars = all(scalars)

    def verdict(self) -> _Verdict:
        if self._kind is _Kind.SPLIT:
            return _Verdict.ROWS
        alike = len({(len(variable.data.shape), variable.data.dtype.kind) for variable in self._lead}) == 1
        outweighed = any(_size(leaves) > sum(map(_size, self._families[0])) for leaves in self._outside)
        if not alike or outweighed or self._only_scalars:
            return _Verdict.FIELDS
        if not self._uneven and self._has_a_row_companion():
            return _Verdict.FIELDS
        return self._on_numbers() if self._kind is _Kind.NUMBER else self._on_words()

    def _has_a_row_companion(self) -> bool:
        """Whether another variable has an entry for each row of these, as labels do beside the columns f0, f1..."""
        first = self._lead[0].data.shape
        lengths = {length for length in (*first[:1], *first[-1:]) if length > 1}
        return any(lengths & {*v.data.shape[:1], *v.data.shape[-1:]} for each in self._outside for v in each.values())

    def _same_samples(self) -> bool:
        return len({variable.data.shape[1:] for variable in self._lead}) == 1

    def _on_numbers(self) -> _Verdict:
        count, word = len(self._keys), re.split("[/.]", self._before)[-1]
        if names_batches(word) or names_samples(word):
            return _Verdict.ROWS
        if self._has_scalar and (self._is_group or not self._outside):
            return _Verdict.ROWS
        if not self._same_samples():
            return _Verdict.FIELDS  # such as the views X1 and X2
        if self._uneven:
            return _Verdict.LIKELY_FIELDS if self._outside and not self._is_group else _Verdict.ROWS
        several_fields = len(self._families) > 1 and _long_axes(self._lead[0]) > 1
        if (self._is_group or several_fields or not word) and count >= _MANY_GROUPS:
            return _Verdict.LIKELY_ROWS
        if (_long_axes(self._lead[0]) > 1 or word == "arr_") and count >= _MANY_ARRAYS:
            return _Verdict.LIKELY_ROWS
        return _Verdict.LIKELY_FIELDS

    def _on_words(self) -> _Verdict:
        keys = self._keys
        said_to_be_fields = any(map(names_a_target, keys)) or all(map(names_an_input, keys))
        about_features = any(map(describes_features, keys))
        if not self._same_samples() or (len(keys) < _MANY_NAMES and (said_to_be_fields or about_features)):
            return _Verdict.FIELDS
        if self._has_scalar:
            return _Verdict.ROWS
        if self._outside:
            return _Verdict.LIKELY_FIELDS
        one_type = len({variable.data.dtype for variable in self._lead}) == 1
        tables = self._is_group or _long_axes(self._lead[0]) > 1
        if one_type and (self._has_keys_below or len(keys) >= _MANY_NAMES):
            return _Verdict.LIKELY_ROWS
        if one_type and self._uneven and tables and not any(map(names_an_input, keys)):
            return _Verdict.LIKELY_ROWS
        return _Verdict.LIKELY_FIELDS

    def placeholder(self) -> str:
        word = re.split("[/.]", self._before)[-1]
        if self._kind is _Kind.SPLIT:
            return SPLIT
        if self._kind is _Kind.NUMBER:
            if words_in(word) & {"class", "label"}:
                return LABEL
            if words_in(word) & {"episode", "ep", "demo", "traj", "trajectory", "rollout"}:
                return "episode"
            return "part" if names_batches(word) or self._lengths_differ else "id"
        numbered = len(set(map(outline, self._keys))) < len(self._keys)
        names_samples_itself = self._has_scalar or len(self._keys) >= _MANY_NAMES or numbered
        if names_samples_itself and not self._has_keys_below and not self._uneven:
            return "id"
        return "group" if self._has_label else LABEL
