"""Makes sure that a call which has committed its change returns normally.

If such a call raised an error, its caller would assume that nothing had changed, and would make the change again.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from zarrloader.text import notice


@contextmanager
def after_commit(what: str) -> Iterator[None]:
    """Turn a failure in some work that follows a commit into a notice. ``what`` names the work."""
    try:
        yield
    except Exception as error:
        notice(f"The change is committed, but {what} failed: {error}")
