"""Computes ``Manifest.summary``: each split's class shares, its cost to read, how well it mixes, and advice."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.labels import Labels, label_of, read_labels
from zarrloader.manifest.order_defaults import shuffled_copy, training_row_bytes
from zarrloader.manifest.split_view import SplitView, split_views
from zarrloader.manifest.versions import DEFAULT
from zarrloader.order.epochs import Epoch
from zarrloader.order.shuffle_score import POOR_DRIFT, POOR_MIXING, drift_score, mixing_score
from zarrloader.text import format_size, listing, suggest, whole_number

#: A score is taken from evenly spaced windows once a split has more rows than this.
SCORED_ROWS = 1 << 22
#: The batch size that scores are given for.
BATCH = 256
#: A split is costly when most of what is read for it is not used, and there is enough of that to notice.
_COSTLY_FACTOR = 2
_COSTLY_BYTES = 32 << 20


def exact_score(split: SplitView, by: str | None, batch_size: int) -> float:
    """The mixing score of every batch of epoch 0."""
    by = by or split.likely_label()
    if by is None:
        raise UsageError(f"No field looks like a label, so name one. {suggest('', split.store.fields)}")
    labels = read_labels(split.store, by)
    epoch = split.shuffled(0)
    windows = (labels.codes[epoch.window(number)] for number in range(epoch.windows))
    return mixing_score(windows, labels.sizes(split.members), whole_number(batch_size, "batch_size", 1))


def sampled_score(epoch: Epoch, labels: Labels, sizes: Array, batch_size: int) -> float:
    """The mixing score of an epoch, taken from evenly spaced windows if the epoch is large."""
    stride = math.ceil(epoch.size / SCORED_ROWS)
    windows = [labels.codes[epoch.window(number)] for number in range(0, epoch.windows, stride)]
    return mixing_score(windows, sizes, batch_size)


def _read_factor(split: SplitView, is_shuffled: bool) -> float:
    """How many rows an epoch decodes for each row that it uses.

    A shuffle decodes a chunk once for each of its blocks.
    """
    chunk_rows = split.store.catalogue.chunk_rows
    unit_rows = min(chunk_rows, split.order.block_rows if is_shuffled else chunk_rows)
    units = np.flatnonzero(split.members.block_counts(unit_rows))
    chunk_starts = units * unit_rows // chunk_rows * chunk_rows
    decoded = np.minimum(chunk_rows, split.store.rows - chunk_starts).sum()
    return float(decoded / split.rows)


def _classes_and_mixing(split: SplitView, labels: Labels) -> tuple[dict[str, Any], str | None]:
    """A split's class counts and mixing score, and a phrase for the advice if it mixes poorly."""
    epoch = split.planner.shuffled(0)
    sizes = labels.sizes(split.members)
    short = sampled_score(epoch, labels, sizes, BATCH)
    figures = {
        "classes": {labels.name(code): int(sizes[code]) for code in np.flatnonzero(sizes)},
        "mixing": round(short, 3),
    }
    # One window is a true shuffle, and evaluation is not shuffled at all.
    if epoch.windows == 1 or split.for_evaluation:
        return figures, None
    if short > POOR_MIXING:
        return figures, f"{split.name} (mixing score {short:.2f})"
    if drift_score(epoch, labels.codes, sizes) > POOR_DRIFT:
        return figures, f"{split.name} (the classes drift from window to window)"
    return figures, None


def _advice_to_rewrite(manifest: CommittedManifest) -> str:
    """The end of a sentence of advice, which says how to write a copy that is cheap to read and mixes well."""
    first = "" if manifest.name == DEFAULT and manifest.version else f"make these the splits of {DEFAULT} and "
    return first + shuffled_copy(manifest.store.storage.url)


def summarise(manifest: CommittedManifest) -> dict[str, Any]:
    store, document = manifest.store, manifest.document
    label = label_of(store, document)
    labels = read_labels(store, label) if label else None
    row_bytes = training_row_bytes(store)
    splits: dict[str, dict[str, Any]] = {}
    costly, poorly_mixed = [], []
    for name, split in split_views(manifest).items():
        factor = _read_factor(split, not split.for_evaluation)
        splits[name] = {"rows": split.rows, "read_factor": round(factor, 3), "classes": None, "mixing": None}
        of_others = _read_factor(split, is_shuffled=False)
        if of_others > _COSTLY_FACTOR and of_others * split.rows * row_bytes > _COSTLY_BYTES:
            costly.append(name)
        if labels:
            figures, complaint = _classes_and_mixing(split, labels)
            splits[name] |= figures
            if complaint:
                poorly_mixed.append(complaint)

    advice, rewriting = [], _advice_to_rewrite(manifest)
    if costly:
        is_ordered = any(rule.ordered for rule in document.current_rules)
        remedy = rewriting if is_ordered else f"split with --unit block, or {rewriting}"
        advice.append(
            f"Most of what is read for {listing(costly)} belongs to other splits. If that is too slow, {remedy}"
        )
    if poorly_mixed:
        window = format_size(document.order.window_blocks * document.order.block_rows * row_bytes)
        advice.append(
            f"Batches mix {label} worse than a true shuffle in {listing(poorly_mixed)}. "
            f"Split with a larger --window (now {window}), or {rewriting}"
        )
    return {
        "name": document.name,
        "version": manifest.version or None,
        "id": manifest.id,
        "file": manifest.path,
        "parent": document.parent if manifest.version else None,
        "message": document.message,
        "rows": document.data.rows,
        "excluded": document.excluded_rows,
        "order": document.order.plain(),
        "label": label,
        "splits": splits,
        "advice": advice,
    }
