"""The file in which all users of a cache keep its sizes and its ghosts. Every call blocks."""

import os
import struct

from isal.isal_zlib import crc32

from asyncdata.storage.cache.policy import GHOSTS, Ghost

SUBFOLDERS = 256
_FIGURES = struct.Struct(f"<{3 * SUBFOLDERS + 1}q")
_CHECKSUM_BYTES = 4
_GHOST = struct.Struct("<4I3Q")
_GHOSTS_AT = _FIGURES.size + _CHECKSUM_BYTES
LEDGER_BYTES = _GHOSTS_AT + GHOSTS * _GHOST.size


class Ledger:
    """The contents of a ledger, while it is locked. Indexing gives its ghosts.

    Attributes:
        sound: Whether the figures were read. If not, they are all 0, and `used` must be counted.
        used: The bytes in each subfolder, and then in each of the earlier layout's.
        oldest: For each subfolder, a time before which none of its entries was last used.
        surplus: The bytes that were evicted beyond what was demanded, since entries go whole.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        stored = os.pread(descriptor, _GHOSTS_AT, 0)
        self.sound = len(stored) == _GHOSTS_AT and stored == _checked(stored[: _FIGURES.size])
        if not self.sound:  # Written out now, it needs no more room once the disk is full.
            os.pwrite(descriptor, stored := bytes(LEDGER_BYTES), 0)
        figures = list(_FIGURES.unpack_from(stored))
        self.used: list[int] = figures[: 2 * SUBFOLDERS]
        self.oldest: list[int] = figures[2 * SUBFOLDERS : -1]
        self.surplus: int = figures[-1]

    def save(self) -> None:
        os.pwrite(self._descriptor, _checked(_FIGURES.pack(*self.used, *self.oldest, self.surplus)), 0)

    def __getitem__(self, slot: int) -> Ghost:
        """Ghosts have no checksum: a damaged one costs at most an eviction."""
        stored = os.pread(self._descriptor, _GHOST.size, _GHOSTS_AT + slot * _GHOST.size)
        return Ghost(*_GHOST.unpack(stored.ljust(_GHOST.size, b"\0")))

    def __setitem__(self, slot: int, ghost: Ghost) -> None:
        os.pwrite(self._descriptor, _GHOST.pack(*ghost), _GHOSTS_AT + slot * _GHOST.size)


def _checked(figures: bytes) -> bytes:
    return figures + crc32(figures).to_bytes(_CHECKSUM_BYTES, "little")
