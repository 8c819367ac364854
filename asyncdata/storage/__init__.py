"""Listing and reading files, wherever they lie."""

from asyncdata.storage.file import (
    Blob,
    File,
    absolute,
    check_urls,
    folder_of,
    is_local,
    masked,
    origin_of,
    public_url,
    scheme_of,
    unmasked,
)
from asyncdata.storage.listing import Listing
from asyncdata.storage.options import check_options
from asyncdata.storage.storage import Storage, scrub
from asyncdata.storage.transfer import Transfer

__all__ = [
    "Blob",
    "File",
    "Listing",
    "Storage",
    "Transfer",
    "absolute",
    "check_options",
    "check_urls",
    "folder_of",
    "is_local",
    "masked",
    "origin_of",
    "public_url",
    "scheme_of",
    "scrub",
    "unmasked",
]
