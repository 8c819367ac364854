"""Downloading whole objects."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from asyncdata import checks
from asyncdata.errors import Error, brief
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.mapper import Mapper
from asyncdata.pipeline.operator import Downloader, operator
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.skip import OnError, Skip, check_on_error
from asyncdata.runtime.executor import Step
from asyncdata.runtime.metrics import retrying
from asyncdata.runtime.seeds import Seed
from asyncdata.runtime.sizing import ChunkSizer, weigh
from asyncdata.sources.files import ListedBuckets, check_access
from asyncdata.stages.row_fields import get_field, with_field
from asyncdata.storage import Blob, File, Storage, Transfer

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
) -> Stage[Any, Any]:
    """Download each `File` or URL, and give a `Blob`.

    Args:
        field: The items are dicts with the URL under this key. Each gives a copy with the bytes added.
        into: The key for those bytes.
        concurrency: The most downloads in flight. By default up to 256, as far as `memory` allows.
        ordered: False lets downloads pass slower ones, wherever that cannot spoil a resume.
        on_error: "raise", or a `Skip`.
        storage_options: As in fsspec. By default, those that `files` listed the same bucket with.
        transfer: How bytes are moved, with the same default.
    """
    if concurrency is not None:
        concurrency = checks.whole("fetch's concurrency", concurrency)
    if callable(field):
        raise TypeError(f"fetch's field must be a key, not {brief(field)}.")
    check_on_error("fetch", on_error)
    options = check_access("fetch", storage_options, transfer)
    return Stage(_Fetch(field, into, concurrency, ordered, on_error, options, transfer))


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

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        if ctx.shared and isinstance(self.on_error, Skip):
            raise Error(
                "fetch cannot skip here: several ranks or lanes download the same items, and a download that "
                "fails for one of them only would lose and repeat samples. Use a world size that divides "
                "the number of lanes, and put take, skip and zip before fetch."
            )
        return Step(id(self), self.name, self._download(ctx), self.concurrency or _MOST_REQUESTS)

    def sizer(self, ctx: RunContext) -> ChunkSizer:
        return _Downloads(self.concurrency or _MOST_REQUESTS, ctx.memory // 2)

    def _download(self, ctx: RunContext) -> Callable[[Any], Any]:
        storage = Storage.of(ctx.resources, self.storage_options, self.transfer)
        told = self.storage_options is not None or self.transfer is not None
        buckets, field, into = (
            ListedBuckets() if told else ListedBuckets.of(ctx.resources),
            self.field,
            self.into,
        )

        meter = ctx.meter

        async def blob(target: Any) -> Blob:
            if isinstance(target, File):
                url = target.url
            elif isinstance(target, str | os.PathLike):
                url = target = os.fspath(target)
            else:
                raise TypeError(f"fetch needs a File or a URL, not {brief(target)}. For dicts, pass field=.")
            retrying.set(meter)
            data = await buckets.find(url, storage).get(target)
            meter.bytes += len(data)
            return Blob(url, data)

        async def row(item: Any) -> Any:
            return with_field(item, into, (await blob(get_field(item, field))).data)

        return blob if field is None else row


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
