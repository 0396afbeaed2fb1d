"""JPEGs to batches of 224 x 224, with the same pixels from every reader, and a transform in pure Python."""

import io
import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.measure import MB, Child, files_in, in_child, read_through, size_of, table, timed
from benchmarks.tokens import rate_for_a_while

BATCH, SIZE = 64, (224, 224)
START_SECONDS, TIMED_SECONDS = 1.5, 3
CORES = os.cpu_count()


def decode(data):
    """The pixels that zarrloader gives, which ``run`` checks."""
    with Image.open(io.BytesIO(data)) as image:
        image.draft(None, (2 * max(SIZE),) * 2)
        return np.asarray(
            (image if image.mode == "RGB" else image.convert("RGB")).resize(SIZE, Image.Resampling.BILINEAR)
        )


def label_of(path):
    return int(path.parent.name[-2:])


def _sample(data, label):
    return {"image": decode(data), "label": int(label)}


def _ours(source, folder, **options):
    import zarrloader as zl

    repo = zl.open(Path(folder, "store.zarr"))
    return lambda: repo.loader("all", BATCH, manifest="all", image_size=SIZE, **options)


def _decode_some(blobs):
    from zarrloader.media import images

    for blob in blobs:
        images.decode(blob, "rgb", SIZE)
    return {"label": [0] * len(blobs)}


def _decoding_alone(source, folder):
    """zarrloader's own, from memory, and the pixels are dropped."""
    blobs = [path.read_bytes() for path in files_in(source)[::4]] * 4

    def epoch():
        pool = ThreadPoolExecutor(CORES)
        try:
            yield from pool.map(_decode_some, [blobs[at : at + BATCH] for at in range(0, len(blobs), BATCH)])
        finally:
            pool.shutdown(cancel_futures=True)

    return epoch


class _Files:
    def __init__(self, source):
        self.paths = files_in(source)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        return _sample(self.paths[number].read_bytes(), label_of(self.paths[number]))


def _data_loader(source, folder, workers):
    from torch.utils.data import DataLoader

    return partial(DataLoader, _Files(source), BATCH, shuffle=True, num_workers=workers)


def _webdataset(source, folder, workers):
    import webdataset
    from torch.utils.data import DataLoader

    shards, paths = Path(folder, "webdataset"), files_in(source)
    if not shards.exists():
        shards.mkdir()
        for number in range(20):
            with tarfile.open(shards / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
                for path in paths[number::20]:
                    archive.add(path, f"{label_of(path)}_{path.name}")
    read_through(shards)
    data = webdataset.WebDataset(list(map(str, files_in(shards))), shardshuffle=20).shuffle(1000)
    data = data.map(lambda each: _sample(each["jpg"], each["__key__"].partition("_")[0]))
    return partial(DataLoader, data, BATCH, num_workers=workers)


def _litdata(source, folder, workers):
    import litdata
    from litdata.streaming import Cache

    place = Path(folder, "litdata")
    if not (place / "index.json").exists():
        cache = Cache(str(place), chunk_bytes="64MB")
        for number, path in enumerate(files_in(source)):
            cache[number] = path.read_bytes(), label_of(path)
        cache.done()
        cache.merge()
    read_through(place)

    def epoch():
        data = litdata.StreamingDataset(str(place), shuffle=True, transform=lambda item: _sample(*item))
        return litdata.StreamingDataLoader(data, batch_size=BATCH, num_workers=workers)

    return epoch


OWN = {"zarrloader": _ours, "decoding alone": _decoding_alone}
PEERS = {"DataLoader over the files": _data_loader, "WebDataset": _webdataset, "LitData": _litdata}

TARGETS = {"decoding alone": 0.9, "DataLoader over the files": 1.7}


class Reader:
    def __init__(self, name, source, folder, options):
        self._epoch = (OWN | PEERS)[name](source, folder, **options)

    def run(self):
        batches = self._epoch()
        with closing(batches) if hasattr(batches, "close") else ExitStack():
            # Readers fill their buffers at first, which would weigh more in a few seconds than it does in an epoch.
            rate_for_a_while(ongoing := iter(batches), START_SECONDS)
            return rate_for_a_while(ongoing, TIMED_SECONDS)


def _in_pure_python(sample, rng):
    total = 0
    for token in sample["tokens"].tolist() * 8:
        total = (total * 31 + token) % 65_521
    return {"label": total}


def transforming(path, processes):
    import zarrloader as zl

    options = {"manifest": "all", "sample_transform": _in_pure_python, "processes": processes}
    if not processes:
        options["threads"] = 1  # more would only contend for the GIL
    with zl.open(path).loader("all", 256, **options) as loader:
        rate_for_a_while(loader, 2)  # both processes have started then
        return rate_for_a_while(loader)[0]


def _reading(source, folder, repeats, report):
    from zarrloader.order.shuffle_score import mixing_score

    settings = [(name, {}) for name in OWN] + [(name, {"workers": n}) for name in PEERS for n in (CORES, CORES + 1)]
    with ExitStack() as stack:
        readers = [
            stack.enter_context(
                closing(Child(Reader, name, source, folder, options, environment=".venv-peers" if options else None))
            )
            for name, options in settings
        ]
        runs = list(zip(*([reader.call("run") for reader in readers] for _ in range(2 * repeats - 1))))
    sizes = np.bincount([label_of(path) for path in files_in(source)])
    best = {}
    for (name, _), own in zip(settings, runs):
        mixing = "" if name == "decoding alone" else f"{mixing_score([np.array(own[0][1])], sizes, BATCH):.2f}"
        best[name] = max(best.get(name, (0, "")), (median(rate for rate, _ in own), mixing))
    rows = [[name, f"{rate:,.0f}", mixing] for name, (rate, mixing) in best.items()]
    report.section("A shuffled epoch of photos", table(["Reader", "Images/s", "Mixing"], rows))
    ours = best.pop("zarrloader")[0]
    for name, (rate, _) in best.items():
        report.target(f"photos against {name}", ours / rate, least=TARGETS.get(name, 1))


def run(work, repeats, report):
    import zarrloader as zl  # the peers' environment imports this module, and lacks zarrloader
    from benchmarks.data import raw, store

    source = raw(work, "photos")
    read_through(source)
    shutil.rmtree(work / "photos/store.zarr", ignore_errors=True)  # or the ingest would only return it
    seconds = timed(lambda: zl.ingest(source, work / "photos/store.zarr"))
    repo = store(work, "photos")
    first = next(iter(repo.loader("all", 1, manifest="all", shuffle=False, image_size=SIZE)))["image"][0]
    np.testing.assert_array_equal(first, decode((source / "tint00/0.jpg").read_bytes()))
    sizes = [f"{size_of(each) / MB:,.0f}" for each in (source, repo.path)]
    report.section("Ingest of photos", table(["Files MB", "Store MB", "Seconds"], [[*sizes, f"{seconds:.1f}"]]))
    report.target("store of photos against the files' size", size_of(repo.path) / size_of(source), most=1.02)
    read_through(repo.path)
    _reading(source, work / "photos", repeats, report)

    tokens = store(work, "tokens").path
    alone, both = map(
        median, zip(*([in_child(transforming, tokens, count) for count in (0, 2)] for _ in range(repeats)))
    )
    report.section(
        "A transform in pure Python", table(["processes", "Rows/s"], [[0, f"{alone:,.0f}"], [2, f"{both:,.0f}"]])
    )
    report.target("a transform in pure Python with two processes against none", both / alone, least=1.7)
