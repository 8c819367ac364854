"""Zip archives. The directory is fetched first, and then the members, in one range."""

import struct
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncdata.errors import FormatError
from asyncdata.formats.allowance import decoder_bytes, step_bytes
from asyncdata.formats.base import (
    IndexedFormat,
    OneByOne,
    Parsed,
    Source,
    check_limits,
    chunked,
    damage,
    known,
    learn,
)
from asyncdata.formats.samples import (
    NO_SAMPLES,
    REPEATED,
    folder_url,
    is_document,
    no_extension,
    scattered,
    split_names,
    whole_names,
)
from asyncdata.formats.streams import ByteStream, RandomAccess
from asyncdata.storage import Blob

_STEP_BYTES = 1 << 20
_INPUT = 256 << 10
_MOST_WINDOW = (1 << 30) + 4096
_CORRUPT = "is corrupt: its data does not match its size and checksum."

TAIL_BYTES = 128 << 10
"""More than the end records and the longest comment."""

_END = struct.Struct("<4sHHHHIIH")
_END_64 = struct.Struct("<4s12xIIQQQQ")
_LOCATOR_BYTES = 20
_ENTRY = struct.Struct("<4sxB2xHH4xIIIHHH4xII")
_EXTRA = struct.Struct("<HH")
_WIDE, _ZIP64 = 0xFFFFFFFF, 1
_DOS, _UNIX = 0, 3
_ENCRYPTED = 1
_LINK = 0o12
_STORED, _DEFLATED, _BZIP2, _LZMA = _METHODS = 0, 8, 12, 14

_LOCAL = struct.Struct("<4s22xHH")
_LZMA_HEADER = struct.Struct("<4xBI")


class ZipEntry(NamedTuple):
    stored_name: bytes
    offset: int
    method: int
    crc: int
    packed: int
    size: int
    flags: int
    system: int
    attributes: int

    @property
    def name(self) -> bytes:
        """In UTF-8, which many writers use without saying so."""
        name = self.stored_name.partition(b"\0")[0]
        try:
            name.decode()
        except UnicodeDecodeError:
            name = name.decode("cp437").encode()
        return name.replace(b"\\", b"/") if self.system == _DOS else name

    @property
    def encrypted(self) -> bool:
        return bool(self.flags & _ENCRYPTED)

    @property
    def is_link(self) -> bool:
        return self.system == _UNIX and self.attributes >> 28 == _LINK


class ZipDirectory:
    """The entries in the order of their data. They are kept as bytes, and decoded when asked for.

    `zipfile` makes an object of each: for a million members it takes 7 s and holds 510 MiB, against 1.3 s and
    85 MiB here. It would also read only the last of several joined archives.
    """

    def __init__(self, source: Source, file: RandomAccess, limit: int) -> None:
        tail_start = max(0, file.size - TAIL_BYTES)
        tail = file.read(tail_start, file.size)
        start, size, count = _locate(source, tail, tail_start)
        if size > limit:
            raise damage(
                source, start, f"a directory of {size} bytes is over Zip(max_directory_bytes={limit})."
            )
        front = file.read(start, tail_start) if start < tail_start else b""
        self._data = front + tail[max(0, start - tail_start) : start + size - tail_start]
        places, offsets, at = array("q"), array("q"), 0
        try:
            while at < size:
                entry, end = self._parse(at)
                if entry.offset >= start:
                    raise ValueError
                places.append(at)
                offsets.append(entry.offset)
                at = end
            if at != size or (len(places) - count) % 0x10000:  # Some writers let the count wrap around.
                raise ValueError
        except (ValueError, struct.error):
            raise damage(source, start + min(at, size), "the zip directory is corrupt.") from None
        order = np.argsort(offsets, kind="stable")
        self._places = np.array(places)[order]
        self.offsets = np.append(np.array(offsets)[order], start)
        """Where each member begins, and then the directory."""

    @property
    def nbytes(self) -> int:
        return len(self._data) + self._places.nbytes + self.offsets.nbytes

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> ZipEntry:
        return self._parse(int(self._places[index]))[0]

    def _parse(self, at: int) -> tuple[ZipEntry, int]:
        fields = _ENTRY.unpack_from(self._data, at)
        magic, system, flags, method, crc, packed, size, named, extra, comment, attributes, offset = fields
        if magic != b"PK\1\2":
            raise ValueError
        at += _ENTRY.size + named
        if _WIDE in (size, packed, offset):
            size, packed, offset = _widen(self._data[at : at + extra], [size, packed, offset])
        entry = ZipEntry(
            self._data[at - named : at], offset, method, crc, packed, size, flags, system, attributes
        )
        return entry, at + extra + comment


def _widen(extra: bytes, values: list[int]) -> list[int]:
    """Replace the values that did not fit by those of the zip64 field."""
    at = 0
    while (field := _EXTRA.unpack_from(extra, at))[0] != _ZIP64:
        at += _EXTRA.size + field[1]
    wide = iter(struct.unpack_from(f"<{values.count(_WIDE)}Q", extra, at + _EXTRA.size))
    return [next(wide) if value == _WIDE else value for value in values]


def _locate(source: Source, tail: bytes, tail_start: int) -> tuple[int, int, int]:
    """The directory's offset, size and number of entries."""
    at, padding = max(0, len(tail) - _END.size + 4), len(tail.rstrip(b"\0"))
    while (at := tail.rfind(b"PK\5\6", 0, at)) >= 0:
        _, disk, _, _, count, size, start, comment = _END.unpack_from(tail, at)
        if padding <= at + _END.size + comment <= len(tail):
            break
    else:
        problem = "the file does not end in a zip directory: it is cut short, or is not a zip archive."
        raise damage(source, tail_start + len(tail), problem)
    wide = at - _LOCATOR_BYTES - _END_64.size
    if wide >= 0 and tail.startswith(b"PK\6\6", wide) and tail.startswith(b"PK\6\7", at - _LOCATOR_BYTES):
        at = wide
        _, disk, _, _, count, size, start = _END_64.unpack_from(tail, at)
    if disk:
        raise damage(source, tail_start + at, "this is one part of a split archive, which cannot be read.")
    # Such a directory may belong to a nested archive, or to the last of several that were joined.
    if start + size != tail_start + at:
        problem = (
            "the zip directory is not where it should be: the file is corrupt, or has other data in front."
        )
        raise damage(source, tail_start + at, problem)
    return start, size, count


class BadMember(Exception):
    """What is wrong with a member, to follow its name."""


def _enter(stream: ByteStream, entry: ZipEntry, stop: int) -> None:
    """Move to the data of a member that must end by `stop`, so that no bytes can serve two members."""
    if entry.is_link:
        raise BadMember("is a symbolic link, with no data of its own. Pack it without --symlinks.")
    if entry.encrypted:
        raise BadMember("is encrypted, which cannot be read.")
    if entry.method not in _METHODS:
        raise BadMember(f"is compressed by method {entry.method}. Use stored, deflate, bzip2 or LZMA.")
    stream.skip_to(entry.offset)
    if len(local := stream.take(min(_LOCAL.size, stop - entry.offset))) < _LOCAL.size:
        raise BadMember("is corrupt: it overlaps what follows it.")
    magic, named, extra = _LOCAL.unpack(local)
    if stream.offset + named + extra + entry.packed > stop:
        raise BadMember("is corrupt: it overlaps what follows it.")
    if magic != b"PK\3\4" or stream.take(named) != entry.stored_name:
        raise BadMember("is corrupt: its header does not match the directory.")
    stream.skip_to(stream.offset + extra)


def _content(stream: ByteStream, entry: ZipEntry, stop: int) -> bytes:
    """A whole member. It stops at about the stated size, whatever the data would inflate to."""
    _enter(stream, entry, stop)
    data = stream.take(entry.packed)
    if entry.method == _DEFLATED:  # For small members, zlib's decoder is the quickest to set up.
        try:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, entry.size + 1)
        except zlib.error:
            raise BadMember(_CORRUPT) from None
    elif entry.method != _STORED:
        data = b"".join(_inflate(ByteStream(filter(None, [memoryview(data)])), entry))
    if len(data) != entry.size or zlib.crc32(data) != entry.crc:
        raise BadMember(_CORRUPT)
    return data


def member_pieces(stream: ByteStream, entry: ZipEntry, stop: int) -> Iterator[memoryview]:
    """A member in bounded pieces. A small one is checked before it is given, and a large one at its end."""
    if max(entry.size, entry.packed) <= _STEP_BYTES:
        yield from filter(None, [memoryview(_content(stream, entry, stop))])
        return
    _enter(stream, entry, stop)
    size = crc = 0
    for data in stream.parts(entry.packed) if entry.method == _STORED else _inflate(stream, entry):
        size, crc = size + len(data), zlib.crc32(data, crc)
        yield memoryview(data)
    if (size, crc) != (entry.size, entry.crc):
        raise BadMember(_CORRUPT)


def _inflate(stream: ByteStream, entry: ZipEntry) -> Iterator[bytes]:
    """Up to the stated size, since LZMA data need not mark its own end."""
    end, room, full = stream.offset + entry.packed, entry.size, False
    decoder, failure = _decoder(stream, entry)
    most_output = decoder_bytes(_STEP_BYTES)
    most_input = _INPUT * most_output // _STEP_BYTES
    while room and not decoder.eof:
        block = b""
        # After a full output there may be more to come, even though all input was consumed.
        if (
            decoder.needs_input
            and not full
            and not (block := stream.take(min(most_input, end - stream.offset)))
        ):
            return
        try:
            data = decoder.decompress(block, min(room, most_output))
        except failure:
            raise BadMember(_CORRUPT) from None
        room, full = room - len(data), len(data) == most_output
        if data:
            yield data


def _decoder(stream: ByteStream, entry: ZipEntry) -> tuple[Any, Any]:
    """A decoder with the interface of `bz2.BZ2Decompressor`, and what it raises."""
    if entry.method == _DEFLATED:
        from isal import igzip_lib

        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_DEFLATE), igzip_lib.IsalError
    if entry.method == _BZIP2:
        return import_module("bz2").BZ2Decompressor(), OSError
    import lzma

    try:
        bits, window = _LZMA_HEADER.unpack(stream.take(min(_LZMA_HEADER.size, entry.packed)))
        if (window := min(window, entry.size + 4096)) > _MOST_WINDOW:
            raise BadMember(f"needs an LZMA window of over {_MOST_WINDOW} bytes. Unpack it.")
        options = {"lc": bits % 9, "lp": bits // 9 % 5, "pb": bits // 45, "dict_size": window}
        filters = [{"id": lzma.FILTER_LZMA1, **options}]
        return lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=filters), lzma.LZMAError
    except (lzma.LZMAError, struct.error):
        raise BadMember(_CORRUPT) from None


def _among_members(directory: ZipDirectory, size: int, start: int, stop: int) -> tuple[int, int]:
    """A block's share of the bytes before the directory, so that the last blocks are not empty."""
    length = max(1, int(directory.offsets[-1]))
    return -(-start * length // size), -(-stop * length // size)


_Index = tuple[RandomAccess, ZipDirectory]
_Member = tuple[int, ZipEntry, str, str]
"""Its index in the directory, its entry, its key and its extension."""


@dataclass(frozen=True, kw_only=True)
class Zip(IndexedFormat[_Index]):
    """Samples, as `Tar` makes them. A cursor is a count of members.

    Args:
        group: False gives a `Blob` for each file instead.
        strict: As for `Tar`.
        max_record_bytes: The most that the files of one record may hold, compressed or not.
        max_directory_bytes: The largest directory.
        max_held_bytes: The largest archive of unknown size, such as a gzipped one, which is held whole.
    """

    group: bool = True
    strict: bool = True
    max_record_bytes: int = 1 << 30
    max_directory_bytes: int = 256 << 20
    max_held_bytes: int = 1 << 30

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes", "max_directory_bytes", "max_held_bytes")

    def describe(self) -> str:
        return "zip" if self.group else "zip(ungrouped)"

    @property
    def tail_bytes(self) -> int:
        return TAIL_BYTES

    def _index(self, source: Source) -> _Index:
        file = RandomAccess(source, self.max_held_bytes, "max_held_bytes")
        make = partial(ZipDirectory, source, file, self.max_directory_bytes)
        return file, learn(source, "directory", make, lambda directory: directory.nbytes)

    @property
    def blocks(self) -> Literal["members"]:
        return "members"

    def block(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        try:
            index = self._index(source)
        except FormatError:
            if start:  # The block that begins the file reports it.
                return
            raise
        yield from self._part(source, index, *_among_members(index[1], index[0].size, start, stop), cursor)

    def block_ranges(
        self, source: Source, start: int, stop: int, cursor: int | None
    ) -> list[tuple[int, int]] | None:
        if (directory := known(source, "directory")) is None:
            return None
        start, stop = _among_members(directory, source.size or 0, start, stop)
        first, end = cursor or self._border(directory, start), self._border(directory, stop)
        return [(int(directory.offsets[first]), int(directory.offsets[end]))] if first < end else []

    def _part(self, source: Source, index: _Index, start: int, stop: int, cursor: int | None) -> Parsed:
        file, directory = index
        if self.group and self.strict:
            learn(source, "sorted", partial(self.check_neighbours, source, directory), lambda _: 0)
        first, end = cursor or self._border(directory, start), self._border(directory, stop)
        if not start and not cursor:
            yield from self.strays(source, directory, range(first))
        if first < end:
            edges = int(directory.offsets[first]), int(directory.offsets[end])
            with closing(ByteStream(file.pieces(*edges), edges[0])) as stream:
                yield from chunked(self.read(source, stream, directory, range(first, end)))
        elif not start and not cursor and first == len(directory):
            names, _ = whole_names([directory[member].name for member in range(first)])
            if any(names):
                raise damage(source, 0, NO_SAMPLES)

    def check_neighbours(self, source: Source, directory: ZipDirectory) -> None:
        """Refuse a key that comes again with none of the extensions it had, before any sample is given."""
        seen: dict[int, frozenset[str]] = {}
        shared: dict[frozenset[str], frozenset[str]] = {}
        for key, run in groupby(self.members(directory, range(len(directory))), itemgetter(2)):
            members = list(run)
            fields = frozenset(member[3].lower() for member in members)
            if seen.setdefault(hash(key), shared.setdefault(fields, fields)).isdisjoint(fields):
                raise scattered(source, members[0][1].offset, key, fields, "Zip")

    def strays(self, source: Source, directory: ZipDirectory, indices: range) -> Iterator[FormatError]:
        for entry in map(directory.__getitem__, indices if self.group and self.strict else ()):
            (key,), (extension,) = split_names([entry.name])
            if key and extension is None and entry.size and not entry.is_link and not is_document(key):
                yield no_extension(source, entry.offset, key, "Zip")

    def members(self, directory: ZipDirectory, indices: range) -> Iterator[_Member]:
        split = split_names if self.group else whole_names
        for index in indices:
            entry = directory[index]
            (key,), (extension,) = split([entry.name])
            if key is not None and extension is not None:
                yield index, entry, key, extension

    def homes(self, source: Source) -> Callable[[int, int], int]:
        _, directory = self._index(source)
        offsets, border = directory.offsets[:-1].tolist(), partial(self._border, directory)
        return lambda cursor, place: int(offsets[bisect_left(offsets, cursor, key=border) - 1])

    def block_homes(self, source: Source) -> Callable[[int, int], int]:
        """This undoes `_among_members`."""
        (file, directory), home_of = self._index(source), self.homes(source)
        return lambda cursor, place: home_of(cursor, place) * file.size // max(1, int(directory.offsets[-1]))

    def _border(self, directory: ZipDirectory, offset: int) -> int:
        """The index of the first member that begins a record at or after `offset`."""
        index = int(directory.offsets[:-1].searchsorted(offset))
        before = next(self.members(directory, range(index - 1, -1, -1)), None) if self.group else None
        after = self.members(directory, range(index, len(directory)))
        return next((index for index, _, key, _ in after if not before or key != before[2]), len(directory))

    def read(self, source: Source, stream: ByteStream, directory: ZipDirectory, indices: range) -> OneByOne:
        held, folder, passed = 0, folder_url(source.url), indices.start
        most = step_bytes(_STEP_BYTES)
        for _, members in groupby(self.members(directory, indices), itemgetter(2 if self.group else 0)):
            sample: dict[str, Any] = {"__key__": "", "__url__": source.url}
            room, first = self.max_record_bytes, indices.stop
            for index, entry, key, extension in members:
                first = min(first, index)
                if index > passed:
                    yield from self.strays(source, directory, range(passed, index))
                passed, stop = index + 1, int(directory.offsets[index + 1])
                if held > most or len(stream.at_hand(stop - stream.offset)) < stop - stream.offset:
                    yield None
                    held, most = 0, step_bytes(_STEP_BYTES)
                try:
                    if (room := room - max(entry.size, entry.packed)) < 0:
                        raise BadMember(
                            f"takes its record over Zip(max_record_bytes={self.max_record_bytes})."
                        )
                    if extension.lower() in sample:
                        raise BadMember(REPEATED)
                    sample["__key__"], sample[extension.lower()] = key, _content(stream, entry, stop)
                    held += entry.size
                except BadMember as problem:
                    yield damage(source, entry.offset, f"{entry.name.decode()!r} {problem}")
                    break
            else:
                yield sample if self.group else Blob(folder + key, sample[""]), index + 1, first
        yield from self.strays(source, directory, range(passed, indices.stop))
