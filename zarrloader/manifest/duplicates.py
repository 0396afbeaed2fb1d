"""Finds samples that are stored more than once, even under different ids, since a copy in another split is a leak.

Rows are compared by a hash of the fields that hold the sample itself. Ids and added fields are left out.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.order.rowset import RowSet
from zarrloader.store.large_rows import slabs_of_rows
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.store import Store
from zarrloader.text import is_held_out, listing, plural

#: Odd, with well-spread bits, so that a row's hash depends on which field holds which value.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ID_NAME = re.compile(
    r"(?:^|[^A-Za-z])(?i:id|ids|idx|index|uid|uuid|guid|key|filename|file|path|url|barcode|obs_names)$"
    r"|[a-z](?:Id|ID)$|^(?i:id[^a-z]|unnamed)"
)
#: One word with a digit in it, such as img_0042.
_ID_TEXT = re.compile(r"(?=.*[0-9])[\w.:/@-]{1,100}")
#: This many rows are examined to tell whether a field only numbers the rows.
_SAMPLED_ROWS = 1 << 16
#: Fields whose values each have more rows than this, on average, hold classes and not samples.
_MOST_ROWS_PER_SAMPLE = 20


class SampleHashes(NamedTuple):
    fields: list[Field]
    hashes: Array


def hash_samples(store: Store, names: str | Iterable[str] | None = None) -> SampleHashes | None:
    """A hash for each row, over the named fields or else over those that seem to hold the sample. None if none do."""
    if names is not None:
        if not (fields := store.pick(names)):
            raise UsageError("fields is empty. Name the fields to compare, or leave it out.")
        return SampleHashes(fields, _row_hashes(store, fields))
    holding_samples = None
    for fields in _choices_of_fields(store):
        found = SampleHashes(fields, _row_hashes(store, fields))
        if len(np.unique(found.hashes)) * _MOST_ROWS_PER_SAMPLE > store.rows:
            return found
        if any(field.shape or field.kind == "text" or field.dtype.kind == "f" for field in fields):
            holding_samples = holding_samples or found
    return holding_samples


def _choices_of_fields(store: Store) -> Iterator[list[Field]]:
    """Yield the sets of fields that might hold the sample, best first.

    The caller takes the first that tells rows apart.
    """
    # Fields that were added later, such as predictions, may differ between two copies of a sample.
    ingested = store.as_of(store.catalogue.history[0].id).fields
    fields = [f for f in store.fields.values() if f.name in ingested and f.name not in ("split", *PROVENANCE)]
    fields = [field for field in fields if not _numbers_the_rows(store, field)]
    content = [field for field in fields if field.shape or not (_ID_NAME.search(field.name) or field.kind == "time")]

    # A sample under two labels is still a leak, so an array or text that outweighs the rest decides alone.
    largest = sorted((field for field in content if field.shape), key=store.row_bytes, reverse=True)[:1]
    texts = [field for field in content if field.kind == "text"]
    rest = largest or [field for field in content if field not in texts]
    main = texts if _bytes(store, texts) > _bytes(store, rest) else largest
    tried: list[list[Field]] = [[]]
    for choice in (main, content, fields):
        if choice not in tried:
            tried.append(choice)
            yield choice


def _bytes(store: Store, fields: list[Field]) -> float:
    return sum(map(store.row_bytes, fields))


def _numbers_the_rows(store: Store, field: Field) -> bool:
    """Whether no value repeats, and the name or the values are those of an id."""
    if field.shape:
        return False
    values = store.decode(field, store.slice(field, 0, min(store.rows, _SAMPLED_ROWS)).to_dense()).tolist()
    if len(set(values)) < len(values):
        return False
    if field.kind in ("text", "category") and all(_ID_TEXT.fullmatch(value or "0") for value in values):
        return True
    return bool(_ID_NAME.search(field.name)) or (field.kind != "category" and field.dtype.kind in "iu")


def _row_hashes(store: Store, fields: list[Field]) -> Array:
    hashes = np.zeros(store.rows, np.uint64)
    for field in fields:
        hashes *= _HASH_MULTIPLIER
        for place, values in slabs_of_rows(store, field, np.arange(store.rows)):
            hashes[place] += values.hashes()
    return hashes


def held_out_duplicates(store: Store, splits: Mapping[str, RowSet], names: str | Iterable[str] | None) -> Array:
    """The held-out rows that are identical to some training row."""
    samples = hash_samples(store, names)
    if samples is None:
        raise UsageError(
            f"Apart from ids, no fields of {store.storage.url} tell its samples apart, so rows would be equal by "
            f"chance. Name the fields to compare, from {listing(store.fields)}."
        )
    held_out = RowSet.union(rows for name, rows in splits.items() if is_held_out(name)).rows()
    training = RowSet.union(rows for name, rows in splits.items() if not is_held_out(name)).rows()
    return held_out[np.isin(samples.hashes[held_out], samples.hashes[training])]


def identical_samples(samples: SampleHashes, splits: Mapping[str, RowSet]) -> Iterator[str]:
    """Yield a line for each pair of splits that have identical samples."""
    fields, hashes = samples
    for (a, first), (b, second) in combinations(splits.items(), 2):
        ours, theirs = first.rows(), second.rows()
        copies = theirs[np.isin(hashes[theirs], hashes[ours])]
        if len(copies):
            twin = ours[np.argmax(hashes[ours] == hashes[copies[0]])]
            way_on = "Drop the copies with `zarrloader manifest exclude`."
            if is_held_out(a) != is_held_out(b):
                way_on += " `manifest duplicates` lists the held-out ones."
            yield (
                f"{plural(len(copies), 'row')} of {b} {'is' if len(copies) == 1 else 'are'} identical in "
                f"{listing(f.name for f in fields)} to {'a row' if len(copies) == 1 else 'rows'} "
                f"of {a}: {listing(copies, 5)} (row {copies[0]} duplicates row {twin}). {way_on}"
            )
