"""The user's say in how bytes are moved."""

from dataclasses import dataclass
from typing import Literal

from asyncdata.core import checks


@dataclass(frozen=True)
class Transfer:
    """How bytes are moved. It never changes which bytes arrive.

    Attributes:
        engine: The client for `s3://`. "auto" is obstore, and s3fs wherever obstore cannot do the job.
        retry_for: For how many seconds a request that makes no progress is tried again. 0 means never.
        stall_timeout: After how many seconds of silence a request counts as failed.
    """

    engine: Literal["auto", "obstore", "fsspec"] = "auto"
    retry_for: float = 300
    stall_timeout: float = 30

    def __post_init__(self) -> None:
        checks.choice("Transfer's engine", self.engine, ("auto", "obstore", "fsspec"))
        if self.retry_for != 0:
            checks.positive("Transfer's retry_for", self.retry_for)
        checks.positive("Transfer's stall_timeout", self.stall_timeout)
