"""Checks every stored byte against the catalogue, for ``zarrloader verify``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import pairwise

import numpy as np

from zarrloader.errors import StoreError
from zarrloader.machine import usable_cores
from zarrloader.progress import progress
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.catalogue import read_document
from zarrloader.store.indexes import IndexCache
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import ArraySpec
from zarrloader.store.staging import has_unfinished_work
from zarrloader.store.store import Store
from zarrloader.store.tiled_reader import TiledReader, open_arrays
from zarrloader.store.zarr_copies import copies_as_arrays
from zarrloader.text import notice

#: Each thread holds a slab of decoded rows.
_MOST_THREADS = 8


def verify_store(store: Store) -> list[str]:
    """A message for each damaged or missing file. The list is empty if the store is intact."""
    return [*_damaged_documents(store), *(_damaged_shards(store) or _unfinished_erase(store))]


def _damaged_documents(store: Store) -> list[str]:
    storage, problems = store.storage, []
    try:
        store.sources()
        for earlier in store.catalogue.earlier:
            read_document(storage, earlier.key)
    except StoreError as error:
        problems.append(str(error))
    # A change that is under way has legitimately replaced some of the arrays' metadata.
    if has_unfinished_work(storage):
        notice("A write is unfinished, so the metadata for other Zarr readers is not checked.")
        return problems
    differing = [
        f"The metadata {storage.name(key)} is missing or differs from the catalogue."
        for key, expected in store.catalogue.metadata().items()
        if storage.stat(key) is None or storage.read(key) != expected
    ]
    was_overtaken = differing and (has_unfinished_work(storage) or store.newest() is not store)
    return problems if was_overtaken else problems + differing


def _unfinished_erase(store: Store) -> list[str]:
    keys = store.unreplaced_shards()
    if keys and has_unfinished_work(store.storage):
        notice("An erase is unfinished, so some of its rows' bytes are still there. Run it again to remove them.")
        return []
    return [f"The shard {store.storage.name(key)} still holds erased rows. Run the erase again." for key in keys]


def _damaged_shards(store: Store) -> list[str]:
    storage, problems = store.storage, []

    # These readers have no cache, which could still hold bytes that the storage has lost.
    def fresh(specs: Iterable[ArraySpec], replaced: Mapping[str, str]) -> list[ArrayReader]:
        return list(open_arrays(storage, specs, None, IndexCache(), None, replaced).values())

    catalogue = store.catalogue
    readers = fresh(catalogue.arrays.values(), catalogue.erasure.replaced)
    for edition in sorted({spec.edition for spec in catalogue.retired}):
        readers += fresh((spec for spec in catalogue.retired if spec.edition == edition), catalogue.erasure.replaced)
    if not has_unfinished_work(storage):  # a write in progress may not have refreshed the copies yet
        readers += fresh(copies_as_arrays(catalogue), {})
    tasks = [(reader, shard) for reader in readers for shard in range(len(reader.spec.shards))]
    threads = _MOST_THREADS if storage.remote else min(_MOST_THREADS, usable_cores())
    with progress("Verifying", len(tasks)) as show:
        for done, found in enumerate(parallel_map(lambda task: _damage_in(*task), tasks, threads), 1):
            problems += found
            show(done)
    return problems


def _damage_in(reader: ArrayReader, shard: int) -> list[str]:
    """Describe the shard's first fault.

    For damaged tiles, describe the first in each row, so that all rows are named.
    """
    stored = reader.as_tiles
    start, stop = shard * stored.spec.shard_rows, min(len(stored), (shard + 1) * stored.spec.shard_rows)

    def read(first: int, end: int) -> None:
        for _ in stored.slabs(first, end):
            pass

    if found := _fault_of(stored.reload, shard):
        return found
    if (found := _fault_of(read, start, stop)) and isinstance(reader, TiledReader):
        with suppress(StoreError):  # the rows' shapes may be damaged too, and are reported by themselves
            rows = pairwise(np.unique(np.clip(reader.first_tiles, start, stop)).tolist())
            return [fault for first, end in rows for fault in _fault_of(read, first, end)] or found
    return found


def _fault_of(action: Callable[..., object], *arguments: int) -> list[str]:
    try:
        action(*arguments)
    except StoreError as error:
        return [str(error).split(" Run `zarrloader verify`")[0]]
    return []
