"""The kernel: the inner loops that read, check and decode chunks, and copy their rows into batches.

Every function exists twice. ``plain.py`` has it in NumPy, and is the place to read what it does. ``compiled.py`` calls
the C in ``c/``, which does the same faster and without the GIL. This module picks the compiled one if it was built.

The kernel knows nothing of fields or manifests. Its callers describe the work in plain arrays, as ``plan.py`` defines.
"""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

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

if COMPILED and not TYPE_CHECKING:
    from zarrloader.kernel import compiled as _chosen
else:
    from zarrloader.kernel import plain as _chosen

run = _chosen.run
create_files = _chosen.create_files
expand = _chosen.expand
interleave = _chosen.interleave
list_chunks = _chosen.list_chunks
marked_places = _chosen.marked_places
mix_lanes = _chosen.mix_lanes
pad_rows = _chosen.pad_rows
resize = _chosen.resize
sort_with_places = _chosen.sort_with_places
sparsify = _chosen.sparsify
write_in_files = _chosen.write_in_files
