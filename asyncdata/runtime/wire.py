"""Messages over a socket pair. Large ones go through memory that has no name, so nothing can leak it."""

import contextlib
import ctypes
import mmap
import os
import select
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from operator import attrgetter
from typing import Any

import numpy as np

from asyncdata.runtime.pickling import pack, unpack

_LEAST_SHARED = 256 << 10
_ALIGNMENT = 64
_COUNT = struct.Struct("q")


class Wire:
    """One end. Any thread may send, and one may receive. Both block.

    Args:
        alive: Whether the other process still runs. One that it forked may keep its socket open.
        to_parent: Whether this is the child's end. See `pack`.
    """

    def __init__(
        self, end: socket.socket, alive: Callable[[], bool] = lambda: True, *, to_parent: bool = False
    ) -> None:
        end.setblocking(True)  # Whatever the default timeout is.
        self._socket, self._alive, self._to_parent = end, alive, to_parent
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)

    def send(self, message: Any) -> None:
        self.send_packed(pack(message, to_parent=self._to_parent))

    def send_packed(self, parts: Sequence[memoryview]) -> None:
        sizes = [part.nbytes for part in parts]
        shared = _share(parts) if sum(sizes) >= _LEAST_SHARED else []
        head = struct.pack(f"{1 + len(sizes)}q", len(sizes), *sizes)
        try:
            with self._sending:
                sent = 0
                if shared:
                    with contextlib.suppress(OSError):  # The system limits a user's descriptors in transit.
                        sent = socket.send_fds(self._socket, [head], shared)
                self._socket.sendall(head[sent:] if sent else b"".join([head, *parts]))
        except OSError:
            raise EOFError from None
        finally:
            for descriptor in shared:
                os.close(descriptor)

    def receive(self) -> Any:
        """The next message, or `EOFError`."""
        return unpack(self.receive_packed())

    def receive_packed(self) -> list[memoryview]:
        try:
            self._wait()
            first, shared, flags, _ = socket.recv_fds(self._socket, _COUNT.size, 1)
        except OSError:
            raise EOFError from None
        if flags & socket.MSG_CTRUNC:
            raise OSError("Too many files are open to receive a batch from another process.")
        try:
            [count] = _COUNT.unpack(first + self._read(_COUNT.size - len(first)))
            sizes = struct.unpack(f"{count}q", self._read(count * _COUNT.size))
            if not shared:
                return [self._read(size) for size in sizes]
            *starts, total = _starts(sizes)
            memory = _map(shared[0], total)
            return [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        finally:
            for descriptor in shared:
                os.close(descriptor)

    def hang_up(self) -> None:
        """Make both ends see the end, also in threads that are waiting."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _wait(self) -> None:
        while not self._poll.poll(500):
            if not self._alive():
                raise EOFError

    def _read(self, size: int) -> memoryview:
        whole = rest = np.empty(size, np.uint8).data
        while rest:
            try:
                self._wait()
                count = self._socket.recv_into(rest)
            except OSError:
                count = 0
            if not count:
                raise EOFError
            rest = rest[count:]
        return whole


def _starts(sizes: Sequence[int]) -> list[int]:
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _share(parts: Sequence[memoryview]) -> list[int]:
    """A descriptor for memory that holds the parts, or none where that cannot be had."""
    try:
        descriptor = os.memfd_create("asyncdata")  # Unlike /dev/shm, a container does not make it small.
    except (AttributeError, OSError):
        return []
    try:
        *starts, total = _starts([part.nbytes for part in parts])
        os.ftruncate(descriptor, total)
        for start, part in zip(starts, parts, strict=True):
            done = 0
            while done < part.nbytes:
                done += os.pwrite(descriptor, part[done:], start + done)
    except OSError:
        os.close(descriptor)
        return []
    return [descriptor]


def _map(descriptor: int, size: int) -> memoryview:
    """Python's `mmap` keeps a descriptor open, which would limit how many batches a user may hold."""
    address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), "Cannot map a batch from another process")
    return np.asarray(_Region(address, size)).data


class _Region:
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
