"""Only one writer works on a repository at a time, and a killed one blocks nobody."""

from __future__ import annotations

import fcntl
import json
import os
import secrets
import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import NamedTuple

from zarrloader.errors import StoreError, ZarrloaderError
from zarrloader.storage import Storage
from zarrloader.storage.exclusive import has_hard_links, is_unsupported
from zarrloader.storage.local import LocalStorage, disk_error
from zarrloader.store.catalogue import STAGING

LEASES = f"{STAGING}/claims"
LEASE_SECONDS = 60
#: Often enough for several renewals to fail before the lease ends.
_RENEW_SECONDS = 10
#: How long a writer that has failed waits for the storage, which may be the very thing that failed.
_FAREWELL_SECONDS = 5
#: Leases that this process has let go of, perhaps without being able to say so in the storage.
_ended_tokens: set[str] = set()


class Lease(ABC):
    """The right to write to a repository."""

    @abstractmethod
    def confirm(self) -> None:
        """Raise if another writer has taken over."""

    @abstractmethod
    def stop_renewing(self) -> None:
        """Write nothing more, because the lease's own files are about to be deleted."""

    @abstractmethod
    def release(self) -> None:
        """Let the next writer in. Releasing twice is fine."""


def take_lease(storage: Storage) -> Lease:
    fd = _lock(storage) if isinstance(storage, LocalStorage) else None
    return _RenewedLease(storage) if fd is None else _FileLock(fd)


class Busy(StoreError):
    """Another writer has the lease."""


def _busy(storage: Storage, detail: str = "") -> Busy:
    return Busy(f"Another ingest is running in {storage.url}{detail}. Wait for it, or choose another --to.")


def _lock(storage: LocalStorage) -> int | None:
    """The descriptor of a locked file; None on a mount whose locks cannot be relied on."""
    path = storage.name(f"{LEASES}/lock")
    storage.make_folder(LEASES)
    try:
        with ExitStack() as unless_locked:
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            unless_locked.callback(os.close, fd)
            # gcsfuse grants a lock that holds on this machine alone. Its want of hard links gives it away.
            if not has_hard_links(path) or not _try_flock(fd):
                return None
            # The last holder may have finished and deleted the file since it was opened.
            if os.fstat(fd).st_ino != os.stat(path).st_ino:
                raise _busy(storage)
            unless_locked.pop_all()
            return fd
    except (BlockingIOError, FileNotFoundError):
        raise _busy(storage) from None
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


class _FileLock(Lease):
    """A lock that the kernel drops when its process dies."""

    def __init__(self, fd: int) -> None:
        self._fd: int | None = fd

    def confirm(self) -> None:
        """A lock cannot be lost."""

    def stop_renewing(self) -> None:
        """A lock needs no renewing."""

    def release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


class _Holder(NamedTuple):
    host: str
    pid: int
    token: str
    #: Of the last renewal; 0 once the lease was given up.
    time: float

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


class _RenewedLease(Lease):
    """Numbered objects, each created exclusively. The highest counts for as long as it is renewed."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._token = secrets.token_hex(8)
        number, holder = self._highest()
        if holder and holder.alive:
            detail = f" (process {holder.pid} on {holder.host}; a dead one's claim ends in {LEASE_SECONDS} s)"
            raise _busy(storage, detail)
        self._key = f"{LEASES}/{number + 1:06d}"
        if not storage.create(self._key, self._record(time.time())):
            raise _busy(storage)
        self._stopped = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="zarrloader", daemon=True)
        self._renewer.start()

    def confirm(self) -> None:
        _, holder = self._highest()
        if holder is None or holder.token != self._token:
            raise StoreError(f"Another ingest has taken over {self._storage.url}, so this one commits nothing.")

    def stop_renewing(self) -> None:
        self._stop(patience=None)

    def release(self) -> None:
        if self._stopped.is_set():
            return
        self._stop(_FAREWELL_SECONDS)
        farewell = threading.Thread(target=self._stamp, args=(0,), daemon=True)
        farewell.start()
        farewell.join(_FAREWELL_SECONDS)

    def _stop(self, patience: float | None) -> None:
        self._stopped.set()
        _ended_tokens.add(self._token)
        self._renewer.join(patience)

    def _renew(self) -> None:
        while not self._stopped.wait(_RENEW_SECONDS):
            self._stamp(time.time())

    def _stamp(self, when: float) -> None:
        with suppress(ZarrloaderError):
            self.confirm()
            self._storage.write(self._key, self._record(when))

    def _record(self, when: float) -> bytes:
        return json.dumps(_Holder(socket.gethostname(), os.getpid(), self._token, when)._asdict()).encode()

    def _highest(self) -> tuple[int, _Holder | None]:
        key = max((key for key in self._storage.list(LEASES) if key.rpartition("/")[2].isdigit()), default=None)
        if key is None:
            return 0, None
        try:
            holder = _Holder(**json.loads(self._storage.read(key)))
        except FileNotFoundError:
            return 0, None
        return int(key.rpartition("/")[2]), holder
