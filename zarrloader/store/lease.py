"""The lease, which is the right to be a repository's only writer. A writer that is killed does not keep it.

On a local disk the lease is a file lock. In a bucket, or on a mount without reliable locks, it is a file that its
holder keeps renewing. ``Transaction`` takes the lease.
"""

from __future__ import annotations

import fcntl
import json
import os
import secrets
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from zarrloader.errors import StorageError, StoreError, ZarrloaderError
from zarrloader.storage import Storage
from zarrloader.storage.exclusive import final_name, has_hard_links, is_unsupported, pause
from zarrloader.storage.local import LocalStorage, disk_error
from zarrloader.store.staging import LEASES
from zarrloader.text import notice

LEASE_SECONDS = 60
#: How long a writer waits for the lease if the holder is doing different work.
PATIENCE_SECONDS = 5.0
#: This is short enough that several renewals can fail before the lease expires.
_RENEW_SECONDS = 10
#: How long releasing the lease may wait for the storage. The storage may be the very reason why the write failed.
_RELEASE_SECONDS = 5
#: The pause between attempts doubles up to the longest, so that many waiting writers do not flood a bucket.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_LOCK = f"{LEASES}/lock"
#: The leases that this process has released, even if it could not delete their files.
_ended_tokens: set[str] = set()


class LeaseHolder(NamedTuple):
    """The writer that has a lease, as the lease's file records it."""

    host: str
    pid: int
    token: str
    #: When the lease was last renewed.
    time: float
    #: A digest that is equal for writers that do the same work. They wait for each other without a time limit.
    purpose: str | None = None
    thread: int = 0

    @classmethod
    def this_thread(cls, purpose: str | None) -> LeaseHolder:
        return cls(socket.gethostname(), os.getpid(), secrets.token_hex(8), time.time(), purpose, threading.get_ident())

    @classmethod
    def decode(cls, data: bytes) -> LeaseHolder | None:
        try:
            return cls(**json.loads(data))
        except (ValueError, TypeError):
            return None

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @property
    def is_this_thread(self) -> bool:
        return (self.host, self.pid, self.thread) == (socket.gethostname(), os.getpid(), threading.get_ident())

    @property
    def alive(self) -> bool:
        if time.time() - self.time > LEASE_SECONDS or self.token in _ended_tokens:
            return False
        if self.host != socket.gethostname():
            return True
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, PermissionError)  # another user's process
        return True


class Lease(ABC):
    """The right to write to a repository."""

    @abstractmethod
    def confirm(self) -> None:
        """Raise if another writer has taken over."""

    @abstractmethod
    def release(self) -> None:
        """Let the next writer in, and remove the lease's files. This never fails, and may be called twice."""


class LeaseTaken(StoreError):
    """Another writer has the lease. ``holder`` is None if the lease was just changing hands."""

    def __init__(self, message: str, holder: LeaseHolder | None = None) -> None:
        super().__init__(message)
        self.holder = holder


def _lease_taken(storage: Storage, holder: LeaseHolder | None, expires: bool = False) -> LeaseTaken:
    ending = f"; a dead one's claim ends in {LEASE_SECONDS} s" if expires else ""
    who = f" (process {holder.pid} on {holder.host}{ending})" if holder else ""
    return LeaseTaken(f"Another ingest is running in {storage.url}{who}. Wait for it, or choose another --to.", holder)


def take_lease(storage: Storage, purpose: str | None = None) -> Lease:
    """Take the lease, or raise ``LeaseTaken`` at once if another writer has it."""
    holder = LeaseHolder.this_thread(purpose)
    lock = _lock(storage, holder) if isinstance(storage, LocalStorage) else None
    return lock or _RenewedLease(storage, holder)


def wait_for_lease(storage: Storage, purpose: str | None, between_attempts: Callable[[], None] = lambda: None) -> Lease:
    """Take the lease, waiting for it if necessary.

    A holder with the same ``purpose`` is waited for as long as it lives. Any other holder is waited for a few seconds,
    and then ``LeaseTaken`` is raised.
    """
    longest_pause, waited_for, since, has_said_so = _FIRST_PAUSE_SECONDS, None, time.monotonic(), False
    while True:
        try:
            return take_lease(storage, purpose)
        except LeaseTaken as busy:
            holder = busy.holder
            if holder and holder.is_this_thread:
                raise
            if holder and holder.token != waited_for:
                waited_for, since = holder.token, time.monotonic()
            if time.monotonic() - since > PATIENCE_SECONDS:
                if holder is None or purpose is None or holder.purpose != purpose:
                    raise
                since = time.monotonic()
                if not has_said_so:
                    has_said_so = True
                    notice(f"Waiting for process {holder.pid} on {holder.host}, which does the same in {storage.url}.")
        pause(longest_pause)
        longest_pause = min(2 * longest_pause, _LONGEST_PAUSE_SECONDS)
        between_attempts()


def clear_ended_leases(storage: Storage) -> None:
    """Remove the files of a writer that was killed while it released the lease, unless another writer is at work."""
    with suppress(ZarrloaderError):
        take_lease(storage).release()


def current_holder(storage: Storage) -> LeaseHolder | None:
    """The live writer that has the lease, if there is one. This only reads."""
    if not storage.remote:
        with suppress(OSError), open(storage.name(_LOCK), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return LeaseHolder.decode(file.read())
    return next((holder for holder in _claims(storage).values() if holder.alive), None)


def _lock(storage: LocalStorage, holder: LeaseHolder) -> _FileLock | None:
    """Take the lease as a file lock. The result is None on a mount whose locks cannot be relied on."""
    path = storage.name(_LOCK)
    try:
        with ExitStack() as unless_locked:
            storage.make_folder(LEASES)
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            unless_locked.callback(os.close, fd)
            try:
                # gcsfuse grants locks that hold only on this machine. We recognise it by its lack of hard links.
                if not _try_flock(fd) or not has_hard_links(path):
                    return None
            except BlockingIOError:
                raise _lease_taken(storage, LeaseHolder.decode(os.pread(fd, os.fstat(fd).st_size, 0))) from None
            # The last holder may have finished and deleted the file since it was opened.
            if os.fstat(fd).st_ino != os.stat(path).st_ino:
                raise _lease_taken(storage, None)
            os.ftruncate(fd, 0)
            os.pwrite(fd, holder.encode(), 0)
            unless_locked.pop_all()
            return _FileLock(storage, fd)
    except FileNotFoundError:
        raise _lease_taken(storage, None) from None
    except StorageError as error:
        if isinstance(error.__cause__, FileNotFoundError):  # the last holder has just removed the folder
            raise _lease_taken(storage, None) from None
        raise
    except OSError as error:
        raise disk_error("write", storage.url, error) from error


def _try_flock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if is_unsupported(error):
            return False
        raise
    return True


def _lock_files(storage: Storage) -> list[str]:
    """The lock file, and any hard links to it that killed writers left when they tested for link support."""
    return sorted(key for key in storage.list(LEASES) if final_name(key) == _LOCK)


class _FileLock(Lease):
    """A lease that is a file lock, which the operating system releases if the process dies."""

    def __init__(self, storage: Storage, fd: int) -> None:
        self._storage = storage
        self._fd: int | None = fd

    def confirm(self) -> None:
        """A lock cannot be lost."""

    def release(self) -> None:
        if self._fd is None:
            return
        fd, self._fd = self._fd, None
        try:
            with suppress(ZarrloaderError):
                self._storage.delete(_lock_files(self._storage))
        finally:
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_UN)  # if we only closed the file, a forked child would keep the lock
            with suppress(OSError):
                os.close(fd)


def _claims(storage: Storage) -> dict[str, LeaseHolder]:
    found = {}
    for key in sorted(storage.list(LEASES).keys() - {_LOCK}):
        with suppress(FileNotFoundError):
            if holder := LeaseHolder.decode(storage.read(key)):
                found[key] = holder
    return found


class _RenewedLease(Lease):
    """A lease for storage without locks. Each writer writes a file of its own, its claim, and then looks for others.

    Of two competing writers, at least one sees the other's claim and gives up. This needs no conditional request, which
    some servers ignore. A claim is valid for as long as its writer renews it.
    """

    def __init__(self, storage: Storage, holder: LeaseHolder) -> None:
        self._storage, self._holder = storage, holder
        self._key = f"{LEASES}/{holder.token}"
        self._stopped = threading.Event()
        self._is_lost = False
        self._require_no_rival()
        try:
            storage.write(self._key, holder.encode())
            # Expired claims are deleted, so that a writer that was only slow finds out that it has lost the lease.
            storage.delete(self._require_no_rival())
        except BaseException as error:
            self._withdraw()
            if isinstance(error, StorageError) and isinstance(error.__cause__, FileNotFoundError):
                raise _lease_taken(storage, None) from None  # the last holder has just removed the folder
            raise
        self._renewer = threading.Thread(target=self._renew, name="zarrloader", daemon=True)
        self._renewer.start()

    def _require_no_rival(self) -> list[str]:
        """Raise if another writer has a valid claim. Otherwise return the keys of the expired claims."""
        others = {key: holder for key, holder in _claims(self._storage).items() if key != self._key}
        if rival := next((holder for holder in others.values() if holder.alive), None):
            raise _lease_taken(self._storage, rival, expires=True)
        return list(others)

    def confirm(self) -> None:
        if self._is_lost or self._storage.stat(self._key) is None:
            raise StoreError(f"Another ingest has taken over {self._storage.url}, so this one commits nothing.")

    def release(self) -> None:
        if not self._stopped.is_set():
            self._stopped.set()
            self._renewer.join(_RELEASE_SECONDS)
            self._withdraw()

    def _withdraw(self) -> None:
        def delete() -> None:
            with suppress(ZarrloaderError):
                self._storage.delete([self._key] if self._storage.remote else [*_lock_files(self._storage), self._key])

        _ended_tokens.add(self._holder.token)
        deleter = threading.Thread(target=delete, daemon=True)
        with suppress(RuntimeError):  # without a thread, the claim is left to expire
            deleter.start()
            deleter.join(_RELEASE_SECONDS)

    def _renew(self) -> None:
        while not self._stopped.wait(_RENEW_SECONDS):
            with suppress(ZarrloaderError):
                self.confirm()
                renewed = self._holder._replace(time=time.time())
                self._storage.write(self._key, renewed.encode())
                # The claim had expired, so another writer may have taken the lease just before this renewal.
                if time.time() - self._holder.time > LEASE_SECONDS:
                    try:
                        self._require_no_rival()
                    except LeaseTaken:
                        self._is_lost = True
                self._holder = renewed
