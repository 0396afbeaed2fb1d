"""Time one epoch."""

from __future__ import annotations

import time
from typing import Any

from zarrloader.loader.loader import Loader
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.summary import label_of, sampled_scores


def time_epoch(loader: Loader) -> dict[str, Any]:
    sampler, fields = loader.sampler, loader._form.fields
    manifest, split = sampler._manifest, sampler._split
    rows, first = 0, 0.0
    start = time.perf_counter()
    for batch in loader:
        first = first or time.perf_counter() - start
        rows += next(iter(batch.values())).shape[0]
    seconds = time.perf_counter() - start
    loader.close()
    label, mixing = label_of(manifest._store, manifest._document), None
    if label:
        labels = read_labels(manifest._store, label)
        sizes = labels.sizes(manifest._members(split))
        mixing = sampled_scores(sampler._plan(0), labels, sizes, [sampler._batch_size])[0]
    return {
        "manifest": manifest._document.ref,
        "split": split,
        "batch_size": sampler._batch_size,
        "rows": rows,
        "seconds": seconds,
        "rows_per_second": rows / seconds,
        "bytes_per_second": rows * sum(map(manifest._store.row_bytes, fields)) / seconds,
        "first_batch_seconds": first,
        "label": label,
        "mixing": mixing,
    }
