"""Small helpers for text that people write or read: split names, sizes, natural order, errors and notices."""

import difflib
import logging
import numbers
import re
import sys
from collections.abc import Iterable
from contextlib import suppress

from zarrloader.errors import UsageError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)
_DIGITS = re.compile(r"([0-9]{1,100})")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

#: Split names, in lower case, that folders and variables are recognised by.
TRAINING_NAMES = frozenset({"train", "training", "trn"})
EVALUATION_NAMES = frozenset(
    {"test", "testing", "tst", "eval", "evaluation", "val", "valid", "validation", "vdn", "dev", "holdout"}
)
VALIDATION_NAMES = frozenset({"val", "valid", "validation", "vdn", "dev"})
#: Further words in the names of splits that are trained on.
_TRAINING_WORDS = TRAINING_NAMES | {"trainval", "pretrain", "pretraining", "finetune", "finetuning", "trainset"}


def is_training_name(split: str) -> bool:
    """Whether a split is named like ``train``, ``train2`` or ``train-clean``. ``train_val`` could be either, so no."""
    words = set(re.findall("[a-z]+", split.lower()))
    return bool(words & _TRAINING_WORDS) and not words & EVALUATION_NAMES


def is_held_out(split: str) -> bool:
    return split not in ("all", "unlisted") and not is_training_name(split)


def parse_size(size: int | str, option: str) -> int:
    """Bytes in a size such as ``"2GB"``. Units are powers of 1024."""
    match = _SIZE.fullmatch(str(size))
    count = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())) if match else 0
    if count <= 0:
        raise UsageError(f"{option}: {size!r} is not a size. Write it like 512MB or 2GB.")
    return count


def whole_number(value: object, option: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < 2**63:
        raise UsageError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def one_of(value: object, option: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{option} cannot be {value!r}. {suggest(str(value), choices)}")


def format_size(count: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" or count >= 100 else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TB"


def format_shape(shape: tuple[int | None, ...], axes: Iterable[str | None] = ()) -> str:
    sizes = " x ".join("any" if size is None else str(size) for size in shape) or "scalar"
    names = [axis or "-" for axis in axes]
    return f"{sizes} ({', '.join(names)})" if set(names) - {"-"} else sizes


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('tch') else 's'}"


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Sort key that puts ``part_2`` before ``part_10``."""
    parts = _DIGITS.split(name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def natural_bytes(name: str) -> bytes:
    """Bytes that sort as ``natural_key`` does, so that they can be compared a part at a time."""

    def by_length_then_digits(number: re.Match[str]) -> str:
        digits = number[0].lstrip("0")
        return f"\0{chr(len(digits) + 1)}{digits}"

    # A zero ends each stretch of text, so the text's own lowest characters move up.
    escaped = name.replace("\1", "\1\2").replace("\0", "\1\1")
    return f"{_DIGITS.sub(by_length_then_digits, escaped)}\0\0{escaped}".encode(errors="surrogatepass")


def listing(names: Iterable[object], most: int = 12) -> str:
    shown = [str(name) for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return (", ".join(shown[:most]) or "none") + more


def suggest(name: str, choices: Iterable[str]) -> str:
    """The end of an error about an unknown name: the nearest choice, then the choices."""
    choices = list(choices)
    folded = {choice.lower(): choice for choice in choices[:5000]}
    close = difflib.get_close_matches(str(name).lower(), folded, n=1)
    hint = f"Did you mean {folded[close[0]]!r}? " if close else ""
    return f"{hint}Choose from: {listing(choices)}."


def printable(value: object) -> str:
    """One line in which control characters are spelt out, so that a terminal never obeys them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def printable_lines(value: object) -> str:
    return "\n".join(map(printable, str(value).split("\n")))


class _StandardError(logging.Handler):
    """Shows notices, unless the program's own logging shows them."""

    def emit(self, record: logging.LogRecord) -> None:
        others = [*LOGGER.handlers, *(logging.getLogger().handlers if LOGGER.propagate else ())]
        is_shown = any(getattr(handler, "stream", self) in (sys.stderr, sys.stdout) for handler in others)
        # A notice may follow a commit, so a closed standard error must not make the call fail.
        if not is_shown and sys.stderr is not None:
            with suppress(OSError, ValueError):
                print(f"note: {record.getMessage()}", file=sys.stderr)


LOGGER = logging.getLogger("zarrloader")
LOGGER.addHandler(_StandardError())


def notice(message: str) -> None:
    LOGGER.warning("%s", printable_lines(message))


def is_quiet() -> bool:
    """Whether notices are turned off. Hints and progress bars go with them."""
    return not LOGGER.isEnabledFor(logging.WARNING)


def optional_number(value: int | None, option: str, least: int = 0) -> int | None:
    return None if value is None else whole_number(value, option, least)
