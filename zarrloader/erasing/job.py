"""Runs an erase from start to finish.

The shards that hold the rows are rewritten in the staging folder, with those rows blank. The commit then marks the rows
as erased, and after it the new shards replace the old ones. In between, readers can get the other rows from either
version of a shard.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import replace

from zarrloader.arrays import Array
from zarrloader.erasing.file_names import files_to_hide, with_hidden_names
from zarrloader.erasing.remaining_copies import report_remaining_copies
from zarrloader.erasing.request import EraseRequest
from zarrloader.errors import Outdated, StoreError
from zarrloader.ingestion.stored.erased_rows import sources_after_erasing
from zarrloader.storage import Storage
from zarrloader.storage.cache import Cache
from zarrloader.store.after_commit import after_commit
from zarrloader.store.blanking import StoredValues, plan_blanks, renamed, rewrite
from zarrloader.store.catalogue import document_key, encode_long_json
from zarrloader.store.erasure import hidden_name
from zarrloader.store.ownership import OwnedFiles
from zarrloader.store.schema import SOURCE_FILE, ArraySpec, categories_path
from zarrloader.store.staging import REPLACEMENT
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode, Transaction
from zarrloader.text import notice
from zarrloader.writing.commit import begin_write


def erase_rows(opened: Store, request: EraseRequest) -> Store:
    """Erase the rows, and return the store's new state."""
    while True:
        with suppress(Outdated):  # another writer has committed first, so the rows are chosen again
            return _erase(opened, request)


def _erase(opened: Store, request: EraseRequest) -> Store:
    opened.require_in_place()
    transaction = Transaction(opened.storage, Mode.ERASE, purpose=request.purpose)
    with begin_write(transaction):
        base = transaction.base
        assert base is not None
        opened.require_in_place()
        rows = request.rows_left(base)
        has_work = bool(len(rows)) or bool(base.unreplaced_shards())
        names = _commit(transaction, base, request, rows) if has_work else set()
    store = opened.at((transaction.committed or base).catalogue)
    with after_commit("clearing the cache"):
        for cache in Cache.opened_here(store.cache_owner):
            store.drop_erased_from(cache)
    if not has_work:
        notice("Those rows are erased already." if request.ranges != [] else "No rows were given, so none was erased.")
        return store
    with after_commit("looking through the manifests"):
        report_remaining_copies(store, len(rows), request.conditions, names)
    return store


def _commit(transaction: Transaction, base: Store, request: EraseRequest, rows: Array) -> set[str]:
    """Rewrite the shards and commit. Return the names of the categories and files that were hidden."""
    before, storage = base.catalogue, base.storage
    erasure = before.erasure.with_rows(rows)
    transaction.claim(OwnedFiles.by(before).arrays)
    transaction.start_over()  # the files that a killed write has left may hold the rows too

    editions = _every_edition(base)
    blanks, names = plan_blanks(editions, erasure.rows if base.unreplaced_shards() else rows, erasure.rows)
    codes, files = files_to_hide(base, erasure.rows), base.categories(SOURCE_FILE)
    blanks.append(
        renamed(base.arrays[categories_path(SOURCE_FILE)], {code: hidden_name(files[code]) for code in codes})
    )
    document = json.loads(encode_long_json(sources_after_erasing(base, rows) if len(rows) else base.sources()))
    sources = encode_long_json(with_hidden_names(document, codes))

    work = [(each, each.shards() | _lengthened(storage, each.reader.spec)) for each in blanks]
    replaced = dict(erasure.replaced)
    for each, shards in work:
        for number in sorted(shards):
            _refuse_link(storage, key := each.reader.spec.key(number))
            replaced[key] = each.reader.reload(number).digest
    new = {(spec.path, spec.edition): spec for spec in rewrite(work, storage.child(REPLACEMENT))}

    conditions = tuple(sorted({*erasure.conditions, *request.digests}))
    catalogue = replace(
        before,
        arrays={path: new.get((path, spec.edition), spec) for path, spec in before.arrays.items()},
        retired=tuple(new.get((spec.path, spec.edition), spec) for spec in before.retired),
        sources=document_key(sources),
        erasure=replace(erasure, conditions=conditions, replaced=replaced),
    )
    transaction.commit(catalogue, sources, lambda store: None)
    return names | {files[code] for code in codes}


def _every_edition(store: Store) -> list[StoredValues]:
    """Every field, and every earlier edition of a replaced field. The rows must be erased from all of them."""
    history = store.catalogue.history
    states = [store, *(store.as_of(history[earlier.snapshots - 1].id) for earlier in store.catalogue.earlier[::-1])]
    found: dict[tuple[str, int], StoredValues] = {}
    # Newest first, since the newest state that has an edition has the most of its rows.
    for state in states:
        for name, field in state.fields.items():
            found.setdefault((name, state.edition(name)), StoredValues(field, state.arrays))
    return list(found.values())


def _lengthened(storage: Storage, spec: ArraySpec) -> set[int]:
    """The number of the last shard, if an append that was never committed has left extra rows at its end."""
    last = len(spec.shards) - 1
    if last < 0:
        return set()
    entry = storage.stat(spec.key(last))
    return set() if entry is None or entry.size == spec.shards[last].size else {last}


def _refuse_link(storage: Storage, key: str) -> None:
    if not storage.remote and os.path.islink(storage.name(key)):
        raise StoreError(
            f"{storage.name(key)} is a link, so the rows would stay in the file that it leads to. Nothing was erased. "
            "Put the files themselves in the repository, as `cp -rL` does, and erase there."
        )
