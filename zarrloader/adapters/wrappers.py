"""Finds loaders inside the data that a trainer was given. No framework is imported."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from zarrloader.adapters.protocol import Adapter, BatchSource

_DEEPEST = 8
#: A longer list holds samples, not datasets.
_MOST_PARTS = 256


def is_data_loader(data: Any) -> bool:
    torch = sys.modules.get("torch.utils.data")
    return torch is not None and isinstance(data, torch.DataLoader)


def flattened(data: Any) -> list[Any]:
    """The single iterables in ``data``. Lightning accepts several, nested in lists and dicts."""
    if isinstance(data, dict | list | tuple):
        return [each for part in _parts(data) for each in flattened(part)]
    return [] if data is None else [data]


def source_of(data: Any) -> BatchSource | None:
    """The loader behind ``data``, if that is a loader, its adapter, or a ``DataLoader`` directly around one.

    Else None.
    """
    dataset = data.dataset if is_data_loader(data) else data
    if isinstance(dataset, Adapter):
        return dataset.source
    return dataset.__stream__() if hasattr(type(dataset), "__stream__") else None


def sources_in(data: Any, depth: int = _DEEPEST) -> list[BatchSource]:
    """Every loader in ``data``, also those that a user's own iterable keeps in its attributes."""
    if (source := source_of(data)) is not None:
        return [source]
    parts = _parts(data)
    if depth == 0 or len(parts) > _MOST_PARTS:
        return []
    return list(dict.fromkeys(source for part in parts for source in sources_in(part, depth - 1)))


def _parts(data: Any) -> Any:
    if is_data_loader(data):
        return [data.dataset]
    if isinstance(data, dict):
        return data.values()
    if isinstance(data, list | tuple):
        return data
    return getattr(data, "__dict__", {}).values() if isinstance(data, Iterable) else ()


def stacks_batches(data: Any) -> bool:
    """Whether a ``DataLoader`` would treat our batches as samples and stack them.

    A user's own ``collate_fn`` is trusted.
    """
    if not is_data_loader(data) or data.batch_size is None or source_of(data) is None:
        return False
    return str(getattr(data.collate_fn, "__module__", "")).partition(".")[0] in ("torch", "transformers")
