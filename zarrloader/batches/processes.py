"""The loader's option ``processes``: worker processes that make batches, for functions that hold the GIL."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import threading
from concurrent.futures import BrokenExecutor, CancelledError, wait
from dataclasses import replace
from typing import Any

from zarrloader.batches.maker import BatchMaker, MadeBatches
from zarrloader.batches.memory import map_pages
from zarrloader.batches.spec import BatchSpec, RowsByKey
from zarrloader.errors import UsageError, ZarrloaderError
from zarrloader.machine import ONE_THREAD_EACH, die_with
from zarrloader.storage.parallel import abandoned

_POLL_SECONDS = 0.1
#: These parts of a `BatchSpec` may be large or slow to pickle, so a worker gets them when it starts and not with each
#: task.
_SENT_ONCE = ("sample_transform", "transform", "augment", "loaders", "statics", "key_fields")

#: In a worker process: the pickle of those parts, and the parts themselves once the first task has loaded them.
_sent = b""
_functions: dict[str, Any] = {}


class BatchProcesses:
    """A pool of processes that run a ``BatchMaker``. They get the user's functions once, and serve pass after pass."""

    def __init__(self, count: int, spec: BatchSpec) -> None:
        import cloudpickle  # unlike pickle, it takes lambdas and functions from notebooks
        from loky import ProcessPoolExecutor

        if multiprocessing.current_process().daemon:
            raise UsageError("A DataLoader's worker cannot start processes. Use num_workers=0, or processes=0.")
        try:
            sent = cloudpickle.dumps({name: getattr(spec, name) for name in _SENT_ONCE})
        except Exception as error:
            raise UsageError(
                f"The loader's functions cannot be sent to worker processes: {error}. "
                "Make that object inside the function, or use processes=0."
            ) from error
        self.count = count
        self._pid = os.getpid()
        self._is_broken = False
        self._lock = threading.Lock()
        self._pool = ProcessPoolExecutor(count, initializer=_begin, initargs=(self._pid, sent), env=ONE_THREAD_EACH)

    @property
    def usable(self) -> bool:
        return self._pid == os.getpid() and not self._is_broken

    def make(self, maker: BatchMaker, group: RowsByKey, sizes: list[int]) -> MadeBatches:
        bare = replace(maker.spec, **dict.fromkeys((*_SENT_ONCE, "finish")), allocate=map_pages)  # type: ignore[arg-type]
        task = pickle.dumps((replace(maker, spec=bare), group, sizes), pickle.HIGHEST_PROTOCOL)
        stopped = abandoned.get()
        try:
            with self._lock:
                future = self._pool.submit(_make, task)
            while not wait([future], _POLL_SECONDS).done:
                if stopped is not None and stopped.is_set():
                    raise CancelledError
            return pickle.loads(future.result())
        except BrokenExecutor as error:
            self._is_broken = True
            raise ZarrloaderError(
                "One of the loader's worker processes died, most likely for lack of memory or by a crash in a "
                "transform. Use fewer processes or a smaller batch_size, or processes=0 to see the crash."
            ) from error

    def close(self) -> None:
        if self._pid == os.getpid():
            self._is_broken = True
            self._pool.shutdown(kill_workers=True)


def _begin(parent: int, sent: bytes) -> None:
    global _sent
    die_with(parent)
    _sent = sent


def _make(task: bytes) -> bytes:
    """Run one task in a worker.

    The user's functions are loaded here, so that an error in loading them reaches the user.
    """
    import cloudpickle

    if not _functions:
        _functions.update(pickle.loads(_sent))
    maker, group, sizes = pickle.loads(task)
    return cloudpickle.dumps(replace(maker, spec=replace(maker.spec, **_functions))(group, sizes), protocol=4)
