"""Gathers the report's section on the features that are constant, NaN or infinite."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.explore.batch_classes import evenly_spaced
from zarrloader.explore.layouts import functions_for
from zarrloader.explore.report.findings import Finding
from zarrloader.explore.stats import Stats, accumulate, has_stats
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.text import format_size, listing, plural
from zarrloader.views import Table

#: A large store is sampled at up to this many places. In a bucket, each place costs a request.
_MOST_PLACES = 256
#: At least this much of each field is read, however small its share of the store is.
_LEAST_FIELD_BYTES = 1 << 20
_MOST_NAMED_FEATURES = 3


class QualitySection(NamedTuple):
    table: Table
    note: str
    findings: list[Finding]


def quality_section(store: Store, most_fields: int, sampled_bytes: int) -> QualitySection:
    fields = [field for field in store.training_fields() if has_stats(field)]
    rows: list[list[str]] = []
    findings: list[Finding] = []
    note = "Every row was examined, excluded ones too."
    for field in fields[:most_fields]:
        stats = accumulate(store, field, _sample(store, field, sampled_bytes))
        feature_names = store.features(field.name)
        rows.append(_table_row(field, stats, feature_names))
        findings += _findings(field, stats, feature_names)
        if stats.rows < store.rows - len(store.erased):
            note = (
                f"Only a sample was examined: about {format_size(sampled_bytes)} from up to {_MOST_PLACES} evenly "
                "spaced places in the store, excluded rows too. repo.stats reads every row."
            )
    head = ["field", "rows examined", "values", "constant", "with NaN", "with infinity"]
    return QualitySection(Table(head, rows), note, findings)


def _sample(store: Store, field: Field, sampled_bytes: int) -> Iterator[Array]:
    """Yield row numbers from evenly spaced runs of whole chunks, up to the field's share of ``sampled_bytes``."""
    row_bytes = store.row_bytes(field)
    field_bytes = sampled_bytes * row_bytes / sum(map(store.row_bytes, store.fields.values()))
    wanted_rows = int(max(field_bytes, _LEAST_FIELD_BYTES) / row_bytes)
    if wanted_rows >= store.rows:
        yield from (_without_erased(store, *span) for span in spans(0, store.rows, store.slab_rows(field)))
        return
    chunk_rows = store.catalogue.chunk_rows
    places = max(2, min(_MOST_PLACES, wanted_rows // chunk_rows))
    run_rows = max(1, wanted_rows // places // chunk_rows) * chunk_rows
    starts = evenly_spaced(max(0, store.rows - run_rows), places) // chunk_rows * chunk_rows
    for start in np.unique(starts).tolist():
        yield _without_erased(store, start, min(store.rows, start + run_rows))


def _without_erased(store: Store, start: int, stop: int) -> Array:
    low, high = np.searchsorted(store.erased, [start, stop])
    return np.delete(np.arange(start, stop), store.erased[low:high] - start)


def _constant(stats: Stats) -> Array:
    return (stats.min == stats.max) & (stats.rows > 1)


def _infinite(stats: Stats) -> Array:
    return np.isinf(stats.min) | np.isinf(stats.max)


def _which(features: Array, names: Array | None) -> str:
    """Describe the features that a mask picks, as in "2 of 30 features (index 4, 9)"."""
    found = np.argwhere(features)
    first = found[:_MOST_NAMED_FEATURES].tolist()
    if names is not None:
        examples = listing(names[index] for (index,) in first)
    else:
        examples = "index " + listing(index[0] if len(index) == 1 else index for index in first)
    more = ", ..." if len(found) > len(first) else ""
    return f"{len(found):,} of {plural(features.size, 'feature')} ({examples}{more})"


def _table_row(field: Field, stats: Stats, feature_names: Array | None) -> list[str]:
    def cell(features: Array) -> str:
        if not features.any():
            return "no"
        return _which(features, feature_names) if features.ndim else "yes"

    low = np.fmin.reduce(stats.min, axis=None)
    high = np.fmax.reduce(stats.max, axis=None)
    faults = (_constant(stats), stats.nan_count > 0, _infinite(stats))
    return [field.name, f"{stats.rows:,}", f"{low:.4g} to {high:.4g}", *map(cell, faults)]


def _findings(field: Field, stats: Stats, feature_names: Array | None) -> Iterator[Finding]:
    def finding(fault: str, features: Array, advice: str) -> Finding:
        where = f" in {_which(features, feature_names)}" if features.ndim else ""
        return Finding(f"{field.name} {fault}{where}, among the {plural(stats.rows, 'row')} examined.", advice)

    if (missing := stats.nan_count > 0).any():
        advice = "One NaN in a batch makes the loss NaN. Fill it in with numpy.nan_to_num in the loader's transform"
        yield finding("has NaN", missing, f"{advice}, or drop those rows with zarrloader manifest exclude.")
    if (infinite := _infinite(stats)).any():
        advice = "Look for a division by zero or an overflow in the source, or use numpy.clip in a transform."
        yield finding("has infinite values", infinite, advice)
    if functions_for(field).constant_is_suspect and (constant := _constant(stats)).any():
        advice = (
            "A constant tells a model nothing, so check that the source is right. "
            "If it is, leave it out with the loader's features, or use repo.stats(...).standardise, which makes it 0."
        )
        yield finding("is constant", constant, advice)
