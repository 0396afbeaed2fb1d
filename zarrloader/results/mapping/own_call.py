"""``OwnCall``, which writes the files of this call of ``map``: its record, its signs of life and its results."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict

from zarrloader.errors import StorageError, ZarrloaderError
from zarrloader.results.mapping.calls import MapCall, MapTask, running_here
from zarrloader.results.mapping.parts import write_part
from zarrloader.results.mapping.values import ResultType
from zarrloader.storage import Storage
from zarrloader.store import unfinished_results as files
from zarrloader.store.lease import LeaseHolder
from zarrloader.store.ownership import in_the_way
from zarrloader.store.staging import RESULTS, STAGING
from zarrloader.writing.spool import NumberedRows

#: A part is saved once it has a sixteenth of the rank's batches, or this many bytes, or this many seconds of work.
_PARTS_OF_A_RANK, _PART_BYTES, _PART_SECONDS = 16, 16 << 20, 60
#: A smaller part is written to a disk directly, which takes less time than handing it to another thread.
_SMALL_PART_BYTES = 1 << 20
#: How often the call shows that it is alive, and how often that it is making progress.
_RENEW_SECONDS, _PROGRESS_SECONDS = 5.0, 1.5
_ATTEMPTS = 3
#: The memory of the Python objects around a result. It exceeds that of the values if batches are tiny.
_BYTES_BESIDE_VALUES = 1000


class OwnCall:
    """Saves this call's results in the repository as they are computed, one part at a time."""

    def __init__(self, storage: Storage, task: MapTask, batches_of_a_rank: int) -> None:
        self._storage, self._holder = storage, LeaseHolder.this_thread("map")
        self.call = MapCall(self._holder.token, task)
        #: Whether another call has committed these results with its own.
        self.is_committed = False
        self._batches_in_part = max(1, batches_of_a_rank // _PARTS_OF_A_RANK)
        self._waiting: list[NumberedRows] = []
        self._types: Mapping[str, ResultType] = {}
        self._start = self._stop = self._waiting_bytes = 0
        self._saved_at = self._shown_at = time.monotonic()
        self._writer = ThreadPoolExecutor(1, "zarrloader")
        self._writing: Future[None] | None = None
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="zarrloader", daemon=True)

    def announce(self) -> None:
        """Write the call's record, and start showing that the call is alive."""
        storage = self._storage
        storage.require_writable()
        for folder in () if storage.remote else (STAGING, RESULTS):
            if os.path.islink(storage.name(folder)):
                raise in_the_way(storage, f"{folder}/")
        running_here.add(self.call.token)
        self._write_record()
        self._renewer.start()

    def _write_record(self) -> None:
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                files.write_record(self._storage, self.call.token, asdict(self.call.task))
                return self._renew(time.time())
            # A writer that finishes removes the staging folder if it is empty.
            except StorageError as error:
                if not attempts_left or not isinstance(error.__cause__, FileNotFoundError):
                    raise

    def _write(self, name: str, data: bytes) -> None:
        self._storage.write_unflushed(files.key_of(self.call.token, name), [data])

    def _renew(self, when: float) -> None:
        self._write(files.HOLDER, self._holder._replace(time=when).encode())

    def _keep_renewing(self) -> None:
        while not self._ended.wait(_RENEW_SECONDS):
            with suppress(ZarrloaderError):
                self._renew(time.time())

    def follow(self, calls: list[MapCall]) -> None:
        """Update this call from a listing, since others may change its files. An erase, for one, deletes its parts."""
        found = next((call for call in calls if call.token == self.call.token), None)
        self.call.parts = list(found.parts) if found else []
        self.is_committed = found is not None and found.is_committed
        if found is None:  # this call was suspended for so long that another took it for dead
            self._write_record()

    def add(self, start: int, batch: NumberedRows, types: Mapping[str, ResultType]) -> bool:
        """Take the results of the batch that begins at position ``start``. Return whether any file was written."""
        if has_saved := bool(self._waiting) and (start != self._stop or types is not self._types):
            self._save()
        if not self._waiting:
            self._start, self._types = start, types
        self._waiting.append(batch)
        self._stop = start + len(batch.numbers)
        for rows in batch.slab.values():
            self._waiting_bytes += rows.nbytes + _BYTES_BESIDE_VALUES
        now = time.monotonic()
        # A part is not due while the last is still being written, so a slow bucket gets fewer and larger parts.
        is_due = len(self._waiting) >= self._batches_in_part and (self._writing is None or self._writing.done())
        if is_due or self._waiting_bytes >= _PART_BYTES or now - self._saved_at > _PART_SECONDS:
            self._save()
        elif now - self._shown_at > _PROGRESS_SECONDS:
            self._shown_at = now
            self._write(files.PROGRESS, b"%d" % self._stop)
        else:
            return has_saved
        return True

    def _save(self) -> None:
        self._wait_for_writer()
        part, batches, types = (self._start, self._stop), self._waiting, self._types
        is_quick = not self._storage.remote and self._waiting_bytes < _SMALL_PART_BYTES
        self._waiting, self._waiting_bytes = [], 0
        self._saved_at = self._shown_at = time.monotonic()

        def write() -> None:
            write_part(self._storage, files.part_key(self.call.token, *part), batches, types)
            self.call.parts.append(part)

        if is_quick:
            write()
        else:
            self._writing = self._writer.submit(write)

    def _wait_for_writer(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def flush(self) -> None:
        if self._waiting:
            self._save()
        self._wait_for_writer()

    def leave_results(self, was_interrupted: bool) -> None:
        """End the call, and leave its results for the next call to resume from.

        An interrupted call counts as killed.
        """
        try:
            with suppress(ZarrloaderError):
                self.flush()
        finally:
            self._end()
        if not self.call.parts:
            return self.discard()
        with suppress(ZarrloaderError):
            if was_interrupted:
                self._renew(0)
            else:
                self._storage.delete([files.key_of(self.call.token, files.HOLDER)])

    def discard(self) -> None:
        """End the call and delete its files. If that fails, the next commit of these fields deletes them."""
        self._end()
        with suppress(ZarrloaderError):
            if names := files.files_by_call(self._storage).get(self.call.token):
                files.delete_files(self._storage, self.call.token, names)

    def _end(self) -> None:
        self._ended.set()
        self._writer.shutdown()
        if self._renewer.is_alive():
            self._renewer.join()
        running_here.discard(self.call.token)
