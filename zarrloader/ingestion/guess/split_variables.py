"""Finds splits in the names of variables, as in a file with ``X_train``, ``y_train``, ``X_test`` and ``y_test``.

``completion`` then makes one group of variables for each split, so that both splits give the fields ``X`` and ``y``.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.patterns import SPLIT_NAMES
from zarrloader.ingestion.plan.groups import VariableGroup, by_default_name, whole_file
from zarrloader.sources.protocol import Variable
from zarrloader.text import TRAINING_NAMES

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
#: Matches names such as xtrain and testy, in which no capital or separator sets the words apart.
_GLUED = re.compile(r"(?P<before>[xy]?)(?P<split>train|test|val)(?P<after>[xy]?)", re.IGNORECASE)
_SEPARATORS = "_-/."


class SplitName(NamedTuple):
    """A variable's name, taken apart."""

    split: str
    #: The name without the split. It becomes the field's name.
    stem: str


def _parse_split_name(name: str) -> SplitName | None:
    glued = _GLUED.fullmatch(name)
    if glued and bool(glued["before"]) != bool(glued["after"]):
        return SplitName(glued["split"].lower(), glued["before"] + glued["after"])
    for word in _WORD.finditer(name):
        if word[0].lower() in SPLIT_NAMES:
            before, after = name[: word.start()], name[word.end() :]
            if not before[-1:].isalnum():  # one separator is enough
                after = after.lstrip(_SEPARATORS)
            return SplitName(word[0].lower(), (before + after).strip(_SEPARATORS) or "x")
    return None


def find_split_variables(files: Sequence[SourceFile], store_has_splits: bool) -> dict[str, SplitName]:
    """Return the split and the stem of each variable that names a split.

    The result is empty unless two splits are named. For an append to a store that has splits, one is enough.
    """
    names = {variable.name for file in files for variable in file.contents.variables if variable.role == "plain"}
    found = {name: parsed for name in names if (parsed := _parse_split_name(name))}
    if {parsed.stem.lower() for parsed in found.values()} == {"time"}:
        return {}  # valid_time is the time for which a forecast holds
    if not any(parsed.split in TRAINING_NAMES for parsed in found.values()):
        # X beside X_test is the training set.
        found |= {stem: SplitName("train", stem) for _, stem in found.values() if stem in names}
    stems: dict[str, set[str]] = {}
    for split, stem in found.values():
        stems.setdefault(split, set()).add(stem.lower())
    if not stems.keys() & TRAINING_NAMES and len({frozenset(own) for own in stems.values()}) > 1:
        return {}  # names such as std_dev and p_val are no splits
    enough = 1 if store_has_splits else 2
    return found if len({parsed.split for parsed in found.values()}) >= enough else {}


def make_groups(files: Sequence[SourceFile], split_variables: Mapping[str, SplitName]) -> list[VariableGroup]:
    """Make a group for each file, or for each split in a file that holds several. The training split comes first."""
    groups = []
    named: dict[int, Mapping[str, Variable]] = {}  # for files that share their contents
    for file in files:
        source, contents = file
        in_splits = [variable for variable in contents.variables if variable.name in split_variables]
        if not in_splits:
            if id(contents) not in named:
                named[id(contents)] = whole_file(file).variables
            groups.append(VariableGroup(source, contents, named[id(contents)]))
            continue
        splits = {split_variables[variable.name].split for variable in in_splits}
        for split in sorted(splits, key=lambda name: (name not in TRAINING_NAMES, name)):
            chosen = [replace(each, field=None) for each in in_splits if split_variables[each.name].split == split]
            stems = [split_variables[variable.name].stem for variable in chosen]
            groups.append(VariableGroup(source, contents, by_default_name(chosen, stems), split))
    return groups
