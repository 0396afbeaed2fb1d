"""Commits the shards that a write has made: builds the new catalogue, and brings the manifests up to date."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.manifest.appending import reconcile_manifests, write_unpublished_versions
from zarrloader.manifest.commit import commit_first
from zarrloader.manifest.model import Rule
from zarrloader.manifest.versions import Versions
from zarrloader.storage import Storage
from zarrloader.store.after_commit import after_commit
from zarrloader.store.blanking import blank_uncommitted
from zarrloader.store.catalogue import Catalogue, EarlierCatalogue, Snapshot, data_id, document_key, encode_long_json
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import PROVENANCE, ArraySpec, Field, categories_path, features_path
from zarrloader.store.store import Store
from zarrloader.store.transaction import Transaction
from zarrloader.text import listing, notice, plural
from zarrloader.writing.shards import WrittenShards
from zarrloader.writing.statics import with_description

#: A function that gives the rules by which the manifest ``default`` assigns the new rows to splits. It also stores any
#: files that those rules refer to.
Placing = Callable[[Versions], Sequence[Rule]]
_MOST_MANIFESTS_NAMED = 100


@contextmanager
def begin_write(transaction: Transaction) -> Iterator[None]:
    """Enter a transaction, and clear away the manifest versions of a writer that was killed before its commit.

    The clearing comes first, so that those who edit a manifest need not wait until this writer has finished.
    """
    with transaction:
        if transaction.base is not None:
            reconcile_manifests(transaction.storage)
        yield


def commit_rows(
    transaction: Transaction,
    written: WrittenShards,
    sources: Mapping[str, Any],
    placing: Placing = lambda versions: (),
    copied: Sequence[Catalogue] = (),
    erased: Sequence[int] | Array = (),
) -> None:
    """Commit new rows, in a transaction that was entered with ``begin_write``.

    ``sources`` is the catalogue's list of sources, and ``copied`` are the catalogues of any repositories that the rows
    come from. ``erased`` are the new rows that are copies of those repositories' erased rows, and so are blank already.
    """
    base, listed = transaction.base, encode_long_json(sources)
    snapshot = Snapshot(written.rows, data_id(written.fields, written.arrays))
    before = base.catalogue if base else Catalogue({}, {}, written.chunk_rows, written.shard_rows, (), "")
    origins = [before, *copied]
    catalogue = replace(
        before,
        fields=written.fields,
        arrays=written.arrays,
        history=(*before.history, snapshot),
        sources=document_key(listed),
        added=tuple(dict.fromkeys(name for each in origins for name in each.added)),
        given_types={name: dtype for each in origins for name, dtype in each.given_types.items()},
        erasure=before.erasure.with_rows(np.asarray(erased, np.int64)),
    )

    # A field whose type has changed has new arrays. The old ones are kept for earlier manifest versions.
    now = {(path, spec.edition) for path, spec in written.arrays.items()}
    retired = [spec for path, spec in before.arrays.items() if (path, spec.edition) not in now]
    catalogue = replace(catalogue, retired=(*before.retired, *retired))
    catalogue = with_description(catalogue, written.describer, transaction)
    if base is not None and (written.fields, catalogue.retired) != (before.fields, before.retired):
        catalogue = replace(catalogue, earlier=(*before.earlier, EarlierCatalogue(len(before.history), before.key)))

    def prepare(store: Store) -> None:
        versions = Versions(store.storage)
        if base is None:
            commit_first(store, versions, placing(versions), transaction.storage.url)
        else:
            write_unpublished_versions(store, placing(versions))
        if transaction.replaces:
            _name_discarded_manifests(transaction.storage)

    transaction.commit(catalogue, listed, prepare)
    if base is not None:
        _settle_after_commit(transaction)


def commit_fields(transaction: Transaction, written: WrittenShards, given_types: dict[str, str]) -> list[str]:
    """Commit new fields, which replace any stored fields of the same names. Return the names that have changed.

    ``given_types`` becomes the catalogue's.
    """
    assert transaction.base is not None
    before = transaction.base.catalogue
    # If values were given for erased rows, they must not be stored.
    blanked = blank_uncommitted(transaction.target, written.fields.values(), written.arrays, before.erasure.rows)
    written = replace(written, arrays=blanked)
    changed = {name: field for name, field in written.fields.items() if not _is_as_before(field, written, before)}
    # Only the description changes, but a new edition gives the snapshot an id of its own.
    if not changed and written.describer.has_changes:
        changed = written.fields
    if not changed:
        return []
    replaced = [before.fields[name] for name in changed if name in before.fields]
    retired = {spec.path: spec for field in replaced for spec in _arrays_of(field, before.arrays)}
    # A field may take the name of a static array. That array is then written again under another name.
    arrays = {path: spec for path, spec in before.arrays.items() if path not in retired and path not in changed}
    arrays |= {spec.path: spec for field in changed.values() for spec in _arrays_of(field, written.arrays)}
    fields = dict(sorted((before.fields | changed).items(), key=lambda item: item[0] in PROVENANCE))
    catalogue = replace(
        before,
        fields=fields,
        arrays=dict(sorted(arrays.items())),
        history=(*before.history, Snapshot(written.rows, data_id(fields, arrays))),
        added=tuple(dict.fromkeys([*before.added, *changed])),
        given_types=given_types,
        earlier=(*before.earlier, EarlierCatalogue(len(before.history), before.key)),
        retired=(*before.retired, *retired.values()),
    )
    transaction.commit(with_description(catalogue, written.describer, transaction), None, write_unpublished_versions)
    _settle_after_commit(transaction)
    return list(changed)


def _settle_after_commit(transaction: Transaction) -> None:
    with after_commit("bringing the manifests up to date, which the next write will finish,"):
        reconcile_manifests(transaction.storage)


def _arrays_of(field: Field, arrays: Mapping[str, ArraySpec]) -> list[ArraySpec]:
    paths = [role.path for role in layout_of(field).arrays]
    return [arrays[path] for path in (*paths, categories_path(field.name), features_path(field.name)) if path in arrays]


def _is_as_before(field: Field, written: WrittenShards, before: Catalogue) -> bool:
    def values(arrays: Mapping[str, ArraySpec]) -> list[Any]:
        return [(spec.path, spec.value_digests) for spec in _arrays_of(field, arrays)]

    return before.fields.get(field.name) == field and values(written.arrays) == values(before.arrays)


def _name_discarded_manifests(storage: Storage) -> None:
    old = (f"{name} ({plural(len(numbers), 'version')})" for name, numbers in Versions(storage).list().items())
    notice(f"Replacing {storage.url}, which discards its manifests: {listing(old, _MOST_MANIFESTS_NAMED)}.")
