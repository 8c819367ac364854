"""Who is downloading which entry of the cache. Every call blocks.

A claim is a lock on one byte of an empty file, so any number need one descriptor, and they end with their
process. They only save downloads: the cache is sound without them.
"""

import contextlib
import os
import sys
import threading
from dataclasses import dataclass, field

from asyncdata.storage.cache_folder import open_shared

if sys.platform != "win32":  # There, only the cache is unusable.
    import fcntl


@dataclass
class Holder:
    """The claims of one download. A thread may still ask for more after the download was cancelled."""

    names: list[str] = field(default_factory=list)
    ended: bool = False


class Claims:
    def __init__(self, path: str) -> None:
        self._path = path
        self._turn = threading.Lock()
        self._held: set[str] = set()  # The system does not keep a process from its own locks.
        self._descriptor: int | None = None

    def take(self, holder: Holder, name: str) -> bool:
        """Whether `holder` should download the entry, since nobody else is."""
        with self._turn:
            if holder.ended or name in self._held:
                return False
            try:
                if self._descriptor is None:
                    self._descriptor = open_shared(self._path)
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte(name))
            except (BlockingIOError, PermissionError):
                if self._descriptor is not None:
                    return False
            except OSError:  # The disk is full, or has no locks.
                pass
            self._held.add(name)
            holder.names.append(name)
            return True

    def release(self, holder: Holder) -> None:
        with self._turn:
            holder.ended = True
            for name in holder.names:
                self._held.remove(name)
                if self._descriptor is not None:
                    with contextlib.suppress(OSError):
                        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _byte(name))

    def close(self) -> None:
        with self._turn:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None


def _byte(name: str) -> int:
    return int(name[:15], 16)
