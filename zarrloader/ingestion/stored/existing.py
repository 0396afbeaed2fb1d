"""Checks a write against the repository that exists already: whether it may be overwritten, and how it was made."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from zarrloader.arrays import offsets_of
from zarrloader.errors import StoreError
from zarrloader.ingestion.patterns import SPLIT
from zarrloader.ingestion.record import SourceRecord
from zarrloader.manifest.history import edited_manifests
from zarrloader.storage import Storage
from zarrloader.store.catalogue import read_catalogue, read_root
from zarrloader.store.schema import PROVENANCE
from zarrloader.store.store import Store
from zarrloader.store.swap import is_swapping
from zarrloader.store.transaction import Mode
from zarrloader.text import listing, notice, plural
from zarrloader.writing.shuffle import Shuffle
from zarrloader.writing.specs import WriteSettings

#: The positions of this many rows are enough to show whether a store was shuffled, and with which seed.
_ROWS_TRACED = 64


def mode_here(storage: Storage, mode: Mode) -> Mode:
    """The mode to use at this location. An append where there is no repository creates one."""
    is_empty = mode is Mode.APPEND and not is_swapping(storage) and read_root(storage) is None
    return Mode.CREATE if is_empty else mode


def guard_overwrite(storage: Storage, force: bool) -> None:
    """Refuse to overwrite what no ingest can make again, such as added fields or edited splits, unless ``force`` is
    set.
    """
    if not (losses := list(_losses(storage))):
        return
    if not force:
        raise StoreError(
            f"{storage.url} is not overwritten, because that would {' and '.join(losses)}. To add rows, use --append "
            "(append=True). To overwrite it all the same, add --force (force=True), or choose another place."
        )
    notice(f"Overwriting {storage.url} will {' and '.join(losses)}.")


def _losses(storage: Storage) -> Iterator[str]:
    """What an overwrite would lose.

    Whatever cannot be read is ignored, so that a damaged repository can be replaced.
    """
    with suppress(StoreError):
        store = Store(storage, read_catalogue(storage))
        if store.catalogue.added:
            yield f"discard the added or corrected values of {listing(store.catalogue.added)}"
        if len(store.erased):
            yield f"bring back {plural(len(store.erased), 'erased row')} if the sources still have them"
    with suppress(StoreError):
        if edited := edited_manifests(storage):
            yield f"discard the edits of the manifest {listing(edited)}"


def other_settings(store: Store, record: SourceRecord, settings: WriteSettings) -> str | None:
    """Words for how the store was made with other settings, such as another codec or seed.

    None if they are the same.
    """
    if record.options is None:
        return None if record.repositories else _other_shuffle(store, record, settings)
    return _first_difference(record.options, settings.options())


def _first_difference(recorded: Mapping[str, Any], asked: Mapping[str, Any]) -> str | None:
    for name, value in asked.items():
        if recorded[name] != value:
            return f"it was made with {name}={recorded[name]!r}, and this call has {name}={value!r}"
    return None


def _other_shuffle(store: Store, record: SourceRecord, settings: WriteSettings) -> str | None:
    """Compare the shuffle with that of a store of format 1 or 2.

    Such a store does not record its options, but ``source_file`` and ``source_row`` show where its first rows went.
    """
    total = store.catalogue.history[0].rows
    given = np.arange(min(total, _ROWS_TRACED))
    firsts = offsets_of([source.rows for source in record.sources])

    def are_at(rows: Any) -> bool:
        files, numbers = (store.arrays[name].take(rows) for name in PROVENANCE)
        return bool(((firsts[files] + numbers == given) | np.isin(rows, store.erased)).all())

    if not settings.shuffle:
        return None if are_at(given) else "its rows were shuffled, and this call does not shuffle"
    if SPLIT in store.fields:  # each split was shuffled separately, so the seed cannot be checked
        return "its rows were not shuffled" if total >= _ROWS_TRACED and are_at(given) else None
    shuffled = Shuffle(settings.seed, (0, total), total).destinations(0, len(given))
    return None if are_at(shuffled) else f"its rows were not shuffled with the seed {settings.seed}"
