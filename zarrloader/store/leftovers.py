"""Delete what writers leave behind. Only keys that we write are ever deleted, so a person's own files are safe."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from contextlib import suppress

from zarrloader.storage import Storage
from zarrloader.store.catalogue import STAGING
from zarrloader.store.schema import EDITIONS

_SHARD = rf"({EDITIONS}/[0-9]+/)?[^/]+(/[^/]+)?/c/([0-9/]+|([0-9/]+/)?\.[^/]+\.tmp)"
_SHARD_COPY = r"[^/]+(/[^/]+)?/(c(\.[0-9]+)+|\.c(\.[0-9]+)+\.\w+\.tmp)"
_ZARR_METADATA = r"([^/]+/){0,2}(zarr\.json|\.zarr\.json\.\w+\.tmp)"
_CATALOGUE = r"_catalogue/[^/]+"
_MANIFEST = r"manifests/[^/]+/(\d{6,}\.json|[0-9a-f]{32}\.\w+|\.[^/]+\.tmp)"
#: Not beside the manifests, where a temporary file may be that of someone who is editing them.
_HALF_WRITTEN_JSON = r"(?!manifests/[^/]+/)([^/]+/)*\.[^/]+\.json\.\w+\.tmp"

ANY_OF_OURS = re.compile("|".join([_SHARD, _SHARD_COPY, _ZARR_METADATA, _CATALOGUE, _MANIFEST]))
#: What an append or a change of fields may leave over.
LEFT_BY_A_CHANGE = re.compile(
    "|".join([_SHARD, _SHARD_COPY, _ZARR_METADATA, _HALF_WRITTEN_JSON, r"_catalogue/([0-9a-f]{32}\.json|\..+\.tmp)"])
)


def sweep(storage: Storage, doomed: re.Pattern[str], keep: Collection[str] = ()) -> None:
    """Delete the keys outside the staging folder that match a pattern."""
    outside = (key for key in storage.list() if not key.startswith(f"{STAGING}/"))
    storage.delete(key for key in outside if doomed.fullmatch(key) and key not in keep)


def remove_empty_folders(storage: Storage, keep_root: bool = False) -> None:
    if storage.remote:
        return
    for folder, _, _ in os.walk(storage.url, topdown=False):
        if not (keep_root and folder == storage.url):
            with suppress(OSError):
                os.rmdir(folder)
