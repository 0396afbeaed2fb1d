"""What an adapter needs of a loader, and the little that adapters share."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from zarrloader.errors import UsageError
from zarrloader.loader.batches import VALID, Batch, Form
from zarrloader.loader.sampler import Sampler
from zarrloader.text import suggest

#: A field, several fields, or the model's own names for several.
Keys = str | Sequence[str] | Mapping[str, str]


class Batches(Protocol):
    sampler: Sampler
    _form: Form

    def _iterate(self, form: Form) -> Generator[Any, None, None]:
        """A pass. The form's ``finish`` runs on the loader's threads, ahead of the consumer."""

    def _example(self, form: Form) -> Any: ...

    def __len__(self) -> int: ...

    def set_epoch(self, epoch: int) -> None: ...

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


class Adapter:
    """Passes the loader's controls through, so that only one object needs to be kept."""

    _loader: Batches

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        return self._loader.state_dict(consumed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state)

    def close(self) -> None:
        self._loader.close()


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert the arrays in whatever a transform returned."""
    if isinstance(value, dict):
        return {key: map_leaves(convert, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_leaves(convert, item) for item in value)
    return convert(value)


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr")


def _names(keys: Keys | None) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys.values() if isinstance(keys, Mapping) else keys or ())


def as_tuples(form: Form, x: Keys | None, y: Keys | None) -> Form:
    """A form whose batches are ``(x,)``, ``(x, y)`` or, when padded, ``(x, y, weights)``."""
    inputs = form.fields[0].name if x is None else x

    def pick(batch: Batch, keys: Keys) -> Any:
        for name in _names(keys):
            if name not in batch:
                raise UsageError(f"The loader's batches have no {name!r}. {suggest(name, batch)}")
        if isinstance(keys, str):
            return batch[keys]
        return {k: batch[v] for k, v in keys.items()} if isinstance(keys, Mapping) else tuple(batch[k] for k in keys)

    def finish(batch: Batch) -> tuple[Any, ...]:
        if y is None:
            return (pick(batch, inputs),)
        weights = (batch[VALID].astype(np.float32),) if VALID in batch else ()
        return pick(batch, inputs), pick(batch, y), *weights

    if form.transform is None:  # nothing else can need the other fields, so they are not read
        known = dict.fromkeys(
            [*(field.name for field in form.fields), *["_row"] * form.return_rows, *[VALID] * bool(form.pad_to)]
        )
        wanted = [*_names(inputs), *_names(y)]
        pick(known, wanted)
        form = replace(form, fields=tuple(field for field in form.fields if field.name in wanted))
    return replace(form, finish=finish)
