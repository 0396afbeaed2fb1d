"""Where tasks run: threads, worker processes or a Dask cluster."""

from __future__ import annotations

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Executor, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from zarrloader.errors import ZarrloaderError, needs_extra
from zarrloader.storage.parallel import abandoned

T = TypeVar("T")
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def _die_with(parent: int) -> None:
    """A worker must not go on writing after its ingest was killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _call(task: Callable[[], T]) -> T:
    return task()


def _call_pickled(task: bytes) -> bytes:
    """For our own worker processes. loky's pickler is several times slower than the standard one."""
    return pickle.dumps(pickle.loads(task)())


class Pool:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._stack = ExitStack()
        self._processes: tuple[int, Any] | None = None
        self._cluster: Any = None

    def close(self, kill: bool = False) -> None:
        if self._processes:
            self._processes[1].shutdown(kill_workers=kill)
            self._processes = None
        self._stack.close()

    @property
    def has_processes(self) -> bool:
        return self._processes is not None

    def _dask(self) -> Any:
        if self._cluster is None:
            client = self._scheduler
            if isinstance(client, str):
                with needs_extra("dask"):
                    from distributed import Client
                try:
                    client = self._stack.enter_context(Client(client, timeout=20, set_as_default=False))
                except (OSError, ValueError) as error:
                    raise ZarrloaderError(f"Cannot reach the Dask scheduler: {error}. Check --scheduler.") from None
            self._cluster = client.get_executor(pure=False)
        return self._cluster

    @contextmanager
    def _executor(self, workers: int, processes: bool) -> Iterator[Executor]:
        if self._scheduler is not None:
            yield self._dask()
        elif processes:
            # Unlike multiprocessing, loky needs no __main__ guard in the user's script, and never forks threads.
            from loky import ProcessPoolExecutor

            if self._processes and self._processes[0] != workers:
                self.close()
            if self._processes is None:
                pool = ProcessPoolExecutor(workers, initializer=_die_with, initargs=(os.getpid(),), env=_ONE_THREAD)
                self._processes = workers, pool
            try:
                yield self._processes[1]
            except BaseException:
                self.close(kill=True)
                raise
        else:
            stopped = threading.Event()
            threads = ThreadPoolExecutor(workers, "zarrloader", abandoned.set, (stopped,))
            try:
                yield threads
            finally:
                stopped.set()
                threads.shutdown(cancel_futures=True)

    def run(
        self, tasks: Sequence[Callable[[], T]], workers: int, processes: bool, tick: Callable[[int], None]
    ) -> list[T]:
        """The tasks' results in order. ``tick`` is called now and then with how many are done."""
        if not tasks:
            return []
        with self._executor(workers, processes) as executor:
            pickled = processes and self._scheduler is None
            futures: list[Any] = [
                executor.submit(_call_pickled, pickle.dumps(task)) if pickled else executor.submit(_call, task)
                for task in tasks
            ]
            try:
                while True:
                    done, waiting = wait(futures, 0.5, FIRST_EXCEPTION)
                    for future in (future for future in futures if future in done):
                        future.result()
                    tick(len(done))
                    if not waiting:
                        return [pickle.loads(f.result()) if pickled else f.result() for f in futures]
            except BrokenExecutor as error:
                raise ZarrloaderError(
                    "A worker process died, most likely for lack of memory or on a damaged HDF5 file. "
                    "Run the same command again to resume, with a lower --memory or with --workers 1."
                ) from error
            finally:
                if self._scheduler is not None:
                    for future in futures:
                        future.cancel()
