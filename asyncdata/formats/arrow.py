"""Arrow IPC, as a stream or as a file (Feather version 2).

pyarrow decodes the messages. They are cut out here, so that their sizes are checked before it sees them.
"""

import io
import struct
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from asyncdata.errors import FormatError
from asyncdata.formats.allowance import hold
from asyncdata.formats.arrow_rows import RowMaker, check_columns, choose_columns, decoding
from asyncdata.formats.arrow_sizes import MemoryLimit, pyarrow
from asyncdata.formats.base import Format, Parsed, Source, check_limits, damage, known, learn, owned_groups
from asyncdata.formats.streams import ByteStream, RandomAccess

_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff" * 4
_SMALLEST_MESSAGE = 32
_BATCHES_AHEAD = 16
_METADATA = 4 << 10
"""Asked for at the start of a message, in the hope that its metadata ends there."""
_MOST_WALKED = 256
"""A stream has no footer, so each of its messages costs a round trip to find. With more, it is read whole."""

# The numbers of the fields: in a message, a dictionary batch, a record batch and a footer.
_KIND, _HEADER, _BODY_LENGTH = 1, 2, 3
_ID, _DATA, _IS_DELTA = 0, 1, 2
_LENGTH, _BUFFERS, _COMPRESSION = 0, 2, 3
_DICTIONARIES, _BATCHES = 2, 3
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3  # kinds of message


class IpcMessage(NamedTuple):
    offset: int
    metadata: bytes
    body: bytes


_Messages = Generator[IpcMessage, None, None]


class _Layout(NamedTuple):
    """Where the messages lie. Without batches, the file counts as one group and is read from its start."""

    schema: IpcMessage
    dictionaries: list[tuple[int, int]]
    """The ranges of the messages. In a file, a dictionary may follow the batches that need it."""
    batches: list[tuple[int, int, range]]
    """Each one's range, and its rows."""
    is_file: bool

    def owned(self, size: int, start: int, stop: int, cursor: int | None) -> list[tuple[int, int, range]]:
        numbers = owned_groups(len(self.batches), size, start, stop)
        return [each for each in self.batches[numbers.start : numbers.stop] if each[2].stop > (cursor or 0)]

    def ranges(self, batches: list[tuple[int, int, range]]) -> list[tuple[int, int]]:
        """What it takes to decode some neighbouring batches, in order."""
        own = [(first, last) for first, last, _ in batches]
        if self.is_file:
            return own and self.dictionaries + own
        return own and sorted([each for each in self.dictionaries if each < own[-1]] + own)


@dataclass(frozen=True, kw_only=True)
class Arrow(Format):
    """A dict for each row. A resume reads the file again from its start, but makes no rows of that part.

    Args:
        columns: The columns to give. All are fetched.
        max_batch_bytes: The most that one record batch may take up in the file.
        max_decoded_bytes: The most that a batch with its dictionaries, or one row, may take up in memory,
            if that is over 32 times its size in the file.
    """

    columns: Sequence[str] | None = None
    max_batch_bytes: int = 2 << 30
    max_decoded_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_batch_bytes", "max_decoded_bytes")
        check_columns(self)

    def describe(self) -> str:
        return "arrow"

    def first_byte(self, cursor: int) -> int:
        return 0

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        return self.read(source, self.messages(source), 0, cursor)

    @property
    def blocks(self) -> Literal["groups"]:
        return "groups"

    def count_groups(self, source: Source) -> int:
        return len(self._layout(source).batches)

    def block(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        size = source.size or 0
        layout = learn(
            source, "layout", partial(self._layout, source), lambda found: 256 * len(found.batches)
        )
        if not layout.batches:
            if owned_groups(1, size, start, stop):
                yield from self.records(source, cursor or 0)
        elif batches := layout.owned(size, start, stop, cursor):

            def messages() -> _Messages:
                yield layout.schema
                yield from self._messages_at(source, layout.ranges(batches))

            yield from self.read(source, messages(), batches[0][2].start, cursor or 0)

    def block_ranges(
        self, source: Source, start: int, stop: int, cursor: int | None
    ) -> list[tuple[int, int]] | None:
        layout: _Layout | None = known(source, "layout")
        if layout is None:
            return None
        return layout.ranges(layout.owned(source.size or 0, start, stop, cursor))[:_BATCHES_AHEAD]

    def _layout(self, source: Source) -> _Layout:
        """From the messages' metadata alone. Reading the file from its start then reports any damage."""
        with suppress(FormatError), decoding(source, 0, "the file"):
            file = RandomAccess(source, self.max_batch_bytes, "max_batch_bytes")
            head = file.read(0, min(_METADATA, file.size))
            if is_file := head.startswith(_MAGIC):
                start = 8 * next((n for n in range(1, len(head) // 8) if any(head[8 * n : 8 * n + 8])), 1)
                schema, ranges = self._footer(source, file, start)
                if int.from_bytes(head[start : start + 4], "little") >= _SMALLEST_MESSAGE:
                    schema = self._metadata(source, file, start, file.size)[0]
                file.expect((first, min(first + _METADATA, last)) for first, last in ranges)
                found = [self._metadata(source, file, *edges) for edges in ranges]
            else:
                (schema, _), *found = self._walk(source, file)
            layout, row = _Layout(schema, [], [], is_file), 0
            for message, end in found:
                if (rows := rows_of(message)) is None:
                    layout.dictionaries.append((message.offset, end))
                else:
                    layout.batches.append((message.offset, end, range(row, row := row + rows)))
            return layout
        return _Layout(IpcMessage(0, b"", b""), [], [], False)

    def _walk(self, source: Source, file: RandomAccess) -> list[tuple[IpcMessage, int]]:
        found, offset = [], 0
        while (each := self._metadata(source, file, offset, file.size))[0].metadata:
            found.append(each)
            offset = each[1]
            if len(found) > 4 and file.size * (len(found) - 1) > _MOST_WALKED * offset:
                raise ValueError("too many messages to walk")
        if each[1] != file.size:
            raise ValueError("the stream is followed by something else")
        return found

    def _metadata(self, source: Source, file: RandomAccess, start: int, stop: int) -> tuple[IpcMessage, int]:
        """A message without its body, and where it ends."""
        data = file.read(start, min(start + _METADATA, stop))
        prefix = 8 if data.startswith(_CONTINUATION) else 4
        end = prefix + self._length(source, start, int.from_bytes(data[prefix - 4 : prefix], "little"))
        if start + end > stop:
            raise _cut(source, stop)
        metadata = (data + file.read(start + len(data), start + end) if end > len(data) else data)[prefix:end]
        body = (
            self._length(source, start, _FlatTable.root(metadata).number(_BODY_LENGTH, "<q"))
            if metadata
            else 0
        )
        return IpcMessage(start, metadata, b""), start + end + body

    def read(self, source: Source, messages: _Messages, row: int, cursor: int) -> Parsed:
        """The rows from `cursor` on, of messages whose first batch begins at `row`."""
        with closing(messages):
            file = _IpcFile(source, messages, self.max_decoded_bytes)
            with decoding(source, 0, "the Arrow schema"):
                reader = pyarrow("pyarrow.ipc").open_stream(file)
                names = choose_columns(source, 0, reader.schema.names, self.columns)
                maker = RowMaker(source, reader.schema, names)
            while True:
                with decoding(source, file.end, "a record batch"):
                    if (batch := next(iter(reader), None)) is None:
                        break
                    yield from maker.rows(batch, row, range(cursor, sys.maxsize), file.offset, file.limit)
                row += len(batch)
                del batch  # Two would be held while the next is decoded.

    def messages(self, source: Source) -> _Messages:
        """From front to back, which needs no size and gives the sound part of a file that is cut short."""
        with closing(ByteStream(source.pieces())) as stream:
            if is_file := stream.peek(len(_MAGIC), at_least=len(_MAGIC)) == _MAGIC:
                stream.skip_to(8)
                while stream.peek(8, at_least=8) == bytes(8):  # Some writers align further.
                    stream.skip_to(stream.offset + 8)
            first = int.from_bytes(stream.peek(4, at_least=4), "little")
            if not (is_file and 0 < first < _SMALLEST_MESSAGE):
                while message := self.message(source, stream):
                    yield message
                _check_end(source, stream, is_file)
                return
        yield from self._listed_messages(source, stream.offset)

    def _listed_messages(self, source: Source, start: int) -> _Messages:
        """By the footer. Polars writes the schema without its length, and dictionaries after batches."""
        file = RandomAccess(source, self.max_batch_bytes, "max_batch_bytes")
        schema, ranges = self._footer(source, file, start)
        yield schema
        yield from self._messages_at(source, ranges, file)

    def _footer(
        self, source: Source, file: RandomAccess, start: int
    ) -> tuple[IpcMessage, list[tuple[int, int]]]:
        """The bytes before the first message, and the ranges of the dictionaries and then of the batches."""
        end = file.size - 4 - len(_MAGIC)
        if end < start or not (tail := file.read(end, file.size)).endswith(_MAGIC):
            raise _cut(source, file.size)
        footer_start = end - self._length(source, end, int.from_bytes(tail[:4], "little"))
        footer = _FlatTable.root(file.read(max(start, footer_start), end))
        blocks = [*footer.structs(_DICTIONARIES, "<qi4xq"), *footer.structs(_BATCHES, "<qi4xq")]
        ranges = [(offset, offset + metadata + body) for offset, metadata, body in blocks]
        if not all(start < first < last <= footer_start for first, last in ranges):
            raise ValueError("the footer points outside the file")
        size = self._length(source, start, min(ranges, default=(footer_start,))[0] - start)
        return IpcMessage(start, file.read(start, start + size) + bytes(-size % 8), b""), ranges

    def _messages_at(
        self, source: Source, ranges: list[tuple[int, int]], file: RandomAccess | None = None
    ) -> _Messages:
        file = file or RandomAccess(source, self.max_batch_bytes, "max_batch_bytes")
        for place, (first, last) in enumerate(ranges):
            file.expect(ranges[place + _BATCHES_AHEAD - 1 if place else 0 : place + _BATCHES_AHEAD])
            with closing(ByteStream(file.pieces(first, last), first)) as stream:
                if not (message := self.message(source, stream)):
                    raise ValueError("the footer points at no batch")
            yield message

    def message(self, source: Source, stream: ByteStream) -> IpcMessage | None:
        """The next message, or None at the end marker."""

        def take(size: int) -> bytes:
            data = stream.take(self._length(source, stream.offset, size))
            if len(data) < size:
                raise _cut(source, stream.offset)
            return data

        offset = stream.offset
        if (length := take(4)) == _CONTINUATION:  # Before version 0.15 there was none.
            length = take(4)
        if not (metadata := take(int.from_bytes(length, "little"))):
            return None
        return IpcMessage(offset, metadata, take(_FlatTable.root(metadata).number(_BODY_LENGTH, "<q")))

    def _length(self, source: Source, offset: int, size: int) -> int:
        if not 0 <= size <= self.max_batch_bytes:
            limit = f"Arrow(max_batch_bytes={self.max_batch_bytes})"
            raise damage(source, offset, f"a message of {size} bytes is over {limit}, or is not Arrow.")
        return size


def rows_of(message: IpcMessage) -> int | None:
    """None unless it is a record batch."""
    root = _FlatTable.root(message.metadata)
    return root.table(_HEADER).number(_LENGTH, "<q") if root.number(_KIND, "B") == _RECORD_BATCH else None


def _cut(source: Source, offset: int) -> FormatError:
    return damage(source, offset, "the file is cut short: it lacks the end marker of Arrow data.")


def _check_end(source: Source, stream: ByteStream, is_file: bool) -> None:
    end, tail = stream.offset, b""
    for part in stream.parts(sys.maxsize):
        tail = (tail + part[-len(_MAGIC) :])[-len(_MAGIC) :]
    if is_file and tail != _MAGIC:
        raise _cut(source, stream.offset)
    if tail and not is_file:
        raise damage(source, end, "the Arrow stream is followed by something else.")


class _IpcFile(io.RawIOBase):
    """The messages as a stream for pyarrow, with a limit on what they inflate to."""

    def __init__(self, source: Source, messages: _Messages, max_decoded_bytes: int) -> None:
        self.offset = self.end = 0
        """Where the latest message begins and about where it ends."""
        self.limit = MemoryLimit("Arrow", max_decoded_bytes, 0)
        self._source = source
        self._dictionaries: dict[int, tuple[int, int]] = {}  # their sizes, stored and decoded
        self._parts = self._framed(messages)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = next(self._parts, b"") if size else b""
        if data and len(data) != size:
            raise ValueError("a message is not as long as it says")
        return data

    def _framed(self, messages: _Messages) -> Iterator[bytes]:
        """The parts in which pyarrow reads."""
        for message in messages:
            self.offset, self.end = message.offset, message.offset + len(message.metadata) + len(message.body)
            self._check(message)
            yield from (_CONTINUATION, struct.pack("<i", len(message.metadata)), message.metadata)
            if message.body:
                yield message.body

    def _check(self, message: IpcMessage) -> None:
        root = _FlatTable.root(message.metadata)
        kind, held = root.number(_KIND, "B"), self._dictionaries
        stored = decoded = 0
        if kind == _RECORD_BATCH:
            stored, decoded = len(message.body), _inflated(root.table(_HEADER), message)
        elif kind == _DICTIONARY_BATCH:
            header = root.table(_HEADER)
            key = header.number(_ID, "<q")
            before = held.get(key, (0, 0)) if header.number(_IS_DELTA, "B") else (0, 0)
            held[key] = before[0] + len(message.body), before[1] + _inflated(header.table(_DATA), message)
        stored, decoded = map(sum, zip((stored, decoded), *held.values(), strict=True))
        self.limit = self.limit._replace(stored=stored)
        if decoded > self.limit.allowed:
            problem = self.limit.refusal("a record batch", decoded) + " Or write smaller batches."
            raise damage(self._source, message.offset, problem)
        hold(self._source.url, decoded if decoded == stored else stored + decoded, "a record batch")


def _inflated(batch: "_FlatTable", message: IpcMessage) -> int:
    """A compressed buffer begins with its full length, or with -1 if it was left as it is."""
    if not batch.has(_COMPRESSION) and b"ARROW:experimental_compression" not in message.metadata:
        return len(message.body)
    buffers = [(offset, size) for offset, size in batch.structs(_BUFFERS, "<qq") if size]
    return sum(max(size, struct.unpack_from("<q", message.body, offset)[0]) for offset, size in buffers)


class _FlatTable:
    """Enough of FlatBuffers to read sizes, which pyarrow does not show."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at = data, at

    @classmethod
    def root(cls, data: bytes) -> "_FlatTable":
        return cls(data, struct.unpack_from("<I", data)[0])

    def has(self, field: int) -> bool:
        return bool(self._place(field))

    def number(self, field: int, layout: str) -> int:
        return self._read(layout, at) if (at := self._place(field)) else 0

    def table(self, field: int) -> "_FlatTable":
        return _FlatTable(self._data, self._place(field) + self.number(field, "<I"))

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not self.has(field):
            return []
        start = self.table(field)._at + 4
        stop = start + self._read("<I", start - 4) * struct.calcsize(layout)
        if stop > len(self._data):
            raise ValueError("a list goes on past its message")
        return list(struct.iter_unpack(layout, self._data[start:stop]))

    def _place(self, field: int) -> int:
        """Where a field lies, or 0 if it was left out."""
        index, slot = self._at - self._read("<i", self._at), 4 + 2 * field
        distance = self._read("<H", index + slot) if slot < self._read("<H", index) else 0
        return distance and self._at + distance

    def _read(self, layout: str, at: int) -> int:
        return int(struct.unpack_from(layout, self._data, at)[0])
