"""Clocks, memory, the page cache and child processes. Needs Linux."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

PROJECT = Path(__file__).parents[1]
MB = 1 << 20


def files_in(path):
    path = Path(path)
    return [path] if path.is_file() else sorted(item for item in path.rglob("*") if item.is_file())


def size_of(path):
    return sum(item.stat().st_size for item in files_in(path))


def evict(path):
    """Drop files from the page cache."""
    for item in files_in(path):
        with open(item, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path):
    """Read files from start to end, and return the bytes a second."""
    buffer, total, start = bytearray(4 * MB), 0, time.perf_counter()
    for item in files_in(path):
        with open(item, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                total += count
    return total / (time.perf_counter() - start)


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def cpu_seconds():
    return sum(os.times()[:4])


def own_memory(key="VmHWM"):
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) << 10


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@contextmanager
def tree_peak():
    """Yields a list whose item becomes the summed peaks of this process and all its descendants."""
    peaks, result, stop = {}, [0], threading.Event()

    def watch():
        while not stop.wait(0.1):
            for process in psutil.Process().children(recursive=True):
                try:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) << 10
                except (OSError, IndexError):
                    continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield result
    finally:
        stop.set()
        watcher.join()
        result[0] = own_memory() + sum(peaks.values())


def in_child(function, *arguments, environment=None):
    """Call a function of this package in a new process, with JSON in and out."""
    python = PROJECT / environment / "bin/python" if environment else sys.executable
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as function\n"
        "print('\\n' + json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    command = [python, "-W", "ignore", "-c", code, json.dumps(arguments, default=str)]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{function.__name__}{arguments} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def table(head, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [head, ["---"] * len(head), *rows])
