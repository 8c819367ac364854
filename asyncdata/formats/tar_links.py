"""The contents of a tar archive's links, which are those of other members.

Remembering every member would slow down all archives, and a resume has not seen the earlier ones. So nothing
is done until a link is met. Then one pass finds the names that links lead to, and another finds those files.
"""

import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from asyncdata.errors import FormatError
from asyncdata.formats.base import Source, damage, learn
from asyncdata.formats.streams import ByteStream, close_pieces
from asyncdata.formats.tar_members import Member, MemberReader, SplitNames, TarLink, decode_name

_LINK_BYTES = 256
"""About what it takes to remember a link, beside its names."""
_MOST_HOPS = 40


class _Target(NamedTuple):
    start: int
    size: int
    content: bytes | None
    """None if there was no room to hold it."""


class LinkTargets:
    """A link is known by the offset at which its header ends."""

    def __init__(
        self,
        source: Source,
        open: Callable[[ByteStream, SplitNames], MemberReader],
        max_held_bytes: int,
        known: Mapping[int, tuple[int, int]] | None = None,
    ) -> None:
        """`known` has the start and size of each link's file, from an earlier search."""
        self._known = known
        self._source, self._open, self._room = source, open, max_held_bytes
        self._limit = f"Tar(max_held_bytes={max_held_bytes})"
        self._interrupted = False
        self._targets: dict[int, _Target] | None = None

    def pieces(self, offset: int) -> Iterator[memoryview]:
        """The archive from `offset` on. A compressed one has one decoder, which the search takes over."""
        pieces = self._source.pieces(offset)
        try:
            while (piece := next(pieces, None)) is not None:
                offset += len(piece)
                yield piece
                if self._interrupted:
                    close_pieces(pieces)
                    pieces, self._interrupted = self._source.pieces(offset), False
        finally:
            close_pieces(pieces)

    def places(self) -> list[tuple[int, int, int]]:
        """Each link that has been found, with the start and size of its file."""
        return [(link, target.start, target.size) for link, target in (self._targets or {}).items()]

    def size(self, start: int) -> int:
        return target.size if (target := self._target(start)) else 0

    def content(self, start: int, link: TarLink) -> bytes | str:
        """The bytes of the file that a link leads to, or what is wrong with the link."""
        if (target := self._target(start)) is None:
            kind, option = ("symbolic", "dereference") if link.symbolic else ("hard", "hard-dereference")
            return (
                f"is a {kind} link to {link.target!r}, which is no file in the archive. "
                f"Pack it with tar --{option}."
            )
        if target.content is not None:
            return target.content
        if self._source.size is None:
            return f"is a link, and the linked files of a compressed archive are over {self._limit}."
        data = b"".join(self._source.pieces(target.start, target.start + target.size))
        return data if len(data) == target.size else "is a link to a file that is cut short."

    def _target(self, start: int) -> _Target | None:
        if self._known is not None:
            return _Target(*self._known[start], None) if start in self._known else None
        if self._targets is None:  # Before Python 3.12, cached_property has one lock for all instances.
            self._targets = learn(self._source, "links", self._search, _weight)
        return self._targets.get(start)

    def _search(self) -> dict[int, _Target]:
        self._interrupted = self._source.size is None
        wanted = self._linked_names()
        targets: dict[int, _Target] = {}
        files: dict[str, _Target | TarLink] = {}
        symbolic: dict[int, str] = {}  # They may lead to a later member, so they wait for the archive's end.

        def settle() -> None:
            targets.update((at, found) for at, name in symbolic.items() if (found := _follow(files, name)))
            symbolic.clear()
            files.clear()

        with suppress(FormatError), closing(ByteStream(self._source.pieces())) as stream:
            reader = self._open(stream, _paths)
            for path, _, content, start, _ in _each(reader):
                if not path:
                    settle()
                elif isinstance(content, TarLink):
                    # A hard link is the file that had the name at this point, whatever takes it later.
                    entry = content if content.symbolic else files.get(_destination(path, content))
                    if isinstance(entry, TarLink):
                        symbolic[start] = _destination(path, entry)
                    elif entry:
                        targets[start] = entry
                    if entry:
                        files[path] = entry
                elif path in wanted:
                    size = len(content) if isinstance(content, bytes) else reader.size
                    held = None
                    if size <= self._room:
                        self._room -= size
                        held = content if isinstance(content, bytes) else reader.content()
                    files[path] = _Target(start, size, held)
        settle()
        return targets

    def _linked_names(self) -> set[str]:
        """Both passes end at damage, which the pass that gives the samples reports in its place."""
        names, latest = set(), 0
        with suppress(FormatError), closing(ByteStream(self._source.pieces())) as stream:
            for path, _, content, start, _ in _each(self._open(stream, _paths)):
                if path and isinstance(content, TarLink):
                    latest = start
                    names.add(_destination(path, content))
                    self._room -= _LINK_BYTES + len(path) + len(content.target)
                    if self._room < 0:
                        break
        if self._room < 0:
            raise damage(self._source, latest, f"the archive's links take more memory than {self._limit}.")
        return names


def _weight(targets: dict[int, _Target]) -> int:
    return _LINK_BYTES * len(targets) + sum(
        {t.start: len(t.content or b"") for t in targets.values()}.values()
    )


def _each(reader: MemberReader) -> Iterator[Member]:
    for run in reader.members():
        yield from run or ()


def _paths(names: list[bytes]) -> tuple[list[str | None], list[str | None]]:
    paths: list[str | None] = [posixpath.normpath(decode_name(name.partition(b"\0")[0])) for name in names]
    return paths, paths


def _destination(path: str, link: TarLink) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(path) if link.symbolic else "", link.target))


def _follow(files: dict[str, _Target | TarLink], name: str) -> _Target | None:
    for _ in range(_MOST_HOPS):
        if not isinstance(entry := files.get(name), TarLink):
            return entry
        name = _destination(name, entry)
    return None
