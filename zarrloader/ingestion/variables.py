"""A source's variables as candidates for fields: their default names, and finding one by name."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from zarrloader.errors import SourceError
from zarrloader.ingestion.folders import SPLIT_NAMES
from zarrloader.ingestion.options import Axis, Pick, parse_expression
from zarrloader.ingestion.parts import WHOLE, scalar_shape
from zarrloader.sources.dense import Member, read_whole
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.protocol import Access, Contents, Data, RowReader, Variable
from zarrloader.text import TRAINING_NAMES, format_shape, listing, suggest

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_GLUED = re.compile(r"([xy]?)(train|test|val)([xy]?)", re.IGNORECASE)
_PRIORITY = {"main": 0, "plain": 1, "column": 2, "extra": 3, "hidden": 4}


@dataclass
class Group:
    """Variables of one source that describe the same rows, by default field name."""

    source: Source
    contents: Contents
    variables: dict[str, Variable]
    split: str | None = None

    def signature(self) -> Any:
        """Equal for groups that are planned alike."""
        described = [(k, v.name, v.data.shape, v.data.dtype, v.role, v.cell_axes) for k, v in self.variables.items()]
        return self.contents.format, *described, *self.contents.skipped


def _keyed(variables: list[Variable], names: list[str]) -> dict[str, Variable]:
    leaves = [v.field or re.split(r"[/.]", name)[-1] or name for v, name in zip(variables, names)]
    if len(variables) == 1:
        return {leaves[0]: variables[0]}
    counts, keys = Counter(leaves), {}
    taken: set[str] = set()
    for i in sorted(range(len(variables)), key=lambda i: _PRIORITY[variables[i].role]):
        first = variables[i].role in ("main", "column") and leaves[i] not in taken
        key = leaves[i] if first or counts[leaves[i]] == 1 else re.sub(r"[/.]", "_", names[i])
        while key in taken:
            key += "_"
        keys[i] = key
        taken.add(key)
    return {keys[i]: variable for i, variable in enumerate(variables)}


def _split_of(name: str) -> tuple[str, str] | None:
    """``X_train`` as ("train", "X")."""
    if (glued := _GLUED.fullmatch(name)) and bool(glued[1]) != bool(glued[3]):
        return glued[2].lower(), glued[1] + glued[3]
    for word in _WORDS.finditer(name):
        if word[0].lower() in SPLIT_NAMES:
            before, after = name[: word.start()], name[word.end() :]
            return word[0].lower(), (
                before + (after.lstrip("_-/.") if not before or not before[-1].isalnum() else after)
            ).strip("_-/.") or "x"
    return None


def make_groups(files: list[tuple[Source, Contents]], by_split: bool, expected: bool) -> list[Group]:
    """A group for each file, or for each split where names such as X_train and X_test declare some.

    ``expected``: the store has splits already, so a single name declares one.
    """
    names = {v.name for _, contents in files for v in contents.variables if v.role == "plain"} if by_split else set()
    parsed = {name: pair for name in names if (pair := _split_of(name))}
    splits = {split for split, _ in parsed.values()}
    if not splits & TRAINING_NAMES:  # X beside X_test is the training set
        parsed |= {stem: ("train", stem) for _, stem in parsed.values() if stem in names}
    if len({split for split, _ in parsed.values()}) < 2 - expected:
        parsed = {}
    groups = []
    for source, contents in files:
        variables = contents.variables
        splits = {parsed[variable.name][0] for variable in variables if variable.name in parsed}
        if not splits:
            groups.append(Group(source, contents, _keyed(variables, [variable.name for variable in variables])))
        for split in sorted(splits, key=lambda name: (name not in TRAINING_NAMES, name)):
            chosen = [replace(v, field=None) for v in variables if parsed.get(v.name, ("",))[0] == split]
            groups.append(Group(source, contents, _keyed(chosen, [parsed[v.name][1] for v in chosen]), split))
    return groups


class Padded(Data):
    """MATLAB drops trailing axes of length 1, so a file with a single sample lacks its sample axis."""

    def __init__(self, inner: Data, axes: int) -> None:
        self.inner, self.dtype = inner, inner.dtype
        self.shape = (*inner.shape, *[1] * (axes - len(inner.shape)))

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return lambda start, stop: read_whole(file, self.inner).reshape(1, *self.shape[:-1])


class Candidate(NamedTuple):
    """A variable, with the index that was written after it, spelt out for every axis."""

    variable: Variable
    pick: Pick = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variable.data.shape

    @property
    def axes(self) -> list[int]:
        """The axes that could run over samples."""
        count = self.variable.cell_axes or len(self.shape)
        return [axis for axis in range(count) if not self.pick or self.pick[axis] == WHOLE]

    def sample(self, axis: Axis) -> tuple[tuple[int, ...], Pick]:
        """The shape of one sample, and the index that cuts it out of one."""
        others = [i for i in range(len(self.shape)) if i != axis]
        shape = []
        for i in others:
            index = self.pick[i] if self.pick else WHOLE
            # A list of cells is 1 x N to MATLAB, but the 1 is no axis of a sample.
            if not isinstance(index, int) and not (i < self.variable.cell_axes and self.shape[i] == 1):
                shape.append(len(range(self.shape[i])[index] if isinstance(index, slice) else index))
        return scalar_shape(tuple(shape)), tuple(self.pick[i] for i in others) if self.pick else ()

    def describe(self) -> str:
        return f"{self.variable.name} ({format_shape(self.shape)})"


def _run(group: Group, text: str) -> Variable | None:
    """``f0..f79``: like members of one array of records, side by side."""
    first, _, last = text.partition("..")
    members = {v.name: v.data for v in group.variables.values() if isinstance(v.data, Member)}
    members |= {key: v.data for key, v in group.variables.items() if isinstance(v.data, Member)}
    if first not in members or last not in members or members[first].parts[0] is not members[last].parts[0]:
        return None
    records = members[first].parts[0]
    names = list(records.dtype.names or ())
    run = names[names.index(str(members[first].names)) : names.index(str(members[last].names)) + 1]
    kinds = {records.dtype[name].newbyteorder("=") for name in run}
    if len(kinds) != 1 or any(kind.shape or kind.kind not in "biufc" for kind in kinds):
        raise SourceError(
            f"{group.source.url}: {text} must run forwards over numbers of one type, "
            f"but covers {listing(sorted(map(str, kinds)))}. Make a field of each type."
        )
    return Variable(text, Member(records, run), features=tuple(run))


def find(group: Group, text: str) -> Candidate:
    """The variable that a ``--field`` names."""
    by_name = {**group.variables, **{variable.name: variable for variable in group.variables.values()}}
    name, pick = (text, ()) if text in by_name else parse_expression(text)
    variable = by_name.get(name) or by_name.get(name.lstrip("/")) or _run(group, name)
    if variable is None and group.contents.matlab:
        variable = by_name.get(name.replace("/", "."))
    if variable is None:
        reason = next((skipped.reason for skipped in group.contents.skipped if skipped.name == name), None)
        names = [variable.name for variable in group.variables.values()]
        raise SourceError(
            f"{group.source.url}: cannot take {name}: {reason}."
            if reason
            else f"{group.source.url} has no variable {name!r}. {suggest(name, names)}"
        )
    shape = variable.data.shape
    if ... in pick:
        at = pick.index(...)
        pick = (*pick[:at], *[WHOLE] * (len(shape) - len(pick) + 1), *pick[at + 1 :])
    try:
        if len(pick) > len(shape) or not all(np.size(np.arange(n)[i]) for n, i in zip(shape, pick) if i != WHOLE):
            raise IndexError
    except IndexError:
        raise SourceError(
            f"{group.source.url}: the index in {text} does not fit the shape {format_shape(shape)}, or picks nothing."
        ) from None
    return Candidate(variable, (*pick, *[WHOLE] * (len(shape) - len(pick))) if pick else ())


def size_of(variable: Variable) -> int:
    return 0 if variable.data.dtype.hasobject else math.prod(variable.data.shape)
