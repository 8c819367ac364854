"""Large arrays whose memory is used again, since new pages cost more than most of what is written to them."""

import contextlib
import ctypes
import math
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

LEAST_POOLED = 256 << 10
_MOST_BATCH = 2 << 30
"""A larger batch size may only mean "everything", so its memory is not taken in advance."""
_MOST_BUFFERS = 64
_HEADER = 64
"""Shared memory starts with this much. Its first byte is set if the memory must not be used again."""


class Lease:
    """The base of all arrays over one buffer. The buffer is in use for as long as this lives."""

    def __init__(self, memory: Bytes, tensor: Any = None) -> None:
        self.memory = memory
        self.tensor = tensor
        """The same bytes, if they are pinned."""
        self.holds_rows = False
        """`Rows` has made it for one batch, and no batch has taken it over yet."""
        self.__array_interface__ = memory.__array_interface__


class BufferSlice(NamedTuple):
    lease: Lease
    offset: int


@dataclass
class _Buffer:
    address: int
    size: int
    lease: weakref.ref[Lease]
    memory: Bytes | None
    """None if it is not this pool's to use again."""
    descriptor: int | None
    used: int = 0


class BufferPool:
    """Remembers the buffers of its latest requests, and gives out those that nothing refers to any more.

    Args:
        shared: Its memory has no name, so nothing can leak it, and can be passed to other processes.
    """

    def __init__(self, shared: bool = False) -> None:
        self.pinned: Callable[[int], Any] | None = None
        """Makes pinned tensors to use instead. torch pools those itself, and knows of copies in flight."""
        self._shared = shared
        self._buffers: list[_Buffer] = []
        self._requests = 0
        self._lock = threading.Lock()
        self.most = min(_MOST_BUFFERS, os.sysconf("SC_OPEN_MAX") // 8) if shared else _MOST_BUFFERS
        """How many buffers it remembers. Each shared one takes a descriptor."""

    def take(self, size: int) -> Bytes:
        """So many bytes, with any content."""
        if self.pinned:
            tensor = self.pinned(size)
            return self.adopt(Lease(tensor.numpy(), tensor), None)
        with self._lock:
            buffer = self._reusable(size) or self._allocate(size)
            assert buffer.memory is not None
            lease = Lease(buffer.memory[_HEADER : _HEADER + size])
            buffer.lease = weakref.ref(lease)
            self._remember(buffer)
        return np.asarray(lease)

    def adopt(self, lease: Lease, descriptor: int | None) -> Bytes:
        """Let `find` know of memory from elsewhere. The pool closes the descriptor."""
        with self._lock:
            self._remember(
                _Buffer(address_of(lease.memory), len(lease.memory), weakref.ref(lease), None, descriptor)
            )
        return np.asarray(lease)

    def find(self, address: int, size: int) -> BufferSlice | None:
        """The buffer in use that holds these bytes."""
        for buffer in self._buffers:
            offset = address - buffer.address
            if 0 <= offset <= buffer.size - size and (lease := buffer.lease()):
                return BufferSlice(lease, offset)
        return None

    def export(self, lease: Lease) -> int | None:
        """A new descriptor for `borrow`, if the buffer is shared and one can be had."""
        with self._lock, contextlib.suppress(OSError):
            for buffer in self._buffers:
                if buffer.lease() is lease and buffer.descriptor is not None:
                    return os.dup(buffer.descriptor)
        return None

    def close(self) -> None:
        """Let go of all memory. Arrays that are still in use stay valid."""
        with self._lock:
            self._keep(lambda buffer: False)

    def _reusable(self, size: int) -> _Buffer | None:
        for buffer in self._buffers:  # The latest first, so that spare ones are forgotten.
            fits = buffer.memory is not None and not buffer.memory[0] and size <= buffer.size <= 2 * size
            if fits and not buffer.lease():
                return buffer
        return None

    def _allocate(self, size: int) -> _Buffer:
        size += -size % (1 << max(0, size.bit_length() - 4))  # So that a slightly larger request fits too.
        memory, descriptor = (self._shared and _shared_memory(_HEADER + size)) or (
            np.empty(_HEADER + size, np.uint8),
            None,
        )
        memory[0] = 0
        return _Buffer(address_of(memory) + _HEADER, size, weakref.ref(Lease(memory)), memory, descriptor)

    def _remember(self, latest: _Buffer) -> None:
        self._requests = latest.used = self._requests + 1
        self._buffers = [latest, *(buffer for buffer in self._buffers if buffer is not latest)]
        oldest = self._requests - self.most
        self._keep(lambda buffer: buffer.used > oldest and (buffer.memory is not None or buffer.lease()))

    def _keep(self, condition: Callable[[_Buffer], object]) -> None:
        kept = []
        for buffer in self._buffers:
            if condition(buffer):
                kept.append(buffer)
            elif buffer.descriptor is not None:
                os.close(buffer.descriptor)
        self._buffers = kept


class Rows:
    """Places for the arrays of consecutive samples, such that each batch's lie end to end in one buffer."""

    def __init__(self, buffers: BufferPool, batch_size: int) -> None:
        self._buffers, self._batch_size = buffers, batch_size
        self._batches: dict[Hashable, weakref.ref[Bytes]] = {}
        self._lock = threading.Lock()

    def row(self, index: int, field: Hashable, shape: tuple[int, ...]) -> Bytes | None:
        """The place for a field of the sample with this index, unless its batch is too small or too large."""
        size, (batch, place) = math.prod(shape), divmod(index, self._batch_size)
        if not LEAST_POOLED <= size * self._batch_size <= _MOST_BATCH:
            return None
        with self._lock:
            known = self._batches.get(key := (batch, field, shape))
            if (memory := known() if known else None) is None:
                memory = self._buffers.take(size * self._batch_size)
                cast(Lease, memory.base).holds_rows = True
                self._batches = {each: known for each, known in self._batches.items() if known() is not None}
                self._batches[key] = weakref.ref(memory)
        return memory[place * size : (place + 1) * size].reshape(shape)


def address_of(data: NDArray[Any]) -> int:
    address: int = data.__array_interface__["data"][0]
    return address


def borrow(descriptor: int, size: int) -> Lease:
    """The first bytes of a buffer that another process has exported."""
    return Lease(_map(descriptor, _HEADER + size, getattr(mmap, "MAP_POPULATE", 0))[_HEADER:])


def retire(borrowed: Lease) -> None:
    """Keep the process that owns a buffer from ever using it again."""
    ctypes.memset(address_of(borrowed.memory) - _HEADER, 1, 1)


def _shared_memory(size: int) -> tuple[Bytes, int] | None:
    try:
        descriptor = os.memfd_create("asyncdata")  # Unlike /dev/shm, a container does not make it small.
    except (AttributeError, OSError):
        return None
    try:
        os.ftruncate(descriptor, size)
        return _map(descriptor, size), descriptor
    except OSError:
        os.close(descriptor)
        return None


def _map(descriptor: int, size: int, flags: int = 0) -> Bytes:
    """Python's `mmap` keeps a descriptor open, which would limit how many batches a user may hold."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, size, access, mmap.MAP_SHARED | flags, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), "Cannot map shared memory")
    return np.asarray(_Mapping(address, size))


class _Mapping:
    # This runs no Python code. A finalizer that did would swallow a Ctrl-C that came during it.
    __del__ = property(attrgetter("_unmap"))

    def __init__(self, address: int, size: int) -> None:
        self._unmap = partial(_libc().munmap, address, size)
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc
