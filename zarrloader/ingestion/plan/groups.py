"""Variables that describe the same rows, under the names that their fields get by default."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents, Variable

#: Who gets a short name that several variables could have.
_PRECEDENCE = {"main": 0, "plain": 1, "column": 2, "extra": 3, "hidden": 4}


@dataclass(frozen=True)
class Group:
    """All the variables of a file, or those of one split where a file holds several."""

    source: Source
    contents: Contents
    variables: Mapping[str, Variable]
    split: str | None = None

    def signature(self) -> Hashable:
        """Equal for groups that are read alike."""
        variables = [
            (key, variable.name, variable.data.shape, variable.data.dtype, variable.role, variable.cell_axes)
            for key, variable in self.variables.items()
        ]
        return self.contents.format, *variables, *self.contents.skipped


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
