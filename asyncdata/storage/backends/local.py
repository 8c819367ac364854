"""Files on this machine."""

import os
import stat
from collections.abc import AsyncGenerator, Iterator
from itertools import islice

from asyncdata.storage.backends.base import BlockingBackend, Fault, FaultKind, FileInfo, Query, folder_entry
from asyncdata.storage.file import absolute
from asyncdata.storage.patterns import is_hidden

_PAGE = 1000


class Local(BlockingBackend):
    async def scan(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        entries = _walk(query, frozenset())
        while page := await self.call(lambda: list(islice(entries, _PAGE))):
            yield page

    def stat_blocking(self, url: str) -> FileInfo | None:
        status = os.stat(url)
        return None if stat.S_ISDIR(status.st_mode) else _entry(url, status)

    def read_blocking(self, url: str, start: int, stop: int) -> tuple[bytes, FileInfo]:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        descriptor = os.open(url if url.startswith("/") else absolute(url), os.O_RDONLY | os.O_NONBLOCK)
        try:
            before = _entry(url, status := os.fstat(descriptor))
            data = os.pread(descriptor, max(0, min(stop, status.st_size) - start), start)
            if _entry(url, os.fstat(descriptor)) != before:
                raise Fault(FaultKind.CHANGED)
            return data, before
        finally:
            os.close(descriptor)


def _entry(url: str, status: os.stat_result) -> FileInfo:
    if not stat.S_ISREG(status.st_mode):
        raise Fault(FaultKind.REFUSED, "it is not a regular file")
    # Not the inode, which mounted buckets and network drives do not keep steady.
    return FileInfo(url, status.st_size, f"{status.st_mtime_ns:x}-{status.st_size:x}", status.st_mtime)


def _walk(query: Query, above: frozenset[tuple[int, int]]) -> Iterator[FileInfo]:
    """Follows links, except those that lead back to a folder `above`."""
    folder, stem, depth = query
    try:
        status = os.stat(folder)
        if (identity := (status.st_dev, status.st_ino)) in above:
            return
        children = os.scandir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return
    except PermissionError:
        if above and (is_hidden(name := os.path.basename(folder[:-1])) or name == "lost+found"):
            return
        raise Fault(FaultKind.DENIED, folder) from None
    with children:
        for child in children:
            if not child.name.startswith(stem):
                continue
            if not child.is_dir():
                yield from _file(child)
            elif depth == 1:
                yield folder_entry(child.path)
            else:
                yield from _walk(Query(child.path + "/", "", depth and depth - 1), above | {identity})


def _file(child: os.DirEntry[str]) -> Iterator[FileInfo]:
    try:
        if stat.S_ISREG((status := child.stat()).st_mode):
            yield _entry(child.path, status)
    except FileNotFoundError:
        if child.is_symlink():  # Reading a broken link will fail, which beats losing it in silence.
            yield FileInfo(child.path, None, None, 0.0)
