"""Only one ingest works on a repository at a time, and a killed one blocks nobody."""

from __future__ import annotations

import fcntl
import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from zarrloader.errors import StoreError, ZarrloaderError
from zarrloader.storage import Storage
from zarrloader.storage.local import disk_error
from zarrloader.store.catalogue import STAGING

CLAIMS = f"{STAGING}/claims"
_RENEW_SECONDS, LEASE_SECONDS = 10, 60
#: Leases that this process has let go of, perhaps without being able to say so in the bucket.
_ended: set[str] = set()


def _busy(storage: Storage, detail: str = "") -> StoreError:
    return StoreError(f"Another ingest is running in {storage.url}{detail}. Wait for it, or choose another --to.")


class LocalClaim:
    """A lock that the kernel drops when its process dies."""

    def __init__(self, storage: Storage) -> None:
        path = storage.name(f"{CLAIMS}/lock")
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise disk_error("write", storage.url, error) from error
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(self._fd).st_ino != os.stat(path).st_ino:  # the last holder finished meanwhile
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            os.close(self._fd)
            raise _busy(storage) from None

    def confirm(self) -> None:
        """A lock cannot be lost."""

    def release(self, finished: bool) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


class Lease:
    """Numbered objects, each created exclusively. The highest counts for as long as it is renewed."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "token": secrets.token_hex(8)}
        number, holder = self._highest()
        if holder and _alive(holder):
            detail = f" (process {holder['pid']} on {holder['host']}; a dead one's claim ends in {LEASE_SECONDS} s)"
            raise _busy(storage, detail)
        self._key = f"{CLAIMS}/{number + 1:06d}"
        if not storage.create(self._key, self._record(time.time())):
            raise _busy(storage)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="zarrloader", daemon=True)
        self._thread.start()

    def _record(self, when: float) -> bytes:
        return json.dumps(self._me | {"time": when}).encode()

    def _highest(self) -> tuple[int, dict[str, Any] | None]:
        key = max(self._storage.list(CLAIMS), default=None)
        with suppress(FileNotFoundError):
            if key:
                return int(key.rpartition("/")[2]), json.loads(self._storage.read(key))
        return 0, None

    def confirm(self) -> None:
        holder = self._highest()[1]
        if not holder or holder["token"] != self._me["token"]:
            raise StoreError(f"Another ingest has taken over {self._storage.url}, so this one commits nothing.")

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with suppress(ZarrloaderError):
                self.confirm()
                self._storage.write(self._key, self._record(time.time()))

    def release(self, finished: bool) -> None:
        """Stop renewing. Unless the claims are about to be deleted, say that the lease has ended."""
        if self._released.is_set():
            return
        self._released.set()
        _ended.add(str(self._me["token"]))
        self._thread.join(None if finished else 5)
        if not finished:  # briefly: the storage may be the very thing that failed
            ending = threading.Thread(target=self._end, daemon=True)
            ending.start()
            ending.join(5)

    def _end(self) -> None:
        with suppress(ZarrloaderError):
            self.confirm()
            self._storage.write(self._key, self._record(0))


def _alive(holder: dict[str, Any]) -> bool:
    if time.time() - holder["time"] > LEASE_SECONDS or holder["token"] in _ended:
        return False
    if holder["host"] == socket.gethostname():
        try:
            os.kill(holder["pid"], 0)
        except OSError as error:
            return isinstance(error, PermissionError)
    return True


Claim = LocalClaim | Lease


def claim(storage: Storage) -> Claim:
    return Lease(storage) if storage.remote else LocalClaim(storage)
