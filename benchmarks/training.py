"""What a training loop feels: waiting, ranks, tensors and resuming."""

import time
from statistics import median

import zarrloader as zl
from benchmarks import data
from benchmarks.measure import back_memory, bytes_read, read_through, timed

#: The consumer holds each batch for so many times as long as the loader needs for one.
SLOWER = 4


def _loader(repo, batch=256, **options):
    back_memory(1 << 30)
    return zl.open(repo.path).loader("all", batch, manifest="all", **options)


def drain(batches):
    for _ in batches:
        pass


def _hold_the_gil(until):
    while time.perf_counter() < until:
        pass


def waiting(repo, batch, **options):
    """The share of three epochs that is spent inside ``next``, after the first batch."""
    with _loader(repo, batch, **options) as loader:
        hold = SLOWER * timed(lambda: drain(loader)) / len(loader)
    with _loader(repo, batch, **options) as loader:
        waited, start, asked = 0.0, None, None
        for _ in range(3):
            for _ in loader:
                now = time.perf_counter()
                start, waited = start or now, waited + (now - asked if asked else 0)
                _hold_the_gil(now + hold)
                asked = time.perf_counter()
        return waited / (time.perf_counter() - start)


def reread_share(repo):
    """What a 1% validation split reads in later epochs, against its first."""
    manifest = repo.split({"train": 0.99, "val": 0.01}, name="small", replace=True)
    amounts = []
    with repo.loader("val", manifest=manifest) as loader:
        for _ in range(3):
            before = bytes_read()
            drain(loader)
            amounts.append(bytes_read() - before)
    return max(amounts[1:]) / amounts[0]


def read_by(repo, world, **options):
    before = bytes_read()
    for rank in range(world):
        with _loader(repo, rank=rank, world_size=world, **options) as loader:
            drain(loader)
    return bytes_read() - before


def first_batch(repo, consumed):
    with _loader(repo) as loader:
        loader.load_state_dict(loader.state_dict(consumed=int(consumed * len(loader))))
        batches = iter(loader)
        return timed(lambda: next(batches))


def run(work, repeats, report):
    for name, batch in data.BATCH.items():
        repo = data.store(work, name)
        read_through(repo.path)
        share = median(waiting(repo, batch, sparse=True) for _ in range(2 * repeats - 1))
        report.target(f"{name}: % of the time that a consumer which holds the GIL waits", 100 * share, most=3)
    repo = data.store(work, "records")
    alone = read_by(repo, 1)
    for world in (2, 4, 8):
        report.target(f"records: bytes read by {world} ranks against one", read_by(repo, world) / alone, most=1.1)
    in_order = read_by(repo, 4, shuffle=False) / alone
    report.target("records in store order: bytes read by 4 ranks against one", in_order, most=2)
    report.target("records: bytes that a 1% split reads again in a later epoch", reread_share(repo), most=0.01)

    def epoch(wrap):
        with _loader(repo) as loader:
            batches = wrap(loader)
            return timed(lambda: drain(batches))

    ratios = [epoch(lambda loader: loader) / epoch(lambda loader: loader.to_torch()) for _ in range(5 * repeats)]
    report.target("records: to_torch() against the NumPy loader", median(ratios), least=0.9)
    ratios = [first_batch(repo, 0.9) / first_batch(repo, 0) for _ in range(2 * repeats + 1)]
    report.target("records: first batch when resuming at 90% against a fresh one", median(ratios), most=2)
