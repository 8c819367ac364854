"""`write`: its arguments, and cutting samples into shards."""

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import IO, Any

from msgspec import structs

from asyncdata import checks
from asyncdata.errors import StorageError, brief, warn
from asyncdata.formats.choice import EXTENSIONS, split_extension
from asyncdata.pipeline.pipeline import Pipeline, node_of
from asyncdata.sources.files import check_access
from asyncdata.storage import Transfer, absolute, folder_of, is_local, origin_of, scheme_of
from asyncdata.storage.options import options_for
from asyncdata.storage.shard_names import ShardNames
from asyncdata.storage.write_record import Checkpoint
from asyncdata.writing.destinations import Destination, FsspecDestination, LocalDestination
from asyncdata.writing.encoders import Encoder, JsonlEncoder, TarEncoder
from asyncdata.writing.parquet import ParquetEncoder
from asyncdata.writing.samples import Samples, samples_of
from asyncdata.writing.transaction import Transaction

_SHARD_BYTES = 256 << 20


def write(
    pipeline: Iterable[Any],
    url: str | os.PathLike[str],
    *,
    format: str | None = None,
    max_count: int | None = None,
    max_bytes: int | str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    schema: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    transfer: Transfer | None = None,
) -> list[str]:
    """Save samples as tar, JSONL or Parquet shards, which readers see whole or not at all.

    Args:
        pipeline: A pipeline, a `Loader` or any other iterable of samples.
        url: A path or URL with a place for the shard's number, as in "s3://b/out-{:05}.tar". Without one,
            everything goes into a single file. With "{rank}" too, it serves all ranks of a job.
        format: "tar", "jsonl" or "parquet", or a compressed one such as "jsonl.gz". The default goes by
            the extension.
        max_count: The most samples in a shard.
        max_bytes: The most bytes in a shard before compression, unless one sample alone has more. Without
            either limit, it is 256 MiB. For Parquet it counts the values, without the metadata.
        overwrite: Replace the shards that `url` gives from number 0 on, once all new ones are complete.
        resume: Go on with this write if it is unfinished, and leave it as it is if it is finished.
        schema: A `pyarrow.Schema` for Parquet. The default is inferred from the first samples.
        storage_options: Credentials and the like, as fsspec spells them.
        transfer: For how long requests are retried.

    Returns:
        The URLs of this rank's shards.

    Raises:
        FileExistsError: There are such shards already and `overwrite` is not set, or another writer came.
        FormatError: A sample does not fit the format.
        StateError: The write that is to be resumed had another pipeline, data or settings.
        StorageError: The store or the disk refused.
    """
    if isinstance(pipeline, str | bytes | Mapping) or not isinstance(pipeline, Iterable):
        hint = " Wrap it in asyncdata.stream(...)." * hasattr(pipeline, "__aiter__")
        raise TypeError(
            f"write needs a pipeline or another iterable of samples, not {brief(pipeline)}.{hint}"
        )
    if isinstance(pipeline, Pipeline) and node_of(pipeline).endless:
        raise ValueError("write needs a pipeline that ends. Add asyncdata.take(n).")
    for name, flag in ("overwrite", overwrite), ("resume", resume):
        if not isinstance(flag, bool):
            raise TypeError(f"write's {name} must be True or False, not {brief(flag)}.")
    folder, names = _split(url)
    limits = _limits(names, max_count, max_bytes)
    encoder = _encoder_for(names.pattern, format, schema)
    options = options_for(folder, check_access("write", storage_options, transfer, [folder]) or {})

    with contextlib.ExitStack() as stack:
        destination = destination_for(folder)(folder, options, transfer or Transfer())
        stack.callback(destination.close)
        samples = samples_of(pipeline, names.ranked)
        stack.push(lambda kind, *_: samples.close(failed=kind is not None))
        terms = [samples.identity, samples.world_size, limits, format, schema and str(schema)]
        job = hashlib.blake2b(json.dumps(terms, sort_keys=True).encode(), digest_size=8).hexdigest()
        transaction = Transaction(destination, names, job, samples.rank, samples.world_size, samples.process)
        if transaction.begin(overwrite, resume, samples.is_share, partial(samples.made, encoder)):
            samples.replaced = frozenset(folder + name for name in transaction.old)
            try:
                end = _ShardWriter(transaction, destination, samples, encoder).write(*limits)
            except StorageError as error:
                transaction.check_own_source(error)
                raise
            transaction.finish(end)
    if not transaction.done.shards and samples.world_size == 1:
        warn(f"There are no samples, so write has made no {brief(folder + names.pattern)}.")
    return transaction.urls


def _split(url: Any) -> tuple[str, ShardNames]:
    """The folder, and the names in it."""
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str):
        raise TypeError(f"write's url must be a path or a URL, not {brief(url)}.")
    folder, last = folder_of(text), text.rpartition("/")[2]
    if not last or "\0" in text or text == origin_of(text):
        raise ValueError(f"write's url must end in a name such as 'out-{{:05}}.tar', not {brief(text)}.")
    if scheme_of(text) in ("http", "https"):
        raise ValueError(f"write needs a folder that it can list, which {brief(text)} on the web is not in.")
    if scheme_of(text) in ("az", "abfs", "abfss") and re.search("[?#]", text):
        raise ValueError('write cannot use "?" or "#" in a name on Azure, where adlfs would cut it there.')
    if not re.search(r"[{}]", folder) and not re.search(r"%(0\d+)?d\b", last):
        with contextlib.suppress(ValueError):
            return absolute(folder or ".").removesuffix("/") + "/", ShardNames(last)
    raise ValueError(
        "write's url takes the shard's number once, in its last part, as in 'out-{:05}.tar', and may take "
        f"the rank apart from it, as in 'out-{{rank:03}}-{{:05}}.tar'. It is {brief(text)}."
    )


def destination_for(folder: str) -> type[Destination]:
    if scheme_of(folder) in ("s3", "s3a"):
        from asyncdata.writing.s3 import S3Destination  # It is slow to import.

        return S3Destination
    return LocalDestination if is_local(folder) else FsspecDestination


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


class _ShardWriter:
    """Fills one shard after another, and hands each to the transaction with the checkpoint at its end."""

    def __init__(
        self, transaction: Transaction, destination: Destination, samples: Samples, encoder: Encoder
    ) -> None:
        self._transaction, self._destination = transaction, destination
        self._samples, self._encoder = samples, encoder
        self._spool: IO[bytes] | None = None
        self._count, self._size = 0, encoder.overhead
        self._mark: Any = None
        """The place after the last sample that was added. The one that does not fit is drawn by then."""

    def write(self, most_count: float, most_bytes: float) -> Checkpoint:
        """Write the samples that are left, and give the checkpoint at their end."""
        samples, start = self._samples, self._transaction.done
        if start.ended:
            return start
        try:
            self._encoder.resume(start.samples, start.schema)
            with contextlib.closing(samples.records(self._encoder, start)) as records:
                for record, size in records:
                    if self._size + size > most_bytes:
                        self._cut()
                    self._add(record, size)
                    if self._count >= most_count:
                        self._cut()
            self._cut(ended=True)
            return samples.noted(structs.replace(self._transaction.done, ended=True), samples.mark())
        except BaseException:
            with contextlib.suppress(Exception):
                self._encoder.abandon()
            self._drop_spool()
            self._transaction.abandon()
            raise

    def _add(self, record: Any, size: int) -> None:
        try:
            if self._spool is None:
                self._spool = self._transaction.spool()
                self._encoder.begin(self._spool)
            self._encoder.add(record)
        except OSError:
            with self._destination.explained(self._transaction.next_name):
                raise
        self._count, self._size, self._mark = self._count + 1, self._size + size, self._samples.mark()

    def _cut(self, ended: bool = False) -> None:
        if self._spool is None:
            return
        done = self._transaction.done
        with self._destination.explained(self._transaction.next_name):
            self._encoder.end()
            size = self._spool.tell()
        after = Checkpoint(
            done.shards + 1,
            done.size + size,
            done.samples + self._count,
            ended,
            schema=self._encoder.schema(),
        )
        self._transaction.store(self._spool, self._samples.noted(after, self._mark))
        self._drop_spool()
        self._count, self._size = 0, self._encoder.overhead

    def _drop_spool(self) -> None:
        spool, self._spool = self._spool, None
        if spool is not None:
            self._destination.drop(spool)
