"""A file in memory, and ways to read it whole."""

import io
import itertools
import random
import re
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from asyncdata import FormatError
from asyncdata.formats import Format, RecordChunk

URL = "s3://bucket/file"
WHOLE = 1 << 40


class Memory:
    """A source that cuts its bytes into pieces of the given sizes, and notes what it is asked for."""

    def __init__(self, data: bytes, *sizes: int, url: str = URL, sized: bool = True) -> None:
        self.url = url
        self.size = len(data) if sized else None
        self.asked: list[tuple[int, int | None]] = []
        self.served = 0
        self.open = 0
        self._data = memoryview(data)
        self._sizes = itertools.cycle(sizes or [WHOLE])

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        self.asked.append((start, stop))
        return self._cut(self._data[start:stop])

    def _cut(self, rest: memoryview) -> Iterator[memoryview]:
        self.open += 1
        try:
            while rest:
                size = next(self._sizes)
                piece, rest = rest[:size], rest[size:]
                self.served += len(piece)
                yield piece
        finally:
            self.open -= 1


class Failing(Memory):
    """A source whose connection breaks after its last byte."""

    def _cut(self, rest: memoryview) -> Iterator[memoryview]:
        yield from super()._cut(rest)
        raise ConnectionError


@dataclass
class Outcome:
    items: list[Any] = field(default_factory=list)
    cursors: list[int] = field(default_factory=list)
    spoilt: list[tuple[int, str]] = field(default_factory=list)  # with the number of records before each
    error: str = ""


def drain(output: Iterable[RecordChunk | FormatError]) -> Outcome:
    outcome = Outcome()
    try:
        for records in output:
            if isinstance(records, FormatError):
                outcome.spoilt.append((len(outcome.items), str(records)))
            else:
                assert len(records.items) == len(records.cursors) > 0
                outcome.items += records.items
                outcome.cursors += records.cursors
    except FormatError as error:
        outcome.error = str(error)
    assert all(type(cursor) is int for cursor in outcome.cursors)
    return outcome


def read(format: Format, data: bytes, *sizes: int, cursor: int = 0) -> Outcome:
    source = Memory(data, *sizes)
    outcome = drain(format.records(source, cursor))
    assert source.open == 0
    return outcome


def read_every_way(format: Format, data: bytes) -> Outcome:
    """Read a file whole and in pieces of several sizes, which must agree on records, cursors and errors."""
    whole = read(format, data)
    rng = random.Random(len(data))
    tiny = [1] if len(data) < 4000 else [1, 2, 3, 251, len(data) // 50]
    for sizes in tiny, [rng.randint(1, len(data) // 2 + 1) for _ in range(9)], [len(data) // 3 + 1]:
        assert repr(read(format, data, *sizes)) == repr(whole)  # NaN is not equal to itself
    return whole


def clean(outcome: Outcome) -> list[Any]:
    assert (outcome.spoilt, outcome.error) == ([], "")
    return outcome.items


def place(message: str) -> int:
    """The byte that an error names, after the file."""
    match = re.match(rf"{URL}, (?:line \d+, )?byte (\d+)", message)
    assert match, message
    return int(match[1])


def entry(name: str, data: bytes = b"", dialect: int = tarfile.PAX_FORMAT, **fields: Any) -> bytes:
    """One member of a tar archive, as tarfile writes it."""
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for key, value in fields.items():
        setattr(info, key, value)
    return info.tobuf(dialect, "utf-8", "surrogateescape") + data + bytes(-len(data) % 512)


def archive(*entries: bytes) -> bytes:
    return b"".join(entries) + bytes(1024)


def tar_model(data: bytes) -> list[dict[str, Any]]:
    """The samples of a sound archive, according to tarfile."""
    samples: list[dict[str, Any]] = []
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as tar:
        for member in tar:
            folder, slash, base = member.name.rpartition("/")
            stem, dot, extension = base.partition(".")
            if member.isfile() and stem and dot:
                key = folder + slash + stem
                if not samples or samples[-1]["__key__"] != key:
                    samples.append({"__key__": key, "__url__": URL})
                samples[-1][extension.lower()] = tar.extractfile(member).read()
    return samples
