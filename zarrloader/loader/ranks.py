"""Finds out which rank this process is in distributed training, and how many ranks there are.

The user's ``rank`` and ``world_size`` come first. Then come a running trainer, an adapter, an initialised framework,
and last the environment variables of launchers such as torchrun, MPI and Slurm.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from zarrloader.errors import UsageError
from zarrloader.text import optional_number

# Slurm's step variable is set only under srun. SLURM_NTASKS is also set for a lone batch script,
# which would then silently train on a fraction of the rows.
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_PMI = ("PMI_RANK", "PMI_SIZE")
_LAUNCHERS = [
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    _PMI,
    _SLURM,
]

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}
#: Slurm's number for the step in which salloc starts a shell.
_INTERACTIVE_STEP = str(0xFFFFFFFA)


class Ranks(NamedTuple):
    rank: int
    world_size: int
    #: Where the numbers were detected, for messages. It is None if the user gave them, or if there is only this
    #: process.
    origin: str | None = None


#: For each running Lightning trainer, a function that returns its ranks. The last to start decides for every loader in
#: the process.
running_trainers: dict[object, Callable[[], Ranks]] = {}


def detect() -> Ranks:
    """Ask the frameworks first, because environment variables may be left over or meant for another program."""
    return _from_framework() or _from_variables() or Ranks(0, 1)


def _from_framework() -> Ranks | None:
    # A framework that has not been imported cannot have joined a group, so none is imported here.
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return Ranks(torch.get_rank(), torch.get_world_size(), "torch.distributed")
    jax = sys.modules.get("jax")
    # A JAX too old to tell may be imported for something else.
    if jax and hasattr(jax.distributed, "is_initialized") and jax.distributed.is_initialized():
        return Ranks(jax.process_index(), jax.process_count(), "jax.distributed")
    accelerate = sys.modules.get("accelerate.state")
    if accelerate and accelerate.is_initialized():
        state = accelerate.PartialState()
        return Ranks(state.process_index, state.num_processes, "Accelerate")
    return None


def _from_variables() -> Ranks | None:
    for rank, size in _launchers():
        if rank in os.environ and size in os.environ:
            try:
                return Ranks(int(os.environ[rank]), int(os.environ[size]), f"{rank} and {size}")
            except ValueError:
                raise UsageError(f"{rank} and {size} must be numbers. Or pass rank and world_size.") from None
    return from_tf_config()


def _launchers() -> list[tuple[str, str]]:
    """The pairs of variables that can be trusted.

    A program that is started from an interactive Slurm shell inherits the task's variables, but runs only once.
    """
    if not _in_slurm_shell():
        return _LAUNCHERS
    # srun may have set PMI's variables too. An mpiexec in the shell sets them anew, along with this one.
    of_the_shell = [_SLURM] if "MPI_LOCALNRANKS" in os.environ else [_SLURM, _PMI]
    return [launcher for launcher in _LAUNCHERS if launcher not in of_the_shell]


def _in_slurm_shell() -> bool:
    """Whether the Slurm task that this process belongs to is an interactive shell."""
    variables = os.environ
    if variables.get("SLURM_PROCID") != "0":  # only the first task gets the terminal
        return False
    if variables.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return True
    # The task's command is the surest sign: an srun inside the shell inherits the job's name and terminal.
    if command := _command_of(variables.get("SLURM_TASK_PID", "")):
        program, *arguments = command
        runs_a_script = any(not argument.startswith("-") for argument in arguments)
        return Path(program).name.removeprefix("-") in _SHELLS and not runs_a_script
    return "SLURM_PTY_PORT" in variables or variables.get("SLURM_JOB_NAME") in {*_SHELLS, "interactive"}


def _command_of(pid: str) -> list[str]:
    """The command line of a process. It is empty if the process cannot be seen, as from inside a container."""
    if not pid.isdigit():
        return []
    try:
        words = Path("/proc", pid, "cmdline").read_bytes().split(b"\0")
    except OSError:
        return []
    return [os.fsdecode(word) for word in words if word]


def from_tf_config() -> Ranks | None:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        chiefs, workers = (len(config["cluster"].get(role, [])) for role in ("chief", "worker"))
        first = {"chief": 0, "worker": chiefs}[config["task"]["type"]]
        return Ranks(first + config["task"]["index"], chiefs + workers, "TF_CONFIG")
    except (KeyError, ValueError, TypeError):
        return None


def prepared_data_loader() -> Any:
    """The ``DataLoader`` that Accelerate is iterating, if its dataset is an iterable one, which may hold a loader."""
    accelerate = sys.modules.get("accelerate.state")
    active = accelerate.GradientState().active_dataloader if accelerate else None
    if active is None:
        return None
    is_iterable = isinstance(getattr(active, "dataset", None), sys.modules["torch.utils.data"].IterableDataset)
    return active if is_iterable else None


def is_sharded_by_accelerate() -> bool:
    return prepared_data_loader() is not None and sys.modules["accelerate.state"].PartialState().num_processes > 1


def double_sharding_error() -> UsageError:
    return UsageError(
        "The loader shards itself, and Accelerate would shard it again and lose rows. Do not pass its DataLoader to "
        "accelerator.prepare: iterate loader.to_torch(accelerator.device) directly, or give that to "
        "zarrloader.adapters.transformers.Trainer. If the loader is no part of the prepared DataLoader that is being "
        "iterated, give it rank and world_size."
    )


class _KnownRanks(NamedTuple):
    """What a process knows about its ranks. A spawned DataLoader worker cannot find that out, so it is told."""

    pid: int
    ranks: Ranks
    is_sharded_again: bool


def _is_worker_of(pid: int) -> bool:
    torch, parent = sys.modules.get("torch.utils.data"), multiprocessing.parent_process()
    return torch is not None and torch.get_worker_info() is not None and parent is not None and parent.pid == pid


class RankChoice:
    """A loader's options ``rank`` and ``world_size``.

    What the user left out is detected anew each time it is needed.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self.asked = optional_number(rank, "rank"), optional_number(world_size, "world_size", 1)
        self._followed: Ranks | None = None
        self._when_pickled: _KnownRanks | None = None
        if None not in self.asked:
            self.resolve()  # refuse an impossible pair now, since no detection can mend it

    def __getstate__(self) -> dict[str, Any]:
        return {"asked": self.asked, "found": self._find()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.asked, self._followed = state["asked"], None
        found = state["found"]
        # What was found counts only in another process. A copy within this process may be used much later, and workers
        # that are forked then must detect the ranks anew.
        self._when_pickled = found if found.pid != os.getpid() else None

    def _find(self) -> _KnownRanks:
        if self._when_pickled and _is_worker_of(self._when_pickled.pid):
            return self._when_pickled
        trainer = next(reversed(list(running_trainers.values())), None)
        if told := (trainer() if trainer else self._followed):
            return _KnownRanks(os.getpid(), told, False)
        return _KnownRanks(os.getpid(), detect(), is_sharded_by_accelerate())

    def follow(self, ranks: Ranks | None) -> None:
        """Use a framework's data-parallel ranks, since detection would count every process as a rank.

        None undoes this.
        """
        self._followed = ranks

    def resolve(self) -> Ranks:
        rank, world_size = self.asked
        if world_size == 1 or (rank is not None and world_size is not None):
            ranks = Ranks(rank or 0, world_size or 1)
        else:
            _, found, is_sharded_again = self._find()
            if is_sharded_again:
                raise double_sharding_error()
            if world_size not in (None, found.world_size):
                raise UsageError(
                    f"world_size is {world_size}, but no launcher or framework reports that many processes, so the "
                    "rank is unknown. Pass rank too."
                )
            ranks = found if rank is None else Ranks(rank, found.world_size, found.origin)
        if not 0 <= ranks.rank < ranks.world_size:
            raise UsageError(f"rank is {ranks.rank}, but world_size is {ranks.world_size}. Ranks count from 0.")
        return ranks
