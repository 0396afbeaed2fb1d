"""Sounds, through soundfile. Whatever is wrong with one is a ``ValueError`` that says what."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from zarrloader.arrays import Array
from zarrloader.errors import needs_extra

#: Frames times channels: an hour and a half of stereo at 44.1 kHz.
_MOST_VALUES = 500_000_000
ENDINGS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")
_SIGNATURE = re.compile(rb"(RIFF|RF64)....WAVE|fLaC|OggS\0|FORM....AIF[FC]|ID3[\2-\4]\0", re.DOTALL)
#: The second byte of a frame of layer 3, in each version of MPEG, with and without a checksum.
_MP3_FRAMES = (b"\xfb", b"\xfa", b"\xf3", b"\xf2", b"\xe3", b"\xe2")
#: libsndfile reads a file that was cut short without an error, and notes it only in its log.
_CUT_SHORT = re.compile(r"^\s*(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
#: Programs that write to a pipe cannot know the size, and give one at least this large.
_UNKNOWN_SIZE = 0x7F00_0000
_CHECKED_FRAMES = 1 << 18


def is_sound(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data))


def begins_like_mp3(data: bytes) -> bool:
    """One without tags has only two bytes to show for it, so the rest of its first frame must parse too."""
    if data[:1] != b"\xff" or data[1:2] not in _MP3_FRAMES or find_spec("soundfile") is None:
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
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it is damaged, or is no sound that libsndfile reads ({error.error_string})") from None


def sample_rate(data: bytes) -> int:
    with _opened(data) as sound:
        return int(sound.samplerate)


def check(data: bytes) -> tuple[int, int]:
    """The shape that ``decode`` gives. All of the sound is read, so that damage shows."""
    with _opened(data) as sound:
        if sound.frames * sound.channels > _MOST_VALUES:
            raise ValueError(f"the sound has no length, or more than the limit of {_MOST_VALUES:,} values. Cut it")
        frames = 0
        while count := len(sound.read(_CHECKED_FRAMES, "float32")):
            frames += count
        sizes = [(int(declared), int(found)) for declared, found in _CUT_SHORT.findall(sound.extra_info)]
        # An MP3's header only estimates its length.
        lacks_frames = frames < sound.frames and sound.format != "MP3"
        if lacks_frames or any(found + 1 < declared < _UNKNOWN_SIZE for declared, found in sizes):
            raise ValueError("the sound is cut short")
        return frames, sound.channels


def decode(data: bytes, frames: int | None = None) -> Array:
    """Frames x channels, from the start."""
    with _opened(data) as sound:
        return sound.read(sound.frames if frames is None else min(frames, sound.frames), "float32", always_2d=True)
