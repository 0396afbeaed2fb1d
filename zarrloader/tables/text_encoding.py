"""Chooses the character encoding of a text table, and words the messages about it. ``told`` is ``--encoding``."""

from __future__ import annotations

import codecs
import re

ADVICE = "such as --encoding gbk, cp1251, shift_jis or utf-16-le"
#: The first of these that fits is taken. UTF-16 and UTF-32 fit only if the text begins with their byte order mark.
_ASSUMED_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_ASCII = bytes(range(128))
#: Western words have their accented letters among plain ones. Russian, Greek or Chinese words have no plain ones.
_WORD_OF_ANOTHER_ALPHABET = re.compile(rb"[\xa1-\xff]{4,}")
_WORD_BEYOND_ASCII = re.compile(r"\w{0,20}[^\x00-\x7f][^\s,;|]{0,20}")


def encoding_of(data: bytes, told: str | None) -> str:
    """Choose the encoding of some bytes. A byte order mark outranks ``told``.

    If nothing fits, the result is UTF-8, and decoding then fails with an error that says where.
    """
    from charset_normalizer import from_bytes

    # On a few short labels the library's statistics take French for Big5, and even UTF-8 for Windows-1252.
    # So they are shown only one byte, and the library just tests which encodings can decode the text.
    best = from_bytes(data, steps=1, chunk_size=1, cp_isolation=_ASSUMED_ENCODINGS, preemptive_behaviour=False).best()
    if best and best.encoding == "cp1252" and _has_another_alphabet(data):
        best = None
    return best.encoding if best and (best.bom or not told) else told or "utf-8"


def _has_another_alphabet(data: bytes) -> bool:
    """Nearly any bytes can be decoded as Windows-1252, so that alone does not show that they are."""
    in_such_words = sum(len(word[0]) for word in _WORD_OF_ANOTHER_ALPHABET.finditer(data))
    return 2 * in_such_words > len(data.translate(None, _ASCII))


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf-8")


def not_text(encoding: str, where: str) -> str:
    """The message for text that cannot be decoded. It follows the name of the file."""
    return f"is not {encoding.replace('_', '-')} text {where}. Name its encoding, {ADVICE}"


def encoding_notice(origin: str, text: str, used: str, told: str | None) -> str | None:
    """A notice that a table is not UTF-8, with a word from it by which the user can check the encoding."""
    if is_utf8(used):
        return None
    beyond = re.search(r"[^\x00-\x7f]", text)
    word = beyond and _WORD_BEYOND_ASCII.search(text, max(0, beyond.start() - 20))
    example = f", which gives {word[0]!r}" if word else ""
    name = used.replace("_", "-").replace("cp1252", "Windows-1252 (cp1252)")
    how = "is not UTF-8, and is assumed to be" if used == "cp1252" and not told else "is read as"
    return f"{origin} {how} {name}{example}. If that is wrong, name its encoding, {ADVICE}."
