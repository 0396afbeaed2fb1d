"""Remembers which field, with which features, each key of a batch comes from.

``standardise`` needs that to find its keys and to check their labels, but it is handed only the batch. Batches must be
plain dicts of plain arrays for the frameworks, so the information is kept beside them: in a context variable while a
user's function runs, and in a table by array for as long as the arrays live.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from zarrloader.batches.features import FeatureSelection


@dataclass(frozen=True, eq=False)
class KeyFields:
    """For each key of a loader's batches, its field and what is selected from that field."""

    by_key: Mapping[str, FeatureSelection]

    @cached_property
    def unusual_keys(self) -> list[str]:
        """The keys that are not simply the whole field of the same name."""
        return [
            key
            for key, own in self.by_key.items()
            if key != own.field.name or any(axis.chosen or axis.is_patched for axis in own.axes)
        ]


#: This is set while a loader runs a user's function, which may give `standardise` arrays that it has computed itself.
_running: ContextVar[KeyFields | None] = ContextVar("key_fields", default=None)
#: By the `id` of each living array that a loader has given out: the `KeyFields` of its batch, and its key there.
_recorded: dict[int, tuple[KeyFields, str, weakref.ref[Any]]] = {}


@contextmanager
def providing_key_fields(key_fields: KeyFields | None) -> Iterator[None]:
    token = _running.set(key_fields)
    try:
        yield
    finally:
        _running.reset(token)


def record_key_fields(batch: Any, key_fields: KeyFields | None) -> None:
    """Remember where the arrays of a batch come from, for as long as they live."""
    if key_fields is None or not isinstance(batch, Mapping):
        return
    for key in key_fields.unusual_keys:
        array = _first_array(batch.get(key))
        with suppress(TypeError):  # a number or a text has no weak reference
            _recorded[id(array)] = key_fields, key, weakref.ref(array, partial(_recorded.pop, id(array)))


def key_fields_of(values: Any) -> tuple[KeyFields | None, str | None]:
    """Look up the ``KeyFields`` of a batch or of one array, and the key that the array had. What is unknown is None."""
    for each in values.values() if isinstance(values, Mapping) else [values]:
        if found := _recorded.get(id(_first_array(each))):
            return found[:2]
    return _running.get(), None


def _first_array(value: Any) -> Any:
    return _first_array(value[0]) if isinstance(value, list) and value else value
