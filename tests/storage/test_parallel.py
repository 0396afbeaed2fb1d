import itertools
import threading
import time
from concurrent.futures import CancelledError
from contextvars import copy_context

import pytest

from tests.support import our_threads
from zarrloader.storage.parallel import abandoned, parallel_map, stop_if_abandoned

#: Seconds after which a wait has failed. No passing test waits this long.
TIMEOUT = 20


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(our_threads())
    yield
    assert set(our_threads()) <= before


class Stalls:
    """Work that waits as a stalled request does: until it is cancelled."""

    def __init__(self):
        self.begun, self.cancelled = [], []
        self._waiting = threading.Semaphore(0)

    def __call__(self, item):
        self.begun.append(item)
        self._waiting.release()
        end = time.monotonic() + TIMEOUT
        try:
            while time.monotonic() < end:
                stop_if_abandoned()
                time.sleep(0.001)
        except CancelledError:
            self.cancelled.append(item)
            raise

    def wait_for(self, count):
        for _ in range(count):
            assert self._waiting.acquire(timeout=TIMEOUT)

    def all_were_cancelled(self):
        return self.begun and sorted(self.cancelled) == sorted(self.begun)


def test_results_are_in_order_though_the_last_finishes_first():
    done = [threading.Event() for _ in range(5)]
    done[4].set()

    def after_the_next(item):
        assert done[item + 1].wait(TIMEOUT)
        done[item].set()
        return item * 10

    assert list(parallel_map(after_the_next, range(4), 4)) == [0, 10, 20, 30]


@pytest.mark.parametrize("threads", [1, 4])
def test_no_items(threads):
    assert list(parallel_map(str, [], threads)) == []


def test_one_thread_is_the_callers():
    assert set(parallel_map(lambda _: threading.current_thread(), range(3), 1)) == {threading.current_thread()}


@pytest.mark.parametrize("ahead", [1, 3, 8])
def test_ahead_bounds_what_is_taken_from_an_endless_input(ahead):
    taken = []
    items = (taken.append(number) or number for number in itertools.count())
    results = parallel_map(lambda number: number, items, 4, ahead)
    for handed_over in range(20):
        assert next(results) == handed_over
        assert len(taken) == handed_over + ahead
    results.close()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_cancels_the_rest(error):
    stalls = Stalls()

    def first_fails(item):
        if item > 0:
            return stalls(item)
        stalls.wait_for(2)
        raise error("the first")

    with pytest.raises(error, match="the first"):
        list(parallel_map(first_fails, range(10_000), 3))
    assert stalls.all_were_cancelled() and len(stalls.begun) < 10_000 - 1


def test_closing_cancels_the_rest():
    stalls = Stalls()
    results = parallel_map(lambda item: stalls(item) if item else "first", range(10_000), 3)
    assert next(results) == "first"
    stalls.wait_for(3)
    results.close()
    assert stalls.all_were_cancelled() and len(stalls.begun) < 10_000 - 1


@pytest.mark.parametrize("inner_threads", [1, 2])
def test_closing_a_map_cancels_the_maps_inside_it(inner_threads):
    stalls = Stalls()

    def inner_map(item):
        return list(parallel_map(stalls, range(5), inner_threads)) if item else "first"

    results = parallel_map(inner_map, range(2), 2)
    assert next(results) == "first"
    stalls.wait_for(inner_threads)
    results.close()
    assert stalls.all_were_cancelled()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_map_stops_when_its_caller_is_abandoned(threads):
    def abandon_midway():
        signal = threading.Event()
        abandoned.set(signal)
        results = parallel_map(str, range(5), threads)
        assert next(results) == "0"
        signal.set()
        next(results)

    with pytest.raises(CancelledError):
        copy_context().run(abandon_midway)


def test_a_finished_map_does_not_abandon_its_caller():
    def two_maps(_):
        return [*parallel_map(str, range(2), 2), *parallel_map(str, range(2), 2)]

    assert list(parallel_map(two_maps, range(2), 2)) == [["0", "1", "0", "1"]] * 2
