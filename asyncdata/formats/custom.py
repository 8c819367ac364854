"""A format made of the user's own function."""

import inspect
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from asyncdata import checks
from asyncdata.errors import Error, FormatError, brief, redact
from asyncdata.formats.allowance import cache_bytes, step_bytes
from asyncdata.formats.base import ChunkBuilder, Format, Parsed, Source, damage
from asyncdata.formats.streams import ByteStream, close_pieces
from asyncdata.runtime.failed_reads import FailedReads
from asyncdata.runtime.functions import finishing
from asyncdata.runtime.sizing import MOST_BYTES, ChunkSizer
from asyncdata.storage.seekable import CAPACITY, BlockCache, RawFile

_REUSABLE = (np.ndarray, bytearray, memoryview, list, dict)
_BUFFER = 64 << 10
_HEAD = 16 << 20


@dataclass(frozen=True)
class Parser(Format):
    """The records that `fn` yields from a binary file object. It must yield the same ones every time.

    A resume runs `fn` from the start of the file, and drops the records that were given before.

    Args:
        html: Accept a file that begins like an HTML page, which is otherwise taken for a failed download.
    """

    fn: Callable[[BinaryIO], Iterable[Any]]
    html: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        checks.function("Parser's fn", self.fn)
        if inspect.iscoroutinefunction(self.fn) or inspect.isasyncgenfunction(self.fn):
            raise TypeError(f"Parser's fn runs in a thread, so {brief(self.fn)} must not be async.")

    def __repr__(self) -> str:
        return f"Parser(fn={brief(self.fn)})"

    def describe(self) -> str:
        fn = self.fn.func if isinstance(self.fn, partial) else self.fn
        return f"parser({getattr(fn, '__name__', type(fn).__name__)})"

    @property
    def needs_own_thread(self) -> bool:
        return True

    def first_byte(self, cursor: int) -> int:
        return 0

    @property
    def head_bytes(self) -> int:
        return _HEAD

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        ready, pace, count = ChunkBuilder(), ChunkSizer(), 0
        raw = _open(source)
        with (
            closing(io.BufferedReader(raw, _BUFFER)) as file,
            finishing(items := self._run(source, raw, file)),
        ):
            try:
                for count, item in enumerate(items, 1):
                    if count > cursor:
                        ready.items.append(item)
                        ready.cursors.append(count)
                        if len(ready.items) >= pace.size:
                            pace.most_bytes = step_bytes(MOST_BYTES)
                            pace.record(ready.items)
                            yield from ready.flush()
            except Exception:
                yield from ready.flush()
                raise
        yield from ready.flush()
        if count < cursor:
            problem = (
                f"{brief(self.fn)} gave {count} records, but at least {cursor} before the state was saved."
            )
            raise Error(f"{redact(source.url)}: {problem} A parser must yield the same records every time.")

    def _run(self, source: Source, raw: RawFile, file: BinaryIO) -> Iterator[Any]:
        """A failure to get bytes stays what it is, whatever `fn` makes of it. Its own errors are damage."""
        count, last, reads = 0, None, FailedReads.watch()
        reads.has_files = True
        try:
            result: Any = self.fn(file)
            if isinstance(result, str | bytes | Mapping) or not hasattr(result, "__iter__"):
                raise Error(f"Parser's fn must yield records, but {brief(self.fn)} gave {brief(result)}.")
            with finishing(items := iter(result)):
                for item in items:
                    if raw.failure:
                        break
                    if reads:
                        reads.check()
                    if item is last and isinstance(item, _REUSABLE):
                        raise Error(
                            f"{brief(self.fn)} must yield a new object each time, as records are read ahead."
                        )
                    count, last = count + 1, item
                    yield item
            reads.check()
        except Exception as error:
            cause = reads.behind(error)
            if raw.failure is None:
                if cause is not error:
                    raise cause from cause.__cause__
                if isinstance(error, Error | ImportError | MemoryError) and not isinstance(
                    error, FormatError
                ):
                    raise
                reason = redact(f"{type(error).__name__}: {error}")[:300]
                problem = f"{brief(self.fn)} failed after {count} records ({reason})."
                raise damage(source, raw.offset if file.closed else file.tell(), problem) from error
        if raw.failure:
            raise raw.failure


def _open(source: Source) -> RawFile:
    if source.size is None:
        return RawFile(redact(source.url), None, _Forward(source))
    head = getattr(source, "head_bytes", _HEAD)
    cache = BlockCache(source.size, partial(_Expected, source), cache_bytes(CAPACITY), head)
    return RawFile(redact(source.url), source.size, cache)


class _Expected:
    """A range that the source fetches ahead, if it can, as far as `memory` allows."""

    def __init__(self, source: Source, start: int, stop: int) -> None:
        self._source, self._edges = source, (start, stop)
        self._pieces: Iterator[memoryview] | None = None
        if expect := getattr(source, "expect", None):
            expect([self._edges])

    def __next__(self) -> memoryview:
        self._pieces = self._pieces or self._source.pieces(*self._edges)
        return next(self._pieces)

    def close(self) -> None:
        if self._pieces:
            close_pieces(self._pieces)
        elif forget := getattr(self._source, "forget", None):
            forget(self._edges)


class _Forward:
    """A file of unknown size, which is read once."""

    def __init__(self, source: Source) -> None:
        self._stream = ByteStream(source.pieces())

    def readinto(self, offset: int, view: memoryview) -> int:
        if offset < self._stream.offset:
            raise io.UnsupportedOperation("cannot go back in a file of unknown size")
        self._stream.skip_to(offset)
        count = 0
        for part in self._stream.parts(len(view)):
            view[count : count + len(part)] = part
            count += len(part)
        return count

    def close(self) -> None:
        self._stream.close()
