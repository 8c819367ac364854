"""Finding a source's files: from a manifest if its URL is one, and otherwise by a listing."""

import asyncio
import hashlib
import os
from collections.abc import Mapping
from contextlib import aclosing, closing, suppress
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any

from asyncdata.errors import Error, StorageError, redact
from asyncdata.formats.index import KEY_BYTES
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.signals import gather
from asyncdata.sources.group_listing import listed_once
from asyncdata.sources.index_folder import IndexFolder, LocalClaims, name_of
from asyncdata.storage import File, Listing, Storage, Transfer, absolute, is_local, origin_of, public_url
from asyncdata.storage.manifest import MAGIC, ManifestTable, MappedListing, has_manifest_size
from asyncdata.storage.trust import Trust

if TYPE_CHECKING:
    from asyncdata.sources.files import FileSource

_RANGE, _RANGES_AT_ONCE = 8 << 20, 8


async def find_files(source: "FileSource", resources: Resources) -> Listing:
    storage = source.storage(resources)
    listing = await listed_once(storage, source.urls, resources.threads)
    if (
        len(listing) > 1
        or listing.expansions
        or not await _is_manifest(storage, resources, file := listing[0])
    ):
        return listing
    if is_local(file.url):
        table = await resources.threads.run(_open, file.url, file.url)
    else:
        transfer = replace(source.transfer or Transfer(), cache_dir=None, cache_size=None)
        table = await _fetched(file, Storage.of(resources, source.storage_options, transfer), resources)
    _check_trust(file.url, table.root, source.storage_options or {})
    return MappedListing(table)


def names_remote_files(url: str) -> bool:
    """Whether a local path may be a manifest of files on another machine."""
    if not (is_local(url) and _is_local_manifest(path := absolute(url))):
        return False
    try:
        return not is_local(_open(path, path).root)
    except StorageError:  # Listing it says what is wrong.
        return True


async def _is_manifest(storage: Storage, resources: Resources, file: File) -> bool:
    """One that is cut short has lost its telling size, so a name or a cheap look must show it."""
    size = file.size
    if file.url.endswith(".manifest") and size is not None and (size < len(MAGIC) or has_manifest_size(size)):
        return True  # Even if it has lost its start.
    if is_local(file.url):
        return await resources.threads.run(_is_local_manifest, file.url)
    likely = has_manifest_size(file.size or 0) or "manifest" in file.name.lower()
    return bool(likely and await storage.is_manifest(file))


def _is_local_manifest(path: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):  # Opening a pipe would wait.
            with open(path, "rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def _open(path: str, url: str) -> ManifestTable:
    try:
        return ManifestTable(open(path, "rb"), public_url(url))
    except ValueError:
        raise StorageError(f"The manifest {redact(url)} is damaged: it is empty. Make it again.") from None
    except OSError as error:
        raise StorageError(f"Cannot map the manifest {redact(url)}: {error}.") from None


def _check_trust(url: str, root: str, options: Mapping[str, Any]) -> None:
    """A manifest is data, so its files get what `fetch` would give to the URLs in its rows."""
    origin = origin_of(root)
    if not root.startswith(origin + "/") or not root.endswith("/") or ".." in root.split("/"):
        raise StorageError(
            f"The manifest {redact(url)} is damaged: its files have no one folder. Make it again."
        )
    if is_local(root):
        allowed = is_local(url)
    else:
        try:
            allowed = Trust.of([url], []).options(root, options, not is_local(url)) is options
        except Error:  # Its advice is for `fetch`.
            allowed = False
    if not allowed:
        raise StorageError(
            f"The manifest {redact(url)} names files in {redact(root)}, and only it does, so they are not "
            "read with your access. If they are yours, keep the manifest on the same host or disk as they."
        )


async def _fetched(file: File, storage: Storage, resources: Resources) -> ManifestTable:
    """From the copy in the user's cache folder, which one process of a machine downloads, if it is sound."""
    folder, run = IndexFolder(None), resources.threads.run
    endpoint = await storage.endpoint(file)
    lasting = endpoint is not None and file.version is not None
    identity = (
        "manifest",
        public_url(file.url),
        endpoint,
        file.size,
        file.version if lasting else os.urandom(8),
    )
    key = hashlib.blake2b(repr(identity).encode(), digest_size=KEY_BYTES).digest()
    path = folder.path + name_of(key)
    with closing(LocalClaims(folder)) as claims:
        while True:
            taken = await run(claims.take, key)
            with suppress(StorageError):
                await run((table := await run(_open, path, file.url)).verify)
                return table
            if taken:
                break
            await asyncio.sleep(0.05)

        def write(output: IO[bytes], data: memoryview, at: int) -> None:
            while data:
                written = os.pwrite(output.fileno(), data, at)
                data, at = data[written:], at + written
            claims.renew(key)

        starts = iter(range(0, file.size or 1, _RANGE))

        async def download(output: IO[bytes]) -> None:
            for at in starts:
                async with aclosing(storage.read(file, at, at + _RANGE if file.size else None)) as pieces:
                    async for piece in pieces:
                        await run(write, output, piece, at)
                        at += len(piece)

        with folder.writing(key) as output:
            await gather(download(output) for _ in range(_RANGES_AT_ONCE))
            table = await run(_open, output.name, file.url)
            await run(table.verify)
    if not lasting:
        folder.discard(key)
    return table
