"""Listing and reading files, wherever they lie."""

from asyncdata.storage.file import Blob, File
from asyncdata.storage.listing import Listing
from asyncdata.storage.storage import Storage
from asyncdata.storage.transfer import Transfer
from asyncdata.storage.urls import check_urls

__all__ = ["Blob", "File", "Listing", "Storage", "Transfer", "check_urls"]
