"""Where indexes are kept, and who is making which. Every call blocks.

Claims only save work: two scans of one file give the same index, and each appears at once.
"""

import hashlib
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any

from asyncdata.errors import StorageError
from asyncdata.formats.index import KEY_BYTES, BadIndex, IndexHeader, IndexReader
from asyncdata.storage import Transfer, absolute, is_local, public_url
from asyncdata.storage.file import as_folder
from asyncdata.storage.options import options_for

if sys.platform != "win32":
    import fcntl
if TYPE_CHECKING:
    from asyncdata.writing.destinations import Destination

HEARTBEAT = 2.0
"""How often a claim is renewed, in seconds."""
PATIENCE = 5 * HEARTBEAT
"""A claim that is not renewed for so long is void, by the clock of whoever waits."""
_OWN_NAME = re.compile(rf"[0-9a-f]{{{2 * KEY_BYTES}}}\.(index|claim|[0-9a-f]{{8}}\.part)")


def default_folder() -> str:
    caches = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(caches if os.path.isabs(caches) else absolute("~/.cache"), "asyncdata", "indexes")


def name_of(key: bytes, kind: str = "index") -> str:
    return f"{key.hex()}.{kind}"


def is_index_file(url: str) -> bool:
    """By its name, since the folder may be the data's own, or be reached by another path."""
    return url.endswith((".index", ".claim", ".part")) and bool(_OWN_NAME.fullmatch(os.path.basename(url)))


class IndexFolder:
    """A folder on this machine. With a `url`, it holds copies of the indexes that lie there."""

    def __init__(self, index: str | None) -> None:
        self.url = None if index is None or is_local(index) else as_folder(index)
        if self.url:
            name = hashlib.blake2b(public_url(self.url).encode(), digest_size=8).hexdigest()
            index = os.path.join(default_folder(), name)
        self.path = as_folder(absolute(index or default_folder()))

    def open(self, key: bytes) -> closing[IndexReader]:
        return closing(IndexReader(self.path + name_of(key), key))

    def header(self, key: bytes) -> IndexHeader | None:
        try:
            with self.open(key) as index:
                return index.header
        except BadIndex:
            return None

    @contextmanager
    def writing(self, key: bytes) -> Iterator[IO[bytes]]:
        """A file that becomes the index unless the block raises."""
        path = self.path + name_of(key, f"{os.urandom(4).hex()}.part")
        try:
            with self.explained():
                os.makedirs(self.path, exist_ok=True)
                with open(path, "xb") as file:
                    yield file
                os.replace(path, self.path + name_of(key))
        finally:
            with suppress(OSError):
                os.unlink(path)

    def discard(self, key: bytes) -> None:
        with suppress(OSError):
            os.unlink(self.path + name_of(key))

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot keep an index in {self.path}: {error.strerror or error}. Give Records another "
                "folder as index=, or set XDG_CACHE_HOME."
            ) from None


class _Waits:
    """Tells a claim that is being renewed from one that is not, without comparing two machines' clocks."""

    def __init__(self) -> None:
        self._seen: dict[bytes, tuple[object, float]] = {}

    def is_void(self, key: bytes, mark: object) -> bool:
        if key not in self._seen or self._seen[key][0] != mark:
            self._seen[key] = mark, time.monotonic()
        return time.monotonic() - self._seen[key][1] > PATIENCE


class LocalClaims:
    """A claim is a lock on a file, which ends with its process. Touching the file renews it."""

    def __init__(self, folder: IndexFolder) -> None:
        self._folder, self._waits = folder, _Waits()
        self._held: dict[bytes, IO[bytes]] = {}

    def take(self, key: bytes) -> bool:
        with suppress(OSError):  # Without a claim the scan goes on, and says what is wrong with the folder.
            os.makedirs(self._folder.path, exist_ok=True)
            file = self._held[key] = open(self._path(key), "ab")  # noqa: SIM115
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                with self._held.pop(key):
                    return self._waits.is_void(key, os.fstat(file.fileno()).st_mtime_ns)
        return True

    def renew(self, key: bytes) -> None:
        with suppress(OSError):
            os.utime(self._path(key))

    def release(self, key: bytes) -> None:
        if file := self._held.pop(key, None):
            with file, suppress(OSError):
                os.unlink(self._path(key))

    def close(self) -> None:
        for key in list(self._held):
            self.release(key)

    def _path(self, key: bytes) -> str:
        return self._folder.path + name_of(key, "claim")


class RemoteFolder:
    """Writes to an index URL. A claim is an object, and other contents renew it."""

    def __init__(self, url: str, options: Mapping[str, Any], transfer: Transfer) -> None:
        self._arguments = url, options_for(url, options), transfer
        self._waits, self._lock = _Waits(), threading.Lock()
        self._made: Destination | None = None

    def take(self, key: bytes, version: str | None) -> bool:
        """`version` is that of the claim which is there, if any."""
        is_void = self._waits.is_void(key, version)  # Also one that is in the way, but cannot be seen.
        if version is not None and not is_void:
            return False
        try:
            self._claim(key, replace=is_void)
        except FileExistsError:
            return False
        return True

    def renew(self, key: bytes) -> None:
        with suppress(StorageError):
            self._claim(key, replace=True)

    def release(self, key: bytes) -> None:
        with suppress(StorageError):
            self._destination().remove(name_of(key, "claim"))

    def upload(self, key: bytes, file: IO[bytes]) -> None:
        self._destination().publish(file, name_of(key), replace=True)

    def close(self) -> None:
        if self._made:
            self._made.close()

    def _claim(self, key: bytes, replace: bool) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(os.urandom(16))
            self._destination().publish(file, name_of(key, "claim"), replace)

    def _destination(self) -> "Destination":
        from asyncdata.writing.write import destination_for  # Writing is built on the sources.

        with self._lock:
            self._made = self._made or destination_for(self._arguments[0])(*self._arguments)
            return self._made
