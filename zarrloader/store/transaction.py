"""``Transaction``, which makes one change to a repository's data so that readers see all of it or none of it.

Every ingest, append, overwrite, change of fields and erase goes through these steps: take the lease, ``claim`` the
arrays' places, write the shards, and ``commit``. A transaction also finishes or undoes whatever a killed one has left.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from types import TracebackType
from typing import Self

from zarrloader.errors import AlreadyExists, Outdated, SourceError, StorageError, StoreError, ZarrloaderError
from zarrloader.storage import Storage
from zarrloader.storage.exclusive import final_name
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.after_commit import after_commit
from zarrloader.store.catalogue import ROOT, Catalogue, read_catalogue, read_root
from zarrloader.store.lease import Lease, wait_for_lease
from zarrloader.store.ownership import (
    ArrayPlace,
    OwnedFiles,
    RepositoryFiles,
    in_the_way,
    keys_of,
    listed_by_root,
    metadata_digest,
    read_journal,
    remove_empty_folders,
    still_ours,
    write_journal,
)
from zarrloader.store.staging import (
    COMMITTING,
    JOURNAL,
    LEASES,
    MOVING,
    PIECES,
    PUBLISHING,
    REPLACEMENT,
    STAGING,
    is_work,
)
from zarrloader.store.store import Store
from zarrloader.store.swap import begin_swap, finish_erasing, finish_swap, is_swapping
from zarrloader.store.unfinished_results import discard_all_results
from zarrloader.store.zarr_copies import refresh_copies
from zarrloader.text import notice

#: The metadata files are written in parallel even on a local disk, because each waits for its own flush.
_METADATA_THREADS = 16


def _write_all(storage: Storage, documents: Mapping[str, bytes]) -> None:
    list(parallel_map(lambda key: storage.write(key, documents[key]), documents, _METADATA_THREADS))


class Mode(Enum):
    CREATE = auto()
    APPEND = auto()
    OVERWRITE = auto()
    ADD_FIELDS = auto()
    ERASE = auto()


class Transaction:
    """A context manager that holds the lease, and rolls back if the block fails before its commit.

    Creating a transaction only checks the location, so that a write can fail early, before it is planned. Entering it
    takes the lease. Either step raises ``Outdated`` if another writer has committed in the meantime. The caller then
    creates a new transaction, and decides again what is left to do.

    Parameters
    ----------
    storage : Storage
        The repository.
    mode : Mode
    command : str, optional
        A digest by which a rerun knows its own work. Without one nothing can be resumed, so a failure leaves nothing.
    purpose : str, optional
        Equal for writers that do the same work, which wait for one another however long it takes. By default
        ``command``.

    Attributes
    ----------
    already_committed : bool
        Whether the same command was killed after its commit, so that only cleaning up is left.
    base : Store or None
        What gains rows or fields, or has rows erased.
    committed : Store or None
        The new state, from the moment of the commit.
    replaces : bool
        Whether the commit discards a repository.
    target : Storage
        Where the shards go.
    """

    _lease: Lease
    #: The files of the committed repository.
    _stored: OwnedFiles
    #: The files that this write and any killed ones have begun. It is None until there are any.
    _journal: OwnedFiles | None

    def __init__(self, storage: Storage, mode: Mode, command: str | None = None, purpose: str | None = None) -> None:
        self.storage, self.mode, self._command, self._purpose = storage, mode, command, purpose or command
        self.committed: Store | None = None
        self._may_have_committed = False
        storage.require_writable()
        self._folder_existed = storage.remote or os.path.exists(storage.url)
        self._finish_interrupted_swap()
        self._root = read_root(storage)
        self.already_committed = self._was_committed()
        self._check_place()
        changes = mode not in (Mode.CREATE, Mode.OVERWRITE)
        self.base = Store(storage, read_catalogue(storage)) if changes else None
        self.replaces = mode is Mode.OVERWRITE and self._root is not None
        self.target = storage.child(REPLACEMENT) if self.replaces else storage

    def __enter__(self) -> Self:
        self._lease = wait_for_lease(self.storage, self._purpose)
        try:
            if is_swapping(self.storage):  # the writer that was waited for has died
                finish_swap(self.storage)
            self._require_same_root()
            self._take_over_unfinished_work()
        except BaseException:
            self._lease.release()
            raise
        return self

    def claim(self, arrays: Iterable[ArrayPlace]) -> None:
        """Record the arrays that are about to be written. Raise if anything that is not ours is in their way."""
        wanted = OwnedFiles(frozenset(arrays), manifests=self.base is None)
        # An overwrite deletes the old catalogue, so the journal must record that the old files are ours too.
        replaced = self._stored | OwnedFiles(manifests=True) if self.replaces else OwnedFiles()
        RepositoryFiles(self.storage).require_free(wanted, self._ours | replaced)
        self._record(wanted | replaced)

    def start_over(self) -> None:
        """Delete all that this write and killed ones have written so far."""
        self._lease.confirm()
        self.storage.delete(key for key in self._staged_keys() if key.startswith((f"{PIECES}/", f"{REPLACEMENT}/")))
        self._delete_uncommitted()

    def commit(self, catalogue: Catalogue, sources: bytes | None, prepare: Callable[[Store], None]) -> None:
        """Commit a new state, whose shards have been written to ``target``, or for an erase to ``REPLACEMENT``.

        ``sources`` is the new list of sources, or None if the list stays the same. ``prepare`` is called just before
        the commit, to write anything else that the new state needs, such as manifests.
        """
        self._lease.confirm()
        documents, keep = catalogue.metadata(), keys_of(catalogue)
        erasing = catalogue.key if self.mode is Mode.ERASE else None
        self._record(OwnedFiles(metadata=frozenset(map(metadata_digest, documents.values())), erasing=erasing))
        if self.base:
            # Older catalogues are deleted, since the new one has all that they had. The latest stays, because a reader
            # may be opening it right now.
            keep |= {self.base.catalogue.key, self.base.catalogue.sources}
            self.storage.write(PUBLISHING, b"")
        contents = RepositoryFiles(self.target)
        if self.replaces:
            self.target.delete(self.target.list().keys() - keep)
        else:
            contents.delete(self._ours_with(manifests=self.base is None), keep)
        refresh_copies(self.target, catalogue)

        root = documents.pop(ROOT)
        documents[catalogue.key] = catalogue.encode()
        if sources is not None:
            documents[catalogue.sources] = sources
        _write_all(self.target, contents.not_behind_links(documents))
        prepare(Store(self.target, catalogue))

        if self.replaces:
            self.target.write(ROOT, root)
        self.storage.write(COMMITTING, json.dumps([self._command, catalogue.key]).encode())
        self._lease.confirm()
        self._require_same_root()
        self._publish(root, catalogue)
        self.committed = Store(self.storage, catalogue)
        if self.replaces:
            finish_swap(self.storage)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._tidy_up()
            elif not self._may_have_committed:
                with suppress(ZarrloaderError, OSError):  # the first error is the one to report
                    self._roll_back_unless_resumable(error)
        finally:
            self._lease.release()
        if error is not None and not self._folder_existed:
            with suppress(OSError):
                os.rmdir(self.storage.url)

    def _publish(self, root: bytes, catalogue: Catalogue) -> None:
        """Take the one step that commits.

        If that step reports a failure, the root tells whether it took effect anyway.
        """
        self._may_have_committed = True
        try:
            if self.replaces:
                begin_swap(self.storage)
            else:
                self.storage.write(ROOT, root)
        except StorageError as error:
            try:
                now = read_root(self.storage)
            except ZarrloaderError:
                raise StorageError(
                    f"{error} It is not known whether the change was committed. `zarrloader info` will show that."
                ) from error
            if not (now is None if self.replaces else now is not None and now["catalogue"] == catalogue.key):
                # A request that got no answer may still arrive, so the shards that the new root needs have to stay.
                self._may_have_committed = self.storage.remote
                raise
            notice(f"The change is committed, although the storage reported a failure: {error}")

    def _require_same_root(self) -> None:
        if read_root(self.storage) != self._root:
            raise Outdated(f"Another ingest has changed {self.storage.url} meanwhile. Run this one again.")

    def _finish_interrupted_swap(self) -> None:
        if is_swapping(self.storage):
            lease = wait_for_lease(self.storage, self._purpose)
            try:
                if is_swapping(self.storage):
                    notice("Finishing an overwrite that was interrupted.")
                    finish_swap(self.storage)
            finally:
                lease.release()

    def _was_committed(self) -> bool:
        if self._command is None or self._root is None or self.storage.child(REPLACEMENT).stat(ROOT):
            return False
        with suppress(FileNotFoundError, ValueError):
            return bool(json.loads(self.storage.read(COMMITTING)) == [self._command, self._root.get("catalogue")])
        return False

    def _check_place(self) -> None:
        storage = self.storage
        if self._root is not None and self.mode is Mode.CREATE and not self.already_committed:
            raise AlreadyExists(
                f"{storage.url} already exists. Add to it with --append (append=True), replace it with --overwrite "
                "(overwrite=True), or choose another place."
            )
        staged = storage.keys_without_following(STAGING)
        for link in {f"{folder}/" for folder in (STAGING, LEASES, PIECES, REPLACEMENT)} & set(staged):
            raise in_the_way(storage, link)
        self._had_a_writer = any(key.startswith(f"{LEASES}/") for key in staged)
        if self._root is not None:
            return
        others = [key for key in staged if not key.startswith(f"{LEASES}/") and final_name(key) != JOURNAL]
        # The order of these checks matters. Another writer writes its journal before anything else, and writes its root
        # before it deletes the journal.
        if (others or not storage.is_empty(STAGING)) and read_journal(storage) is None:
            self._require_same_root()
            raise StoreError(
                f"{storage.url} exists and is not a zarrloader repository, so it is left alone, "
                "even with --overwrite. Choose a new or empty folder."
            )

    def _take_over_unfinished_work(self) -> None:
        """Read the journal that a killed write has left, and finish an erase that was committed but not completed."""
        storage = self.storage
        self._catalogue = self.base.catalogue if self.base else None
        self._stored = OwnedFiles()
        if self._root is not None:
            try:
                self._catalogue = self._catalogue or read_catalogue(storage)
                self._stored = OwnedFiles.by(self._catalogue)
            except StoreError:  # a damaged catalogue must not prevent an overwrite
                self._stored = listed_by_root(storage)
        journal, work = read_journal(storage), self._staged_keys()
        if journal is None and work:
            pieces = [key for key in work if key.startswith((f"{PIECES}/", f"{REPLACEMENT}/"))]
            if pieces and not self._had_a_writer:
                raise in_the_way(storage, pieces[0])
            journal = OwnedFiles()
        self._journal = journal and still_ours(storage, journal, self._stored)
        if MOVING in work:  # the swap that this file belongs to is either finished or was never begun
            storage.delete([MOVING])
        if journal and self._catalogue and journal.erasing == self._catalogue.key:
            notice("Finishing an erase that was interrupted.")
            finish_erasing(storage, self._catalogue)
            self._clear_staging()

    @property
    def _ours(self) -> OwnedFiles:
        return self._stored | (self._journal or OwnedFiles())

    def _ours_with(self, manifests: bool) -> OwnedFiles:
        """Our arrays, with the manifests only if asked for.

        A killed overwrite has put the manifests in the journal, but they must stay for as long as their repository
        does.
        """
        return OwnedFiles(self._ours.arrays, manifests and self._ours.manifests)

    def _record(self, more: OwnedFiles) -> None:
        journal = (self._journal or OwnedFiles()) | more
        write_journal(self.storage, journal)
        self._journal = journal

    def _staged_keys(self) -> list[str]:
        return list(filter(is_work, self.storage.keys_without_following(STAGING)))

    def _tidy_up(self) -> None:
        if self.committed is None:
            with suppress(StorageError):  # nothing was changed, and the next write tries again
                self._delete_uncommitted()
                self._clear_staging()
        elif self.mode is Mode.ERASE:
            with after_commit("removing the rows' bytes, which the same call or the next write will finish,"):
                finish_erasing(self.storage, self.committed.catalogue)
                self._clear_staging()
        else:
            with after_commit("cleaning up, which the next write will finish,"):
                if self.replaces:
                    discard_all_results(self.storage)
                self._clear_staging()

    def _roll_back_unless_resumable(self, error: BaseException) -> None:
        """Undo a failed write, unless a rerun could resume it.

        Bad input with no finished work is not worth resuming.
        """
        if self._command is not None:
            bad_input = isinstance(error, SourceError | ValueError)
            if not bad_input or self.storage.list(PIECES):
                return
        self._lease.confirm()
        self._require_same_root()
        self._delete_uncommitted()
        self._clear_staging()

    def _delete_uncommitted(self) -> None:
        """Delete all that was written outside the staging folder for a state that was never committed."""
        storage, committed = self.storage, self._catalogue
        if self._journal is None or (committed is None and self._root is not None):
            return
        contents = RepositoryFiles(storage)
        if committed is None:
            contents.delete(self._ours)
        else:
            # A reader may still be opening the previous state, so the catalogues are not deleted.
            contents.delete(self._ours_with(manifests=False), keys_of(committed), documents=False)
            refresh_copies(storage, committed)
            if storage.stat(PUBLISHING) is not None:
                metadata = {key: data for key, data in committed.metadata().items() if key != ROOT}
                _write_all(storage, contents.not_behind_links(metadata))
        remove_empty_folders(storage, (f"{folder}/c" for folder in self._journal.shard_folders))
        remove_empty_folders(storage, [REPLACEMENT])  # a new shard may need the name that an old folder has

    def _clear_staging(self) -> None:
        work = self._staged_keys()
        # The journal goes late, because it proves that the other files are ours. `COMMITTING` goes last, so that a
        # rerun after a kill still knows that its work is done.
        self.storage.delete(key for key in work if key not in (JOURNAL, COMMITTING))
        remove_empty_folders(self.storage, [PIECES, REPLACEMENT])
        for key in (JOURNAL, COMMITTING):
            self.storage.delete({key} & set(work))
        self._journal = None
