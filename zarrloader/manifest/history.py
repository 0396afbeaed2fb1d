"""Compares a manifest version with the history of its store: whether it is behind the data, or ahead of it."""

from __future__ import annotations

from zarrloader.manifest.model import Document
from zarrloader.manifest.versions import Versions
from zarrloader.storage import Storage
from zarrloader.store.catalogue import UNPUBLISHED, read_catalogue
from zarrloader.store.store import Store


def unpublished_id(storage: Storage) -> str | None:
    """The data id of a change that has written its manifests but not the store's root. It may be running or killed."""
    try:
        marked = storage.read(UNPUBLISHED).decode()
    except FileNotFoundError:
        return None
    return None if marked in (snapshot.id for snapshot in read_catalogue(storage).history) else marked


def is_behind(store: Store, document: Document) -> bool:
    """Whether the store has rows or fields that came after this version."""
    is_earlier = document.data.id != store.id and store.place_of(document.data.id) is not None
    return is_earlier or document.data.rows < store.rows


def is_ahead(store: Store, document: Document) -> bool:
    """Whether this version is on rows or fields that came after the store was opened, or are about to come."""
    if document.data.rows != store.rows:
        return document.data.rows > store.rows
    if store.place_of(document.data.id) is not None:
        return False
    return document.data.id == unpublished_id(store.storage) or store.newest().place_of(document.data.id) is not None


def what_is_lacking(store: Store, document: Document) -> tuple[int, list[str]]:
    """How many rows the store has gained since this version, and the fields that were added or replaced."""
    then = store if store.place_of(document.data.id) is None else store.as_of(document.data.id)
    fields = [name for name in store.fields if name not in then.fields or then.edition(name) != store.edition(name)]
    return store.rows - document.data.rows, fields


def edited_manifests(storage: Storage) -> list[str]:
    """The names of the manifests that hold a person's work, which no script of splits would make again."""
    versions = Versions(storage)
    return [name for name in versions.list() if versions.was_edited(name)]
