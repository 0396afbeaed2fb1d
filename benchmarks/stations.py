"""Sliding sequences of 24 hours, against xbatcher."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measure import Child, back_memory, bytes_read, read_through, size_of, table, timed

BATCH, HOURS = 256, 24
#: xbatcher lists its samples first. For single stations it gets only a few, so that this is quick.
FEW_STATIONS = 4
LIMIT_SECONDS = 2


class Ours:
    def __init__(self, path, memory):
        import zarrloader as zl

        self._repo, self._memory = zl.open(path), memory

    def run(self):
        """A whole epoch, start-up included: samples a second, and the bytes that were read."""
        samples = []
        back_memory(1 << 30)
        before = bytes_read()

        def epoch():
            options = {"sequence": HOURS, "series": "station", "fields": "x", "memory": self._memory}
            with self._repo.loader("all", BATCH, manifest="all", **options) as loader:
                samples.extend(len(batch["x"]) for batch in loader)

        seconds = timed(epoch)
        return sum(samples) / seconds, bytes_read() - before


class Xbatcher:
    """Its start is not timed."""

    def __init__(self, folder, in_memory, all_stations):
        import xarray
        import xbatcher

        path = Path(folder, "readings.nc")
        if not path.exists():
            xarray.DataArray(np.load(Path(folder, "x.npy")), dims=("station", "time", "reading")).to_netcdf(path)
        data = xarray.open_dataarray(path, cache=False)
        data = data if all_stations else data[:FEW_STATIONS]
        sizes = {"station": len(data) if all_stations else 1, "time": HOURS, "reading": data.sizes["reading"]}
        self._batches = xbatcher.BatchGenerator(data.load() if in_memory else data, sizes, {"time": HOURS - 1})

    def run(self):
        samples, start = 0, time.perf_counter()
        for number in np.random.default_rng(0).permutation(len(self._batches)).tolist():
            samples += len(np.array(self._batches[number].values))
            if time.perf_counter() > start + LIMIT_SECONDS:
                break
        return samples / (time.perf_counter() - start), 0


def run(work, repeats, report):
    from benchmarks.data import store  # the peers' environment imports this module, and lacks zarrloader
    from examples.workloads import READINGS, STATIONS

    repo, folder = store(work, "stations"), work / "stations"
    np.save(folder / "x.npy", repo.read(slice(None), "x")["x"].reshape(STATIONS, -1, READINGS))
    read_through(repo.path)
    ways = {
        "zarrloader": (Ours, repo.path, None),
        "zarrloader, with too little memory to keep the rows": (Ours, repo.path, "256MB"),
        "xbatcher from NetCDF: a station at a time": (Xbatcher, folder, False, False),
        "xbatcher from NetCDF: all stations at the same hours": (Xbatcher, folder, False, True),
        "xbatcher from RAM: a station at a time": (Xbatcher, folder, True, False),
        "xbatcher from RAM: all stations at the same hours": (Xbatcher, folder, True, True),
    }
    with ExitStack() as stack:
        readers = [
            stack.enter_context(closing(Child(*way, environment=".venv-peers" if way[0] is Xbatcher else None)))
            for way in ways.values()
        ]
        runs = dict(zip(ways, zip(*([reader.call("run") for reader in readers] for _ in range(2 * repeats - 1)))))
    rates = {name: median(rate for rate, _ in own) for name, own in runs.items()}
    read = {name: own[-1][1] / size_of(repo.path) for name, own in runs.items()}
    rows = [[name, f"{rate:,.0f}", f"{read[name]:.2f}" if read[name] else ""] for name, rate in rates.items()]
    report.section("A shuffled epoch of stations", table(["Reader", "Sequences/s", "Read / stored"], rows))
    for place in ("NetCDF", "RAM"):
        best = max(rate for name, rate in rates.items() if place in name)
        report.target(f"stations against xbatcher from {place}", rates["zarrloader"] / best, least=10)
    report.target("stations: bytes read against bytes stored", max(read.values()), most=1.3)
