"""Sounds, through soundfile. Whatever is wrong with one is a ``ValueError`` that says what."""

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

#: Frames times channels: an hour and a half of stereo at 44.1 kHz.
_MOST_VALUES = 500_000_000
ENDINGS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")
_SIGNATURE = re.compile(rb"(RIFF|RF64)....WAVE|fLaC|OggS\0|FORM....AIF[FC]|ID3[\2-\4]\0", re.DOTALL)
#: For formats whose structure we do not follow, libsndfile's log tells whether the file was cut short.
_SIZES_IN_LOG = re.compile(r"^\s*(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_CHECKED_FRAMES = 1 << 18
#: A decoder cannot give the first frames of an MP3 that was cut from another, since they refer to earlier ones.
_MP3_SLACK = 4 * 1152


def is_sound(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data))


def begins_like_mp3(data: bytes) -> bool:
    """One without tags has only two bytes to show for it, so the rest of its first frame must parse too."""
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
    """The shape that ``decode`` gives. All of the sound is read, so that damage shows."""
    frames = channels = 0
    for block in _blocks(data):
        frames, channels = frames + len(block), block.shape[1]
    return frames, channels


def decode(data: bytes, frames: int) -> Array:
    """Frames x channels, from the start. ``frames`` is at most what ``check`` gave when the sound was stored."""
    with _opened(data) as sound:
        start = sound.read(min(frames, sound.frames), "float32", always_2d=True)
    return start if len(start) == frames else np.concatenate(list(_blocks(data)))[:frames]


def _blocks(data: bytes) -> Iterator[Array]:
    """The whole sound, in at least one block."""
    with _opened(data) as sound:
        parts, form = parts_of(data, sound.format, sound.subtype), (sound.samplerate, sound.channels)
    values = 0
    for part in parts:
        for block in _blocks_of_part(part, form):
            if (values := values + block.size) > _MOST_VALUES:
                raise _too_long()
            yield block


def _blocks_of_part(part: SoundPart, form: tuple[int, int]) -> Iterator[Array]:
    with _opened(part.data) as sound:
        if (sound.samplerate, sound.channels) != form:
            raise differing_parts()
        if sound.frames * sound.channels > _MOST_VALUES and not part.with_length:
            raise _too_long()
        if part.with_length and sound.frames < (part.frames or 0):
            # After a Xing frame the decoder leaves out its own delay, which is the start of the sound without one.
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
