"""The parsed records of a file or block that is held in memory.

A record's *home* is the byte that decides its lane: the one whose share holds that byte gets it.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncdata.errors import FormatError
from asyncdata.formats import Format
from asyncdata.formats.base import Blanks, Parsed, is_built_in
from asyncdata.formats.custom import Parser
from asyncdata.formats.placeholders import HEAD_BYTES, refuse_placeholder
from asyncdata.order.shares import dealt_home
from asyncdata.pipeline.chunks import Json, Origin
from asyncdata.runtime.functions import finishing
from asyncdata.runtime.sizing import weigh

_ENTRY_BYTES = 256
"""About what is kept for each record, beside the record."""
_PIECE = 256 << 10
_TAR_HEADER = 512


class KeptRecord(NamedTuple):
    number: int
    """Its place in the file or block."""
    home: int
    item: Any
    """A record, or the damage in place of one."""
    cursor: int
    dealt: int | None
    """The records up to and with this one, where records are dealt out."""
    origin: Origin

    @property
    def is_damage(self) -> bool:
        return isinstance(self.item, FormatError)

    def mark(self, shared: bool) -> Json:
        """As a `FileReader` gives it."""
        return [self.cursor, self.dealt] if shared and self.dealt else self.cursor


@dataclass
class KeptBlock:
    """A block, or a whole file, with its records in the order of their homes."""

    url: str
    size: int
    records: list[KeptRecord] = field(default_factory=list)
    homes: list[int] = field(default_factory=list)
    damaged: bool = False

    def within(self, low: int, high: int) -> list[KeptRecord]:
        """Those of a part, in the file's order."""
        return sorted(self.records[bisect_left(self.homes, low) : bisect_left(self.homes, high)])


@dataclass
class BytesSource:
    """A `Source` for bytes in memory."""

    url: str
    data: bytes
    blanks: Blanks = "anywhere"

    @property
    def size(self) -> int:
        return len(self.data)

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        data = memoryview(self.data)[start:stop]
        return (data[at : at + _PIECE] for at in range(0, len(data), _PIECE))


class RecordKeeper:
    """Parses one source within `memory`. Records that do not fit, or come from a user's code, are dropped."""

    def __init__(self, memory: int, skipped: Callable[[BaseException], bool]) -> None:
        self._memory, self._skipped = memory, skipped
        self._blocks: list[KeptBlock] = []
        self.has_records = True
        self.weight = self.count = 0

    def parse(self, source: BytesSource, format: Format, edges: tuple[int, int] | None) -> KeptBlock:
        """Raises for damage that may not be skipped, and if not even the homes fit."""
        start, stop = edges or (0, source.size)
        self._blocks.append(block := KeptBlock(source.url, stop - start))
        if _runs_users_code(format):
            self._drop_records()
        refuse_placeholder(source.url, source.data[:HEAD_BYTES], format)
        home_of, records, number = _homes(source, format, edges), block.records, 0
        with finishing(parsed := _parsed(source, format, edges)):
            for found in parsed:
                if isinstance(found, FormatError):
                    if not (self._skipped(found) and block.size):
                        raise found
                    block.damaged = True
                    home = records[-1].home if records else 0  # So one lane reports it in each round.
                    self._weigh([found])
                    records.append(KeptRecord(len(records), home, found.with_traceback(None), 0, None, ()))
                    continue
                if not block.size:
                    raise ValueError("A record of an empty file has no home.")
                self._weigh(found.items)
                for item, cursor, place in zip(
                    found.items, map(int, found.cursors), found.places(), strict=True
                ):
                    home = home_of(cursor, place) - start if home_of else dealt_home(number, block.size)
                    if not 0 <= home < block.size:
                        raise ValueError("No lane would give a record whose home is outside its block.")
                    number += 1
                    kept = item if self.has_records else None
                    dealt, origin = None if home_of else number, ((source.url, place),)
                    records.append(KeptRecord(len(records), home, kept, cursor, dealt, origin))
        records.sort(key=lambda record: record.home)
        block.homes = [record.home for record in records]
        return block

    def _weigh(self, items: list[Any]) -> None:
        self.count += len(items)
        self.weight += sum(map(weigh, items)) if self.has_records else 0
        if self.count * _ENTRY_BYTES > self._memory:
            raise MemoryError
        if self.count * _ENTRY_BYTES + self.weight > self._memory:
            self._drop_records()

    def _drop_records(self) -> None:
        if self.has_records:
            self.has_records, self.weight = False, 0
            for block in self._blocks:
                block.records[:] = [record._replace(item=None) for record in block.records]


def _parsed(source: BytesSource, format: Format, edges: tuple[int, int] | None) -> Parsed:
    try:
        yield from format.block(source, *edges) if edges else format.records(source)
    except FormatError as error:
        if edges or format.splittable:  # Lanes that enter the file further on still find records.
            raise
        yield error


def _homes(
    source: BytesSource, format: Format, edges: tuple[int, int] | None
) -> Callable[[int, int], int] | None:
    """Like `Format.homes`, or None where records are dealt out."""
    if edges and format.blocks == "groups":
        return None
    if format.splittable:
        return format.block_homes(source) if edges else format.homes(source)
    if not edges:
        return None

    def tried(cursor: int, place: int) -> int:
        """In a tar, it is the last header of the sample before."""
        for home in reversed(
            range(edges[0] + -edges[0] % _TAR_HEADER, min(place + 1, edges[1]), _TAR_HEADER)
        ):
            given = [
                each for each in format.block(source, home, home + 1) if not isinstance(each, FormatError)
            ]
            if any(cursor in each.cursors for each in given):
                return home
        raise LookupError("No header of its block gives the record.")

    return tried


def _runs_users_code(format: Any) -> bool:
    if isinstance(format, Parser) or not is_built_in(format):
        return True
    return hasattr(format, "inner") and _runs_users_code(format.inner)
