"""The record that a write keeps beside its shards. It is a stored format, and holds no URL or credential.

While a rank writes, it has a record with its own part. Once all have ended, one record with all parts
commits the write, and is then kept under the finished name. `ShardNames` gives the three names.
"""

from typing import Annotated, Literal, TypeAlias

import msgspec

from asyncdata.errors import StorageError, redact
from asyncdata.storage.shard_names import ShardNames, hidden

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
_Id: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class Checkpoint(msgspec.Struct, frozen=True):
    """How far a rank had come at the end of a shard."""

    shards: Annotated[int, msgspec.Meta(ge=0, le=10_000_000)] = 0
    size: _Count = 0
    """The bytes of those shards together, by which they are recognised."""
    samples: _Count = 0
    ended: bool = False
    """There are no more samples."""
    state: dict[str, str] | None = None
    """The loader's, after the last of these samples."""
    checksum: int = 0
    """Of these samples, if they come from a plain iterable."""
    source: list[str | None] = []
    """Digests of the pipeline's data without the shards that it replaces, once it has ended."""
    schema: bytes | None = None
    """Parquet's, in Arrow's own encoding."""


class RankRecord(msgspec.Struct, frozen=True):
    rank: _Count
    run: _Id
    """It is in the names of the hidden shards, and outlasts a resume."""
    owner: _Id
    """The call of `write` that may go on."""
    overwrite: bool
    """The shards stay hidden until the commit."""
    done: Checkpoint
    next: Checkpoint | None = None
    """It is noted before its last shard is stored, and holds if that shard is there."""
    stale: list[_Id] = []
    """The runs of other ranks that were there when this one failed, and so are no part of a fresh start."""


class WriteRecord(msgspec.Struct, frozen=True):
    version: Literal[1]
    pattern: str
    job: str
    """A digest of the pipeline and the settings, on which the ranks and a resume must agree."""
    world_size: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
    partial: bool
    """The shards in sight are not a whole data set, so readers must refuse them."""
    ranks: Annotated[list[RankRecord], msgspec.Meta(min_length=1)]
    remove: list[str] = []
    """The earlier shards and leftovers that the commit removes."""
    process: tuple[_Count, _Count] | None = None
    """The writer's rank and world size, where they are known but have not chosen its samples."""

    @property
    def writer(self) -> tuple[int, int]:
        """The rank and world size behind names without a place for the rank."""
        return self.process or (self.ranks[0].rank, self.world_size)

    @property
    def names(self) -> ShardNames:
        return ShardNames(self.pattern)

    def shards(self, part: RankRecord) -> dict[str, str]:
        """The name of each of a rank's finished shards, and where it is kept until the commit."""
        names = self.names
        finals = (names.shard(part.rank, number) for number in range(part.done.shards))
        return {name: hidden(name, part.run) if part.overwrite else name for name in finals}


def encode_record(record: WriteRecord) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def decode_record(data: bytes, url: str) -> WriteRecord:
    try:
        record = msgspec.json.decode(data, type=WriteRecord)
        names = record.names
        if not all(names.is_shard(name) or names.is_temporary(name) for name in record.remove):
            raise ValueError("it would remove a file that is not one of its shards")
    except (msgspec.DecodeError, ValueError) as error:
        raise StorageError(
            f"{redact(url)} is the record of a write that may be unfinished, and is damaged or from a later "
            f"version of asyncdata ({error}). Delete it if the shards beside it are as they should be."
        ) from None
    return record


def unfinished(record: WriteRecord, folder: str) -> str:
    """What to tell whoever meets an unfinished write."""
    ranks = f" on all {record.world_size} ranks" if record.world_size > 1 else ""
    return (
        f"The write to {redact(folder + record.pattern)} is unfinished. Wait for it if it is running. "
        f"Otherwise run it again{ranks}, with resume=True to finish it or overwrite=True to start over."
    )
