"""Tables, writing from Python and adding a field, all on the table workload."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measure import (
    MB,
    back_memory,
    files_in,
    import_late_modules,
    in_child,
    own_memory,
    read_through,
    size_of,
    table,
    timed,
)

FIELDS = {"fields": {"x": "*", "label": "label"}}
BATCH = 256
TILE_ROWS = 1024
WRITE_MEMORY = 256 * MB


def convert(source, target, ending):
    """With pyarrow's default settings."""
    import pyarrow as pa
    from pyarrow import csv, parquet

    unfinished = Path(f"{target}.partial")
    unfinished.mkdir(exist_ok=True)
    for path in files_in(source):
        records = np.load(path)
        columns = pa.table({name: np.ascontiguousarray(records[name]) for name in records.dtype.names})
        (parquet.write_table if ending == "parquet" else csv.write_csv)(columns, unfinished / f"{path.stem}.{ending}")
    unfinished.rename(target)


def pyarrow_csv(source):
    """The better of its own threads and a file for each core. Each table is dropped at once."""
    from pyarrow import csv

    def read(path, threads):
        return csv.read_csv(path, csv.ReadOptions(use_threads=threads, block_size=4 * MB)).num_rows

    paths = files_in(source)
    read(paths[0], True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        side_by_side = timed(lambda: list(pool.map(lambda path: read(path, False), paths)))
    return min(side_by_side, timed(lambda: [read(path, True) for path in paths]))


def pyarrow_parquet(source):
    """One row-major array of the features, a file for each core and a tile at a time, turned by pyarrow or by NumPy.

    One tensor of the whole table takes more than twice as long.
    """
    import pyarrow as pa
    from pyarrow import parquet

    paths = files_in(source)
    pa.array([0.5]).to_numpy()  # which imports pandas

    def file_by_file(row_major):
        files = [parquet.ParquetFile(path, memory_map=True, pre_buffer=False) for path in paths]
        starts = np.cumsum([0, *(file.metadata.num_rows for file in files)])
        array = np.empty((starts[-1], files[0].metadata.num_columns - 1))

        def read(file, start):
            for batch in file.read(use_threads=False).drop_columns("label").to_batches(TILE_ROWS):
                array[start : start + len(batch)] = batch.to_tensor(row_major=row_major).to_numpy()
                start += len(batch)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(read, files, starts))

    seconds = []
    for row_major in (True, False):
        back_memory(2 * size_of(source))
        seconds.append(timed(partial(file_by_file, row_major)))
    return min(seconds)


def ours_from_tables(source, target):
    """As for pyarrow, importing it is not timed."""
    import pyarrow as pa

    import zarrloader.tables.variables  # noqa: F401
    from benchmarks.ingesting import ours

    pa.array([0.5]).to_numpy()  # which imports pandas
    return ours(source, target, FIELDS)


def our_epoch(path):
    import zarrloader as zl

    loader = zl.open(path).loader(batch_size=BATCH)
    labels = np.concatenate([batch["label"].copy() for batch in loader])  # as for the peer, the start is not counted
    return len(labels) / median(timed(lambda: sum(1 for _ in loader)) for _ in range(3)), labels.tolist()


def datasets_epochs(source, folder):
    """Rows a second, and the labels, for each way to get shuffled batches of NumPy arrays, from its own Arrow files."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder)}
    import datasets
    import pyarrow as pa

    datasets.disable_progress_bars()
    if not Path(folder, "saved").exists():
        parts = []
        for path in files_in(source):
            records = np.load(path)
            x = np.stack([records[name] for name in records.dtype.names[:-1]], axis=1)
            rows = pa.FixedSizeListArray.from_arrays(x.reshape(-1), x.shape[1])
            parts.append(pa.table({"x": rows, "label": np.ascontiguousarray(records["label"])}))
        datasets.Dataset(pa.concat_tables(parts)).save_to_disk(Path(folder, "saved"))
    read_through(folder)
    whole = datasets.load_from_disk(Path(folder, "saved"))

    def from_arrow(batches):
        for batch in batches:
            x = batch["x"].combine_chunks().flatten().to_numpy().reshape(len(batch), -1)
            yield {"x": x, "label": batch["label"].to_numpy()}

    def streamed(form):
        return whole.to_iterable_dataset(num_shards=256).with_format(form).shuffle(seed=0, buffer_size=10_000)

    ways = {
        "shuffle, NumPy format": lambda: whole.shuffle(seed=0).with_format("numpy", dtype=None).iter(BATCH),
        "shuffle, Arrow format": lambda: from_arrow(whole.shuffle(seed=0).with_format("arrow").iter(BATCH)),
        "iterable with a buffer, NumPy format": lambda: streamed("numpy").iter(BATCH),
        "iterable with a buffer, Arrow format": lambda: from_arrow(streamed("arrow").iter(BATCH)),
    }
    return {name: _rate_for_a_while(make()) for name, make in ways.items()}


def _rate_for_a_while(batches, seconds=5):
    """With the labels that came. Its start is not counted."""
    next(batches)
    labels, start = [], time.perf_counter()
    for batch in batches:
        labels.append(batch["label"])
        if time.perf_counter() > start + seconds:
            break
    return sum(map(len, labels)) / (time.perf_counter() - start), np.concatenate(labels).tolist()


def writing(source, target, times):
    import zarrloader as zl

    def batches():
        for path in files_in(source) * times:
            with open(path, "rb") as file:
                np.lib.format.read_magic(file)
                dtype = np.lib.format.read_array_header_1_0(file)[2]
                while len(records := np.fromfile(file, dtype, 4096)):
                    yield {"x": records.view("f8").reshape(len(records), -1)[:, :-1], "label": records["label"]}

    shutil.rmtree(target, ignore_errors=True)
    import_late_modules()
    seconds = timed(lambda: zl.write(batches(), target, memory=WRITE_MEMORY))
    return seconds, own_memory(), len(zl.open(target))


def adding_a_label(path):
    import zarrloader as zl

    repo = zl.open(path)
    repo.split({"train": 0.8, "test": 0.1, "eval": 0.1})
    labels = np.random.default_rng(0).integers(10, size=len(repo))
    os.sync()
    return timed(lambda: repo.add_fields({"prediction": labels}))


def _ingests(work, source, target, repeats, report):
    """Returns the seconds from Parquet."""
    rows = []
    cases = [
        ("csv", "CSV", pyarrow_csv, "only reading", 0.7),
        ("parquet", "Parquet", pyarrow_parquet, "reading it into one row-major array", 0.6),
    ]
    for ending, title, peer, doing, least in cases:
        folder = work / "raw" / f"table-{ending}"
        if not folder.exists():
            in_child(convert, source, folder, ending)
        read_through(folder)
        runs = [(in_child(peer, folder), *in_child(ours_from_tables, folder, target)) for _ in range(repeats)]
        theirs, seconds, peak = map(median, zip(*runs))
        rows.append([title, f"{size_of(folder) / MB:,.0f}", f"{seconds:.2f}", f"{peak / MB:,.0f}", f"{theirs:.2f}"])
        report.target(f"ingest of table from {title} against pyarrow {doing}", theirs / seconds, least=least)
    head = ["Sources", "MB", "Ingest, seconds", "Peak memory MB", "pyarrow, seconds"]
    report.section("Tables", table(head, rows))
    return seconds


def _epochs(work, source, target, report):
    from zarrloader.order.shuffle_score import POOR_MIXING, mixing_score

    theirs = in_child(datasets_epochs, source, work / "table-datasets", environment=".venv-peers")
    runs = {"zarrloader": in_child(our_epoch, target)} | {f"datasets: {way}": run for way, run in theirs.items()}
    sizes = np.bincount(runs["zarrloader"][1])
    rates = {name: rate for name, (rate, _) in runs.items()}
    scores = {name: mixing_score([np.array(labels)], sizes, BATCH) for name, (_, labels) in runs.items()}
    rows = [[name, f"{rates[name]:,.0f}", f"{scores[name]:.2f}"] for name in runs]
    report.section("A shuffled epoch of a table", table(["Reader", "Rows/s", "Mixing"], rows))

    ours = rates.pop("zarrloader")
    mixed = [rate for name, rate in rates.items() if scores[name] <= POOR_MIXING]
    report.target("epoch of table against datasets' fastest way", ours / max(rates.values()), least=20)
    report.target("epoch of table against datasets' fastest way that mixes", ours / max(mixed), least=20)


def _adding(source, target, from_parquet, repeats, report):
    from benchmarks.data import OPTIONS
    from benchmarks.ingesting import ours

    read_through(source)
    runs = [
        (in_child(ours, source, target, OPTIONS["table"])[0], in_child(adding_a_label, target)) for _ in range(repeats)
    ]
    ingesting, adding = map(median, zip(*runs))
    report.section(
        "Adding a label", table(["Ingest, seconds", "`add_fields`, seconds"], [[f"{ingesting:.2f}", f"{adding:.3f}"]])
    )
    report.target("adding a label to table against its ingest from .npy", adding / ingesting, most=0.1)
    report.target("adding a label to table against its ingest from Parquet", adding / from_parquet, most=0.1)


def _writing(source, target, report):
    runs = [in_child(writing, source, target, times) for times in (1, 10)]
    rows = [[f"{count:,}", f"{seconds:.1f}", f"{peak / MB:,.0f}"] for seconds, peak, count in runs]
    report.section("Writing from a generator", table(["Rows", "Seconds", "Peak memory MB"], rows))
    report.target("zl.write of ten times the rows: peak memory against memory=256MB", runs[1][1] / WRITE_MEMORY, most=1)


def run(work, repeats, report):
    from benchmarks.data import raw  # the peer's environment imports this module, and lacks zarrloader

    source, target = raw(work, "table"), work / "ingested.zarr"
    from_parquet = _ingests(work, source, target, repeats, report)
    _epochs(work, source, target, report)
    _adding(source, target, from_parquet, repeats, report)
    _writing(source, target, report)
    shutil.rmtree(target)
