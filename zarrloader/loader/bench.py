"""Time one epoch, and tell what limits its rate."""

from __future__ import annotations

import time
from contextlib import closing
from typing import Any

from zarrloader import kernel
from zarrloader.loader.limits import find_limit
from zarrloader.loader.split_stream import SplitStream
from zarrloader.loader.split_traversal import SplitTraversal
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.summary import sampled_scores


def time_epoch(stream: SplitStream) -> dict[str, Any]:
    traversal = stream.traversal
    split = traversal.split
    first_batch_seconds = 0.0
    batches = 0
    with closing(stream):
        start = time.perf_counter()
        for _ in stream.iterate(stream.spec):
            if not batches:
                first_batch_seconds = time.perf_counter() - start
            batches += 1
        seconds = time.perf_counter() - start
        supply = stream.supply_for(stream.spec)

    # From the steps, since a batch may hold padding, and a transform may return anything.
    rows = traversal.current_steps().edge(batches)
    row_bytes = sum(map(split.store.row_bytes, stream.spec.fields))
    limit = find_limit(supply, stream.spec, stream.timings, seconds)
    label = split.likely_label()
    return {
        "manifest": split.ref,
        "manifest_id": split.manifest.id,
        "split": split.name,
        "batch_size": traversal.batch_size,
        "rows": rows,
        "seconds": seconds,
        "rows_per_second": rows / seconds,
        "bytes_per_second": rows * row_bytes / seconds,
        "first_batch_seconds": first_batch_seconds,
        "label": label,
        "mixing": _mixing(traversal, label) if label else None,
        "shuffled": traversal.shuffle,
        "kernel": kernel.NAME,
        "threads": supply.threads,
        "io": "direct" if supply.direct and not stream.timings.direct_refused else "buffered",
        "timings": stream.timings.seconds(),
        "limit": limit.name,
        "advice": limit.advice,
    }


def _mixing(traversal: SplitTraversal, label: str) -> float:
    labels = read_labels(traversal.split.store, label)
    sizes = labels.sizes(traversal.split.members)
    (score,) = sampled_scores(traversal.order(0), labels, sizes, [traversal.batch_size])
    return score
