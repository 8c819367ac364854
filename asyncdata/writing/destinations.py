"""Where shards go: their names, and their folder on a local disk or in a store."""

import contextlib
import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import IO, Any

from asyncdata.errors import FormatError, StorageError, brief, redact, require
from asyncdata.storage.file import absolute, folder_of, is_local, origin_of, scheme_of
from asyncdata.storage.storage import scrub

_NUMBER = re.compile(r"\{0?(?::(0\d{1,2})?d?)?\}")
_HIDDEN = re.compile(r"\.(.+)\.[0-9a-f]{16}\.part")

_EXTRAS = {"gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs"), "hf": ("huggingface_hub", "hf")}
_EXTRAS |= dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure"))
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")
"""They have no folders, and show an upload only once it is complete."""


class ShardNames:
    """A URL whose last part may have a place for the shard's number."""

    def __init__(self, url: Any) -> None:
        text = os.fspath(url) if isinstance(url, os.PathLike) else url
        if not isinstance(text, str):
            raise TypeError(f"write's url must be a path or a URL, not {brief(url)}.")
        self.last = text.rpartition("/")[2]
        if not self.last or "\0" in text or text == origin_of(text):
            raise ValueError(f"write's url must end in a name such as 'out-{{:05}}.tar', not {brief(text)}.")
        if re.search(r"[{}]", folder_of(text) + _NUMBER.sub("", self.last, 1)) or re.search(
            r"%(0\d+)?d\b", self.last
        ):
            raise ValueError(
                "write's url takes the shard's number once, in its last part, as in 'out-{:05}.tar'. "
                f"It is {brief(text)}."
            )
        self.folder = absolute(folder_of(text) or ".").removesuffix("/") + "/"
        self.numbered = _NUMBER.search(self.last) is not None
        self._pattern = re.compile("[0-9]+".join(map(re.escape, _NUMBER.split(self.last)[::2])))
        self._run = os.urandom(8).hex()

    def shard(self, number: int) -> str:
        return self.last.format(number)

    def hidden(self, name: str) -> str:
        """Where a shard waits until it may be seen. Listings leave such names out."""
        return f".{name}.{self._run}.part"

    def is_shard(self, name: str) -> bool:
        return self._pattern.fullmatch(name) is not None

    def is_leftover(self, name: str) -> bool:
        match = _HIDDEN.fullmatch(name)
        return match is not None and (self.is_shard(match[1]) or self.is_leftover(match[1]))


class Destination(ABC):
    """The shards' folder. Every name is that of a file in it."""

    def __init__(self, names: ShardNames, options: Mapping[str, Any]) -> None:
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
        except _NameTaken:
            raise FileExistsError(f"{url} has appeared meanwhile. Give each writer its own names.") from None
        except Exception as error:
            detail = scrub(f"{type(error).__name__}: {error}", self._options)
            raise StorageError(f"Cannot {verb} {url}: {detail}") from None


class _NameTaken(Exception):
    """Another writer was quicker."""


def destination_for(names: ShardNames, options: Mapping[str, Any]) -> Destination:
    return (_LocalDestination if is_local(names.folder) else _RemoteDestination)(names, options)


class _LocalDestination(Destination):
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
                raise _NameTaken from None
            spool.close()
            os.rename(spool.name, self._path(name))

    def move(self, old: str, new: str) -> None:
        os.rename(self._path(old), self._path(new))

    def remove(self, name: str) -> None:
        os.unlink(self._path(name))

    def _path(self, name: str) -> str:
        return self._names.folder + name


class _RemoteDestination(Destination):
    def __init__(self, names: ShardNames, options: Mapping[str, Any]) -> None:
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
            raise _NameTaken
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
