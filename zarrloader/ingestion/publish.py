"""The commit, and the steps around it, each of which can be repeated after a crash."""

from __future__ import annotations

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from zarrloader.ingestion.claim import CLAIMS, Claim
from zarrloader.storage import Storage
from zarrloader.store.catalogue import ROOT, STAGING, Catalogue, document_key, read_root

#: Where an overwrite builds the new repository.
STAGED = f"{STAGING}/new"
_MOVING, _DONE = f"{STAGING}/moving.json", f"{STAGING}/done.json"
_SHARD = r"[^/]+(/[^/]+)?/c/([0-9/]+|([0-9/]+/)?\.[^/]+\.tmp)"
#: Only such keys are ever deleted, so whatever else a person keeps in the folder is safe.
_OURS = re.compile(
    rf"{_SHARD}|([^/]+/){{0,2}}(zarr\.json|\.zarr\.json\.\w+\.tmp)|_catalogue/[^/]+"
    r"|manifests/[^/]+/(\d{6,}\.json|[0-9a-f]{32}\.\w+|\.[^/]+\.tmp)"
)
_LEFT_BY_APPEND = re.compile(rf"{_SHARD}|(?!manifests/[^/]+/)([^/]+/)*\.[^/]+\.json\.\w+\.tmp")


def sweep(storage: Storage, catalogue: Catalogue, keep_manifests: bool) -> None:
    """Delete what earlier, interrupted attempts left behind."""
    shards = {spec.key(number) for spec in catalogue.arrays.values() for number in range(len(spec.shards))}
    doomed = _LEFT_BY_APPEND if keep_manifests else _OURS
    storage.delete(key for key in _outside_staging(storage) if doomed.fullmatch(key) and key not in shards)


def _outside_staging(storage: Storage) -> list[str]:
    return [key for key in storage.list() if not key.startswith(f"{STAGING}/")]


def write_metadata(storage: Storage, catalogue: Catalogue, sources: bytes) -> bytes:
    """Write everything but the root ``zarr.json``, and return that."""
    documents = catalogue.metadata()
    root = documents.pop(ROOT)
    documents |= {document_key(data): data for data in (sources, catalogue.encode())}
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(storage.write, documents, documents.values()))
    return root


def mark_done(storage: Storage, command: str, catalogue: Catalogue) -> None:
    """Just before the commit, so that a rerun can tell its own result from a repository in its way."""
    storage.write(_DONE, json.dumps([command, document_key(catalogue.encode())]).encode())


def was_done(storage: Storage, command: str) -> bool:
    with suppress(FileNotFoundError):
        return json.loads(storage.read(_DONE)) == [command, (read_root(storage) or {}).get("catalogue")]
    return False


def begin_move(storage: Storage) -> None:
    storage.write(_MOVING, json.dumps(sorted(storage.child(STAGED).list())).encode())


def is_moving(storage: Storage) -> bool:
    return storage.stat(_MOVING) is not None


def finish_move(storage: Storage) -> None:
    """Replace the old repository with the staged one. It refuses to open until the root has moved."""
    keys = set(json.loads(storage.read(_MOVING)))
    staged = storage.child(STAGED).list()
    if ROOT in staged:
        storage.delete([ROOT])
        storage.delete(key for key in _outside_staging(storage) if _OURS.fullmatch(key) and key not in keys)
        storage.move((f"{STAGED}/{key}", key) for key in staged if key != ROOT)
        storage.move([(f"{STAGED}/{ROOT}", ROOT)])
    storage.delete([_MOVING])


def clean_up(storage: Storage, claim: Claim) -> None:
    if storage.remote:
        claim.release(finished=True)
    keys = list(storage.list(STAGING))
    last = [key for key in keys if key == _DONE or key.startswith(CLAIMS)]
    storage.delete(key for key in keys if key not in last)
    storage.delete(sorted(last))
    _remove_empty_folders(storage.child(STAGING))
    claim.release(finished=True)


def abandon(storage: Storage, claim: Claim) -> None:
    """Undo a first ingest that has nothing worth resuming."""
    storage.delete(filter(_OURS.fullmatch, _outside_staging(storage)))
    clean_up(storage, claim)
    _remove_empty_folders(storage, keep_root=True)


def _remove_empty_folders(storage: Storage, keep_root: bool = False) -> None:
    for folder, _, _ in () if storage.remote else os.walk(storage.url, topdown=False):
        if not (keep_root and folder == storage.url):
            with suppress(OSError):
                os.rmdir(folder)
