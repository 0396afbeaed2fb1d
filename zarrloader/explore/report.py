"""One self-contained page on whether the data is fit to train on."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.explore.mixing import strips
from zarrloader.explore.pictures import class_colours, draw_sample, png
from zarrloader.explore.stats import accumulate, has_stats
from zarrloader.manifest.labels import Labels, read_labels
from zarrloader.manifest.manifest import Manifest
from zarrloader.manifest.summary import BATCH, SCORED_ROWS
from zarrloader.repository import Repository
from zarrloader.rows import Rows
from zarrloader.storage.local import LocalStorage
from zarrloader.store.schema import SOURCE_FILE, Field
from zarrloader.store.store import Store
from zarrloader.text import format_shape, format_size, listing, plural, printable
from zarrloader.views import html_table

_SAMPLED_BYTES = 64 << 20
_MOST_PLACES = 256
_MOST_FIELDS, _MOST_CLASSES, _MOST_SPLITS, _SAMPLES = 100, 24, 12, 6
#: A sample of up to this many values is listed, not drawn.
_MOST_LISTED = 8
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;color:#1d2430;background:#fff;max-width:980px;margin:2em auto;padding:0 1em}
h1{font-size:1.6em;margin:0;overflow-wrap:anywhere}h3{font-size:1em;margin:1em 0 .3em}
h2{font-size:1.15em;margin:1.8em 0 .5em;padding-bottom:.2em;border-bottom:1px solid #d8dde5}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:.2em 1.4em .2em 0;overflow-wrap:anywhere;vertical-align:top}
th,.note,figcaption{color:#596374;font-size:.9em;font-weight:500}
.verdict{padding:.6em 1em;margin:.6em 0;border-left:4px solid #2c8a57;background:#eef8f2;overflow-wrap:anywhere}
.verdict.warn{border-color:#c9780a;background:#fdf5e7}
.grid{display:grid;grid-template-columns:repeat(3,1fr);gap:1em}figure{margin:0;min-width:0;overflow-wrap:anywhere}
svg{width:100%;background:#f5f7fa;display:block}path{fill:none;stroke-width:1}
img{image-rendering:pixelated;display:block;width:100%}
.sample{height:130px;object-fit:contain;object-position:left}.strip{height:96px;margin:.2em 0 .7em}
.legend span{display:inline-block;margin-right:1em}
.legend i{display:inline-block;width:.8em;height:.8em;margin-right:.3em}
"""


def _text(value: object) -> str:
    return escape(printable(value))


def _note(text: str) -> str:
    return f'<p class="note">{_text(text)}</p>'


def _fields(info: dict[str, Any]) -> Iterator[str]:
    rows = [
        [name, format_shape(tuple(f["shape"])), f["dtype"], f["layout"], f["codec"], format_size(f["raw_bytes"]),
         format_size(f["stored_bytes"]), f"{f['raw_bytes'] / max(1, f['stored_bytes']):,.1f}x"]
        for name, f in list(info["fields"].items())[:_MOST_FIELDS]
    ]  # fmt: skip
    yield "<h2>Fields</h2>"
    yield html_table(["field", "sample", "type", "layout", "codec", "as an array", "stored", "compression"], rows)


def _samples(store: Store, label: str | None, labels: Labels | None) -> Iterator[str]:
    listed = [field for field in store.training_fields() if math.prod(field.shape) <= _MOST_LISTED]
    drawn = [field for field in store.training_fields() if field not in listed]
    rows = np.unique(np.linspace(0, store.rows - 1, _SAMPLES).astype(np.int64))
    yield "<h2>Samples</h2>" + _note(f"{plural(len(rows), 'row')}, evenly spaced through the store.")
    for field in drawn[:4]:
        yield f'<h3>{_text(field.name)}</h3><div class="grid">'
        for row in rows:
            picture, words = draw_sample(store.dense(field, np.array([row]))[0], field.layout == "sparse")
            named = f", {label} {labels.name(labels.codes[row])}" if labels else ""
            yield f"<figure>{picture}<figcaption>{_text(f'row {row:,}{named}: {words}')}</figcaption></figure>"
        yield "</div>"
    if fields := [field for field in listed if field.shape or not drawn][:10]:
        columns = [store.decode(field, store.dense(field, rows)).reshape(len(rows), -1).tolist() for field in fields]
        cells = [
            [f"{row:,}", *(", ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in cell) for cell in values)]
            for row, *values in zip(rows.tolist(), *columns)
        ]
        yield "<h3>Small fields</h3>" + html_table(["row", *(field.name for field in fields)], cells)


def _splits(summary: dict[str, Any], findings: list[str]) -> Iterator[str]:
    splits = dict(list(summary["splits"].items())[:_MOST_SPLITS])
    yield "<h2>Splits</h2>"
    rows = [
        [name, f"{s['rows']:,}", f"{s['rows'] / summary['rows']:.1%}", f"{s['read_factor']:.2f}x",
         "" if s["mixing"] is None else f"{s['mixing']:.2f}"]
        for name, s in splits.items()
    ]  # fmt: skip
    head = ["split", "rows", "share", "reads", *["mixing"] * bool(summary["label"])]
    yield html_table(head, [row[: len(head)] for row in rows])
    yield _note(
        f"Reads: bytes read for each byte used. {plural(summary['excluded'], 'row')} excluded."
        + f" Only the first {_MOST_SPLITS} splits are shown." * (len(summary["splits"]) > _MOST_SPLITS)
    )
    if not summary["label"]:
        return
    totals: dict[str, int] = {}
    for split in splits.values():
        for name, count in split["classes"].items():
            totals[name] = totals.get(name, 0) + count
    largest = set(sorted(totals, key=lambda name: -totals[name])[:_MOST_CLASSES])
    shown = [name for name in totals if name in largest]
    rows = [[name, *(f"{s['classes'].get(name, 0) / s['rows']:.1%}" for s in splits.values())] for name in shown]
    yield f"<h3>Class shares of {_text(summary['label'])}</h3>" + html_table([summary["label"], *splits], rows)
    if len(totals) > len(shown):
        yield _note(f"The largest {len(shown)} of {len(totals):,} classes.")
    for name, split in splits.items():
        if absent := [label for label in totals if label not in split["classes"]]:
            findings.append(f"{name} has no rows of {summary['label']} {listing(absent, 5)}.")


def _sampled(store: Store, field: Field) -> Iterator[Rows]:
    """Whole chunks, evenly spaced, up to a fixed number of bytes."""
    step = store.catalogue.chunk_rows
    budget = _SAMPLED_BYTES * store.row_bytes(field) / sum(map(store.row_bytes, store.fields.values()))
    wanted = int(max(budget, 1 << 20) / store.row_bytes(field))
    if wanted >= store.rows:
        yield from (rows for _, rows in store.slabs(field))
        return
    places = max(2, min(_MOST_PLACES, wanted // step))
    length = max(1, wanted // places // step) * step
    for start in np.unique(
        np.linspace(0, max(0, store.rows - length), places).astype(np.int64) // step * step
    ).tolist():
        yield store.slice(field, start, min(store.rows, start + length))


def _quality(store: Store, findings: list[str]) -> Iterator[str]:
    rows, sampled = [], False
    for field in [field for field in store.training_fields() if has_stats(field)][:_MOST_FIELDS]:
        stats, names = accumulate(field, _sampled(store, field)), store.features(field.name)

        def which(mask: Array, names: Array | None = names, scalar: bool = not field.shape) -> str:
            found = np.flatnonzero(mask)
            if scalar or not len(found):
                return "yes" if len(found) else "none"
            return f"{len(found):,}: {listing(found if names is None else names[found], 3)}"

        constant, missing = (stats.min == stats.max) & (stats.rows > 1), stats.nan_count > 0
        infinite = np.isinf(stats.min) | np.isinf(stats.max)
        span = f"{np.fmin.reduce(stats.min, axis=None):.4g} to {np.fmax.reduce(stats.max, axis=None):.4g}"
        rows.append([field.name, f"{stats.rows:,}", span, which(constant), which(missing)])
        sampled |= stats.rows < store.rows
        # Rare features of a sparse field are all zero in any sample of it.
        for mask, what in (
            (missing, "has NaN"),
            (infinite, "is infinite"),
            (constant & (field.layout == "dense"), "is constant"),
        ):
            if mask.any():
                where = f" in {plural(int(mask.sum()), 'feature')}" if field.shape else ""
                findings.append(f"{field.name} {what}{where}, over the {stats.rows:,} rows examined.")
    yield "<h2>Constant and NaN features</h2>" + html_table(
        ["field", "rows examined", "range", "constant", "with NaN"], rows
    )
    yield _note(
        f"Sampled: runs of rows from up to {_MOST_PLACES} evenly spaced places in the store, about "
        f"{format_size(_SAMPLED_BYTES)} in all. repo.stats reads every row."
        if sampled
        else "Every row was examined; nothing was sampled."
    )


def _mixing(manifest: Manifest, label: str, labels: Labels) -> Iterator[str]:
    split = "train" if "train" in manifest.splits else max(manifest.splits, key=lambda name: manifest.splits[name])
    total, present = manifest.splits[split], np.flatnonzero(labels.sizes(manifest._members(split)))
    size = min(BATCH, max(1, total // 8))
    colours = np.zeros((len(labels), 3), np.uint8)
    colours[present] = class_colours(len(present))
    yield f"<h2>How batches of {_text(split)} mix</h2>"
    if len(present) < 2:
        yield _note(f"All its rows have the same {label}, so there is nothing to score.")
        return
    yield _note(
        f"Each column is a batch of {size} rows coloured by {label}, from the start of the epoch to its end. "
        "Level bands mean that every batch is like the whole. A score of 1 is a true shuffle, and more is worse."
    )
    for strip in strips(manifest, split, labels, size):
        yield f"<strong>{_text(strip.name)}</strong>: mixing score {strip.score:.2f}"
        yield png(colours[strip.batches.T], f"classes in each batch: {strip.name}", "strip")
    keys = (
        f'<span><i style="background:#{bytes(colours[c]).hex()}"></i>{_text(labels.name(c))}</span>' for c in present
    )
    if len(present) <= _MOST_CLASSES:
        yield f'<p class="legend">{"".join(keys)}</p>'
    yield _note(
        f"The pictures show evenly spaced batches out of {total // size:,}."
        + " Scores are sampled from across the epoch too." * (total > min(SCORED_ROWS, 2000 * size))
    )


def _history(manifest: Manifest) -> Iterator[str]:
    log = manifest.log()
    rows = [
        [f"{manifest.name}@{e['version']}", e["time"][:16].replace("T", " "), e["message"],
         listing((f"{name} {count:,}" for name, count in e["splits"].items()), 6)]
        for e in log[:50]
    ]  # fmt: skip
    yield "<h2>Version history</h2>" + html_table(["version", "time (UTC)", "message", "rows"], rows)


def write_report(repository: Repository, manifest: Manifest, out: str) -> None:
    store, info, summary = manifest._store, repository.info(), manifest.summary()
    label = summary["label"]
    labels = read_labels(store, label) if label else None
    findings = [*summary["advice"], *(f"{path} was skipped: {why}." for path, why in list(info["skipped"].items())[:5])]
    # Without a label, the files are the likeliest thing that the rows are sorted by.
    mixed = label or SOURCE_FILE
    body = [
        *_fields(info),
        *_samples(store, label, labels),
        *_splits(summary, findings),
        *_mixing(manifest, mixed, labels or read_labels(store, mixed)),
        *_quality(store, findings),
        *_history(manifest),
    ]
    verdict = [f'<p class="verdict warn">{_text(line)}</p>' for line in findings[:12]]
    name = _text(repository.path.rstrip("/").rpartition("/")[2])
    about = (
        f"{plural(len(repository), 'row')} from {plural(info['source_files'], 'file')}, "
        f"{format_size(info['stored_bytes'])} stored, manifest {manifest._document.ref}"
    )
    page = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width,initial-scale=1"><link rel="icon" href="data:,">',
        f"<title>{name}</title><style>{_STYLE}</style></head><body><h1>{name}</h1>{_note(about)}",
        *(verdict or ['<p class="verdict">None of the checks below found a problem.</p>']),
        *body,
        "</body></html>\n",
    ]
    folder, key = os.path.split(os.path.abspath(os.path.expanduser(out)))
    LocalStorage(folder).write(key, "\n".join(page).encode())
