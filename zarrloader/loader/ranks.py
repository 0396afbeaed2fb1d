"""Which rank of how many this process is."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from zarrloader.errors import UsageError
from zarrloader.text import optional_number

# Slurm's step variable is set only under srun. SLURM_NTASKS is also set for a lone batch script,
# which would then silently train on a fraction of the rows.
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_PMI = ("PMI_RANK", "PMI_SIZE")
_LAUNCHERS = [("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), _PMI, _SLURM]

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}
#: Slurm's number for the step in which salloc starts a shell.
_INTERACTIVE_STEP = str(0xFFFFFFFA)


class Ranks(NamedTuple):
    rank: int
    world_size: int
    #: Where they were detected; None if they were asked for, or there is only this process.
    origin: str | None = None


def detect() -> Ranks:
    # A framework that has not been imported cannot have joined a group, so none is imported here.
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return Ranks(torch.get_rank(), torch.get_world_size(), "torch.distributed")
    jax = sys.modules.get("jax")
    # A JAX too old to tell may be imported for something else.
    if jax and hasattr(jax.distributed, "is_initialized") and jax.distributed.is_initialized():
        return Ranks(jax.process_index(), jax.process_count(), "jax.distributed")
    for rank, size in _launchers():
        if rank in os.environ and size in os.environ:
            try:
                return Ranks(int(os.environ[rank]), int(os.environ[size]), f"{rank} and {size}")
            except ValueError:
                raise UsageError(f"{rank} and {size} must be numbers. Or pass rank and world_size.") from None
    return from_tf_config() or Ranks(0, 1)


def _launchers() -> list[tuple[str, str]]:
    """The variables that may be believed. A program that is started from a Slurm shell runs once, not once a task."""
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
    """Empty where the process cannot be seen, as from a container."""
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


class RankChoice:
    """A loader's ``rank`` and ``world_size``. What they leave open is detected whenever it is needed."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self.asked = optional_number(rank, "rank"), optional_number(world_size, "world_size", 1)
        self._inherited: Ranks | None = None
        self._followed: Ranks | None = None
        if None not in self.asked:
            self.resolve()  # they are wrong whatever happens later

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker is in no process group, so it inherits what this process sees.
        return self.__dict__ | {"_inherited": self._inherited or detect()}

    def follow(self, ranks: Ranks | None) -> None:
        """Use a framework's data-parallel ranks, where detected ones would count every process. None undoes it."""
        self._followed = ranks

    def resolve(self) -> Ranks:
        rank, world_size = self.asked
        if world_size == 1 or (rank is not None and world_size is not None):
            ranks = Ranks(rank or 0, world_size or 1)
        else:
            found = self._followed or detect()
            if self._inherited and not found.origin:
                found = self._inherited
            if world_size not in (None, found.world_size):
                raise UsageError(f"world_size is {world_size}, but no group of that size was found. Pass rank too.")
            ranks = found if rank is None else Ranks(rank, found.world_size, found.origin)
        if not 0 <= ranks.rank < ranks.world_size:
            raise UsageError(f"rank is {ranks.rank}, but world_size is {ranks.world_size}. Ranks count from 0.")
        return ranks
