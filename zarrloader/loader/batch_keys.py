"""Works out which keys a loader's batches have, and the field or static variable behind each.

``options.py`` calls it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from zarrloader.batches.conversions import conversions_of
from zarrloader.batches.source import Conversion
from zarrloader.errors import UsageError
from zarrloader.store.axes import static_field
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.store import Store


def named_fields(
    store: Store, names: str | Iterable[str] | None, own: Mapping[str, Field], listed: Sequence[str]
) -> tuple[dict[str, Field], dict[str, Field]]:
    """Resolve the option ``fields`` into stored fields and static variables, each by name.

    ``own`` has the keys that ``offsets`` adds, and ``listed`` the columns of a table of patches. The samples supply
    both kinds themselves, so they are left out of the result.
    """
    if names is None:
        usual = store.training_fields()
        if not usual and not own:  # text and times come by default only where there is nothing else
            usual = [field for field in store.fields.values() if field.name not in PROVENANCE]
        return {field.name: field for field in usual if field.name not in own and field not in own.values()}, {}
    fields, statics = {}, {}
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise UsageError(f"fields must be a field's name or a list of names, and it has {name!r}.")
        if name in own:
            if own[name].name != name and name in store.fields:
                raise UsageError(
                    f"fields names {name!r}, and offsets gives that key to {own[name].name}. Use another key there."
                )
        elif name in store.statics:
            statics[name] = static_field(store, name)
        elif name in store.fields or name not in listed:
            fields[name] = store.field(name)
    return fields, statics


def conversions_by_key(store: Store, by_key: Mapping[str, Field], options: list[Any]) -> dict[str, Conversion]:
    """The conversion of each key, from the ``options`` features, dtype and categories.

    An entry of those options may name one key of ``offsets``, or a field. A field's entry applies to all its keys that
    have no entry of their own.
    """
    renamed = {key: field for key, field in by_key.items() if key != field.name}
    for_fields = [
        {name: value for name, value in each.items() if name not in renamed} if isinstance(each, Mapping) else each
        for each in options
    ]
    found = conversions_of(store, list(dict.fromkeys(by_key.values())), *for_fields)
    found = {name: conversion for name, conversion in found.items() if name in by_key}
    for key, field in renamed.items():
        own = [
            {field.name: each[key]} if key in (each or ()) else _only(field.name, shared)
            for each, shared in zip(options, for_fields)
        ]
        found[key] = conversions_of(store, [field], *own).get(field.name, Conversion())
    return found


def _only(name: str, option: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return {name: option[name]} if option and name in option else None
