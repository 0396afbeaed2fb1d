"""The workers of one write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from zarrloader.progress import progress, visible
from zarrloader.rows.streamed import held_bytes
from zarrloader.storage import Storage
from zarrloader.store.staging import PIECES, STAGING
from zarrloader.writing.budget import WriteBudget
from zarrloader.writing.executors import Executor, Executors
from zarrloader.writing.geometry import Geometry
from zarrloader.writing.stream import Workload

#: What a worker process takes to start and import this package, during which a thread would be working.
PROCESS_START_SECONDS = 0.8


def lives_in_this_process(storage: Storage) -> bool:
    return storage.url.startswith("memory://")


@dataclass(frozen=True)
class WorkerPool:
    executors: Executors
    budget: WriteBudget
    repository: Storage
    #: The memory for one task, and its folder for temporary files.
    task_bytes: int
    scratch: str | None

    @classmethod
    def for_workload(
        cls, executors: Executors, repository: Storage, geometry: Geometry, workload: Workload
    ) -> WorkerPool:
        workload = replace(
            workload,
            remote=workload.remote or repository.remote,
            row_bytes=max(workload.row_bytes, sum(held_bytes(field.row_bytes) for field in geometry.fields)),
        )
        budget = WriteBudget(geometry.settings.memory, geometry.settings.workers, workload, processes=True)
        # Threads are quicker to start, so processes are used only where they help.
        possible = executors.on_this_machine and not lives_in_this_process(repository)
        if not (possible and workload.locked_seconds >= PROCESS_START_SECONDS and budget.workers > 1):
            budget = replace(budget, processes=False)
        task_bytes = budget.task_bytes()
        scratch = repository.child(STAGING).scratch() if executors.on_this_machine else None
        return cls(executors, budget, repository, task_bytes, scratch)

    def run(
        self, label: str, tasks: Sequence[Callable[[], None]], pieces: Sequence[str], shares: Sequence[float] = ()
    ) -> None:
        """Run the tasks that write some pieces, under a progress bar.

        ``shares`` has each task's share of the stream's rows, if they read the stream.
        """
        if not tasks:
            return
        with progress(label, len(pieces)) as show:

            def on_progress(done: int) -> None:
                if visible() and len(tasks) < len(pieces):
                    # A task may span many shards in another process, so only its pieces tell how far it is.
                    done = len(self.repository.list(PIECES).keys() & set(pieces))
                show(done)

            self._executor(shares).run(tasks, on_progress)

    def _executor(self, shares: Sequence[float]) -> Executor:
        workers = self.budget.workers
        if not self.budget.processes:
            return self.executors.executor_for(workers, processes=False)
        if self.executors.has_processes or self._seconds_saved(shares) > PROCESS_START_SECONDS:
            return self.executors.executor_for(workers, processes=True)
        # Several threads that read this stream would only take turns.
        return self.executors.executor_for(1 if shares else workers, processes=False)

    def _seconds_saved(self, shares: Sequence[float]) -> float:
        """By running tasks side by side. However much work one task is, nobody can share it."""
        in_turn = sum(shares)
        side_by_side = max(in_turn / self.budget.workers, max(shares, default=0))
        return (in_turn - side_by_side) * self.budget.workload.locked_seconds
