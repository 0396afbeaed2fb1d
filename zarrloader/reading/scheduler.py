"""Decides what may run next: while one load is handed out, later ones are planned and read, as far as memory allows.

The scheduler has no threads or locks and never looks at data, so tests can drive it event by event. Each method reports
an event and returns the tasks that can now start. The ``Prefetcher`` runs them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

#: Waking a thread is the consumer's largest cost. So it starts new tasks only once half the groups, or this many, are
#: left.
_LOW_GROUPS = 2


@dataclass(eq=False)
class LoadPiece:
    """Consecutive rows of a load whose memory is allocated and freed together."""

    rows: int
    bytes: int
    #: The rows themselves. The scheduler only passes this on.
    content: Any
    #: How many of its rows have gone to groups.
    assigned: int = 0


@dataclass(eq=False)
class Load:
    """Consecutive pieces that are read together."""

    #: The object that reads the load. The scheduler only passes this on.
    plan: Any
    pieces: list[LoadPiece]
    reads_left: int
    ends_pass: bool
    error: BaseException | None = None


@dataclass(eq=False)
class BatchGroup:
    """Some consecutive batches that are collated together."""

    sizes: list[int]
    #: For each piece that it has rows of: the content, and where those rows start and stop.
    parts: list[tuple[Any, int, int]] = field(default_factory=list)
    #: The bytes of the pieces that end in this group. They count as free once the consumer has dropped the group.
    bytes: int = 0
    batches: list[Any] | None = None
    error: BaseException | None = None


class PlanTask(NamedTuple):
    """Plan the next load."""

    pass


class ReadTask(NamedTuple):
    """Run the task with this number of a load's plan."""

    load: Load
    number: int


class CollateTask(NamedTuple):
    """Make the batches of a group whose rows have all been read."""

    group: BatchGroup


Task = PlanTask | ReadTask | CollateTask


class Scheduler:
    """Tasks may finish in any order, but groups and errors reach the consumer in the order of their rows.

    ``group_sizes`` gives each group's batch sizes, pass after pass. Without it, each piece is a group. ``memory``
    bounds the bytes of all pieces that are being read, are waiting, or are with the consumer. ``depth`` bounds the
    groups that are collated ahead. If it is 0, the consumer collates.
    """

    def __init__(self, group_sizes: Iterator[list[int]] | None, memory: int, depth: int) -> None:
        self._group_sizes = group_sizes
        self._memory = memory
        self._depth = depth

        # Rows move through these four in turn: planned, being read, read, and assigned to a group.
        self._planned: Load | None = None
        self._reading: deque[Load] = deque()
        self._pieces: deque[LoadPiece] = deque()
        self._groups: deque[BatchGroup] = deque()

        self._next_sizes: list[int] | None = None
        self._unassigned_rows = 0
        self._planned_bytes = 0
        self._held_bytes = 0
        self._bytes_with_consumer = 0
        self._planning = False
        self._planning_error: BaseException | None = None
        self._between_passes = False
        self._passes_planned = 0
        self._passes_begun = 0
        self._consumer_waits = False
        self._consumer_is_slower = False

    # The consumer

    def begin_pass(self) -> None:
        self._passes_begun += 1

    @property
    def ready(self) -> bool:
        """Whether the next group can be taken."""
        return bool(self._groups) and (self._depth == 0 or self._groups[0].batches is not None)

    def ask(self) -> list[Task]:
        """Report that the consumer wants the next group. It then waits until ``ready`` or ``blocking_error`` is set."""
        if self.ready:
            return []
        self._consumer_waits = True
        return self._advance()

    @property
    def blocking_error(self) -> BaseException | None:
        """The error that keeps the next group from ever being ready. Errors further on wait for their turn."""
        if self._groups:
            return self._groups[0].error
        if self._reading:
            return self._reading[0].error
        return None if self._planned else self._planning_error

    def take(self) -> tuple[BatchGroup, list[Task]]:
        group = self._groups.popleft()
        self._consumer_waits = False
        # The consumer is assumed to drop a group when it takes the next. Batches that it keeps longer are not counted.
        self._held_bytes -= self._bytes_with_consumer
        self._bytes_with_consumer = group.bytes
        running_low = len(self._groups) <= max(_LOW_GROUPS, self._depth // 2)
        return group, self._advance() if running_low or self._planned_fits() else []

    def clear(self) -> None:
        """Let go of every load, group and error."""
        for load in self._reading:
            load.error = None
        for group in self._groups:
            group.error = None
        self._planned = self._planning_error = None
        self._reading, self._pieces, self._groups = deque(), deque(), deque()

    # Tasks that have finished

    def planned(self, load: Load) -> list[Task]:
        self._planning = False
        self._planned = load
        self._planned_bytes = sum(piece.bytes for piece in load.pieces)
        self._between_passes = load.ends_pass
        if load.ends_pass:
            self._passes_planned += 1
        return self._advance()

    def was_read(self, task: ReadTask) -> list[Task]:
        task.load.reads_left -= 1
        if task.load.reads_left:
            return []
        while self._reading and self._reading[0].reads_left == 0:
            load = self._reading.popleft()
            self._pieces.extend(load.pieces)
            self._unassigned_rows += sum(piece.rows for piece in load.pieces)
            if load.ends_pass:
                self._consumer_is_slower = bool(self._groups) or not self._consumer_waits
        return self._advance()

    def collated(self, task: CollateTask, batches: list[Any]) -> None:
        task.group.batches = batches
        task.group.parts = []

    def failed(self, task: Task, error: BaseException) -> None:
        if isinstance(task, PlanTask):
            self._planning_error = error  # planning stays marked as under way, so no more of it starts
        elif isinstance(task, ReadTask):
            task.load.error = task.load.error or error
        else:
            task.group.error = error

    # Finding the tasks that can start

    def _advance(self) -> list[Task]:
        tasks = self._form_groups()
        if any(load.error is not None for load in self._reading):
            return tasks
        nothing_to_wait_for = not self._groups and not self._reading
        if self._planned and (self._planned_fits() or (self._consumer_waits and nothing_to_wait_for)):
            load, self._planned = self._planned, None
            self._held_bytes += self._planned_bytes
            self._reading.append(load)
            tasks += [ReadTask(load, number) for number in range(load.reads_left)]
        if self._may_plan():
            self._planning = True
            tasks.append(PlanTask())
        return tasks

    def _planned_fits(self) -> bool:
        return self._planned is not None and self._held_bytes + self._planned_bytes <= self._memory

    def _form_groups(self) -> list[Task]:
        tasks: list[Task] = []
        while len(self._groups) < max(1, self._depth):
            sizes = self._next_sizes = self._next_sizes or self._sizes_of_a_new_group()
            if sizes is None or sum(sizes) > self._unassigned_rows:
                break
            self._next_sizes = None
            self._groups.append(self._group_of(sizes))
            if self._depth:
                tasks.append(CollateTask(self._groups[-1]))
        return tasks

    def _sizes_of_a_new_group(self) -> list[int] | None:
        if self._group_sizes is not None:
            return next(self._group_sizes)
        return [self._pieces[0].rows] if self._pieces else None

    def _group_of(self, sizes: list[int]) -> BatchGroup:
        group = BatchGroup(sizes)
        lacking = sum(sizes)
        self._unassigned_rows -= lacking
        while lacking:
            piece = self._pieces[0]
            count = min(lacking, piece.rows - piece.assigned)
            group.parts.append((piece.content, piece.assigned, piece.assigned + count))
            piece.assigned += count
            lacking -= count
            if piece.assigned == piece.rows:
                group.bytes += self._pieces.popleft().bytes
        return group

    def _may_plan(self) -> bool:
        if self._planning or self._planned:
            return False
        if not self._between_passes or self._passes_planned < self._passes_begun:
            return True
        return self._passes_planned == self._passes_begun and self._looking_ahead_pays()

    def _looking_ahead_pays(self) -> bool:
        """Whether to read into the next epoch before the consumer has asked for it.

        That pays if the consumer has come back for a second pass before, or is slower than the loader. A consumer that
        outruns the loader would gain little, and may not want another epoch.
        """
        comes_back = self._passes_begun > 1
        # The reader of a mix takes whole pieces and only passes them on, so its pace says nothing about the real
        # consumer's.
        return comes_back or (self._consumer_is_slower and self._group_sizes is not None)
