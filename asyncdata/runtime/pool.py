"""Worker processes: the pool, how each starts and ends, and which of them gets a task."""

import asyncio
import contextlib
import ctypes
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any

from asyncdata.errors import WorkerError
from asyncdata.runtime.connection import Connection, Message, Unsendable, Wire
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.pickling import pack
from asyncdata.runtime.signals import CLOSE_SECONDS
from asyncdata.runtime.threads import Threads

log = logging.getLogger("asyncdata")


_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_DEFAULTS = {
    "PYTHONHASHSEED": "0",  # Lanes that order their source by a set must all get the same order.
    "THP_MEM_ALLOC_ENABLE": "1",  # Without huge pages, page faults take most of the time of torch's collate.
}
_GRACE = 1.5
_SET_PARENT_DEATH_SIGNAL = 1

_JOB_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
"""Schedulers send these to a whole job, whose trainer may want more batches before it saves and ends."""

# Like Ctrl-C, they are the parent's to handle. They get a handler that does nothing, because programs that a
# worker starts would go on ignoring an ignored signal, and could not be terminated.
_BOOT = f"""
import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
for number in map(signal.Signals.__getitem__, {_JOB_SIGNALS}):
    if signal.getsignal(number) == signal.SIG_DFL:
        signal.signal(number, lambda *_: None); signal.siginterrupt(number, False)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
import json, sys; sys.path[:], *given = json.loads(sys.argv[1])
from asyncdata.runtime.pool import child_main; child_main(*given)
"""


class Pool:
    """All processes that this one has started for a loader. They end when its resources close."""

    def __init__(self, resources: Resources) -> None:
        self._threads = resources.threads
        self._workers: list[Worker] = []
        resources.on_close(self._aclose)

    @classmethod
    def of(cls, resources: Resources) -> "Pool":
        return resources.shared(cls, lambda: cls(resources))

    def start(
        self,
        name: str,
        main: Callable[[Wire], object],
        on_error: Callable[[BaseException], None] = lambda error: None,
    ) -> "Worker":
        """A process that runs `main`. It can be called at once.

        Args:
            on_error: Hears, in any thread, of the worker's death and of warnings that are to be raised.
        """
        worker = Worker(name, self._threads, main, on_error)
        self._workers = [*(each for each in self._workers if not each.ended.done()), worker]
        return worker

    async def _aclose(self) -> None:
        for worker in self._workers:
            worker.end()
        await asyncio.gather(*(asyncio.wrap_future(worker.ended) for worker in self._workers))


class Worker:
    """One process, with a thread that writes to it and a thread that reads. It is also their service."""

    def __init__(
        self,
        name: str,
        threads: Threads,
        main: Callable[[Wire], object],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.connection = Connection(self)
        self._name, self._threads, self._on_error = name, threads, on_error
        self._child: ChildProcess | None = None
        self._kill = False
        self.ended: Future[None] = threads.submit(self._run, main)

    def end(self, kill: bool = False) -> None:
        """Ask it to end, or with `kill` give it no time. `ended` is done once it has."""
        self._kill |= kill
        self.connection.fail(WorkerError(f"{self._name} has been ended."))
        if self._child:
            self._child.wire.hang_up()

    def log(self, level: int, text: str) -> None:
        log.log(level, "%s: %s", self._name, text)

    def warn(self, text: str) -> None:
        try:
            warnings.warn(text, stacklevel=1)
        except Warning as error:  # The user's filter asks for that.
            self._on_error(error)

    def fail(self, error: BaseException) -> None:
        if not self.connection.failure:
            self.connection.fail(error)
            self.end()
            self._on_error(error)

    def _run(self, main: Callable[[Wire], object]) -> None:
        try:
            child = self._child = ChildProcess(self._name, main)
        except Exception as error:
            self.fail(error)
            return
        reader = self._threads.submit(self._read, child)
        try:
            self.connection.write(child.wire)
        except Exception as error:
            self.fail(_because(error, f"A message could not be sent to {self._name.lower()}"))
        child.stop(kill=self._kill)
        reader.result()
        child.wire.close()

    def _read(self, child: "ChildProcess") -> None:
        try:
            self.connection.read(child.wire)
        except EOFError:
            if not self.connection.failure:
                self.fail(child.exit_error())
        except Exception as error:
            self.fail(_because(error, f"A message from {self._name.lower()} could not be read"))


def _because(cause: Exception, text: str) -> WorkerError:
    error = WorkerError(f"{text}: {cause!r}")
    error.__cause__ = cause
    return error


def _tell(wire: Wire, method: str, *args: Any) -> None:
    with contextlib.suppress(EOFError):
        wire.send_message(Message(pack((method, args), from_child=True), ("tell", -1)))


def _forward_reports(wire: Wire) -> None:
    """The library's logs and warnings go to the parent, whose handlers and filters are the user's."""
    show = warnings.showwarning

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            _tell(wire, "log", record.levelno, self.format(record))

    def forward(message: Warning | str, *rest: Any) -> None:
        if str(message).startswith("asyncdata: "):
            _tell(wire, "warn", str(message))
        else:
            show(message, *rest)

    log.addHandler(Forward())
    log.setLevel(logging.INFO)
    log.propagate = False
    warnings.showwarning = forward  # type: ignore[assignment]


class Dispatcher:
    """Spreads a worker's tasks over itself and its helpers: the workers of its rank that run no lane."""

    def __init__(self) -> None:
        self._turns: list[Connection | None] = [None]
        """None is this process. The one that has waited longest for a task comes first."""
        self._running: Counter[Connection | None] = Counter()
        self._stuck: set[object] = set()

    @classmethod
    def of(cls, resources: Resources) -> "Dispatcher":
        return resources.shared(cls, cls)

    @property
    def processes(self) -> int:
        return len(self._turns)

    def use(self, helpers: Sequence[Connection]) -> None:
        self._turns = [None, *helpers]

    async def run(self, kind: object, here: Callable[[], Awaitable[Any]], method: str, *args: Any) -> Any:
        """Call `method` of the least busy helper, or else `here`.

        What passes between two stages need not pickle. If it does not, all tasks of its `kind` stay here.
        """
        helper = None if kind in self._stuck else min(self._turns, key=self._running.__getitem__)
        self._turns.sort(key=lambda each: each is helper)
        self._running[helper] += 1
        try:
            return await (helper.call(method, *args) if helper else here())
        except Unsendable as error:
            if kind not in self._stuck:
                log.warning("Some stages run in one worker only. %s", error)
                self._stuck.add(kind)
        except Exception:
            if helper and helper.failure:  # The parent knows better how it ended, and will say so first.
                await asyncio.sleep(CLOSE_SECONDS)
            raise
        finally:
            self._running[helper] -= 1
        return await self.run(kind, here, method, *args)


class ChildProcess:
    """A fresh interpreter that runs one function, and never outlives its parent.

    Make it in a thread that lasts: Linux kills the child when that thread ends.
    """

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

    def exit_error(self) -> WorkerError:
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
    # The child inherits the mask, which covers the time until it handles the signals.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, *_job_signals()])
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


def _job_signals() -> list[signal.Signals]:
    return [signal.Signals[name] for name in _JOB_SIGNALS]


def _let_forks_be_terminated() -> None:
    """A fork gets the default handlers back. Until then the signals wait, so that none is lost."""
    idle = {number: handler for number in _job_signals() if callable(handler := signal.getsignal(number))}
    thread = threading.local()

    def block() -> None:
        thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, idle)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, thread.mask)

    def reset() -> None:
        for number, handler in idle.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


def child_main(descriptor: int, parent: int) -> None:
    """The child's whole life."""
    os.set_inheritable(descriptor, False)
    if sys.platform == "linux":  # This works even while a native call holds the GIL.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    _let_forks_be_terminated()
    status = 0
    try:
        wire = Wire(socket.socket(fileno=descriptor), from_child=True)
        sys.argv[:] = wire.receive()
        main: Any = wire.receive()
        _forward_reports(wire)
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
