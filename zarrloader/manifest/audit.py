"""Everything that can be wrong with a committed manifest."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import ManifestError
from zarrloader.manifest.committed import CommittedManifest, lagging, require_same_data
from zarrloader.manifest.history import is_behind, unpublished_id
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.model import Document
from zarrloader.manifest.planner import Planner
from zarrloader.manifest.versions import Versions
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.text import listing, plural

#: Odd, with well-spread bits, so that a row's hash depends on which field holds which value.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def audit(manifest: CommittedManifest) -> list[str]:
    """One line for each problem. This also reads the data, to compare the samples."""
    splits, problems = _read_splits(manifest.versions, manifest.document)
    if len(splits) > 1:
        problems += _leaking_groups(manifest.store, manifest.document, splits)
        problems += _identical_samples(manifest.store, splits)
    return problems


def leaking_groups(manifest: CommittedManifest) -> list[str]:
    """The part of an audit that reads only the fields of groups."""
    return list(_leaking_groups(manifest.store, manifest.document, manifest.all_members()))


def audit_every_version(store: Store) -> list[str]:
    """One line for each problem in the files of any manifest. No data is read."""
    versions = Versions(store.storage)
    problems: list[str] = []
    for name, numbers in versions.list().items():
        for number in range(1, max(numbers) + 1):
            try:
                document = versions.resolve(f"{name}@{number}")
                problems += _read_splits(versions, document)[1]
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


def _read_splits(versions: Versions, document: Document) -> tuple[dict[str, RowSet], list[str]]:
    """The splits that can be read, and what is damaged or overlaps."""
    splits = {}
    problems: list[str] = []
    for split in document.splits:
        try:
            splits[split] = versions.members(document, split)
            problems += _replay(versions, document, split, splits[split])
        except ManifestError as error:
            problems.append(str(error))
    for (a, first), (b, second) in combinations(splits.items(), 2):
        if shared := first.overlap(second):
            problems.append(
                f"{plural(shared, 'row')} overlap: they are in both {a} and {b}. Commit the manifest again."
            )
    return splits, problems


def _replay(versions: Versions, document: Document, split: str, members: RowSet) -> Iterator[str]:
    planner = Planner(document.order, members, split)
    for record in document.epochs.get(split, []):
        epoch = planner.shuffled(record.epoch)
        as_listed = not record.blocks or np.array_equal(versions.blocks(document.name, record.blocks), epoch.blocks())
        if epoch.digest() != record.sha256 or not as_listed:
            yield f"Epoch {record.epoch} of {split} does not replay to its record in {document.ref}."


def _leaking_groups(store: Store, document: Document, splits: dict[str, RowSet]) -> Iterator[str]:
    # For each grouping field, the splits that a draw promised to keep its groups apart in.
    scopes: dict[str, set[str]] = {}
    for rule in document.standing_rules:
        if rule.group:
            drawn = rule.ratios or ("train", rule.held_out or "test")
            scopes.setdefault(rule.group, set()).update(drawn if rule.within else splits)
    for field, scope in scopes.items():
        labels = read_labels(store, field)
        present = {split: labels.sizes(members) > 0 for split, members in splits.items() if split in scope}
        for (a, first), (b, second) in combinations(present.items(), 2):
            leaks = np.flatnonzero(first & second)
            if len(leaks):
                yield (
                    f"{plural(len(leaks), 'group')} of {field} leak between {a} and {b}: "
                    f"{listing(map(labels.name, leaks), 5)}. Move each whole: "
                    f"zarrloader manifest move REPO --where {field}=VALUE --to {a}"
                )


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


def _identical_samples(store: Store, splits: dict[str, RowSet]) -> Iterator[str]:
    fields = _identifying_fields(store)
    if not fields:
        return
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
