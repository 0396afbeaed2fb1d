"""Pairs what the ``--field`` patterns match into groups, such as each image with its mask.

Matches pair if their placeholders have equal values, and never by their order. The field with the most placeholders,
called the "lead", has one match in each group. A field with fewer may serve several groups, as a subject's label serves
each of its trials. Files that run along a time may pair by that instead. The guess calls ``pair_fields``.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.patterns import SPLIT, SPLIT_WORD, Pattern, Values, is_anonymous, match_below, picker
from zarrloader.ingestion.plan.groups import VariableGroup, whole_file
from zarrloader.ingestion.plan.matches import (
    ANCHOR,
    FILE,
    FieldOption,
    VariableMatch,
    find_matches,
    parse_field_options,
)
from zarrloader.ingestion.plan.periods import pair_by_time
from zarrloader.ingestion.recipe import Recipe
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Variable
from zarrloader.text import listing, plural


@dataclass(frozen=True)
class Pairing:
    """The result of pairing the fields."""

    #: The groups, each with its variables under the names of the fields.
    groups: list[VariableGroup]
    #: For each field, the text that selects it in a group: its name, and its NumPy index if it has one.
    expressions: Mapping[str, str]
    #: The lead's placeholders, anonymous ones included.
    placeholders: tuple[str, ...]
    #: Whether the folders are accounted for, as they are if the lead has a pattern for files.
    names_files: bool
    #: The lead's files, which the rows are said to come from.
    files: list[SourceFile]
    #: The other files that give values to those rows.
    partners: list[Source]
    #: For each file that is left out because it has no partner, by URL, the cause.
    left_out: Mapping[str, str] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    #: The value for ``Recipe.shared_files``.
    shared_files: tuple[str, ...] | None = None


class NoPartner(SourceError):
    """Some samples lack the ``fields``.

    ``are_few`` says that most are complete, and that every split has a complete one.
    """

    def __init__(self, message: str, fields: Collection[str] = (), are_few: bool = False) -> None:
        super().__init__(message)
        self.fields, self.are_few = fields, are_few


class _UnpairedMatch(NamedTuple):
    """A match for which some other field has no partner."""

    match: VariableMatch
    #: Whether messages must name its variable as well as its file.
    by_variable: bool
    #: The fields that are missing.
    fields: tuple[str, ...]
    #: Where the first missing field was expected.
    lacks: str

    @property
    def source(self) -> Source:
        return self.match.file.source

    def __str__(self) -> str:
        return f"{self.source.name}::{self.match.variable.name}" if self.by_variable else self.source.name


class _PairedMatches(NamedTuple):
    #: For each group, the match of each field that it has, by the position of the field's option.
    rows: list[dict[int, VariableMatch]]
    unpaired: list[_UnpairedMatch]
    #: For each group, the field whose file its rows are said to come from. It is empty if that is always the lead.
    leads: Sequence[int] = ()
    notices: Sequence[str] = ()


def pair_fields(recipe: Recipe, inventory: Inventory, skip_unpaired: bool) -> Pairing | None:
    """Pair the fields' matches. Return None if the fields are plain variables of each file, and need no pairing.

    A match without a partner raises ``NoPartner``, unless ``skip_unpaired`` is set.
    """
    fields = recipe.fields
    options = parse_field_options(fields, inventory) if fields else []
    if all(option.is_plain for option in options):
        return None
    matches = find_matches(options, inventory)
    lead = _lead_of(options)
    placeholders = tuple(key for key in options[lead].keys if key not in (ANCHOR, FILE))
    if clashes := [name for name in placeholders if name in fields]:
        raise UsageError(f"{{{clashes[0]}}} becomes a field, and --field {clashes[0]}= makes another. Rename one.")

    if not matches[lead]:
        raise SourceError(
            f"--field {options[lead].field}={fields[options[lead].field]} matches no variable. "
            "`zarrloader inspect` lists the variables."
        )
    joined = _best_join(options, matches, lead, inventory.already_stored)
    joined = _joined_by_time(options, matches, joined, recipe, inventory) or joined
    leads = joined.leads or [lead] * len(joined.rows)
    if joined.unpaired and not (skip_unpaired and joined.rows):
        raise _no_partner(joined.unpaired, bool(joined.rows), _are_few_unpaired(joined, options, matches, lead))

    files = {row[own].file.source.name: row[own].file for row, own in zip(joined.rows, leads)}
    used = {match.file.source.name for row in joined.rows for match in row.values()}
    partners = [source for source, _ in inventory.files if source.name in used and source.name not in files]
    left_out = _files_left_out(joined.unpaired, used)
    notices = (
        *joined.notices,
        *_ambiguities(options[lead], matches[lead], inventory),
        *_skipped_in_used_files(joined.unpaired, used),
        *_passed_over(inventory, used, left_out),
    )
    shared = (name for option in options for name, key in (option.file_keys or {}).items() if key is None)
    return Pairing(
        groups=list(map(_GroupMaker(options, lead), joined.rows, leads)),
        expressions={option.field: option.field + option.index for option in options},
        placeholders=placeholders,
        names_files=options[lead].files is not None or _folders_part_the_fields(joined),
        files=list(files.values()),
        partners=partners,
        left_out=left_out,
        notices=notices,
        shared_files=tuple(dict.fromkeys(map(posixpath.basename, shared))) if options[lead].file_keys else None,
    )


def _are_few_unpaired(
    joined: _PairedMatches, options: Sequence[FieldOption], matches: Sequence[list[VariableMatch]], lead: int
) -> bool:
    """Whether most of the lead's matches have their partners, and some of those are in every split."""
    split_of = _projection(options[lead], [SPLIT] if SPLIT in options[lead].keys else [])
    keeps_splits = set(map(split_of, matches[lead])) == {split_of(row[lead]) for row in joined.rows}
    return keeps_splits and 2 * len(joined.rows) > len(matches[lead])


def _lead_of(options: Sequence[FieldOption]) -> int:
    """Return the position of the lead: the field with the most placeholders, among those that are not optional."""
    if options[0].optional:
        raise UsageError(f"The first field, {options[0].field}, says what the samples are, so it cannot end in '?'.")
    counts = [(not option.optional, len(_pairing_keys(option, options))) for option in options]
    return counts.index(max(counts))


def _files_left_out(unpaired: list[_UnpairedMatch], used: set[str]) -> dict[str, str]:
    """Return the cause for each unpaired file, by URL, unless it is ``used`` to give values to some other group."""
    unused = (each for each in unpaired if each.source.name not in used)
    return {each.source.url: f"it has no partner {each.lacks}" for each in unused}


def _skipped_in_used_files(unpaired: list[_UnpairedMatch], used: set[str]) -> Iterator[str]:
    for each in unpaired:
        if each.source.name in used:
            yield f"Skipped {each}: it has no partner {each.lacks}."


def _passed_over(inventory: Inventory, used: set[str], left_out: Mapping[str, str]) -> Iterator[str]:
    unused = (source for source, _ in inventory.files if source.name not in used)
    names = [
        source.name for source in unused if source.url not in left_out and source.url not in inventory.already_stored
    ]
    if names:
        yield f"Passed over {plural(len(names), 'file')} that no --field names: {listing(names, 3)}."


def _pairing_keys(option: FieldOption, options: Sequence[FieldOption]) -> list[str]:
    """Return the placeholders that an option pairs by. The starting folder counts only if every option names files."""
    everywhere = all(other.files for other in options)
    return [key for key in option.keys if key != ANCHOR or everywhere]


def _best_join(
    options: Sequence[FieldOption], matches: Sequence[list[VariableMatch]], lead: int, already_stored: frozenset[str]
) -> _PairedMatches:
    """Pair on all placeholders. If that leaves some unpaired, try the named ones alone, if they
    tell all matches apart.
    """
    keys = [_pairing_keys(option, options) for option in options]
    named = [[key for key in own if not is_anonymous(key)] for own in keys]
    attempts = [keys] if _all_within(keys, lead) else []
    identifies = any(key not in (ANCHOR, FILE, SPLIT) for key in named[lead])
    if named != keys and identifies and _all_within(named, lead) and all(map(_are_distinct, options, matches, named)):
        attempts.append(named)
    if not attempts:
        odd = next(option for option, own in zip(options, keys) if not set(own) <= set(keys[lead]))
        raise UsageError(
            f"The fields {options[lead].field} and {odd.field} cannot be paired: each varies in a way that the other "
            "does not. Give them the same placeholders, and name the files of both or of neither."
        )
    results = []
    for attempt in attempts:
        results.append(_join(options, matches, attempt, lead, already_stored))
        if not results[-1].unpaired:
            break
    return min(results, key=lambda joined: len(joined.unpaired))


def _joined_by_time(
    options: Sequence[FieldOption],
    matches: Sequence[list[VariableMatch]],
    by_name: _PairedMatches,
    recipe: Recipe,
    inventory: Inventory,
) -> _PairedMatches | None:
    """Pair files by their times if that does better than ``by_name``, and no placeholder has a meaning of its own."""
    for option in options:
        are_named = any(key not in (ANCHOR, FILE) and not is_anonymous(key) for key in option.keys)
        if are_named or option.optional or isinstance(option.variable, Pattern):
            return None
    alone = {each.source.url for each in by_name.unpaired}
    if not (paired := pair_by_time(matches, recipe, inventory.already_stored, len(alone))):
        return None
    unpaired = [
        _UnpairedMatch(match, False, (options[number].field,), f"with {options[number].field} at its times")
        for match, number in paired.unpaired
    ]
    leads, rows = [lead for lead, _ in paired.groups], [row for _, row in paired.groups]
    return _PairedMatches(rows, unpaired, leads, paired.notices)


def _folders_part_the_fields(joined: _PairedMatches) -> bool:
    """Whether the rows' sources lie in a folder for each field, and not in folders of classes or splits."""
    folders = {(posixpath.dirname(row[own].file.source.name), own) for row, own in zip(joined.rows, joined.leads)}
    names = {name for name, _ in folders}
    return len(set(joined.leads)) > 1 and len(names) == len(folders) and not re.search(SPLIT_WORD, " ".join(names))


def _all_within(keys: Sequence[list[str]], lead: int) -> bool:
    return all(set(own) <= set(keys[lead]) for own in keys)


def _projection(option: FieldOption, keys: list[str]) -> Callable[[VariableMatch], Values]:
    """Return a function that gives a match's values for just these placeholders."""
    pick = picker([option.keys.index(key) for key in keys])
    return lambda match: pick(match.values)


def _are_distinct(option: FieldOption, matches: list[VariableMatch], keys: list[str]) -> bool:
    return len(set(map(_projection(option, keys), matches))) == len(matches)


def _by_key(option: FieldOption, matches: list[VariableMatch], keys: list[str]) -> dict[Values, VariableMatch]:
    key_of = _projection(option, keys)
    found: dict[Values, VariableMatch] = {}
    for match in matches:
        if (earlier := found.setdefault(key_of(match), match)) is not match:
            raise SourceError(
                f"{earlier.file.source.name} and {match.file.source.name} both fit {option.field} with the same "
                "placeholder values. Remove one, or make the pattern tell them apart."
            )
    return found


def _join(
    options: Sequence[FieldOption],
    matches: Sequence[list[VariableMatch]],
    keys: Sequence[list[str]],
    lead: int,
    already_stored: frozenset[str],
) -> _PairedMatches:
    """Find each match of the lead its partners.

    Files that are ``already_stored`` make no group, and need no partner.
    """
    tables = [_by_key(*arguments) for arguments in zip(options, matches, keys)]
    wanted_keys = [_projection(options[lead], own) for own in keys]
    wanted: list[set[Values]] = [set() for _ in options]

    def unpaired_match(number: int, match: VariableMatch, lacking: list[int]) -> _UnpairedMatch:
        values = dict(zip(options[number].keys, match.values))
        by_variable = isinstance(options[number].variable, Pattern)
        fields = tuple(options[each].field for each in lacking)
        return _UnpairedMatch(match, by_variable, fields, options[lacking[0]].spelt_with(values))

    required = [number for number, option in enumerate(options) if not option.optional]
    rows, unpaired = [], []
    for match in matches[lead]:
        row = {}
        for number, (key_of, table, seen) in enumerate(zip(wanted_keys, tables, wanted)):
            seen.add(key := key_of(match))
            if key in table:
                row[number] = table[key]
        if already_stored and match.file.source.url in already_stored:
            continue
        if len(row) < len(options) and (lacking := [number for number in required if number not in row]):
            unpaired += [unpaired_match(number, each, lacking) for number, each in row.items()]
        else:
            rows.append(row)
    for number, (table, seen) in enumerate(zip(tables, wanted)):
        unwanted = (match for key, match in table.items() if key not in seen)
        unpaired += [
            unpaired_match(number, match, [lead]) for match in unwanted if match.file.source.url not in already_stored
        ]
    return _PairedMatches(rows, unpaired)


def _no_partner(unpaired: list[_UnpairedMatch], may_skip: bool, are_few: bool) -> NoPartner:
    first = unpaired[0]
    others = [name for name in dict.fromkeys(map(str, unpaired)) if name != str(first)]
    more = f" Also incomplete: {listing(others, 4)}." if others else ""
    step = "pass --on-error skip to leave the incomplete samples out" if may_skip else "say with --field how they pair"
    message = f"{first} has no partner {first.lacks}.{more} Add what is missing, or {step}."
    return NoPartner(message, {name for each in unpaired for name in each.fields}, are_few)


class _GroupMaker:
    """Makes a group of each set of paired matches. Groups share objects where they can, as there may be very many."""

    def __init__(self, options: Sequence[FieldOption], lead: int) -> None:
        self._options = options
        self._lead = lead
        self._shared: dict[Hashable, tuple[Mapping[str, Variable], Mapping[str, int]]] = {}
        self._partner_places: dict[tuple[int, ...], Mapping[str, int]] = {}
        keys = enumerate(options[lead].keys)
        self._places = {key: place for place, key in keys if key not in (ANCHOR, FILE) and not is_anonymous(key)}

    def __call__(self, row: dict[int, VariableMatch], source: int) -> VariableGroup:
        lead = row[source]
        others = {number: match.file.source for number, match in row.items() if match.file is not lead.file}
        alike = (id(lead.file.contents), tuple(others), *row, *[id(match.variable) for match in row.values()])
        if alike not in self._shared:
            places = {self._options[number].field: place for place, number in enumerate(others)}
            self._shared[alike] = self._variables_of(row), self._partner_places.setdefault(tuple(others), places)
        variables, partner_places = self._shared[alike]
        partners = _TupleMapping(partner_places, tuple(others.values()))
        return VariableGroup(*lead.file, variables, None, partners, _TupleMapping(self._places, lead.values))

    def _variables_of(self, row: dict[int, VariableMatch]) -> dict[str, Variable]:
        options, file = self._options, row[self._lead].file
        variables = {}
        for number, match in row.items():
            role = "column" if options[number].optional else match.variable.role  # any file may lack a column
            variables[options[number].field] = replace(match.variable, name=options[number].field, role=role)
        whole = not isinstance(options[self._lead].variable, Pattern)
        if whole and any(variable.role == "column" for variable in file.contents.variables):
            taken = {id(match.variable) for match in row.values()}
            for key, variable in whole_file(file).variables.items():
                if variable.role == "column" and id(variable) not in taken:
                    variables[variable.name.replace("/", "_") if key in variables else key] = variable
        return variables


@dataclass(slots=True, eq=False)
class _TupleMapping(Mapping[str, Any]):
    """A mapping whose values are a tuple, and whose keys many instances share. It takes half the memory of a dict."""

    places: Mapping[str, int]
    entries: tuple[Any, ...]

    def __getitem__(self, name: str) -> Any:
        return self.entries[self.places[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def _ambiguities(option: FieldOption, matches: list[VariableMatch], inventory: Inventory) -> Iterator[str]:
    """Yield a notice for a name that a pattern can cut in two ways, as {label}_{id} can cut a_b_c."""
    anchors = frozenset(inventory.anchors)
    for pattern in (option.files, option.variable):
        if not isinstance(pattern, Pattern) or not pattern.may_fit_several_ways:
            continue
        for match in matches:
            path = match.variable.name
            if pattern is option.files and (found := match_below(pattern, match.file.source.name, anchors)):
                path = match.file.source.name.removeprefix(found[0])
            if pattern.fits_another_way(path):
                values = zip(pattern.names, pattern.match(path) or ())
                shown = listing(f"{name}={value}" for name, value in values if not is_anonymous(name))
                yield f"{path} fits {pattern.text} in more than one way. It is read as {shown}."
                break
