"""Check every stored byte against the catalogue."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from zarrloader.errors import StoreError
from zarrloader.machine import usable_cores
from zarrloader.progress import progress
from zarrloader.store.catalogue import STAGING
from zarrloader.store.reader import ArrayReader
from zarrloader.store.store import Store


def verify_store(store: Store) -> list[str]:
    """One line for each damaged object."""
    storage, problems = store.storage, []
    try:
        store.sources()
    except StoreError as error:
        problems.append(str(error))
    # An append that is under way has legitimately replaced some of the arrays' metadata.
    if not storage.list(STAGING):
        for key, expected in store.catalogue.metadata().items():
            if storage.stat(key) is None or storage.read(key) != expected:
                problems.append(f"The metadata {storage.name(key)} is missing or differs from the catalogue.")

    def check(task: tuple[ArrayReader, int]) -> str | None:
        reader, shard = task
        rows = reader.spec.shard_rows
        try:
            reader.reload(shard)
            for _ in reader.slabs(shard * rows, min(len(reader), (shard + 1) * rows)):
                pass
        except StoreError as error:
            return str(error).split(" Run `zarrloader verify`")[0]
        return None

    # Fresh readers, because a cache would vouch for bytes that the storage has lost.
    readers = [ArrayReader(storage, spec) for spec in store.catalogue.arrays.values()]
    tasks = [(reader, shard) for reader in readers for shard in range(len(reader.spec.shards))]
    with (
        ThreadPoolExecutor(8 if storage.remote else min(8, usable_cores())) as pool,
        progress("Verifying", len(tasks)) as show,
    ):
        for done, problem in enumerate(pool.map(check, tasks), 1):
            problems += [problem] if problem else []
            show(done)
    return problems
