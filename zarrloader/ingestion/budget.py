"""How the memory budget is shared between workers."""

from __future__ import annotations

from dataclasses import dataclass

from zarrloader.errors import UsageError
from zarrloader.machine import usable_cores
from zarrloader.text import format_size

#: What an interpreter with our imports takes before it has read anything.
_PROCESS_BYTES = 110 << 20
_LEAST_TASK_BYTES = 24 << 20
#: A sample is in memory this many times over on its way through a task.
_COPIES = 6


@dataclass(frozen=True)
class Budget:
    memory: int
    wanted: int | None
    remote: bool = False
    row_bytes: float = 0
    files: int = 0

    @property
    def _usable(self) -> int:
        # A budget below the interpreter's own size can only bound the data.
        return self.memory - min(_PROCESS_BYTES + 4096 * self.files, self.memory // 2)

    def workers(self, processes: bool) -> int:
        # Threads that wait for a network leave the cores free.
        wanted = self.wanted or max(usable_cores(), 8 if self.remote and not processes else 1)
        each = max(_LEAST_TASK_BYTES, _COPIES * self.row_bytes) + _PROCESS_BYTES * processes
        return max(1, min(wanted, int(self._usable // each)))

    def task_bytes(self, processes: bool) -> int:
        if _COPIES * self.row_bytes > self._usable:
            needed = _COPIES * self.row_bytes + _PROCESS_BYTES
            raise UsageError(
                f"One sample takes {format_size(self.row_bytes)}, which --memory {format_size(self.memory)} cannot "
                f"handle. Raise it to {format_size(1.1 * needed)}, or check --sample-axis."
            )
        return max(1 << 16, self._usable // self.workers(processes) - _PROCESS_BYTES * processes)
