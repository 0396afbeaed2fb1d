"""Everything that can be wrong with a committed manifest."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import ManifestError
from zarrloader.manifest.edits import standing_rules
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.model import Document
from zarrloader.manifest.recipe import spread
from zarrloader.manifest.versions import Versions
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.store import Store
from zarrloader.text import listing, plural


def check_manifest(store: Store, versions: Versions, document: Document, samples: bool) -> Iterator[str]:
    """One line for each problem. ``samples`` also reads the data, to compare the samples."""
    splits = {}
    for split in document.splits:
        try:
            splits[split] = versions.members(document, split)
            yield from _replay(versions, document, split, splits[split])
        except ManifestError as error:
            yield str(error)
    for (a, first), (b, second) in combinations(splits.items(), 2):
        if shared := first.overlap(second):
            yield f"{plural(shared, 'row')} overlap: they are in both {a} and {b}. Commit the manifest again."
    if samples and len(splits) > 1:
        yield from _leaking_groups(store, document, splits)
        yield from _identical_samples(store, splits)


def _replay(versions: Versions, document: Document, split: str, members: RowSet) -> Iterator[str]:
    for record in document.epochs.get(split, []):
        epoch = spread(document.order, members, split, record.epoch)
        blocks = versions.blocks(document.name, record.blocks)
        if epoch.digest() != record.sha256 or not np.array_equal(blocks, epoch.blocks()):
            yield f"Epoch {record.epoch} of {split} does not replay to its record in {document.ref}."


def _leaking_groups(store: Store, document: Document, splits: dict[str, RowSet]) -> Iterator[str]:
    scopes: dict[str, set[str]] = {}
    for rule in standing_rules(document.rules):
        if rule.group:
            drawn = rule.ratios or ("train", rule.held_out or "test")
            scopes.setdefault(rule.group, set()).update(drawn if rule.within else splits)
    for field, scope in scopes.items():
        labels = read_labels(store, field)
        present = {split: labels.sizes(members) > 0 for split, members in splits.items() if split in scope}
        for (a, first), (b, second) in combinations(present.items(), 2):
            if len(leaks := np.flatnonzero(first & second)):
                yield (
                    f"{plural(len(leaks), 'group')} of {field} leak between {a} and {b}: "
                    f"{listing(map(labels.name, leaks), 5)}. Move each whole: "
                    f"zarrloader manifest move REPO --where {field}=VALUE --to {a}"
                )


def _identical_samples(store: Store, splits: dict[str, RowSet]) -> Iterator[str]:
    fields = store.training_fields()
    # A sample under two labels is still a leak, so the largest field decides where there is an array.
    arrays = [field for field in fields if field.shape]
    fields = [max(arrays, key=store.row_bytes)] if arrays else [f for f in fields if f.name != "split"]
    hashes: Array = np.zeros(store.rows, np.uint64)
    for field in fields:
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        for start, rows in store.slabs(field):
            hashes[start : start + len(rows)] += rows.hashes()
    for (a, first), (b, second) in combinations(splits.items(), 2) if fields else ():
        ours, theirs = first.rows(), second.rows()
        copies = theirs[np.isin(hashes[theirs], hashes[ours])]
        if len(copies):
            twin = ours[np.argmax(hashes[ours] == hashes[copies[0]])]
            yield (
                f"{plural(len(copies), 'row')} of {b} are identical in {listing(f.name for f in fields)} to "
                f"rows of {a}: {listing(copies, 5)} (row {copies[0]} duplicates row {twin}). "
                "Drop the copies with `zarrloader manifest exclude`."
            )
