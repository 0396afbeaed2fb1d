"""Decides how many workers a write uses, and how much of the memory budget each one gets."""

from __future__ import annotations

from dataclasses import dataclass

from zarrloader.errors import UsageError
from zarrloader.machine import usable_cores
from zarrloader.text import format_size
from zarrloader.writing.stream import Workload

#: The memory of a Python process that has imported our modules and read nothing yet.
_PROCESS_BYTES = 110 << 20
#: If a task would get less memory than this, it is faster to use fewer workers.
_USEFUL_TASK_BYTES = 24 << 20
_LEAST_TASK_BYTES = 64 << 10
#: A task holds up to this many copies of a sample while it reads, converts and compresses it.
_COPIES = 6
#: An allowance for a row's labels and ``source_file``, so that they do not push a sample of just the limit over it.
_ROW_OVERHEAD_BYTES = 1 << 10
#: Threads that wait for a network leave the cores idle, so at least this many are used.
_LEAST_REMOTE_THREADS = 8


def require_room_for_a_row(memory: int, row_bytes: float) -> None:
    if _COPIES * row_bytes > memory + _COPIES * _ROW_OVERHEAD_BYTES:
        with_margin = 1.1 * _COPIES * row_bytes
        raise UsageError(
            f"One sample takes {format_size(row_bytes)}, which is more than a sixth of --memory {format_size(memory)}. "
            f"Raise it to {format_size(with_margin)}, or check --sample-axis."
        )


def shortfall(memory: int, workload: Workload) -> str | None:
    """A notice for the user if there are so many sources that their headers alone exceed the budget."""
    needed = _PROCESS_BYTES + workload.header_bytes
    if memory >= needed or workload.header_bytes < _USEFUL_TASK_BYTES:
        return None
    return (
        f"The headers of so many files take about {format_size(needed)}, which is more than --memory "
        f"{format_size(memory)}. To stay within it, ingest some of them and --append the others."
    )


@dataclass(frozen=True)
class WriteBudget:
    """The division of ``memory`` among workers. They are processes if ``processes`` is set, and otherwise threads."""

    memory: int
    wanted_workers: int | None
    workload: Workload
    processes: bool

    @property
    def workers(self) -> int:
        wanted = self.wanted_workers or usable_cores()
        if self.wanted_workers is None and self.workload.remote and not self.processes:
            wanted = max(wanted, _LEAST_REMOTE_THREADS)
        each = max(_USEFUL_TASK_BYTES, _COPIES * self.workload.row_bytes) + self._worker_overhead
        return max(1, min(wanted, int(self._usable // each)))

    def task_bytes(self) -> int:
        """The memory for one task."""
        require_room_for_a_row(self.memory, self.workload.row_bytes)
        return max(_LEAST_TASK_BYTES, self._usable // self.workers - self._worker_overhead)

    @property
    def _worker_overhead(self) -> int:
        return _PROCESS_BYTES if self.processes else 0

    @property
    def _usable(self) -> int:
        # If the budget is smaller than the interpreter itself, we cannot meet it, and use it only to limit the data.
        beside_interpreter = self.memory - min(_PROCESS_BYTES, self.memory // 2)
        return max(beside_interpreter - self.workload.header_bytes, min(beside_interpreter, _USEFUL_TASK_BYTES))
