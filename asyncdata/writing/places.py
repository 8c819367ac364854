"""The folder that shards go to, on a local disk or in a store."""

import contextlib
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import IO, Any

from asyncdata.errors import FormatError, StorageError, redact, require
from asyncdata.storage.file import is_local, scheme_of
from asyncdata.storage.storage import scrub
from asyncdata.writing.names import Names

_EXTRAS = {"gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs"), "hf": ("huggingface_hub", "hf")}
_EXTRAS |= dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure"))
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")
"""They have no folders, and show an upload only once it is complete."""


class Place(ABC):
    """Every name is that of a file in the folder."""

    def __init__(self, names: Names, options: Mapping[str, Any]) -> None:
        self._names, self._options = names, options

    @abstractmethod
    def list(self) -> list[str]: ...

    @abstractmethod
    def spool(self, name: str) -> IO[bytes]:
        """A local file for a shard's bytes, which the caller removes."""

    @abstractmethod
    def publish(self, spool: IO[bytes], name: str) -> None:
        """Show all of `spool` at once, unless the name is taken."""

    @abstractmethod
    def move(self, old: str, new: str) -> None: ...

    @abstractmethod
    def remove(self, name: str) -> None: ...

    @contextlib.contextmanager
    def explained(self, verb: str, name: str = "") -> Iterator[None]:
        """Turn a client's error, which may quote credentials, into ours."""
        url = redact(self._names.folder + name)
        try:
            yield
        except (ImportError, FormatError):  # They say what to install, or which sample is at fault.
            raise
        except _Taken:
            raise FileExistsError(f"{url} has appeared meanwhile. Give each writer its own names.") from None
        except Exception as error:
            detail = scrub(f"{type(error).__name__}: {error}", self._options)
            raise StorageError(f"Cannot {verb} {url}: {detail}") from None


class _Taken(Exception):
    """Another writer was quicker."""


def place_for(names: Names, options: Mapping[str, Any]) -> Place:
    return (_Disk if is_local(names.folder) else _Store)(names, options)


class _Disk(Place):
    def list(self) -> list[str]:
        os.makedirs(self._names.folder, exist_ok=True)
        return os.listdir(self._names.folder)

    def spool(self, name: str) -> IO[bytes]:
        return open(self._path(self._names.hidden(name)), "xb")

    def publish(self, spool: IO[bytes], name: str) -> None:
        spool.flush()
        os.fsync(spool.fileno())
        try:
            os.link(spool.name, self._path(name))  # Unlike renaming, it never replaces.
        except OSError:  # Some disks have no links.
            if os.path.lexists(self._path(name)):
                raise _Taken from None
            spool.close()
            os.rename(spool.name, self._path(name))

    def move(self, old: str, new: str) -> None:
        os.rename(self._path(old), self._path(new))

    def remove(self, name: str) -> None:
        os.unlink(self._path(name))

    def _path(self, name: str) -> str:
        return self._names.folder + name


class _Store(Place):
    def __init__(self, names: Names, options: Mapping[str, Any]) -> None:
        import fsspec

        super().__init__(names, options)
        scheme = scheme_of(names.folder)
        self._flat = scheme in _OBJECT_STORES
        if needed := _EXTRAS.get(scheme):
            require(*needed, f"Writing to {scheme}://")
        with self.explained("write to"):
            # fsspec's cache keeps it. Collected, s3fs would close its session on whatever loop is running.
            own = {"use_listings_cache": False}
            self._fs, folder = fsspec.core.url_to_fs(names.folder, **{**options, **own})
        self._folder = folder.rstrip("/") + "/"
        self._renames = not self._flat and type(self._fs).mv is not fsspec.AbstractFileSystem.mv

    def list(self) -> list[str]:
        if not self._flat:
            self._fs.makedirs(self._folder, exist_ok=True)
        try:
            return [path.rpartition("/")[2] for path in self._fs.ls(self._folder, detail=False)]
        except FileNotFoundError:
            return []

    def spool(self, name: str) -> IO[bytes]:
        descriptor, path = tempfile.mkstemp(".part", "asyncdata-")
        os.close(descriptor)
        return open(path, "wb")

    def publish(self, spool: IO[bytes], name: str) -> None:
        spool.close()
        if self._fs.exists(self._folder + name):
            raise _Taken
        if self._flat:
            self._fs.put_file(spool.name, self._folder + name)
            return
        hidden = self._names.hidden(name)
        try:
            self._fs.put_file(spool.name, self._folder + hidden)
            self.move(hidden, name)
        except BaseException:
            with contextlib.suppress(Exception):
                self.remove(hidden)
            raise

    def move(self, old: str, new: str) -> None:
        if self._renames:
            self._fs.mv(self._folder + old, self._folder + new)
        else:  # fsspec's own `mv` would take brackets in a name for a glob.
            self._fs.cp_file(self._folder + old, self._folder + new)
            self.remove(old)

    def remove(self, name: str) -> None:
        self._fs.rm_file(self._folder + name)
