"""The ``VariableGroup``: variables that describe the same rows, such as ``x`` and ``y`` of one file.

The guess divides the sources into groups, and each group becomes one segment of the plan.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents, Skipped, Variable

#: If several variables could have the same short name, it goes to the one whose role comes first here.
_PRECEDENCE = {"main": 0, "plain": 1, "column": 2, "extra": 3, "hidden": 4}


@dataclass(slots=True)  # never changed, but a frozen one takes four times as long to make
class VariableGroup:
    """All the variables of a file, or those of one split in a file, or those that patterns have paired."""

    #: The file that the rows are said to come from, in ``source_file``.
    source: Source
    contents: Contents
    #: The variables, by the names that their fields get.
    variables: Mapping[str, Variable]
    #: The split that the variables' names declare, if they do.
    split: str | None = None
    #: For each variable that lies in another file, that file. This is set only if patterns made the group.
    partners: Mapping[str, Source] | None = None
    #: The value of each placeholder. This too is set only if patterns made the group.
    placeholders: Mapping[str, str] | None = None

    def source_of(self, name: str) -> Source:
        return self.partners.get(name, self.source) if self.partners else self.source

    def may_have(self, field: str) -> bool:
        """False if the group was made by patterns, and those found nothing for this optional field."""
        return self.placeholders is None or field in self.variables

    @property
    def unreadable(self) -> Sequence[Skipped]:
        """The variables of the file that cannot be read.

        Patterns name all that they want, so with those there are none.
        """
        return self.contents.skipped if self.placeholders is None else ()

    def signature(self) -> Hashable:
        """Return a key that is equal for groups whose variables have the same names, shapes and types."""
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
    """Return the group of all the variables of one file."""
    variables = file.contents.variables
    return VariableGroup(
        file.source, file.contents, by_default_name(variables, [variable.name for variable in variables])
    )


def by_default_name(variables: Sequence[Variable], paths: Sequence[str]) -> dict[str, Variable]:
    """Name each variable by the last part of its path, or by the whole path if several have the same last part."""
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
