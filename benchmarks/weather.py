"""Forecast windows, with two steps in and two lead times out, against xbatcher."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measure import MB, Child, back_memory, bytes_read, own_memory, read_through, size_of, table, timed

BATCH, LIMIT_SECONDS = 32, 3
FIELDS = ("t2m", "z")
HOURS = {"past": [-6, 0], "target": [6, 24]}
OFFSETS = {f"{name}_{key}": (name, [f"{hour}h" for hour in hours]) for name in FIELDS for key, hours in HOURS.items()}


class Ours:
    def __init__(self, path):
        import zarrloader as zl

        self._repo = zl.open(path)

    def run(self):
        """A whole epoch, start-up included: samples a second, the bytes that were read, and the peak memory."""
        samples = []
        before = bytes_read()

        def epoch():
            with self._repo.loader("all", BATCH, manifest="all", offsets=OFFSETS, fields=["orography"]) as loader:
                samples.extend(len(batch["z_past"]) for batch in loader)

        seconds = timed(epoch)
        return sum(samples) / seconds, bytes_read() - before, own_memory()


class Xbatcher:
    """A generator for each year, which is several times faster than one over Dask. Its start is not timed."""

    def __init__(self, folder, in_memory):
        import xarray
        import xbatcher

        self._generators = []
        for path in sorted(Path(folder).glob("z_*.nc")):
            paths = (path.with_name(path.name.replace("z", name)) for name in FIELDS)
            year = xarray.merge([xarray.open_dataset(each, cache=False) for each in paths])
            sizes = dict(year.sizes) | {"time": 6}
            self._generators.append(xbatcher.BatchGenerator(year.load() if in_memory else year, sizes, {"time": 5}))

    def run(self):
        places = {key: [1 + hour // 6 for hour in hours] for key, hours in HOURS.items()}
        rng, samples, start = np.random.default_rng(0), 0, time.perf_counter()
        while time.perf_counter() < start + LIMIT_SECONDS:
            generators = (self._generators[year] for year in rng.integers(len(self._generators), size=BATCH))
            windows = [generator[int(rng.integers(len(generator)))] for generator in generators]
            batch = [
                np.stack([each[name].values[own] for each in windows]) for name in FIELDS for own in places.values()
            ]
            samples += len(batch[0])
        return samples / (time.perf_counter() - start), 0, own_memory()


def _mixing(repo, unit):
    """The score of an epoch's order, with each sample's year, or its month of the year, for a class."""
    from zarrloader.order.shuffle_score import mixing_score

    times = repo.read(slice(None), "time")["time"].astype(f"M8[{unit}]").astype(int)
    classes = times % 12 if unit == "M" else times - times.min()
    order = classes[np.concatenate(list(repo.loader("all", BATCH, manifest="all", offsets=OFFSETS).sampler))]
    return mixing_score([order], np.bincount(order), BATCH)


def run(work, repeats, report):
    from benchmarks.data import raw, store  # the peers' environment imports this module, and lacks zarrloader

    repo, folder = store(work, "weather"), raw(work, "weather")
    read_through(repo.path), read_through(folder)
    ways = {
        "zarrloader": (Ours, repo.path),
        "xbatcher from NetCDF": (Xbatcher, folder, False),
        "xbatcher from RAM": (Xbatcher, folder, True),
    }

    def once(reader):
        back_memory(1 << 30)
        return reader.call("run")

    with ExitStack() as stack:
        readers = [
            stack.enter_context(closing(Child(*way, environment=".venv-peers" if way[0] is Xbatcher else None)))
            for way in ways.values()
        ]
        runs = dict(zip(ways, zip(*(list(map(once, readers)) for _ in range(repeats)))))
    rates = {name: median(run[0] for run in own) for name, own in runs.items()}
    rows = [[name, f"{rates[name]:,.0f}", f"{own[-1][2] / MB:,.0f}"] for name, own in runs.items()]
    report.section("A shuffled epoch of weather windows", table(["Reader", "Samples/s", "Peak MB"], rows))
    report.target("weather against xbatcher from NetCDF", rates["zarrloader"] / rates["xbatcher from NetCDF"], least=10)
    report.target("weather: bytes read against bytes stored", runs["zarrloader"][-1][1] / size_of(repo.path), most=1.5)
    report.target("weather: peak against memory + 150 MB", runs["zarrloader"][-1][2] / (662 * MB), most=1)
    for title, unit in {"year": "Y", "month of the year": "M"}.items():
        report.target(f"weather: mixing score by {title}", _mixing(repo, unit), most=1.1)
