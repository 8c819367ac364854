"""Downloading whole objects."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field as dataclass_field
from dataclasses import replace
from functools import lru_cache
from typing import Any, overload

from asyncdata import checks
from asyncdata.errors import Error, StorageError, brief
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.mapper import Mapper
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Downloader, Operator, operator
from asyncdata.pipeline.pipeline import Pipeline, Stage, node_of
from asyncdata.pipeline.skip import OnError, Skip, check_on_error
from asyncdata.pipeline.supply import Supply
from asyncdata.runtime.executor import Step
from asyncdata.runtime.metrics import retrying
from asyncdata.runtime.seeds import Seed
from asyncdata.runtime.sizing import ChunkSizer, weigh
from asyncdata.sources.files import Files, FileSource, ListedBuckets, Urls, check_access
from asyncdata.sources.kept_files import keep_bytes
from asyncdata.sources.manifests import names_remote_files
from asyncdata.sources.stream import Stream
from asyncdata.sources.tables import is_a
from asyncdata.stages.row_fields import get_field, with_field
from asyncdata.storage import (
    Blob,
    File,
    Storage,
    Transfer,
    check_options,
    check_urls,
    is_local,
    origin_of,
    public_url,
    unmasked,
)
from asyncdata.storage.patterns import expand
from asyncdata.storage.trust import Trust, named_by_rows, withheld

_MOST_REQUESTS = 256
_FIRST_WINDOW = 16
"""How many downloads begin before any size is known."""


@overload
def fetch(
    field: None = None,
    *,
    concurrency: int | None = ...,
    ordered: bool = ...,
    on_error: OnError = ...,
    storage_options: Mapping[str, Any] | None = ...,
    transfer: Transfer | None = ...,
    trust: Urls = ...,
) -> Stage[File | str, Blob]: ...
@overload
def fetch(
    field: str,
    *,
    into: str = ...,
    concurrency: int | None = ...,
    ordered: bool = ...,
    on_error: OnError = ...,
    storage_options: Mapping[str, Any] | None = ...,
    transfer: Transfer | None = ...,
    trust: Urls = ...,
) -> Stage[Mapping[str, Any], dict[str, Any]]: ...
def fetch(
    field: str | None = None,
    *,
    into: str = "data",
    concurrency: int | None = None,
    ordered: bool = True,
    on_error: OnError = "raise",
    storage_options: Mapping[str, Any] | None = None,
    transfer: Transfer | None = None,
    trust: Urls = (),
) -> Stage[Any, Any]:
    """Download each `File` or URL, and give a `Blob`.

    Args:
        field: The items are dicts with the URL under this key. Each gives a copy with the bytes added.
        into: The key for those bytes.
        concurrency: The most downloads in flight. By default up to 256, as far as `memory` allows.
            The limit on open files may allow fewer.
        ordered: False lets downloads pass slower ones, wherever that cannot spoil a resume.
        on_error: "raise", or a `Skip`.
        storage_options: As in fsspec. By default, those that `files` listed the same bucket with.
        transfer: How bytes are moved, with the same default.
        trust: Origins, such as "https://img.example.com", that may be sent credentials although only the
            data names them, and local folders in which rows from a remote source may name files.
    """
    if concurrency is not None:
        concurrency = checks.whole("fetch's concurrency", concurrency)
    if callable(field):
        raise TypeError(f"fetch's field must be a key, not {brief(field)}.")
    check_on_error("fetch", on_error)
    trusted = () if isinstance(trust, list | tuple) and not trust else check_urls(trust)
    for url in trusted:
        if not is_local(url) and url.removeprefix(origin_of(url)) not in ("", "/"):
            raise ValueError(f"fetch's trust takes origins, which have no path, not {brief(url)}.")
    # The options' names are checked in `following`, as the earlier stages tell which stores they may be for.
    check_access("fetch", None if isinstance(storage_options, Mapping) else storage_options, transfer)
    options = None if storage_options is None else dict(storage_options)
    return Stage(_Fetch(field, into, concurrency, ordered, on_error, options, transfer, trusted))


@operator
class _Fetch(Mapper, Downloader):
    name = "fetch"
    field: str | None = None
    into: str = "data"
    concurrency: int | None = None
    ordered: bool = True
    on_error: OnError = "raise"
    storage_options: dict[str, Any] | None = None
    transfer: Transfer | None = None
    trust: tuple[str, ...] = ()
    named: Trust = dataclass_field(default=Trust(), repr=False)
    remote: bool = dataclass_field(default=False, repr=False)
    """Whether an earlier source reads from another machine."""
    number: int = dataclass_field(default=0, repr=False)
    """How many `fetch` stages come before it."""

    def following(self, source: Node) -> "_Fetch":
        inner = list(_streamed(source))
        sources = [each for node in (source, *inner) for each in node.sources()]
        listed = [url for each in sources if isinstance(each, FileSource) for url in each.urls]
        named, in_rows = set(map(origin_of, listed)), set[str]()
        for each in sources:
            bare, rows = self._in_memory(each)
            named |= bare | named_by_rows(rows)
            in_rows |= rows
        # Only in `trust` does a scheme alone stand for every host.
        origins = named - {"http://", "https://"} | set(map(origin_of, self.trust))
        urls = [each for origin in origins for each in expand(origin)]
        check_options("fetch", self.storage_options or {}, [*urls, *in_rows], others=True)
        # A streamed pipeline runs by itself, so what its own fetch downloads cannot be seen from here.
        downloads = any(isinstance(each, _Fetch) for node in inner for each in node.operators())
        return replace(
            self,
            named=Trust.of(urls, filter(is_local, self.trust)),
            remote=downloads or not all(map(is_local, listed)) or any(map(_lists_remote_files, sources)),
            number=sum(isinstance(each, _Fetch) for each in source.operators()),
        )

    def _in_memory(self, source: Operator) -> tuple[set[str], set[str]]:
        """The origins of the bare URLs in a user's own list, and those in its rows.

        A table or a dataset is a manifest like any other.
        """
        bare, rows = set[str](), set[str]()
        data = getattr(source, "data", getattr(source, "source", None))
        for item in data if isinstance(data, list | tuple) else ():
            target, origins = (item.get(self.field), rows) if isinstance(item, dict) else (item, bare)
            url = unmasked(target.url if isinstance(target, File) else target)
            # Without options, only the accounts in Azure's URLs need to have been named.
            if isinstance(url, str) and (self.storage_options or "@" in url):
                origins.add(origin_of(url))
        return bare, rows

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        if ctx.shared and isinstance(self.on_error, Skip):
            raise Error(
                "fetch cannot skip here: several ranks or lanes download the same items, and a download that "
                "fails for one of them only would lose and repeat samples. Use a world size that divides "
                "the number of lanes, and put take, skip and zip before fetch."
            )
        return Step(id(self), self.name, self._download(ctx), self.concurrency or _MOST_REQUESTS)

    async def supply(self, ctx: RunContext, source: Node) -> Supply | None:
        listed, *between = source.operators()
        # After any other stage, some of the listed files may not be wanted.
        if isinstance(listed, Files) and all(each.name in ("shuffle", "prefetch") for each in between):
            told = self.storage_options is not None or self.transfer is not None
            access = self if told else listed
            storage = Storage.of(ctx.resources, access.storage_options, access.transfer)
            await keep_bytes(ctx, listed.listing(ctx), storage)
        return await super().supply(ctx, source)

    def sizer(self, ctx: RunContext) -> ChunkSizer:
        return _Downloads(self.concurrency or _MOST_REQUESTS, ctx.memory // 2)

    def _download(self, ctx: RunContext) -> Callable[[Any], Any]:
        given, field, into, meter = self.storage_options or {}, self.field, self.into, ctx.meter
        told = self.storage_options is not None or self.transfer is not None
        buckets = ListedBuckets() if told else ListedBuckets.of(ctx.resources)
        # What an earlier fetch has brought from another machine may have been parsed into these rows.
        downloaded: set[int] = ctx.resources.shared(_Fetch, set)
        usual = Storage.of(ctx.resources, given, self.transfer)

        @lru_cache(maxsize=1024)
        def storage_for(origin: str, remote: bool) -> Storage:
            return Storage.of(ctx.resources, self.named.options(origin, given, remote), self.transfer)

        async def blob(target: Any) -> Blob:
            file = _as_file(target)
            url, storage = file.url, usual
            remote = self.remote or min(downloaded, default=self.number) < self.number
            if not is_local(url):
                downloaded.add(self.number)
                storage = storage_for(origin_of(url), remote)
            elif remote and file.version is None:  # With one, it comes from a listing of the user's.
                self.named.check_local(url)
            retrying.set(meter)
            try:
                data = await buckets.find(file, storage).get(file)
            except StorageError as error:
                if storage is not usual:
                    error.args = (f"{error} {withheld(url)}",)
                raise
            meter.bytes += len(data)
            return Blob(public_url(url), data)

        async def row(item: Any) -> Any:
            return with_field(item, into, (await blob(get_field(item, field))).data)

        return blob if field is None else row


def _lists_remote_files(source: Operator) -> bool:
    return isinstance(source, FileSource) and len(source.urls) == 1 and names_remote_files(source.urls[0])


def _streamed(node: Node) -> Iterator[Node]:
    """The pipelines that were given to `stream`, as they are or in a `Loader`, at any depth."""
    for each in node.sources():
        given: Any = each.source if isinstance(each, Stream) else None
        if isinstance(given, Pipeline):
            inner = node_of(given)
        elif is_a(given, "asyncdata", "Loader"):  # Its module comes after this one.
            inner = given._engine.node
        else:
            continue
        yield inner
        yield from _streamed(inner)


def _as_file(target: Any) -> File:
    if isinstance(target, File):
        return target if type(target.url) is str else replace(target, url=unmasked(target.url))
    if isinstance(target, str | os.PathLike):
        return File(os.fspath(unmasked(target)))
    raise TypeError(f"fetch needs a File or a URL, not {brief(target)}. For dicts, pass field=.")


class _Downloads(ChunkSizer):
    """As many downloads as fit in `memory`, judging by the largest object of late."""

    def __init__(self, concurrency: int, memory: int) -> None:
        super().__init__(min(2 * concurrency, _FIRST_WINDOW))
        self._concurrency, self._memory = concurrency, memory
        self._most = 2 * concurrency
        self._largest = 0

    def expect(self, inputs: Sequence[Any]) -> None:
        if sizes := [item.size for item in inputs if type(item) is File and item.size is not None]:
            # A wider window lets others go on while a late one is hedged. It is safe if every size is known.
            self._most = (4 if len(sizes) == len(inputs) else 2) * self._concurrency
            self._fit(max(sizes))

    def record(self, outputs: Sequence[Any]) -> None:
        self._fit(max(weigh(outputs[0]), weigh(outputs[-1])))

    def _fit(self, size: int) -> None:
        self._largest = max(size, self._largest - self._largest // 64, 1)
        self.size = max(1, min(self._most, self._memory // self._largest))
