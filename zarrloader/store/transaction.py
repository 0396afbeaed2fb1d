"""One change to a repository's data. Readers see all of it or none of it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum, auto
from types import TracebackType
from typing import Self

from zarrloader.errors import AlreadyExists, Outdated, SourceError, StoreError, ZarrloaderError
from zarrloader.storage import Storage
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.catalogue import ROOT, STAGING, Catalogue, read_catalogue, read_root
from zarrloader.store.lease import Lease, wait_for_lease
from zarrloader.store.leftovers import (
    ANY_OF_OURS,
    LEFT_BY_A_CHANGE,
    remove_empty_folders,
    sweep,
)
from zarrloader.store.plain_copies import copied_shards, refresh_copies
from zarrloader.store.staging import LEASES
from zarrloader.store.store import Store
from zarrloader.store.swap import REPLACEMENT, finish_swap, is_swapping, swap
from zarrloader.text import notice

#: Finished work that a rerun can build on.
PIECES = f"{STAGING}/pieces"
#: Names the command and the catalogue that it is about to commit.
_COMMITTING = f"{STAGING}/done.json"
#: Is there from when a change begins to rewrite the arrays' metadata.
_PUBLISHING = f"{STAGING}/publishing"
#: Each metadata file waits for its own flush, also on a local disk.
_METADATA_THREADS = 16


def _keys_of(catalogue: Catalogue) -> set[str]:
    """All that a state consists of, apart from its manifests."""
    arrays = (*catalogue.arrays.values(), *catalogue.retired)
    return {
        *(spec.key(number) for spec in arrays for number in range(len(spec.shards))),
        *(spec.copy_key(number) for spec, number in copied_shards(catalogue)),
        *(earlier.key for earlier in catalogue.earlier),
        *catalogue.metadata(),
        catalogue.key,
        catalogue.sources,
    }


def _write_all(storage: Storage, documents: Mapping[str, bytes]) -> None:
    list(parallel_map(lambda key: storage.write(key, documents[key]), documents, _METADATA_THREADS))


class Mode(Enum):
    CREATE = auto()
    APPEND = auto()
    OVERWRITE = auto()
    ADD_FIELDS = auto()


class Transaction:
    """Making one checks the place, so that planning can fail before anything is written. Entering it takes the lease.

    Parameters
    ----------
    storage : Storage
        The repository.
    mode : Mode
    command : str, optional
        A digest by which a rerun knows its own work. Without one nothing can be resumed, so a failure leaves nothing.

    Attributes
    ----------
    already_committed : bool
        Whether the same command was killed after its commit, so that only cleaning up is left.
    base : Store or None
        What gains rows or fields.
    replaces : bool
        Whether the commit discards a repository.
    target : Storage
        Where the shards go.
    """

    _lease: Lease

    def __init__(self, storage: Storage, mode: Mode, command: str | None = None, purpose: str | None = None) -> None:
        self._purpose = purpose or command
        self.storage, self.mode, self._command = storage, mode, command
        storage.require_writable()
        self._finish_interrupted_swap()
        self._root = read_root(storage)
        self._folder_existed = storage.remote or os.path.exists(storage.url)
        self._committed = self.already_committed = self._was_committed()
        if not self.already_committed:
            self._check_place()
        self.base = Store(storage, read_catalogue(storage)) if mode in (Mode.APPEND, Mode.ADD_FIELDS) else None
        self.replaces = mode is Mode.OVERWRITE and self._root is not None
        self.target = storage.child(REPLACEMENT) if self.replaces else storage

    def __enter__(self) -> Self:
        self._lease = wait_for_lease(self.storage, self._purpose)
        try:
            self._require_same_root()
        except BaseException:
            self._lease.release()
            raise
        return self

    def _require_same_root(self) -> None:
        if read_root(self.storage) != self._root:
            raise Outdated(f"Another ingest has changed {self.storage.url} meanwhile. Run this one again.")

    def start_over(self) -> None:
        """Delete the shards and pieces that have been written so far."""
        self._lease.confirm()
        self.storage.delete(self.storage.list(PIECES))
        if self.base is None:
            sweep(self.target, ANY_OF_OURS)
        else:
            self._restore(self.base.catalogue)
        remove_empty_folders(self.target, keep_root=True)  # a shard may now need a folder's name

    def commit(self, catalogue: Catalogue, sources: bytes | None, prepare: Callable[[Store], None]) -> None:
        """Publish shards that lie in ``target``. ``prepare`` adds what else must be there before anyone can look.

        ``sources`` is None where the list of sources stays as it is.
        """
        self._lease.confirm()
        keep = _keys_of(catalogue)
        if self.base:
            # Other catalogues go, since each holds all that they did. The last stays for those who are opening it.
            keep |= {self.base.catalogue.key, self.base.catalogue.sources}
            self.storage.write(_PUBLISHING, b"")
        sweep(self.target, LEFT_BY_A_CHANGE if self.base else ANY_OF_OURS, keep)
        refresh_copies(self.target, catalogue)

        documents = catalogue.metadata()
        root = documents.pop(ROOT)
        documents[catalogue.key] = catalogue.encode()
        if sources is not None:
            documents[catalogue.sources] = sources
        _write_all(self.target, documents)
        prepare(Store(self.target, catalogue))

        self.storage.write(_COMMITTING, json.dumps([self._command, catalogue.key]).encode())
        self._lease.confirm()
        self._committed = True  # from here on, a failed request may have taken effect
        self.target.write(ROOT, root)
        if self.replaces:
            swap(self.storage)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                if self.base is not None and not self._committed and self._is_untidy():
                    self._restore(self.base.catalogue)
                self._clear_staging()
            else:
                with suppress(ZarrloaderError, OSError):  # the first error is the one to report
                    self._roll_back_unless_resumable(error)
        finally:
            self._lease.release()

    def _finish_interrupted_swap(self) -> None:
        if is_swapping(self.storage):
            notice("Finishing an overwrite that was interrupted.")
            lease = wait_for_lease(self.storage, self._purpose)
            try:
                if is_swapping(self.storage):
                    finish_swap(self.storage)
            finally:
                lease.release()

    def _was_committed(self) -> bool:
        if self._command is None or self._root is None:
            return False
        try:
            return json.loads(self.storage.read(_COMMITTING)) == [self._command, self._root.get("catalogue")]
        except FileNotFoundError:
            return False

    def _check_place(self) -> None:
        storage = self.storage
        if self._root is not None and self.mode is Mode.CREATE:
            raise AlreadyExists(
                f"{storage.url} already exists. Add to it with --append (append=True), replace it with --overwrite "
                "(overwrite=True), or choose another place."
            )
        if self._root is None and not storage.list(STAGING) and not storage.is_empty(STAGING):
            self._require_same_root()
            raise StoreError(
                f"{storage.url} exists and is not a zarrloader repository, so it is left alone, "
                "even with --overwrite. Choose a new or empty folder."
            )

    def _roll_back_unless_resumable(self, error: BaseException) -> None:
        if self._committed:
            return
        if self._command is not None:
            bad_input = isinstance(error, SourceError | ValueError)
            if not bad_input or self.storage.list(PIECES):
                return
        self._lease.confirm()
        if self.base is not None:
            self._restore(self.base.catalogue)
        if self._root is not None:
            self._clear_staging()
            return
        sweep(self.storage, ANY_OF_OURS)
        self._clear_staging()
        self._lease.release()
        remove_empty_folders(self.storage, keep_root=self._folder_existed)

    def _is_untidy(self) -> bool:
        """Whether this or an interrupted change has written anything."""
        return any(not key.startswith(LEASES) for key in self.storage.list(STAGING))

    def _restore(self, committed: Catalogue) -> None:
        """Take back all that was written for a state that was never committed."""
        documents = self.storage.list("_catalogue")  # someone may still be opening the state before it
        sweep(self.storage, LEFT_BY_A_CHANGE, keep={*_keys_of(committed), *documents})
        if self.storage.stat(_PUBLISHING) is not None:
            refresh_copies(self.storage, committed)
            _write_all(self.storage, {key: data for key, data in committed.metadata().items() if key != ROOT})

    def _clear_staging(self) -> None:
        keys = [key for key in self.storage.list(STAGING) if not key.startswith(LEASES)]
        # This goes last, so that a rerun after a kill still knows that its work is done.
        self.storage.delete(key for key in keys if key != _COMMITTING)
        self.storage.delete([_COMMITTING])
