"""Looks for damage and leaks in a manifest, for ``Manifest.check`` and ``verify``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import combinations

import numpy as np

from zarrloader.errors import ManifestError
from zarrloader.manifest.committed import CommittedManifest, describe_lag, require_same_data
from zarrloader.manifest.duplicates import hash_samples, identical_samples
from zarrloader.manifest.history import is_behind, unpublished_id
from zarrloader.manifest.leaks import groups_on_both_sides, out_of_order, out_of_time
from zarrloader.manifest.model import Document, Rule
from zarrloader.manifest.planner import EpochPlanner
from zarrloader.manifest.repeats import rules_in_force
from zarrloader.manifest.versions import Versions
from zarrloader.order.rowset import RowSet
from zarrloader.store.row_times import row_times
from zarrloader.store.store import Store
from zarrloader.text import listing, plural


class Findings(list[str]):
    """A list with one line for each problem.

    ``checked`` and ``not_checked`` say what was looked for, and what was not.
    """

    def __init__(self) -> None:
        super().__init__()
        self.checked: list[str] = []
        self.not_checked: list[str] = []


def audit(manifest: CommittedManifest) -> Findings:
    """Check one version for damage, overlap, leaking groups, rows out of order and duplicates.

    This reads the data too.
    """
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
    for fields, scope in scopes.items():
        what = f"values of {'/'.join(fields)} that are in two of {listing(scope)}"
        look_for(what, _leaking_groups(store, fields, scope))
    for rule in _ordered_rules(document):
        stretches = {name: splits[name] for name in rule.made_splits if name in splits}
        series = rule.group_fields
        each = f" for each {'/'.join(series)}" if series else ""
        look_for(f"rows out of the order {listing(stretches)}{each}", out_of_order(store, series, stretches))
        if time := row_times(store):
            look_for(f"values of {time.name} out of that order", out_of_time(store, time, series, stretches))
    if samples := hash_samples(store):
        names = listing(field.name for field in samples.fields)
        look_for(f"samples in two splits that are identical in {names}", identical_samples(samples, splits))

    if scopes:
        findings.not_checked.append(f"groups other than those of {listing(map('/'.join, scopes))}")
    elif not any(rule.group for rule in _ordered_rules(document)):
        findings.not_checked.append("groups, such as a patient's rows, since no rule keeps any together")
    if samples:
        findings.not_checked.append("samples that are alike but not identical")
    else:
        findings.not_checked.append("identical samples, since only ids tell the rows apart")
    return findings


def leaking_groups(manifest: CommittedManifest) -> list[str]:
    """The part of an audit that reads only the fields of groups."""
    scopes = _group_scopes(manifest.document, manifest.all_members())
    return [line for fields, scope in scopes.items() for line in _leaking_groups(manifest.store, fields, scope)]


def audit_every_version(store: Store) -> list[str]:
    """One line for each problem in the files of any manifest. No data is read."""
    versions = Versions.of(store)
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
    """Report a latest version that lags behind the store, and raise if it describes other data."""
    if is_behind(store, latest):
        yield describe_lag(store, latest)
    elif latest.data.id != store.id and latest.data.id != unpublished_id(store.storage):
        require_same_data(store.newest(), latest, latest.ref)


def _read_splits(
    document: Document, members: Callable[[str], RowSet], versions: Versions | None
) -> tuple[dict[str, RowSet], list[str]]:
    """The splits that can be read, and a line for each damaged part.

    ``versions`` holds the recorded block orders. It is None for a manifest from a file, which has none stored.
    """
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
    """Compute each recorded epoch again, and report those that differ from their records."""
    planner = EpochPlanner(document.order, members, split)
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
            yield f"{a} and {b} overlap in {plural(shared, 'row')}. Commit the manifest again."


def _group_scopes(document: Document, splits: dict[str, RowSet]) -> dict[tuple[str, ...], dict[str, RowSet]]:
    """For the fields of each kind of group, the splits of which a rule has promised that they share no group."""
    names: dict[tuple[str, ...], set[str]] = {}
    for rule in rules_in_force(document):
        if rule.group_fields and rule.draws:
            scope = rule.made_splits if rule.divided_splits else splits
            names.setdefault(tuple(rule.group_fields), set()).update(scope)
    return {fields: {split: splits[split] for split in splits if split in scope} for fields, scope in names.items()}


def _leaking_groups(store: Store, fields: tuple[str, ...], splits: dict[str, RowSet]) -> Iterator[str]:
    where = " ".join(f"--where {field}=VALUE" for field in fields)
    for problem in groups_on_both_sides(store, list(fields), splits):
        yield f"{problem} Move each whole: zarrloader manifest move REPO {where} --to SPLIT"


def _ordered_rules(document: Document) -> list[Rule]:
    return [rule for rule in rules_in_force(document) if rule.ordered]
