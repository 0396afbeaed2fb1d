"""Everything that can be wrong with a manifest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import combinations

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import ManifestError
from zarrloader.manifest.committed import CommittedManifest, lagging, require_same_data
from zarrloader.manifest.history import is_behind, unpublished_id
from zarrloader.manifest.labels import read_classes, read_labels, scalar_slabs, time_field
from zarrloader.manifest.model import Document, Rule
from zarrloader.manifest.planner import Planner
from zarrloader.manifest.versions import Versions
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.text import listing, plural

#: Odd, with well-spread bits, so that a row's hash depends on which field holds which value.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Findings(list[str]):
    """One line for each problem, with what was looked for and what was not."""

    def __init__(self) -> None:
        super().__init__()
        self.checked: list[str] = []
        self.not_checked: list[str] = []


def audit(manifest: CommittedManifest) -> Findings:
    """This also reads the data, to compare the samples."""
    store, document = manifest.store, manifest.document
    findings = Findings()

    def look_for(what: str, problems: Iterable[str]) -> None:
        findings.checked.append(what)
        findings.extend(problems)

    if manifest.version:
        splits, damage = _read_splits(document, partial(manifest.versions.members, document), manifest.versions)
    else:
        splits, damage = _read_splits(document, manifest.members, None)
    epochs = sum(len(document.epochs.get(split, [])) for split in splits)
    records = f"{plural(len(document.splits), 'split')} and {plural(epochs, 'recorded epoch')}"
    look_for(f"damage, by the digests of {records}", damage)
    if len(splits) < 2:
        findings.not_checked.append("leaks, since there are no two splits to compare")
        return findings

    look_for("rows that are in two splits", _overlaps(splits))
    scopes = _group_scopes(document, splits)
    for field, scope in scopes.items():
        look_for(f"values of {field} that are in two of {listing(scope)}", _leaking_groups(store, field, scope))
    for rule in _ordered_rules(document):
        stretches = {name: splits[name] for name in rule.made_splits if name in splits}
        each = f" for each {rule.group}" if rule.group else ""
        look_for(f"rows out of the order {listing(stretches)}{each}", _out_of_order(store, rule.group, stretches))
        if time := time_field(store):
            look_for(f"values of {time.name} out of that order", _out_of_time(store, time, rule.group, stretches))
    if fields := _identifying_fields(store):
        names = listing(field.name for field in fields)
        look_for(f"samples in two splits that are identical in {names}", _identical_samples(store, fields, splits))

    if scopes:
        findings.not_checked.append(f"groups other than those of {listing(scopes)}")
    elif not any(rule.group for rule in _ordered_rules(document)):
        findings.not_checked.append("groups, such as a patient's rows, since no rule keeps any together")
    findings.not_checked.append("samples that are alike but not identical" if fields else "identical samples")
    return findings


def leaking_groups(manifest: CommittedManifest) -> list[str]:
    """The part of an audit that reads only the fields of groups."""
    scopes = _group_scopes(manifest.document, manifest.all_members())
    return [line for field, scope in scopes.items() for line in _leaking_groups(manifest.store, field, scope)]


def audit_every_version(store: Store) -> list[str]:
    """One line for each problem in the files of any manifest. No data is read."""
    versions = Versions(store.storage)
    problems: list[str] = []
    for name, numbers in versions.list().items():
        for number in range(1, max(numbers) + 1):
            try:
                document = versions.resolve(f"{name}@{number}")
                splits, damage = _read_splits(document, partial(versions.members, document), versions)
                problems += [*damage, *_overlaps(splits)]
                if number == max(numbers):
                    problems += _disagreement(store, document)
            except ManifestError as error:
                problems.append(str(error))
    return problems


def _disagreement(store: Store, latest: Document) -> Iterator[str]:
    if is_behind(store, latest):
        yield lagging(store, latest)
    elif latest.data.id != store.id and latest.data.id != unpublished_id(store.storage):
        require_same_data(store.newest(), latest, latest.ref)


def _read_splits(
    document: Document, members: Callable[[str], RowSet], versions: Versions | None
) -> tuple[dict[str, RowSet], list[str]]:
    """The splits that can be read, and what is damaged. ``versions`` has the epochs' lists of blocks, if any does."""
    splits = {}
    problems: list[str] = []
    for split in document.splits:
        try:
            splits[split] = members(split)
            problems += _replay(versions, document, split, splits[split])
        except ManifestError as error:
            problems.append(str(error))
    return splits, problems


def _replay(versions: Versions | None, document: Document, split: str, members: RowSet) -> Iterator[str]:
    planner = Planner(document.order, members, split)
    for record in document.epochs.get(split, []):
        epoch = planner.shuffled(record.epoch)
        replays = epoch.digest() == record.sha256
        if versions and record.blocks:
            replays &= np.array_equal(versions.blocks(document.name, record.blocks), epoch.blocks())
        if not replays:
            where = document.ref if versions else "the export"
            yield f"Epoch {record.epoch} of {split} does not replay to its record in {where}."


def _overlaps(splits: dict[str, RowSet]) -> Iterator[str]:
    for (a, first), (b, second) in combinations(splits.items(), 2):
        if shared := first.overlap(second):
            yield f"{plural(shared, 'row')} overlap: they are in both {a} and {b}. Commit the manifest again."


def _group_scopes(document: Document, splits: dict[str, RowSet]) -> dict[str, dict[str, RowSet]]:
    """For each grouping field, the splits that a draw promised to keep its groups apart in."""
    names: dict[str, set[str]] = {}
    for rule in document.standing_rules:
        if rule.group and rule.draws:
            names.setdefault(rule.group, set()).update(rule.made_splits if rule.within else splits)
    return {field: {split: splits[split] for split in splits if split in scope} for field, scope in names.items()}


def _leaking_groups(store: Store, field: str, splits: dict[str, RowSet]) -> Iterator[str]:
    labels = read_labels(store, field)
    present = {split: labels.sizes(members) > 0 for split, members in splits.items()}
    for (a, first), (b, second) in combinations(present.items(), 2):
        leaks = np.flatnonzero(first & second)
        if len(leaks):
            yield (
                f"{plural(len(leaks), 'group')} of {field} leak between {a} and {b}: "
                f"{listing(map(labels.name, leaks), 5)}. Move each whole: "
                f"zarrloader manifest move REPO --where {field}=VALUE --to {a}"
            )


def _ordered_rules(document: Document) -> list[Rule]:
    return [rule for rule in document.standing_rules if rule.ordered and rule.first_row == 0]


def _out_of_order(store: Store, group: str | None, stretches: dict[str, RowSet]) -> Iterator[str]:
    """``stretches`` are splits that should follow one another in each series."""
    series = read_classes(store, group)
    for (a, earlier), (b, later) in combinations(stretches.items(), 2):
        last_of_earlier = np.full(len(series), -1)
        for rows in earlier.slabs():
            np.maximum.at(last_of_earlier, series.codes[rows], rows)
        early = np.concatenate([rows[rows < last_of_earlier[series.codes[rows]]] for rows in later.slabs()])
        if len(early):
            same = f" of the same {group}" if group else ""
            yield (
                f"{plural(len(early), 'row')} of {b} come before a row of {a}{same}: row {early[0]} before row "
                f"{last_of_earlier[series.codes[early[0]]]}, for one. Move them back, or split with --ordered again."
            )


def _out_of_time(store: Store, time: Field, group: str | None, stretches: dict[str, RowSet]) -> Iterator[str]:
    series = read_classes(store, group)
    limits = np.iinfo(np.int64)
    first, last = ({name: np.full(len(series), end) for name in stretches} for end in (limits.max, limits.min))
    for rows, times in scalar_slabs(store, time):
        for name, members in stretches.items():
            own = members.mask(rows.start, rows.stop) & ~np.isnat(times)
            np.minimum.at(first[name], series.codes[rows][own], times[own].view(np.int64))
            np.maximum.at(last[name], series.codes[rows][own], times[own].view(np.int64))
    for a, b in combinations(stretches, 2):
        for code in np.flatnonzero(first[b] < last[a])[:1]:
            begins, ends = np.array([first[b][code], last[a][code]]).view(time.dtype)
            of_series = f" for the {group} {series.name(code)}" if group else ""
            yield (
                f"{time.name} begins at {begins} in {b}{of_series}, before it ends at {ends} in {a}. --ordered goes by "
                f"rows, which are not in order of time. Use --group for each series, or --holdout '{time.name}>=DATE'."
            )


def overlapping_times(manifest: CommittedManifest) -> Iterator[str]:
    """The part of an audit that says whether splits which were cut in order also follow one another in time."""
    if time := time_field(manifest.store):
        for rule in _ordered_rules(manifest.document):
            stretches = {name: manifest.members(name) for name in rule.made_splits if name in manifest.split_rows}
            yield from _out_of_time(manifest.store, time, rule.group, stretches)


def _identifying_fields(store: Store) -> list[Field]:
    fields = store.training_fields()
    # A sample under two labels is still a leak, so the largest field decides where there is an array.
    if arrays := [field for field in fields if field.shape]:
        return [max(arrays, key=store.row_bytes)]
    return [field for field in fields if field.name != "split"]


def _row_hashes(store: Store, fields: list[Field]) -> Array:
    hashes = np.zeros(store.rows, np.uint64)
    for field in fields:
        hashes *= _HASH_MULTIPLIER
        for start, rows in store.slabs(field):
            hashes[start : start + len(rows)] += rows.hashes()
    return hashes


def _identical_samples(store: Store, fields: list[Field], splits: dict[str, RowSet]) -> Iterator[str]:
    hashes = _row_hashes(store, fields)
    for (a, first), (b, second) in combinations(splits.items(), 2):
        ours, theirs = first.rows(), second.rows()
        copies = theirs[np.isin(hashes[theirs], hashes[ours])]
        if len(copies):
            twin = ours[np.argmax(hashes[ours] == hashes[copies[0]])]
            yield (
                f"{plural(len(copies), 'row')} of {b} are identical in {listing(f.name for f in fields)} to "
                f"rows of {a}: {listing(copies, 5)} (row {copies[0]} duplicates row {twin}). "
                "Drop the copies with `zarrloader manifest exclude`."
            )
