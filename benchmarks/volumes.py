"""Patches of 96 cubed of scans and their masks, against Blosc2, tensorstore and TorchIO, and whole tiled samples."""

import multiprocessing
import os
import shutil
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks.measure import MB, Child, back_memory, in_child, own_memory, read_through, size_of, table, timed

SIZE, BATCH, LIMIT_SECONDS, CORES = 96, 4, 2, len(os.sched_getaffinity(0))
FIELDS = ("image", "mask")
PATCH_BYTES = SIZE**3 * 3  # of int16 and uint8


def _rate(patches):
    """Of an endless iterator that gives how many patches it has just read."""
    count, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < LIMIT_SECONDS:
        count += next(patches)
    return count / seconds


def _loader(repo, share=0.0, **options):
    import zarrloader as zl

    patches = zl.Patches((SIZE,) * 3, prefer={"mask": share} if share else None)
    return repo.loader("train", BATCH, patch=patches, fields=FIELDS, **options)


class Ours:
    def __init__(self, path, share):
        import zarrloader as zl

        self._repo, self._share = zl.open(path), share

    def run(self):
        """Whole epochs, start-up included."""
        with _loader(self._repo, self._share) as loader:
            return _rate(sum(len(batch["image"]) for batch in loader) for _ in iter(int, 1)), own_memory()


def _places(shapes, seed):
    rng = np.random.default_rng(seed)
    while True:
        row = rng.integers(len(shapes))
        starts = rng.integers(np.array(shapes[row]) - SIZE + 1).tolist()
        yield row, tuple(slice(start, start + SIZE) for start in starts)


def _scans(folder):
    """The image and the mask of each training case."""
    import nibabel

    for path in sorted(Path(folder).glob("labelsTr/*.nii.gz")):
        pair = (nibabel.load(each) for each in (path.parents[1] / "imagesTr" / path.name, path))
        yield [np.ascontiguousarray(each.dataobj) for each in pair]


class Peer:
    """Makes a copy of the scans under each of its settings, and keeps to the fastest."""

    def __init__(self, sources, folder):
        rates = {}
        for setting in self.settings:
            own = Path(folder, "-".join(map(str, setting)))
            if not (own / "done").exists():
                own.mkdir(parents=True, exist_ok=True)
                for row, pair in enumerate(_scans(sources)):
                    for name, values in zip(FIELDS, pair):
                        self.write(values, own / f"{name}{row}", setting)
                (own / "done").touch()
            read_through(own)
            self.folder, self.rows = own, len(list(own.glob("image*")))
            rates[own, setting] = self.run()[0]
        self.folder, self.setting = max(rates, key=rates.get)

    def described(self):
        return self.setting, size_of(self.folder)


def _blosc2_rate(folder, rows, seed):
    import blosc2

    def opened(path):
        return blosc2.open(str(path), mode="r", mmap_mode="r", dparams={"nthreads": 1})

    blosc2.set_nthreads(1)
    pairs = [[opened(folder / f"{name}{row}.b2nd") for name in FIELDS] for row in range(rows)]
    places = _places([image.shape for image, _ in pairs], seed)
    # While the trainer has one batch, a worker fills the other.
    batches = [np.zeros((2 * BATCH, *[SIZE] * 3), each.dtype) for each in pairs[0]]

    def patches():
        for number, (row, box) in enumerate(places):
            corners = tuple(each.start for each in box), tuple(each.stop for each in box)
            for stored, batch in zip(pairs[row], batches):
                stored.get_slice_numpy(batch[number % len(batch)], corners)
            yield 1

    return _rate(patches())


class Blosc2(Peer):
    """Mapped files and a process for each core, as nnU-Net has them. Each decodes straight into batches."""

    settings = (32, 32, 32), (16, 16, 32), (16, 16, 16)

    def write(self, values, path, blocks):
        import blosc2

        codec = blosc2.CParams(codec=blosc2.Codec.LZ4, clevel=5)
        blosc2.asarray(values, urlpath=f"{path}.b2nd", mode="w", chunks=(128,) * 3, blocks=blocks, cparams=codec)

    def run(self):
        with multiprocessing.get_context("spawn").Pool(CORES) as pool:
            rates = pool.starmap(_blosc2_rate, [(self.folder, self.rows, seed) for seed in range(CORES)], 1)
        return sum(rates), None


class Tensorstore(Peer):
    """Sharded Zarr in LZ4, with 16 patches under way."""

    settings = (32, 32, 32), (32, 32, 64), (64, 64, 64)

    def write(self, values, path, chunk):
        import tensorstore

        blosc = {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 1, "shuffle": "shuffle"}}
        shards = {"name": "sharding_indexed", "configuration": {"chunk_shape": chunk, "codecs": ["bytes", blosc]}}
        grid = {"name": "regular", "configuration": {"chunk_shape": [320] * 3}}
        spec = {"driver": "zarr3", "kvstore": f"file://{path}", "metadata": {"chunk_grid": grid, "codecs": [shards]}}
        made = tensorstore.open(spec, create=True, delete_existing=True, dtype=values.dtype, shape=values.shape)
        made.result().write(values).result()

    def run(self):
        import tensorstore

        # The cache keeps the shards' indexes, and is as large as zarrloader's memory.
        shared = tensorstore.Context({"cache_pool": {"total_bytes_limit": 256 * MB}})

        def opened(path):
            spec = {"driver": "zarr3", "kvstore": f"file://{path}", "recheck_cached_data": False}
            return tensorstore.open(spec, context=shared).result()

        pairs = [[opened(self.folder / f"{name}{row}") for name in FIELDS] for row in range(self.rows)]

        def patches():
            under_way = []
            for row, box in _places([image.shape for image, _ in pairs], 0):
                under_way.append([each[box].read() for each in pairs[row]])
                if len(under_way) > 16:
                    yield len([future.result() for future in under_way.pop(0)]) // len(FIELDS)

        return _rate(patches()), own_memory()


class TorchIO(Peer):
    """Its queue over uncompressed NIfTI, with 27 patches of each volume that it loads. The setting is its workers."""

    settings = (0,), (CORES,)

    def write(self, values, path, _):
        import nibabel

        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), f"{path}.nii")

    def run(self):
        import torchio

        kinds = dict(zip(FIELDS, (torchio.ScalarImage, torchio.LabelMap)))
        subjects = [
            torchio.Subject({name: kind(self.folder / f"{name}{row}.nii") for name, kind in kinds.items()})
            for row in range(self.rows)
        ]
        sampler, workers = torchio.UniformSampler(SIZE), int(self.folder.name)
        queue = torchio.Queue(torchio.SubjectsDataset(subjects), 108, 27, sampler, num_workers=workers)
        batches = iter(torchio.SubjectsLoader(queue, batch_size=BATCH))
        return _rate(sum(len(next(batches)["image"]["data"]) for _ in range(27)) for _ in iter(int, 1)), own_memory()


def _against_peers(work, repo, sources, repeats, report):
    ours = {"zarrloader": 0.0, "zarrloader, a third on the organ": 0.33}
    peers = {"Blosc2": (Blosc2, 1.5), "tensorstore": (Tensorstore, 3), "TorchIO": (TorchIO, 10)}
    with ExitStack() as stack:
        readers = {name: Child(Ours, repo.path, share) for name, share in ours.items()}
        for name, (peer, _) in peers.items():
            readers[name] = Child(peer, sources, work / "volumes" / name, environment=".venv-peers")
        for reader in readers.values():
            stack.enter_context(closing(reader))
        read_through(repo.path)
        turns = [[(back_memory(1 << 30), each.call("run"))[1] for each in readers.values()] for _ in range(repeats)]
        settings = {name: " × ".join(map(str, readers[name].call("described")[0])) for name in peers}
    runs = dict(zip(readers, zip(*turns)))
    rates = {name: median(rate for rate, _ in own) for name, own in runs.items()}
    peaks = {name: f"{peak / MB:,.0f}" if (peak := own[-1][1]) else "" for name, own in runs.items()}
    rows = [[name, settings.get(name, ""), f"{rates[name]:,.0f}", peaks[name]] for name in runs]
    report.section("Patches of volumes", table(["Reader", "Best setting", "Patches/s", "Peak MB"], rows))
    for name, (_, least) in peers.items():
        report.target(f"patches against {name}", rates["zarrloader"] / rates[name], least=least)


def _decoded_bytes(repo):
    """For each byte of an epoch's patches, counted where the kernel is called."""
    from zarrloader import kernel

    decoded, run = [], kernel.run

    def counting(jobs, crew):
        decoded.extend(len(job.chunks) * job.encoding.chunk_bytes for job in jobs)
        return run(jobs, crew)

    with patch.object(kernel, "run", counting), _loader(repo, 0.33) as loader:
        patches = sum(len(batch["image"]) for batch in loader)
    return sum(decoded) / patches / PATCH_BYTES


def _from_a_bucket(work, report):
    import zarrloader as zl
    from benchmarks.bucket_server import BucketServer

    server, rows = BucketServer(work), []
    os.environ["STORAGE_EMULATOR_HOST"] = server.url
    for latency in (0, 0.03):
        server.restart_count(latency)
        with _loader(zl.open("gs://volumes/store.zarr"), 0.33) as loader:
            start, patches = time.perf_counter(), sum(len(batch["image"]) for batch in loader)
            seconds = time.perf_counter() - start
        sent = server.restart_count()
        rows.append([f"{latency * 1000:.0f} ms", f"{patches / seconds:,.0f}", f"{len(sent) / patches:.1f}"])
    server.close()
    report.section("Patches from a bucket", table(["Added latency", "Patches/s", "Requests for a patch"], rows))
    report.target("patches: bytes fetched against their bytes", sum(sent) / patches / PATCH_BYTES, most=2)


def _whole_epoch_seconds(path):
    import zarrloader as zl

    with zl.open(path).loader("all", 1, fields="image", ragged="list") as loader:
        return min(timed(lambda: sum(1 for _ in loader)) for _ in range(3))


def _whole_samples(work, repo, repeats, report):
    import zarrloader as zl

    rows, scans = [], [repo[row]["image"] for row in range(24)]
    cases = {"of many shapes": scans, "of one shape": np.stack([scan[:230, :230, :100] for scan in scans] * 2)}
    for title, values in cases.items():
        tiled, untiled = work / "volumes/tiled.zarr", work / "volumes/untiled.zarr"
        zl.write({"image": values}, tiled, overwrite=True, force=True)
        with patch("zarrloader.store.tiles.LEAST_SAMPLE_BYTES", 1 << 60):
            zl.write({"image": values}, untiled, overwrite=True, force=True)
        turns = [[in_child(_whole_epoch_seconds, path) for path in (tiled, untiled)] for _ in range(repeats)]
        seconds, size = list(map(median, zip(*turns))), sum(each.nbytes for each in values)
        sizes = (f"{size_of(path) / size:.2f}" for path in (tiled, untiled))
        rows.append([title, *(f"{size / each / MB:,.0f}" for each in seconds), *sizes])
        report.target(f"whole samples {title}: tiled against untiled", seconds[1] / seconds[0], least=0.8)
        shutil.rmtree(tiled), shutil.rmtree(untiled)
    head = ["Samples", "Tiled MB/s", "Untiled MB/s", "Tiled size", "Untiled size"]
    report.section("Whole samples", table(head, rows))


def run(work, repeats, report):
    from benchmarks.data import raw, store  # the peers' environment imports this module, and lacks zarrloader
    from zarrloader.order.shuffle_score import mixing_score

    repo = store(work, "volumes")
    _against_peers(work, repo, raw(work, "volumes"), repeats, report)
    report.target("patches: bytes decoded against their bytes", _decoded_bytes(repo), most=2)
    rows = np.concatenate(list(_loader(repo).sampler))
    report.target("patches: mixing score over rows", mixing_score([rows], np.bincount(rows), BATCH), most=1.1)
    _from_a_bucket(work, report)
    _whole_samples(work, repo, repeats, report)
