"""Who is downloading which bytes, so that others wait for them. Every call blocks."""

import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from asyncdata.storage.cache.entries import BLOCK, Span
from asyncdata.storage.cache.folder import open_shared

if sys.platform != "win32":
    import fcntl


@dataclass
class Claimant:
    """The claims of one download. A thread may still ask for them after the download was cancelled."""

    spans: list[Span] = field(default_factory=list)
    ended: bool = False


class Claims:
    """A claim is a lock on a range of an empty file, so any number need one descriptor, and they end with
    their process. They only save downloads: the cache is sound without them.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._mutex = threading.Lock()
        self._held: set[Span] = set()  # The system does not keep a process from its own locks.
        self._descriptor: int | None = None

    def take(self, claimant: Claimant, wanted: list[tuple[str, Span]]) -> bool:
        """Claim ranges of the named blocks: all of them, or none if anybody else is downloading a part."""
        with self._mutex:
            if claimant.ended:
                return False
            for name, (start, stop) in wanted:
                base = int(name[:10], 16) * BLOCK
                if not self._lock(base + start, base + stop):
                    self._unlock(claimant)
                    return False
                self._held.add(span := (base + start, base + stop))
                claimant.spans.append(span)
            return True

    def release(self, claimant: Claimant) -> None:
        with self._mutex:
            claimant.ended = True
            self._unlock(claimant)

    def close(self) -> None:
        with self._mutex:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _lock(self, start: int, stop: int) -> bool:
        if any(first < stop and start < last for first, last in self._held):
            return False
        try:
            if self._descriptor is None:
                self._descriptor = open_shared(self._path)
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, stop - start, start)
        except (BlockingIOError, PermissionError):
            return self._descriptor is None
        except OSError:  # The disk is full, or has no locks.
            pass
        return True

    def _unlock(self, claimant: Claimant) -> None:
        while claimant.spans:
            start, stop = span = claimant.spans.pop()
            self._held.remove(span)
            if self._descriptor is not None:
                with suppress(OSError):
                    fcntl.lockf(self._descriptor, fcntl.LOCK_UN, stop - start, start)
