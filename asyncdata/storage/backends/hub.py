"""Repositories on the Hugging Face Hub."""

import asyncio
import math
import re
from collections.abc import AsyncGenerator, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from time import monotonic, time
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from aiohttp import ClientResponse

from asyncdata.errors import require
from asyncdata.storage.backends.base import (
    Access,
    Fault,
    FaultKind,
    FileInfo,
    Query,
    folder_entry,
)
from asyncdata.storage.backends.http import Http, json_of
from asyncdata.storage.file import File, origin_of

_URL = re.compile(
    r"(?P<root>\w+://(?:(?P<kind>dataset|space|model)s/)?+(?P<id>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>.*))?",
    re.DOTALL,
)
_FORM = "the form is hf://datasets/OWNER/NAME/PATH, with @REVISION after NAME if needed"
_HINT = "a private or gated repository needs a token: set HF_TOKEN, or run `hf auth login`"
_MOST_LINKS = 1024
_RESOLVE_SECONDS = 2.0
"""How long other ranges wait for the one that resolves their file, before the next of them tries."""


class _SignedLink(NamedTuple):
    """The redirects that led to one version of a file, and until when they hold."""

    redirects: Sequence[ClientResponse]
    until: float


class _RepoPath(NamedTuple):
    root: str
    kind: str
    id: str
    revision: str
    path: str


class Hub(Http):
    """huggingface_hub supplies the token and the address. Its own requests block, and retry for long."""

    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        self._get_token = require("huggingface_hub", "hf", "Reading hf://").get_token
        default = require("huggingface_hub.constants", "hf", "Reading hf://").ENDPOINT
        self._endpoint = (access.options.get("endpoint") or default).rstrip("/")
        self._token = access.options.get("token")
        self._finds_token = self._token in (None, True)
        self._links: dict[tuple[str, str | None], _SignedLink] = {}
        self._resolving: dict[tuple[str, str | None], asyncio.Future[Fault | None]] = {}

    def endpoint(self) -> str:
        return str(self._endpoint)

    def store(self, url: str) -> Hashable:
        return self.endpoint()

    async def scan(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        place = _place(query.folder)
        url = f"{self._endpoint}/api/{place.kind}s/{place.id}/tree/{place.revision}"
        if folder := place.path.rstrip("/"):
            url += "/" + quote(folder, safe="")
        url += "?recursive=false" if query.depth == 1 else "?recursive=true"
        while True:
            try:
                async with self.request(url, {}, await self._credentials()) as hops:
                    rows = await json_of(hops[-1])
            except Fault as fault:
                if fault.detail.endswith("EntryNotFound"):
                    return
                raise
            yield [_entry(place, row) for row in rows if row["type"] == "file" or query.depth == 1]
            if not (link := hops[-1].links.get("next")):
                return
            url = urljoin(url, str(link["url"]))
            if origin_of(url) != origin_of(self._endpoint):  # A mirror may pass on the hub's own links.
                url = origin_of(self._endpoint) + url[len(origin_of(url)) :]

    async def stat(self, url: str) -> FileInfo | None:
        return await super().stat(url) if _place(url).path else None

    @asynccontextmanager
    async def download(
        self, file: File, headers: dict[str, str]
    ) -> AsyncGenerator[list[ClientResponse], None]:
        """The hub counts resolves, so all ranges of a version share one for as long as its link holds."""
        place, key = _place(file.url), (file.url, file.version)
        repository = place.id if place.kind == "model" else f"{place.kind}s/{place.id}"
        address = f"{self._endpoint}/{repository}/resolve/{place.revision}/{quote(place.path)}"
        private = await self._credentials()
        async with AsyncExitStack() as stack:
            hops = None
            for _ in range(2):  # Another range may have renewed the link meanwhile.
                if hops or not (link := await self._link(key)):
                    break
                try:
                    hops = await stack.enter_async_context(
                        self.request(address, headers, private, link.redirects)
                    )
                except Exception as error:
                    kind = error.kind if isinstance(error, Fault) else None
                    if kind is not FaultKind.BUSY and self._links.get(key) is link:
                        del self._links[key]
                    if kind in (None, FaultKind.BUSY) or not link.redirects:
                        raise
            yield hops or await self._resolve(key, stack, self.request(address, headers, private))

    async def _link(self, key: tuple[str, str | None]) -> _SignedLink | None:
        """The link of a version, or None if the caller is the one to resolve it."""
        while key[1] is not None:  # A file without a version may have a new one by now.
            if (link := self._links.pop(key, None)) and monotonic() < link.until:
                self._links[key] = link  # The last to be forgotten.
                return link
            if not (resolving := self._resolving.get(key)):
                break
            await asyncio.wait([resolving], timeout=_RESOLVE_SECONDS)
            if resolving.done() and (fault := resolving.result()):
                raise Fault(fault.kind, fault.detail, fault.wait)
            if self._resolving.get(key) is resolving:
                break
        return None

    async def _resolve(
        self,
        key: tuple[str, str | None],
        stack: AsyncExitStack,
        request: AbstractAsyncContextManager[list[ClientResponse]],
    ) -> list[ClientResponse]:
        """Make `request`, and tell the ranges that wait for it where it led, or why it was refused."""
        self._resolving[key] = resolving = asyncio.get_running_loop().create_future()
        refusal = None
        try:
            hops = await stack.enter_async_context(request)
            if version := self.version(hops):
                self._links[key[0], version] = _SignedLink(hops[:-1], monotonic() + _lifetime(hops))
                if len(self._links) > _MOST_LINKS:
                    del self._links[next(iter(self._links))]
            return hops
        except Fault as fault:
            refusal = Fault(fault.kind, fault.detail, fault.wait)  # Without the traceback.
            raise
        finally:
            resolving.set_result(refusal)
            if self._resolving.get(key) is resolving:
                del self._resolving[key]

    def version(self, hops: Sequence[ClientResponse]) -> str | None:
        """The hash that listings give. The network that serves large files has ETags of its own."""
        linked = (hop.headers["X-Linked-Etag"] for hop in hops if "X-Linked-Etag" in hop.headers)
        return next(linked, hops[-1].headers.get("ETag", "")).removeprefix("W/").strip('"') or None

    def refusal(self, response: ClientResponse) -> Fault:
        fault = super().refusal(response)
        if fault.kind is FaultKind.DENIED:
            fault.detail += f"; check the name; {_HINT}"
        return fault

    def renew(self) -> None:
        if self._finds_token:
            self._token = self._get_token()

    async def _credentials(self) -> dict[str, str]:
        await self.refresh()
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}


def _lifetime(hops: Sequence[ClientResponse]) -> float:
    """For how many seconds to use a signed link. One that does not say is used until it is refused."""
    query = hops[-1].url.query
    with suppress(KeyError, ValueError):
        left = float(query["Expires"]) - time() if "Expires" in query else float(query["X-Amz-Expires"])
        if left > 0:  # It has just worked, so otherwise this machine's clock is wrong.
            return 0.9 * left
    return math.inf


def _place(url: str) -> _RepoPath:
    if not (match := _URL.fullmatch(url)):
        raise Fault(FaultKind.REFUSED, _FORM)
    revision = quote(unquote(match["revision"] or "main"), safe="")
    return _RepoPath(match["root"], match["kind"] or "model", match["id"], revision, match["path"] or "")


def _entry(place: _RepoPath, row: dict[str, Any]) -> FileInfo:
    if row["type"] != "file":
        return folder_entry(f"{place.root}/{row['path']}")
    return FileInfo(f"{place.root}/{row['path']}", row["size"], (row.get("lfs") or row)["oid"], 0.0)
