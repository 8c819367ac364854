"""S3 through obstore, where a request costs a fraction of the CPU time that it does in s3fs.

What obstore cannot do is raised as `UNSUPPORTED`, which hands the bucket to `s3_fsspec`.
"""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from datetime import timedelta
from heapq import merge
from pathlib import Path
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import S3Store

from asyncdata.storage.backends.base import (
    GARBLED,
    NO_CREDENTIALS,
    Access,
    Backend,
    Fault,
    FaultKind,
    FileInfo,
    Query,
    Reply,
    check_version,
    describe,
    folder_entry,
    from_builtin,
    from_status,
    ranged,
)
from asyncdata.storage.file import File

_PAGE = 1000
_LOOKS = 64
_PIECE = 1 << 20
_MOST_AT_ONCE = 5 << 20
"""A range up to this size comes in one piece, which saves a copy and most hand-overs between threads."""
_SLOW, _SLOW_FOR = 2.0, 60.0
"""After such a range took so many seconds, progress is shown piece by piece for so long."""
_ODD_KEY = "a key has an empty, '.' or '..' part or a control character"
_PLAIN = re.compile(r"[A-Za-z0-9_=./-]*")

_SPELLINGS = {
    "username": "key",
    "password": "secret",
    "client_kwargs.aws_access_key_id": "key",
    "client_kwargs.aws_secret_access_key": "secret",
    "client_kwargs.aws_session_token": "token",
    "client_kwargs.endpoint_url": "endpoint_url",
    "client_kwargs.region_name": "region",
    "config_kwargs.region_name": "region",
}
_HONOURED = {"anon", "key", "secret", "token", "endpoint_url", "profile", "requester_pays", *_SPELLINGS}
_WITHOUT_EFFECT = {
    "asynchronous",
    "cache_regions",
    "config_kwargs.max_pool_connections",
    "config_kwargs.retries",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "listings_expiry_time",
    "max_concurrency",
    "skip_instance_cache",
    "use_listings_cache",
}
_SWITCHES = ("use_fips_endpoint", "use_dualstack_endpoint", "ignore_configured_endpoint_urls")


class ObstoreS3(Backend):
    """No local variable may refer to `_store`, or an error's traceback would keep its connections open."""

    gets_whole = True

    def __init__(self, origin: str, access: Access) -> None:
        super().__init__(origin, access)
        self._bucket = origin.partition("://")[2]
        if self._bucket.endswith("--x-s3") or not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII):
            raise Fault(FaultKind.UNSUPPORTED, "it is not an ordinary bucket")
        self._settings = S3Settings(access.options)
        self._locate()
        self._config: dict[str, Any] = {}
        self._slow_until = 0.0
        self.renew()

    def _locate(self) -> None:
        """The region that is set is taken on trust, which saves a request."""

    async def aclose(self) -> None:
        self.__dict__.pop("_store", None)  # Its connections close when the last reference goes.

    def endpoint(self) -> str:
        return self._settings.address()

    async def scan(self, query: Query, after: str) -> AsyncGenerator[list[FileInfo], None]:
        await self.refresh()
        folder = self.key(query.folder)
        if folder.startswith("/") or folder.endswith("//"):
            raise Fault(FaultKind.UNSUPPORTED, _ODD_KEY)
        if query.depth == 1 and not (query.stem or after):
            # obstore can leave out subfolders or give pages, not both. The first page tells which matters.
            first: Any = await anext(aiter(obstore.list(self._store, folder or None, chunk_size=_PAGE)), [])
            whole, folders = len(first) < _PAGE, []
            if not whole and any("/" in meta["path"][len(folder) :] for meta in first):
                level = await obstore.list_with_delimiter_async(self._store, folder or None)
                first, whole = level["objects"], True
                folders = [folder_entry(f"{self.origin}/{prefix}") for prefix in level["common_prefixes"]]
            yield list(merge(await self._files(first), folders))
            if whole:
                return
            after = f"{self.origin}/{first[-1]['path']}"
        # obstore lists whole folders only, so begin just before the stem and stop after it.
        start = folder + query.stem
        offset = _plain(self.key(after) or (start[:-1] if query.stem else ""))
        async for page in obstore.list(self._store, folder or None, offset=offset or None, chunk_size=_PAGE):
            yield await self._files(page)
            if page and page[-1]["path"][: len(start)] > start:
                return

    async def stat(self, url: str) -> FileInfo:
        await self.refresh()
        return self._entry(await obstore.head_async(self._store, self.key(url)))

    async def get(self, file: File) -> bytes:
        await self.refresh()
        options: Any = {"if_match": file.version} if file.version else None
        reply = await obstore.get_async(self._store, self._path(file.url), options=options)
        if file.version:  # obstore builds `meta` anew at each look.
            check_version(file, reply.meta["e_tag"])
        return (await reply.bytes_async()).to_bytes()

    @asynccontextmanager
    async def open(self, file: File, start: int, stop: int | None, wary: bool) -> AsyncGenerator[Reply, None]:
        options: Any = {"if_match": file.version} if file.version else {}
        await self.refresh()
        path, reply = self._path(file.url), None
        if start or stop is not None:
            span = {"offset": start} if stop is None else (start, stop)
            try:
                reply = await obstore.get_async(self._store, path, options=options | {"range": span})
            except exceptions.BaseError as error:
                if "non-partial response" not in str(error):  # The server ignores ranges.
                    raise
        whole = reply is None
        if reply is None:
            reply = await obstore.get_async(self._store, path, options=options)
        meta = reply.meta
        small = not whole and stop is not None and stop - start <= _MOST_AT_ONCE
        if small and not wary and time.monotonic() >= self._slow_until:
            async with aclosing(self._at_once(reply)) as pieces:
                yield Reply(meta["size"], meta["e_tag"], pieces)
            return
        sent = Reply(meta["size"], meta["e_tag"], reply.stream(min_chunk_size=1 if wary else _PIECE))
        yield ranged(sent, None, start, stop) if whole else sent

    async def _at_once(self, reply: Any) -> AsyncGenerator[Any, None]:
        began = time.monotonic()
        data = await reply.bytes_async()
        if (now := time.monotonic()) - began > _SLOW:
            self._slow_until = now + _SLOW_FOR
        yield data

    def diagnose(self, error: Exception) -> Fault:
        text = str(error)
        odd = re.search("Could not parse path|invalid path", text, re.IGNORECASE)
        if odd or isinstance(error, exceptions.InvalidPathError):
            return Fault(FaultKind.UNSUPPORTED, _ODD_KEY)
        if "BareRedirect" in text or "AuthorizationHeaderMalformed" in text:
            return Fault(FaultKind.ELSEWHERE)
        if status := re.search(r"status(?: code)?: (\d{3})", text):
            code = re.search(r"<Code>(\w+)</Code>", text)
            return from_status(int(status[1]), code[1] if code else "")
        if not isinstance(error, exceptions.GenericError):
            return from_builtin(error)
        if re.search(r"kind: Connect\b|\bConnect,", text):
            return Fault(FaultKind.UNREACHABLE, f"no connection to {self._settings.endpoint or 'Amazon S3'}")
        if "invalid list response" in text:
            return Fault(FaultKind.PASSING, GARBLED)
        if re.search("TimedOut|kind: Timeout", text):
            return from_builtin(TimeoutError())
        return Fault(
            FaultKind.PASSING if re.search("HttpError|reqwest", text) else FaultKind.REFUSED, describe(error)
        )

    def _path(self, url: str) -> str:
        key = url[len(self.origin) + 1 :]
        # obstore would strip a slash at either end, and read another object.
        if not key or key[0] == "/" or key[-1] == "/":
            raise Fault(FaultKind.UNSUPPORTED, _ODD_KEY)
        return key

    def _entry(self, meta: Any) -> FileInfo:
        return FileInfo(
            f"{self.origin}/{meta['path']}", meta["size"], meta["e_tag"], meta["last_modified"].timestamp()
        )

    async def _files(self, page: Any) -> list[FileInfo]:
        """A page without its folder markers. obstore shows the marker "d/" as an empty file "d"."""
        entries = [self._entry(meta) for meta in page]
        empty, markers = [entry for entry in entries if not entry.size], set[FileInfo]()
        for start in range(0, len(empty), _LOOKS):
            some = empty[start : start + _LOOKS]
            looks = await asyncio.gather(*(self.stat(entry.url) for entry in some), return_exceptions=True)
            for entry, look in zip(some, looks, strict=True):
                if isinstance(look, exceptions.PermissionDeniedError):  # How some policies say "no such key".
                    raise Fault(FaultKind.UNSUPPORTED, "a folder marker cannot be told from an empty file")
                if isinstance(look, FileNotFoundError) or (isinstance(look, FileInfo) and look.size):
                    markers.add(entry)
                elif isinstance(look, BaseException):
                    raise look
        return [entry for entry in entries if entry not in markers] if markers else entries

    def renew(self) -> None:
        """Renewing here, not in a callback, keeps obstore's threads from ever waiting for Python code."""
        config: Any = self._settings.config()
        if config != self._config:
            client: Any = {
                "allow_http": True,
                "connect_timeout": timedelta(seconds=self.access.connect_timeout),
                "read_timeout": timedelta(seconds=self.access.transfer.stall_timeout),
                "timeout": timedelta(days=365),  # It would include the time that a body waits for its reader.
            }
            if self._settings.certificates:
                client["root_certificate"] = self._settings.certificates
            self._store = S3Store(
                self._bucket, config=config, client_options=client, retry_config={"max_retries": 0}
            )
            self._config = config


class LocatedS3(ObstoreS3):
    """For a bucket that turned out to be in another region, which obstore does not find by itself."""

    def _locate(self) -> None:
        self._settings.locate(self._bucket, self.access.connect_timeout)


def _plain(key: str) -> str:
    """The start of `key` that obstore passes on unchanged as an offset."""
    match = _PLAIN.match(key)
    return match[0].rstrip("/.") if match else ""


class S3Settings:
    """Where a bucket is and who asks: s3fs's options and AWS's settings, translated for obstore.

    Raises `UNSUPPORTED` for a setting that only s3fs would honour. Every call may block.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        given = _flatten({**_fsspec_defaults(), **options})
        self.endpoint = given.get("endpoint_url") or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        self.region = given.get("region") or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
        self._payer = bool(given.get("requester_pays"))
        _check_aws_settings(self.endpoint is not None)
        bundle, plain = _variable("AWS_CA_BUNDLE"), (self.endpoint or "").startswith("http://")
        self.certificates = Path(bundle).read_bytes() if bundle and not plain else None
        self._keys: Callable[[], tuple[str, str, str | None]] | None = None
        if given.get("anon"):
            return
        keys = given.get("key"), given.get("secret"), given.get("token")
        if not any(keys) and "profile" not in given:
            keys = (
                _variable("AWS_ACCESS_KEY_ID"),
                _variable("AWS_SECRET_ACCESS_KEY"),
                _variable("AWS_SESSION_TOKEN"),
            )
        key, secret, token = keys
        if key and secret:
            self._keys = lambda: (key, secret, token)
        elif key or secret:
            raise Fault(FaultKind.DENIED, "an access key needs both its id and its secret")
        else:
            self._ask_botocore(given.get("profile"))

    def address(self) -> str:
        """Where requests go. Told of no endpoint, obstore looks at a variable of its own."""
        amazon = f"https://s3.{self.region or 'us-east-1'}.amazonaws.com"
        return (self.endpoint or _variable("AWS_ENDPOINT") or amazon).rstrip("/")

    def config(self) -> dict[str, Any]:
        """The store's configuration, with credentials that hold for at least ten minutes."""
        config: dict[str, Any] = {"region": self.region or "us-east-1", "request_payer": self._payer}
        if self.endpoint:
            # obstore reads both from the environment, and the second wins.
            config["endpoint"] = config["aws_endpoint_url_s3"] = self.endpoint.rstrip("/")
        if self._keys is None:
            return {**config, "skip_signature": True}
        try:
            key, secret, token = self._keys()
        except Exception as error:  # The service that renews credentials has its bad moments too.
            raise Fault(
                FaultKind.UNREACHABLE, f"credentials could not be renewed: {describe(error)}"
            ) from None
        # obstore would panic at such a character.
        if not all(part.isascii() and part.isprintable() for part in (key, token or "")):
            raise Fault(
                FaultKind.DENIED, "the access key or token holds a line break or another stray character"
            )
        if token:
            config["session_token"] = token
        elif "AWS_SESSION_TOKEN" in os.environ:  # obstore would send it along with keys that it is not for.
            raise Fault(
                FaultKind.UNSUPPORTED, "AWS_SESSION_TOKEN is set, but does not belong to the keys in use"
            )
        return {**config, "access_key_id": key, "secret_access_key": secret}

    def locate(self, bucket: str, timeout: float) -> None:
        """Ask for the bucket's region. S3 tells anyone, even in a refusal."""
        import urllib.error
        import urllib.request

        url = f"{(self.endpoint or 'https://s3.amazonaws.com').rstrip('/')}/{bucket}"
        try:
            reply = urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=timeout)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        except OSError as error:
            raise Fault(FaultKind.UNREACHABLE, describe(error)) from None
        with reply:
            self.region = reply.headers.get("x-amz-bucket-region") or self.region

    def _ask_botocore(self, profile: str | None) -> None:
        from botocore.session import Session

        session = Session(profile=profile)
        if (credentials := session.get_credentials()) is None:
            raise Fault(FaultKind.DENIED, NO_CREDENTIALS)
        self.region = self.region or session.get_config_variable("region")
        self._keys = lambda: credentials.get_frozen_credentials()[:3]


def _flatten(options: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in options.items():
        if name in ("client_kwargs", "config_kwargs", "s3_additional_kwargs") and isinstance(value, Mapping):
            flat.update({f"{name}.{inner}": part for inner, part in value.items()})
        elif (name, value) not in (("use_ssl", True), ("version_aware", False)):
            flat[name] = value
    flat = {name: value for name, value in flat.items() if value is not None}
    if others := sorted(flat.keys() - _HONOURED - _WITHOUT_EFFECT):
        raise Fault(FaultKind.UNSUPPORTED, f"storage_options has {', '.join(others)}")
    return {_SPELLINGS.get(name, name): value for name, value in flat.items()}


def _fsspec_defaults() -> Mapping[str, Any]:
    """What fsspec's own configuration says about S3. fsspec is imported only if it has any."""
    folder = os.path.expanduser(os.environ.get("FSSPEC_CONFIG_DIR", "~/.config/fsspec"))
    if not os.path.isdir(folder) and not any(name.startswith("FSSPEC_S3") for name in os.environ):
        return {}
    from fsspec.config import conf

    return dict(conf.get("s3", {}))


def _check_aws_settings(has_endpoint: bool) -> None:
    text, path = "", os.path.expanduser(_variable("AWS_CONFIG_FILE") or "~/.aws/config")
    with contextlib.suppress(OSError):
        text = Path(path).read_text(errors="replace")
    for name in (*_SWITCHES, "ca_bundle", "addressing_style", *(() if has_endpoint else ("endpoint_url",))):
        switched = name in _SWITCHES and os.environ.get(f"AWS_{name.upper()}", "").lower() == "true"
        if switched or name in text:
            raise Fault(FaultKind.UNSUPPORTED, f"the AWS configuration sets {name}")


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
