"""Repositories on the Hugging Face Hub."""

import re
from collections.abc import AsyncGenerator, Sequence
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
    from_status,
)
from asyncdata.storage.backends.http import Http, json_of
from asyncdata.storage.file import origin_of

_URL = re.compile(
    r"(?P<root>\w+://(?:(?P<kind>dataset|space|model)s/)?+(?P<id>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>.*))?",
    re.DOTALL,
)
_FORM = "the form is hf://datasets/OWNER/NAME/PATH, with @REVISION after NAME if needed"
_HINT = "a private or gated repository needs a token: set HF_TOKEN, or run `hf auth login`"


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

    def endpoint(self) -> str:
        return str(self._endpoint)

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

    async def locate(self, url: str) -> tuple[str, dict[str, str]]:
        place = _place(url)
        repository = place.id if place.kind == "model" else f"{place.kind}s/{place.id}"
        address = f"{self._endpoint}/{repository}/resolve/{place.revision}/{quote(place.path)}"
        return address, await self._credentials()

    def version(self, hops: Sequence[ClientResponse]) -> str | None:
        """The hash that listings give. The network that serves large files has ETags of its own."""
        linked = (hop.headers["X-Linked-Etag"] for hop in hops if "X-Linked-Etag" in hop.headers)
        return next(linked, hops[-1].headers.get("ETag", "")).removeprefix("W/").strip('"') or None

    def refusal(self, response: ClientResponse) -> Fault:
        fault = from_status(response.status, response.headers.get("X-Error-Code", ""))
        if fault.kind is FaultKind.DENIED:
            fault.detail += f"; check the name; {_HINT}"
        return fault

    def renew(self) -> None:
        if self._finds_token:
            self._token = self._get_token()

    async def _credentials(self) -> dict[str, str]:
        await self.refresh()
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}


def _place(url: str) -> _RepoPath:
    if not (match := _URL.fullmatch(url)):
        raise Fault(FaultKind.REFUSED, _FORM)
    revision = quote(unquote(match["revision"] or "main"), safe="")
    return _RepoPath(match["root"], match["kind"] or "model", match["id"], revision, match["path"] or "")


def _entry(place: _RepoPath, row: dict[str, Any]) -> FileInfo:
    if row["type"] != "file":
        return folder_entry(f"{place.root}/{row['path']}")
    return FileInfo(f"{place.root}/{row['path']}", row["size"], (row.get("lfs") or row)["oid"], 0.0)
