"""Walking through the members of a tar archive."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from asyncdata.errors import FormatError
from asyncdata.formats.base import Source, damage
from asyncdata.formats.feed import Feed
from asyncdata.formats.magic import hidden_compression
from asyncdata.formats.member_names import Split, decode_name
from asyncdata.formats.tar_headers import (
    BLOCK,
    HARD_LINK,
    LONG_NAME,
    PAX,
    SPARSE_ADVICE,
    SYMBOLIC_LINK,
    Header,
    only_times,
    parse_extension,
    parse_header,
)
from asyncdata.formats.tar_runs import ordinary_run


class Absent(Enum):
    """Why a member comes without its content."""

    NOT_AT_HAND = auto()
    HARD_LINK = auto()
    SYMBOLIC_LINK = auto()
    END_OF_ARCHIVE = auto()


Member = tuple[str | None, str | None, bytes | Absent, int, int]
"""Key, extension, content, and the offsets where the content begins and where its last block ends."""

# As POSIX asks, a type that is not listed here means a file.
_EXTENSIONS = frozenset((LONG_NAME, PAX, ord("X")))
_LINKS = {HARD_LINK: Absent.HARD_LINK, SYMBOLIC_LINK: Absent.SYMBOLIC_LINK}
_EMPTY = frozenset(b"3456")  # devices, folders and pipes, whatever their size field says
_NOTES = frozenset(b"gK")  # global PAX headers and long link targets
_LISTINGS = frozenset(b"VD")  # volume labels and the folders of incremental backups
_UNSUPPORTED = {ord("S"): SPARSE_ADVICE, ord("M"): "continues a file from another volume of the archive."}

_WINDOW = 4 << 20
_ZEROS = bytes(BLOCK)


class Walk:
    """One pass over an archive, from a header on."""

    def __init__(
        self, source: Source, feed: Feed, split: Split, max_header_bytes: int, max_padding_bytes: int
    ) -> None:
        self._source = source
        self._feed = feed
        self._split = split
        self._max_header_bytes = max_header_bytes
        self._max_padding_bytes = max_padding_bytes
        self._long_name: bytes | None = None  # what extended headers said about the next member
        self._long_size: int | None = None
        self._zeros = 0  # blocks of them in a row
        self._size = 0  # of the member given last

    def members(self) -> Iterator[Iterable[Member] | None]:
        """Runs of files, links and end markers, and None before each step that may need another piece."""
        feed = self._feed
        while len(view := feed.peek(_WINDOW, at_least=BLOCK)) >= BLOCK:
            # The shortcut looks at the whole window, so it gets one try in each.
            stop, tried = feed.offset + len(view), False
            while feed.offset + BLOCK <= stop:
                if not tried and not self._zeros and self._long_name is None and self._long_size is None:
                    run, length = ordinary_run(
                        feed.at_hand(_WINDOW), feed.offset, self._max_header_bytes, self._split
                    )
                    feed.skip_to(feed.offset + length)
                    tried = True
                    yield run
                else:
                    yield from self._step()
            yield None
        if feed.offset == 0 and view:
            raise self._not_a_header(0, bytes(view))
        if self._zeros < 2 or any(view):
            raise self._cut(feed.offset + len(view))

    def content(self) -> bytes:
        """Wait for the content of the member that was just given as `NOT_AT_HAND`."""
        data = self._feed.take(self._size)
        if len(data) < self._size:
            raise self._cut(self._feed.offset)
        return data

    def _step(self) -> Iterator[Iterable[Member] | None]:
        """Move past one header and its content, or one block of zeros."""
        feed = self._feed
        offset, block = feed.offset, feed.take(BLOCK)
        if block == _ZEROS and self._long_name is None and self._long_size is None:
            self._zeros += 1
            if self._zeros == 2:
                yield [("", "", Absent.END_OF_ARCHIVE, feed.offset, feed.offset)]
            elif (self._zeros - 2) * BLOCK > self._max_padding_bytes:
                raise self._unwritten(feed.offset - self._zeros * BLOCK)
            return
        if self._zeros == 1:
            raise self._not_a_header(offset - BLOCK, _ZEROS)
        self._zeros = 0
        header = parse_header(block)
        if header is None:
            raise self._not_a_header(offset, block)

        name, kind, size = self._extended(header)
        if kind in _UNSUPPORTED:
            raise damage(self._source, offset, f"{decode_name(name)!r} {_UNSUPPORTED[kind]}")
        if kind in _EXTENSIONS and size > self._max_header_bytes:
            limit = f"Tar(max_header_bytes={self._max_header_bytes})"
            raise damage(self._source, offset, f"an extended header of {size} bytes is over {limit}.")
        self._size = size = 0 if kind in _LINKS or kind in _EMPTY else size
        start, padded = feed.offset, size + -size % BLOCK
        at_hand = len(feed.at_hand(min(padded, _WINDOW))) == padded

        if kind in _EXTENSIONS:
            if not at_hand:
                yield None
            self._remember(offset, kind, self.content())
        elif kind not in _EMPTY and kind not in _NOTES and kind not in _LISTINGS:
            (key,), (extension,) = self._split([name])
            content = _LINKS.get(kind) or (self.content() if at_hand else Absent.NOT_AT_HAND)
            yield [(key, extension, content, start, start + padded)]
        if not at_hand:
            yield None
        if not feed.skip_to(start + padded):
            raise self._cut(feed.offset)

    def _remember(self, offset: int, kind: int, data: bytes) -> None:
        if kind != LONG_NAME and only_times(data):
            return
        try:
            name, size = parse_extension(kind, data)
        except ValueError as error:
            raise damage(self._source, offset, str(error)) from None
        self._long_name = self._long_name if name is None else name
        self._long_size = self._long_size if size is None else size

    def _extended(self, header: Header) -> Header:
        """A member's header, with what the extended headers before it said."""
        name, size = self._long_name, self._long_size
        if (name is None and size is None) or header.kind in _EXTENSIONS or header.kind in _NOTES:
            return header
        self._long_name = self._long_size = None
        return Header(
            header.name if name is None else name, header.kind, header.size if size is None else size
        )

    def _not_a_header(self, offset: int, block: bytes) -> FormatError:
        if offset:
            return damage(self._source, offset, "the archive is corrupt: there is no valid tar header here.")
        problem = "this is not a tar archive, or its first header is cut short or corrupt."
        return damage(self._source, 0, hidden_compression(block, "tar") or problem)

    def _unwritten(self, offset: int) -> FormatError:
        limit = f"Tar(max_padding_bytes={self._max_padding_bytes})"
        problem = f"the zeros from here on are longer than {limit}. The file may be only partly written."
        return damage(self._source, offset, problem)

    def _cut(self, offset: int) -> FormatError:
        return damage(self._source, offset, "the archive is cut short: it has no end-of-archive marker.")
