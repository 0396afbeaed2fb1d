"""Time one epoch."""

from __future__ import annotations

import time
from contextlib import closing
from typing import Any

from zarrloader.loader.stream import BatchStream
from zarrloader.loader.traversal import Traversal
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.summary import sampled_scores


def time_epoch(stream: BatchStream) -> dict[str, Any]:
    split = stream.traversal.split
    rows = 0
    first_batch_seconds = 0.0
    with closing(stream):
        start = time.perf_counter()
        for batch in stream.iterate(stream.spec):
            if not first_batch_seconds:
                first_batch_seconds = time.perf_counter() - start
            rows += next(iter(batch.values())).shape[0]
        seconds = time.perf_counter() - start
    row_bytes = sum(map(split.store.row_bytes, stream.spec.fields))
    label = split.likely_label()
    return {
        "manifest": split.ref,
        "split": split.name,
        "batch_size": stream.traversal.batch_size,
        "rows": rows,
        "seconds": seconds,
        "rows_per_second": rows / seconds,
        "bytes_per_second": rows * row_bytes / seconds,
        "first_batch_seconds": first_batch_seconds,
        "label": label,
        "mixing": _mixing(stream.traversal, label) if label else None,
    }


def _mixing(traversal: Traversal, label: str) -> float:
    labels = read_labels(traversal.split.store, label)
    sizes = labels.sizes(traversal.split.members)
    (score,) = sampled_scores(traversal.order(0), labels, sizes, [traversal.batch_size])
    return score
