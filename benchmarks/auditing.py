"""The audit's share of an ingest of many files, as CPU time within one run."""

import os
import shutil
import time

import zarrloader as zl
from benchmarks import data
from benchmarks.measure import in_child, read_through, table
from zarrloader.ingestion.audit import stopping

#: None stops the run, but all but the first two must be opened and compared with the samples to know that.
BESIDE = {
    "README.md": "Images and their masks.\n",
    "convert.log": "done\n" * 1000,
    "classes.txt": "background\nroad\nbuilding\n",
    "settings.json": '{"size": [32, 32], "seed": 0}',
    "sensors.csv": "sensor,gain\n" + "".join(f"sensor_{number},1.5\n" for number in range(500)),
}


def cpu_seconds(source, target):
    """Of the audit, and of the whole ingest. One worker keeps all the work in this process."""
    audit, spent = stopping.audit, []

    def timed(*arguments):
        start = time.process_time()
        notices = audit(*arguments)
        spent.append((time.process_time() - start, notices))
        return notices

    stopping.audit = timed
    shutil.rmtree(target, ignore_errors=True)
    start = time.process_time()
    zl.ingest(source, target, workers=1)
    ((seconds, notices),) = spent
    assert "Passed over 3 files" in notices[0]
    return seconds, time.process_time() - start


def run(work, repeats, report, files=200_000):
    pairs, source = (
        data.raw(work, "pairs", f"-{files}" if files != 200_000 else "-large", files / 20_000),
        work / "audited",
    )
    shutil.rmtree(source, ignore_errors=True)
    source.mkdir()
    for folder in pairs.iterdir():
        os.symlink(folder, source / folder.name)
    for name, text in BESIDE.items():
        (source / name).write_text(text)
    read_through(pairs)
    runs = [in_child(cpu_seconds, source, work / "ingested.zarr") for _ in range(repeats)]
    shutil.rmtree(source), shutil.rmtree(work / "ingested.zarr")
    shares = [100 * audit / (whole - audit) for audit, whole in runs]
    report.target(f"pairs: percent that the audit adds to the ingest of {files:,} files", max(shares), most=5)
    rows = [[f"{whole:.1f}", f"{audit:.2f}", f"{share:.1f}%"] for (audit, whole), share in zip(runs, shares)]
    report.section("The audit", table(["Ingest, CPU s", "Of that the audit", "It adds"], rows))
