"""How many cores and how much memory this process may use, and small helpers for its workers.

The limits are read here because ``loky.cpu_count`` sees no nested control group, no Slurm job and no memory.
"""

import gc
import math
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_PROC = Path("/proc")
#: A mount of control groups: the group at its top, its folder, "2" for that version, and its options.
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S+ (\S+)", re.MULTILINE)
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
#: Ranks are taken to share a machine's cores, up to the usual number of GPUs in one.
_MOST_RANKS_ON_A_MACHINE = 8
#: The environment of worker processes, which would otherwise each start a thread for every core.
ONE_THREAD_EACH = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_PARENT_CHECK_SECONDS = 0.05
_OBJECTS_FOR_A_COLLECTION = 50_000


def usable_cores() -> int:
    """Count the cores that the process's affinity, a container's quota and Slurm's grant all allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, _cpu_quota(), _variable("SLURM_CPUS_ON_NODE")))


def cores_of_a_rank(world_size: int) -> int:
    """Count this rank's share of the usable cores, which is 0 if there are more ranks than cores."""
    of_task, tasks = _variable("SLURM_CPUS_PER_TASK"), _variable("SLURM_STEP_NUM_TASKS")
    if max(of_task, tasks) < math.inf:
        # srun gives each task cores of its own, so only the ranks within one task share them.
        return int(min(usable_cores(), of_task)) // math.ceil(world_size / tasks)
    return usable_cores() // min(world_size, _MOST_RANKS_ON_A_MACHINE)


def free_memory() -> float:
    """The most that the page cache can hold. Infinite where the system does not tell, which is beyond Linux."""
    megabytes = min(_variable("SLURM_MEM_PER_NODE"), _variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE"))
    available = re.findall(r"MemAvailable:\s*(\d+) kB", _text(_PROC / "meminfo"))
    limits = [megabytes * 2**20, *(int(kilobytes) << 10 for kilobytes in available)]
    for group in _control_groups("memory"):
        in_use = sum(map(int, re.findall(r"^(?:anon|total_rss) (\d+)", _text(group / "memory.stat"), re.MULTILINE)))
        limits += [_limit(_text(group / name)) - in_use for name in _MEMORY_LIMITS]
    return max(0, min(limits))


@cache
def _cpu_quota() -> float:
    """The cores that control groups allow. The result is cached because every small read of a store asks."""
    quotas = [math.inf]
    for group in _control_groups("cpu"):
        quota, _, period = _text(group / "cpu.max").partition(" ")
        if not period:
            quota, period = _text(group / "cpu.cfs_quota_us"), _text(group / "cpu.cfs_period_us")
        if _limit(period) < math.inf:
            quotas.append(_limit(quota) / _limit(period))
    return min(quotas)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of each above it, since Slurm and systemd set their limits further up.

    Version 1 has a tree for each controller, and version 2 has one tree whose list of controllers is empty.
    """
    own = re.findall(r"^\d+:([^:]*):(.*)", _text(_PROC / "self/cgroup"), re.MULTILINE)
    groups = {name: Path(path) for names, path in own for name in names.split(",")}
    for root, folder, version_2, options in _MOUNT.findall(_text(_PROC / "self/mountinfo")):
        group = groups.get("" if version_2 else controller)
        if group and (version_2 or controller in options.split(",")):
            # A container mounts only its own part of the tree.
            below = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (Path(folder, each) for each in (below, *below.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _limit(text: str) -> float:
    """Parse a limit. "max", -1, 0 and an empty text all mean that there is none."""
    return (int(text) or math.inf) if text.isdecimal() else math.inf


def _variable(name: str) -> float:
    return _limit(os.environ.get(name, ""))


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Run Python's garbage collector less often, during work that makes many objects that it cannot free."""
    young, middle, old = gc.get_threshold()
    if not 0 < young < _OBJECTS_FOR_A_COLLECTION:  # the user, or another thread, has seen to it
        yield
        return
    gc.set_threshold(_OBJECTS_FOR_A_COLLECTION, middle, old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def die_with(parent: int) -> None:
    """End this worker process as soon as its parent is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_CHECK_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
