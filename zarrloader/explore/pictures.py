"""Draws small pictures of samples for the report, as PNG images or SVG paths, so that no plotting library is needed."""

from __future__ import annotations

import base64
import colorsys
import io
import math
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array

#: A larger sample is thinned to this many pixels along a side, or this many points along a line.
_MOST_PIXELS = 320
_MOST_POINTS = 600
#: The drawing area inside the viewBox of templates/report.html.
_WIDTH = 300
_HEIGHT = 100

#: The colours of a single-channel image, from its lowest value to its highest.
_RAMP = np.array([[20, 24, 72], [44, 104, 160], [96, 180, 160], [240, 226, 110]])
_NOT_FINITE_COLOUR = (230, 40, 40)
#: The numbers of channels of RGB and RGBA images.
_COLOUR_CHANNELS = (3, 4)

#: The classes' colours start at blue and go round only most of the colour wheel, so that the last differs from the
#: first.
_FIRST_HUE = 0.58
_HUE_SPAN = 0.85
_SATURATION = 0.62
#: Beyond this many classes, alternating lightness looks like noise.
_MOST_ALTERNATING = 40


class Stroke(NamedTuple):
    """One line of a drawing."""

    #: SVG path data.
    path: str
    colour: str


class Picture(NamedTuple):
    """Either an image or some strokes. ``words`` is a sentence or two about the values, for the caption."""

    words: str
    image: str | None = None
    strokes: tuple[Stroke, ...] = ()


def class_colours(count: int) -> Array:
    """An RGB colour for each class. Neighbouring classes differ in lightness as well as in hue."""
    lightness = (0.42, 0.66) if count <= _MOST_ALTERNATING else (0.5, 0.5)
    colours = []
    for number in range(count):
        hue = (_FIRST_HUE + _HUE_SPAN * number / max(count, 2)) % 1
        colours.append(colorsys.hls_to_rgb(hue, lightness[number % 2], _SATURATION))
    return (np.array(colours) * 255).astype(np.uint8)


def css_colour(rgb: Array) -> str:
    return f"#{bytes(rgb).hex()}"


def png_url(pixels: Array) -> str:
    """A ``data:`` URL for a height x width x 3 array of bytes."""
    from PIL import Image  # statistics use this module too, and need no Pillow

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def drawable(sample: Array) -> Array:
    """A sample without its axes of length 1. Complex numbers are replaced by their magnitudes."""
    if sample.dtype.kind == "c":
        sample = np.abs(sample)
    return np.atleast_1d(sample.squeeze())


def draw_image(sample: Array) -> Picture:
    """Draw a matrix with a colour scale, three or four channels in colour, and a volume by its middle slice."""
    if sample.ndim == 3 and sample.shape[0] in _COLOUR_CHANNELS and sample.shape[2] not in _COLOUR_CHANNELS:
        sample = np.moveaxis(sample, 0, 2)
    in_colour = sample.ndim == 3 and sample.shape[2] in _COLOUR_CHANNELS
    is_volume = sample.ndim > 2 and not in_colour
    if is_volume:
        sample = _middle_slice(sample)
    step = math.ceil(max(sample.shape) / _MOST_PIXELS)
    thinned = sample[::step, ::step]

    if in_colour:
        sample = sample[:, :, :3]
        pixels = _scaled(thinned[:, :, :3]) * 255
    else:
        levels = _scaled(thinned)
        stops = np.linspace(0, 1, len(_RAMP))
        pixels = np.stack([np.interp(levels, stops, channel) for channel in _RAMP.T], axis=2)
    pixels[np.isnan(pixels).any(axis=2)] = _NOT_FINITE_COLOUR
    words = _range_words(sample, not_finite="Red marks NaN or infinity.")
    if is_volume:
        words = f"This is its middle slice. {words}"
    return Picture(words, image=png_url(pixels.astype(np.uint8)))


def draw_photo(pixels: Array) -> Picture:
    """Draw an 8-bit picture in its own colours."""
    step = math.ceil(max(pixels.shape[:2]) / _MOST_PIXELS)
    return Picture(_range_words(pixels), image=png_url(np.ascontiguousarray(pixels[::step, ::step])))


def draw_lines(sample: Array) -> Picture:
    """Draw a line for each of a few channels, along the longer axis."""
    if sample.ndim == 2 and sample.shape[0] <= sample.shape[1]:
        sample = sample.T
    points = sample.reshape(len(sample), -1)
    levels = _scaled(points[:: math.ceil(len(points) / _MOST_POINTS)])
    words = _range_words(points, not_finite="Gaps are NaN or infinity.")
    return Picture(words, strokes=_coloured([_line(channel) for channel in levels.T]))


def draw_spikes(sample: Array) -> Picture:
    """Draw a sparse vector as vertical lines. Each shows the largest magnitude among some neighbouring features."""
    heights = np.nan_to_num(np.abs(sample.astype(np.float64)), posinf=0)
    peaks = np.zeros(_WIDTH)
    np.maximum.at(peaks, np.arange(len(heights)) * _WIDTH // len(heights), heights)
    highest = peaks.max()
    baseline = f"M0 {_HEIGHT}h{_WIDTH}"
    stems = "".join(f"M{x} {_HEIGHT}v{-_HEIGHT * peaks[x] / highest:.1f}" for x in np.flatnonzero(peaks))
    words = f"Not zero in {np.count_nonzero(sample):,} of {sample.size:,} features. {_range_words(sample)}"
    return Picture(words, strokes=_coloured([baseline + stems]))


def _middle_slice(volume: Array) -> Array:
    while volume.ndim > 2:
        shortest = int(np.argmin(volume.shape))
        volume = volume.take(volume.shape[shortest] // 2, shortest)
    return volume


def _range_words(values: Array, not_finite: str = "") -> str:
    """A sentence on the range of the values. If any is NaN or infinite, the sentence ``not_finite`` is added."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return "Every value is NaN or infinite."
    low, high = finite.min(), finite.max()
    style = ".3g" if values.dtype.kind == "f" else ""
    words = f"Values from {low:{style}} to {high:{style}}." if low < high else f"Every value is {low:{style}}."
    return words if finite.size == values.size else f"{words} {not_finite}".rstrip()


def _scaled(values: Array) -> Array:
    """Scale values to the range from 0 to 1. Values that are not finite become NaN."""
    values = values.astype(np.float64)
    finite = np.isfinite(values)
    low = high = 0.0
    if finite.any():
        low, high = float(values[finite].min()), float(values[finite].max())
    levels = np.full(values.shape, 0.5)
    if high > low:
        levels = (values / 2 - low / 2) / (high / 2 - low / 2)  # in halves, so that the difference cannot overflow
    return np.where(finite, levels, np.nan)


def _line(levels: Array) -> str:
    """The SVG path through some scaled values, with a break at each NaN."""
    steps = []
    command = "M"
    for x, level in zip(np.linspace(0, _WIDTH, len(levels)), levels):
        if np.isnan(level):
            command = "M"
        else:
            steps.append(f"{command}{x:.1f} {_HEIGHT - _HEIGHT * level:.1f}")
            command = "L"
    return "".join(steps)


def _coloured(paths: list[str]) -> tuple[Stroke, ...]:
    return tuple(Stroke(path, css_colour(colour)) for path, colour in zip(paths, class_colours(len(paths))))
