"""Counts where a loader's time goes, for ``Loader.timings`` and ``zarrloader bench``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Literal, get_args

Activity = Literal["planning", "reading", "decoding", "transforming", "waited"]


class Timings:
    """The seconds that each activity has taken, summed over threads.

    There is no lock, because a forked process could inherit it locked. A race loses only one small measurement.
    """

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(get_args(Activity), 0.0)
        self.waited_for_disk = False
        #: The file system, or the want of a compiled kernel, has made direct reads impossible.
        self.direct_refused = False

    def add(self, activity: Activity, seconds: float) -> None:
        self._seconds[activity] += seconds

    @contextmanager
    def of(self, activity: Activity) -> Iterator[None]:
        began = perf_counter()
        yield
        self.add(activity, perf_counter() - began)

    def seconds(self) -> dict[str, float]:
        return dict(self._seconds)
