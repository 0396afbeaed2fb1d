"""Variables that describe the same rows, under the names that their fields get by default."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents, Skipped, Variable

#: Who gets a short name that several variables could have.
_PRECEDENCE = {"main": 0, "plain": 1, "column": 2, "extra": 3, "hidden": 4}


@dataclass(slots=True)  # never changed, but a frozen one takes four times as long to make
class VariableGroup:
    """All the variables of a file, those of one split where a file holds several, or those that patterns pair."""

    source: Source
    contents: Contents
    variables: Mapping[str, Variable]
    split: str | None = None
    #: Set only by patterns: the source of each variable that lies in another file, and the placeholders' values.
    partners: Mapping[str, Source] | None = None
    placeholders: Mapping[str, str] | None = None

    def source_of(self, name: str) -> Source:
        return self.partners.get(name, self.source) if self.partners else self.source

    def may_have(self, field: str) -> bool:
        """False where patterns have found nothing for an optional field."""
        return self.placeholders is None or field in self.variables

    @property
    def unreadable(self) -> Sequence[Skipped]:
        """What else the file holds. Patterns name all that they want, so there the rest does not matter."""
        return self.contents.skipped if self.placeholders is None else ()

    def signature(self) -> Hashable:
        """Equal for groups that are read alike."""
        variables = [
            (key, variable.name, variable.data.shape, variable.data.dtype, variable.role, variable.cell_axes)
            for key, variable in self.variables.items()
        ]
        described = (variable for variable in self.variables.values() if variable.dimensions)
        axes = [(variable.axis, *(each.name for each in variable.dimensions)) for variable in described]
        ragged = (variable.data.elements for variable in self.variables.values())
        elements = [(each.shape, each.content) for each in ragged if each]
        return self.contents.format, *variables, *axes, *elements, *self.unreadable


def whole_file(file: SourceFile) -> VariableGroup:
    variables = file.contents.variables
    return VariableGroup(
        file.source, file.contents, by_default_name(variables, [variable.name for variable in variables])
    )


def by_default_name(variables: Sequence[Variable], paths: Sequence[str]) -> dict[str, Variable]:
    """Each variable under the last part of its path, or under all of it where the last parts clash."""
    leaves = [variable.field or re.split(r"[/.]", path)[-1] or path for variable, path in zip(variables, paths)]
    if len(variables) == 1:
        return {leaves[0]: variables[0]}
    counts = Counter(leaves)
    names: dict[int, str] = {}
    taken: set[str] = set()
    for number in sorted(range(len(variables)), key=lambda number: _PRECEDENCE[variables[number].role]):
        leaf = leaves[number]
        entitled = variables[number].role in ("main", "column") and leaf not in taken
        name = leaf if entitled or counts[leaf] == 1 else re.sub(r"[/.]", "_", paths[number])
        while name in taken:
            name += "_"
        names[number] = name
        taken.add(name)
    return {names[number]: variable for number, variable in enumerate(variables)}
