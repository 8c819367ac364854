"""Connections to a process group's key-value store, and calls to it that cannot hang.

torch's client has no deadline for most calls, and ignores Ctrl-C. So once the store's host has gone silent, a
call never returns. Only threads that nobody joins may make one directly.
"""

import _thread
import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

from asyncdata.errors import Error

T = TypeVar("T")

_FOREVER = timedelta(days=7)
"""The deadline is kept by whoever waits for a batch, as running ahead may wait for as long as it likes."""
_LONGEST_PAUSE = 0.02


class StoreError(Error):
    def __init__(self, *args: object) -> None:
        gone = "The process that holds it may have ended, or its host cannot be reached."
        super().__init__(*args or [f"The process group's store does not answer. {gone}"])


class StoreConnections:
    """Kept for all runs of a group: torch looks up a host name for each new one, which can take seconds."""

    def __init__(self, origin: Any) -> None:
        self.origin = origin  # If the store's server is in this process, this keeps it.
        self.runs = count()
        self._shared: Any = None
        self._idle: list[Any] = []
        self._calls: dict[object, float] = {}
        """When each call of `within` that is under way began."""

    @classmethod
    def of(cls, group: Any) -> "StoreConnections":
        return _groups.setdefault(group, cls(_store_of(group)))

    def shared(self) -> Any:
        """For short calls, from any thread."""
        self._shared = self._shared or self._connect()
        return self._shared

    @contextlib.contextmanager
    def own(self) -> Iterator[Any]:
        """For a call that waits."""
        try:
            store = self._idle.pop()
        except IndexError:
            store = self._connect()
        yield store
        self._idle.append(store)

    def wait(self, store: Any, key: str) -> None:
        if store is not self.origin:
            store.wait([key], _FOREVER)
            return
        pause = 0.0001
        while not store.check([key]):  # A wait would hold up the trainer's own calls on this connection.
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))

    def within(self, seconds: float, call: Callable[[], T]) -> T:
        """The result of `call`, which goes on alone if it takes longer, or if an earlier one already has."""
        outcome: list[Any] = []
        (done := _thread.allocate_lock()).acquire()

        def run() -> None:
            try:
                with store_errors():
                    outcome[:] = None, call()
            except BaseException as error:
                outcome[:] = error, None
            del self._calls[done]
            done.release()

        self._calls[done] = now = time.monotonic()
        left = min(self._calls.copy().values()) + seconds - now
        try:
            # Unlike `threading`, it takes no lock that a garbage collection or a signal may have interrupted.
            _thread.start_new_thread(run, ())
        except RuntimeError:  # Python 3.12 starts none during its exit.
            if left > 0:
                run()
        if not done.acquire(timeout=max(0.0, left)):
            raise StoreError
        if outcome[0]:
            raise outcome.pop(0)
        result: T = outcome[1]
        return result

    def _connect(self) -> Any:
        """The stores of torch 2.6 cannot give another connection."""
        return self.origin.clone() if hasattr(self.origin, "clone") else self.origin


_groups: weakref.WeakKeyDictionary[Any, StoreConnections] = weakref.WeakKeyDictionary()


def _store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return sys.modules["torch.distributed.distributed_c10d"]._get_process_group_store(group)  # torch 2.6


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # torch's errors for a store derive from it.
        raise StoreError from error
