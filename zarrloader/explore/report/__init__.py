"""Writes the report: one self-contained HTML page on whether the data is fit to train on.

Each module here gathers one section as plain text and pictures, and templates/report.html lays the sections out.
"""

from __future__ import annotations

from typing import Any

from zarrloader.explore.overview import store_info
from zarrloader.explore.report.batches import batches_section
from zarrloader.explore.report.findings import from_advice, skipped_sources
from zarrloader.explore.report.quality import quality_section
from zarrloader.explore.report.samples import samples_section
from zarrloader.explore.report.splits import splits_section
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.display import log_table
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.split_view import split_views
from zarrloader.manifest.summary import summarise
from zarrloader.storage.outputs import write_outputs
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.text import format_shape, format_size, plural
from zarrloader.views import Table, render

#: The quality checks read only this much of a large store, so that the report takes seconds.
_SAMPLED_BYTES = 64 << 20
#: Every report has these lines in its head. A file that has them may be replaced without ``--force``.
_MARK = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width,initial-scale=1">
<link rel="icon" href="data:,">"""
#: Limits that keep the page readable.
_MOST_FIELDS = 100
_MOST_FINDINGS = 12
_MOST_VERSIONS = 50
_MOST_SPLITS_OF_A_VERSION = 6


def write_report(manifest: CommittedManifest, out: str, force: bool) -> None:
    store = manifest.store
    info = store_info(store)
    summary = summarise(manifest)
    label = summary["label"]
    # Without a label, the files are the likeliest thing that the rows are sorted by.
    labels = read_labels(store, label or SOURCE_FILE)
    views = split_views(manifest)

    splits = splits_section(summary, views)
    quality = quality_section(store, _MOST_FIELDS, _SAMPLED_BYTES)
    findings = [
        *skipped_sources(info["skipped"]),
        *map(from_advice, summary["advice"]),
        *splits.findings,
        *quality.findings,
    ]
    about = (
        f"{plural(info['rows'], 'row')} from {plural(info['source_files'], 'file')}, "
        f"{format_size(info['stored_bytes'])} stored, manifest {manifest.title}"
    )
    page = render(
        "report.html",
        name=info["path"].rstrip("/").rpartition("/")[2],
        about=about,
        findings=findings[:_MOST_FINDINGS],
        further_findings=findings[_MOST_FINDINGS:],
        fields=_fields_table(info["fields"]),
        samples=samples_section(store, label, labels),
        splits=splits,
        mixing=batches_section(views, summary, labels),
        quality=quality,
        history=log_table(manifest.log()[:_MOST_VERSIONS], f"{manifest.name}@", _MOST_SPLITS_OF_A_VERSION),
    )
    write_outputs({out: page.encode()}, force, lambda beginning: _MARK in beginning)


def _fields_table(fields: dict[str, dict[str, Any]]) -> Table:
    rows = []
    for name, field in list(fields.items())[:_MOST_FIELDS]:
        raw, stored = field["raw_bytes"], field["stored_bytes"]
        kind = [format_shape(tuple(field["shape"])), field["dtype"], field["layout"], field["codec"]]
        rows.append([name, *kind, format_size(raw), format_size(stored), f"{raw / max(1, stored):,.1f}x"])
    head = ["field", "shape of a sample", "type", "layout", "codec", "as an array", "stored", "compression"]
    return Table(head, rows)
