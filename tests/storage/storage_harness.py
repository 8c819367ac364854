"""Listing and fetching as users do, and a `Storage` for tests of ranges and of single requests."""

import contextlib
import random

import numpy as np

import asyncdata as ad
from asyncdata.runtime.loop import Resources
from asyncdata.storage import Listing, Storage
from asyncdata.storage.listing import FileTable

DATA = random.Random(0).randbytes(300_000)


@contextlib.asynccontextmanager
async def opened(storage_options=None, transfer=None):
    resources = Resources()
    try:
        yield Storage.of(resources, storage_options, transfer)
    finally:
        await resources.aclose()


def listed(urls, **options):
    return list(ad.files(urls, **options))


def names(urls, **options):
    return [file.name for file in listed(urls, **options)]


def fetched(*files, **options):
    return [blob.data for blob in ad.items(files) | ad.fetch(**options)]


def listing_of(infos, root):
    table = FileTable()
    return Listing(table, np.array(table.add(infos)), root)


async def read(storage, file, start=0, stop=None):
    return b"".join([piece async for piece in storage.read(file, start, stop)])
