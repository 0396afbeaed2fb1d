"""Helpers that several adapters share: walking nested batches, and turning dicts into the tuples that Keras takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.batches.spec import Batch, BatchSpec
from zarrloader.errors import UsageError
from zarrloader.store.schema import VALID
from zarrloader.text import suggest

#: The type of `x` and `y`: one field, several fields, or a dict from the model's own names to fields.
Keys = str | Sequence[str] | Mapping[str, str]


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``convert`` to every value in nested dicts, lists and tuples, since a transform may return any of those."""
    if isinstance(value, dict):
        return {key: map_leaves(convert, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_leaves(convert, item) for item in value)
    return convert(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def has_one_length(spec: BatchSpec) -> bool:
    """Whether every sequence is cut or padded to the same length."""
    shaping = spec.shaping
    return shaping.max_length is not None and shaping.max_length <= shaping.pad_multiple


def with_more_padding(spec: BatchSpec) -> BatchSpec | None:
    """A spec whose batches are longer along exactly the axes that vary. None if all batches have one shape."""
    shaping = spec.shaping
    may_vary = spec.varies or spec.sample_transform is not None
    if not may_vary or (has_one_length(spec) and spec.is_transformed):  # a user's function may rely on that length
        return None
    return replace(spec, shaping=replace(shaping, spare=shaping.pad_multiple))


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr")


def is_text(values: Array) -> bool:
    return values.dtype.kind in "OU"


def times_as_integers(values: Array) -> Array:
    """View dates and durations as int64, because no framework has types for them."""
    return values.view(np.int64) if values.dtype.kind in "mM" else values


def as_tuples(spec: BatchSpec, x: Keys | None, y: Keys | None) -> BatchSpec:
    """A spec whose batches are ``(x,)``, ``(x, y)`` or, when padded, ``(x, y, weights)``."""
    inputs = spec.fields[0].name if x is None else x

    def finish(batch: Batch) -> tuple[Any, ...]:
        if spec.statics:
            batch = _with_statics_for_each_sample(batch, spec)
        if y is None:
            return (_pick(batch, inputs),)
        if VALID in batch:
            targets = _pick(batch, y)
            return _pick(batch, inputs), targets, _sample_weights(batch[VALID], targets)
        return _pick(batch, inputs), _pick(batch, y)

    if spec.is_transformed:
        return replace(spec, finish=finish)
    # Nothing else can need the other fields, so they are not read.
    wanted = [*names_in(inputs), *names_in(y)]
    _require(wanted, [*spec.keys, *spec.statics])
    wanted += [form.name for form in spec.forms if set(form.size_keys(spec.shaping.ragged)) & set(wanted)]
    if spec.shaping.max_tokens:  # their lengths say how many rows of padding a batch has room for
        wanted += spec.shaping.measured
    fields = tuple(field for field in spec.fields if field.name in wanted) or spec.fields[:1]
    needed = tuple(field.name for field in fields)
    return replace(spec.with_only(fields), needed=needed, finish=finish, finish_is_quick=not spec.statics)


def _with_statics_for_each_sample(batch: Batch, spec: BatchSpec) -> Batch:
    """Repeat each static variable for every sample, because every input of a Keras model needs a batch axis."""
    statics = {key: values for key, values in batch.items() if spec.is_static(key, values)}
    rows = next((np.shape(values)[0] for key, values in batch.items() if key not in statics), 1)
    return batch | {key: np.repeat(values[None], rows, axis=0) for key, values in statics.items()}


def _sample_weights(valid: Array, targets: Any) -> Any:
    """Weights of 0 for the rows of padding and 1 for the others.

    Keras aligns weights with the last axes of a loss. So if a target has a value for each step of a sequence, the
    weights get as many axes as the target.
    """
    weights = valid.astype(np.float32)

    def has_steps(target: Any) -> bool:
        # A 2-D target of one-byte integers is taken for several tags. Wider integers are taken for a class at each
        # step.
        are_classes = isinstance(target, np.ndarray) and target.dtype.kind in "iu" and target.itemsize > 1
        return len(getattr(target, "shape", ())) > (1 if are_classes else 2)

    def fitted(target: Any) -> Array:
        return weights.reshape(-1, *[1] * (len(target.shape) - 1)) if has_steps(target) else weights

    return map_leaves(fitted, targets) if any(map(has_steps, leaves(targets))) else weights


def names_in(keys: Keys | None) -> list[str]:
    """The names of the fields in ``x`` or ``y``."""
    if isinstance(keys, str):
        return [keys]
    if isinstance(keys, Mapping):
        return list(keys.values())
    return list(keys or ())


def _require(names: list[str], present: Batch | list[str]) -> None:
    for name in names:
        if name not in present:
            raise UsageError(f"The loader's batches have no {name!r}. {suggest(name, present)}")


def _pick(batch: Batch, keys: Keys) -> Any:
    _require(names_in(keys), batch)
    if isinstance(keys, str):
        return batch[keys]
    if isinstance(keys, Mapping):
        return {key: batch[name] for key, name in keys.items()}
    return tuple(batch[name] for name in keys)
