"""Documents of different lengths: flat batches against the peers, and what grouping by length does."""

import os
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measure import files_in, in_child, read_through, table, timed

BATCH = 256
#: A peer's epoch is cut off this long after its first batch.
LIMIT_SECONDS = 4


def rate_for_a_while(batches, seconds=LIMIT_SECONDS):
    """Rows a second without the start, and the labels that came."""
    batches = iter(batches)
    next(batches)
    labels, start = [], time.perf_counter()
    for batch in batches:
        labels.append(np.array(batch["label"]))
        if time.perf_counter() > start + seconds:
            break
    return sum(map(len, labels)) / (time.perf_counter() - start), np.concatenate(labels).tolist()


def ours(path):
    """Whole epochs of a new loader, start-up included. Its later epochs may come from rows that it has kept."""
    import zarrloader as zl

    repo, runs = zl.open(path), {}
    ways = {
        "flat": {"ragged": "flat"},
        "padded": {},
        "padded, by length": {"group_by_length": True},
        "by length, 65,536 tokens": {"group_by_length": True, "max_tokens": 65_536, "batch_size": 1024},
    }
    for name, options in ways.items():

        def epoch(options=options):
            with repo.loader("all", **{"batch_size": BATCH, "manifest": "all"} | options) as loader:
                yield from loader

        facts = [(each["label"].tolist(), each["tokens"].size, each.get("tokens_length")) for each in epoch()]
        labels, sizes, lengths = zip(*facts)
        padding = 0 if lengths[0] is None else 1 - np.concatenate(lengths).sum() / sum(sizes)
        seconds = median(timed(lambda: sum(1 for _ in epoch())) for _ in range(3))
        runs[name] = len(repo) / seconds, np.concatenate(labels).tolist(), float(padding)
    return runs


def datasets_epochs(source, folder):
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder)}
    import datasets
    from pyarrow import parquet

    datasets.disable_progress_bars()
    if not Path(folder, "saved").exists():
        datasets.Dataset(parquet.read_table(files_in(source))).save_to_disk(Path(folder, "saved"))
    read_through(folder)
    whole = datasets.load_from_disk(Path(folder, "saved"))

    def flat(batches):
        for batch in batches:
            documents = batch["tokens"].combine_chunks()
            values, offsets = documents.flatten().to_numpy(), documents.offsets.to_numpy()
            yield {"tokens": values, "offsets": offsets, "label": batch["label"].to_numpy()}

    streamed = whole.to_iterable_dataset(num_shards=256).with_format("arrow").shuffle(seed=0, buffer_size=10_000)
    ways = {
        "shuffle, NumPy format": whole.shuffle(seed=0).with_format("numpy", dtype=None).iter(BATCH),
        "shuffle, Arrow format": flat(whole.shuffle(seed=0).with_format("arrow").iter(BATCH)),
        "iterable with a buffer, Arrow format": flat(streamed.iter(BATCH)),
    }
    return {name: rate_for_a_while(batches) for name, batches in ways.items()}


def _end_to_end(items):
    """Each item is its label and then its tokens, which LitData reads faster than two values."""
    offsets = np.cumsum([0, *(len(item) - 1 for item in items)])
    return {
        "tokens": np.concatenate([item[1:] for item in items]),
        "offsets": offsets,
        "label": [each[0] for each in items],
    }


def litdata_epochs(source, folder):
    import litdata
    from litdata.streaming import Cache
    from pyarrow import parquet

    if not Path(folder, "index.json").exists():
        cache, number = Cache(str(folder), chunk_bytes="64MB"), 0
        for path in files_in(source):
            part = parquet.read_table(path)
            for label, document in zip(part["label"].to_pylist(), part["tokens"].to_numpy()):
                cache[number] = np.insert(document, 0, label)
                number += 1
        cache.done()
        cache.merge()
    read_through(folder)

    def epoch(workers):
        data = litdata.StreamingDataset(str(folder), shuffle=True)
        return litdata.StreamingDataLoader(data, batch_size=BATCH, num_workers=workers, collate_fn=_end_to_end)

    return {f"{workers} workers": rate_for_a_while(epoch(workers)) for workers in (0, 2)}


def run(work, repeats, report):
    from benchmarks.data import raw, store  # the peers' environment imports this module, and lacks zarrloader
    from zarrloader.order.shuffle_score import POOR_MIXING, mixing_score

    source, repo = raw(work, "tokens"), store(work, "tokens")
    read_through(repo.path)
    own = in_child(ours, repo.path)
    peers = {"datasets": datasets_epochs, "LitData": litdata_epochs}
    theirs = {
        peer: in_child(epochs, source, work / "tokens" / peer, environment=".venv-peers")
        for peer, epochs in peers.items()
    }
    sizes = np.bincount(own["flat"][1])

    def mixing(labels):
        return mixing_score([np.array(labels)], sizes, BATCH)

    rows = [
        [f"zarrloader: {way}", f"{rate:,.0f}", f"{mixing(labels):.2f}", f"{padding:.1%}"]
        for way, (rate, labels, padding) in own.items()
    ]
    for peer, ways in theirs.items():
        rows += [
            [f"{peer}: {way}", f"{rate:,.0f}", f"{mixing(labels):.2f}", ""] for way, (rate, labels) in ways.items()
        ]
    report.section("A shuffled epoch of tokens", table(["Reader", "Rows/s", "Mixing", "Padding"], rows))

    flat, (_, labels, padding) = own["flat"][0], own["padded, by length"]
    best = {peer: max(rate for rate, _ in ways.values()) for peer, ways in theirs.items()}
    mixed = max(rate for rate, labels in theirs["datasets"].values() if mixing(labels) <= POOR_MIXING)
    report.target("flat tokens against datasets' fastest way", flat / best["datasets"], least=10)
    report.target("flat tokens against datasets' fastest way that mixes", flat / mixed, least=10)
    report.target("flat tokens against LitData", flat / best["LitData"], least=1)
    report.target("padding with group_by_length", padding, most=0.1)
    report.target("mixing with group_by_length", mixing(labels), most=1.15)
