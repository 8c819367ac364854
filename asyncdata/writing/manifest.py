"""Saving a manifest, with the answers to what sources would otherwise ask of every file."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from asyncdata.errors import FormatError, StorageError, redact
from asyncdata.formats import Tar
from asyncdata.runtime.loop import LoopThread, Resources
from asyncdata.sources.blocks import facts_for_blocks
from asyncdata.sources.catalog import facts_for_records
from asyncdata.sources.manifests import find_files
from asyncdata.sources.read import Read
from asyncdata.sources.token_files import facts_for_tokens
from asyncdata.storage import File, Listing, Transfer, absolute, folder_of, origin_of, public_url
from asyncdata.storage.manifest import write_manifest
from asyncdata.storage.options import options_for
from asyncdata.writing.write import destination_for


def save_manifest(source: Read, url: str) -> Listing:
    """List the files of `source` into a manifest at `url`, which appears at once."""
    url = absolute(url)
    with closing(LoopThread()) as loop:
        listing, facts = loop.call(partial(_survey, source, url, loop.resources))
    name = url[len(folder := folder_of(url)) :]
    destination = destination_for(folder)(folder, options_for(url, source.storage_options or {}), Transfer())
    with closing(destination):
        with destination.explained(name):
            spool = destination.spool(name)
        try:
            with destination.explained(name), open(spool.name, "r+b") as output:
                write_manifest(output, listing, facts)
            destination.publish(spool, name, replace=True)
        finally:
            destination.drop(spool)
    return listing


async def _survey(source: Read, url: str, resources: Resources) -> tuple[Listing, dict[str, Any]]:
    storage, run = source.storage(resources), resources.threads.run
    if url.endswith("/"):
        raise StorageError(f"A manifest is one file, and {redact(url)} is a folder. Add a name.")
    if (old := await storage.stat(url)) and not await storage.is_manifest(
        File(url, "", old.size, old.version)
    ):
        raise StorageError(f"{redact(url)} exists and is no manifest. Choose another name, or remove it.")
    if url in map(absolute, source.urls):
        raise StorageError(f"{redact(url)} would stay as it is. Make it again from the data's own URL.")
    listing = await find_files(source, resources)
    await run(_check_files, listing)
    facts = await run(facts_for_records, listing) | await run(facts_for_blocks, listing)
    facts |= await run(facts_for_tokens, listing)
    # The checks ask only whether a format was given, and not which.
    for name, format in (("refusal", None), ("refusal_with_format", Tar())):
        try:
            await replace(source, format=format).check_listing(listing, resources)
            facts[name] = None
        except FormatError as error:
            facts[name] = str(error)
    return listing, facts


def _check_files(listing: Listing) -> None:
    if not listing.root.startswith(origin_of(listing.root) + "/"):
        raise StorageError("A manifest holds the files of one bucket, host or disk. Make one for each.")
    for file in listing:
        if public_url(file.url) != file.url:
            problem = "its URL has a password or a query, which may be a secret"
        elif file.version is None or file.size is None:
            problem = "its store tells no version or size, so a change would not show"
        elif ".." in file.url.split("/"):
            problem = "its name has '..' in it"
        else:
            continue
        raise StorageError(f"A manifest cannot hold {redact(file.url)!r}: {problem}. Read it by its URL.")
