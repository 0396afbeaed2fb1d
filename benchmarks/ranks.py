"""How much one of 8 ranks reads, against the bytes of its own rows."""

import shutil

import numpy as np

import zarrloader as zl
from benchmarks.measure import bytes_read, in_child, size_of, table

RANKS, DOCUMENTS, MEAN_TOKENS = 8, 400_000, 500
WAYS = {
    "one store": (1, {}),
    "group_by_length": (1, {"group_by_length": True}),
    "a mix of two": (2, {}),
    "a mix of two, with group_by_length and max_tokens": (2, {"group_by_length": True, "max_tokens": 65_536}),
}


def _write(path, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 2 * MEAN_TOKENS, DOCUMENTS)
    tokens = np.split(rng.integers(0, 50_000, lengths.sum(), np.int32), np.cumsum(lengths)[:-1])
    zl.write({"tokens": tokens}, path, overwrite=True)


def read_by_a_rank(paths, options):
    """The bytes, and the share of its batches that is padding."""
    loaders = {path: zl.open(path).loader(rank=3, world_size=RANKS, **options) for path in paths}
    before = bytes_read()
    with zl.mix(loaders) if len(paths) > 1 else loaders[paths[0]] as loader:
        sizes = [(batch["tokens"].size, batch["tokens_length"].sum()) for batch in loader]
    padded, real = np.sum(sizes, axis=0)
    return bytes_read() - before, 1 - real / padded


def run(work, repeats, report):
    paths, rows = [work / "ranks-a.zarr", work / "ranks-b.zarr"], []
    for seed, path in enumerate(paths):
        in_child(_write, path, seed)
    for way, (stores, options) in WAYS.items():
        read, padding = in_child(read_by_a_rank, paths[:stores], options)
        ratio = read / (sum(map(size_of, paths[:stores])) / RANKS)
        rows.append([way, f"{ratio:.2f}", f"{padding:.1%}"])
        report.target(f"{way}: what one of {RANKS} ranks reads, against its own bytes", ratio, most=1.3)
    report.section("What a rank reads", table(["An epoch of", "Read / own bytes", "Padding"], rows))
    for path in paths:
        shutil.rmtree(path)
