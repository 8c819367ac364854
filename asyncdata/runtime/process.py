"""A fresh interpreter that runs one function, and never outlives its parent."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from asyncdata.errors import WorkerError
from asyncdata.runtime.wire import Wire

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_DEFAULTS = {
    "PYTHONHASHSEED": "0",  # Lanes that order their source by a set must all get the same order.
    "THP_MEM_ALLOC_ENABLE": "1",  # Without huge pages, page faults take most of the time of torch's collate.
}
_GRACE = 1.5
_SET_PARENT_DEATH_SIGNAL = 1

# Ctrl-C reaches the whole process group, and is the parent's to handle.
_BOOT = """
import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pthread_sigmask(signal.SIG_SETMASK, [])
import json, sys; sys.path[:], *given = json.loads(sys.argv[1])
from asyncdata.runtime.process import live; live(*given)
"""


class Child:
    """The parent's handle. Make it in a thread that lasts: Linux kills the child when that thread ends."""

    def __init__(self, name: str, main: Callable[[Wire], object]) -> None:
        self._name = name
        try:
            end, self._process = _start()
        except OSError as error:
            raise WorkerError(f"{name} could not be started: {error}") from error
        self.wire = Wire(end, self.alive)
        with contextlib.suppress(EOFError):  # Whoever receives next finds out why.
            self.wire.send(sys.argv)  # It may be too long for one argument.
            self.wire.send(main)

    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self, kill: bool = False) -> None:
        """Hang up, and kill it at once, or if it does not end in time."""
        self.wire.hang_up()
        try:
            self._process.wait(0 if kill else _GRACE)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def obituary(self) -> WorkerError:
        """Call this once its wire has ended."""
        self.stop()
        code, who = self._process.returncode, f"{self._name} (process {self._process.pid})"
        if code >= 0:
            return WorkerError(f"{who} exited with status {code}.")
        names = {number.value: number.name for number in signal.Signals}
        hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
        return WorkerError(f"{who} was killed by {names.get(-code, f'signal {-code}')}.{hint}")


def _start() -> tuple[socket.socket, subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair()
    # The child inherits the mask, which covers the time until it ignores the signal.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        given = [list(map(os.fspath, sys.path)), theirs.fileno(), os.getpid()]
        return ours, subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, json.dumps(given)],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={**_DEFAULTS, **os.environ, **dict.fromkeys(_THREAD_LIMITS, "1")},
        )
    except BaseException:
        ours.close()
        raise
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def live(descriptor: int, parent: int) -> None:
    """The child's whole life."""
    os.set_inheritable(descriptor, False)
    if sys.platform == "linux":  # This works even while a native call holds the GIL.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    status = 0
    try:
        wire = Wire(socket.socket(fileno=descriptor), from_child=True)
        sys.argv[:] = wire.receive()
        main: Any = wire.receive()
        main(wire)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)  # Threads that are still in users' calls must not hold it up.


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
