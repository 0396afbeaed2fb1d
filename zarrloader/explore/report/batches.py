"""Gathers the report's section on how well the batches mix the classes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from zarrloader.explore.batch_classes import classes_by_order
from zarrloader.explore.pictures import class_colours, css_colour, png_url
from zarrloader.explore.report.splits import MOST_CLASSES
from zarrloader.manifest.labels import Labels
from zarrloader.manifest.split_view import SplitView
from zarrloader.manifest.summary import BATCH, sampled_score
from zarrloader.order.shuffle_score import POOR_MIXING
from zarrloader.store.schema import SOURCE_FILE

#: A small split is drawn in smaller batches, so that there are this many to compare.
_FEWEST_BATCHES = 8


class StripImage(NamedTuple):
    """A picture of one order, in which each column is a batch and each colour is a class."""

    name: str
    image: str


class BatchesSection(NamedTuple):
    split: str
    label: str
    verdict: str
    #: The batch size in the pictures. The score is always computed for batches of ``BATCH`` rows.
    batch_size: int
    images: list[StripImage]
    #: Each class's name and colour.
    legend: list[tuple[str, str]]


def batches_section(splits: dict[str, SplitView], summary: dict[str, Any], labels: Labels) -> BatchesSection:
    """``labels`` has the values of the summary's label field, or the source files if there is no such field."""
    split = splits.get("train") or max(splits.values(), key=lambda split: (not split.for_evaluation, split.rows))
    label = summary["label"] or SOURCE_FILE
    batch_size = min(BATCH, max(1, split.rows // _FEWEST_BATCHES))
    present = np.flatnonzero(labels.sizes(split.members))
    if len(present) < 2:
        verdict = f"Every row of this split has the same {label}, so there is nothing to compare."
        return BatchesSection(split.name, label, verdict, batch_size, [], [])

    colours = np.zeros((len(labels), 3), np.uint8)
    colours[present] = class_colours(len(present))
    images = [
        StripImage(strip.name, png_url(colours[strip.batches.T]))
        for strip in classes_by_order(split, labels, batch_size)
    ]
    legend = []
    if len(present) <= MOST_CLASSES:
        legend = [(labels.name(code), css_colour(colours[code])) for code in present]
    return BatchesSection(split.name, label, _verdict(split, summary, labels), batch_size, images, legend)


def _verdict(split: SplitView, summary: dict[str, Any], labels: Labels) -> str:
    """A sentence on how well the split is mixed. It repeats the score from the table of splits, if that has one."""
    if split.for_evaluation:
        return "This split is for evaluation, so a loader gives it in store order unless you pass shuffle=True."
    epoch = split.shuffled(0)
    if summary["label"]:
        score = summary["splits"][split.name]["mixing"]
    else:
        score = sampled_score(epoch, labels, labels.sizes(split.members), BATCH)

    figure = f"The mixing score is {score:.2f}"
    if epoch.windows == 1:
        return f"This split is small enough to get a true shuffle. {figure}, and any difference from 1 is chance."
    if score <= POOR_MIXING:
        return f"Single batches mix about as well as in a true shuffle. {figure}, where a true shuffle has 1."
    advice = "The finding at the top says what to do."
    if not summary["label"]:
        advice = "If the files differ in kind, ingest the repository into a new one with --shuffle."
    return f"Batches mix worse than in a true shuffle. {figure}, where a true shuffle has 1. {advice}"
