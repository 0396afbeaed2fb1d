"""Reading from the disk itself, against its best direct read."""

import math
import mmap
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import zarrloader as zl
from benchmarks import data
from benchmarks.measure import MB, back_memory, evict, files_in, import_late_modules, in_child, size_of, table
from benchmarks.trial import run_reader

#: The bytes of a request, and the requests in flight.
QUEUES = [(256 << 10, 32), (512 << 10, 16), (MB, 4), (MB, 16), (4 * MB, 4), (4 * MB, 16), (16 * MB, 4)]
#: Each queue is tried on so much.
TRIAL_BYTES = 1400 * MB


def direct_read(path, size, depth, most_bytes=None):
    """The bytes a second of reading files in order with O_DIRECT, and doing nothing with them."""
    files = {os.open(file, os.O_RDONLY | os.O_DIRECT): file.stat().st_size for file in files_in(path)}
    requests = [(file, offset) for file, length in files.items() for offset in range(0, length, size)]
    waiting = iter(requests[: most_bytes and most_bytes // size])

    def serve(_):
        buffer = mmap.mmap(-1, 2 * max(size, 2 * MB), mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        return sum(os.preadv(file, [memoryview(buffer)[:size]], offset) for file, offset in waiting)

    start = time.perf_counter()
    with ThreadPoolExecutor(depth) as pool:
        rate = sum(pool.map(serve, range(depth))) / (time.perf_counter() - start)
    for file in files:
        os.close(file)
    return rate


def best_queue(path):
    return max(QUEUES, key=lambda queue: median(direct_read(path, *queue, TRIAL_BYTES) for _ in range(3)))


def ingest(raw, path):
    zl.ingest(raw, path, fields={"x": "0"}, overwrite=True)
    os.sync()


def epochs(path, options):
    """The rates of the first epoch and of later ones. Direct reads leave nothing in the page cache."""

    def setting():
        with zl.open(path).loader("all", **options) as loader:
            while True:
                yield (batch["x"] for batch in loader)

    import_late_modules()
    return run_reader(setting, limit=math.inf)


def compare(path, options, repeats, report, title):
    """The loader and the disk's best queue take turns. Returns the loader's rows a second."""
    row_bytes, queue = size_of(path / "x") / len(zl.open(path)), best_queue(path / "x")
    disk, runs = [], []
    for _ in range(repeats):
        evict(path)
        back_memory(2048 * MB)
        runs.append(in_child(epochs, path, options))
        disk.append(direct_read(path / "x", *queue))

    first, later, cpu = (median(run[key] for run in runs) for key in ("rate", "later", "cpu"))
    lines = [
        ["zarrloader", f"{later:,.0f}", f"{later * row_bytes / MB:,.0f}", f"{cpu / row_bytes * 2**30:.2f}"],
        ["zarrloader, first epoch", f"{first:,.0f}", f"{first * row_bytes / MB:,.0f}", ""],
        [f"O_DIRECT in order, {queue[1]} × {queue[0] >> 10:,} KB", "", f"{median(disk) / MB:,.0f}", ""],
    ]
    report.section(title, table(["Reader", "Rows/s", "MB/s", "CPU s/GB"], lines))
    report.target(f"{title}, against the disk's own rate", later * row_bytes / median(disk), least=0.9)
    return later


def run(work, repeats, report):
    path = work / "direct.zarr"
    try:
        in_child(ingest, data.raw(work, "records"), path)
        compare(path, {"io": "direct"}, repeats, report, 'records with io="direct"')
    finally:
        shutil.rmtree(path, ignore_errors=True)
