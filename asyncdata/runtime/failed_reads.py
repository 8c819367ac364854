"""The reads of `File.open()` that fail within a user's call.

A library in between may take such a failure for damage, or for the end of the file. So the call fails with
it, whatever the function has raised or returned, unless the function has been shown it and has gone on.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from traceback import walk_tb
from types import FrameType


class FailedReads(dict[object, tuple[Exception, bool]]):
    """By file, each failure within the current call, and whether a `with` has raised it in the user's code.

    One serves a series of calls. A caller tests it for emptiness after each, which costs next to nothing.
    """

    has_files = False
    """Whether any of the calls has had a file to read."""

    @classmethod
    def watch(cls) -> "FailedReads":
        failed_reads.set(made := cls())
        return made

    def check(self) -> None:
        """After a call has returned."""
        for failure, is_shown in list(self.values()):
            if not is_shown:
                raise failure
        self._forget()

    def behind(self, error: BaseException) -> BaseException:
        """After a call has raised: what it fails with."""
        chain = _chain(error)
        failures = [each for each, is_shown in list(self.values()) if not is_shown or each in chain]
        self._forget(error)
        return failures[-1] if failures and isinstance(error, Exception) else error

    def _forget(self, *errors: BaseException) -> None:
        """Free a failed call's objects in its own thread.

        h5py's finalizers take a lock that it also holds while it reads. Left to the collector, they could run
        on the loop that such a read is waiting for, and both would hang.
        """
        if self.has_files:
            for error in _chain(*errors, *(each for each, _ in list(self.values()))):
                _clear_frames(error)
        self.clear()


def _chain(*errors: BaseException) -> list[BaseException]:
    """Those, and all that led to them."""
    chain = list(errors)
    for link in chain:
        chain += [each for each in (link.__cause__, link.__context__) if each and each not in chain]
    return chain


def _clear_frames(error: BaseException) -> None:
    """Their callers' too. `traceback.clear_frames` would close a generator that is only paused."""
    seen = set[FrameType]()
    for inner, _ in walk_tb(error.__traceback__):
        frame: FrameType | None = inner
        while frame and frame not in seen:
            seen.add(frame)
            frame = frame.f_back
    for frame in seen:
        if not frame.f_code.co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR):
            with suppress(RuntimeError):  # It is still running.
                frame.clear()


failed_reads: ContextVar[FailedReads | None] = ContextVar("failed_reads", default=None)


@contextmanager
def checking_reads() -> Iterator[None]:
    """Around a call whose outcome is used before it reaches the executor."""
    token = failed_reads.set(failed := FailedReads())
    try:
        yield
        failed.check()
    except Exception as error:
        if (cause := failed.behind(error)) is error:
            raise
        raise cause from cause.__cause__
    finally:
        failed_reads.reset(token)
