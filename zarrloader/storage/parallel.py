"""Requests side by side, and the way to call them off."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar
from itertools import islice
from typing import Protocol, TypeVar

from zarrloader.errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

#: Requests that a bucket is given at once. Each mostly waits, so this does not depend on the cores.
REQUESTS_IN_FLIGHT = 32


class StopSignal(Protocol):
    def is_set(self) -> bool: ...


#: A thread that sets this has its requests cancelled once the signal is set.
abandoned: ContextVar[StopSignal | None] = ContextVar("abandoned", default=None)


def stop_if_abandoned() -> None:
    """Raise ``CancelledError`` if nobody wants this thread's work any more."""
    signal = abandoned.get()
    if signal is not None and signal.is_set():
        raise CancelledError


class _MapEnded(threading.Event):
    """Set when a map ends, and also whenever the work that it is part of is abandoned."""

    def __init__(self) -> None:
        super().__init__()
        self._outer = abandoned.get()

    def is_set(self) -> bool:
        return super().is_set() or (self._outer is not None and self._outer.is_set())


def no_thread(error: RuntimeError) -> UsageError:
    return UsageError(
        f"zarrloader cannot start a thread: {error}. "
        "Raise the limit on processes (`ulimit -u`, or a container's pids limit), or use fewer threads."
    )


def _submitted(pool: ThreadPoolExecutor, action: Callable[[Item], Result], item: Item) -> Future[Result]:
    try:
        return pool.submit(action, item)
    except RuntimeError as error:
        raise no_thread(error) from error


def parallel_map(
    action: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int | None = None
) -> Generator[Result, None, None]:
    """The results in order. With one thread, the work is done on the caller's.

    ``ahead`` bounds how many items are begun and not yet handed over. An error, Ctrl-C or closing the
    generator cancels the rest, requests in flight included, and leaves no thread behind.
    """
    if threads <= 1:
        for item in items:
            stop_if_abandoned()
            yield action(item)
        return
    ended = _MapEnded()
    pool = ThreadPoolExecutor(threads, "zarrloader", initializer=abandoned.set, initargs=(ended,))
    waiting = iter(items)
    begun: deque[Future[Result]] = deque()
    try:
        while True:
            room = None if ahead is None else ahead - len(begun)
            begun.extend(_submitted(pool, action, item) for item in islice(waiting, room))
            if not begun:
                return
            stop_if_abandoned()
            yield begun.popleft().result()
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
