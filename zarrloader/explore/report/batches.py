"""The section on how well batches mix the classes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader.explore.mixing import SCORED_BATCHES, strips
from zarrloader.explore.pictures import class_colours, css_colour, png_url
from zarrloader.explore.report.splits import MOST_CLASSES
from zarrloader.manifest.labels import Labels
from zarrloader.manifest.split_view import SplitView
from zarrloader.manifest.summary import BATCH, SCORED_ROWS

#: A small split is shown in smaller batches, so that there are this many to compare.
_FEWEST_BATCHES = 8


class StripImage(NamedTuple):
    name: str
    score: float
    image: str


class BatchesSection(NamedTuple):
    split: str
    label: str
    batch_size: int
    strips: list[StripImage]
    #: Each class's name and colour.
    legend: list[tuple[str, str]]
    note: str


def batches_section(splits: dict[str, SplitView], label: str, labels: Labels) -> BatchesSection:
    split = splits.get("train") or max(splits.values(), key=lambda split: split.rows)
    batch_size = min(BATCH, max(1, split.rows // _FEWEST_BATCHES))
    present = np.flatnonzero(labels.sizes(split.members))
    if len(present) < 2:
        note = f"All its rows have the same {label}, so there is nothing to score."
        return BatchesSection(split.name, label, batch_size, [], [], note)

    colours = np.zeros((len(labels), 3), np.uint8)
    colours[present] = class_colours(len(present))
    images = [
        StripImage(strip.name, strip.score, png_url(colours[strip.batches.T]))
        for strip in strips(split, labels, batch_size)
    ]
    legend = []
    if len(present) <= MOST_CLASSES:
        legend = [(labels.name(code), css_colour(colours[code])) for code in present]
    note = f"The pictures show evenly spaced batches out of {split.rows // batch_size:,}."
    if split.rows > min(SCORED_ROWS, SCORED_BATCHES * batch_size):
        note += " Scores are sampled from across the epoch too."
    return BatchesSection(split.name, label, batch_size, images, legend, note)
