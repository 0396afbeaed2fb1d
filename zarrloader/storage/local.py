"""``LocalStorage``, the ``Storage`` for a folder on a local disk or a mount."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from zarrloader.errors import NotFlushed, StorageError
from zarrloader.storage.base import ByteReader, ObjectInfo, Storage, Write
from zarrloader.storage.durable import flush_folder, make_folder, start_write_back
from zarrloader.storage.exclusive import name_unless_taken, pause, temporary_beside
from zarrloader.text import notice

_MOST_BUFFERS = 1024  # IOV_MAX
#: The operating system puts these in folders that their owner thinks of as empty.
_SYSTEM_NAMES = {".DS_Store", "lost+found"}
#: A large file is sent to the disk in steps of this size, so that its final flush has little left to wait for.
_WRITE_BACK_BYTES = 8 << 20
#: The next step for each error that is caused by the state of the machine, and not by a file or a path.
REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space"),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Close other files or raise the limit (`ulimit -n`)"),
    **dict.fromkeys((errno.ESTALE, errno.ENOTCONN), "Check that its file system is still mounted"),
    errno.ENOMEM: "Free some memory",
}


def disk_error(verb: str, path: str, error: OSError) -> StorageError:
    step = REMEDIES.get(error.errno or 0, "Check the path and its permissions")
    return StorageError(f"Cannot {verb} {path}: {error.strerror or error}. {step}, then run it again.")


@contextmanager
def _explained(verb: str, path: str) -> Iterator[None]:
    """Turn any ``OSError`` into one of the two errors that ``Storage`` promises."""
    try:
        yield
    except OSError as error:
        if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
            raise FileNotFoundError(path) from None
        raise disk_error(verb, path, error) from error


def _flush(folders: Iterable[str], changed: str) -> None:
    try:
        for folder in folders:
            flush_folder(folder)
    except OSError as error:
        raise NotFlushed(str(disk_error("write", changed, error))) from error


def _transfer(call: Callable[[Sequence[Any], int], int], buffers: Sequence[Any]) -> int:
    """Repeat ``preadv`` or ``writev``, which may stop early, until the buffers are used up or the file ends."""
    rest = [buffer for buffer in buffers if len(buffer)]
    done = 0
    while rest:
        count = call(rest[:_MOST_BUFFERS], done)
        if not count:
            break
        done += count
        _drop_bytes(rest, count)
    return done


def _drop_bytes(buffers: list[Any], count: int) -> None:
    """Take ``count`` bytes off the front of a list of buffers."""
    whole = 0
    while whole < len(buffers) and count >= len(buffers[whole]):
        count -= len(buffers[whole])
        whole += 1
    del buffers[:whole]
    if count:
        buffers[0] = memoryview(buffers[0])[count:]


class FileReader(ByteReader):
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._fd = os.open(path, os.O_RDONLY)
        except OSError:
            with _explained("read", path):  # entered only after a failure, because entering takes as long as opening
                raise

    def read(self, start: int, count: int) -> bytes:
        try:
            data = os.pread(self._fd, count, start)
            while len(data) < count:  # a read may stop early without being at the end
                more = os.pread(self._fd, count - len(data), start + len(data))
                if not more:
                    break
                data += more
        except OSError as error:
            raise disk_error("read", self.path, error) from error
        return data

    def read_into(self, start: int, buffers: Sequence[Any]) -> int:
        try:
            # One call nearly always reads everything, which saves going through the buffers again.
            if len(buffers) <= _MOST_BUFFERS:
                count = os.preadv(self._fd, buffers, start)
                if count == sum(map(len, buffers)):
                    return count
            return _transfer(lambda rest, done: os.preadv(self._fd, rest, start + done), buffers)
        except OSError as error:
            raise disk_error("read", self.path, error) from error

    def close(self) -> None:
        os.close(self._fd)


def _entry(status: os.stat_result) -> ObjectInfo:
    return ObjectInfo(status.st_size, str(status.st_mtime_ns), status.st_mtime, None, status.st_ctime_ns)


def dead_link(path: str) -> ObjectInfo | None:
    """Describe a symbolic link that leads nowhere. The result is None for any other path."""
    if os.path.exists(path):
        return None
    try:
        return _entry(os.lstat(path))._replace(dead_link=os.readlink(path))
    except OSError:
        return None


class LocalStorage(Storage):
    remote = False

    def __init__(self, root: str) -> None:
        self.url = root

    def open(self, key: str) -> ByteReader:
        return FileReader(self.name(key))

    def read(self, key: str) -> bytes:
        with _explained("read", self.name(key)), open(self.name(key), "rb") as file:
            return file.read()

    def stat(self, key: str) -> ObjectInfo | None:
        try:
            status = os.stat(self.name(key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise disk_error("read", self.name(key), error) from error
        return _entry(status) if stat.S_ISREG(status.st_mode) else None

    def list(self, folder: str = "") -> dict[str, ObjectInfo]:
        found: dict[str, ObjectInfo] = {}
        self._walk(folder, found, frozenset())
        return found

    def _walk(self, folder: str, found: dict[str, ObjectInfo], above: frozenset[str]) -> None:
        path = self.name(folder)
        real = os.path.realpath(path)
        if real in above:  # a link back to a parent
            return
        with suppress(FileNotFoundError), _explained("read", path), os.scandir(path) as items:
            for item in items:
                key = f"{folder}/{item.name}" if folder else item.name
                if item.is_dir():
                    self._walk(key, found, above | {real})
                elif item.is_file():
                    try:
                        found[key] = _entry(item.stat())
                    except FileNotFoundError:
                        continue
                elif entry := dead_link(item.path):  # listed, so that an ingest reports it and does not skip it
                    found[key] = entry

    def keys_without_following(self, folder: str = "") -> Sequence[str]:
        path = self.name(folder)
        keys: list[str] = []
        if folder and os.path.islink(path):
            return [f"{folder}/"]
        # A folder that may not be read, such as lost+found, is not one that we wrote.
        unreadable = suppress(FileNotFoundError, NotADirectoryError, PermissionError)
        with _explained("read", path), unreadable, os.scandir(path) as items:
            for item in items:
                key = f"{folder}/{item.name}" if folder else item.name
                keys += self.keys_without_following(key) if item.is_dir() else [key]
        return keys

    def child(self, folder: str) -> Storage:
        return LocalStorage(self.name(folder))

    def is_empty(self, ignoring: str) -> bool:
        if not os.path.isdir(self.url):
            return not os.path.lexists(self.url)
        with _explained("read", self.url):
            return set(os.listdir(self.url)) <= {ignoring, *_SYSTEM_NAMES}

    @contextmanager
    def _staged(self, key: str, publish: Callable[[str, str], None], flushes: bool = True) -> Iterator[Write]:
        """Write a temporary file beside the key's file. Once it is on the disk, ``publish`` gives it the final name."""
        path = self.name(key)
        folder, temporary = os.path.dirname(path), temporary_beside(path)
        with _explained("write", path):
            make_folder(folder)
            file = open(temporary, "xb", buffering=0)  # noqa: SIM115
        written = written_back = 0

        def write(buffers: Sequence[Any]) -> None:
            nonlocal written, written_back
            with _explained("write", path):
                written += _transfer(lambda rest, _: os.writev(file.fileno(), rest), buffers)
            if flushes and written - written_back >= _WRITE_BACK_BYTES:
                start_write_back(file.fileno(), written_back, written - written_back)
                written_back = written

        try:
            yield write
            with _explained("write", path):
                if flushes:
                    os.fsync(file.fileno())
                file.close()  # SMB renames no file that is open
                publish(temporary, path)
            _flush([folder] if flushes else [], path)
        finally:
            with suppress(OSError):
                file.close()
            with suppress(OSError):
                os.unlink(temporary)

    def writer(self, key: str) -> AbstractContextManager[Write]:
        return self._staged(key, os.replace)

    def write(self, key: str, data: bytes) -> None:
        with self.writer(key) as write:
            write([data])

    def write_unflushed(self, key: str, buffers: Sequence[Any]) -> None:
        with self._staged(key, os.replace, flushes=False) as write:
            write(buffers)

    def create(self, key: str, data: bytes) -> bool:
        while True:
            try:
                with self._staged(key, name_unless_taken) as write:
                    write([data])
            # A manifest is committed by creating a file, so the caller must still learn whether it won.
            except NotFlushed as error:
                notice(f"{self.name(key)} may not survive a power cut. {error}")
            with suppress(FileNotFoundError):
                return self.read(key) == data
            pause()  # two competing processes have both failed

    def delete(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        for key in keys:
            with _explained("delete", self.name(key)), suppress(FileNotFoundError):
                os.unlink(self.name(key))
        self._flush_and_prune(keys)

    def move(self, pairs: Iterable[tuple[str, str]]) -> None:
        pairs = list(pairs)
        for old, new in pairs:
            with _explained("write", self.name(new)):
                os.makedirs(os.path.dirname(self.name(new)), exist_ok=True)
                os.replace(self.name(old), self.name(new))
        parents = {"/".join(new.split("/")[:depth]) for _, new in pairs for depth in range(new.count("/") + 1)}
        _flush(map(self.name, parents), self.url)
        self._flush_and_prune([old for old, _ in pairs])

    def _flush_and_prune(self, gone: Sequence[str]) -> None:
        """Flush the folders of removed objects, and remove the folders that are now empty, as a bucket would."""
        folders = {os.path.dirname(key) for key in gone}
        try:
            _flush(map(self.name, folders), self.url)
        finally:
            for folder in folders:
                with suppress(OSError):
                    while folder:
                        os.rmdir(self.name(folder))
                        folder = os.path.dirname(folder)

    def make_folder(self, folder: str) -> None:
        with _explained("write", self.url):
            make_folder(self.name(folder))

    def scratch(self) -> str | None:
        # The system's temporary folder is often small, or held in memory.
        return self.url if os.access(self.url, os.W_OK) else None
