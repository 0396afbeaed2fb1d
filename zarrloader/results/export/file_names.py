"""``FilePattern``, which turns a path such as ``out/{id}.npy`` into a file name for each row, from the row's fields."""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Iterator
from urllib.parse import quote

import numpy as np
from xxhash import xxh3_64_intdigest

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.results.export.selection import ROW_FIELD, ExportedRows, as_iso
from zarrloader.store.schema import ROW, Field
from zarrloader.text import suggest

#: The characters of a value that are percent-encoded. They would make the name a path, a hidden file, a glob or another
#: URL. ``%`` itself is among them.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|#%\[\]]|\A[. ]|[. ]\Z')
_ZERO_PADDING = re.compile(r"(0[1-9][0-9]?d?)?")
#: File systems allow 255 bytes, but the name of the temporary file is longer than the final one.
_MOST_NAME_BYTES = 230
_USE_ROW_NUMBERS = f"Name the files by other fields, or by {{{ROW}}}, which is the row's number."


class FilePattern:
    def __init__(self, path: str, selection: ExportedRows) -> None:
        self._path, self._selection = path, selection
        try:
            parts = list(string.Formatter().parse(path))
        except ValueError:
            raise UsageError(f"The braces in {path!r} do not pair up. Write a literal one as {{{{ or }}}}.") from None
        #: The texts around the placeholders, and for each placeholder its field and its least number of digits.
        self._texts: list[str] = [""]
        self._placeholders: list[tuple[Field, int]] = []
        for text, name, padding, conversion in parts:
            self._texts[-1] += text
            if name is not None:
                field = self._field(name)
                if conversion or not _ZERO_PADDING.fullmatch(padding or "") or (padding and not _is_integer(field)):
                    raise UsageError(f"In {path!r}, only whole numbers can be formatted, as in {{{ROW}:06d}}.")
                self._placeholders.append((field, int((padding or "0").rstrip("d"))))
                self._texts.append("")
        folder, slash, self._texts[0] = self._texts[0].rpartition("/")
        #: The folder that holds all the files.
        self.folder = folder + slash or "."
        self.fields = list(dict.fromkeys(field for field, _ in self._placeholders))
        #: The name of the only file, if there are no placeholders.
        self.name = self._texts[0]
        if any({".", ".."} & set(text.split("/")[1:-1]) or "//" in text for text in self._texts):
            raise UsageError(f"In {path!r}, a folder after the first braces is `.`, `..` or empty. Leave it out.")

    def _field(self, name: str) -> Field:
        fields = {ROW: ROW_FIELD} | {
            each.name: each for each in self._selection.store.fields.values() if not each.shape
        }
        if name not in fields:
            raise UsageError(
                f"In {self._path!r}, {{{name}}} names no field with one value in a row. {suggest(name, fields)} "
                "Write a literal brace as {{ or }}."
            )
        return self._selection.in_given_type(fields[name])

    def names(self) -> Iterator[tuple[int, str]]:
        """Each row's number, and the path of its file within the folder."""
        selection = self._selection
        for slab in selection.slabs(list(dict.fromkeys([ROW_FIELD, *self.fields]))):
            rows = slab[ROW].to_dense().tolist()
            columns = [
                [word.zfill(digits) for word in self._words(field, selection.decoded(field, slab[field.name]), rows)]
                for field, digits in self._placeholders
            ]
            for row, *words in zip(rows, *columns):
                yield row, "".join(text + word for text, word in zip(self._texts, [*words, ""]))

    def _words(self, field: Field, values: Array, rows: list[int]) -> list[str]:
        missing = np.flatnonzero([not text for text in values] if values.dtype.hasobject else values != values)
        if len(missing):
            raise UsageError(f"Row {rows[missing[0]]} has no {field.name} to name its file. {_USE_ROW_NUMBERS}")
        if field.kind == "time":
            return [text.replace(":", "") for text in as_iso(values, self._selection.time_unit(field))]
        return [_UNSAFE.sub(_spelt_out, str(value)) for value in values]

    def require_a_name_for_each_row(self) -> None:
        """Raise if two rows would get the same name, as macOS or Windows compares names.

        The files may be copied there.
        """
        hashes = np.empty(self._selection.count, np.uint64)
        for place, (row, name) in enumerate(self.names()):
            if max(map(len, name.encode(errors="surrogatepass").split(b"/"))) > _MOST_NAME_BYTES:
                raise UsageError(
                    f"The name of row {row}'s file is longer than {_MOST_NAME_BYTES} bytes. {_USE_ROW_NUMBERS}"
                )
            hashes[place] = xxh3_64_intdigest(_folded(name))
        hashes.sort()
        repeated = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        first_rows: dict[bytes, int] = {}
        for row, name in self.names() if repeated else ():
            if xxh3_64_intdigest(folded := _folded(name)) in repeated:
                if folded in first_rows:
                    raise UsageError(
                        f"The rows {first_rows[folded]} and {row} would both be written to {name!r}, if letter case is "
                        f"ignored. Add {{{ROW}}}, which is the row's number, to {self._path!r}."
                    )
                first_rows[folded] = row


def _is_integer(field: Field) -> bool:
    return field.kind == "number" and field.dtype.kind in "iu"


def _spelt_out(match: re.Match[str]) -> str:
    return quote(match[0], safe="").replace(".", "%2E")


def _folded(name: str) -> bytes:
    return unicodedata.normalize("NFD", name).casefold().encode(errors="surrogatepass")
