"""Pairs the `.bin` files of a listing with Megatron's `.idx` files, and notices llm.c's headers."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any, cast

from asyncdata.errors import FormatError, StorageError
from asyncdata.formats import Format, Source, Tokens, format_for
from asyncdata.formats.access import HeldSource
from asyncdata.formats.choice import decoded, with_partitioning
from asyncdata.formats.compression import Compressed
from asyncdata.formats.megatron import Megatron
from asyncdata.formats.streams import ByteStream
from asyncdata.formats.tokens import MEGATRON_MAGIC, has_magic
from asyncdata.order.shares import spread
from asyncdata.runtime.signals import gather
from asyncdata.runtime.threads import Threads
from asyncdata.storage import File, Listing, Storage, is_local, public_url
from asyncdata.storage.listing import TokenFiles

_SAMPLED, _SAMPLED_LOCAL = 3, 64
_AT_ONCE = 64
_PREFIXES = 4 << 10, 256 << 10, 8 << 20
"""Tried in turn, since some codecs give nothing before the end of their first block."""


async def paired(listing: Listing, format: Format | None, storage: Storage, threads: Threads) -> Listing:
    """The listing without the `.idx` files, and with its `token_files`.

    An index that the listing lacks takes a request to find. Windows can do without one, so for those all
    files are asked about only if one of a few has an index.
    """
    inner = format.inner if isinstance(format, Compressed) else format
    tokens = inner if isinstance(inner, Tokens) else None
    if tokens and tokens.raw:
        listing.token_files = TokenFiles({}, has_headers=True, raw=True)
    elif tokens and inner is not format:
        listing.token_files = TokenFiles({}, await _has_headers(listing, format, storage, threads))
    if format is not None and (type(format) is not Tokens or format.raw):
        return listing
    if not (tokens or listing.facts.get("has_bins", True)):
        return listing
    bins, indexes = await threads.run(_by_name, listing)
    if listed := {index.url for index in indexes.values()}:
        listing = await threads.run(listing.without, listed)
    others, few = [url for url in bins if url not in indexes], _few(listing)
    found = await _beside(storage, [others[place] for place in spread(len(others), few)])
    if found or indexes or (tokens and not tokens.length):
        found |= await _beside(storage, [url for url in others if url not in found])
    has_headers = bool(listed)
    if tokens and tokens.dtype is not None and not listed:
        has_headers = await _has_headers(listing, format, storage, threads)
    listing.token_files = TokenFiles(indexes | found, has_headers)
    return listing


def unopened(index: File) -> Source:
    """For a format that is only looked at."""
    return HeldSource(public_url(index.url), index.size or 0)


def format_in(listing: Listing, url: str, format: Format | None, open: Callable[[File], Source]) -> Format:
    """The format of a listed file. `open` gives the bytes of its index, if it has one."""
    if (index := listing.token_files.indexes.get(url)) and url not in listing.gzipped:
        return Megatron(format if isinstance(format, Tokens) else Tokens(), open(index))
    if listing.layout and listing.layout.format_of:
        format = cast(Format, listing.layout.format_of(url))
    else:
        format = with_partitioning(format_for(url, format), listing.partitioning)
    return decoded(url, format) if url in listing.gzipped else format


def facts_for_tokens(listing: Listing) -> dict[str, Any]:
    """What a manifest keeps, so that no process need look at each name."""
    return {"has_bins": bool(_by_name(listing)[0])}


def _by_name(listing: Listing) -> tuple[list[str], dict[str, File]]:
    """The `.bin` files' URLs, and the listed index of each that has one."""
    urls = (url for some in listing.urls(range(len(listing))) for url in some)
    places = {url: place for place, url in enumerate(urls) if url.endswith((".bin", ".idx"))}
    bins = [url for url in places if url.endswith(".bin")]
    return bins, {url: listing[places[_index_url(url)]] for url in bins if _index_url(url) in places}


def _index_url(url: str) -> str:
    return url.removesuffix(".bin") + ".idx"


def _few(listing: Listing) -> int:
    return _SAMPLED_LOCAL if len(listing) and is_local(listing[0].url) else _SAMPLED


async def _beside(storage: Storage, urls: Iterable[str]) -> dict[str, File]:
    """The index of each of these files that has one."""
    found, waiting = {}, iter(urls)

    async def look() -> None:
        for url in waiting:
            with suppress(StorageError):  # Some policies deny what does not exist.
                if info := await storage.stat(_index_url(url)):
                    found[url] = File(info.url, "", info.size, info.version)

    await gather(look() for _ in range(_AT_ONCE))
    return found


async def _has_headers(listing: Listing, format: Format | None, storage: Storage, threads: Threads) -> bool:
    """Whether one of a few files begins with a header, once it is decompressed."""

    async def head(file: File) -> bytes:
        codec = format_in(listing, file.url, format, unopened)
        with suppress(StorageError):  # Reading it says why.
            if not isinstance(codec, Compressed):
                return bytes(await storage.get_range(file, 0, len(MEGATRON_MAGIC)))
            for size in _PREFIXES:
                prefix = await storage.get_range(file, 0, min(size, file.size or size))
                if (found := await threads.run(_decompressed_head, codec, prefix)) or len(prefix) < size:
                    return found
        return b""

    files = listing.take(spread(len(listing), _few(listing)))
    return any(map(has_magic, await gather(head(file) for file in files if file.size != 0)))


def _decompressed_head(codec: Compressed, prefix: memoryview) -> bytes:
    pieces = codec.decompress(HeldSource("", len(prefix), 0, prefix))
    with suppress(FormatError), closing(ByteStream(pieces)) as stream:
        return stream.take(len(MEGATRON_MAGIC))
    return b""
