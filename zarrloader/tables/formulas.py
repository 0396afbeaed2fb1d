"""Text that a spreadsheet would take for a formula. An exported CSV has an apostrophe before it."""

import re

#: For Python and for Arrow. The last four are the full-width signs, which some spreadsheets take for the usual ones.
FORMULA_START = "^ *[-=+@\t\r\n\uff0d\uff1d\uff0b\uff20]"


def as_exported(text: str) -> str:
    return f"'{text}" if re.match(FORMULA_START, text) else text
