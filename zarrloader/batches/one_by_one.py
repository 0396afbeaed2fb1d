"""Splits rows into single decoded samples, and joins what ``sample_transform`` returns into a batch again.

It also makes the random generators for the user's functions. Those are seeded by a sample's epoch and position, so they
do not depend on threads, and a resumed run draws the same numbers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader import media
from zarrloader.arrays import Array, common_shape, fits, object_array
from zarrloader.batches.ragged import entries_of, with_sequence_axis
from zarrloader.batches.spec import STORE, BatchSpec, RaggedForm, RandomTransform, RowsByKey, ShapingOptions
from zarrloader.errors import UsageError
from zarrloader.rows import Ragged, Rows, Text
from zarrloader.store.schema import SOURCE
from zarrloader.text import listing

Sample = dict[str, Any]
#: These are part of the seed, so that a sample and the batch that begins with it get different random numbers.
_OF_SAMPLE, _OF_BATCH = 0, 1


@dataclass(frozen=True)
class TransformByStore:
    """Gives each sample of a mix to the ``sample_transform`` of its own loader."""

    functions: tuple[RandomTransform | None, ...]

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Any:
        sample.pop(SOURCE, None)
        function = self.functions[sample.pop(STORE)]
        return sample if function is None else function(sample, rng)


def sample_rng(seed: int, epoch: int, position: int) -> np.random.Generator:
    return _rng(seed, _OF_SAMPLE, epoch, position)


def batch_rng(seed: int, epoch: int, position: int, rank: int, depth: int) -> np.random.Generator:
    """The generator for ``augment``. ``depth`` counts the mixes around the loader that the function was given to."""
    return _rng(seed, _OF_BATCH + depth, epoch, position, rank)


def _rng(*numbers: int) -> np.random.Generator:
    # Each number takes exactly two words of the seed. Otherwise a large number could seed like two small ones.
    return np.random.Generator(np.random.PCG64(np.array(numbers, "<u8").view("<u4")))


def samples_of(form: RaggedForm, rows: Rows, shaping: ShapingOptions) -> list[Any]:
    """One ragged field's value for each sample, decoded and cut to ``max_length``.

    A missing image or sound is None, and a sample of several rows is a list.
    """
    if not isinstance(rows, Ragged):
        return [samples_of(form.of_one_row, own, shaping) for own in rows.to_dense()]
    most = shaping.most_length(form.name)
    if form.content is None:
        return (rows if most is None else rows.cropped(form.shape.index(None), most)).samples()
    if form.content == "bytes":
        return [row.tobytes()[:most] for row in rows.flat_rows()]
    return media.decoded_rows(rows, form.content, shaping.image_size, most)


def split_into_samples(spec: BatchSpec, gathered: RowsByKey) -> list[Sample]:
    """A dict for each sample, as ``sample_transform`` and a ``Dataset`` give them to the user."""
    forms = {form.name: form for form in spec.forms}
    columns: dict[str, Any] = {}
    for name in [*(field.name for field in spec.fields), *spec.numbers, *gathered.keys() & {STORE}]:
        rows = gathered[name]
        columns[name] = samples_of(forms[name], rows, spec.shaping) if name in forms else rows.to_dense()
    return [dict(zip(columns, values)) | copies(spec.statics) for values in zip(*columns.values())]


def copies(statics: Mapping[str, Array]) -> dict[str, Array]:
    """Copies of the static variables, because a function or a training step may change its input in place."""
    return {name: values.copy() for name, values in statics.items()}


def require_same_keys(samples: Sequence[Any]) -> None:
    for sample in samples:
        if not isinstance(sample, Mapping):
            raise UsageError(f"sample_transform must return a dict, and it returned {type(sample).__name__}.")
        if sample.keys() != samples[0].keys():
            raise UsageError(
                "sample_transform must return the same keys for every sample, and only some have "
                f"{listing(map(str, sample.keys() ^ samples[0].keys()))}."
            )


def join_samples(
    name: str, values: Sequence[Any], rows: int, stored: RaggedForm | None, may_vary: bool, shaping: ShapingOptions
) -> dict[str, Any]:
    """The entries of a batch for the values that ``sample_transform`` has returned under one key.

    ``stored`` describes the ragged field of that name, if there is one. With ``may_vary``, the batch gets a key for the
    sizes even if they are all equal here, so that every batch has the same keys.
    """
    if stored is not None and (length := stored.rows_in_sample):
        if all(isinstance(value, list) and len(value) == length for value in values):
            each_row = [row for value in values for row in value]
            return with_sequence_axis(
                join_samples(name, each_row, rows * length, stored.of_one_row, may_vary, shaping), rows, length
            )
        stored = None  # the function has made something else of the rows
    present = [value for value in values if value is not None]
    if not present and stored is not None:
        return entries_of(stored, values, rows, shaping, np.float32 if stored.content == "audio" else np.uint8)
    if not present or isinstance(present[0], str | bytes):
        return {name: object_array([*values, *[None] * (rows - len(values))])}
    arrays = [None if value is None else _as_array(value) for value in values]
    shapes = {array.shape for array in arrays if array is not None}
    if len(shapes) == 1 and all(map(_holds_texts, values)):  # as those of a sequence
        return {name: Text(np.stack(values)).padded(rows).native()}
    if any(array is not None and array.dtype == object for array in arrays):
        raise UsageError(
            f"sample_transform returned {name!r} as no array, number or text, so its values cannot be stacked. "
            "Convert it, or leave that key out."
        )
    if shapes == {()}:
        if len(present) < len(values):
            raise UsageError(f"sample_transform returned None as some samples' {name!r}. Use NaN, or a number.")
        return {name: np.pad(np.array(present), (0, rows - len(values)))}
    return _joined_arrays(name, arrays, shapes, rows, stored, may_vary, shaping)


def _holds_texts(value: Any) -> bool:
    is_of_objects = isinstance(value, np.ndarray) and value.dtype == object
    return is_of_objects and all(isinstance(item, str | None) for item in value.flat)


def _as_array(value: Any) -> Array:
    """Convert a returned value. An empty list is most often one of tokens, so it becomes int64 and not float64."""
    return np.zeros(0, np.int64) if isinstance(value, list) and not value else np.asarray(value)


def _joined_arrays(
    name: str,
    arrays: Sequence[Array | None],
    shapes: set[tuple[int, ...]],
    rows: int,
    stored: RaggedForm | None,
    may_vary: bool,
    shaping: ShapingOptions,
) -> dict[str, Any]:
    is_as_stored = stored is not None and stored.content != "bytes" and all(fits(each, stored.shape) for each in shapes)
    if stored is not None and is_as_stored:
        return entries_of(stored, arrays, rows, shaping, None)
    if len(set(map(len, shapes))) > 1:
        return entries_of(RaggedForm(name, ()), arrays, rows, shaping, None)
    shape = common_shape(shapes)
    if may_vary and len(shape) == 1:
        shape = (None,)
    if len(shape) == 1 or (not may_vary and None not in shape):
        return entries_of(RaggedForm(name, shape), arrays, rows, shaping, None)
    return _with_steady_keys(name, arrays, shape, rows, shaping)


def _with_steady_keys(
    name: str, arrays: Sequence[Array | None], shape: tuple[Any, ...], rows: int, shaping: ShapingOptions
) -> dict[str, Any]:
    """Join arrays of several axes.

    One batch does not show which axes can vary, so it gets each sample's whole shape.
    """
    every_axis = RaggedForm(name, (None,) * len(shape))
    if shaping.ragged != "pad":
        return entries_of(every_axis, arrays, rows, shaping, None)
    sizes = np.zeros((rows, len(shape)), np.int64)
    for row, array in enumerate(arrays):
        sizes[row] = 0 if array is None else array.shape
    (key,) = every_axis.size_keys("pad")
    return {name: entries_of(RaggedForm(name, shape), arrays, rows, shaping, None)[name], key: sizes}
