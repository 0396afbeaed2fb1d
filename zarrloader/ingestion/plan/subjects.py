"""Finds the subject in the path of a recording or a scan, as in sub-01/eeg.edf or S001R04.edf.

``path_fields`` stores it as the field ``subject``, so that a split can keep each subject's rows together.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from zarrloader.ingestion.discover.kinds import without_archive_ending
from zarrloader.sources.packing.layers import without_compression

SUBJECT, ID = "subject", "id"
_SUBJECT = re.compile(r"(sub-[a-z0-9]+|(s|sub|subj|subject|p|pn|pat|patient|participant|vp|chb)[-_ ]?[0-9]+)", re.I)
#: In Sleep-EDF the number of the night follows that of the subject directly, as in SC4001E0 and SC4002E0.
_SLEEPER = re.compile(r"(SC4|ST7)[0-9]{2}(?=[12][A-Z])")
_SESSION = re.compile(r"ses-[a-z0-9]+|(ses|session|night|day|visit|run)[-_ ]?[0-9]+", re.I)


def names_a_subject(folder: str) -> bool:
    return bool(_SUBJECT.fullmatch(folder))


def names_a_subject_or_session(folder: str) -> bool:
    return names_a_subject(folder) or bool(_SESSION.fullmatch(folder))


def names_in(paths: Sequence[str]) -> dict[str, list[str]]:
    """Return each file's ``subject``, which is empty if its path names none, and its ``id``, which is its bare name."""
    stems = [without_compression(path.rpartition("/")[2]).rsplit(".", 1)[0] for path in paths]
    return {SUBJECT: list(map(_subject, paths, stems)), ID: stems}


def _subject(path: str, stem: str) -> str:
    """Find the subject in a folder such as sub-01, or at the start of a name such as S001R04."""
    folders = map(without_archive_ending, path.split("/")[:-1])
    found = next(filter(None, map(_SUBJECT.fullmatch, folders)), None) or _SUBJECT.match(stem) or _SLEEPER.match(stem)
    return found[0] if found else ""
