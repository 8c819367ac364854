"""`write`: cutting samples into shards, and replacing those of an earlier run."""

import contextlib
import math
import os
from collections.abc import Generator, Iterable, Mapping
from typing import IO, Any

from asyncdata import checks
from asyncdata.errors import brief, redact, warn
from asyncdata.formats.choice import EXTENSIONS, split_extension
from asyncdata.pipeline.pipeline import Pipeline, node_of
from asyncdata.sources.files import check_access
from asyncdata.writing.destinations import Destination, ShardNames, destination_for
from asyncdata.writing.encoders import Encoder, JsonlEncoder, TarEncoder, unwritable
from asyncdata.writing.parquet import ParquetEncoder

_SHARD_BYTES = 256 << 20


def write(
    pipeline: Iterable[Any],
    url: str | os.PathLike[str],
    *,
    format: str | None = None,
    max_count: int | None = None,
    max_bytes: int | str | None = None,
    overwrite: bool = False,
    schema: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Save samples as tar, JSONL or Parquet shards, each visible only when complete, and return their URLs.

    Args:
        pipeline: A pipeline, a `Loader` or any other iterable of samples.
        url: A path or URL with a place for the shard's number, as in "s3://b/out-{:05}.tar". Without one,
            everything goes into a single file.
        format: "tar", "jsonl" or "parquet", or a compressed one such as "jsonl.gz". The default goes by
            the extension.
        max_count: The most samples in a shard.
        max_bytes: The most bytes in a shard before compression, unless one sample alone has more. Without
            either limit, it is 256 MiB. For Parquet it counts the values, without the metadata.
        overwrite: Replace every file that `url` gives with any number, once all new shards are complete.
        schema: A `pyarrow.Schema` for Parquet. The default is inferred from the first samples.
        storage_options: Credentials and the like, as fsspec spells them.

    Raises:
        FileExistsError: There are such shards already, and `overwrite` is not set.
        FormatError: A sample does not fit the format.
        StorageError: The store or the disk refused.
    """
    if isinstance(pipeline, str | bytes | Mapping) or not isinstance(pipeline, Iterable):
        raise TypeError(f"write needs a pipeline or another iterable of samples, not {brief(pipeline)}.")
    if isinstance(pipeline, Pipeline) and node_of(pipeline).endless:
        raise ValueError("write needs a pipeline that ends. Add asyncdata.take(n).")
    if not isinstance(overwrite, bool):
        raise TypeError(f"write's overwrite must be True or False, not {brief(overwrite)}.")
    names = ShardNames(url)
    most_count, most_bytes = _limits(names, max_count, max_bytes)
    encoder = _encoder_for(names.last, format, schema)
    destination = destination_for(names, check_access("write", storage_options, None, [names.folder]) or {})
    with destination.explained("write to"):
        present = sorted(destination.list())
    old = [name for name in present if names.is_shard(name)]
    if old and not overwrite:
        more = f", with {len(old) - 1:,} more like it" if old[1:] else ""
        raise FileExistsError(
            f"{redact(names.folder + old[0])} exists already{more}. "
            "Choose other names, or pass overwrite=True to replace them all."
        )

    shards = _ShardWriter(names, destination, encoder, old)
    try:
        with contextlib.closing(_records(pipeline, encoder)) as records:
            for record, size in records:
                if shards.size + size > most_bytes:
                    shards.cut()
                shards.add(record, size)
                if shards.count >= most_count:
                    shards.cut()
        shards.cut()
    except BaseException:
        shards.abandon()
        raise
    if not shards.done:
        if old:
            raise ValueError(f"There are no samples, so write keeps {brief(names.folder + old[0])}.")
        warn(f"There are no samples, so write has made no {brief(names.folder + names.last)}.")
        return []
    shards.replace_old()
    for name in filter(names.is_leftover, present):  # Of a run that was killed.
        with contextlib.suppress(Exception):
            destination.remove(name)
    return [names.folder + name for name in shards.done]


def _limits(names: ShardNames, count: Any, size: Any) -> tuple[float, float]:
    if count is None and size is None:
        return math.inf, _SHARD_BYTES if names.numbered else math.inf
    if not names.numbered:
        raise ValueError("To cut shards, write's url needs a place for their number, as in 'out-{:05}.tar'.")
    return (
        math.inf if count is None else checks.whole("write's max_count", count),
        math.inf if size is None else checks.byte_count("write's max_bytes", size),
    )


def _encoder_for(name: str, format: str | None, schema: Any) -> Encoder:
    """As in `read`, a compression that the name ends in applies even if `format` does not mention it."""
    if not isinstance(format, str | None):
        raise TypeError(f"write's format must be a name such as 'tar' or 'jsonl.gz', not {brief(format)}.")
    extension, codec = split_extension(name)
    if format is not None:
        extension, told = split_extension(f".{format}")
        codec = told or codec
    kind = EXTENSIONS.get(extension)
    if kind not in ("tar", "jsonl", "parquet") or (kind == "parquet" and codec):
        raise ValueError(
            "write makes 'tar' or 'jsonl', which may be followed by one of gz, zst, bz2, xz, lz4, or "
            f"'parquet', not {brief(format or name.partition('?')[0])}. Name the files so, or pass format=."
        )
    if kind == "parquet":
        return ParquetEncoder(schema)
    if schema is not None:
        raise ValueError(f"write's schema is for Parquet, not for {kind}.")
    return (TarEncoder if kind == "tar" else JsonlEncoder)(codec.extension if codec else None)


def _records(samples: Iterable[Any], encoder: Encoder) -> Generator[tuple[Any, int], None, None]:
    source = iter(samples)
    try:
        for index, sample in enumerate(source):
            try:
                record = encoder.encode(sample, index)
            except (TypeError, ValueError, RuntimeError) as error:
                raise unwritable(index, sample, error) from None
            yield record
    finally:
        if source is not samples and hasattr(source, "close"):  # A traceback would keep its threads alive.
            source.close()


class _ShardWriter:
    """The shards of one run. While there are old ones, they are kept under hidden names.

    So the two runs never show side by side, a failure loses nothing, and the old shards may be the source.
    """

    def __init__(self, names: ShardNames, destination: Destination, encoder: Encoder, old: list[str]) -> None:
        self._names, self._destination, self._encoder, self._old = names, destination, encoder, old
        self._spool: IO[bytes] | None = None
        self.done: list[str] = []
        self.count, self.size = 0, encoder.overhead

    def add(self, record: Any, size: int) -> None:
        try:
            if self._spool is None:
                self._spool = self._destination.spool(self._stored(self._name))
                self._encoder.begin(self._spool)
            self._encoder.add(record)
        except OSError:
            with self._destination.explained("write", self._name):
                raise
        self.count, self.size = self.count + 1, self.size + size

    def cut(self) -> None:
        if self._spool is None:
            return
        with self._destination.explained("write", self._name):
            self._encoder.end()
            self._destination.publish(self._spool, self._stored(self._name))
        self.done.append(self._name)
        self._drop_spool()
        self.count, self.size = 0, self._encoder.overhead

    def abandon(self) -> None:
        with contextlib.suppress(Exception):
            self._encoder.abandon()
        self._drop_spool()
        with contextlib.suppress(Exception):
            for name in self.done if self._old else ():
                self._destination.remove(self._stored(name))

    def replace_old(self) -> None:
        """If this fails, the hidden shards stay, since they may be the only copy."""
        for name in self._old:
            with self._destination.explained("remove", name):
                self._destination.remove(name)
        for name in self.done if self._old else ():
            with self._destination.explained("rename", self._stored(name)):
                self._destination.move(self._stored(name), name)

    @property
    def _name(self) -> str:
        return self._names.shard(len(self.done))

    def _stored(self, name: str) -> str:
        return self._names.hidden(name) if self._old else name

    def _drop_spool(self) -> None:
        spool, self._spool = self._spool, None
        if spool is not None:
            with contextlib.suppress(OSError):
                spool.close()
            with contextlib.suppress(OSError):
                os.unlink(spool.name)
