"""Chunks to bytes and back, and the choice of a compressor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numcodecs import VLenUTF8, blosc

from zarrloader.arrays import TEXT, Array, as_bytes, text_array
from zarrloader.store.raw_planes import with_raw_planes

# Blosc's own threads write a chunk's parts in any order, which would change digests from run to run.
blosc.use_threads = False

_LEVELS = {"lz4": 1, "lz4hc": 1, "zstd": 3}
UNSHUFFLED, BY_BYTE, BY_BIT = range(3)
_SHUFFLE_NAMES = ("noshuffle", "shuffle", "bitshuffle")
_MISSING = "\0"  # Zarr strings have no null, and no source format can hold this text


@dataclass(frozen=True)
class Codec:
    name: str  # none, lz4, lz4hc or zstd
    #: Blosc's number for it. Formats 1 and 2 have only the first two, as booleans.
    shuffle: int = UNSHUFFLED

    @property
    def compresses(self) -> bool:
        return self.name != "none"

    def encode(self, raw: Any, itemsize: int) -> Any:
        if not self.compresses:
            return raw
        packed = self.smallest(raw, itemsize)
        return with_raw_planes(packed, raw) if self == LZ4 else packed

    def smallest(self, raw: Any, itemsize: int) -> bytes:
        """As Blosc itself encodes it."""
        return blosc.compress(raw, self.name.encode(), _LEVELS[self.name], int(self.shuffle), 0, itemsize)

    def zarr(self, itemsize: int) -> list[dict[str, Any]]:
        if not self.compresses:
            return []
        settings = {
            "cname": self.name,
            "clevel": _LEVELS[self.name],
            "shuffle": _SHUFFLE_NAMES[self.shuffle],
            "typesize": itemsize,
            "blocksize": 0,
        }
        return [{"name": "blosc", "configuration": settings}]


NONE = Codec("none")
LZ4 = Codec("lz4", BY_BYTE)
decompress = blosc.decompress


def encode_text(values: Array) -> bytes:
    return bytes(VLenUTF8().encode(text_array([_MISSING if v is None else v for v in values.ravel().tolist()])))


def decode_text(raw: Any) -> Array:
    values = VLenUTF8().decode(raw)
    values[values == text_array([_MISSING])] = None
    return values


class CodecTrial(NamedTuple):
    codec: Codec
    #: The stored share of the raw size.
    share: float


_UNCOMPRESSED = CodecTrial(NONE, 1.0)
#: A guess, since text is not tried.
_TEXT_SHARE = 0.5
#: Decoding LZ4 takes about 40% off a loader's rate, so it has to save a quarter. A tenth is enough where
#: the store would otherwise outgrow its sources by more than 5%.
_GOOD_LZ4_SHARE, _BEARABLE_LZ4_SHARE, _BEARABLE_GROWTH = 0.75, 0.9, 1.05
#: Zstandard decodes several times slower still. It has to halve LZ4's size, or else to be the only way
#: to stay near the size of compressed sources, or to save a fifth where nothing does.
_NEAR_SOURCES, _GOOD_ZSTD_SHARE, _BEARABLE_ZSTD_SHARE = 1.15, 0.5, 0.8
#: Shrinking what is already this small saves few bytes.
_SLIVER = 0.1


def choose_codec(wanted: str, chunks: list[Array], source_share: float = 1.0) -> CodecTrial:
    """Pick a codec for data like ``chunks``. Decoding speed comes first.

    ``wanted`` is a codec's name, "auto", or "fast" for "auto" without Zstandard.
    ``source_share`` is the share of the raw size that the sources take.
    """
    if wanted == "none":
        return _UNCOMPRESSED
    if not chunks or chunks[0].dtype == TEXT:
        return CodecTrial(Codec("zstd" if wanted == "zstd" else "lz4"), _TEXT_SHARE)
    if wanted in _LEVELS:
        return _best_trial(wanted, chunks)

    lz4 = _best_trial("lz4", chunks)
    if lz4.share > _BEARABLE_LZ4_SHARE:
        lz4 = _UNCOMPRESSED
    would_outgrow_sources = _BEARABLE_GROWTH * source_share < 1
    fast = lz4 if lz4.share <= _GOOD_LZ4_SHARE or would_outgrow_sources else _UNCOMPRESSED
    if wanted == "fast":
        return fast

    zstd = _best_trial("zstd", chunks)
    if lz4.share > _SLIVER and zstd.share <= _GOOD_ZSTD_SHARE * lz4.share:
        return zstd
    near_sources = _NEAR_SOURCES * source_share
    fast_is_too_large = source_share < 1 and fast.share > max(near_sources, _SLIVER)
    if fast_is_too_large and zstd.share <= max(near_sources, _BEARABLE_ZSTD_SHARE * fast.share):
        return zstd
    return fast


def _best_trial(name: str, chunks: list[Array]) -> CodecTrial:
    """With or without shuffling the values' bytes."""
    trials = [_trial(Codec(name, shuffle), chunks) for shuffle in (BY_BYTE, UNSHUFFLED)]
    return min(trials, key=lambda trial: trial.share)


def _trial(codec: Codec, chunks: list[Array]) -> CodecTrial:
    stored = sum(len(codec.smallest(as_bytes(chunk), chunk.itemsize)) for chunk in chunks)
    return CodecTrial(codec, stored / max(1, sum(chunk.nbytes for chunk in chunks)))


def choose_tile_codec(wanted: str, tiles: list[Array], source_share: float = 1.0) -> CodecTrial:
    """A patch decodes hundreds of tiles, so they get what the kernel decodes itself, unless that is far larger."""
    best = choose_codec("fast" if wanted == "auto" else wanted, tiles, source_share)
    if best.codec.name != "lz4":
        return best
    shuffled = _trial(LZ4, tiles)
    return shuffled if shuffled.share <= max(_SLIVER, best.share / _GOOD_LZ4_SHARE) else best


def for_sparse_values(fast: Codec, chunks: list[Array]) -> Codec:
    """What to use in place of LZ4 for the values or the indices of a sparse field."""
    # As in a stored chunk, the bits must fill whole bytes, or Blosc would not shuffle them.
    chunks = [chunk[: len(chunk) // 8 * 8] for chunk in chunks if len(chunk) >= 8]
    # LZ4's slower encoder makes them up to a third smaller, and no slower to decode.
    usual = _trial(replace(fast, name="lz4hc"), chunks)
    # Shuffling bits stores counts only as wide as each chunk needs, since the higher bits become rows of zeros.
    # The lowest bits stay raw, so there is little left for LZ4 to decode.
    narrow = _trial(Codec("lz4hc", BY_BIT), chunks)
    return narrow.codec if narrow.share < usual.share else usual.codec
