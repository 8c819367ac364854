"""Using a `Storage` from a test."""

import contextlib
import random

from asyncdata.runtime.loop import Resources
from asyncdata.storage import Storage, check_urls

DATA = random.Random(0).randbytes(300_000)


@contextlib.asynccontextmanager
async def opened(storage_options=None, transfer=None):
    resources = Resources()
    try:
        yield Storage.of(resources, storage_options, transfer)
    finally:
        await resources.aclose()


async def listed(urls, **options):
    async with opened(**options) as storage:
        return await storage.list(check_urls(urls))


async def names(storage, *urls):
    return [file.name for file in await storage.list(urls)]


async def read(storage, file, start=0, stop=None):
    return b"".join([piece async for piece in storage.read(file, start, stop)])
