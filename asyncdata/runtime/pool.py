"""The pool of worker processes, and how a worker starts."""

import asyncio
import contextlib
import logging
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from asyncdata.errors import WorkerError
from asyncdata.runtime.connection import Connection
from asyncdata.runtime.pickling import pack, portable, unpack
from asyncdata.runtime.process import Child
from asyncdata.runtime.resources import Resources
from asyncdata.runtime.threads import Threads
from asyncdata.runtime.wire import Message, Wire

log = logging.getLogger("asyncdata")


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
        setup: Callable[[], list[memoryview]],
        on_error: Callable[[BaseException], None] = lambda error: None,
    ) -> "Worker":
        """A process that runs `main`, which begins with `receive_setup`. It can be called at once.

        Args:
            setup: Pickles what the worker needs. It is called in a thread.
            on_error: Hears, in any thread, of the worker's death and of warnings that are to be raised.
        """
        worker = Worker(name, self._threads, main, setup, on_error)
        self._workers = [*(each for each in self._workers if not each.life.done()), worker]
        return worker

    async def _aclose(self) -> None:
        for worker in self._workers:
            worker.end()
        await asyncio.gather(*(asyncio.wrap_future(worker.life) for worker in self._workers))


class Worker:
    """One process, with a thread that writes to it and a thread that reads. It is also their service."""

    def __init__(
        self,
        name: str,
        threads: Threads,
        main: Callable[[Wire], object],
        setup: Callable[[], list[memoryview]],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.connection = Connection(self)
        self._name, self._threads, self._on_error = name, threads, on_error
        self._setup = [setup]  # Dropped once it is used, as it may refer to the loader.
        self._child: Child | None = None
        self._kill = False
        self.life: Future[None] = threads.submit(self._live, main)

    def end(self, kill: bool = False) -> None:
        """Ask it to end, or with `kill` give it no time. `life` is done once it has."""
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

    def _live(self, main: Callable[[Wire], object]) -> None:
        try:
            setup = self._setup.pop()()
            child = self._child = Child(self._name, main)
        except Exception as error:
            self.fail(error)
            return
        reader = self._threads.submit(self._read, child)
        try:
            if not self.connection.failure:
                child.wire.send_message(Message(setup))
                del setup
                self.connection.write(child.wire)
        except EOFError:
            pass  # The reader reports it.
        except Exception as error:
            self.fail(_because(error, f"A message could not be sent to {self._name.lower()}"))
        child.stop(kill=self._kill)
        reader.result()
        child.wire.close()

    def _read(self, child: Child) -> None:
        try:
            self.connection.read(child.wire)
        except EOFError:
            if not self.connection.failure:
                self.fail(child.obituary())
        except Exception as error:
            self.fail(_because(error, f"A message from {self._name.lower()} could not be read"))


def _because(cause: Exception, text: str) -> WorkerError:
    error = WorkerError(f"{text}: {cause!r}")
    error.__cause__ = cause
    return error


def receive_setup(wire: Wire, problem: str) -> Any:
    """In a worker: what `Pool.start` was given. From now on, logs and warnings go to the parent."""
    parts = wire.receive_message().parts
    _forward_reports(wire)
    try:
        return unpack(parts)
    except Exception as error:
        raise WorkerError(f"{problem}: {error!r}") from error


def report_failure(wire: Wire, error: BaseException) -> None:
    """In a worker that cannot go on: make all calls to it raise this."""
    _tell(wire, "fail", portable(error))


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
