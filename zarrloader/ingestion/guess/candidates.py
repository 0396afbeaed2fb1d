"""Lists the variables that could become fields, and picks the main one, whose sample axis counts the rows.

It also sorts the groups of variables into cohorts of equal shapes, so that the later guesses are made once for each
cohort and not for each file. ``completion`` and ``folding`` call it.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.guess.words import looks_like_label
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.selection import ByDefaultName, ByExpression, SelectedVariable, Selector
from zarrloader.sources.protocol import Variable
from zarrloader.text import listing

#: A variable called x is the main one, unless another variable is this many times larger.
_OUTWEIGHS_A_NAME = 8


class FieldCandidate(NamedTuple):
    """A variable that could become a field: how to find it in any group of a cohort, and what that
    finds in the first.
    """

    selector: Selector
    selected: SelectedVariable

    @property
    def variable(self) -> Variable:
        return self.selected.variable


@dataclass(frozen=True, eq=False)
class Cohort:
    """All the groups whose variables have the same names, shapes and types. Usually a group is one file."""

    #: The first of the groups.
    example: VariableGroup
    #: How many groups there are.
    size: int
    #: The variables, by the name that each one's field would have.
    candidates: Mapping[str, FieldCandidate]


@dataclass(frozen=True)
class FieldCandidates:
    #: The names that the fields would have. The main field comes first.
    names: tuple[str, ...]
    cohorts: list[Cohort]
    #: The cohort of each group in turn. None stands for a group that holds nothing.
    cohort_of_group: list[Cohort | None]
    notices: tuple[str, ...]


def find_candidates(groups: Sequence[VariableGroup], asked: Mapping[str, str]) -> FieldCandidates:
    """``asked`` has the ``--field`` values by name. If it is empty, every variable is a candidate."""
    signatures: list[Hashable] = []
    alike: dict[Hashable, list[VariableGroup]] = {}
    for _, same in groupby(groups, lambda group: (id(group.contents), id(group.variables))):
        first, *others = same
        signatures += [first.signature()] * (1 + len(others))
        if first.variables or first.unreadable:
            alike.setdefault(signatures[-1], []).extend([first, *others])
    examples = [members[0] for members in alike.values()]
    if not any(example.variables for example in examples):
        reasons = [f"{item.name}: {item.reason}" for example in examples[:1] for item in example.contents.skipped[:3]]
        raise SourceError(f"{groups[0].source.url} holds no array that can be ingested. {'; '.join(reasons)}".strip())

    lone = not asked and _lone_variables_differ_in_name(examples)
    spellings: dict[str, str] = {}
    cohorts = {
        signature: Cohort(members[0], len(members), _candidates_in(members[0], asked, lone, spellings))
        for signature, members in alike.items()
    }
    names = list(dict.fromkeys(name for cohort in cohorts.values() for name in cohort.candidates))
    if not asked:
        main = _guess_main(list(cohorts.values()))
        names = [main, *(name for name in names if name != main)]
    notices = ("Each file has one variable, under different names. It becomes the field x.",) if lone else ()
    return FieldCandidates(tuple(names), list(cohorts.values()), [cohorts.get(each) for each in signatures], notices)


def _lone_variables_differ_in_name(groups: list[VariableGroup]) -> bool:
    one_each = all(len(group.variables) == 1 for group in groups)
    return one_each and len({name for group in groups for name in group.variables}) > 1


def _candidates_in(
    group: VariableGroup, asked: Mapping[str, str], lone: bool, spellings: dict[str, str]
) -> dict[str, FieldCandidate]:
    """Return one group's candidates. With ``lone``, the only variable is called x whatever its name.

    ``spellings`` is shared between the calls. It remembers the letter case in which each name was first seen.
    """
    found = {name: _candidate(ByExpression(text), group) for name, text in asked.items() if group.may_have(name)}
    for key, variable in group.variables.items():
        by_default = not asked and variable.role != "hidden"
        if not (by_default or variable.role == "column"):
            continue
        if asked:
            name = key
        else:
            name = "x" if lone else spellings.setdefault(key.lower(), key)
            if name in group.variables:  # X in one file and x in another are one field; in one file they are two
                name = key
        if name in found:
            if found[name].variable is variable:
                continue
            name = variable.name.replace("/", "_")
        found[name] = _candidate(ByDefaultName(key), group)
    return found


def _candidate(selector: Selector, group: VariableGroup) -> FieldCandidate:
    return FieldCandidate(selector, selector.select(group))


def _guess_main(cohorts: list[Cohort]) -> str:
    """Choose the main field: the one that the format names, else one called x, else the largest."""
    fullest = max(cohorts, key=lambda cohort: sum(size_of(each.variable) for each in cohort.candidates.values()))
    largest = max(size_of(each.variable) for each in fullest.candidates.values())

    def claim(name: str) -> tuple[int, ...]:
        variable = fullest.candidates[name].variable
        first_of_an_npy = (variable.name, variable.field) == ("0", "x")
        by_format = variable.role == "main" or first_of_an_npy
        by_name = (
            name.lower() == "x" and not variable.is_coordinate and _OUTWEIGHS_A_NAME * size_of(variable) >= largest
        )
        has_time = bool(variable.dimensions) and variable.axis is not None
        return by_format, variable.role != "column", by_name, size_of(variable), has_time, not looks_like_label(name)

    main = max(fullest.candidates, key=claim)
    for cohort in cohorts:
        if main not in cohort.candidates:
            raise missing_variable_error(main, fullest, cohort)
    return main


def size_of(variable: Variable) -> int:
    """Return how many numbers a variable holds. Text counts as none."""
    return 0 if variable.data.dtype.hasobject else variable.data.value_count


def missing_variable_error(name: str, has: Cohort, lacks: Cohort) -> SourceError:
    variable, group = has.candidates[name].variable.name, lacks.example
    where = f"{group.source.url} ({group.split})" if group.split else group.source.url
    why = "".join(f" ({item.reason})" for item in group.contents.skipped if item.name == variable)
    there = listing(other.name for other in group.variables.values())
    return SourceError(
        f"{has.example.source.url} has the variable {variable}, but {where} does not{why}; it has {there}. "
        "Choose the variables that every file has with --field NAME=VARIABLE."
    )
