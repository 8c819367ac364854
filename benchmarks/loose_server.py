"""A bucket of made-up small objects on loopback. It needs no disk, and can answer late."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_longlong

from benchmarks.s3_protocol import Object
from benchmarks.server import LATE_BY, serving_bucket

__all__ = ["LATE_BY", "OBJECT_BYTES", "key", "serving"]

OBJECT_BYTES = 10_000
_OBJECT = Object(OBJECT_BYTES, "0123456789abcdef0123456789abcdef", bytes(OBJECT_BYTES))


def key(number: int) -> str:
    """56 characters, with 1,300 objects to a folder. Keys sort as their numbers do."""
    return f"datasets/photos/train/n{number // 1300:08}/image-{number:013}.jpeg"


@contextmanager
def serving(count: int, late: float = 0) -> Iterator[c_longlong]:
    """Serve `count` objects from another process, with the share `late` of reads late. Counts requests."""
    with serving_bucket(_MadeUp(count), late) as meter:
        yield meter.requests


class _Keys(Sequence[str]):
    def __init__(self, count: int) -> None:
        self._numbers = range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> str:
        return key(self._numbers[index])


class _MadeUp:
    def __init__(self, count: int) -> None:
        self.keys = _Keys(count)

    def find(self, key: str) -> Object | None:
        return _OBJECT if key.endswith(".jpeg") else None
