"""The user's say in how bytes are moved."""

import os
from dataclasses import dataclass
from typing import Literal

from asyncdata import checks
from asyncdata.errors import brief
from asyncdata.storage.file import absolute, is_local

_LEAST_CACHE = 2 << 20


@dataclass(frozen=True)
class Transfer:
    """How bytes are moved. It never changes which bytes arrive.

    Attributes:
        engine: The client for `s3://`. "auto" is obstore, and s3fs wherever obstore cannot do the job.
        retry_for: For how many seconds a request that makes no progress is tried again. 0 means never.
        stall_timeout: After how many seconds of silence a request counts as failed. It is also the
            longest wait for another process that is filling the cache.
        cache_dir: A local folder in which downloads are kept, for later epochs and other processes.
        cache_size: The most bytes kept there, as a number or as text such as "200GB". The default is half
            of the room that the disk has for them.
    """

    engine: Literal["auto", "obstore", "fsspec"] = "auto"
    retry_for: float = 300
    stall_timeout: float = 30
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: int | str | None = None

    def __post_init__(self) -> None:
        checks.choice("Transfer's engine", self.engine, ("auto", "obstore", "fsspec"))
        if self.retry_for != 0:
            checks.positive("Transfer's retry_for", self.retry_for)
        checks.positive("Transfer's stall_timeout", self.stall_timeout)
        if self.cache_dir is not None:
            object.__setattr__(self, "cache_dir", _folder(self.cache_dir))
        if self.cache_size is not None:
            size = checks.byte_count("Transfer's cache_size", self.cache_size)
            if self.cache_dir is None:
                raise ValueError("Transfer's cache_size needs a cache_dir.")
            if size < _LEAST_CACHE:
                raise ValueError(f"Transfer's cache_size must be at least 2 MiB, not {size:,} bytes.")
            object.__setattr__(self, "cache_size", size)


def _folder(value: object) -> str:
    """An absolute path, which means the same in a worker and after a change of directory."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str):
        raise TypeError(f"Transfer's cache_dir must be a path, not {brief(value)}.")
    if not path or "\0" in path or not is_local(path):
        raise ValueError(f"Transfer's cache_dir must be a folder on this machine, not {brief(path)}.")
    return absolute(path)
