"""Times one epoch of a loader for ``zarrloader bench``, and reports what limits its rate."""

from __future__ import annotations

import time
from contextlib import closing
from typing import Any

from zarrloader import kernel
from zarrloader.loader.bottleneck import find_bottleneck
from zarrloader.loader.order import OrderStage
from zarrloader.loader.stream import BatchStream
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.summary import sampled_score
from zarrloader.reading.reader import StoreReader


def time_epoch(stream: BatchStream) -> dict[str, Any]:
    """Run one epoch without using the batches, and return the figures. The stream must read one store, not a mix."""
    order, reader, steps = stream.chain.order, stream.chain.reader, stream.steps(stream.position.origin)
    (split,) = order.samples
    assert isinstance(reader, StoreReader)
    first_batch_seconds = 0.0
    batches = 0
    with closing(stream):
        start = time.perf_counter()
        for _ in stream.iterate(stream.spec):
            if not batches:
                first_batch_seconds = time.perf_counter() - start
            batches += 1
        seconds = time.perf_counter() - start
        setup = reader.setup(stream.spec, steps)

    # Count the rows by the steps, since a batch may hold padding, and a transform may return anything.
    rows = steps.edge(batches)
    row_bytes = setup.row_bytes if split.cuts else sum(map(split.store.row_bytes, set(reader.source.fields.values())))
    limit = find_bottleneck(setup, stream.spec, stream.timings, seconds)
    label = None if split.cuts else split.likely_label()
    return {
        "manifest": split.ref,
        "manifest_id": split.manifest.id,
        "split": split.name,
        "batch_size": steps.batch_size,
        "rows": rows,
        "seconds": seconds,
        "rows_per_second": rows / seconds,
        "bytes_per_second": rows * row_bytes / seconds,
        "first_batch_seconds": first_batch_seconds,
        "label": label,
        "mixing": _mixing(order, label, steps.batch_size) if label else None,
        "shuffled": order.shuffle,
        "kernel": kernel.NAME,
        "threads": setup.threads,
        "io": "direct" if setup.direct and not stream.timings.direct_refused else "buffered",
        "timings": stream.timings.seconds(),
        "limit": limit.name,
        "advice": limit.advice,
    }


def _mixing(order: OrderStage, label: str, batch_size: int) -> float:
    labels = read_labels(order.samples[0].store, label)
    return sampled_score(order.epoch(0), labels, labels.sizes(order.samples[0].members), batch_size)
