"""Runs plans of plain arrays: compiled and without the GIL, or in NumPy where no compiler was at hand.

``plain`` says what each function does, and ``compiled`` does the same.
"""

import os
from importlib.util import find_spec

from zarrloader.text import one_of

_CHOICE = os.environ.get("ZARRLOADER_KERNEL") or "compiled"
one_of(_CHOICE, "ZARRLOADER_KERNEL", ("compiled", "numpy"))

COMPILED = _CHOICE == "compiled" and find_spec("zarrloader.kernel.native") is not None
NAME = "compiled" if COMPILED else "numpy"
MISSING = "The compiled kernel is not in use, so reading is slower and competes for the GIL. " + (
    "Unset ZARRLOADER_KERNEL."
    if _CHOICE == "numpy"
    else "Install a C compiler and Python's headers, then install zarrloader again."
)

if COMPILED:
    from zarrloader.kernel.compiled import expand, interleave, list_chunks, mix_lanes, pad_rows, run, sort_with_places
else:
    from zarrloader.kernel.plain import expand, interleave, list_chunks, mix_lanes, pad_rows, run, sort_with_places

__all__ = [
    "COMPILED",
    "MISSING",
    "NAME",
    "expand",
    "interleave",
    "list_chunks",
    "mix_lanes",
    "pad_rows",
    "run",
    "sort_with_places",
]
