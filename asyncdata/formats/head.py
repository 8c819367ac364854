"""Opening a text file whose beginning tells how to read the rest."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from asyncdata.errors import FormatError
from asyncdata.formats.base import Source, damage
from asyncdata.formats.encoding import Encoding, encoding_of, unreadable
from asyncdata.formats.feed import Feed
from asyncdata.formats.magic import MAGIC_BYTES


class Head(NamedTuple):
    """The first bytes of a file. They are the same wherever reading resumes."""

    data: bytes
    encoding: Encoding
    whole: bool  # nothing follows them
    error: FormatError | None  # what kept them from being more


@contextmanager
def open_text(source: Source, cursor: int, size: int, format: str) -> Iterator[tuple[Head, Feed]]:
    """Up to `size` bytes of the head, and a feed that stands at `cursor`."""
    size = max(size, MAGIC_BYTES)
    one_pass = not cursor or getattr(source, "decompressed", False)
    stop = None if one_pass else size + 1 if source.size is None else min(size + 1, source.size)
    with closing(Feed(source.pieces(0, stop))) as first:
        held, error = bytearray(), None
        try:
            for part in first.parts(size + 1):
                held += part
        except FormatError as failure:  # the records before it are still due
            error = failure
        data = bytes(held)
        if problem := unreadable(data, format):
            raise damage(source, 0, problem)
        head = Head(data[:size], encoding_of(data), len(data) <= size and not error, error)
        if one_pass:
            feed = Feed(_raising(error)) if error else first
            feed.offset = len(data)
            feed.put_back(data)
            feed.skip_to(cursor)
            yield head, feed
            return
    with closing(Feed(source.pieces(cursor), cursor)) as feed:
        yield head, feed


def _raising(error: FormatError) -> Iterator[memoryview]:
    yield from ()
    raise error
