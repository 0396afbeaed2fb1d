"""Gives out field names that are unique, not reserved, and safe as a folder's name on any file system."""

from __future__ import annotations

from itertools import count

from zarrloader.arrays import TEXT
from zarrloader.store.schema import RESERVED, Field, dimensions, safe_name


class FieldNamer:
    """Gives out each name once. Names that differ only in letter case count as the same."""

    def __init__(self) -> None:
        self._taken = set(RESERVED)
        #: A notice for each name that had to differ from the wanted one.
        self.notices: list[str] = []

    def is_free(self, name: str) -> bool:
        return name.casefold() not in self._taken

    def claim(self, wanted: str, shape: tuple[int, ...] = ()) -> str:
        """Return the wanted name, made safe, and with a number after it if it is taken."""
        stem = safe_name(wanted)
        for number in count():
            name = f"{stem}_{number}" if number else stem
            # In xarray a dimension cannot share its name with a variable, so the field's dimensions are claimed too.
            needed = {word.casefold() for word in (name, *dimensions(Field(name, shape, TEXT))[1:])}
            if not needed & self._taken:
                break
        self._taken |= needed
        if name != wanted:
            self.notices.append(f"{wanted!r} is taken, reserved or unsafe as a field name, so it becomes {name}.")
        return name
