"""Which field each key of a batch comes from, for code that is handed only the batch.

Batches are plain dicts of plain arrays, as the frameworks need them, so this is kept beside them.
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
    by_key: Mapping[str, FeatureSelection]

    @cached_property
    def unusual_keys(self) -> list[str]:
        """Those that are not simply the whole field of their name."""
        return [
            key
            for key, own in self.by_key.items()
            if key != own.field.name or any(axis.chosen or axis.is_patched for axis in own.axes)
        ]


#: While a loader runs a function of the user's, which may hand on values that it has computed.
_running: ContextVar[KeyFields | None] = ContextVar("key_fields", default=None)
#: By the id of each living array that a loader has given out: its batch's origins, and its key.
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
    """Of a batch, or of one array, which then has its key too. What is not known is None."""
    for each in values.values() if isinstance(values, Mapping) else [values]:
        if found := _recorded.get(id(_first_array(each))):
            return found[:2]
    return _running.get(), None


def _first_array(value: Any) -> Any:
    return _first_array(value[0]) if isinstance(value, list) and value else value
