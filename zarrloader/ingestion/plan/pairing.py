"""Bring together what the fields name, on equal placeholder values and never on order."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.patterns import SPLIT, Pattern, Values, is_anonymous, match_below, picker
from zarrloader.ingestion.plan.groups import Group, whole_file
from zarrloader.ingestion.plan.matches import ANCHOR, FILE, Match, Target, find_matches, resolve_targets
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Variable
from zarrloader.text import listing, plural


@dataclass(frozen=True)
class Pairing:
    #: Each holds its variables under the fields' names.
    groups: list[Group]
    #: For each field, the expression that finds it in a group.
    expressions: Mapping[str, str]
    #: The keys in which groups differ, anonymous ones included.
    placeholders: tuple[str, ...]
    names_files: bool
    #: The files that the rows are said to come from, and the other files that give values to them.
    files: list[SourceFile]
    partners: list[Source]
    #: The cause for each file that is left out for want of a partner, by URL.
    left_out: Mapping[str, str] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    #: As in a recipe.
    shared_files: tuple[str, ...] | None = None


class NoPartner(SourceError):
    """Some samples lack these fields. They ``are_few`` if they are under half, and no split has only such."""

    def __init__(self, message: str, fields: Collection[str] = (), are_few: bool = False) -> None:
        super().__init__(message)
        self.fields, self.are_few = fields, are_few


class _Orphan(NamedTuple):
    match: Match
    by_variable: bool
    #: The fields that it lacks, and where the first should be.
    fields: tuple[str, ...]
    lacks: str

    @property
    def source(self) -> Source:
        return self.match.file.source

    def __str__(self) -> str:
        return f"{self.source.name}::{self.match.variable.name}" if self.by_variable else self.source.name


class _Joined(NamedTuple):
    #: For each group, the match of every target that it has, by the target's number.
    rows: list[dict[int, Match]]
    orphans: list[_Orphan]


def pair_fields(fields: Mapping[str, str], inventory: Inventory, skip_orphans: bool) -> Pairing | None:
    """None if the fields are plain variables, of which each file has its own."""
    targets = resolve_targets(fields, inventory) if fields else []
    if all(target.is_plain for target in targets):
        return None
    matches = find_matches(targets, inventory)
    lead = _lead_of(targets)
    placeholders = tuple(key for key in targets[lead].keys if key not in (ANCHOR, FILE))
    if clashes := [name for name in placeholders if name in fields]:
        raise UsageError(f"{{{clashes[0]}}} becomes a field, and --field {clashes[0]}= makes another. Rename one.")

    if not matches[lead]:
        raise SourceError(f"--field {targets[lead].field}={fields[targets[lead].field]} matches no variable.")
    joined = _best_join(targets, matches, lead, inventory.held)
    if joined.orphans and not (skip_orphans and joined.rows):
        split_of = _projection(targets[lead], [SPLIT] if SPLIT in placeholders else [])
        keeps_splits = set(map(split_of, matches[lead])) == {split_of(row[lead]) for row in joined.rows}
        raise _no_partner(joined.orphans, bool(joined.rows), keeps_splits and 2 * len(joined.rows) > len(matches[lead]))

    files = {row[lead].file.source.name: row[lead].file for row in joined.rows}
    used = {match.file.source.name for row in joined.rows for match in row.values()}
    partners = [source for source, _ in inventory.files if source.name in used and source.name not in files]
    left_out = _files_left_out(joined.orphans, used)
    notices = (
        *_ambiguities(targets[lead], matches[lead], inventory),
        *_skipped_in_used_files(joined.orphans, used),
        *_passed_over(inventory, used, left_out),
    )
    shared = (name for target in targets for name, key in (target.file_keys or {}).items() if key is None)
    return Pairing(
        groups=list(map(_GroupMaker(targets, lead), joined.rows)),
        expressions={target.field: target.field + target.index for target in targets},
        placeholders=placeholders,
        names_files=targets[lead].files is not None,
        files=list(files.values()),
        partners=partners,
        left_out=left_out,
        notices=notices,
        shared_files=tuple(dict.fromkeys(map(posixpath.basename, shared))) if targets[lead].file_keys else None,
    )


def _lead_of(targets: Sequence[Target]) -> int:
    """The field with the most placeholders says what the groups are. One with fewer serves several groups."""
    if targets[0].optional:
        raise UsageError(f"The first field, {targets[0].field}, says what the samples are, so it cannot end in '?'.")
    counts = [(not target.optional, len(_pairing_keys(target, targets))) for target in targets]
    return counts.index(max(counts))


def _files_left_out(orphans: list[_Orphan], used: set[str]) -> dict[str, str]:
    """The cause, by URL. ``used`` are the names of the files that give values to some group."""
    unused = (orphan for orphan in orphans if orphan.source.name not in used)
    return {orphan.source.url: f"it has no partner {orphan.lacks}" for orphan in unused}


def _skipped_in_used_files(orphans: list[_Orphan], used: set[str]) -> Iterator[str]:
    for orphan in orphans:
        if orphan.source.name in used:
            yield f"Skipped {orphan}: it has no partner {orphan.lacks}."


def _passed_over(inventory: Inventory, used: set[str], left_out: Mapping[str, str]) -> Iterator[str]:
    unused = (source for source, _ in inventory.files if source.name not in used)
    names = [source.name for source in unused if source.url not in left_out and source.url not in inventory.held]
    if names:
        yield f"Passed over {plural(len(names), 'file')} that no --field names: {listing(names, 3)}."


def _pairing_keys(target: Target, targets: Sequence[Target]) -> list[str]:
    everywhere = all(other.files for other in targets)
    return [key for key in target.keys if key != ANCHOR or everywhere]


def _best_join(targets: Sequence[Target], matches: Sequence[list[Match]], lead: int, held: frozenset[str]) -> _Joined:
    """On all placeholders. Where that fails and the named ones tell all matches apart, on those alone."""
    keys = [_pairing_keys(target, targets) for target in targets]
    named = [[key for key in own if not is_anonymous(key)] for own in keys]
    attempts = [keys] if _all_within(keys, lead) else []
    identifies = any(key not in (ANCHOR, FILE, SPLIT) for key in named[lead])
    if named != keys and identifies and _all_within(named, lead) and all(map(_are_distinct, targets, matches, named)):
        attempts.append(named)
    if not attempts:
        odd = next(target for target, own in zip(targets, keys) if not set(own) <= set(keys[lead]))
        raise UsageError(
            f"The fields {targets[lead].field} and {odd.field} cannot be paired: each varies in a way that the other "
            "does not. Give them the same placeholders, and name the files of both or of neither."
        )
    results = []
    for attempt in attempts:
        results.append(_join(targets, matches, attempt, lead, held))
        if not results[-1].orphans:
            break
    return min(results, key=lambda joined: len(joined.orphans))


def _all_within(keys: Sequence[list[str]], lead: int) -> bool:
    return all(set(own) <= set(keys[lead]) for own in keys)


def _projection(target: Target, keys: list[str]) -> Callable[[Match], Values]:
    pick = picker([target.keys.index(key) for key in keys])
    return lambda match: pick(match.values)


def _are_distinct(target: Target, matches: list[Match], keys: list[str]) -> bool:
    return len(set(map(_projection(target, keys), matches))) == len(matches)


def _by_key(target: Target, matches: list[Match], keys: list[str]) -> dict[Values, Match]:
    key_of = _projection(target, keys)
    found: dict[Values, Match] = {}
    for match in matches:
        if (earlier := found.setdefault(key_of(match), match)) is not match:
            raise SourceError(
                f"{earlier.file.source.name} and {match.file.source.name} both fit {target.field} with the same "
                "placeholder values. Remove one, or make the pattern tell them apart."
            )
    return found


def _join(
    targets: Sequence[Target],
    matches: Sequence[list[Match]],
    keys: Sequence[list[str]],
    lead: int,
    held: frozenset[str],
) -> _Joined:
    tables = [_by_key(*arguments) for arguments in zip(targets, matches, keys)]
    wanted_keys = [_projection(targets[lead], own) for own in keys]
    wanted: list[set[Values]] = [set() for _ in targets]

    def orphan(number: int, match: Match, lacking: list[int]) -> _Orphan:
        values = dict(zip(targets[number].keys, match.values))
        by_variable = isinstance(targets[number].variable, Pattern)
        fields = tuple(targets[each].field for each in lacking)
        return _Orphan(match, by_variable, fields, targets[lacking[0]].spelt_with(values))

    required = [number for number, target in enumerate(targets) if not target.optional]
    rows, orphans = [], []
    for match in matches[lead]:
        row = {}
        for number, (key_of, table, seen) in enumerate(zip(wanted_keys, tables, wanted)):
            seen.add(key := key_of(match))
            if key in table:
                row[number] = table[key]
        if held and match.file.source.url in held:
            continue
        if len(row) < len(targets) and (lacking := [number for number in required if number not in row]):
            orphans += [orphan(number, each, lacking) for number, each in row.items()]
        else:
            rows.append(row)
    for number, (table, seen) in enumerate(zip(tables, wanted)):
        unwanted = (match for key, match in table.items() if key not in seen)
        orphans += [orphan(number, match, [lead]) for match in unwanted if match.file.source.url not in held]
    return _Joined(rows, orphans)


def _no_partner(orphans: list[_Orphan], may_skip: bool, are_few: bool) -> NoPartner:
    first = orphans[0]
    others = [name for name in dict.fromkeys(map(str, orphans)) if name != str(first)]
    more = f" Also incomplete: {listing(others, 4)}." if others else ""
    step = "pass --on-error skip to leave the incomplete samples out" if may_skip else "say with --field how they pair"
    message = f"{first} has no partner {first.lacks}.{more} Add what is missing, or {step}."
    return NoPartner(message, {name for orphan in orphans for name in orphan.fields}, are_few)


class _GroupMaker:
    """Groups share what they can, since there may be hundreds of thousands."""

    def __init__(self, targets: Sequence[Target], lead: int) -> None:
        self._targets = targets
        self._lead = lead
        self._shared: dict[Hashable, tuple[Mapping[str, Variable], Mapping[str, int]]] = {}
        self._partner_places: dict[tuple[int, ...], Mapping[str, int]] = {}
        keys = enumerate(targets[lead].keys)
        self._places = {key: place for place, key in keys if key not in (ANCHOR, FILE) and not is_anonymous(key)}

    def __call__(self, row: dict[int, Match]) -> Group:
        lead = row[self._lead]
        others = {number: match.file.source for number, match in row.items() if match.file is not lead.file}
        alike = (id(lead.file.contents), tuple(others), *row, *[id(match.variable) for match in row.values()])
        if alike not in self._shared:
            places = {self._targets[number].field: place for place, number in enumerate(others)}
            self._shared[alike] = self._variables_of(row), self._partner_places.setdefault(tuple(others), places)
        variables, partner_places = self._shared[alike]
        partners = _ByPlace(partner_places, tuple(others.values()))
        return Group(*lead.file, variables, None, partners, _ByPlace(self._places, lead.values))

    def _variables_of(self, row: dict[int, Match]) -> dict[str, Variable]:
        targets, file = self._targets, row[self._lead].file
        variables = {}
        for number, match in row.items():
            role = "column" if targets[number].optional else match.variable.role  # any file may lack a column
            variables[targets[number].field] = replace(match.variable, name=targets[number].field, role=role)
        whole = not isinstance(targets[self._lead].variable, Pattern)
        if whole and any(variable.role == "column" for variable in file.contents.variables):
            taken = {id(match.variable) for match in row.values()}
            for key, variable in whole_file(file).variables.items():
                if variable.role == "column" and id(variable) not in taken:
                    variables[variable.name.replace("/", "_") if key in variables else key] = variable
        return variables


@dataclass(slots=True, eq=False)
class _ByPlace(Mapping[str, Any]):
    """A tuple under names that many share. It takes half the memory of a dict."""

    places: Mapping[str, int]
    held: tuple[Any, ...]

    def __getitem__(self, name: str) -> Any:
        return self.held[self.places[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def _ambiguities(target: Target, matches: list[Match], inventory: Inventory) -> Iterator[str]:
    """A notice for a name such as a_b_c, which {label}_{id} cuts in one of two ways."""
    anchors = frozenset(inventory.anchors)
    for pattern in (target.files, target.variable):
        if not isinstance(pattern, Pattern) or not pattern.may_fit_several_ways:
            continue
        for match in matches:
            path = match.variable.name
            if pattern is target.files and (found := match_below(pattern, match.file.source.name, anchors)):
                path = match.file.source.name.removeprefix(found[0])
            if pattern.fits_another_way(path):
                values = zip(pattern.names, pattern.match(path) or ())
                shown = listing(f"{name}={value}" for name, value in values if not is_anonymous(name))
                yield f"{path} fits {pattern.text} in more than one way. It is read as {shown}."
                break
