"""What a catalogue remembers of erased rows."""

from __future__ import annotations

import hashlib


def hidden_name(name: str) -> str:
    """What stands for the name of a file whose rows are all erased. An append knows the file by it."""
    return (
        name if is_hidden(name) else f"<erased {hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:32]}>"
    )


def is_hidden(name: str) -> bool:
    return name.startswith("<erased ") and name.endswith(">")
