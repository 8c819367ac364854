"""What the sources that list files have in common."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from asyncdata.errors import brief
from asyncdata.pipeline import display
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Lister, operator
from asyncdata.runtime.resources import Resources
from asyncdata.storage import Listing, Storage, Transfer

Urls: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def check_access(stage: str, options: Any, transfer: Any) -> dict[str, Any] | None:
    """Check `storage_options` and `transfer`, and return a copy of the former."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"{stage}'s storage_options must be a dict, not a {type(options).__name__}.")
    if not isinstance(transfer, Transfer | None):
        raise TypeError(f"{stage}'s transfer must be an asyncdata.Transfer, not {brief(transfer)}.")
    return None if options is None else dict(options)


@operator
class Listed(Lister):
    urls: tuple[str, ...]
    storage_options: dict[str, Any] | None = None
    transfer: Transfer | None = None

    async def source_info(self, resources: Resources) -> Listing:
        return await self.storage(resources).list(self.urls)

    def storage(self, resources: Resources) -> Storage:
        return Storage.of(resources, self.storage_options, self.transfer)

    def listing(self, ctx: RunContext) -> Listing:
        listing: Listing = ctx.infos[self]
        return listing


class Origins:
    """How each bucket was reached when it was listed, so that `fetch` need not be told again."""

    def __init__(self) -> None:
        self._storages: dict[str, Storage] = {}

    @classmethod
    def of(cls, resources: Resources) -> "Origins":
        return resources.shared(cls, cls)

    def add(self, urls: Iterable[str], storage: Storage) -> None:
        self._storages.update(dict.fromkeys(map(_bucket, urls), storage))

    def find(self, url: str, default: Storage) -> Storage:
        return self._storages.get(_bucket(url), default) if self._storages else default


def _bucket(url: str) -> str:
    return url[: url.find("/", start + 3)] if (start := url.find("://")) >= 0 else ""


@display.arguments.register
def _arguments(stage: Listed) -> dict[str, Any]:
    return {
        **display.field_values(stage),
        "urls": stage.urls[0] if len(stage.urls) == 1 else list(stage.urls),
    }
