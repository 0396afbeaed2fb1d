"""Reads the files of the other calls of ``map`` on a repository: earlier calls, other ranks and other jobs."""

from __future__ import annotations

import os
import socket
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from zarrloader.order.randomness import derive
from zarrloader.order.rowset import RowSet
from zarrloader.results.mapping.inputs import InputBatches
from zarrloader.results.mapping.stored_results import editions
from zarrloader.storage import Storage
from zarrloader.storage.exclusive import pause
from zarrloader.storage.parallel import parallel_map
from zarrloader.store import unfinished_results as files
from zarrloader.store.staging import RESULTS
from zarrloader.store.store import Store

#: Launchers give these variables the same values on all ranks of a job, and other values in a job that runs beside it.
_JOB_VARIABLES = ("MASTER_PORT", "SLURM_JOB_ID")
_LONGEST_PAUSE_SECONDS = 1.0

#: The tokens of the calls that are running in this process.
running_here: set[str] = set()


@dataclass(frozen=True)
class MapTask:
    """What a call of ``map`` computes. The call saves this as its record, for other calls to read."""

    #: The data id of the store's first state, which identifies the repository.
    data: str
    split: str
    #: One more than the last sample's id, and a digest of which samples there are.
    end: int
    samples: str
    #: The editions that the input fields and the result fields had when the call began. A new field's is None.
    inputs: dict[str, int | None]
    results: dict[str, int | None]
    #: A digest that is equal on all ranks of one job.
    job: str
    rank: int

    @classmethod
    def of(cls, inputs: InputBatches, keys: list[str], newest: Store) -> MapTask:
        samples, (rank, world_size, _) = inputs.samples, inputs.ranks
        read = [field.name for field in inputs.source.fields.values()]
        end = samples.members.end
        return cls(
            newest.catalogue.history[0].id,
            samples.name,
            end,
            _digest(inputs, end),
            editions(samples.store, read),
            editions(newest, keys),
            derive(world_size, *(os.environ.get(name, "") for name in _JOB_VARIABLES)),
            rank,
        )

    def can_use(self, other: MapTask, inputs: InputBatches) -> bool:
        """Whether the other call has the same samples at the same positions.

        It still does if rows were appended since.
        """
        return (
            (self.data, self.results.keys()) == (other.data, other.results.keys())
            and all(self.inputs.get(name, edition) == edition for name, edition in other.inputs.items())
            and other.end <= self.end
            and other.samples == (self.samples if other.end == self.end else _digest(inputs, other.end))
        )

    def is_other_rank(self, other: MapTask) -> bool:
        """Whether the other call may be another rank of this job."""
        return (self.job, self.samples) == (other.job, other.samples) and self.rank != other.rank


def _digest(inputs: InputBatches, end: int) -> str:
    members = inputs.samples.members
    before_end = members if end == members.end else RowSet.from_mask(members.mask(0, end))
    return derive(before_end.digest, *inputs.samples.identity_parts)


@dataclass(eq=False)
class MapCall:
    """A call of ``map``, as its files show it. A position counts the samples of the pass, in store order."""

    token: str
    task: MapTask
    #: The positions at which each of its parts begins and ends.
    parts: list[tuple[int, int]] = field(default_factory=list)
    #: A summary of the call's files, and when this process last saw that summary change.
    stamp: object = None
    progressed: float = 0.0
    is_committed: bool = False


class OtherCalls:
    """Lists the calls that have files in the repository, and finds out whether they are still running."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        #: The calls by token. None stands for a folder that is not ours.
        self._calls: dict[str, MapCall | None] = {}
        #: The keys of the parts that are ignored, because they have turned out to be damaged.
        self.unreadable: set[str] = set()

    def list_calls(self) -> list[MapCall]:
        """Read the current state of every call that has a record, including this one."""
        folders: dict[str, dict[str, str]] = defaultdict(dict)
        for key, entry in self.storage.list(RESULTS).items():
            token, _, name = key.removeprefix(f"{RESULTS}/").partition("/")
            if key not in self.unreadable:
                folders[token][name] = entry.stamp
        tokens = [token for token, stamps in folders.items() if files.RECORD in stamps]
        new = [token for token in tokens if token not in self._calls]
        self._calls |= zip(new, parallel_map(self._read, new, min(len(new), self.storage.threads)), strict=True)
        calls = [call for token in sorted(tokens) if (call := self._calls[token])]
        for call in calls:
            stamps = folders[call.token]
            call.parts = sorted((int(each[1]), int(each[2])) for each in map(files.PART.fullmatch, stamps) if each)
            call.is_committed = files.COMMITTED in stamps
            if call.stamp != (stamp := (len(call.parts), stamps.get(files.PROGRESS))):
                call.stamp, call.progressed = stamp, time.monotonic()
        return calls

    def _read(self, token: str) -> MapCall | None:
        with suppress(TypeError):
            return MapCall(token, MapTask(**files.read_record(self.storage, token)))  # type: ignore[arg-type]
        return None

    def was_killed(self, call: MapCall) -> bool:
        """Whether a call that is not running was killed or interrupted. One that failed has deleted its holder."""
        return files.read_holder(self.storage, call.token) is not None

    def is_running(self, call: MapCall, wait: bool = False) -> bool:
        """Whether a call is alive. If it is on another machine, it may have been killed a moment ago.

        With ``wait``, this then waits until the call either renews its holder or lets it expire.
        """
        holder = first = files.read_holder(self.storage, call.token)
        while wait and holder and holder == first and holder.alive and holder.host != socket.gethostname():
            pause(_LONGEST_PAUSE_SECONDS)
            holder = files.read_holder(self.storage, call.token)
        if holder is None or not holder.alive:
            return False
        if holder.host != socket.gethostname():
            return True
        # Our own process id proves nothing. A restarted container has the same host name, and gives out the same ids.
        return call.token in running_here if holder.pid == os.getpid() else not _is_zombie(holder.pid)

    def release(self, calls: list[MapCall]) -> None:
        """Delete the files of calls whose results are no longer needed. A running call is told to delete its own."""
        names = files.files_by_call(self.storage) if calls else {}

        def release(call: MapCall) -> None:
            if self.is_running(call):
                self.storage.write_unflushed(files.key_of(call.token, files.COMMITTED), [b"\n"])
            else:
                files.delete_files(self.storage, call.token, names.get(call.token, []))

        list(parallel_map(release, calls, min(len(calls), self.storage.threads)))


def _is_zombie(pid: int) -> bool:
    """Whether a process has ended, but still has its id because its parent has not yet waited for it."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    return False
