"""What a format must do to be written."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import IO, Any

from asyncdata.errors import FormatError, name_sample


class Encoder(ABC):
    """Fills one shard after another."""

    overhead = 0
    """The bytes that a shard has besides its samples."""

    @abstractmethod
    def encode(self, sample: Any, index: int) -> tuple[Any, int]:
        """A record that later changes to the sample do not affect, and its size before compression."""

    @abstractmethod
    def begin(self, file: IO[bytes]) -> None: ...

    @abstractmethod
    def add(self, record: Any) -> None: ...

    @abstractmethod
    def end(self) -> None: ...

    def abandon(self) -> None:  # noqa: B027
        """Let go of an unfinished shard, before its file is closed."""


class BytesEncoder(Encoder):
    """A format whose records are bytes, one after another, which may be compressed."""

    def __init__(self, compressor: Callable[[], Any] | None) -> None:
        self._make_compressor = compressor

    def begin(self, file: IO[bytes]) -> None:
        self._file, self._compressor = file, self._make_compressor and self._make_compressor()

    def add(self, record: list[bytes]) -> None:
        for part in record:
            self._file.write(self._compressor.compress(part) if self._compressor else part)

    def end(self) -> None:
        self.add([bytes(self.overhead)])
        if self._compressor:
            self._file.write(self._compressor.flush())


class Unwritable(FormatError):
    """A sample does not fit the format."""

    @classmethod
    def of(cls, index: int, sample: Any, problem: object) -> "Unwritable":
        return cls(f"Cannot write sample {index:,}, {name_sample(sample)}: {str(problem).rstrip('.')}.")
