"""What held a pass back, judged from its timings, and what would help."""

from __future__ import annotations

from typing import NamedTuple

from zarrloader import kernel
from zarrloader.loader.batch_spec import BatchSpec
from zarrloader.loader.supply import Supply
from zarrloader.machine import usable_cores
from zarrloader.timings import Timings

#: Threads that were busy for less than this share of the time were held back by something else.
_BUSY_SHARE = 0.5
_SHORTEST_SECONDS = 0.05


class Limit(NamedTuple):
    name: str
    advice: str


def find_limit(supply: Supply, spec: BatchSpec, timings: Timings, seconds: float) -> Limit:
    """For a consumer that does nothing."""
    spent = timings.seconds()
    remote = supply.split.store.storage.remote
    waited_for_storage = remote or timings.waited_for_disk
    thread_seconds = seconds * min(supply.threads, usable_cores())
    # From the page cache, reading is one more copy.
    decoding = spent["decoding"] + (0 if waited_for_storage else spent["reading"])
    shares = {
        _transform: spent["transforming"] / thread_seconds,
        _planning: spent["planning"] / seconds,
        _decoding: decoding / thread_seconds,
    }
    busiest = max(shares, key=shares.__getitem__)
    if seconds < _SHORTEST_SECONDS:
        return Limit("starting up", "The epoch is over too soon to tell more.")
    if shares[busiest] >= _BUSY_SHARE:
        return busiest(supply, spec)
    if waited_for_storage:
        return _bucket() if remote else _disk(supply)
    return Limit("handing over batches", "The loader's threads were mostly idle. A larger batch_size is faster.")


def _more_threads(supply: Supply) -> str:
    cores = usable_cores()
    return f"Try threads={cores}." if cores > supply.threads else "More cores would help."


def _transform(supply: Supply, spec: BatchSpec) -> Limit:
    advice = "Only the parts of it that release the GIL, such as NumPy's, run side by side, unless you pass processes."
    return Limit("the transform", f"{advice} {_more_threads(supply)}")


def _planning(supply: Supply, spec: BatchSpec) -> Limit:
    return Limit("planning", "The rows are so small or so few that putting them in order takes longer than reading.")


def _decoding(supply: Supply, spec: BatchSpec) -> Limit:
    if spec.decodes:
        return Limit("decoding images or sounds", _more_threads(supply))
    if spec.forms and spec.shaping.ragged != "flat":
        return Limit("joining rows of different sizes", 'ragged="flat" is faster, and group_by_length=True pads less.')
    if not kernel.COMPILED:
        return Limit("decoding in NumPy", kernel.MISSING)
    if not spec.sparse and any(field.layout == "sparse" for field in spec.fields):
        return Limit("making sparse rows dense", "Pass sparse=True, or let to_torch(device) make them dense there.")
    store = supply.split.store
    largest = max(spec.fields, key=store.row_bytes, default=None)
    codec = "none" if largest is None else store.specs(largest)[0].codec.name
    if codec == "none":
        return Limit("copying in memory", f"Nothing in the store holds it back. {_more_threads(supply)}")
    faster = "lz4" if codec == "zstd" else "none"
    return Limit(f"decompressing {codec}", f"A store ingested with --codec {faster} is faster. {_more_threads(supply)}")


def _bucket() -> Limit:
    return Limit("the bucket", "Run in the bucket's region, and open the repository with a cache_dir for later epochs.")


def _disk(supply: Supply) -> Limit:
    if supply.direct:
        return Limit("the disk", "Use a faster disk, fewer fields, or a store ingested with --codec zstd.")
    return Limit("the disk", "If the split fits the page cache, later epochs come from there and are faster.")
