"""The folder that shards go to, on a local disk or in a store."""

import asyncio
import contextlib
import os
import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import IO, Any, TypeVar

from asyncdata.errors import Error, StorageError, redact, require
from asyncdata.runtime.loop import LoopThread
from asyncdata.runtime.signals import stop
from asyncdata.storage import File, Storage, Transfer, pauses, scheme_of, scrub
from asyncdata.storage.backends.base import Backend, Query, describe, from_status
from asyncdata.storage.retry import FIRST_CONTACT
from asyncdata.storage.shard_names import hidden
from asyncdata.storage.unfinished import load_record
from asyncdata.storage.write_record import WriteRecord, encode_record

T = TypeVar("T")

_EXTRAS = {"gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs"), "hf": ("huggingface_hub", "hf")}
_EXTRAS |= dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure"))
"""These have no folders, and show an upload only once it is complete."""


class NameTaken(FileExistsError):
    """Another writer was quicker."""


class WritingStorage(Storage):
    """Requests that change a store are retried and explained in the same way as those that read it."""

    async def retried(self, verb: str, url: str, attempt: Callable[[Backend], Awaitable[T]]) -> T:
        retry = self._retry()
        while True:
            backend, ticket = None, self._watchdog.begin(verb, url)
            try:
                backend = await self._backends.connect(url)
                with contextlib.suppress(TimeoutError):  # Tidying up after an error waits out no long pause.
                    await asyncio.wait_for(pauses.wait(backend.store(url)), self._access.transfer.retry_for)
                return await attempt(backend)
            except NameTaken:
                raise
            except Exception as error:
                await self._recover(error, backend, retry, File(url), verb)
            finally:
                self._watchdog.end(ticket)


class Destination(ABC):
    """Every name is that of a file in `folder`. Calls block, and each may be repeated without harm."""

    def __init__(self, folder: str, options: Mapping[str, Any], transfer: Transfer) -> None:
        self.folder, self._options = folder, options
        self._loop = LoopThread()
        # It is s3fs's client that uploads, and what is read here must not come from a cache.
        self._transfer = replace(transfer, engine="fsspec", cache_dir=None, cache_size=None)

    def close(self) -> None:
        self._loop.close()

    def hurry(self) -> None:
        """What follows only tidies up, and must not keep an error or Ctrl-C waiting through an outage."""
        self._transfer = replace(self._transfer, retry_for=min(self._transfer.retry_for, FIRST_CONTACT))

    def list(self) -> dict[str, int]:
        """The size of each file."""

        async def scan() -> dict[str, int]:
            pages = self._storage.scan(Query(self.folder, depth=1))
            return {info.url[len(self.folder) :]: info.size or 0 async for page in pages for info in page}

        try:
            return self._run(scan)
        except StorageError as error:
            raise StorageError(f"Cannot write to {redact(self.folder)}. {error}") from None

    def load(self, name: str) -> WriteRecord | None:
        return self._run(lambda: load_record(self._storage, self.folder + name))

    def save(self, name: str, record: WriteRecord, replace: bool) -> None:
        with contextlib.ExitStack() as stack:
            with self.explained(name):
                stack.callback(self.drop, spool := self.spool(name))
                spool.write(encode_record(record))
            self.publish(spool, name, replace)

    def spool(self, name: str, like: str | None = None) -> IO[bytes]:
        """A local file for the bytes of `name`, with the permissions of `like`. The caller drops it."""
        descriptor, path = tempfile.mkstemp(".part", "asyncdata-")
        os.close(descriptor)
        return open(path, "wb")

    def drop(self, spool: IO[bytes]) -> None:
        with contextlib.suppress(OSError):
            spool.close()
        with contextlib.suppress(OSError):
            os.unlink(spool.name)

    def publish(self, spool: IO[bytes], name: str, replace: bool = False) -> None:
        """Show all of `spool` at once. Without `replace`, a name that is in use raises `NameTaken`."""
        with self.explained(name):
            spool.flush()
        try:
            self._put(spool, name, replace)
        except NameTaken:
            url = redact(self.folder + name)
            raise NameTaken(f"{url} has appeared meanwhile. Give each writer its own names.") from None

    @abstractmethod
    def move(self, old: str, new: str) -> None:
        """Replace `new` at once. If `old` is missing, that has been done."""

    @abstractmethod
    def remove(self, name: str) -> None: ...

    def abort_uploads(self, ours: Callable[[str], bool]) -> None:  # noqa: B027
        """Free what the store keeps of unfinished uploads to these names."""

    @contextlib.contextmanager
    def explained(self, name: str, verb: str = "write") -> Iterator[None]:
        """Turn the error of a disk or a client, which may quote credentials, into ours."""
        try:
            yield
        except (ImportError, Error, NameTaken):
            raise
        except Exception as error:
            detail = scrub(describe(error), self._options)
            raise StorageError(f"Cannot {verb} {redact(self.folder + name)}: {detail}") from None

    @abstractmethod
    def _put(self, spool: IO[bytes], name: str, replace: bool) -> None: ...

    @property
    def _storage(self) -> WritingStorage:
        storage = WritingStorage.of(self._loop.resources, self._options, self._transfer)
        assert isinstance(storage, WritingStorage)
        return storage

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Ctrl-C cancels the work, and waits for it to clean up."""
        tasks: list[Any] = []

        async def run() -> T:
            tasks.append(asyncio.current_task())
            return await work()

        try:
            return self._loop.call(run)
        except BaseException as error:
            if not isinstance(error, Exception):
                self._loop.call(partial(stop, tasks))
            raise

    async def _holds(self, name: str, path: str) -> bool:
        """Whether a file has the bytes at `path`, as after a put whose reply was lost."""
        info = await self._storage.stat(self.folder + name)
        if info is None or info.size != os.path.getsize(path):
            return False
        with open(path, "rb") as file:
            async with contextlib.aclosing(self._storage.read(File(info.url, "", *info[1:3]))) as pieces:
                async for piece in pieces:
                    if file.read(len(piece)) != piece:
                        return False
        return True


class LocalDestination(Destination):
    def spool(self, name: str, like: str | None = None) -> IO[bytes]:
        os.makedirs(self.folder, exist_ok=True)
        file = open(self.folder + hidden(name, os.urandom(8).hex()), "xb")  # noqa: SIM115
        if like:
            _copy_permissions(self.folder + like, file.fileno())
        return file

    def move(self, old: str, new: str) -> None:
        with self.explained(old, "rename"), contextlib.suppress(FileNotFoundError):
            os.replace(self.folder + old, self.folder + new)

    def remove(self, name: str) -> None:
        with self.explained(name, "remove"), contextlib.suppress(FileNotFoundError):
            os.unlink(self.folder + name)

    def _put(self, spool: IO[bytes], name: str, replace: bool) -> None:
        path = self.folder + name
        with self.explained(name):
            os.fsync(spool.fileno())
            if replace or not _link(spool.name, path):
                spool.close()
                os.replace(spool.name, path)
        with contextlib.suppress(OSError):  # A power cut must not undo this step and keep a later one.
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _link(source: str, path: str) -> bool:
    """Unlike renaming, it never replaces. False means that the disk has no links."""
    try:
        os.link(source, path)
    except OSError:
        if os.path.lexists(path):
            raise NameTaken from None
        return False
    return True


def _copy_permissions(path: str, descriptor: int) -> None:
    """As far as the disk and this user's rights allow."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        for owner in (status.st_uid, -1), (-1, status.st_gid):
            with contextlib.suppress(OSError):
                os.fchown(descriptor, *owner)
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
        if hasattr(os, "getxattr"):
            os.setxattr(descriptor, "system.posix_acl_access", os.getxattr(path, "system.posix_acl_access"))


class FsspecDestination(Destination):
    def __init__(self, folder: str, options: Mapping[str, Any], transfer: Transfer) -> None:
        import fsspec

        self.folder, self._options, scheme = folder, options, scheme_of(folder)
        self._flat = scheme in _EXTRAS
        if self._flat:
            require(*_EXTRAS[scheme], f"Writing to {scheme}://")
        with self.explained("", "write to"):
            # fsspec's cache keeps it. Collected, it might close its session on whatever loop is running.
            self._fs, path = fsspec.core.url_to_fs(folder, **{**options, "use_listings_cache": False})
        self._path = path.rstrip("/") + "/"
        self._renames = not self._flat and type(self._fs).mv is not fsspec.AbstractFileSystem.mv
        self._conditional = self._flat and scheme != "hf"
        super().__init__(folder, options, transfer)

    def move(self, old: str, new: str) -> None:
        def move() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._move(old, new)

        self._call("rename", old, move)

    def remove(self, name: str) -> None:
        def remove() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(self._path + name)

        self._call("remove", name, remove)

    def _put(self, spool: IO[bytes], name: str, replace: bool) -> None:
        attempts = 0

        def put() -> None:
            nonlocal attempts
            attempts += 1
            if not replace and self._fs.exists(self._path + name):  # Not every store honours a condition.
                raise NameTaken
            if self._flat:
                mode = {"mode": "create"} if self._conditional and not replace else {}
                try:
                    self._fs.put_file(spool.name, self._path + name, **mode)
                except FileExistsError:
                    attempts += 1  # The client may have sent it twice by itself.
                    raise NameTaken from None
                return
            self._fs.makedirs(self._path, exist_ok=True)
            temporary = hidden(name, os.urandom(8).hex())
            try:
                self._fs.put_file(spool.name, self._path + temporary)
                self._move(temporary, name)
            except BaseException:
                with contextlib.suppress(Exception):
                    self._fs.rm_file(self._path + temporary)
                raise

        try:
            self._call("write", name, put)
        except NameTaken:
            if attempts == 1 or not self._run(partial(self._holds, name, spool.name)):
                raise

    def _move(self, old: str, new: str) -> None:
        if not self._fs.exists(self._path + old):
            raise FileNotFoundError(old)
        if not self._renames:  # fsspec's own `mv` would take brackets in a name for a glob.
            self._fs.cp_file(self._path + old, self._path + new)
            self._fs.rm_file(self._path + old)
            return
        self._fs.mv(self._path + old, self._path + new)

    def _call(self, verb: str, name: str, fn: Callable[[], None]) -> None:
        async def attempt(backend: Backend) -> None:
            try:
                await self._loop.resources.threads.run(fn)
            except Exception as error:
                if isinstance(status := getattr(error, "code", None), int) and status >= 400:  # gcsfs's own.
                    raise from_status(status) from None
                raise

        self._run(lambda: self._storage.retried(verb, self.folder + name, attempt))
