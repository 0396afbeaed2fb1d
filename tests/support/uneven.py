"""Samples of different sizes, and files of images and sounds."""

import io

import numpy as np
import soundfile
from PIL import Image


def sequences(count, tail=(), dtype="i4", longest=40, seed=0, shortest=0):
    rng = np.random.default_rng(seed)
    return [
        rng.integers(1, 100, (length, *tail)).astype(dtype) for length in rng.integers(shortest, longest + 1, count)
    ]


def same_samples(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected):
        assert (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())


def picture(number, channels=(3,), dtype="u1"):
    """Of a size that depends on its number."""
    shape = (10 + number % 7, 12 + number % 5, *channels)
    return np.random.default_rng(number).integers(0, np.iinfo(dtype).max, shape).astype(dtype)


def encoded(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def as_pillow_sees(data):
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))


def wave(number, channels=1):
    """Values that 16 bits hold exactly."""
    return (np.random.default_rng(number).integers(-999, 999, (200 + 37 * number, channels)) / 2**15).astype("f4")


def recorded(frames, format="WAV", rate=16000):
    soundfile.write(data := io.BytesIO(), (frames * 2**15).astype("i2"), rate, format=format)
    return data.getvalue()


def save_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root
