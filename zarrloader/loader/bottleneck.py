"""Names what held a pass back, judging by its timings, and advises what would help. ``bench.py`` calls it."""

from __future__ import annotations

from typing import NamedTuple

from zarrloader import kernel
from zarrloader.batches.spec import BatchSpec
from zarrloader.machine import usable_cores
from zarrloader.reading.setup import ReadSetup
from zarrloader.timings import Timings

#: Threads that were busy for less than this share of the time were held back by something else.
_BUSY_SHARE = 0.5
_SHORTEST_SECONDS = 0.05


class Bottleneck(NamedTuple):
    """What limited a pass, as ``zarrloader bench`` prints it."""

    name: str
    advice: str


def find_bottleneck(setup: ReadSetup, spec: BatchSpec, timings: Timings, seconds: float) -> Bottleneck:
    """The likeliest limit of a pass that took ``seconds``, in which the consumer did nothing with the batches."""
    spent = timings.seconds()
    remote = setup.samples.store.storage.remote
    waited_for_storage = remote or timings.waited_for_disk
    thread_seconds = seconds * min(setup.threads, usable_cores())
    # From the page cache, reading is one more copy.
    decoding = spent["decoding"] + (0 if waited_for_storage else spent["reading"])
    shares = {
        _transform: spent["transforming"] / thread_seconds,
        _planning: spent["planning"] / seconds,
        _decoding: decoding / thread_seconds,
    }
    busiest = max(shares, key=shares.__getitem__)
    if seconds < _SHORTEST_SECONDS:
        return Bottleneck("starting up", "The epoch is over too soon to tell more.")
    if shares[busiest] >= _BUSY_SHARE:
        return busiest(setup, spec)
    if waited_for_storage:
        return _bucket() if remote else _disk(setup)
    return Bottleneck("handing over batches", "The loader's threads were mostly idle. A larger batch_size is faster.")


def _more_threads(setup: ReadSetup) -> str:
    cores = usable_cores()
    return f"Try threads={cores}." if cores > setup.threads else "More cores would help."


def _transform(setup: ReadSetup, spec: BatchSpec) -> Bottleneck:
    advice = "Only the parts of it that release the GIL, such as NumPy's, run side by side, unless you pass processes."
    return Bottleneck("the transform", f"{advice} {_more_threads(setup)}")


def _planning(setup: ReadSetup, spec: BatchSpec) -> Bottleneck:
    return Bottleneck(
        "planning", "The rows are so small or so few that putting them in order takes longer than reading."
    )


def _decoding(setup: ReadSetup, spec: BatchSpec) -> Bottleneck:
    if spec.decodes:
        return Bottleneck("decoding images or sounds", _more_threads(setup))
    if spec.forms and spec.shaping.ragged != "flat":
        return Bottleneck(
            "joining rows of different sizes", 'ragged="flat" is faster, and group_by_length=True pads less.'
        )
    if not kernel.COMPILED:
        return Bottleneck("decoding in NumPy", kernel.MISSING)
    if not spec.sparse and any(field.layout == "sparse" for field in spec.fields):
        return Bottleneck(
            "making sparse rows dense", "Pass sparse=True, or let to_torch(device) make them dense there."
        )
    store = setup.samples.store
    largest = max((column.field for column in setup.columns), key=store.row_bytes, default=None)
    codec = "none" if largest is None else store.specs(largest)[0].codec.name
    if codec == "none":
        return Bottleneck("copying in memory", f"Nothing in the store holds it back. {_more_threads(setup)}")
    faster = "lz4" if codec == "zstd" else "none"
    return Bottleneck(
        f"decompressing {codec}", f"A store ingested with --codec {faster} is faster. {_more_threads(setup)}"
    )


def _bucket() -> Bottleneck:
    return Bottleneck(
        "the bucket", "Run in the bucket's region, and open the repository with a cache_dir for later epochs."
    )


def _disk(setup: ReadSetup) -> Bottleneck:
    if setup.direct:
        return Bottleneck("the disk", "Use a faster disk, fewer fields, or a store ingested with --codec zstd.")
    return Bottleneck("the disk", "If the split fits the page cache, later epochs come from there and are faster.")
