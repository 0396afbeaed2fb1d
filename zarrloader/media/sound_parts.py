"""Finds out from a sound file's own structure whether it is complete, and whether it is several files joined.

libsndfile stops at the length that a header gives, or at an estimate, and reads a truncated file without an error. So
joined files are taken apart here, and headers that give too short a length are corrected.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from zarrloader.media.errors import NotRead

CUT_SHORT = "the sound is cut short"
#: A program that writes to a pipe cannot know the size, and gives one that is at least this large.
UNKNOWN_SIZE = 0x7F00_0000
#: Up to this many bytes after the sound are taken for a tag, and ignored.
_MOST_STRAY_BYTES = 4096

_RF64_SIZE = slice(28, 36)
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_NIST_COUNT = re.compile(rb"\nsample_count -i (\d+)")

_OGG_PAGE = struct.Struct("<4sxB8xII4xB")
_OGG_FIRST, _OGG_LAST = 2, 4

#: The start of an MP3 frame, in each version of MPEG, with and without a checksum.
MP3_FRAME = re.compile(rb"\xff[\xfb\xfa\xf3\xf2\xe3\xe2]")
_MPEG_1 = 3
_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_LOW_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_RATES = {_MPEG_1: (44100, 48000, 32000, 0), 2: (22050, 24000, 16000, 0), 0: (11025, 12000, 8000, 0)}
_MONO, _HIGHEST_BITRATE = 3, 0xE0


class SoundPart(NamedTuple):
    """The bytes of one sound, which libsndfile reads to its end."""

    data: bytes
    #: The number of samples in each channel, if libsndfile's own count cannot be trusted.
    frames: int | None = None
    #: For an MP3 without a Xing frame, which gives the length: the same sound with one. It is used if libsndfile's
    #: estimate falls short.
    with_length: bytes = b""


def parts_of(data: bytes, format: str, subtype: str) -> list[SoundPart]:
    """Divide a file into the sounds that it holds. Raises ``ValueError`` if some of the sound is missing.

    ``format`` and ``subtype`` are as soundfile reports them.
    """
    if subtype == "MPEG_LAYER_III" and format == "MP3":
        return list(_mp3_parts(data)) or [SoundPart(data)]
    if format == "OGG":
        return _cut_at(data, list(_ogg_starts(data)))
    if format == "FLAC":
        return _cut_at(data, [found.start() for found in _FLAC_START.finditer(data)])
    if format == "NIST" and (count := _NIST_COUNT.search(data, 0, 1024)):
        return [SoundPart(data, int(count[1]))]
    return [SoundPart(_with_all_chunks(data) if data.startswith((b"RIFF", b"RF64", b"FORM")) else data)]


def _cut_at(data: bytes, starts: list[int]) -> list[SoundPart]:
    return [SoundPart(data[start:stop]) for start, stop in zip([0, *starts[1:]], [*starts[1:], len(data)])]


def _with_all_chunks(data: bytes) -> bytes:
    """Check that the chunks of a WAV, RF64 or AIFF file cover the file, and fill in a size that was left at zero."""
    kind = data[:4]
    sound, end = _end_of_chunks(data, kind)
    if kind == b"RIFF" and sound == end < len(data):  # its writer was stopped before it could fill in the size
        return data[: sound - 4] + struct.pack("<I", len(data) - sound) + data[sound:]
    is_tag = data.startswith((b"ID3", b"TAG", b"APE"), end)
    if data.startswith(kind, end) or (len(data[end:].strip(b"\0")) > _MOST_STRAY_BYTES and not is_tag):
        raise NotRead("its header covers only a part of it. Mend it, as with `sox --ignore-length IN OUT`")
    return data


def _end_of_chunks(data: bytes, kind: bytes) -> tuple[int, int]:
    """Return the offset at which the sound's values begin, and the offset at which the last chunk ends."""
    at, sound = 12, 0
    while at + 8 <= len(data) and (name := data[at : at + 4]) != kind:
        size = int.from_bytes(data[at + 4 : at + 8], "big" if kind == b"FORM" else "little")
        if not sound and name in (b"data", b"SSND"):
            sound, is_unknown = at + 8, size >= UNKNOWN_SIZE
            if kind == b"RF64":
                size = int.from_bytes(data[_RF64_SIZE], "little", signed=True)
                is_unknown = size < 0
            if is_unknown:
                return sound, len(data)
            if sound + size > len(data) + 1:
                raise ValueError(CUT_SHORT)
        elif not _CHUNK_NAME.match(name) or at + 8 + size > len(data):
            return sound, at if sound else len(data)
        at += 8 + size
        at += size % 2 and data[at : at + 1] == b"\0"  # not every writer pads
    return sound, at


def _ogg_starts(data: bytes) -> Iterator[int]:
    """Yield the offset of each sound in an Ogg file, and check that its numbered pages are all there."""
    next_pages: dict[int, int] = {}
    at = 0
    while 0 <= (at := data.find(b"OggS\0", at)) <= len(data) - _OGG_PAGE.size:
        _, flags, stream, number, segments = _OGG_PAGE.unpack_from(data, at)
        if flags & _OGG_FIRST:
            if not next_pages:
                yield at
            elif any(expected > 1 for expected in next_pages.values()):
                raise ValueError(CUT_SHORT)
            next_pages[stream] = number
        if next_pages.get(stream, number) != number:
            raise ValueError("the sound is damaged: some of its pages are lacking")
        at += _OGG_PAGE.size
        at += segments + sum(data[at : at + segments])
        if flags & _OGG_LAST and at <= len(data):
            next_pages.pop(stream, None)
        elif stream in next_pages:
            next_pages[stream] = number + 1
    if next_pages:
        raise ValueError(CUT_SHORT)


class _Mp3Frame(NamedTuple):
    start: int
    stop: int
    rate: int
    is_mono: bool

    @property
    def samples(self) -> int:
        """The number of samples in each channel of the frame."""
        return 1152 if self.rate >= 32000 else 576

    @property
    def tag_at(self) -> int:
        """The offset at which a Xing tag would lie, after the frame's header and side information."""
        return self.start + 4 + ((32, 17) if self.samples == 1152 else (17, 9))[self.is_mono]


def _frame_at(data: bytes, at: int) -> _Mp3Frame | None:
    if at + 4 > len(data) or not MP3_FRAME.match(data, at):
        return None
    version, third = data[at + 1] >> 3 & 3, data[at + 2]
    kilobits, rate = (_KILOBITS if version == _MPEG_1 else _LOW_KILOBITS)[third >> 4], _RATES[version][third >> 2 & 3]
    if not kilobits or not rate:
        return None
    size = (144_000 if version == _MPEG_1 else 72_000) * kilobits // rate + (third >> 1 & 1)
    return _Mp3Frame(at, at + size, rate, data[at + 3] >> 6 == _MONO)


def _mp3_frames(data: bytes) -> list[_Mp3Frame]:
    """Find all the frames, and skip tags and stray bytes.

    After stray bytes, only three frames in a row are believed.
    """
    frames: list[_Mp3Frame] = []
    at, is_in_step = 0, True
    while at < len(data):
        if data.startswith(b"ID3", at):
            at += 10 + sum((byte & 0x7F) << shift for byte, shift in zip(data[at + 6 : at + 10], (21, 14, 7, 0)))
        elif (frame := _frame_at(data, at)) and (is_in_step or _is_followed(data, frame)):
            frames.append(frame)
            at, is_in_step = frame.stop, True
        elif data.startswith(b"TAG", at):
            at += 128
        else:
            found = MP3_FRAME.search(data, at + 1)
            at, is_in_step = found.start() if found else len(data), False
    return frames


def _is_followed(data: bytes, frame: _Mp3Frame) -> bool:
    second = _frame_at(data, frame.stop)
    third = second and _frame_at(data, second.stop)
    return bool(second and third and frame.rate == second.rate == third.rate)


def _mp3_parts(data: bytes) -> Iterator[SoundPart]:
    """Divide an MP3 at its Xing frames, each of which says how many frames follow.

    Without one, a sound runs to the end.
    """
    frames, first = _mp3_frames(data), 0
    whole = len(frames) - bool(frames and frames[-1].stop > len(data))
    while first < len(frames):
        head = frames[first]
        tag = data[head.tag_at : head.tag_at + 12]
        has_tag = tag.startswith((b"Xing", b"Info"))
        count = int.from_bytes(tag[8:]) if has_tag and int.from_bytes(tag[4:8]) & 1 else 0
        if not count:
            if whole < len(frames):
                raise ValueError(CUT_SHORT)
            yield _without_length(data, head.start if first else 0, frames[first + has_tag :])
            return
        # Encoders differ in whether they count the Xing frame itself.
        if first + count > whole or first + count == whole < len(frames):
            raise ValueError(CUT_SHORT)
        stop = first + count
        stop += stop < len(frames) and not data.startswith((b"Xing", b"Info"), frames[stop].tag_at)
        is_last = stop + 1 >= len(frames)
        yield SoundPart(data[head.start if first else 0 : None if is_last else frames[stop].start])
        first = len(frames) if is_last else stop


def _without_length(data: bytes, start: int, frames: list[_Mp3Frame]) -> SoundPart:
    """Make the part for frames that have no Xing frame, together with a copy that has one."""
    if not frames:
        raise ValueError(CUT_SHORT)
    if len({(frame.rate, frame.is_mono) for frame in frames}) > 1:
        raise differing_parts()
    header = bytearray(data[frames[0].start : frames[0].start + 4])
    header[1] |= 1  # no checksum
    header[2] = header[2] & 0x0C | _HIGHEST_BITRATE  # so that the tag has room
    xing = _frame_at(bytes(header), 0)
    assert xing is not None
    tagged = bytes(header).ljust(xing.tag_at, b"\0") + b"Xing" + struct.pack(">II", 1, len(frames))
    sound = b"".join(data[frame.start : frame.stop] for frame in frames)
    return SoundPart(data[start:], len(frames) * xing.samples, tagged.ljust(xing.stop, b"\0") + sound)


def differing_parts() -> NotRead:
    return NotRead("it is several sounds in one file, with different rates or channels. Save each in a file of its own")
