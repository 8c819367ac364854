"""WebDataset shards: tar archives in which neighbouring files with one key form a sample."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import compress, count, islice, repeat
from operator import ne, setitem
from typing import Any, Literal

from asyncdata.formats.base import (
    ChunkBuilder,
    Format,
    Parsed,
    Source,
    check_limits,
    damage,
    is_built_in,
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
from asyncdata.formats.streams import ByteStream
from asyncdata.formats.tar_blocks import BlockMembers, TarBlock
from asyncdata.formats.tar_links import LinkTargets
from asyncdata.formats.tar_members import (
    BLOCK,
    Member,
    MemberColumns,
    MemberReader,
    NoContent,
    SplitNames,
    TarLink,
)
from asyncdata.formats.tar_nesting import checked, needs_head
from asyncdata.storage import Blob

_NOT_FIELDS = frozenset(("__key__", "__url__"))
_LEAST_SERIES = 8
_KEYS_KEPT = 1 << 16
"""How many of an archive's first keys are remembered. If it is not sorted, some of these come again."""

# How far samples are held back once they look like halves, so that a refusal comes before any is used.
_AFTER_ONE_FIELD, _AFTER_OTHER_FIELDS = 8 << 20, 64 << 20


@dataclass(frozen=True, kw_only=True)
class Tar(Format):
    """WebDataset samples: `{"__key__": str, "__url__": str, "<extension>": bytes, ...}`.

    A key is a member's path up to the first dot of its base name. The rest, in lower case, is the extension.

    Args:
        group: False gives a `Blob` for each file instead.
        strict: False leaves out files without an extension, and takes each run of neighbours for a sample
            even if its key has come before with other extensions. Both are errors otherwise.
        max_record_bytes: The longest stretch of the archive that one sample may take up.
        max_header_bytes: The largest PAX header or GNU long name.
        max_padding_bytes: The most zeros after an end marker. More are taken for data that was never written.
            None allows what `tar` pads with.
        max_held_bytes: The most memory for the links of one archive and the files that they lead to.
    """

    group: bool = True
    strict: bool = True
    max_record_bytes: int = 1 << 30
    max_header_bytes: int = 1 << 20
    max_padding_bytes: int | None = None
    max_held_bytes: int = 128 << 20

    def __post_init__(self) -> None:
        check_limits(self, "max_record_bytes", "max_header_bytes", "max_held_bytes")
        if self.max_padding_bytes is not None:
            check_limits(self, "max_padding_bytes")

    def describe(self) -> str:
        return "tar" if self.group else "tar(ungrouped)"

    @property
    def takes_turns(self) -> bool:
        return is_built_in(self)

    def records(self, source: Source, cursor: int = 0) -> Parsed:
        links = self.links(source)
        return self.read(source, ByteStream(links.pieces(cursor), cursor), links)

    @property
    def blocks(self) -> Literal["bytes"]:
        return "bytes"

    def block(self, source: Source, start: int, stop: int, cursor: int | None = None) -> Parsed:
        split = split_names if self.group else whole_names
        limits = self.max_header_bytes, self.max_padding_bytes
        with closing(TarBlock(source, (start, stop), cursor, split, self.group, limits[0])) as block:
            if (begin := block.begin()) is not None:
                stream = ByteStream(block.pieces(begin), begin)
                reader = BlockMembers(block, source, stream, split, *limits)
                parsed = self._read(source, stream, reader, self.links(source))
                yield from checked(source, block, begin, reader, parsed) if start and not cursor else parsed

    def block_needs_head(self, source: Source, start: int, stop: int) -> bool:
        return needs_head(source, start, stop)

    def links(self, source: Source, known: Mapping[int, tuple[int, int]] | None = None) -> LinkTargets:
        return LinkTargets(source, partial(self._open, source), self.max_held_bytes, known)

    def _open(self, source: Source, stream: ByteStream, split: SplitNames) -> MemberReader:
        return MemberReader(source, stream, split, self.max_header_bytes, self.max_padding_bytes)

    def read(self, source: Source, stream: ByteStream, links: LinkTargets) -> Parsed:
        """The records of a stream that stands at a cursor."""
        reader = self._open(source, stream, split_names if self.group else whole_names)
        return self._read(source, stream, reader, links)

    def _read(self, source: Source, stream: ByteStream, reader: MemberReader, links: LinkTargets) -> Parsed:
        with closing(stream):
            ready = ChunkBuilder()
            try:
                if self.group:
                    yield from self._samples(source, reader, links, ready, stream.offset)
                else:
                    yield from self._blobs(source, reader, links, ready, stream.offset)
            except Exception:
                yield from ready.flush()
                raise
            yield from ready.flush()

    def _samples(
        self, source: Source, reader: MemberReader, links: LinkTargets, ready: ChunkBuilder, cursor: int
    ) -> Parsed:
        """Group the members. A sample is complete once the next key, or the end marker, has been seen."""
        url, strict, halves = source.url, self.strict, _Halves(getattr(source, "keys_seen", None), source.url)
        current = ""
        sample: dict[str, Any] | None = None  # None under a key: it is spoilt, and that was reported
        place = first = limit = last_end = end = 0
        strays, passed = False, cursor
        for run in _with_series(reader.members()):
            if type(run) is _Series:
                # All that the loop below would check for each member holds for them all.
                fits = run.members.ends[-1] - run.members.starts[0] <= self.max_record_bytes
                if fits and sample and (not strict or halves.are_whole(current, sample, run)):
                    ends = run.members.ends[run.width - 1 :: run.width].tolist()
                    ready.items += [sample, *run.samples(url)]
                    ready.cursors += [last_end, *ends[:-1]]
                    ready.starts += [place, passed, *ends[:-2]]
                    sample, current, place = ready.items.pop(), run.keys[-1], ends[-2]
                    passed = last_end = end = ends[-1]
                    limit = (first := int(run.members.starts[-run.width])) + self.max_record_bytes
                    continue
            if run is None:
                cleared = reader.past_marker and not (
                    strict and sample and halves.is_half(current, sample, first)
                )
                if cleared or end >= halves.hold_until:
                    yield from ready.flush()
                continue
            for key, extension, content, start, end in run:
                begins, passed = passed, end  # Extended headers belong to the member after them.
                if key is None or extension is None:
                    strays = True
                    if key and strict and _has_data(content) and not is_document(key):
                        yield from ready.flush()
                        yield no_extension(source, start - BLOCK, key, "Tar")
                    continue
                if key != current:
                    if sample is not None:
                        if strict and halves.is_half(current, sample, first):
                            if end < halves.hold_until:
                                sound = bisect_left(ready.cursors, halves.hold_from)
                                del ready.items[sound:], ready.cursors[sound:]
                            raise scattered(
                                source, first - BLOCK, current, sample.keys() - _NOT_FIELDS, "Tar"
                            )
                        ready.items.append(sample)
                        ready.cursors.append(last_end)
                        ready.starts.append(place)
                    current = key
                    if not key:  # the end marker
                        sample = None
                        halves = _Halves()  # Archives that were joined share no sample.
                        continue
                    sample = {"__key__": key, "__url__": url}
                    place, first, limit = begins, start, start + self.max_record_bytes
                elif sample is None:
                    continue

                extension, last_end = extension.lower(), end
                fits = end <= limit and extension not in sample
                if fits and type(content) is bytes:
                    sample[extension] = content
                    continue
                if end >= halves.hold_until:
                    yield from ready.flush()
                found = self._content(reader, links, content, start, limit - end)
                if extension not in sample and isinstance(found, bytes):
                    sample[extension] = found
                    limit -= len(found) if isinstance(content, TarLink) else 0
                else:
                    sample, name = None, f"{key}.{extension}"
                    yield from ready.flush()
                    yield damage(
                        source, start - BLOCK, f"{name!r} {found if isinstance(found, str) else REPEATED}"
                    )
        if strays and not cursor and not last_end:
            raise damage(source, 0, NO_SAMPLES)

    def _blobs(
        self, source: Source, reader: MemberReader, links: LinkTargets, ready: ChunkBuilder, passed: int
    ) -> Parsed:
        folder = folder_url(source.url)
        for run in reader.members():
            if run is None:
                yield from ready.flush()
                continue
            for name, _, content, start, end in run:
                begins, passed = passed, end
                if not name:  # left out, or the end marker
                    continue
                room = self.max_record_bytes - (end - start)
                if room < 0 or not isinstance(content, bytes):
                    yield from ready.flush()
                    if isinstance(found := self._content(reader, links, content, start, room), str):
                        yield damage(source, start - BLOCK, f"{name!r} {found}")
                        continue
                    content = found
                ready.items.append(Blob(folder + name, content))
                ready.cursors.append(end)
                ready.starts.append(begins)

    def _content(
        self,
        reader: MemberReader,
        links: LinkTargets,
        content: bytes | TarLink | NoContent,
        start: int,
        room: int,
    ) -> bytes | str:
        """A member's bytes, or what is wrong with it. `room` is what its record has left after its blocks."""
        if isinstance(content, TarLink):
            room -= links.size(start)
        if room < 0:
            return f"takes its record over Tar(max_record_bytes={self.max_record_bytes})."
        if isinstance(content, TarLink):
            return links.content(start, content)
        return content if isinstance(content, bytes) else reader.content()


def _has_data(content: bytes | TarLink | NoContent) -> bool:
    """A symbolic link without an extension, such as `latest`, is mostly one to a folder."""
    return not content.symbolic if isinstance(content, TarLink) else content != b""


@dataclass(slots=True)
class _Series:
    """The members of several samples that all have the same extensions, in the same order."""

    members: MemberColumns
    keys: list[Any]
    fields: list[str]

    @property
    def width(self) -> int:
        return len(self.fields)

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members)

    def samples(self, url: str) -> list[dict[str, Any]]:
        samples = [{"__key__": key, "__url__": url} for key in self.keys]
        for turn, field in enumerate(self.fields):
            deque(map(setitem, samples, repeat(field), self.members.contents[turn :: self.width]), 0)
        return samples


def _with_series(runs: Iterator[Iterable[Member] | None]) -> Iterator[Iterable[Member] | None]:
    """The same members, with the middle of a regular run as a `_Series`. Its first key is a new one."""
    for run in runs:
        if type(run) is MemberColumns and (found := _series_in(run)):
            start, series = found
            yield from (run[:start], series, run[start + len(series.members.keys) :])
            del found, series
        else:
            yield run


def _series_in(run: MemberColumns) -> tuple[int, _Series] | None:
    """It begins after two whole samples, by which a change of fields has been noticed."""
    edges = list(islice(compress(count(1), map(ne, run.keys, islice(run.keys, 1, None))), 4))
    if len(edges) < 4:
        return None
    start, width = edges[2], edges[3] - edges[2]
    size = (len(run.keys) - start) // width
    members = run[start : start + size * width]
    keys, extensions = members.keys[::width], members.extensions[:width]
    if size < _LEAST_SERIES or None in extensions or None in (run.keys[start - 1], run.extensions[start - 1]):
        return None
    fields = [str(extension).lower() for extension in extensions]
    is_regular = (
        len({*fields} - _NOT_FIELDS) == width
        and members.extensions == extensions * size
        and all(members.keys[turn::width] == keys for turn in range(1, width))
        and all(map(ne, keys, keys[1:]))
    )
    return (start, _Series(members, keys, fields)) if is_regular else None


class _Halves:
    """Notices a key that comes again with none of the fields it had. With any of them it is a new sample."""

    def __init__(self, seen: dict[int, frozenset[int]] | None = None, url: str = "") -> None:
        """The blocks of many archives may share `seen`, as the halves may lie in different ones."""
        self._salt = hash(url)
        self.hold_from = self.hold_until = 0
        """Between these offsets, no sample should be handed over."""
        self._seen: dict[int, frozenset[int]] = {} if seen is None else seen  # Hashes, as names can be long.
        self._names: frozenset[str] = frozenset()  # of the latest sample
        self._fields: frozenset[int] = frozenset()
        self._holds = {_AFTER_ONE_FIELD, _AFTER_OTHER_FIELDS}  # Each is used once.

    def is_half(self, key: str, sample: dict[str, Any], start: int) -> bool:
        if sample.keys() != self._names:
            self._change(frozenset(sample), start)
        seen, fields, name = self._seen, self._fields, hash(key) ^ self._salt
        earlier = seen.setdefault(name, fields) if len(seen) < _KEYS_KEPT else seen.get(name, fields)
        return earlier is not fields and earlier.isdisjoint(fields)

    def are_whole(self, current: str, sample: dict[str, Any], series: _Series) -> bool:
        """Note `current` and all but the last key of a series, unless `is_half` must look at each."""
        if not sample.keys() == self._names == {*_NOT_FIELDS, *series.fields}:
            return False
        seen, fields, salt = self._seen, self._fields, self._salt
        names = [hash(key) ^ salt for key in [current, *series.keys[:-1]]]
        if any(earlier and earlier.isdisjoint(fields) for earlier in set(map(seen.get, names))):
            return False
        while names and (room := _KEYS_KEPT - len(seen)) > 0:
            deque(map(seen.setdefault, names[:room], repeat(fields)), 0)
            del names[:room]
        return True

    def _change(self, names: frozenset[str], start: int) -> None:
        fields = frozenset(map(hash, names - _NOT_FIELDS))
        other = bool(self._fields) and fields.isdisjoint(self._fields)
        hold = _AFTER_OTHER_FIELDS if other else _AFTER_ONE_FIELD if len(fields) == 1 else 0
        if hold in self._holds:
            self._holds.remove(hold)
            if start >= self.hold_until:
                self.hold_from = start
            self.hold_until = max(self.hold_until, start + hold)
        self._names, self._fields = names, fields
