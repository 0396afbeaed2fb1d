"""``parallel_map``, which runs requests or other work on threads, and the means to cancel such work.

Work is called abandoned once nobody wants its result, as after an error or Ctrl-C. Long-running code calls
``stop_if_abandoned`` now and then, so that its thread ends soon.
"""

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

#: How many requests are sent to a bucket at once. They mostly wait, so the number of cores does not matter.
REQUESTS_IN_FLIGHT = 32


class StopSignal(Protocol):
    def is_set(self) -> bool: ...


#: The signal that tells the current thread that its work is abandoned. Thread pools set it for each of their threads.
abandoned: ContextVar[StopSignal | None] = ContextVar("abandoned", default=None)


def stop_if_abandoned() -> None:
    """Raise ``CancelledError`` if nobody wants this thread's work any more."""
    signal = abandoned.get()
    if signal is not None and signal.is_set():
        raise CancelledError


class _MapEnded(threading.Event):
    """Is set when a ``parallel_map`` ends, and also when the work that called that map is abandoned."""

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
    """Apply ``action`` to each item on ``threads`` threads, and yield the results in the items' order.

    With one thread, the caller's own thread does the work. ``ahead`` limits how many items may be started but not yet
    yielded. An error, Ctrl-C or closing the generator cancels the remaining work, including requests in flight, and
    leaves no thread behind.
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
