"""Arrays of Python objects, which NumPy saves as pickles. They are never loaded, and are skipped with advice."""

from __future__ import annotations

import math
from typing import NamedTuple

from zarrloader.sources.protocol import Skipped

_NEVER_LOADED = "it holds pickled Python objects, which are never loaded"
_ONE_OBJECT = "If it is a dict of arrays, and you trust it, load it yourself and give it to zl.write"
_MANY_OBJECTS = (
    "Save text as array.astype(str), and numbers as array.astype(float). Pad arrays of different lengths to one "
    "shape and save them with numpy.save. Or, if you trust it, load it yourself and give it to zl.write"
)


class Pickled(NamedTuple):
    shape: tuple[int, ...]

    def skipped(self, name: str, nbytes: int) -> Skipped:
        advice = _ONE_OBJECT if math.prod(self.shape) == 1 else _MANY_OBJECTS
        return Skipped(name, f"{_NEVER_LOADED}. {advice}", shape=self.shape, nbytes=nbytes)
