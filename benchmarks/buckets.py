"""Reading from a bucket: the real gcsfs against a fake server on this machine, in another process."""

import multiprocessing
import os
import shutil
from statistics import median

import zarrloader as zl
from benchmarks import data
from benchmarks.measure import MB, back_memory, table, timed
from benchmarks.training import drain
from tests.support.fake_gcs import FakeGcs


def _serve(pipe):
    """Answers each latency that it is sent with the sizes of the shard downloads since the last one."""
    server = FakeGcs()
    server.page_size = 1000
    pipe.send(server.url)
    while True:
        server.latency = pipe.recv()
        pipe.send(server.downloads("/c/"))
        server.log.clear()


def run(work, repeats, report):
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    server = spawn.Process(target=_serve, args=(theirs,), daemon=True)
    server.start()
    os.environ["STORAGE_EMULATOR_HOST"] = pipe.recv()

    def epoch(url, latency, **options):
        pipe.send(latency), pipe.recv()
        back_memory(2 << 30)
        with zl.open(url, **options).loader("all", sparse=True) as loader:
            seconds = timed(lambda: drain(loader))
        pipe.send(0)
        return seconds, pipe.recv()

    rows = []
    for name, most in (("records", 1.05), ("cells", 1.15)):
        url = f"gs://bucket/{name}"
        stored = zl.ingest(data.raw(work, name), url).info()["stored_bytes"]
        runs = [(epoch(url, 0), epoch(url, 0.03)) for _ in range(repeats)]
        near, far = (median(run[i][0] for run in runs) for i in (0, 1))
        fetched = max(sum(run[0][1]) for run in runs)
        rows.append([name, f"{stored / near / MB:,.0f}", f"{stored / far / MB:,.0f}", f"{len(runs[0][0][1]):,}"])
        report.target(f"{name} from a bucket: rate with 30 ms added to every request", near / far, least=0.8)
        report.target(f"{name} from a bucket: bytes fetched against bytes stored", fetched / stored, most=most)
        cached = [epoch(url, 0, cache_dir=work / "cache") for _ in range(2)]
        report.target(f"{name} from a bucket: data requests in a second cached epoch", len(cached[1][1]), most=0)
        shutil.rmtree(work / "cache")
    server.kill()
    report.section("From a bucket", table(["Workload", "Stored MB/s", "With 30 ms added", "Requests an epoch"], rows))
