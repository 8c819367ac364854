"""Arrow IPC, as a stream or as a file (Feather version 2), read from front to back.

Parquet shares its ways of choosing columns and making Python rows of them.
"""

import io
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from asyncdata.errors import Error, Fatal, FormatError, require
from asyncdata.formats.base import Format, Parsed, RecordChunk, Source, check_limits, damage
from asyncdata.formats.streams import ByteStream

_MAGIC = b"ARROW1"
_END = bytes(4)

_STEP_BYTES = 3 << 20
_STEP_ROWS = 4096


@dataclass(frozen=True, kw_only=True)
class Arrow(Format):
    """A dict for each row. A resume reads the file again from its start, but makes no rows of that part.

    Args:
        columns: The columns to give. All are fetched.
        max_batch_bytes: The most that one record batch may take up in the file.
    """

    columns: Sequence[str] | None = None
    max_batch_bytes: int = 2 << 30

    def __post_init__(self) -> None:
        check_limits(self, "max_batch_bytes")
        check_columns(self)

    def describe(self) -> str:
        return "arrow"

    def first_byte(self, cursor: int) -> int:
        return 0

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        with closing(ByteStream(source.pieces())) as stream:
            if is_file := stream.peek(len(_MAGIC), at_least=len(_MAGIC)) == _MAGIC:
                stream.skip_to(8)
                while stream.peek(8, at_least=8) == bytes(8):  # Some writers align further.
                    stream.skip_to(stream.offset + 8)
            file, row = _IpcFile(source, stream, self.max_batch_bytes), 0
            with decoding(source, 0, "the Arrow schema"):
                reader = pyarrow("pyarrow.ipc").open_stream(file)
                names = choose_columns(source, 0, reader.schema.names, self.columns)
            while True:
                with decoding(source, stream.offset, "a record batch"):
                    if (batch := next(iter(reader), None)) is None:
                        break
                    yield from rows_of(batch, names, row, range(cursor, sys.maxsize))
                row += len(batch)
            _check_end(source, stream, file.last, is_file)


def _check_end(source: Source, stream: ByteStream, last: bytes, is_file: bool) -> None:
    end, tail = stream.offset, b""
    for part in stream.parts(sys.maxsize):
        tail = (tail + part[-len(_MAGIC) :])[-len(_MAGIC) :]
    if last != _END or (is_file and tail != _MAGIC):
        raise damage(source, stream.offset, "the file is cut short: it lacks the end marker of Arrow data.")
    if tail and not is_file:
        raise damage(source, end, "the Arrow stream is followed by something else.")


class _IpcFile(io.RawIOBase):
    """The stream as pyarrow reads it, with a limit on each message."""

    def __init__(self, source: Source, stream: ByteStream, limit: int) -> None:
        self._source, self._stream, self._limit = source, stream, limit
        self.last = b""
        """What was read last, if it could be the end marker. pyarrow takes a file's end for one too."""

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if size > self._limit:
            problem = (
                f"a message of {size} bytes is over Arrow(max_batch_bytes={self._limit}), or is not Arrow."
            )
            raise damage(self._source, self._stream.offset, problem)
        data = self._stream.take(size)
        self.last = data if size == len(_END) else b""
        return data


class _NoColumn(FormatError, Fatal):
    """Probably a misspelling, for which `Skip` would leave out every file."""


def pyarrow(module: str = "pyarrow") -> Any:
    return require(module, "parquet", "Reading Parquet and Arrow files")


def check_columns(format: Any) -> None:
    """Turn a frozen format's `columns` into a tuple of names."""
    if (columns := format.columns) is not None:
        names = (columns,) if isinstance(columns, str) else tuple(columns)
        if not (names and all(isinstance(name, str) for name in names)):
            raise TypeError(f"{type(format).__name__}(columns=...) must be a list of names, not {columns!r}")
        object.__setattr__(format, "columns", tuple(dict.fromkeys(names)))


def choose_columns(
    source: Source, offset: int, present: Sequence[str], wanted: Sequence[str] | None
) -> list[str]:
    counts = Counter(present)
    for name in wanted or present:
        if not counts[name]:
            names = ", ".join(map(repr, present[:100]))
            raise _NoColumn(
                *damage(source, offset, f"there is no column {name!r}. The columns are: {names}.").args
            )
        if counts[name] > 1:
            raise damage(source, offset, f"two columns are named {name!r}. Leave them out with columns=.")
    return list(wanted or present)


@contextmanager
def decoding(source: Source, offset: int, what: str) -> Iterator[None]:
    """Report as damage whatever pyarrow makes of bad bytes."""
    try:
        yield
    except Error:
        raise
    except (
        pyarrow().ArrowException,
        OSError,
        ValueError,
        OverflowError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        reason = " ".join(str(error).split())[:300]
        raise damage(
            source, offset, f"{what} is corrupt, cut short or has a value that Python cannot hold ({reason})."
        ) from None


def rows_of(batch: Any, names: Sequence[str], first: int, wanted: range) -> Iterator[RecordChunk]:
    """The `wanted` rows of a batch whose first has the number `first`. A cursor is a count of rows."""
    batch.validate(full=True)
    step = max(1, min(_STEP_ROWS, len(batch) * _STEP_BYTES // max(batch.nbytes, 1)))
    stop = min(wanted.stop, first + len(batch))
    for start in range(max(first, wanted.start), stop, step):
        part = batch.slice(start - first, min(step, stop - start))
        rows: list[dict[str, Any]] = [{} for _ in range(len(part))]
        for name in names:
            values = part.column(name).to_pylist()  # to_numpy would import pandas.
            for row, value in zip(rows, values, strict=True):
                row[name] = value
        yield RecordChunk(rows, range(start + 1, start + len(part) + 1))
