"""`File.open`: a seekable file for a thread that may block, whose ranges are fetched on an event loop."""

import io
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from asyncdata.errors import StorageError, redact
from asyncdata.runtime.failed_reads import failed_reads
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.loop_calls import LoopCall
from asyncdata.runtime.metrics import Meter, retrying
from asyncdata.storage.file import File, absolute, public_url, unmasked
from asyncdata.storage.open_options import OpenOptions
from asyncdata.storage.options import check_access
from asyncdata.storage.seekable import BLOCK, BlockCache, Content, RawFile
from asyncdata.storage.storage import Storage
from asyncdata.storage.transfer import Transfer

T = TypeVar("T")


def open_file(
    file: File, listed: OpenOptions | None, options: Mapping[str, Any] | None, transfer: Transfer | None
) -> io.BufferedReader:
    try:
        return _open(file, listed, options, transfer)
    except StorageError as error:
        if (reads := failed_reads.get()) is not None:
            reads[error] = error, True
        raise


def _open(
    file: File, listed: OpenOptions | None, options: Mapping[str, Any] | None, transfer: Transfer | None
) -> io.BufferedReader:
    file = replace(file, url=absolute(unmasked(file.url)))
    name = redact(public_url(file.url))
    options = check_access("open", options, transfer, [file.url])
    if listed:
        options, transfer = listed.options if options is None else options, transfer or listed.transfer
    if listed and options is None:
        raise StorageError(
            f"Cannot read {name}: this File was pickled without its storage_options, which may hold secrets. "
            "Pass them to open()."
        )

    def begin(work: Callable[[Storage, Resources], Awaitable[T]]) -> LoopCall[T]:
        return LoopCall("File.open()", lambda held: work(Storage.of(held, options, transfer), held))

    if file.size is None or file.version is None:
        file = begin(partial(_pinned, file)).result()
    else:
        LoopCall.check("File.open()")
    # Without both, only the bytes of one reply are sure to belong together.
    if file.size is None or file.version is None:
        try:
            copy = _Copy()
            raw = _Watched(name, begin(partial(copy.fill, file)).result(), copy)
        except OSError as error:
            raise StorageError(f"Cannot copy {name} to a temporary file: {error.strerror}.") from error
    else:
        cache = BlockCache(file.size, lambda *edges: _Range(begin(partial(_get, file, *edges))))
        raw = _Watched(name, file.size, cache)
    return _Opened(raw, BLOCK)


class _Watched(RawFile):
    """It tells the current call of a failure. A library's own threads have none, and tell the opener's."""

    def __init__(self, name: str, size: int, content: Content) -> None:
        super().__init__(name, size, content)
        self._opener = failed_reads.get()
        if self._opener is not None:
            self._opener.has_files = True

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except Exception as error:
            self.tell_of(error, is_shown=False)
            raise

    def tell_of(self, failure: Exception, is_shown: bool) -> None:
        if (reads := failed_reads.get(self._opener)) is not None:
            reads[self] = failure, is_shown


class _Opened(io.BufferedReader):
    raw: _Watched

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.close()
        if (failure := self.raw.failure) and isinstance(error, Exception | None):
            self.raw.tell_of(failure, is_shown=True)
            raise failure from None


async def _pinned(file: File, storage: Storage, _: Resources) -> File:
    if (found := await storage.stat(file.url)) is None:
        raise StorageError(f"Cannot read {redact(file.url)}: there is no such file.")
    size = found.size if file.size is None else file.size
    return replace(file, size=size, version=file.version or found.version)


async def _get(file: File, start: int, stop: int, storage: Storage, _: Resources) -> memoryview:
    data = await storage.get_range(file, start, stop)
    (retrying.get() or Meter()).bytes += len(data)
    return data


class _Range:
    def __init__(self, call: LoopCall[memoryview]) -> None:
        self._call, self._is_given = call, False

    def __next__(self) -> memoryview:
        if self._is_given:
            raise StopIteration
        self._is_given = True
        return self._call.result()

    def close(self) -> None:
        self._call.cancel()


class _Copy:
    """A whole file, in a temporary one that has no name."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    async def fill(self, file: File, storage: Storage, resources: Resources) -> int:
        self._file.seek(size := 0)
        async with aclosing(storage.read(file)) as pieces:
            async for piece in pieces:
                size += await resources.threads.run(self._file.write, piece)
                (retrying.get() or Meter()).bytes += len(piece)
        return self._file.truncate(size)

    def readinto(self, offset: int, view: memoryview) -> int:
        self._file.seek(offset)
        return self._file.readinto(view)

    def close(self) -> None:
        self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self.close()
