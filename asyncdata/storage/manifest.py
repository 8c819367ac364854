"""A listing as one file that is mapped into memory, so opening it costs the same for any number of files.

Format 1 is little-endian, and has these parts:

- `_HEAD`: `MAGIC`, the format's version, the header's CRC-32, offset and length, and the whole's length.
- The columns of `_COLUMNS`, each at a multiple of 8 bytes.
- A CRC-32 for each `_BLOCK` bytes of the columns. A block is checked when it is first used.
- The header, in JSON: where the columns lie, and all that would otherwise take a pass over them.
- Zeros, up to a length that `has_manifest_size` knows.
"""

import json
import mmap
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import IO, Any, TypeVar

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from asyncdata.errors import StorageError, redact
from asyncdata.storage.file import File, saved_version
from asyncdata.storage.listing import Expansion, Listing, Rows, is_summary, steps

Size = TypeVar("Size", int, NDArray[np.int64])

MAGIC = b"\x89asyncdata list\n"
_VERSION = 1
_HEAD = struct.Struct("<16sIIQQQ")
_BLOCK = 1 << 16
_MODULUS, _REMAINDER = 65521, 50021

_COLUMNS = {
    "names": "u1",  # Without the root, end to end.
    "name_borders": "<i8",
    "versions": "u1",
    "version_borders": "<i8",
    "sizes": "<i8",
    "ends": "<i8",
    "times": "<f8",
    "empty": "<i8",
    "markers": "<i8",  # The place of each folder's marker. Their rows follow those of the files.
}
_FIELDS = {"root": str, "summary": dict, "expansions": list, "gzipped": list, "facts": dict}


def has_manifest_size(size: Size) -> Any:
    """Few other files have such a size. So a listing shows which are worth a look, whatever their names."""
    return size % _MODULUS == _REMAINDER


def write_manifest(output: IO[bytes], listing: Listing, facts: Mapping[str, Any] | None = None) -> None:
    table, cut = listing.table, len(listing.root)
    rows, markers = listing.rows_and_markers()
    name_lengths, version_lengths = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]

    def packed(texts_of: Callable[[Rows], Iterable[str]], lengths: list[Any]) -> Iterator[Any]:
        for some in steps(rows):
            parts = [text.encode("utf-8", "surrogatepass") for text in texts_of(some)]
            lengths.append(np.fromiter(map(len, parts), np.int64, len(parts)))
            yield np.frombuffer(b"".join(parts), np.uint8)

    def borders(lengths: list[Any]) -> Iterator[Any]:
        yield np.concatenate(lengths).cumsum()

    columns = {
        "names": packed(lambda some: (url[cut:] for url in table.urls(some)), name_lengths),
        "name_borders": borders(name_lengths),
        "versions": packed(table.versions, version_lengths),
        "version_borders": borders(version_lengths),
        "sizes": map(table.sizes, steps(rows)),
        "ends": [listing.ends],
        "times": map(table.times, steps(rows)),
        "empty": [listing.empty],
        "markers": [markers],
    }
    header = {
        "root": listing.root,
        "summary": {name: value for name, value in listing.summary().items() if name != "content"},
        "expansions": [[e.pattern, e.root, e.places.start, e.places.stop] for e in listing.expansions],
        "gzipped": sorted(url for url in listing.gzipped if url.startswith(listing.root)),
        "facts": dict(facts or {}),
    }
    write_columns(output, columns, header)


def write_columns(output: IO[bytes], columns: Mapping[str, Any], header: Mapping[str, Any]) -> None:
    """Each column is an iterable of arrays. `output` is an empty file that can also be read."""
    output.write(bytes(_HEAD.size))
    places = {}
    for name, dtype in _COLUMNS.items():
        start = output.tell()
        for part in columns[name]:
            output.write(np.ascontiguousarray(part, dtype).data)
        places[name] = [start, (output.tell() - start) // np.dtype(dtype).itemsize]
        output.write(bytes(-output.tell() % 8))
    end = output.tell()
    output.seek(_HEAD.size)
    checks = [crc32(block) for block in iter(lambda: output.read(_BLOCK), b"")]
    output.write(np.array(checks, "<u4").tobytes())
    at, text = output.tell(), json.dumps({**header, "columns": places, "checks": end}).encode()
    output.write(text + bytes((_REMAINDER - at - len(text)) % _MODULUS))
    length = output.tell()
    output.seek(0)
    output.write(_HEAD.pack(MAGIC, _VERSION, crc32(text), at, len(text), length))
    output.flush()


class ManifestTable:
    """The rows of a manifest. `url` is where the user keeps it, or None for one that a run has made."""

    def __init__(self, source: IO[bytes] | bytes, url: str | None) -> None:
        """An open file becomes the table's own."""
        self.url, self.file = url, None if isinstance(source, bytes) else source
        data = source if isinstance(source, bytes) else mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ)
        self._data = memoryview(data)
        try:
            self._open()
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError, struct.error):
            raise self._damaged("its header cannot be read") from None

    def __del__(self) -> None:
        if self.file:
            self.file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return ManifestTable, (bytes(self._data), self.url)

    def _open(self) -> None:
        magic, version, check, at, length, whole = _HEAD.unpack_from(self._data)
        if magic == MAGIC and version > _VERSION:
            raise StorageError(
                f"{redact(self.url or '')} is a manifest of format {version}, and this asyncdata reads only "
                f"format {_VERSION}. Upgrade it, or make the manifest again."
            )
        if whole != len(self._data):
            raise self._damaged(f"it has {len(self._data):,} bytes instead of {whole:,}")
        text = bytes(self._data[at : at + length])
        if (magic, version, check) != (MAGIC, _VERSION, crc32(text)):
            raise ValueError
        header = self.header = json.loads(text)
        if not all(isinstance(header[name], kind) for name, kind in _FIELDS.items()):
            raise ValueError
        self.root: str = header["root"]
        self.expansions = [Expansion(name, root, range(*span)) for name, root, *span in header["expansions"]]
        self._body = self._data[_HEAD.size : header["checks"]]
        self._checks = np.frombuffer(self._data, "<u4", -(-len(self._body) // _BLOCK), header["checks"])
        self._checked = np.zeros(len(self._checks), bool)
        self._offsets = {name: header["columns"][name][0] - _HEAD.size for name in _COLUMNS}
        self._columns = {
            name: np.frombuffer(self._body, dtype, header["columns"][name][1], self._offsets[name])
            for name, dtype in _COLUMNS.items()
        }
        count, lengths = header["summary"]["count"], {name: len(each) for name, each in self._columns.items()}
        rows = {
            lengths["sizes"],
            lengths["times"],
            lengths["name_borders"] - 1,
            lengths["version_borders"] - 1,
        }
        if (
            not is_summary(header["summary"])
            or rows != {count + lengths["markers"]}
            or lengths["ends"] != count
        ):
            raise ValueError

    def verify(self) -> None:
        """Check all of it now."""
        self._check(np.arange(len(self._checks)))

    def column(self, name: str) -> NDArray[Any]:
        """All of a column, without a copy."""
        column, start = self._columns[name], self._offsets[name]
        self._check(np.arange(start // _BLOCK, -(-(start + column.nbytes) // _BLOCK)))
        return column

    def values(self, name: str, rows: Rows) -> NDArray[Any]:
        found: NDArray[Any] = self._columns[name][rows]
        self._check((self._offsets[name] + 8 * rows) // _BLOCK)
        return found

    def urls(self, rows: Rows) -> list[str]:
        names = self._texts("names", "name_borders", rows)
        if self.url and any(".." in name and ".." in name.split("/") for name in names):
            raise self._damaged("a name in it leads out of its folder")
        return [self.root + name for name in names]

    def versions(self, rows: Rows) -> list[str]:
        versions = self._texts("versions", "version_borders", rows)
        return [saved_version(each, self.url) for each in versions] if self.url else versions

    def sizes(self, rows: Rows) -> NDArray[np.int64]:
        return self.values("sizes", rows)

    def times(self, rows: Rows) -> NDArray[np.float64]:
        return self.values("times", rows)

    def _texts(self, name: str, borders: str, rows: Rows) -> list[str]:
        starts, ends, offset = self.values(borders, rows), self.values(borders, rows + 1), self._offsets[name]
        if ((starts < 0) | (starts > ends) | (ends > len(self._columns[name]))).any():
            raise self._damaged("its names are out of place")
        starts, ends = starts + offset, ends + offset
        firsts, lasts = starts // _BLOCK, (ends - 1) // _BLOCK
        between = [np.arange(firsts[i], lasts[i]) for i in np.flatnonzero(lasts - firsts > 1)]
        self._check(np.concatenate([firsts, lasts, *between]))
        body, spans = self._body, zip(starts.tolist(), ends.tolist(), strict=True)
        return [str(body[start:end], "utf-8", "surrogatepass") for start, end in spans]

    def _check(self, blocks: Rows) -> None:
        for block in set(blocks[~self._checked[blocks]].tolist()):
            if crc32(self._body[block * _BLOCK : (block + 1) * _BLOCK]) != self._checks[block]:
                raise self._damaged(f"the checksum of the bytes from {_HEAD.size + block * _BLOCK:,} fails")
            self._checked[block] = True

    def _damaged(self, problem: str) -> StorageError:
        return StorageError(
            f"The manifest {redact(self.url or 'of this run')} is damaged: {problem}. "
            "Make it again with `asyncdata index URL --manifest PATH`."
        )


class MappedListing(Listing):
    """The files of a manifest. Nothing is done for a file until it is asked for."""

    table: ManifestTable

    def __init__(self, table: ManifestTable) -> None:
        self.table, self.root, self.expansions = table, table.root, table.expansions
        self.content, self.gzipped = None, frozenset(table.header["gzipped"])
        self.facts, self._summary = table.header["facts"], table.header["summary"]

    def __reduce__(self) -> tuple[Any, ...]:
        found = {"content": self.content, "token_files": self.token_files, "partitioning": self.partitioning}
        return MappedListing, (self.table,), {**found, "layout": self.layout}

    def __len__(self) -> int:
        return int(self._summary["count"])

    @property
    def sizes(self) -> NDArray[np.int64]:  # type: ignore[override]
        return self.table.column("sizes")[: len(self)]

    @cached_property
    def empty(self) -> Rows:
        return self.table.column("empty")

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        return self.table.column("ends")

    def end(self, index: int) -> int:
        return int(self.table.values("ends", np.array([index]))[0])

    def take(self, indexes: Sequence[int]) -> list[File]:
        rows = np.asarray(indexes, dtype=np.int64)
        if ((rows < -len(self)) | (rows >= len(self))).any():
            raise IndexError("There is no such file in the listing.")
        return self._files(rows % max(1, len(self)))

    @property
    def _rows(self) -> Rows:  # type: ignore[override]
        return np.arange(len(self))

    @property
    def _markers(self) -> tuple[Rows, Rows]:  # type: ignore[override]
        places = self.table.column("markers")
        return places, len(self) + np.arange(len(places))
