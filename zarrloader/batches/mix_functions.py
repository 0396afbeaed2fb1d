"""Joins the batch of a mix whose loaders have a ``transform`` or an ``augment`` of their own.

``BatchMaker`` gives each loader's functions a small batch of only that loader's samples. This module puts their results
back into one batch, in the mix's order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from zarrloader.arrays import Array, are_exactly_equal, offsets_of
from zarrloader.batches.ragged import padded_to_multiple
from zarrloader.batches.spec import Batch, BatchSpec, ShapingOptions
from zarrloader.errors import UsageError
from zarrloader.store.sizes import OFFSETS
from zarrloader.text import listing

_REMEDY = "To run a function on the whole batch, give it to mix instead."


def own_entries(batch: Any, spec: BatchSpec) -> Any:
    """One loader's batch without the row numbers and static variables, which the mix adds to the joined batch."""
    if not isinstance(batch, Mapping):
        return batch
    statics = spec.statics_of_batch
    for name in statics.keys() & batch.keys():
        if not are_exactly_equal(np.asarray(batch[name]), statics[name]):
            raise UsageError(f"A loader's function changed {name!r}, which a mix has once in a batch. {_REMEDY}")
    return {key: batch[key] for key in batch if key not in spec.numbers and key not in statics}


def join_batches(batches: Sequence[Any], places: Sequence[Array], rows: int, shaping: ShapingOptions) -> Batch:
    """Join the loaders' batches.

    ``places`` says where each one's samples go, and the result is padded to ``rows`` rows.
    """
    for batch in batches:
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"The function of one loader in a mix must return a dict, not {type(batch).__name__}. {_REMEDY}"
            )
        if odd := batch.keys() ^ batches[0].keys():
            keys = listing(sorted(map(str, odd)))
            raise UsageError(f"The loaders' functions return {keys} for only some sources. {_REMEDY}")
    order, counts = np.argsort(np.concatenate(places)), list(map(len, places))
    result: Batch = {}
    for key in batches[0]:
        values = [batch[key] for batch in batches]
        if f"{key}{OFFSETS}" in batches[0]:
            offsets = [batch[key + OFFSETS] for batch in batches]
            result[key], result[key + OFFSETS] = _flat(values, offsets, order, rows, shaping)
        elif not (isinstance(key, str) and key.endswith(OFFSETS) and key.removesuffix(OFFSETS) in batches[0]):
            if [len(each) if isinstance(each, list) else (*np.shape(each), None)[0] for each in values] != counts:
                raise UsageError(f"A loader's function gave {key!r} without an entry for each sample. {_REMEDY}")
            result[key] = _stacked(key, values, order, rows)
    return result


def _stacked(key: str, values: list[Any], order: Array, rows: int) -> Any:
    """Join one key's lists, sparse matrices or arrays."""
    if isinstance(values[0], list):
        items = [item for each in values for item in each]
        return [items[place] for place in order] + [_emptied(item) for item in items[:1]] * (rows - len(order))
    if any(hasattr(each, "tocsr") for each in values):
        from scipy import sparse

        matrix = sparse.vstack([sparse.csr_array(each) for each in values], "csr")[order]
        matrix.resize((rows, matrix.shape[1]))
        return matrix
    arrays = list(map(np.asarray, values))
    if len({array.ndim for array in arrays}) > 1:
        raise UsageError(
            f"The loaders' functions return {key!r} with different numbers of axes. Make them return the same number."
        )
    # Each loader's samples were padded to their own longest.
    shape, dtype = np.max([array.shape for array in arrays], axis=0)[1:], np.result_type(*arrays)
    out = np.full((rows, *shape), None) if dtype.kind == "O" else np.zeros((rows, *shape), dtype)
    for array, own in zip(arrays, np.split(np.argsort(order), np.cumsum(list(map(len, arrays))))):
        index: Any = (own, *map(slice, array.shape[1:]))
        out[index] = array
    return out


def _emptied(item: Any) -> Any:
    """An empty value with the structure of ``item``, for a row of padding."""
    return list(map(_emptied, item)) if isinstance(item, list) else item[:0] if hasattr(item, "__len__") else None


def _flat(
    values: list[Any], offsets: list[Array], order: Array, rows: int, shaping: ShapingOptions
) -> tuple[Array, Array]:
    """Join one key's flat values and their offsets, as ``ragged="flat"`` gives them."""
    items = [each[start:stop] for each, edges in zip(values, offsets) for start, stop in pairwise(edges.tolist())]
    rows_in_sample = len(items) // max(1, len(order))
    items = [item for place in order for item in items[place * rows_in_sample : (place + 1) * rows_in_sample]]
    lengths = [*map(len, items), *[0] * ((rows - len(order)) * max(1, rows_in_sample))]
    return padded_to_multiple(np.concatenate([*(each[:0] for each in values), *items]), shaping), offsets_of(lengths)
