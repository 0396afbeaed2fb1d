"""Keeps rows that have been erased out of loaders and states from before."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from zarrloader.errors import Outdated, StateError, StoreError, UsageError
from zarrloader.loader.subset import rows_read
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.split_view import SplitView
from zarrloader.manifest.versions import parse_ref
from zarrloader.store.catalogue import read_root
from zarrloader.text import plural


def require_none_erased(split: SplitView) -> None:
    """Memory and caches may still hold rows that were erased after the repository was opened."""
    opened = split.manifest.opened
    erased = opened.erased
    with suppress(StoreError):  # whatever else has become of the repository, a read reports it
        root = read_root(opened.storage)
        if root and root.get("catalogue") != opened.catalogue.key:
            erased = opened.newest().erased
    if len(erased) and (count := int(rows_read(split).contains(erased).sum())):
        raise Outdated(
            f"{plural(count, 'row')} of {split.name!r} in {opened.storage.url} got erased after it was opened. "
            "Open it again, and make a new loader."
        )


def refuse_state_with_erased_rows(state: dict[str, Any], ours: SplitView) -> None:
    """For a state that does not fit ``ours``: raise if erased rows are the cause."""
    manifest = ours.manifest
    if not len(manifest.opened.erased):
        return
    with suppress(UsageError):
        document = manifest.versions.find(*parse_ref(str(state["manifest"])))
        if document is not None and document.id != state.get("manifest_id"):
            saved_on = CommittedManifest(manifest.opened, document)
            if count := saved_on.erased_from(ours.name).count:
                raise StateError(
                    f"The state was saved on {document.ref}, and {plural(count, 'row')} of its {ours.name!r} got "
                    "erased since, so its epoch cannot go on. Begin the next one without the state: "
                    "loader.set_epoch(state['epoch'] + 1)."
                )
