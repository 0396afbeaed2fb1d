"""Recognises an EEGLAB ``.set`` file whose signal lies in a separate ``.fdt`` file, and refuses it with advice."""

from __future__ import annotations

import shlex

from zarrloader.sources.dense import InMemory, read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Contents

#: Older versions of EEGLAB save one struct called EEG, and newer ones save its fields as variables.
_PREFIXES = ("EEG.", "")
_COUNTS = ("trials", "pnts", "nbchan")


def refuse_external_signal(file: OpenSource, contents: Contents) -> None:
    """Without this check, ingest would silently make a store of the file's times or channel positions."""
    arrays = {variable.name: variable.data for variable in contents.variables}
    for prefix in _PREFIXES:
        signal = arrays.get(f"{prefix}data")
        if not isinstance(signal, InMemory) or not all(prefix + count in arrays for count in _COUNTS):
            continue
        name = str(signal.values.flat[0]) if signal.values.size == 1 else ""
        if name.lower().endswith(".fdt"):
            trials, points, channels = (int(read_small(file, arrays[prefix + key], key).item()) for key in _COUNTS)
            # Channels vary fastest. Without epochs, a sample is one point in time.
            layout = f"float32,{points},{channels}" if trials > 1 else f"float32,{channels}"
            signal_url = f"{file.source.url.rpartition('/')[0]}/{name}"
            raise file.unread(
                f"it is an EEGLAB dataset whose signal is in {name}, and such a pair is not read. Save it as one "
                "file with pop_saveset(EEG, 'savemode', 'onefile'), or take the signal alone, with its channels "
                f"last, from the source {shlex.quote(signal_url)} with --raw {layout}"
            )
