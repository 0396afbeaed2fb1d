"""Compresses and decompresses chunks with Blosc, and chooses an array's codec by trying some on sample chunks."""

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
    #: How values are shuffled, as Blosc numbers it. Formats 1 and 2 have only the first two ways, as booleans.
    shuffle: int = UNSHUFFLED

    @property
    def compresses(self) -> bool:
        return self.name != "none"

    def encode(self, raw: Any, itemsize: int) -> Any:
        if not self.compresses:
            return raw
        packed = self.compress(raw, itemsize)
        return with_raw_planes(packed, raw) if self == LZ4 else packed

    def compress(self, raw: Any, itemsize: int) -> bytes:
        """Compress with Blosc alone, without the changes of ``with_raw_planes``."""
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
    """A codec, and how well it did on some sample chunks."""

    codec: Codec
    #: The compressed size divided by the raw size.
    share: float


_UNCOMPRESSED = CodecTrial(NONE, 1.0)
#: The assumed share for text, on which no codec is tried.
_TEXT_SHARE = 0.5
#: Decoding LZ4 slows a loader by about 40%, so LZ4 is used only if it saves a quarter of the size. Saving a tenth is
#: enough if the store would otherwise be more than 5% larger than its sources.
_GOOD_LZ4_SHARE, _BEARABLE_LZ4_SHARE, _BEARABLE_GROWTH = 0.75, 0.9, 1.05
#: Zstandard decodes several times more slowly still, so it is used only in two cases. Either it halves LZ4's size. Or
#: the sources are compressed and LZ4 is much larger than they are, while Zstandard comes near them or saves a fifth.
_NEAR_SOURCES, _GOOD_ZSTD_SHARE, _BEARABLE_ZSTD_SHARE = 1.15, 0.5, 0.8
#: Data that is compressed to this share already is not worth compressing further.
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
    """Try a codec with and without shuffling the bytes of the values, and return the smaller result."""
    trials = [_trial(Codec(name, shuffle), chunks) for shuffle in (BY_BYTE, UNSHUFFLED)]
    return min(trials, key=lambda trial: trial.share)


def _trial(codec: Codec, chunks: list[Array]) -> CodecTrial:
    stored = sum(len(codec.compress(as_bytes(chunk), chunk.itemsize)) for chunk in chunks)
    return CodecTrial(codec, stored / max(1, sum(chunk.nbytes for chunk in chunks)))


def choose_tile_codec(wanted: str, tiles: list[Array], source_share: float = 1.0) -> CodecTrial:
    """Choose the codec for tiles.

    A patch decodes hundreds of them, so shuffled LZ4 is preferred, which the kernel decodes itself. Another codec is
    chosen only if it is far smaller.
    """
    best = choose_codec("fast" if wanted == "auto" else wanted, tiles, source_share)
    if best.codec.name != "lz4":
        return best
    shuffled = _trial(LZ4, tiles)
    return shuffled if shuffled.share <= max(_SLIVER, best.share / _GOOD_LZ4_SHARE) else best


def for_sparse_values(fast: Codec, chunks: list[Array]) -> Codec:
    """The codec for the values or the indices of a sparse field, given that ``choose_codec`` has chosen ``fast``."""
    # Blosc shuffles bits only if the number of values is a multiple of 8, as it is in a stored chunk.
    chunks = [chunk[: len(chunk) // 8 * 8] for chunk in chunks if len(chunk) >= 8]
    # LZ4's slower encoder makes these arrays up to a third smaller, and they decode just as fast.
    usual = _trial(replace(fast, name="lz4hc"), chunks)
    # Shuffling bits suits small counts. Their high bits become long runs of zeros, and their lowest bits stay raw, so
    # LZ4 has little to decode.
    narrow = _trial(Codec("lz4hc", BY_BIT), chunks)
    return narrow.codec if narrow.share < usual.share else usual.codec
