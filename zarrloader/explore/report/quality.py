"""The section on features that are constant, NaN or infinite."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.explore.layouts import explorer_of
from zarrloader.explore.mixing import evenly_spaced
from zarrloader.explore.stats import Stats, accumulate, feature_shape, has_stats
from zarrloader.rows import Rows
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.text import format_size, listing, plural
from zarrloader.views import Table

#: Each place costs a request to a bucket.
_MOST_PLACES = 256
#: A field whose share of the sample would be less is cheap enough to read this much of anyway.
_LEAST_FIELD_BYTES = 1 << 20


class QualitySection(NamedTuple):
    table: Table
    note: str
    findings: list[str]


def quality_section(store: Store, most_fields: int, sampled_bytes: int) -> QualitySection:
    fields = [field for field in store.training_fields() if has_stats(field)]
    rows: list[list[str]] = []
    findings: list[str] = []
    note = "Every row was examined; nothing was sampled."
    for field in fields[:most_fields]:
        stats = accumulate(field, _sample(store, field, sampled_bytes))
        rows.append(_table_row(field, stats, store.features(field.name)))
        findings += _findings(field, stats)
        if stats.rows < store.rows:
            note = (
                f"Sampled: runs of rows from up to {_MOST_PLACES} evenly spaced places in the store, about "
                f"{format_size(sampled_bytes)} in all. repo.stats reads every row."
            )
    return QualitySection(Table(["field", "rows examined", "range", "constant", "with NaN"], rows), note, findings)


def _sample(store: Store, field: Field, sampled_bytes: int) -> Iterator[Rows]:
    """Whole chunks, evenly spaced, up to the field's share of the bytes."""
    row_bytes = store.row_bytes(field)
    field_bytes = sampled_bytes * row_bytes / sum(map(store.row_bytes, store.fields.values()))
    wanted_rows = int(max(field_bytes, _LEAST_FIELD_BYTES) / row_bytes)
    if wanted_rows >= store.rows:
        yield from (rows for _, rows in store.slabs(field))
        return
    chunk_rows = store.catalogue.chunk_rows
    places = max(2, min(_MOST_PLACES, wanted_rows // chunk_rows))
    run_rows = max(1, wanted_rows // places // chunk_rows) * chunk_rows
    starts = evenly_spaced(max(0, store.rows - run_rows), places) // chunk_rows * chunk_rows
    for start in np.unique(starts).tolist():
        yield store.slice(field, start, min(store.rows, start + run_rows))


def _constant(stats: Stats) -> Array:
    return (stats.min == stats.max) & (stats.rows > 1)


def _table_row(field: Field, stats: Stats, feature_names: Array | None) -> list[str]:
    def which(features: Array) -> str:
        found = np.flatnonzero(features)
        if not len(found):
            return "none"
        if not feature_shape(field):
            return "yes"
        return f"{len(found):,}: {listing(found if feature_names is None else feature_names[found], 3)}"

    low = np.fmin.reduce(stats.min, axis=None)
    high = np.fmax.reduce(stats.max, axis=None)
    return [field.name, f"{stats.rows:,}", f"{low:.4g} to {high:.4g}", which(_constant(stats)), which(stats.nan_count)]


def _findings(field: Field, stats: Stats) -> Iterator[str]:
    faults = {
        "has NaN": stats.nan_count > 0,
        "is infinite": np.isinf(stats.min) | np.isinf(stats.max),
    }
    if explorer_of(field).constant_is_suspect:
        faults["is constant"] = _constant(stats)
    for fault, features in faults.items():
        if features.any():
            where = f" in {plural(int(features.sum()), 'feature')}" if feature_shape(field) else ""
            yield f"{field.name} {fault}{where}, over the {stats.rows:,} rows examined."
