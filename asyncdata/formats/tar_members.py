"""The tar parser: an archive's members, in the ustar, GNU and PAX dialects.

`tarfile` decodes every header in Python, which would bound the rate of small samples, and it takes a cut or
corrupt header for the archive's end. Here `_ordinary_run` decodes many members at once with NumPy, and
`MemberReader` steps through whatever is unusual or damaged.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncdata.errors import FormatError
from asyncdata.formats.base import Source, damage
from asyncdata.formats.compression import hidden_compression
from asyncdata.formats.streams import ByteStream

BLOCK = 512

# Where the fields of a header begin, and how long the two parts of its name may be.
SIZE, CHECKSUM, TYPE, TARGET, MAGIC, PREFIX = 124, 148, 156, 157, 257, 345
NAME_LENGTH, PREFIX_LENGTH = 100, 155

FILE, HARD_LINK, SYMBOLIC_LINK, FOLDER, LONG_NAME, LONG_TARGET, PAX = b"0125LKx"
SPARSE_ADVICE = (
    "is a sparse file, which cannot be read. Pack it without --sparse, or with bsdtar --no-read-sparse."
)

# As POSIX asks, a type that is not listed here means a file.
EXTENSIONS = frozenset((LONG_NAME, LONG_TARGET, PAX, ord("X")))
EMPTY = frozenset(b"3456")  # devices, folders and pipes, whatever their size field says
NOTES = frozenset(b"g")  # global PAX headers
LISTINGS = frozenset(b"VD")  # volume labels and the folders of incremental backups
_UNSUPPORTED = {ord("S"): SPARSE_ADVICE, ord("M"): "continues a file from another volume of the archive."}

LINKS = frozenset((HARD_LINK, SYMBOLIC_LINK))

# Writers fill an archive up to a whole record: 20 blocks, unless `tar -b` asks for more.
_RECORD, _LARGEST_RECORD = 20 * BLOCK, 2 << 20
# Each further size would let more zeroed ends pass for padding, so these are only the customary ones.
_LARGE_RECORDS = (100 * BLOCK, 126 * BLOCK, *(BLOCK << power for power in range(5, 13)))

_WINDOW = 4 << 20
_ZEROS = bytes(BLOCK)
_BLANK_CHECKSUM = 8 * ord(" ")  # a header is summed as if its checksum were spaces
_OCTAL = re.compile(rb" *([0-7]*) *(?:\0|\Z)")
_PAX_LENGTH = re.compile(rb"([0-9]{1,10}) ")

# Python's tarfile puts such a PAX header before every member whose time is a float.
_only_times = re.compile(rb"(?:[0-9]++ [acm]time=[0-9.]++\n)*+").fullmatch

Numbers = NDArray[np.int64]
Blocks = NDArray[np.uint8]

_MIN_HEADERS = 16  # fewer do not repay the fixed cost of the array operations
_USTAR = int.from_bytes(b"usta", "little")
_EIGHTS = 8 ** np.arange(10, -1, -1, dtype=np.int64)
_ZERO, _SPACE = b"0 "


class NoContent(Enum):
    """Why a member comes without its content."""

    NOT_AT_HAND = auto()
    END_OF_ARCHIVE = auto()


class TarLink(NamedTuple):
    """What a link has in the place of content."""

    target: str
    symbolic: bool


Member = tuple[str | None, str | None, bytes | TarLink | NoContent, int, int]
"""Key, extension, content, and the offsets where the content begins and where its last block ends."""


SplitNames = Callable[[list[bytes]], tuple[list[str | None], list[str | None]]]
"""Gives the keys and the extensions of some names."""


@dataclass(slots=True)
class MemberColumns:
    """Ordinary files that follow one another, with a column for each part of a `Member`."""

    keys: list[str | None]
    extensions: list[str | None]
    contents: Sequence[bytes]
    starts: Numbers
    ends: Numbers

    def __iter__(self) -> Iterator[Member]:
        places = self.starts.tolist(), self.ends.tolist()
        return zip(self.keys, self.extensions, self.contents, *places, strict=True)

    def __getitem__(self, part: slice) -> "MemberColumns":
        return MemberColumns(
            self.keys[part], self.extensions[part], self.contents[part], self.starts[part], self.ends[part]
        )


class _TarHeader(NamedTuple):
    name: bytes
    kind: int
    size: int
    target: bytes


class MemberReader:
    """One pass over an archive, from a header on."""

    def __init__(
        self,
        source: Source,
        stream: ByteStream,
        split: SplitNames,
        max_header_bytes: int,
        max_padding_bytes: int | None,
    ) -> None:
        self._source = source
        self._stream = stream
        self._split = split
        self._max_header_bytes = max_header_bytes
        self._max_padding_bytes = max_padding_bytes
        self._long: dict[str, Any] = {}  # what extended headers said about the next member's header
        self._zeros = 0  # blocks of them in a row
        self.size = 0
        """That of the member which was just given as `NOT_AT_HAND`."""

    @property
    def past_marker(self) -> bool:
        """Whether it is in the zeros after an end marker, which is given only once they have ended."""
        return self._zeros >= 2

    def members(self) -> Iterator[Iterable[Member] | None]:
        """Runs of files, links and end markers, and None before each step that may need another piece."""
        try:
            yield from self._runs()
        except FormatError:
            if 2 <= self._zeros <= 2 + _RECORD // BLOCK:  # A codec failed after the end marker.
                yield self._end(self._stream.offset)
            raise

    def _runs(self) -> Iterator[Iterable[Member] | None]:
        stream = self._stream
        while len(view := stream.peek(_WINDOW, at_least=BLOCK)) >= BLOCK:
            # The shortcut looks at the whole window, so it gets one try in each.
            stop, tried = stream.offset + len(view), False
            while stream.offset + BLOCK <= stop:
                if not tried and not self._zeros and not self._long:
                    run, length = _ordinary_run(
                        stream.at_hand(_WINDOW), stream.offset, self._max_header_bytes, self._split
                    )
                    stream.skip_to(stream.offset + length)
                    tried = True
                    yield run
                else:
                    yield from self._step()
            yield None
        yield from self._finish(view)

    def _finish(self, rest: memoryview) -> Iterator[Iterable[Member]]:
        """The stream has ended, but for less than a block."""
        stream = self._stream
        if stream.offset == 0 and rest:
            raise self._not_a_header(0, bytes(rest))
        if self.past_marker:
            yield self._end(stream.offset, last=True)
        if self._zeros < 2 or any(rest):
            raise self._cut(stream.offset + len(rest))

    def content(self) -> bytes:
        """Wait for the content of the member that was just given as `NOT_AT_HAND`."""
        if self.size <= _WINDOW:
            data = self._stream.take(self.size)
        else:  # Joining the pieces would hold it twice.
            buffer = io.BytesIO()
            buffer.writelines(self._stream.parts(self.size))
            data = buffer.getvalue()
        if len(data) < self.size:
            raise self._cut(self._stream.offset)
        return data

    def _step(self) -> Iterator[Iterable[Member] | None]:
        """Move past one header and its content, or one block of zeros."""
        stream = self._stream
        offset, block = stream.offset, stream.take(BLOCK)
        if block == _ZEROS and not self._long:
            self._zeros += 1
            if (self._zeros - 2) * BLOCK > (most := self._max_padding_bytes or _LARGEST_RECORD):
                raise self._unwritten(stream.offset, f"are longer than Tar(max_padding_bytes={most})")
            return
        if self._zeros == 1:
            raise self._not_a_header(offset - BLOCK, _ZEROS)
        if self._zeros:
            yield self._end(offset)
        self._zeros = 0
        header = parse_header(block)
        if header is None:
            raise self._not_a_header(offset, block)

        name, kind, size, target = self._extended(header)
        if kind in _UNSUPPORTED:
            raise damage(self._source, offset, f"{decode_name(name)!r} {_UNSUPPORTED[kind]}")
        if kind in EXTENSIONS and size > self._max_header_bytes:
            limit = f"Tar(max_header_bytes={self._max_header_bytes})"
            raise damage(self._source, offset, f"an extended header of {size} bytes is over {limit}.")
        self.size = size = 0 if kind in LINKS or kind in EMPTY else size
        start, padded = stream.offset, size + -size % BLOCK
        at_hand = len(stream.at_hand(min(padded, _WINDOW))) == padded

        if kind in EXTENSIONS:
            if not at_hand:
                yield None
            self._remember(offset, kind, self.content())
        elif kind not in EMPTY and kind not in NOTES and kind not in LISTINGS:
            (key,), (extension,) = self._split([name])
            link = TarLink(decode_name(target), kind == SYMBOLIC_LINK) if kind in LINKS else None
            content = link or (self.content() if at_hand else NoContent.NOT_AT_HAND)
            yield [(key, extension, content, start, start + padded)]
        if not at_hand:
            yield None
        if not stream.skip_to(start + padded):
            raise self._cut(stream.offset)

    def _end(self, offset: int, last: bool = False) -> list[Member]:
        """The end marker, if the zeros before `offset` are one. Else the last sample may be zeroed too."""
        padding = (self._zeros - 2) * BLOCK
        # Within a file, a round offset proves nothing: the parts of a download end at such offsets too.
        is_usual = padding <= _RECORD or (last and _fills_record(padding, offset))
        if self._max_padding_bytes is None and not is_usual:
            advice = (
                f"are more than tar pads with (if they are padding, pass Tar(max_padding_bytes={padding}))"
            )
            raise self._unwritten(offset, advice)
        return [("", "", NoContent.END_OF_ARCHIVE, offset, offset)]

    def _remember(self, offset: int, kind: int, data: bytes) -> None:
        try:
            self._long |= parse_extension(kind, data)
        except ValueError as error:
            raise damage(self._source, offset, str(error)) from None

    def _extended(self, header: _TarHeader) -> _TarHeader:
        """A member's header, with what the extended headers before it said."""
        if not self._long or header.kind in EXTENSIONS or header.kind in NOTES:
            return header
        fields, self._long = self._long, {}
        return header._replace(**fields)

    def _not_a_header(self, offset: int, block: bytes) -> FormatError:
        if offset:
            return damage(self._source, offset, "the archive is corrupt: there is no valid tar header here.")
        problem = "this is not a tar archive, or its first header is cut short or corrupt."
        return damage(self._source, 0, hidden_compression(block, "tar") or problem)

    def _unwritten(self, end: int, excess: str) -> FormatError:
        problem = f"the zeros from here on {excess}. The file may be only partly written."
        return damage(self._source, end - self._zeros * BLOCK, problem)

    def _cut(self, offset: int) -> FormatError:
        return damage(self._source, offset, "the archive is cut short: it has no end-of-archive marker.")


def _fills_record(padding: int, size: int) -> bool:
    """Whether `tar -b` explains the zeros that end a file of this size."""
    return any(
        # One record that plain `tar` could have written too may as well be an archive that is mostly zeroed.
        padding < record and size % record == 0 and (size > record or size % _RECORD > 0)
        for record in _LARGE_RECORDS
    )


def parse_header(block: bytes) -> _TarHeader | None:
    """Decode a block, if it is a header with a correct checksum."""
    # Adler-32's low half is one plus the sum of up to 256 bytes, and much quicker than `sum`.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2
    total += _BLANK_CHECKSUM - sum(block[CHECKSUM:TYPE])
    checksum = _number(block[CHECKSUM:TYPE])
    # Some old writers summed signed bytes.
    if checksum != total and checksum != total - 256 * sum(byte > 127 for byte in block):
        return None
    size = _number(block[SIZE : SIZE + 12])
    if size is None:
        return None
    return _TarHeader(_header_name(block), block[TYPE], size, _up_to_nul(block[TARGET:MAGIC]))


def _header_name(block: bytes) -> bytes:
    name = _up_to_nul(block[:NAME_LENGTH])
    # GNU's magic ends in a space, and its headers keep times where the prefix would be.
    if block[PREFIX] and block.startswith(b"ustar\0", MAGIC):
        return _up_to_nul(block[PREFIX : PREFIX + PREFIX_LENGTH]) + b"/" + name
    return name


def parse_extension(kind: int, data: bytes) -> dict[str, Any]:
    """What a GNU long name or a PAX header replaces in the next `_TarHeader`, or a `ValueError`."""
    if kind in (LONG_NAME, LONG_TARGET):
        return {"name" if kind == LONG_NAME else "target": _up_to_nul(data)}
    if _only_times(data):
        return {}
    fields = _pax_fields(data)
    if fields is None or ((size := fields.get(b"size")) and not (size.isdigit() and len(size) <= 20)):
        raise ValueError("a PAX extended header is corrupt.")
    if b"GNU.sparse.major" in fields or b"GNU.sparse.size" in fields:
        raise ValueError(f"the next member {SPARSE_ADVICE}")
    found: dict[str, Any] = {"size": int(size)} if size else {}
    for field, key in ("name", b"path"), ("target", b"linkpath"):
        if value := _up_to_nul(fields.get(key, b"")):
            found[field] = value
    return found


def decode_name(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _up_to_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    match = _OCTAL.match(field)
    return int(match[1] or b"0", 8) if match else None


def _pax_fields(data: bytes) -> dict[bytes, bytes] | None:
    """Decode lines of the form `LENGTH key=value`."""
    fields = {}
    at = 0
    while at < len(data) and data[at]:
        match = _PAX_LENGTH.match(data, at)
        if not match:
            return None
        at += int(match[1])
        key, equals, value = data[match.end() : at].partition(b"=")
        if at > len(data) or not equals or not value.endswith(b"\n"):
            return None
        fields[key] = value[:-1]
    return fields


def _ordinary_run(
    view: memoryview, base: int, max_header_bytes: int, split: SplitNames
) -> tuple[Iterable[Any], int]:
    """The ordinary files at the start of `view`, as `_step` would give them, and the bytes they take up.

    It reports nothing. It stops before whatever is unusual or damaged, and leaves that to `_step`.
    """
    count = len(view) // BLOCK
    if count < _MIN_HEADERS:
        return (), 0
    (found,) = (np.ndarray(count, "<u4", view, MAGIC, (BLOCK,)) == _USTAR).nonzero()
    if len(found) < _MIN_HEADERS:
        return (), 0
    headers = np.frombuffer(view, np.uint8, count * BLOCK).reshape(count, BLOCK).take(found, axis=0)
    sizes, valid = _decode(headers)
    kinds = headers[:, TYPE]
    starts = (found + 1) * BLOCK
    ends = starts + sizes + -sizes % BLOCK
    extension = ((kinds == PAX) | (kinds == LONG_NAME)) & (sizes <= max_header_bytes)
    ordinary = (kinds == FILE) | extension | ((kinds == FOLDER) & (sizes == 0))

    rows = _chain(starts - BLOCK, ends, valid & ordinary & (ends <= len(view)))
    (whole,) = (~extension[rows]).nonzero()
    if not len(whole):
        return (), 0
    rows = rows[: whole[-1] + 1]  # an extended header stays with its member
    sizes, kinds, starts, ends = sizes[rows], kinds[rows], starts[rows], ends[rows]

    contents = _contents(view, starts, sizes)
    files = rows[kinds == FILE]
    names = _names(headers, files)
    if len(whole) < len(rows) and not _apply_extensions(names, kinds, contents):
        return (), 0
    (keys, extensions), length = split(names), int(ends[-1])
    if len(keys) != len(names):  # some name has leftovers behind its NUL
        return (), 0
    if len(files) < len(rows):
        is_file = kinds == FILE
        contents = tuple(compress(contents, is_file.tolist()))
        return MemberColumns(keys, extensions, contents, starts[is_file] + base, ends[is_file] + base), length
    return MemberColumns(keys, extensions, contents, starts + base, ends + base), length


def _decode(headers: Blocks) -> tuple[Numbers, NDArray[np.bool_]]:
    """Each block's size field, and whether it and the checksum are sound and written the usual way."""
    size = headers[:, SIZE : SIZE + 11] - np.uint8(_ZERO)
    checksum = headers[:, CHECKSUM : CHECKSUM + 6] - np.uint8(_ZERO)
    valid = (size.max(axis=1) < 8) & (checksum.max(axis=1) < 8)
    valid &= headers[:, SIZE + 11] | _SPACE == _SPACE
    # Most writers end the checksum with NUL and a space, and some with a seventh digit and NUL.
    seventh = headers[:, CHECKSUM + 6] - np.uint8(_ZERO)
    has_seventh = (seventh < 8) & (headers[:, CHECKSUM + 7] == 0)
    valid &= has_seventh | (headers[:, CHECKSUM + 6] == 0)
    stated = checksum @ _EIGHTS[-6:]
    headers[:, CHECKSUM:TYPE] = _SPACE
    # Half a block's sum fits in 16 bits, which are added twice as fast.
    halves = np.add.reduceat(headers.ravel(), np.arange(0, headers.size, BLOCK // 2), dtype=np.uint16)
    total = halves[::2].astype(np.int64) + halves[1::2]
    valid &= total == np.where(has_seventh, stated * 8 + seventh, stated)
    return size @ _EIGHTS, valid


def _chain(offsets: Numbers, ends: Numbers, usable: NDArray[np.bool_]) -> Numbers:
    """The rows reached from offset 0 by going from each member's end to the next header.

    A file's content may look like headers, as a nested archive does. No such row is ever reached.
    """
    (rows,) = usable.nonzero()
    offsets, ends = offsets[rows], ends[rows]
    if len(rows) and offsets[0] == 0 and (offsets[1:] == ends[:-1]).all():
        return rows
    reached, expected = [], 0
    for row, offset, end in zip(rows.tolist(), offsets.tolist(), ends.tolist(), strict=True):
        if offset == expected:
            reached.append(row)
            expected = end
    return np.array(reached, np.int64)


def _contents(view: memoryview, starts: Numbers, sizes: Numbers) -> tuple[bytes, ...]:
    """Copy ranges out of `view`. One struct does it in half the time of a slice each."""
    layout = np.empty((len(starts), 2), np.int64)
    layout[:, 0], layout[:, 1] = starts, sizes
    layout[1:, 0] -= (starts + sizes)[:-1]
    return struct.Struct(b"%dx%ds" * len(starts) % tuple(layout.ravel().tolist())).unpack_from(view)


def _names(headers: Blocks, rows: Numbers) -> list[bytes]:
    names: list[bytes] = headers[rows, :NAME_LENGTH].view(f"S{NAME_LENGTH}").ravel().tolist()
    for index in headers[rows, PREFIX].nonzero()[0].tolist():
        names[index] = _header_name(headers[rows[index]].tobytes())
    return names


def _apply_extensions(names: list[bytes], kinds: Blocks, contents: tuple[bytes, ...]) -> bool:
    """Put in the long names, and say whether the extended headers ask for nothing more."""
    is_extension = (kinds == PAX) | (kinds == LONG_NAME)
    if LONG_NAME not in kinds and all(map(_only_times, compress(contents, is_extension.tolist()))):
        return True
    index, long_name = 0, None
    for kind, data in zip(kinds.tolist(), contents, strict=True):
        if kind in (FILE, FOLDER):
            if kind == FILE and long_name is not None:
                names[index] = long_name
            index, long_name = index + (kind == FILE), None
        else:
            try:
                fields = parse_extension(kind, data)
            except ValueError:
                return False
            if "size" in fields:
                return False
            long_name = fields.get("name", long_name)
    return True
