"""Mosaic Streaming's folders: `index.json` names the shards, and a subfolder with its own is a split."""

import hashlib
import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncdata.errors import FormatError, brief, redact, require
from asyncdata.formats import Format, Mds, Source
from asyncdata.formats.access import HeldSource
from asyncdata.formats.base import damage, unreadable
from asyncdata.formats.choice import EXTENSIONS, split_extension
from asyncdata.formats.mds import Columns, Header
from asyncdata.formats.mds_codecs import MDS_CODECS
from asyncdata.runtime.functions import finishing
from asyncdata.runtime.signals import gather
from asyncdata.sources.dataset.card import read_configs
from asyncdata.sources.dataset.layout import Data, Request, Root, fingerprint
from asyncdata.sources.dataset.splits import choose, refuse
from asyncdata.storage import Listing
from asyncdata.storage.search import Unlistable

_INDEX = "index.json"
_MOST_INDEX_BYTES = 512 << 20
_LOOKUPS_AT_ONCE = 32
_HASHES = (
    *("sha1", "sha256", "sha224", "blake2b", "md5", "sha512", "sha384", "blake2s"),
    *("sha3_224", "sha3_256", "sha3_384", "sha3_512"),
    *("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32"),
)
"""Mosaic's: those of the standard library, about the fastest first, and then those that need the extra."""
_SHARD = re.compile(r"(?:^|/)shard\.\d+\.[^/]+$|\.mds(?:\.\w+)?$")


@dataclass(frozen=True, kw_only=True)
class _ListedMds(Mds):
    """For a shard that must be as the index says."""

    samples: int
    columns: str
    hash: tuple[str, str] | None
    """An algorithm, and its digest of the plain shard."""

    def whole(self, source: Source) -> Iterator[Any]:
        return self._hashed(source, *self.hash) if self.hash else super().whole(source)

    def _hashed(self, source: Source, name: str, expected: str) -> Iterator[Any]:
        if name.startswith("xxh"):
            digest = getattr(require("xxhash", "mds", f"Checking a shard's {name}"), name)()
        else:
            digest = hashlib.new(name, usedforsecurity=False)
        size = 0
        with finishing(pieces := super().whole(source)):
            for piece in pieces:
                digest.update(piece)
                size += len(piece)
                yield piece
        if digest.hexdigest() != expected.lower():
            problem = f"the shard's {name} is not that in {_INDEX}, so samples that it gave may be corrupt."
            raise damage(source, size, problem)

    def header(self, source: Source, head: bytes | None = None) -> Header:
        header = super().header(source, head)
        if header.count != self.samples:
            problem = f"the shard has {header.count:,} samples, but {_INDEX} says {self.samples:,}."
            raise unreadable(source, problem)
        if _columns_of(json.loads(header.settings)) != self.columns:
            raise unreadable(source, f"the shard has other columns than {_INDEX} says.")
        return header


class _Copy(NamedTuple):
    """A file that may hold a shard."""

    name: str
    size: int
    format: Format


async def find(request: Request) -> Data | None:
    root = request.root
    folder = root.inside(request.split or ".")
    if (index := await _read_index(root, folder)) is None:
        if request.config is not None or await read_configs(root):  # A whole repository is long to list.
            return None
        splits = await root.threads.run(_splits, await _names(root, ""))
        if not (splits or (folder and await _read_index(root, ""))):
            return None
        folder = choose(root.shown, "split", request.split, splits)
        index = await _read_index(root, folder)
    refuse(root.shown, "config", request.config)
    place = root.shown + posixpath.join(folder, _INDEX)
    if type(format := request.format or Mds()) is not Mds:
        raise FormatError(f"{place} is an index of MDS shards, so leave format= out.")
    if index is None or index["version"] != 2 or not isinstance(index["shards"], list):
        raise FormatError(f"{place} is not version 2 of Mosaic's index, which is the only one that is read.")
    if not index["shards"]:
        raise FormatError(f"{place} names no shards, so there is nothing to read.")
    shards = await root.threads.run(_shards, root, folder, place, index["shards"], format)
    copies = await _stored(root, folder, shards)
    files = await root.named([copy.name for copy in copies])
    formats = await root.threads.run(_formats, place, files, copies)
    return Data(files, {"layout": "mds"}, formats.__getitem__)


async def _read_index(root: Root, folder: str) -> dict[str, Any] | None:
    """None if there is none, or if it is some other tool's."""
    try:
        index = await root.json(posixpath.join(folder, _INDEX), _MOST_INDEX_BYTES)
    except FormatError:
        if (names := await _names(root, folder)) and not any(map(_SHARD.search, names)):
            return None
        raise
    return index if isinstance(index, dict) and {"version", "shards"} <= index.keys() else None


async def _names(root: Root, folder: str) -> list[str]:
    with suppress(Unlistable):  # The web has no listings.
        return await root.threads.run(root.names, await root.files(folder))
    return []


def _splits(names: list[str]) -> list[str]:
    """The outermost folders with an index, unless there are no shards, or data of another kind too."""
    indexed = {posixpath.dirname(name) for name in names if posixpath.basename(name) == _INDEX} - {""}
    if not (indexed and any(map(_SHARD.search, names))):
        return []

    def is_below(name: str) -> bool:
        return any(name[: slash.start()] in indexed for slash in re.finditer("/", name))

    kinds = {split_extension(posixpath.basename(name))[0] for name in names if not is_below(name)}
    if kinds & (EXTENSIONS.keys() - {"json", "txt", "mds"}):
        return []
    return sorted(folder for folder in indexed if not is_below(folder))


def _columns_of(settings: dict[str, Any]) -> str:
    return fingerprint([settings.get(f"column_{each}") for each in ("names", "encodings", "sizes")])


def _hash_of(entry: dict[str, Any]) -> tuple[str, str] | None:
    match entry:
        case {"raw_data": {"hashes": dict(hashes)}}:
            return next(((name, str(hashes[name])) for name in _HASHES if name in hashes), None)
    return None


def _shards(root: Root, folder: str, place: str, entries: list[Any], user: Mds) -> list[list[_Copy]]:
    """Each one's plain copy, and then its compressed one if it has one."""
    shards: list[list[_Copy]] = []
    checked: set[str] = set()
    for number, entry in enumerate(entries):
        corrupt = FormatError(f"{place} is corrupt: its entry for shard {number} is not as Mosaic writes it.")
        match entry:
            case {"format": str(kind)} if kind != "mds":
                raise FormatError(f"{place} has shards in the format {brief(kind)}, and only 'mds' is read.")
            case {"format": "mds", "samples": int(samples), "compression": str() | None as compression}:
                columns = _columns_of(entry)
            case _:
                raise corrupt
        if columns not in checked:  # A pickled column must not stop the job hours later.
            Columns(HeldSource(place, 0), entry)
            checked.add(columns)
        plain = _ListedMds(
            max_record_bytes=user.max_record_bytes, samples=samples, columns=columns, hash=_hash_of(entry)
        )
        formats: dict[str, Format] = {"raw_data": plain}
        if compression:
            if (codec := MDS_CODECS.get(compression.partition(":")[0])) is None:
                raise FormatError(f"{place} names the compression {brief(compression)}, which is unknown.")
            formats["zip_data"] = codec(plain)
        shards.append(copies := [])
        for key, format in formats.items():
            match entry.get(key):
                case {"basename": str(name), "bytes": int(size)} if root.inside(name):
                    copies.append(_Copy(posixpath.join(folder, root.inside(name)), size, format))
                case _:
                    raise corrupt
    if len({copies[0].name for copies in shards}) < len(shards):
        raise FormatError(f"{place} names a shard twice, which would repeat its samples.")
    return shards


async def _stored(root: Root, folder: str, shards: list[list[_Copy]]) -> list[_Copy]:
    """The plain copy where there is one, as in Mosaic's cache, since only that can be entered midway."""
    present = set(await _names(root, folder)) if any(len(copies) > 1 for copies in shards) else set()
    unlisted = (plain.name for plain, *zipped in shards if zipped and zipped[0].name not in present)

    async def look() -> None:
        for name in unlisted:
            if name not in present and await root.info(name):
                present.add(name)

    await gather(look() for _ in range(_LOOKUPS_AT_ONCE))
    return [copies[0 if copies[0].name in present else -1] for copies in shards]


def _formats(place: str, files: Listing, copies: list[_Copy]) -> dict[str, Format]:
    formats = {}
    for file, copy in zip(files, copies, strict=True):
        if file.size not in (None, copy.size) and file.url not in files.gzipped:
            raise FormatError(
                f"{redact(file.url)} has {file.size:,} bytes, but {place} says {copy.size:,}. "
                "It is cut short, or belongs to another version of the data."
            )
        formats[file.url] = copy.format
    return formats
