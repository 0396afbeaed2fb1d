"""Joins samples of different sizes as the option ``ragged`` says: padded, flat with offsets, or as a list.

``entries_of`` handles every case, sample by sample. ``flat_columns`` and ``padded_columns`` are faster ways for rows
that need no decoding and vary only along their first axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import Array, fits, object_array, offsets_of, spans
from zarrloader.batches.spec import RaggedForm, ShapingOptions
from zarrloader.errors import UsageError
from zarrloader.rows import Ragged
from zarrloader.store.sizes import LENGTH, OFFSETS, SHAPE


def entries_of(
    form: RaggedForm, samples: Sequence[Any], rows: int, shaping: ShapingOptions, dtype: Any
) -> dict[str, Any]:
    """A batch's values and sizes for one ragged key.

    The batch has ``rows`` rows, and None or a missing sample is empty.
    """
    if length := form.rows_in_sample:
        each_row = [row for sample in samples for row in sample]
        return with_sequence_axis(entries_of(form.of_one_row, each_row, rows * length, shaping, dtype), rows, length)
    if form.content == "bytes":
        return {form.name: object_array([*samples, *[b""] * (rows - len(samples))])}
    present = [sample for sample in samples if sample is not None]
    telling = [sample for sample in present if sample.size] or present
    dtype = np.result_type(*{sample.dtype for sample in telling}) if telling else dtype
    nothing = np.zeros([0 if size is None or not axis else size for axis, size in enumerate(form.shape)], dtype)
    filled = [nothing if sample is None else sample for sample in samples] + [nothing] * (rows - len(samples))
    if shaping.ragged == "list" and (None in form.shape or not form.shape):
        return {form.name: filled}
    if not form.shape or not all(fits(sample.shape, form.shape) for sample in present):
        at_ingest = (
            f" Or ingest them with --dtype {form.name}=grey or rgb." if form.content in ("pixels", "pillow") else ""
        )
        raise UsageError(
            f'The samples of {form.name} differ in their axes, so they make no array. Use ragged="list", or give '
            f"them one form in a sample_transform.{at_ingest}"
        )
    shapes = np.array([sample.shape for sample in filled], np.int64).reshape(rows, len(form.shape))
    is_flat = shaping.ragged == "flat" and None in form.shape
    values = _flat(form, filled, shaping, dtype) if is_flat else _padded(form, filled, shapes, shaping, dtype)
    return {form.name: values} | _sizes(form, shapes, shaping)


def with_sequence_axis(entries: dict[str, Any], samples: int, length: int) -> dict[str, Any]:
    """Regroup a batch of single rows into samples of ``length`` rows each. Flat values and offsets stay as they are."""
    flat = {name for key in entries if key.endswith(OFFSETS) for name in (key, key.removesuffix(OFFSETS))}

    def fold(values: Any) -> Any:
        if isinstance(values, list):
            return [values[start:stop] for start, stop in spans(0, len(values), length)]
        return values.reshape(samples, length, *values.shape[1:])

    return {key: values if key in flat else fold(values) for key, values in entries.items()}


def _sizes(form: RaggedForm, shapes: Array, shaping: ShapingOptions) -> dict[str, Array]:
    sizes = {}
    for key in form.size_keys(shaping.ragged):
        if key == form.name + LENGTH:
            sizes[key] = shapes[:, form.shape.index(None)].copy()
        elif key == form.name + SHAPE:
            sizes[key] = shapes
        else:
            sizes[key] = offsets_of(shapes[:, 0] if form.varies_only_at_first else shapes.prod(axis=1))
    return sizes


def _padded(form: RaggedForm, samples: list[Array], shapes: Array, shaping: ShapingOptions, dtype: Any) -> Array:
    longest = shapes.max(axis=0, initial=0).tolist()
    # Models fail on an axis of no length.
    shape = [shaping.size_for(max(1, most)) if size is None else size for size, most in zip(form.shape, longest)]
    if form.content == "audio":
        shape[1] = form.shape[1] or longest[1] + shaping.spare  # channels are no length to round up
    if all(sample.shape == tuple(shape) for sample in samples):
        return np.array(samples, dtype).reshape(len(samples), *shape)
    out = np.zeros((len(samples), *shape), dtype)
    if form.varies_only_at_first:
        for row, sample in zip(out, samples):
            row[: len(sample)] = sample
    else:
        for row, sample in zip(out, samples):
            is_mono = form.content == "audio" and sample.shape[1] == 1  # which is heard on every channel
            row[slice(len(sample)) if is_mono else tuple(map(slice, sample.shape))] = sample
    return out


def _flat(form: RaggedForm, samples: list[Array], shaping: ShapingOptions, dtype: Any) -> Array:
    tail = form.shape[1:] if form.varies_only_at_first else ()
    entries = [np.zeros((0, *tail), dtype), *(sample.reshape(-1, *tail) for sample in samples)]
    return padded_to_multiple(np.concatenate(entries, dtype=dtype, casting="unsafe"), shaping)


def padded_to_multiple(entries: Array, shaping: ShapingOptions) -> Array:
    """Append zeros to flat values, so that their length is a multiple of ``pad_multiple``."""
    more = shaping.size_for(len(entries)) - len(entries)
    return np.concatenate([entries, np.zeros((more, *entries.shape[1:]), entries.dtype)]) if more else entries


def _is_as_stored(form: RaggedForm) -> bool:
    return form.content is None and form.rows_in_sample is None and form.varies_only_at_first


def is_stored_flat(form: RaggedForm, shaping: ShapingOptions) -> bool:
    """Whether ``ragged="flat"`` can give the stored values as they are, so that ``flat_columns`` applies."""
    return shaping.ragged == "flat" and _is_as_stored(form)


def flat_columns(
    form: RaggedForm, rows: Ragged, sizes: Sequence[int], shaping: ShapingOptions
) -> dict[str, list[Array]]:
    """The flat values and offsets of several consecutive batches, as lists by key. The values are mostly views."""
    entries = rows.values.reshape(-1, *form.shape[1:])
    offsets = rows.offsets if len(form.shape) == 1 else offsets_of(rows.shapes[:, 0])
    edges = [0, *accumulate(sizes)]
    starts = offsets[edges].tolist()
    values = [entries[start:stop] for start, stop in zip(starts, starts[1:])]
    if shaping.pad_multiple > 1 or shaping.spare:
        values = [padded_to_multiple(each, shaping) for each in values]
    own_offsets = [offsets[low : high + 1] - start for low, high, start in zip(edges, edges[1:], starts)]
    return {form.name: values, form.name + OFFSETS: own_offsets}


def is_padded_by_kernel(form: RaggedForm, shaping: ShapingOptions) -> bool:
    """Whether a padded row is just the stored row followed by zeros, so that ``padded_columns`` applies."""
    return shaping.ragged == "pad" and _is_as_stored(form) and form.shape[0] is None


def padded_columns(
    form: RaggedForm, rows: Ragged, sizes: Sequence[int], shaping: ShapingOptions
) -> dict[str, list[Array]]:
    """The padded values and lengths of several consecutive batches, as lists by key."""
    most = shaping.most_length(form.name)
    lengths = rows.shapes[:, 0].copy() if most is None else np.minimum(rows.shapes[:, 0], most)
    tail = [size or 0 for size in form.shape[1:]]
    counts = lengths * math.prod(tail)
    values, own_lengths = [], []
    for low, high in pairwise([0, *accumulate(sizes)]):
        width = shaping.size_for(int(lengths[low:high].max(initial=1)))
        values.append(np.empty((high - low, width, *tail), rows.dtype))
        kernel.pad_rows(rows.values, rows.offsets[low:high], counts[low:high], values[-1])
        own_lengths.append(lengths[low:high])
    return {form.name: values, form.name + LENGTH: own_lengths}
