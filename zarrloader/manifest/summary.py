"""How good a manifest's splits are: class shares, the cost of reading them, and how they mix."""

from __future__ import annotations

from typing import Any

import numpy as np

from zarrloader.manifest.edits import standing_rules
from zarrloader.manifest.labels import Labels, guess_label, read_labels
from zarrloader.manifest.model import Document
from zarrloader.manifest.recipe import spread
from zarrloader.sampling.mixing import POOR, mixing_score
from zarrloader.sampling.order import Epoch
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.store import Store
from zarrloader.text import EVALUATION_NAMES, format_size, listing

#: A score is taken from evenly spaced windows once a split has more rows than this.
SCORED_ROWS = 1 << 22
BATCH, LONG_BATCH = 256, 8192


def label_of(store: Store, document: Document) -> str | None:
    stratified = [rule.stratify for rule in standing_rules(document.rules) if rule.stratify]
    return stratified[-1] if stratified else guess_label(store)


def sampled_scores(epoch: Epoch, labels: Labels, sizes: Any, batch_sizes: list[int]) -> list[float]:
    numbers = range(0, epoch.windows, -(-int(epoch.starts[-1]) // SCORED_ROWS))
    windows = [labels.codes[epoch.window(number)] for number in numbers]
    return [mixing_score(windows, sizes, size) for size in batch_sizes]


def read_cost(store: Store, members: RowSet, block_rows: int) -> float:
    """Rows that an epoch decodes for each row that it uses."""
    step = store.catalogue.chunk_rows
    blocks = np.flatnonzero(members.block_counts(min(step, block_rows)))
    starts = blocks * min(step, block_rows) // step * step
    return float(np.minimum(step, store.rows - starts).sum() / members.count)


def summarise(store: Store, document: Document, splits: dict[str, RowSet]) -> dict[str, Any]:
    label, order = label_of(store, document), document.order
    labels = read_labels(store, label) if label else None
    row_bytes = sum(map(store.row_bytes, store.training_fields()))
    out: dict[str, Any] = {}
    costly, poor, advice = [], [], []
    for split, members in splits.items():
        epoch = spread(order, members, split, 0)
        cost = read_cost(store, members, order.block_rows)
        out[split] = {"rows": members.count, "read_factor": round(cost, 3), "classes": None, "mixing": None}
        if cost > 2 and cost * members.count * row_bytes > 32 << 20:
            costly.append(split)
        if labels:
            sizes = labels.sizes(members)
            short, long = sampled_scores(epoch, labels, sizes, [BATCH, LONG_BATCH])
            out[split]["classes"] = {labels.name(code): int(sizes[code]) for code in np.flatnonzero(sizes)}
            out[split]["mixing"] = round(short, 3)
            # Over few long batches the score is mostly noise, and one window is a true shuffle.
            drifts = long > 1.5 and members.count > 20 * LONG_BATCH
            if epoch.windows > 1 and split.lower() not in EVALUATION_NAMES and (short > POOR or drifts):
                poor.append(f"{split} ({short:.2f} over {BATCH} rows, {long:.2f} over {LONG_BATCH:,})")
    if costly:
        advice.append(
            f"Most of what is read for {listing(costly)} belongs to other splits. "
            "If that is too slow, split with --unit block."
        )
    if poor:
        window = format_size(order.window_blocks * order.block_rows * row_bytes)
        advice.append(
            f"Batches mix {label} worse than a true shuffle in {listing(poor)}. "
            f"Ingest with --shuffle, or split with a larger --window (now {window})."
        )
    return {
        "name": document.name,
        "version": document.version,
        "parent": document.parent,
        "message": document.message,
        "rows": document.data.rows,
        "excluded": document.data.rows - sum(members.count for members in splits.values()),
        "order": order.plain(),
        "label": label,
        "splits": out,
        "advice": advice,
    }
