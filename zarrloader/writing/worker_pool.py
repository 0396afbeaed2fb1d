"""``WorkerPool``, which decides whether a write's tasks run on threads or in processes, and runs them."""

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

#: The time that a worker process takes to start and to import this package. A thread would be working meanwhile.
PROCESS_START_SECONDS = 0.8


def lives_in_this_process(storage: Storage) -> bool:
    return storage.url.startswith("memory://")


@dataclass(frozen=True)
class WorkerPool:
    """The workers of one write. ``budget`` says how many there are, and ``executors`` provides them."""

    executors: Executors
    budget: WriteBudget
    repository: Storage
    #: The memory for one task, and the folder for its temporary files.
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
        """Run some tasks, and show a progress bar that counts the ``pieces`` which they write.

        If the tasks read the row stream, ``shares`` has the share of its rows that each task reads.
        """
        if not tasks:
            return
        with progress(label, len(pieces)) as show:

            def on_progress(done: int) -> None:
                if visible() and len(tasks) < len(pieces):
                    # One task may write many shards in another process, so only its pieces show how far it has come.
                    done = len(self.repository.list(PIECES).keys() & set(pieces))
                show(done)

            self._executor(shares).run(tasks, on_progress)

    def _executor(self, shares: Sequence[float]) -> Executor:
        workers = self.budget.workers
        if not self.budget.processes:
            return self.executors.executor_for(workers, processes=False)
        if self.executors.has_processes or self._seconds_saved(shares) > PROCESS_START_SECONDS:
            return self.executors.executor_for(workers, processes=True)
        # Reading this stream holds a lock, so several threads would only take turns.
        return self.executors.executor_for(1 if shares else workers, processes=False)

    def _seconds_saved(self, shares: Sequence[float]) -> float:
        """The time that processes would save. They cannot finish sooner than the largest task does."""
        in_turn = sum(shares)
        side_by_side = max(in_turn / self.budget.workers, max(shares, default=0))
        return (in_turn - side_by_side) * self.budget.workload.locked_seconds
