"""The reads of `File.open()` that fail within a user's call.

A library in between may take such a failure for damage, or for the end of the file. So the call fails with
it, whatever the function has raised or returned, unless the function has been shown it and has gone on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class FailedReads(dict[object, tuple[Exception, bool]]):
    """By file, each failure within the current call, and whether a `with` has raised it in the user's code.

    One serves a series of calls. A caller tests it for emptiness after each, which costs next to nothing.
    """

    @classmethod
    def watch(cls) -> "FailedReads":
        failed_reads.set(made := cls())
        return made

    def check(self) -> None:
        """After a call has returned."""
        for failure, is_shown in list(self.values()):
            if not is_shown:
                raise failure
        self.clear()

    def behind(self, error: BaseException) -> BaseException:
        """After a call has raised: what it fails with."""
        failures = [each for each, is_shown in list(self.values()) if not is_shown or _led_to(each, error)]
        self.clear()
        return failures[-1] if failures and isinstance(error, Exception) else error


def _led_to(failure: Exception, error: BaseException) -> bool:
    chain = [error]
    for link in chain:
        chain += [each for each in (link.__cause__, link.__context__) if each and each not in chain]
    return failure in chain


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
