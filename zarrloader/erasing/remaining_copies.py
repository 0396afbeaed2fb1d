"""Tells the user where erased rows may still exist, in places that an erase cannot change."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from zarrloader.manifest.model import Document
from zarrloader.manifest.versions import Versions
from zarrloader.store.store import Store
from zarrloader.text import listing, notice, plural

#: A text is searched for a name in two ways: between the signs of a condition, which finds names with spaces, and as a
#: word of a message.
_SEPARATORS = (re.compile(r"[=<>,]"), re.compile(r"[=<>,;:()'\"\s]"))


def report_remaining_copies(store: Store, count: int, conditions: list[str], names: Collection[str]) -> None:
    """Print the notices. ``names`` are those of the categories and files that only the erased rows had."""
    kept = "the bucket's soft-deleted or versioned objects" if store.storage.remote else "file system snapshots"
    notice(
        f"Erased {plural(count, 'row')} from {store.storage.url}. Erasing cannot reach the source files, copies, "
        f"backups and exports, {kept}, running loaders, or caches on other machines and in other folders. "
        "A cache drops the rows when the repository is next opened with it."
    )
    versions = Versions(store.storage)
    documents = (versions.load(name, number) for name, numbers in versions.list().items() for number in numbers)
    if quoting := [document.ref for document in documents if _quotes(document, conditions, names)]:
        notice(
            "Committed manifests never change, and these still name the erased rows in a rule, a split's name or a "
            f"message: {listing(quoting)}."
        )


def _quotes(document: Document, conditions: list[str], names: Collection[str]) -> bool:
    for text in _texts(document):
        if any(part.strip() in names for separators in _SEPARATORS for part in separators.split(text)):
            return True
        for condition in conditions:
            if re.search(rf"(?<!\w){re.escape(_tight(condition))}(?!\w)", _tight(text)):
                return True
    return False


def _tight(text: str) -> str:
    return re.sub(r"\s*(=+)\s*", "=", text.strip())


def _texts(document: Document) -> Iterator[str]:
    yield document.message
    yield from document.splits
    for rule in document.rules:
        yield from (*(rule.where or ()), *(rule.holdout or ()))
