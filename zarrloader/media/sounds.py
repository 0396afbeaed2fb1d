"""Decodes sounds through soundfile. Any fault of a sound is raised as a ``ValueError`` that says what is wrong."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import needs_extra
from zarrloader.media.errors import NotRead
from zarrloader.media.sound_parts import CUT_SHORT, MP3_FRAME, UNKNOWN_SIZE, SoundPart, differing_parts, parts_of

#: The limit on frames times channels, which is about an hour and a half of stereo at 44.1 kHz.
_MOST_VALUES = 500_000_000
ENDINGS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")
_SIGNATURE = re.compile(rb"(RIFF|RF64)....WAVE|fLaC|OggS\0|FORM....AIF[FC]|ID3[\2-\4]\0", re.DOTALL)
#: For the formats that ``sound_parts`` does not parse, this line in libsndfile's log shows that a file was cut short.
_SIZES_IN_LOG = re.compile(r"^\s*(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_CHECKED_FRAMES = 1 << 18
#: So many samples may be missing from an MP3. If it was cut from a longer one, its first frames refer to earlier ones
#: and cannot be decoded.
_MP3_SLACK = 4 * 1152


def is_sound(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data))


def begins_like_mp3(data: bytes) -> bool:
    """Whether the data is an MP3 without tags. Only two bytes mark one, so libsndfile must be able to open it too."""
    if not MP3_FRAME.match(data) or find_spec("soundfile") is None:
        return False
    try:
        return sample_rate(data) > 0
    except ValueError:
        return False


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    with needs_extra("audio"):
        import soundfile
    try:
        sound = soundfile.SoundFile(io.BytesIO(data))
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise NotRead(f"libsndfile cannot open it ({cause}). If other programs can, convert it to FLAC") from None
    try:
        with sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise ValueError(f"the sound is damaged ({error.error_string})") from None


def sample_rate(data: bytes) -> int:
    with _opened(data) as sound:
        return int(sound.samplerate)


def check(data: bytes) -> tuple[int, int]:
    """Read all of a sound, so that any damage shows, and return its numbers of frames and channels."""
    frames = channels = 0
    for block in _blocks(data):
        frames, channels = frames + len(block), block.shape[1]
    return frames, channels


def decode(data: bytes, frames: int) -> Array:
    """Decode the first ``frames`` frames, as frames by channels.

    The sound must have so many, as ``check`` counts them.
    """
    with _opened(data) as sound:
        start = sound.read(min(frames, sound.frames), "float32", always_2d=True)
    return start if len(start) == frames else np.concatenate(list(_blocks(data)))[:frames]


def _blocks(data: bytes) -> Iterator[Array]:
    """Yield the whole sound, in at least one block of frames by channels."""
    with _opened(data) as sound:
        parts, form = parts_of(data, sound.format, sound.subtype), (sound.samplerate, sound.channels)
    values = 0
    for part in parts:
        for block in _blocks_of_part(part, form):
            if (values := values + block.size) > _MOST_VALUES:
                raise _too_long()
            yield block


def _blocks_of_part(part: SoundPart, form: tuple[int, int]) -> Iterator[Array]:
    """Yield the frames of one part, which must have the rate and the number of channels in ``form``."""
    with _opened(part.data) as sound:
        if (sound.samplerate, sound.channels) != form:
            raise differing_parts()
        if sound.frames * sound.channels > _MOST_VALUES and not part.with_length:
            raise _too_long()
        if part.with_length and sound.frames < (part.frames or 0):
            # With a Xing frame the decoder drops its delay from the start. Take those samples from the original.
            with _opened(part.with_length) as completed:
                delay = max(0, (part.frames or 0) - completed.frames)
            yield sound.read(delay, "float32", always_2d=True)
            yield from _blocks_of_part(SoundPart(part.with_length), form)
            return
        frames = 0
        while len(block := sound.read(_CHECKED_FRAMES, "float32", always_2d=True)):
            frames += len(block)
            yield block
        yield block
        sizes = [(int(declared), int(found)) for declared, found in _SIZES_IN_LOG.findall(sound.extra_info)]
        # For an MP3, libsndfile's length is an estimate, or counts frames that decoders leave out.
        expected = (sound.frames if part.frames is None else part.frames) - (_MP3_SLACK if sound.format == "MP3" else 0)
        is_estimate = sound.format == "MP3" and sound.subtype != "MPEG_LAYER_III"
        if (frames < expected and not is_estimate) or any(found + 1 < size < UNKNOWN_SIZE for size, found in sizes):
            raise ValueError(CUT_SHORT)


def _too_long() -> NotRead:
    return NotRead(
        f"its header gives no length, or it has more than the limit of {_MOST_VALUES:,} values. Save it again, in "
        "shorter files"
    )
