"""A bounded folder of checksummed entries, which many processes use at once. Every call blocks.

An entry counts only if its checksum holds, so a write may stop anywhere. Entries are spread over shelves,
and a ledger has each shelf's bytes. Room is booked there before it is used, so a kill can only leave a
figure too high, and each eviction counts its shelf anew.
"""

import contextlib
import os
import random
import shutil
import struct
import sys
import threading
import time
from collections.abc import Iterator

from isal.isal_zlib import crc32

if sys.platform != "win32":  # There, only the cache is unusable.
    import fcntl

_SHELVES = 256
_LEDGER = struct.Struct(f"<{_SHELVES}Q")
_SEAL = 4
_PAGE = 4096
_EVICTED_AT_ONCE = 16
"""One in so many of a shelf's entries."""


class Folder:
    """Entries by name, which is a hash in hexadecimal."""

    def __init__(self, path: str, limit: int | None, patience: float) -> None:
        self.path, self._limit, self._patience = path, limit, patience
        self._turn = threading.Lock()
        self._jammed = False
        self._random = random.Random()

    def make(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)

    def load(self, name: str, most: int) -> memoryview | None:
        """The entry, if it is there and sound."""
        try:
            with open(self._place(name), "rb", buffering=0) as entry:
                sealed = entry.read(min(os.fstat(entry.fileno()).st_size, most + _SEAL))
                with contextlib.suppress(OSError):
                    os.utime(entry.fileno())
        except OSError:
            return None
        return _unseal(name, sealed)

    def store(self, name: str, data: bytes) -> None:
        place, size = self._place(name), len(data) + _SEAL
        try:
            with contextlib.ExitStack() as stack:
                with self._ledger() as ledger:
                    if not self._book(ledger, int(name[:2], 16), _cost(size)):
                        return
                    os.makedirs(os.path.dirname(place), 0o700, exist_ok=True)
                    entry = stack.enter_context(open(open_shared(place), "wb"))
                    entry.truncate(size)  # From now on, whoever counts the shelf sees all of it.
                entry.write(data)
                entry.write(_seal(name, data))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(place)
            raise

    def _place(self, name: str) -> str:
        return f"{self.path}/{name[:2]}/{name[2:]}"

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        with self._turn:
            self.make()  # The user may delete the folder at any time.
            ledger = open_shared(f"{self.path}/ledger")
            try:
                self._lock(ledger)
                yield ledger
            finally:
                with contextlib.suppress(OSError):
                    fcntl.flock(ledger, fcntl.LOCK_UN)  # Closing is not enough after a fork.
                os.close(ledger)

    def _lock(self, ledger: int) -> None:
        """A process that was stopped while it had the ledger is waited for once, not for every entry."""
        deadline = time.monotonic() + (0 if self._jammed else self._patience)
        while True:
            try:
                fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._jammed = False
                return
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    self._jammed = True
                    raise TimeoutError("another process keeps it locked") from None
                time.sleep(0.001)

    def _book(self, ledger: int, shelf: int, cost: int) -> bool:
        saved = _unseal("ledger", os.pread(ledger, _LEDGER.size + _SEAL, 0))
        if saved is not None and len(saved) == _LEDGER.size:
            used = list(_LEDGER.unpack(saved))
        else:
            used = [sum(cost for _, cost, _ in self._entries(each)) for each in range(_SHELVES)]
        while not (fits := sum(used) + cost <= self._room(sum(used))) and any(used):
            (chosen,) = self._random.choices(range(_SHELVES), used)
            used[chosen] = self._evict(chosen, used[chosen])
        used[shelf] += cost if fits else 0
        figures = _LEDGER.pack(*used)
        os.pwrite(ledger, figures + _seal("ledger", figures), 0)
        return fits

    def _room(self, used: int) -> int:
        return self._limit or (shutil.disk_usage(self.path).free + used) // 2

    def _evict(self, shelf: int, booked: int) -> int:
        """Remove a shelf's least recently used entries, unless counting it makes room. Return its bytes."""
        entries = sorted(self._entries(shelf))
        used = sum(cost for _, cost, _ in entries)
        if used >= booked:
            for _, cost, place in entries[: 1 + len(entries) // _EVICTED_AT_ONCE]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(place)
                used -= cost
        return used

    def _entries(self, shelf: int) -> Iterator[tuple[int, int, str]]:
        with contextlib.suppress(FileNotFoundError), os.scandir(f"{self.path}/{shelf:02x}") as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        yield status.st_mtime_ns, _cost(status.st_size), entry.path


def open_shared(path: str) -> int:
    """Open or create a file, leaving what other processes put in it."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _cost(size: int) -> int:
    return max(_PAGE, size + -size % _PAGE)


def _seal(name: str, data: bytes | memoryview) -> bytes:
    """It covers the name too, so that one entry cannot pass for another."""
    return crc32(data, crc32(name.encode())).to_bytes(_SEAL, "little")


def _unseal(name: str, sealed: bytes) -> memoryview | None:
    data = memoryview(sealed)[:-_SEAL]
    return data if sealed[-_SEAL:] == _seal(name, data) else None
