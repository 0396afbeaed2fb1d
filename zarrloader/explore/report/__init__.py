"""One self-contained page on whether the data is fit to train on.

Each module here gathers one section as plain text and pictures, and templates/report.html lays them out.
"""

from __future__ import annotations

import os
from typing import Any

from zarrloader.explore.overview import store_info
from zarrloader.explore.report.batches import batches_section
from zarrloader.explore.report.quality import quality_section
from zarrloader.explore.report.samples import samples_section
from zarrloader.explore.report.splits import splits_section
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.split_view import split_views
from zarrloader.manifest.summary import summarise
from zarrloader.manifest.tables import log_table
from zarrloader.storage.local import LocalStorage
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.text import format_shape, format_size, plural
from zarrloader.views import Table, render

#: What the quality checks read of a large store, so that the report takes seconds.
_SAMPLED_BYTES = 64 << 20
#: Limits that keep the page readable.
_MOST_FIELDS = 100
_MOST_FINDINGS = 12
_MOST_SKIPPED = 5
_MOST_VERSIONS = 50
_MOST_SPLITS_OF_A_VERSION = 6


def write_report(opened: Store, manifest: CommittedManifest, out: str) -> None:
    """``opened`` is the store as the user holds it. The manifest's may have had an append since."""
    store = manifest.store
    info = store_info(opened)
    summary = summarise(manifest)
    label = summary["label"]
    # Without a label, the files are the likeliest thing that the rows are sorted by.
    mixed_by = label or SOURCE_FILE
    labels = read_labels(store, mixed_by)

    splits = splits_section(summary)
    quality = quality_section(store, _MOST_FIELDS, _SAMPLED_BYTES)
    skipped = [f"{path} was skipped: {why}." for path, why in info["skipped"].items()]
    findings = [*summary["advice"], *skipped[:_MOST_SKIPPED], *splits.findings, *quality.findings]
    about = (
        f"{plural(info['rows'], 'row')} from {plural(info['source_files'], 'file')}, "
        f"{format_size(info['stored_bytes'])} stored, manifest {manifest.title}"
    )
    page = render(
        "report.html",
        name=info["path"].rstrip("/").rpartition("/")[2],
        about=about,
        findings=findings[:_MOST_FINDINGS],
        fields=_fields_table(info["fields"]),
        samples=samples_section(store, label, labels),
        splits=splits,
        mixing=batches_section(split_views(manifest), mixed_by, labels),
        quality=quality,
        history=log_table(manifest.log()[:_MOST_VERSIONS], f"{manifest.name}@", _MOST_SPLITS_OF_A_VERSION),
    )
    folder, key = os.path.split(os.path.abspath(os.path.expanduser(out)))
    LocalStorage(folder).write(key, page.encode())


def _fields_table(fields: dict[str, dict[str, Any]]) -> Table:
    rows = []
    for name, field in list(fields.items())[:_MOST_FIELDS]:
        raw, stored = field["raw_bytes"], field["stored_bytes"]
        kind = [format_shape(tuple(field["shape"])), field["dtype"], field["layout"], field["codec"]]
        rows.append([name, *kind, format_size(raw), format_size(stored), f"{raw / max(1, stored):,.1f}x"])
    return Table(["field", "sample", "type", "layout", "codec", "as an array", "stored", "compression"], rows)
