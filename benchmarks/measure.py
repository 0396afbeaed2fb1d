"""Clocks, memory, the page cache and child processes. Needs Linux."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np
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


def back_memory(size):
    """Touch free memory just before it is needed.

    A virtual machine may hand free pages back to its host, and touching one again then costs thirty
    times the usual fault. That would charge readers at random, and most of all when they start cold.
    """
    np.empty(size, np.uint8)[::4096] = 1


def import_late_modules():
    """Those that zarrloader imports in the first call that needs them. Imports are not timed, for any reader."""
    for name in ("loader.loader", "loader.options", "manifest.manifest", "ingestion.job", "ingestion.objects.write"):
        import_module(f"zarrloader.{name}")
    import_module("zarrloader.api")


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


def _descendants():
    """Listing them takes the GIL from the work that is timed, so first see whether there are any."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    return psutil.Process().children(recursive=True)


@contextmanager
def tree_peak():
    """Yields a list whose item becomes the summed peaks of this process and all its descendants."""
    peaks, result, stop = {}, [0], threading.Event()

    def watch():
        while not stop.wait(0.1):
            for process in _descendants():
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


def serve(target, answers):
    """In a child: call ``target`` with the first line's arguments, then a method of its result for each other."""
    made = None
    with open(answers, "w", buffering=1) as out:
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            result = getattr(made, method)(*arguments) if method else (made := target(*arguments))
            print(json.dumps(result, default=lambda _: None), file=out)


class Child:
    """A function's result or a class's instance in a process of its own, with JSON in and out."""

    def __init__(self, target, *arguments, environment=None):
        python = PROJECT / environment / "bin/python" if environment else sys.executable
        reading, writing = os.pipe()
        code = (
            f"from benchmarks.measure import serve; from {target.__module__} import {target.__name__} as target\n"
            f"serve(target, {writing})"
        )
        self._log, self._answers = tempfile.TemporaryFile("w+"), open(reading)  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-W", "ignore", "-c", code], cwd=PROJECT, text=True, pass_fds=[writing],
            stdin=subprocess.PIPE, stdout=self._log, stderr=self._log,
        )  # fmt: skip
        os.close(writing)
        self.result = self.call(None, *arguments)

    def call(self, method, *arguments):
        print(json.dumps([method, *arguments], default=str), file=self._process.stdin, flush=True)
        if answer := self._answers.readline():
            return json.loads(answer)
        self._process.wait()
        self._log.seek(0)
        raise RuntimeError(f"{method}{arguments} failed:\n{self._log.read()[-3000:]}")

    def close(self):
        self._process.communicate()
        self._answers.close()
        self._log.close()


def in_child(function, *arguments, environment=None):
    with closing(Child(function, *arguments, environment=environment)) as child:
        return child.result


def table(head, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [head, ["---"] * len(head), *rows])
