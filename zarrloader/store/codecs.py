"""Chunks to bytes and back, and the choice of a compressor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numcodecs import VLenUTF8, blosc

from zarrloader.arrays import TEXT, Array, as_bytes, text_array

# Blosc's own threads write a chunk's parts in any order, which would change digests from run to run.
blosc.use_threads = False

_LEVELS = {"lz4": 1, "lz4hc": 1, "zstd": 3}
_MISSING = "\0"  # Zarr strings have no null, and no source format can hold this text


@dataclass(frozen=True)
class Codec:
    name: str  # none, lz4, lz4hc or zstd
    shuffle: bool = False

    @property
    def compresses(self) -> bool:
        return self.name != "none"

    def encode(self, raw: Any, itemsize: int) -> Any:
        if not self.compresses:
            return raw
        return blosc.compress(raw, self.name.encode(), _LEVELS[self.name], int(self.shuffle), 0, itemsize)

    def zarr(self, itemsize: int) -> list[dict[str, Any]]:
        if not self.compresses:
            return []
        settings = {
            "cname": self.name,
            "clevel": _LEVELS[self.name],
            "shuffle": "shuffle" if self.shuffle else "noshuffle",
            "typesize": itemsize,
            "blocksize": 0,
        }
        return [{"name": "blosc", "configuration": settings}]


NONE = Codec("none")
LZ4 = Codec("lz4", True)
decompress = blosc.decompress


def encode_text(values: Array) -> bytes:
    return bytes(VLenUTF8().encode(text_array([_MISSING if v is None else v for v in values.tolist()])))


def decode_text(raw: Any) -> Array:
    values = VLenUTF8().decode(raw)
    values[values == text_array([_MISSING])] = None
    return values


def choose_codec(wanted: str, chunks: list[Array], source_ratio: float = 1.0) -> tuple[Codec, float]:
    """Pick a codec for data like ``chunks``, and return it with the stored share of the raw size.

    ``wanted`` is a codec's name, "auto", or "fast" for "auto" without Zstandard.
    Decoding speed comes first. ``source_ratio`` is the share of the raw size that the sources take.
    """
    if wanted == "none":
        return NONE, 1.0
    if not chunks or chunks[0].dtype == TEXT:
        return Codec("zstd" if wanted == "zstd" else "lz4"), 0.5
    itemsize = chunks[0].dtype.itemsize
    raws = [as_bytes(chunk) for chunk in chunks]
    total = max(1, sum(map(len, raws)))

    def best(name: str) -> tuple[Codec, float]:
        codecs = [Codec(name, True), Codec(name, False)]
        shares = [sum(len(codec.encode(raw, itemsize)) for raw in raws) / total for codec in codecs]
        return min(zip(codecs, shares), key=lambda pair: pair[1])

    if wanted in _LEVELS:
        return best(wanted)
    lz4, near = best("lz4"), 1.15 * source_ratio
    if lz4[1] > 0.9:
        lz4 = NONE, 1.0
    # Decoding LZ4 takes about 40% off a loader's rate. A small saving is worth that only to not outgrow the sources.
    fast = lz4 if lz4[1] <= 0.75 or 1.05 * source_ratio < 1 else (NONE, 1.0)
    if wanted == "fast":
        return fast
    small = best("zstd")
    # Halving what is already a sliver saves few bytes and still costs the slower decoder.
    halves = small[1] <= lz4[1] / 2 and lz4[1] > 0.1
    only_near = source_ratio < 1 and fast[1] > max(near, 0.1) and small[1] <= max(near, 0.8 * fast[1])
    return small if halves or only_near else fast
