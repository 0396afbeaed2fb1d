"""What may run next: while one window is gathered into groups of batches, the next is planned and filled.

There are no threads, locks or data here. Each method takes an event and returns the tasks that it has made possible.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

#: A consumer that waits for fewer than one in so many groups is the slower side.
_ASKS_PER_WAIT = 4
#: Waking a thread is the consumer's largest cost, so it asks for more only once half the groups, or so few, are left.
_LOW_GROUPS = 2


@dataclass(eq=False)
class Window:
    """A planned window, for as long as it occupies a buffer."""

    buffer: int
    #: The driver's. The scheduler only hands it back.
    plan: Any
    rows: int
    reads_left: int
    #: How many of its rows have gone to gather tasks.
    assigned: int = 0
    gathers_running: int = 0
    error: BaseException | None = None

    @property
    def exhausted(self) -> bool:
        return self.reads_left == 0 and self.assigned == self.rows


@dataclass(eq=False)
class BatchGroup:
    """Some consecutive batches that are gathered and collated together."""

    sizes: list[int]
    #: How many of its rows no gather task has been started for.
    unassigned: int
    #: What was gathered from each window that the group touches.
    parts: list[Any] = field(default_factory=list)
    gathers_running: int = 0
    batches: list[Any] = field(default_factory=list)
    error: BaseException | None = None


class PlanTask(NamedTuple):
    buffer: int


class ReadTask(NamedTuple):
    window: Window
    number: int


class GatherTask(NamedTuple):
    window: Window
    start: int
    stop: int
    group: BatchGroup
    part: int


class CollateTask(NamedTuple):
    group: BatchGroup


Task = PlanTask | ReadTask | GatherTask | CollateTask


class Scheduler:
    """Tasks may finish in any order. Groups and errors still reach the consumer in the order of their rows.

    ``group_sizes`` gives each group's batch sizes, pass after pass, and ``depth`` bounds the groups under way.
    """

    def __init__(self, group_sizes: Iterator[list[int]], depth: int, buffers: int) -> None:
        self._group_sizes = group_sizes
        self._depth = depth
        self._free_buffers = list(reversed(range(buffers)))
        self._windows: deque[Window] = deque()
        self._groups: deque[BatchGroup] = deque()
        self._planning = False
        self._planning_error: BaseException | None = None
        self._between_passes = False
        self._passes_planned = 0
        self._passes_begun = 0
        self._asks = 0
        self._waits = 0

    # The consumer

    def begin_pass(self) -> None:
        self._passes_begun += 1

    @property
    def ready(self) -> bool:
        """Whether the next group can be taken."""
        return bool(self._groups and self._groups[0].batches)

    def ask(self) -> list[Task]:
        """The consumer wants the next group. Then it waits until that is ``ready`` or has an ``obstacle``."""
        self._asks += 1
        if self.ready:
            return []
        self._waits += 1
        return self._advance()

    @property
    def obstacle(self) -> BaseException | None:
        """The error that keeps the next group from ever being ready. Errors further on wait for their turn."""
        if not self._groups:
            return None
        group = self._groups[0]
        if group.error is not None or group.unassigned == 0:
            return group.error
        window = self._next_window()
        return self._planning_error if window is None else window.error

    def take(self) -> tuple[list[Any], list[Task]]:
        batches = self._groups.popleft().batches
        running_low = len(self._groups) <= max(_LOW_GROUPS, self._depth // 2)
        return batches, self._advance() if running_low else []

    # Tasks that have finished

    def planned(self, task: PlanTask, plan: Any, rows: int, reads: int, ends_pass: bool) -> list[Task]:
        window = Window(task.buffer, plan, rows, reads_left=reads)
        self._windows.append(window)
        self._planning = False
        self._between_passes = ends_pass
        if ends_pass:
            self._passes_planned += 1
        return [*(ReadTask(window, number) for number in range(reads)), *self._advance()]

    def was_read(self, task: ReadTask) -> list[Task]:
        task.window.reads_left -= 1
        return self._advance() if task.window.reads_left == 0 else []

    def gathered(self, task: GatherTask, part: Any) -> tuple[CollateTask | None, list[Task]]:
        """The group's collation, if it is due, comes apart: it is best run where the rows are still in the cache."""
        window, group = task.window, task.group
        group.parts[task.part] = part
        group.gathers_running -= 1
        window.gathers_running -= 1
        complete = group.unassigned == 0 and group.gathers_running == 0
        collation = CollateTask(group) if complete else None
        return collation, self._advance() if window.exhausted else []

    def collated(self, task: CollateTask, batches: list[Any]) -> None:
        task.group.batches = batches
        task.group.parts = []

    def failed(self, task: Task, error: BaseException) -> None:
        if isinstance(task, PlanTask):
            self._planning_error = error  # planning stays marked as under way, so no more of it starts
        elif isinstance(task, ReadTask):
            task.window.error = task.window.error or error
        else:
            task.group.error = error

    # What has become possible

    def _advance(self) -> list[Task]:
        self._release_buffers()
        tasks = self._fill_groups()
        if self._may_plan():
            self._planning = True
            tasks.append(PlanTask(self._free_buffers.pop()))
        return tasks

    def _release_buffers(self) -> None:
        while self._windows and self._windows[0].exhausted and self._windows[0].gathers_running == 0:
            self._free_buffers.append(self._windows.popleft().buffer)

    def _next_window(self) -> Window | None:
        for window in self._windows:
            if not window.exhausted:
                return window
        return None

    def _fill_groups(self) -> list[Task]:
        tasks: list[Task] = []
        while True:
            if self._groups and self._groups[-1].unassigned:
                window = self._next_window()
                if window is None or window.reads_left:
                    return tasks
                tasks.append(_assign(window, self._groups[-1]))
            elif len(self._groups) < self._depth:
                sizes = next(self._group_sizes)
                group = BatchGroup(sizes, unassigned=sum(sizes))
                self._groups.append(group)
                if group.unassigned == 0:  # nothing but padding
                    tasks.append(CollateTask(group))
            else:
                return tasks

    def _may_plan(self) -> bool:
        if self._planning or not self._free_buffers:
            return False
        if any(window.error is not None for window in self._windows):
            return False
        if not self._between_passes or self._passes_planned < self._passes_begun:
            return True
        return self._passes_planned == self._passes_begun and self._looking_ahead_pays()

    def _looking_ahead_pays(self) -> bool:
        """A consumer that outruns the loader gains little from reads into an epoch that it may not want."""
        comes_back = self._passes_begun > 1
        is_slower = self._waits * _ASKS_PER_WAIT < self._asks
        return comes_back or is_slower


def _assign(window: Window, group: BatchGroup) -> GatherTask:
    """Give the group as many of the window's next rows as it lacks."""
    count = min(group.unassigned, window.rows - window.assigned)
    task = GatherTask(window, window.assigned, window.assigned + count, group, part=len(group.parts))
    window.assigned += count
    window.gathers_running += 1
    group.unassigned -= count
    group.gathers_running += 1
    group.parts.append(None)
    return task
