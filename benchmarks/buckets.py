"""Reading stores that were ingested on a disk and then copied to a bucket, whose server is on this machine."""

import asyncio
import os
import shutil
import time
from statistics import median

import zarrloader as zl
from benchmarks import data
from benchmarks.bucket_server import BucketServer
from benchmarks.measure import MB, back_memory, files_in, in_child, own_memory, read_through, table, timed
from benchmarks.training import drain

LATENCY, LOOP_RATE, MEMORY_MB = 0.03, 150 * MB, 512
#: The peer keeps the best of these numbers of requests in flight.
IN_FLIGHT = (8, 32, 128)


def _loader(name, memory=None, **options):
    repo = zl.open(f"gs://{name}/store.zarr", **options)
    return repo.loader("all", manifest="all", fields=next(iter(repo.fields)), sparse=True, memory=memory)


def later_epochs(name, **options):
    """Seconds for an epoch after the first. What the loader reads ahead at its start and at its end cancels out."""
    back_memory(1 << 30)
    with _loader(name, **options) as loader:
        drain(loader)
        return timed(lambda: (drain(loader), drain(loader))) / 2


def only_fetching(url, work, name, in_flight):
    """Seconds in which obstore fetches the main field's files in ranges of 1 MB, and drops them."""
    from obstore.store import HTTPStore

    client, repo = HTTPStore(url, client_options={"allow_http": True}), data.store(work, name)
    files = {str(path.relative_to(work)): path.stat().st_size for path in _main_files(repo)}
    ranges = ((key, at, min(size, at + MB)) for key, size in files.items() for at in range(0, size, MB))

    async def fetch():
        for key, start, stop in ranges:
            await client.get_range_async(key, start=start, end=stop)

    async def side_by_side():
        await asyncio.gather(*(fetch() for _ in range(in_flight)))

    return timed(lambda: asyncio.run(side_by_side()))


def _main_files(repo):
    return files_in(f"{repo.path}/{next(iter(repo.fields))}")


def waiting_share(name, **options):
    """A loop that holds the GIL for as long as each batch lasts at ``LOOP_RATE``. Its first batch is left out."""
    with _loader(name, **options) as loader:
        waited, began, asked = 0.0, None, None
        for batch in loader:
            now = time.perf_counter()
            waited, began = waited + now - (asked or now), began or now
            until = now + batch["x"].nbytes / LOOP_RATE
            while (asked := time.perf_counter()) < until:
                pass
        return waited / (asked - began)


def peak_memory(name):
    with _loader(name, memory=f"{MEMORY_MB}MB") as loader:
        drain(loader), drain(loader)
    return own_memory() / MB


def _rates(server, work, name, repeats, report):
    stored = sum(path.stat().st_size for path in _main_files(data.store(work, name)))
    read_through(work / name / "store.zarr")
    row, cache = [name], work / "cache"
    for latency in (0, LATENCY):
        server.restart_count(latency)
        peer = min(IN_FLIGHT, key=lambda in_flight: only_fetching(server.url, work, name, in_flight))
        runs = [(later_epochs(name), only_fetching(server.url, work, name, peer)) for _ in range(repeats)]
        ours, theirs = map(median, zip(*runs))
        row += [f"{stored / ours / MB:,.0f}", f"{stored / theirs / MB:,.0f}"]
        if name == "records" and not latency:
            report.target("an epoch from a bucket, over obstore only fetching", theirs / ours, least=0.5)

    server.restart_count()
    with _loader(name, cache_dir=cache) as loader:
        drain(loader)
    sent = server.restart_count()
    most = 1.05 if name == "records" else 1.15
    report.target(f"{name} from a bucket: bytes fetched against bytes stored", sum(sent) / stored, most=most)
    cached = later_epochs(name, cache_dir=cache)
    report.target(f"{name} from a bucket: data requests in later cached epochs", len(server.restart_count()), most=0)
    shutil.rmtree(cache)
    return [*row, f"{stored / cached / MB:,.0f}", f"{len(sent):,}"]


def run(work, repeats, report):
    server = BucketServer(work)
    os.environ["STORAGE_EMULATOR_HOST"] = server.url
    rows = [_rates(server, work, name, repeats, report) for name in ("records", "cells")]
    head = ["Workload", "Stored MB/s", "obstore", "With 30 ms added", "obstore", "From the cache", "Requests an epoch"]
    report.section("From a bucket", table(head, rows))
    cached = {"cache_dir": work / "cache"}
    for case, latency, options in [("", 0, {}), (", with 30 ms added", LATENCY, {}), (", filling a cache", 0, cached)]:
        server.restart_count(latency)
        share = 100 * median(waiting_share("records", **options) for _ in range(1 if options else repeats))
        report.target(f"percent that a loop waits at 150 MB/s from a bucket{case}", share, most=3)
    shutil.rmtree(work / "cache")
    report.target(
        f"MB of a process that reads a bucket with memory={MEMORY_MB}MB",
        in_child(peak_memory, "records"),
        most=MEMORY_MB + 150,
    )
    server.close()
