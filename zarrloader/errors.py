"""Every error and warning that the package raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class ZarrloaderError(Exception):
    """Base of every error that zarrloader raises on purpose."""


class UsageError(ZarrloaderError, ValueError):
    """An argument is wrong, whatever the data holds. The command line exits with status 2."""


class RowError(UsageError, IndexError):
    """A row number is out of range."""


class SourceError(ZarrloaderError):
    """The sources cannot be ingested as asked."""


class DamagedSource(SourceError):
    """One source is unreadable in itself, so ``on_error="skip"`` may leave it out."""

    def __init__(self, url: str, cause: str) -> None:
        super().__init__(url, cause)
        self.url, self.cause = url, cause

    def __str__(self) -> str:
        return f"Cannot read {self.url}: {self.cause}. Replace the file, or pass --on-error skip to leave it out."


class UnreadSource(DamagedSource):
    """One source is healthy, but of a kind that is not read. ``cause`` names the kind and a way in."""

    def __str__(self) -> str:
        return f"Cannot read {self.url}: {self.cause}. To go on without it, pass --on-error skip."


class DeadLink(DamagedSource):
    """A symbolic link leads nowhere. It may stand for a file or for a whole folder."""

    def __str__(self) -> str:
        return f"Cannot read {self.url}: {self.cause}. Restore its target, or pass --on-error skip to leave it out."


class ChangedSource(DamagedSource):
    """One source is no longer the file whose header was read."""

    def __init__(self, url: str, cause: str = "it changed while it was being read") -> None:
        super().__init__(url, cause)

    def __str__(self) -> str:
        return f"Cannot read {self.url}: {self.cause}. Run the same command again once nothing is writing to it."


class ReadAgain(SourceError):
    """A source's values contradict what was planned from its header, so the ingest starts again with these changes.

    ``dtypes`` are further entries for ``dtype``, and ``with_gaps`` names integer variables that have missing values.
    """

    def __init__(self, message: str, dtypes: dict[str, str] | None = None, with_gaps: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.dtypes, self.with_gaps = dtypes or {}, with_gaps


class StorageError(ZarrloaderError):
    """A disk or a bucket refused a request."""


class NotFlushed(StorageError):
    """A change has been made and can be seen, but the disk has not confirmed that it would survive a power cut."""


class Refused(StorageError):
    """The credentials do not allow a request."""


class CannotList(StorageError):
    """Objects may be readable by name, but the server will not say which there are."""


class StoreError(ZarrloaderError):
    """A repository is missing, unfinished, damaged or in the way."""


class AlreadyExists(StoreError):
    """A new repository was asked for where there is one."""


class Outdated(StoreError):
    """Another writer changed the repository after this one had read it."""


class ManifestError(ZarrloaderError):
    """A manifest is missing or invalid, or an edit cannot be applied."""


class StateError(ZarrloaderError):
    """A saved loader state does not fit the loader."""


class ZarrloaderWarning(UserWarning):
    """Something works, but probably not as intended."""


class MissingExtra(ZarrloaderError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs {error.name or extra}, which is not installed. Run: pip install 'zarrloader[{extra}]'"
        ) from error
