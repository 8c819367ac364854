"""Giving a listing to the other processes of a machine as memory that all of them map."""

import os
import tempfile
import threading
from typing import IO, Any

from asyncdata.storage.listing import STEP, Listing
from asyncdata.storage.manifest import ManifestTable, MappedListing, write_manifest


def unnamed_file() -> IO[bytes]:
    """In memory where the system can. It has no name, so a kill leaks nothing."""
    try:
        return open(os.memfd_create("asyncdata-listing"), "w+b")
    except (AttributeError, OSError):
        return tempfile.TemporaryFile()


class SharedListing:
    """It unpickles as the listing, on this machine and for as long as it lives.

    The first pickling writes the listing, so that this falls to the thread that sends it.
    """

    def __init__(self, listing: Listing) -> None:
        self.listing, self._lock = listing, threading.Lock()
        self._table = listing.table if isinstance(listing, MappedListing) else None

    def __reduce__(self) -> tuple[Any, ...]:
        listing, folder = self.listing, f"/proc/{os.getpid()}/fd"
        # The folder belongs to root if this process may not be inspected.
        if len(listing) <= STEP or not os.path.isdir(folder) or os.stat(folder).st_uid != os.geteuid():
            return _same, (listing,)
        with self._lock:
            if not (self._table and self._table.file):
                write_manifest(file := unnamed_file(), listing, listing.facts)
                self._table = ManifestTable(file, getattr(listing.table, "url", None))
        assert self._table.file
        path = f"{folder}/{self._table.file.fileno()}"
        found = {
            name: getattr(listing, name) for name in ("content", "token_files", "partitioning", "layout")
        }
        return _mapped, (path, self._table.url, found)


def _same(listing: Listing) -> Listing:
    return listing


def _mapped(path: str, url: str | None, found: dict[str, Any]) -> Listing:
    listing = MappedListing(ManifestTable(open(path, "rb"), url))  # noqa: SIM115
    vars(listing).update(found)
    return listing
