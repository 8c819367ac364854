"""The cache's files, within their bound, for many processes at once. Every call blocks."""

import errno
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from asyncdata.storage.cache.entries import HEADER, Extent, gaps, header, parse
from asyncdata.storage.cache.ledger import LEDGER_BYTES, SUBFOLDERS, Ledger
from asyncdata.storage.cache.policy import PAGE, Eviction, Resident, cost, note_miss, victims

if sys.platform != "win32":  # There, only the cache is unusable.
    import fcntl

_LAYOUT = "asyncdata-2"
"""The cache's own folder within `cache_dir`. Nothing but it and `_EARLIER` is ever touched."""
_EARLIER = "asyncdata-1"
"""Its entries tell neither their endpoint nor whether a reply was whole. They only wait to be evicted."""
_EVER = sys.maxsize
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class CacheFolder:
    """Entries are spread over subfolders, and a ledger has each one's bytes.

    Room is booked there before it is used, so a kill can only leave a figure too high. Each eviction counts
    its subfolder anew.
    """

    def __init__(self, cache_dir: str, limit: int | None, patience: float) -> None:
        self.path, self._earlier = f"{cache_dir}/{_LAYOUT}", f"{cache_dir}/{_EARLIER}"
        self._limit, self._patience = limit, patience
        self._mutex = threading.Lock()
        self._jammed = False
        self._earlier_left = range(SUBFOLDERS, 2 * SUBFOLDERS)

    def make(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)

    def load(self, name: str, start: int, stop: int) -> list[Extent]:
        """The sound extents of an entry that overlap a range of its block."""
        try:
            with open(self._place(name), "rb", buffering=0) as entry:
                found, _ = parse(name, entry.read(), start, stop)
                if found:
                    _touch(entry.fileno())
                return found
        except OSError:
            return []

    def store(self, name: str, extent: Extent) -> bool:
        """Add what the entry lacks of `extent`, and say whether there was room for all of it."""
        noted, demand = False, None
        while True:
            try:
                if not noted:  # To the policy, a second try would look like another epoch.
                    with self._ledger() as ledger:
                        demand = note_miss(ledger, name, extent.start, extent.stop, time.time_ns())
                    noted = True
                return self._add(name, extent, demand)
            except OSError as error:
                if error.errno not in DISK_FULL:
                    raise
                if not self._evict_earlier(len(extent.data) + 1):
                    if demand is None:
                        raise
                    with self._ledger() as ledger:  # If it frees nothing, another writer just may have.
                        self._meet(ledger, demand)
                    demand = None

    def _add(self, name: str, extent: Extent, demand: Eviction | None) -> bool:
        place, subfolder = self._place(name), int(name[:2], 16)
        with ExitStack() as stack:
            with self._ledger() as ledger:
                free = self._make_room(ledger, extent, demand)  # First, since it may evict this very entry.
                stored = b""
                with suppress(FileNotFoundError), open(place, "rb", buffering=0) as old:
                    stored = old.read()
                present, size = parse(name, stored, extent.start, extent.stop + extent.final)
                new = _lacking(present, extent)
                wanted = size + sum(HEADER.size + len(each.data) for each in new)
                most = cost(len(stored)) + free - free % PAGE
                if not (new := _fitting(new, most - size)):
                    return wanted == size
                end = size + sum(HEADER.size + len(each.data) for each in new)
                os.makedirs(os.path.dirname(place), 0o700, exist_ok=True)
                stack.callback(os.close, entry := open_shared(place))
                if not ledger.used[subfolder]:
                    ledger.oldest[subfolder] = time.time_ns()
                ledger.used[subfolder] += cost(end) - cost(len(stored))
                ledger.save()
                try:
                    places = _reserve(entry, name, new, size)
                except OSError:
                    self._undo(ledger, name, size, end)
                    raise
            try:
                for at, each in zip(places, new, strict=True):
                    _write(entry, each.data, at)
            except OSError:
                with self._ledger() as ledger:
                    self._undo(ledger, name, size, end)
                raise
            _touch(entry)
        return end == wanted

    def _undo(self, ledger: Ledger, name: str, size: int, end: int) -> None:
        """Give back the room of a write that failed."""
        with suppress(OSError):
            if size:
                os.truncate(self._place(name), size)
            else:
                os.unlink(self._place(name))
            ledger.used[int(name[:2], 16)] -= cost(end) - cost(size)

    def _make_room(self, ledger: Ledger, extent: Extent, demand: Eviction | None) -> int:
        """Evict what the policy allows for `extent`, and return the bytes that are free."""
        used, need = sum(ledger.used), cost(HEADER.size + len(extent.data))
        room = (self._limit or (shutil.disk_usage(self.path).free + used) // 2) - cost(LEDGER_BYTES)
        for subfolder in range(SUBFOLDERS, 2 * SUBFOLDERS):
            while ledger.used[subfolder] and used + need > room:
                used -= self._evict(ledger, subfolder, Eviction(used + need - room, _EVER))
        if used > room:  # The bound has fallen.
            used -= self._evict_idle(ledger, Eviction(used - room, _EVER))
        if used + need > room:
            used -= self._meet(ledger, demand)
        return room - used

    def _evict_earlier(self, size: int) -> bool:
        """Free a full disk of some of the earlier layout, without the ledger, which may have no room."""
        with self._mutex:
            while self._earlier_left:
                if chosen := victims(self._residents(self._earlier_left[0]), Eviction(size, _EVER)):
                    _remove(chosen)
                    return True
                self._earlier_left = self._earlier_left[1:]
        return False

    def _meet(self, ledger: Ledger, demand: Eviction | None) -> int:
        """Evict what the policy demands, and return the bytes that this has freed."""
        if demand is None:
            return 0
        owed = demand.size - ledger.surplus
        freed = self._evict_idle(ledger, demand._replace(size=owed))
        ledger.surplus = max(0, freed - owed)
        return freed

    def _evict_idle(self, ledger: Ledger, demand: Eviction) -> int:
        freed = 0
        for subfolder in sorted(range(SUBFOLDERS), key=ledger.oldest.__getitem__):
            if freed >= demand.size or ledger.oldest[subfolder] >= demand.idle_since:
                break
            if ledger.used[subfolder]:
                freed += self._evict(ledger, subfolder, demand._replace(size=demand.size - freed))
        return freed

    def _evict(self, ledger: Ledger, subfolder: int, demand: Eviction) -> int:
        """Count a subfolder anew, meet as much of `demand` as it can, and return by how much it fell."""
        now, booked, residents = time.time_ns(), ledger.used[subfolder], self._residents(subfolder)
        _remove(chosen := victims(residents, demand))
        left = set(residents).difference(chosen)
        ledger.used[subfolder] = sum(each.cost for each in left)
        if subfolder < SUBFOLDERS:
            ledger.oldest[subfolder] = min((each.used_at for each in left), default=now)
        return booked - ledger.used[subfolder]

    def _residents(self, subfolder: int) -> list[Resident]:
        path = f"{self.path if subfolder < SUBFOLDERS else self._earlier}/{subfolder % SUBFOLDERS:02x}"
        found = []
        with suppress(FileNotFoundError, PermissionError), os.scandir(path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        found.append(Resident(status.st_mtime_ns, cost(status.st_size), entry.path))
        return found

    def _place(self, name: str) -> str:
        return f"{self.path}/{name[:2]}/{name[2:]}"

    @contextmanager
    def _ledger(self) -> Iterator[Ledger]:
        with self._mutex:
            self.make()  # The user may delete the folder at any time.
            descriptor = open_shared(f"{self.path}/ledger")
            try:
                self._lock(descriptor)
                ledger = Ledger(descriptor)
                if not ledger.sound:
                    ledger.used = [
                        sum(each.cost for each in self._residents(n)) for n in range(2 * SUBFOLDERS)
                    ]
                try:
                    yield ledger
                finally:
                    ledger.save()
            finally:
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough after a fork.
                os.close(descriptor)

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


def open_shared(path: str) -> int:
    """Open or create a file, leaving what other processes put in it."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _lacking(present: list[Extent], extent: Extent) -> list[Extent]:
    new = [extent.within(*gap) for gap in gaps(present, extent.start, extent.stop)]
    if extent.final and not any(each.final for each in [*present, *new]):
        new.append(extent.within(extent.stop, extent.stop))
    return new


def _fitting(extents: list[Extent], room: int) -> list[Extent]:
    """As much of `extents` as goes into `room` bytes. A small cache cannot spare the rest of a block."""
    kept = []
    for extent in extents:
        room -= HEADER.size
        if room >= min(1, len(extent.data)):
            kept.append(extent.within(extent.start, extent.start + room))
        room -= len(extent.data)
    return kept


def _reserve(entry: int, name: str, extents: list[Extent], at: int) -> list[int]:
    """Write the headers, and return where the data goes. Others can then count the entry and add to it."""
    os.ftruncate(entry, at)
    places = []
    for extent in extents:
        _write(entry, memoryview(header(name, extent)), at)
        places.append(at + HEADER.size)
        at += HEADER.size + len(extent.data)
    os.ftruncate(entry, at)
    return places


def _write(entry: int, data: memoryview, at: int) -> None:
    while data:
        written = os.pwrite(entry, data, at)
        data, at = data[written:], at + written


def _touch(entry: int) -> None:
    """Mark an entry as used, by the ghosts' clock: the file system's own lags behind it."""
    with suppress(OSError):
        os.utime(entry, ns=(now := time.time_ns(), now))


def _remove(residents: list[Resident]) -> None:
    for resident in residents:
        with suppress(FileNotFoundError):
            os.unlink(resident.path)
