"""Small inline pictures for the report, drawn without a plotting library so that the core install has them."""

from __future__ import annotations

import base64
import colorsys
import struct
import zlib
from html import escape

import numpy as np

from zarrloader.arrays import Array

_MOST_PIXELS = 320
_RAMP = np.array([[20, 24, 72], [44, 104, 160], [96, 180, 160], [240, 226, 110]])


def class_colours(count: int) -> Array:
    """Neighbouring classes differ in lightness as well as in hue."""
    shades = (0.42, 0.66) if count <= 40 else (0.5, 0.5)
    colours = [colorsys.hls_to_rgb((0.58 + 0.85 * i / max(count, 2)) % 1, shades[i % 2], 0.62) for i in range(count)]
    return (np.array(colours) * 255).astype(np.uint8)


def png(pixels: Array, label: str, style: str) -> str:
    """An ``img`` element for a height x width x 3 array of bytes."""

    def block(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, _ = pixels.shape
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    data = (
        b"\x89PNG\r\n\x1a\n"
        + block(b"IHDR", header)
        + block(b"IDAT", zlib.compress(lines.tobytes()))
        + block(b"IEND", b"")
    )
    return f'<img class="{style}" alt="{escape(label)}" src="data:image/png;base64,{base64.b64encode(data).decode()}">'


def _scaled(values: Array) -> tuple[Array, float, float]:
    """Values between 0 and 1, with NaN where they are not finite, and the range that they had."""
    values = values.astype(np.float64)
    finite = np.isfinite(values)
    low, high = (float(values[finite].min()), float(values[finite].max())) if finite.any() else (0.0, 0.0)
    scaled = (values / 2 - low / 2) / (high / 2 - low / 2) if high > low else np.full(values.shape, 0.5)
    return np.where(finite, scaled, np.nan), low, high


def _image(sample: Array) -> tuple[str, str]:
    if sample.ndim == 3 and sample.shape[0] in (3, 4) and sample.shape[2] not in (3, 4):
        sample = np.moveaxis(sample, 0, 2)
    colour, note = sample.ndim == 3 and sample.shape[2] in (3, 4), ""
    while sample.ndim > 2 and not colour:
        axis = int(np.argmin(sample.shape))
        sample, note = sample.take(sample.shape[axis] // 2, axis), ", middle slice"
    step = -(-max(sample.shape) // _MOST_PIXELS)
    scaled, low, high = _scaled(sample[::step, ::step, :3] if colour else sample[::step, ::step])
    levels = np.nan_to_num(scaled)
    pixels = levels * 255 if colour else np.stack([np.interp(levels, np.linspace(0, 1, 4), c) for c in _RAMP.T], axis=2)
    pixels[np.isnan(scaled).reshape(*scaled.shape[:2], -1).any(axis=2)] = 230, 40, 40
    return png(pixels.astype(np.uint8), "a sample", "sample"), f"{low:.3g} to {high:.3g}{note}"


def _svg(paths: list[str]) -> str:
    colours = class_colours(len(paths))
    lines = "".join(f'<path d="{d}" stroke="#{bytes(c).hex()}"/>' for d, c in zip(paths, colours))
    return f'<svg viewBox="-2 -2 304 104" role="img" aria-label="a sample">{lines}</svg>'


def _series(sample: Array) -> tuple[str, str]:
    """One line for each of a few channels."""
    sample = sample.reshape(len(sample), -1) if sample.ndim == 1 or sample.shape[0] > sample.shape[1] else sample.T
    scaled, low, high = _scaled(sample[:: -(-len(sample) // 600)])
    xs = np.linspace(0, 300, len(scaled))
    paths = []
    for ys in scaled.T:
        joined = np.append(False, ~np.isnan(ys[:-1]))
        paths.append("".join(f"{'ML'[int(j)]}{x:.1f} {100 - 100 * y:.1f}" for x, y, j in zip(xs, ys, joined) if y == y))
    return _svg(paths), f"{low:.3g} to {high:.3g}"


def _spikes(sample: Array) -> tuple[str, str]:
    heights = np.nan_to_num(np.abs(sample.astype(np.float64)), posinf=0)
    peaks = np.zeros(300)
    np.maximum.at(peaks, np.arange(len(heights)) * 300 // len(heights), heights)
    stems = "".join(f"M{x} 100v{-100 * peaks[x] / peaks.max():.1f}" for x in np.flatnonzero(peaks))
    return _svg([f"M0 100h300{stems}"]), f"{np.count_nonzero(sample):,} non-zero, up to {peaks.max():.3g}"


def draw_sample(sample: Array, sparse: bool) -> tuple[str, str]:
    """A picture that suits the sample's shape, and a few words about its values."""
    sample = np.atleast_1d(np.abs(sample) if sample.dtype.kind == "c" else sample).squeeze()
    if sparse:
        return _spikes(sample.reshape(-1))
    lines = sample.ndim == 1 or (sample.ndim == 2 and min(sample.shape) <= 6 and max(sample.shape) > 16)
    return _series(sample) if lines else _image(sample)
