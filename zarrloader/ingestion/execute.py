"""Turn a plan into shards: work out what is left to do, run it, and collect the results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from zarrloader.arrays import power_of_two, spans
from zarrloader.errors import StoreError
from zarrloader.ingestion.budget import Budget
from zarrloader.ingestion.geometry import direct_spec
from zarrloader.ingestion.headers import MANY_FILES
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.packing import Packing
from zarrloader.ingestion.pieces import PIECES, read_footer
from zarrloader.ingestion.plan import Plan
from zarrloader.ingestion.pool import Pool
from zarrloader.ingestion.shuffle import Buckets, Gathered, ScatterTask
from zarrloader.ingestion.tasks import RowTask
from zarrloader.progress import progress, visible
from zarrloader.sampling.keys import derive
from zarrloader.sources.protocol import Access
from zarrloader.storage import Storage
from zarrloader.store.catalogue import STAGING
from zarrloader.store.schema import ArraySpec, Field, Shard
from zarrloader.store.store import Store
from zarrloader.text import notice

Unit = tuple[int, int, str]  # first row, end, and the key of the piece that marks it as done


class Execution:
    """``storage`` is the repository, and ``target`` where the shards go: the same, or a staging folder."""

    def __init__(
        self, plan: Plan, options: Options, storage: Storage, target: Storage, base: Store | None, pool: Pool
    ) -> None:
        self.plan, self.options, self.base = plan, options, base
        self.storage, self.target, self.pool = storage, target, pool
        self.old = base.catalogue.arrays if base else {}
        remote = storage.remote or plan.sources[0].storage.remote
        row_bytes = max(
            sum(field.row_bytes for field in plan.fields),
            *(sum(p.row_bytes() for p in s.parts.values()) for s in plan.segments[:100]),
        )
        budget = Budget(options.memory, options.workers, remote, row_bytes, len(plan.sources))
        self.processes = budget.workers(True) > 1 and options.scheduler is None and self._needs_processes()
        if not self.processes and pool.has_processes:
            pool.close()
        self.workers, self.task_bytes = budget.workers(self.processes), budget.task_bytes(self.processes)
        self.fields: dict[str, Field] = {}
        self.arrays: dict[str, ArraySpec] = dict(self.old)
        named = [[field.categories, field.features] for field in plan.fields]
        settings = [plan.fields, named, plan.recipe, plan.table_digest, plan.chunk_rows, plan.shard_rows, options.codec]
        self._signature = derive(repr(settings), base.id if base else "", target.url.removeprefix(storage.url))

    def _needs_processes(self) -> bool:
        """Threads are quicker to start, but h5py and per-file Python work run on one core at a time."""
        plan = self.plan
        if any(storage.url.startswith("memory://") for storage in (self.storage, plan.sources[0].storage)):
            return False
        locked = sum(
            p.row_bytes() * s.rows for s in plan.segments[:MANY_FILES] for p in s.parts.values() if p.data.serial
        )
        return locked > 512 << 20 or (len(plan.segments) >= MANY_FILES and not plan.sources[0].storage.remote)

    def _origin(self, start: int, stop: int) -> str:
        """Changes when anything that the rows between two positions come from does."""
        span = self.plan.covering(start, stop)
        seen = [(s.source.url, s.source.size, s.source.stamp, s.rows, s.values) for s in self.plan.segments[span]]
        return derive(self._signature, start, stop, int(self.plan.offsets[span.start]), repr(seen))

    def run(self) -> None:
        plan, storage = self.plan, self.storage
        everything = derive(self._origin(plan.start, plan.stop), repr((self.options.shuffle, self.options.seed)))
        units = [
            (a, b, f"{PIECES}/rows-{derive(everything, a) if self.options.shuffle else self._origin(a, b)}")
            for a, b in spans(plan.start, plan.stop, plan.shard_rows)
        ]
        # Pieces of another plan would vouch for shards that this one is about to replace.
        found, keys = storage.list(PIECES), {unit[2] for unit in units}
        stale = [key for key in found if key not in keys and everything not in key]
        storage.delete(stale)
        specs = {field.name: direct_spec(plan, field) for field in plan.fields if field.direct}
        footers = self._finished({key: (specs, a // plan.shard_rows) for a, _, key in units})
        if footers:
            notice(f"Resuming: {len(footers):,} of {len(units):,} shards are already written.")
        if any("/rows-" in key for key in stale):
            notice("The sources or options have changed since the interrupted ingest. What they affect is redone.")

        left = [unit for unit in units if unit[2] not in footers]
        old = {name: self.old[name] for name in specs if name in self.old}
        runs: Any = (
            self._shuffled(left, everything, found) if self.options.shuffle and left else self._from_sources(left)
        )
        tasks = [RowTask(storage, self.target, rows, plan.shard_rows, specs, old, run) for rows, run in runs]
        self._run("Writing", tasks, [unit[2] for unit in left])
        footers |= self._finished({key: (specs, a // plan.shard_rows) for a, _, key in left}, required=True)

        ordered = {key: footers[key] for _, _, key in units}
        for name, spec in specs.items():
            self._record(spec, plan.start // plan.shard_rows, [footer["shards"][name] for footer in ordered.values()])
        self._pack(Packing(plan, self.options, storage, self.target, self.base, ordered, everything))

    def _pack(self, packing: Packing) -> None:
        packs = []
        for field in self.plan.fields:
            self.fields[field.name], specs, tasks = packing.settle(field)
            self.arrays = specs | self.arrays  # an array without values has no task
            packs += tasks
        wanted = {task.key: ({task.spec.path: task.spec}, task.number) for task in packs}
        packed = self._finished(wanted)
        left = [task for task in packs if task.key not in packed]
        self._run("Packing", left, [task.key for task in left])
        packed |= self._finished({task.key: wanted[task.key] for task in left}, required=True)
        for task in packs:
            self._record(task.spec, task.number, [packed[task.key]["shards"][task.spec.path]])

    def _record(self, spec: ArraySpec, first: int, shards: list[Any]) -> None:
        kept = self.arrays[spec.path].shards[:first] if spec.path in self.arrays else ()
        self.arrays[spec.path] = replace(spec, shards=(*kept, *(Shard(*shard) for shard in shards)))

    def _finished(self, wanted: dict[str, tuple[dict[str, ArraySpec], int]], required: bool = False) -> dict[str, Any]:
        """The footers of the pieces that exist, and whose shards are there at their recorded sizes."""
        pieces = self.storage.list(PIECES) if wanted else {}
        keys = [key for key in wanted if key in pieces]
        sizes = {key: entry.size for key, entry in self.target.list().items()} if keys else {}
        with ThreadPoolExecutor(32 if self.storage.remote else 1) as pool:
            footers = dict(zip(keys, pool.map(lambda key: read_footer(self.storage, key, pieces[key].size), keys)))
        done = {
            key: footer
            for key, footer in footers.items()
            if footer
            and all(sizes.get(s.key(wanted[key][1])) == footer["shards"][p][0] for p, s in wanted[key][0].items())
        }
        if required and len(done) < len(wanted):
            raise StoreError(
                f"Some of what was just written to {self.storage.url} is not there. With --scheduler, every worker "
                "must see the same storage. Run the same command again to resume."
            )
        return done

    def _run(self, label: str, tasks: list[Any], keys: list[str]) -> None:
        with progress(label, len(keys)) as show:
            # A task may span many shards in another process, so the pieces tell how far it is.
            def tick(done: int) -> None:
                if visible():
                    show(done if len(tasks) == len(keys) else len(self.storage.list(PIECES).keys() & keys))

            self.pool.run(tasks, self.workers, self.processes, tick)

    def _from_sources(self, units: list[Unit]) -> Iterator[tuple[Any, list[Unit]]]:
        scratch = self.storage.child(STAGING).scratch() if self.options.scheduler is None else None
        for run in _runs(units, self._worth_cutting):
            yield self.plan.feed(run[0][0], run[-1][1], self.task_bytes, scratch=scratch), run

    def _worth_cutting(self, begun: int, at: int) -> bool:
        """Whether a new task may start at a row: what it decodes again must be small beside the work so far."""
        number = self.plan.covering(at, at + 1).start
        segment, skipped = self.plan.segments[number], at - int(self.plan.offsets[number])
        # A small column that is decoded again costs little.
        large = max((part.row_bytes() for part in segment.parts.values()), default=0) / 64
        remote = segment.source.storage.remote
        access = max((p.access(remote) for p in segment.parts.values() if p.row_bytes() >= large), default=0)
        again = 0 if not skipped or access == Access.RANDOM else skipped if access == Access.STREAM else segment.rows
        return 3 * again <= at - begun

    def _shuffled(self, left: list[Unit], everything: str, found: dict[str, Any]) -> Iterator[tuple[Any, list[Unit]]]:
        plan = self.plan
        splits = [segment.values.get("split") if plan.declared else None for segment in plan.segments]
        bounds = [int(plan.offsets[i]) for i, split in enumerate(splits) if i == 0 or split != splits[i - 1]]
        rows = power_of_two(min(512 << 20, self.task_bytes / 4) / (64 + sum(field.row_bytes for field in plan.fields)))
        buckets = Buckets(self.options.seed, (*bounds, plan.stop), rows)
        units = [(a, b, f"{PIECES}/scatter-{everything}-{rows}-{a}") for a, b in spans(plan.start, plan.stop, rows)]
        todo = [unit for unit in units if unit[2] not in found]
        tasks = [ScatterTask(self.storage, feed, buckets, run) for feed, run in self._from_sources(todo)]
        self._run("Shuffling", tasks, [unit[2] for unit in todo])
        gathered = Gathered(self.storage, plan.fields, buckets, [unit[2] for unit in units])
        for run in _runs(left, lambda begun, at: at % rows == 0):
            yield gathered, run


def _runs(units: list[Unit], may_cut: Callable[[int, int], bool]) -> list[list[Unit]]:
    """Group consecutive units into tasks."""
    runs: list[list[Unit]] = []
    for unit in units:
        if runs and runs[-1][-1][1] == unit[0] and not may_cut(runs[-1][0][0], unit[0]):
            runs[-1].append(unit)
        else:
            runs.append([unit])
    return runs
