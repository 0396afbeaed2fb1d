"""How the memory budget is shared between workers."""

from __future__ import annotations

from dataclasses import dataclass

from zarrloader.errors import UsageError
from zarrloader.machine import usable_cores
from zarrloader.text import format_size
from zarrloader.writing.stream import Workload

#: What an interpreter with our imports takes before it has read anything.
_PROCESS_BYTES = 110 << 20
_HEADER_BYTES = 4 << 10
#: With less than this each, fewer workers are faster.
_USEFUL_TASK_BYTES = 24 << 20
_LEAST_TASK_BYTES = 64 << 10
#: A sample is in memory this many times over on its way through a task.
_COPIES = 6
#: Threads that wait for a network leave the cores free.
_LEAST_REMOTE_THREADS = 8


@dataclass(frozen=True)
class Budget:
    """The budget for workers that are ``processes``, or else threads."""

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
        """The memory for one task. Refuses a budget that cannot hold a sample."""
        row_bytes = self.workload.row_bytes
        if _COPIES * row_bytes > self._usable:
            with_margin = 1.1 * (_COPIES * row_bytes + _PROCESS_BYTES)
            raise UsageError(
                f"One sample takes {format_size(row_bytes)}, which --memory {format_size(self.memory)} cannot "
                f"handle. Raise it to {format_size(with_margin)}, or check --sample-axis."
            )
        return max(_LEAST_TASK_BYTES, self._usable // self.workers - self._worker_overhead)

    @property
    def _worker_overhead(self) -> int:
        return _PROCESS_BYTES if self.processes else 0

    @property
    def _usable(self) -> int:
        own = _PROCESS_BYTES + _HEADER_BYTES * self.workload.files
        # A budget below the interpreter's own size can only bound the data.
        return self.memory - min(own, self.memory // 2)
