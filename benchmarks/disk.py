"""Reading from the disk itself: against its best direct read, and against the loader without a kernel."""

import io
import mmap
import os
import shutil
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks import data
from benchmarks.measure import MB, PROJECT, back_memory, cpu_seconds, evict, files_in, in_child, size_of, table

#: The last release that read in Python, through the page cache.
BASELINE = "061ae12"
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


def baseline_source(work):
    folder = work / BASELINE
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", BASELINE, "zarrloader"], cwd=PROJECT)
        tarfile.open(fileobj=io.BytesIO(archive)).extractall(folder, filter="data")  # noqa: SIM115
    return folder


def _package(source):
    """The one in ``source``, or with None today's."""
    if source:
        for name in [name for name in sys.modules if name.startswith("zarrloader")]:
            del sys.modules[name]
        sys.path.insert(0, source)
    import zarrloader

    assert zarrloader.__file__.startswith(source or str(PROJECT / "zarrloader"))
    return zarrloader


def ingest(source, raw, path):
    _package(source).ingest(raw, path, fields={"x": "0"}, overwrite=True)
    os.sync()


def epoch(source, path, options):
    repo = _package(source).open(path)
    repo.loader("all").close()  # its imports are not timed
    cpu, start = cpu_seconds(), time.perf_counter()
    with repo.loader("all", **options) as loader:
        rows = sum(len(batch["x"]) for batch in loader)
    return rows, time.perf_counter() - start, cpu_seconds() - cpu


def compare(work, raw, path, options, repeats, report, title):
    """Both loaders read one store, which the older one writes. Returns today's rows a second."""
    baseline = baseline_source(work)
    in_child(ingest, baseline, raw, path)
    stored, queue = size_of(path / "x"), best_queue(path / "x")
    readers = {"zarrloader": (None, options), f"zarrloader at commit {BASELINE}": (baseline, {})}
    disk, runs = [], {name: [] for name in readers}
    for _ in range(repeats):
        for name, (source, own_options) in readers.items():
            evict(path)
            back_memory(2048 * MB)
            runs[name].append(in_child(epoch, source, path, own_options))
        disk.append(direct_read(path / "x", *queue))
    shutil.rmtree(path)

    found = {name: [median(values) for values in zip(*own)] for name, own in runs.items()}
    lines = [
        [name, f"{rows / seconds:,.0f}", f"{stored / seconds / MB:,.0f}", f"{cpu / stored * 2**30:.2f}"]
        for name, (rows, seconds, cpu) in found.items()
    ]
    lines.append([f"O_DIRECT in order, {queue[1]} × {queue[0] >> 10:,} KB", "", f"{median(disk) / MB:,.0f}", ""])
    report.section(title, table(["Reader", "Rows/s", "MB/s", "CPU s/GB"], lines))
    (rows, seconds, cpu), (_, _, baseline_cpu) = found.values()
    report.target(f"{title}, against the disk's best direct read", stored / seconds / median(disk), least=0.9)
    report.target(f"{title}: CPU time against commit {BASELINE}", cpu / baseline_cpu, most=0.4)
    return rows / seconds


def run(work, repeats, report):
    title = 'records with io="direct"'
    compare(work, data.raw(work, "records"), work / "direct.zarr", {"io": "direct"}, 2 * repeats + 1, report, title)
