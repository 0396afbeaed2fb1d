"""Executors, which run a list of tasks on threads, in worker processes or on a Dask cluster."""

from __future__ import annotations

import os
import pickle
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from zarrloader.errors import ZarrloaderError, needs_extra
from zarrloader.machine import ONE_THREAD_EACH, die_with
from zarrloader.storage.parallel import abandoned

T = TypeVar("T")
#: A function that is called now and then with the number of finished tasks.
OnProgress = Callable[[int], None]

_PROGRESS_SECONDS = 0.5
_CONNECT_SECONDS = 20


class Executor(ABC):
    @abstractmethod
    def run(self, tasks: Sequence[Callable[[], T]], on_progress: OnProgress) -> list[T]:
        """Run the tasks, and return their results in order. The first error cancels the other tasks."""


class _ThreadExecutor(Executor):
    def __init__(self, count: int) -> None:
        self._count = count

    def run(self, tasks: Sequence[Callable[[], T]], on_progress: OnProgress) -> list[T]:
        stopped = threading.Event()
        pool = ThreadPoolExecutor(self._count, "zarrloader", initializer=abandoned.set, initargs=(stopped,))
        try:
            return _results([pool.submit(task) for task in tasks], on_progress)
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)


class ProcessExecutor(Executor):
    """Uses loky. Unlike multiprocessing, it needs no ``__main__`` guard in the user's script, and it does not fork."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: Any = None

    @property
    def started(self) -> bool:
        return self._pool is not None

    def run(self, tasks: Sequence[Callable[[], T]], on_progress: OnProgress) -> list[T]:
        from loky import ProcessPoolExecutor

        if self._pool is None:
            self._pool = ProcessPoolExecutor(
                self.count, initializer=die_with, initargs=(os.getpid(),), env=ONE_THREAD_EACH
            )
        try:
            futures = [self._pool.submit(_call_pickled, pickle.dumps(task)) for task in tasks]
            return [pickle.loads(result) for result in _results(futures, on_progress)]
        except BaseException as error:
            self.close(kill=True)
            if isinstance(error, BrokenExecutor):
                raise ZarrloaderError(
                    "A worker process died, most likely for lack of memory or on a damaged HDF5 file. "
                    "Run the same command again to resume, with a lower --memory or with --workers 1."
                ) from error
            raise

    def close(self, kill: bool = False) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=kill)
            self._pool = None


class _DaskExecutor(Executor):
    def __init__(self, client: Any) -> None:
        self._executor = client.get_executor(pure=False)

    def run(self, tasks: Sequence[Callable[[], T]], on_progress: OnProgress) -> list[T]:
        futures = [self._executor.submit(_call, task) for task in tasks]
        try:
            return _results(futures, on_progress)
        finally:
            for future in futures:
                future.cancel()


class Executors:
    """Provides an executor for each stage of a write, and keeps processes and connections from stage to stage.

    ``scheduler`` is a Dask scheduler's address or a ``distributed.Client``. With one, every stage runs there.
    """

    def __init__(self, scheduler: Any = None) -> None:
        self._scheduler = scheduler
        self._connections = ExitStack()
        self._cluster: _DaskExecutor | None = None
        self._processes: ProcessExecutor | None = None

    @property
    def on_this_machine(self) -> bool:
        return self._scheduler is None

    @property
    def has_processes(self) -> bool:
        """Whether an earlier stage has started worker processes, so that using them costs no start-up time."""
        return self._processes is not None and self._processes.started

    def executor_for(self, workers: int, processes: bool) -> Executor:
        if not self.on_this_machine:
            self._cluster = self._cluster or _DaskExecutor(self._client())
            return self._cluster
        if not processes:
            self._end_processes()  # the memory budget for threads has no room for idle processes
            return _ThreadExecutor(workers)
        if self._processes is None or self._processes.count != workers:
            self._end_processes()
            self._processes = ProcessExecutor(workers)
        return self._processes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self._end_processes()
        self._connections.close()

    def _end_processes(self) -> None:
        if self._processes is not None:
            self._processes.close()

    def _client(self) -> Any:
        if not isinstance(self._scheduler, str):
            return self._scheduler
        with needs_extra("dask"):
            from distributed import Client
        try:
            client = Client(self._scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ZarrloaderError(f"Cannot reach the Dask scheduler: {error}. Check --scheduler.") from None
        return self._connections.enter_context(client)


def _results(futures: list[Future[T]], on_progress: OnProgress) -> list[T]:
    while True:
        done, waiting = wait(futures, _PROGRESS_SECONDS, FIRST_EXCEPTION)
        for future in futures:  # in order, so that the same input gives the same error
            if future in done:
                future.result()
        on_progress(len(done))
        if not waiting:
            return [future.result() for future in futures]


def _call(task: Callable[[], T]) -> T:
    return task()


def _call_pickled(task: bytes) -> bytes:
    """Tasks are pickled by us, because loky's own pickler is several times slower than the standard one."""
    return pickle.dumps(pickle.loads(task)())
