"""Escapes text that a spreadsheet would run as a formula. An export to CSV puts an apostrophe before such text."""

import re

#: This pattern works in Python and in Arrow. Its last four characters are the full-width signs, which some spreadsheets
#: treat as the usual ones.
FORMULA_START = "^ *[-=+@\t\r\n\uff0d\uff1d\uff0b\uff20]"


def as_exported(text: str) -> str:
    return f"'{text}" if re.match(FORMULA_START, text) else text
