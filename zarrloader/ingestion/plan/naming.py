"""Field names that are safe as a folder on any file system."""

from __future__ import annotations

from itertools import count

from zarrloader.arrays import TEXT
from zarrloader.store.schema import RESERVED, Field, dimensions, safe_name


class FieldNamer:
    """Gives out each name once, in any letter case."""

    def __init__(self) -> None:
        self._taken = set(RESERVED)
        #: One for each name that differs from what was wanted.
        self.notices: list[str] = []

    def is_free(self, name: str) -> bool:
        return name.casefold() not in self._taken

    def claim(self, wanted: str, shape: tuple[int, ...] = ()) -> str:
        stem = safe_name(wanted)
        for number in count():
            name = f"{stem}_{number}" if number else stem
            # To xarray, a field's dimensions are names too.
            needed = {word.casefold() for word in (name, *dimensions(Field(name, shape, TEXT))[1:])}
            if not needed & self._taken:
                break
        self._taken |= needed
        if name != wanted:
            self.notices.append(f"{wanted!r} is taken, reserved or unsafe as a field name, so it becomes {name}.")
        return name
