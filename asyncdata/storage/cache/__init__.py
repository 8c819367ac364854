"""Downloads kept on disk. Its names, entries and ledger are a stored format, which must still open later."""

from asyncdata.storage.cache.entries import BLOCK
from asyncdata.storage.cache.reader import DiskCache

__all__ = ["BLOCK", "DiskCache"]
