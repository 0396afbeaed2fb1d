"""Every loader that is compared. This file runs in the peers' environments too, so it imports lazily.

A reader is prepared once from ``x.npy`` (or the CSR arrays of cells). It then offers several settings,
each a generator that opens the data once and then gives shuffled epochs without end. The fastest setting is measured.
"""

import math
from functools import cached_property, partial

import numpy as np

from benchmarks.measure import import_late_modules

#: What every reader may hold in memory: two of zarrloader's default windows.
BUDGET = 512 << 20


def again(epoch, *arguments):
    while True:
        yield epoch(*arguments)


class Reader:
    environment = ".venv"
    #: Where its files are, below the workload's folder.
    files = "x.npy"

    def __init__(self, folder, batch, dense=False):
        self.folder, self.batch, self.dense = folder, batch, dense
        self.path = str(folder / self.files)
        self.sparse = folder.name == "cells"
        if self.sparse:
            self.rows = len(np.load(folder / "indptr.npy")) - 1
            self.row_bytes = 8 * len(np.load(folder / "data.npy", mmap_mode="r")) // self.rows
        else:
            x = self.mapped()
            self.rows, self.row_bytes, self.shape, self.dtype = len(x), x[0].nbytes, x.shape, x.dtype
        self.rng = np.random.default_rng(0)

    def mapped(self):
        return np.load(self.folder / "x.npy", mmap_mode="r")

    def matrix(self):
        import scipy.sparse

        parts = tuple(np.load(self.folder / f"{name}.npy") for name in ("data", "indices", "indptr"))
        return scipy.sparse.csr_matrix(parts, (self.rows, 33_000))

    def shuffled(self, rows=None):
        """The row numbers of each batch."""
        order = self.rng.permutation(rows or self.rows)
        return (order[start : start + self.batch] for start in range(0, len(order), self.batch))

    def prepare(self):
        pass


class Zarrloader(Reader):
    files = "store.zarr"

    def settings(self):
        import scipy.sparse  # noqa: F401  (imports are not timed, for any reader)

        import zarrloader

        import_late_modules()
        self.open = zarrloader.open
        return {"defaults": self.epochs}

    def epochs(self):
        repo = self.open(self.path)
        field = next(iter(repo.fields))
        with repo.loader("all", self.batch, manifest="all", fields=[field], sparse=not self.dense) as loader:
            while True:
                yield (batch[field] for batch in loader)


class Uncompressed(Zarrloader):
    """For a like-for-like row beside peers whose best setting is no compression."""

    files = "uncompressed.zarr"

    def prepare(self):
        import zarrloader
        from benchmarks.data import OPTIONS

        name = self.folder.name
        repo = zarrloader.ingest(self.folder.parent / "raw" / name, self.path, codec="none", **OPTIONS.get(name, {}))
        repo.split({"all": 1}, name="all")

    def settings(self):
        return {"--codec none": super().settings()["defaults"]}


class InRam(Reader):
    @cached_property
    def x(self):
        return self.matrix() if self.sparse else np.array(self.mapped())

    def settings(self):
        return {"take": partial(again, self.epoch)}

    def epoch(self):
        for rows in self.shuffled():
            batch = self.x[rows] if self.sparse else self.x.take(rows, axis=0)
            yield batch.toarray() if self.dense else batch


class Memmap(Reader):
    def settings(self):
        return {"take": partial(self.epochs, False), "take, MADV_RANDOM": partial(self.epochs, True)}

    def epochs(self, random):
        import mmap

        mapped = self.mapped()
        if random:
            mapped._mmap.madvise(mmap.MADV_RANDOM)
        x = np.asarray(mapped)
        while True:
            yield (x.take(rows, axis=0) for rows in self.shuffled())


class ScDataset(Reader):
    environment = ".venv-peers"

    def settings(self):
        import scdataset

        def epochs(block, size):
            factor = max(1, size // (self.row_bytes * self.batch))
            strategy = scdataset.BlockShuffling(block_size=block)
            return again(
                iter, scdataset.scDataset(np.asarray(self.mapped()), strategy, self.batch, fetch_factor=factor)
            )

        blocks = {max(1, size // self.row_bytes) for size in (16 << 10, 256 << 10)}
        return {
            f"blocks of {b}, {s >> 20} MB a fetch": partial(epochs, b, s)
            for b in blocks
            for s in (8 << 20, BUDGET // 2)
        }


class H5py(Reader):
    environment, files = ".venv-peers", "h5py"

    def prepare(self):
        import h5py

        (self.folder / self.files).mkdir()
        with h5py.File(f"{self.path}/x.h5", "w") as file:
            file["x"] = self.mapped()

    def settings(self):
        import h5py

        def epochs():
            with h5py.File(f"{self.path}/x.h5") as file:
                x = file["x"]
                while True:
                    yield (x[np.sort(rows)] for rows in self.shuffled())

        return {"contiguous, sorted index": epochs}


class Tensorstore(Reader):
    """Random chunks are read a window ahead, and mixed in memory."""

    environment, files = ".venv-peers", "tensorstore.zarr"

    codecs = [{"name": "bytes"}]

    def spec(self):
        return {"driver": "zarr3", "kvstore": {"driver": "file", "path": self.path}}

    def prepare(self):
        import tensorstore as ts

        x, step = self.mapped(), max(1, (256 << 10) // self.row_bytes)
        sharding = {"chunk_shape": [step, *x.shape[1:]], "codecs": self.codecs}
        metadata = {
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [256 * step, *x.shape[1:]]}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        store = ts.open(self.spec() | {"metadata": metadata}, create=True, dtype=x.dtype, shape=x.shape).result()
        store.write(x).result()

    def settings(self):
        import tensorstore as ts

        def epochs(size, copy):
            return again(epoch, ts.open(self.spec()).result(), size, copy)

        def epoch(store, size, copy):
            step = store.chunk_layout.read_chunk.shape[0]
            starts = self.rng.permutation(np.arange(0, self.rows, step)).tolist()
            count = max(1, size // (step * self.row_bytes))

            def request(at):
                parts = [store[start : min(self.rows, start + step)] for start in starts[at : at + count]]
                with ts.Batch() as together:
                    return (
                        [p.read(batch=together) for p in parts] if copy else [ts.concat(parts, 0).read(batch=together)]
                    )

            ahead = request(0)
            for at in range(count, len(starts) + count, count):
                parts, ahead = [future.result() for future in ahead], request(at) if at < len(starts) else None
                window = np.concatenate(parts) if copy else parts[0]
                yield from (window.take(rows, axis=0) for rows in self.shuffled(len(window)))

        return {
            f"{size >> 20} MB windows{', joined by NumPy' * copy}": partial(epochs, size, copy)
            for size, copy in ((BUDGET // 2, False), (BUDGET // 3, True), (32 << 20, False))
        }


class TensorstoreLz4(Tensorstore):
    files = "tensorstore-lz4.zarr"
    codecs = [{"name": "bytes"}, {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 1}}, {"name": "crc32c"}]


class Annbatch(Reader):
    environment, files = ".venv-annbatch", "annbatch.zarr"
    options = {"compressors": None}

    def prepare(self):
        import annbatch
        import anndata
        import zarr

        zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
        data = anndata.AnnData(self.matrix() if self.sparse else np.array(self.mapped()).reshape(self.rows, -1))
        rows = 64 if self.sparse else max(1, (256 << 10) // self.row_bytes)
        annbatch.write_sharded(zarr.open_group(self.path, mode="w"), data, n_obs_per_chunk=rows, **self.options)

    def settings(self):
        import annbatch
        import anndata
        import zarr

        zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})

        def epochs(rows, size):
            x = zarr.open_group(self.path, mode="r")["X"]
            unit = self.batch // math.gcd(self.batch, rows)  # a preload must be whole batches
            chunks = max(1, size // (rows * self.row_bytes) // unit) * unit
            loader = annbatch.Loader(
                batch_size=self.batch,
                chunk_size=rows,
                preload_nchunks=chunks,
                shuffle=True,
                preload_to_gpu=False,
                to=None,
            )
            loader.add_dataset(anndata.io.sparse_dataset(x) if self.sparse else x)
            while True:
                yield (batch["X"].toarray() if self.dense else batch["X"] for batch in loader)

        step = 64 if self.sparse else max(1, (256 << 10) // self.row_bytes)
        choices = [(rows, size) for rows in (step, 2 * step) for size in (BUDGET // 2, 32 << 20)]
        return {f"chunks of {rows}, {size >> 20} MB preload": partial(epochs, rows, size) for rows, size in choices}


class AnnbatchLz4(Annbatch):
    files, options = "annbatch-lz4.zarr", {}


class TfData(Reader):
    """Records of raw bytes, which parse far faster than tf.train.Example."""

    environment, files = ".venv-peers", "tfrecords"

    def prepare(self):
        import tensorflow as tf

        (self.folder / self.files).mkdir()
        for number, part in enumerate(np.array_split(np.asarray(self.mapped()), 64)):
            with tf.io.TFRecordWriter(f"{self.path}/{number}.tfrecord") as writer:
                for row in part:
                    writer.write(row.tobytes())

    def settings(self):
        import tensorflow as tf

        def epoch(size):
            names = [f"{self.path}/{number}.tfrecord" for number in self.rng.permutation(64)]
            records = tf.data.Dataset.from_tensor_slices(names).interleave(
                lambda name: tf.data.TFRecordDataset(name, buffer_size=1 << 20), cycle_length=64, block_length=4
            )
            batches = records.shuffle(max(1, size // self.row_bytes)).batch(self.batch)
            return batches.map(lambda raw: tf.io.decode_raw(raw, self.dtype)).prefetch(4).as_numpy_iterator()

        return {
            f"64 files, {size >> 20} MB shuffle": partial(again, epoch, size) for size in (BUDGET * 3 // 4, 32 << 20)
        }


class LitData(Reader):
    """Through TokensLoader, its fast path for samples of one size."""

    environment, files = ".venv-peers", "litdata"

    def prepare(self):
        from litdata.streaming import Cache, TokensLoader

        cache = Cache(self.path, chunk_bytes="64MB", item_loader=TokensLoader())
        for number, part in enumerate(np.array_split(np.asarray(self.mapped()), 512)):
            cache[number] = part.reshape(-1)
        cache.done()
        cache.merge()

    def settings(self):
        import litdata

        def epochs(workers):
            items = litdata.TokensLoader(block_size=self.row_bytes // self.dtype.itemsize)
            data = litdata.StreamingDataset(self.path, shuffle=True, item_loader=items)
            loader = litdata.StreamingDataLoader(data, batch_size=self.batch, num_workers=workers, collate_fn=np.stack)
            return again(iter, loader)

        return {f"{workers} workers": partial(epochs, workers) for workers in (0, 2)}


READERS = {
    "zarrloader": Zarrloader,
    "zarrloader, uncompressed": Uncompressed,
    "array in RAM": InRam,
    "np.memmap": Memmap,
    "scDataset": ScDataset,
    "annbatch": Annbatch,
    "annbatch, LZ4": AnnbatchLz4,
    "tensorstore": Tensorstore,
    "tensorstore, LZ4": TensorstoreLz4,
    "tf.data": TfData,
    "h5py": H5py,
    "LitData": LitData,
}
