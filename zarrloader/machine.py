"""What this process may use of the machine."""

import math
import os
import re
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

#: A container's limit, in the two versions of control groups.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
#: The environment of worker processes, which would otherwise each start a thread for every core.
ONE_THREAD_EACH = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_PARENT_CHECK_SECONDS = 0.05


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> float:
    """The most that the page cache can hold. Infinite where the system does not tell, which is beyond Linux."""
    limits = [math.inf]
    with suppress(OSError):
        available = re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
        limits += [int(kilobytes) << 10 for kilobytes in available]
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # it may say "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def die_with(parent: int) -> None:
    """For a worker process, which must not go on after its parent was killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_CHECK_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
