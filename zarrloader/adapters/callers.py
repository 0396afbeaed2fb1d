"""The framework objects on whose behalf a dataset's method is running.

PyTorch never tells a dataset that it is inside a ``DataLoader``, nor do the trainers say who they are. Yet these
decide whether a run is right, so they are looked up on the call stack. Classes are told by name, so none is imported.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

_LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric"}
_FRAMEWORKS = {"zarrloader", "torch", "torchdata", "accelerate", "transformers", *_LIGHTNING}


def _package(module: str) -> str:
    return module.partition(".")[0]


def _callers() -> Iterator[Any]:
    """Innermost first. The search ends at the user's code, whose own calls must mean what they say."""
    frame = inspect.currentframe()
    while frame and _package(frame.f_globals.get("__name__", "")) in _FRAMEWORKS:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def is_a(value: Any, *classes: str) -> bool:
    """``classes`` are written as ``package.Class``, without the modules between."""
    return any(f"{_package(base.__module__)}.{base.__name__}" in classes for base in type(value).__mro__)


def caller(*classes: str) -> Any:
    """The innermost calling object of one of these classes, or None."""
    return next((each for each in _callers() if is_a(each, *classes)), None)
