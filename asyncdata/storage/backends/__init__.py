"""One module to a store, each imported when it is first needed, and which of them serves a URL."""

import asyncio
import importlib
import logging
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import replace

from asyncdata.errors import redact
from asyncdata.runtime.garbage import long_lived
from asyncdata.storage.backends.base import NO_CREDENTIALS, Access, Backend, Fault, FaultKind
from asyncdata.storage.file import is_local, origin_of, scheme_of
from asyncdata.storage.options import options_for

_OBSTORE, _LOCATED, _S3FS = "s3.ObstoreS3", "s3.LocatedS3", "s3_fsspec.FsspecS3"
_BY_SCHEME = {"s3": _OBSTORE, "s3a": _OBSTORE, "gs": "gcs.Gcs", "gcs": "gcs.Gcs", "hf": "hub.Hub"}
_BY_SCHEME |= dict.fromkeys(("az", "abfs", "abfss"), "azure.Azure")
_WEB, _ANY = "http://", "any_fsspec.AnyFsspec"
_BY_ORIGIN = {_WEB: "http.Http", "hf://buckets": _ANY}
RELOAD_SECONDS = 60.0
"""Credentials that are refused as expired this soon after they were loaded again will not get better."""

log = logging.getLogger("asyncdata")

_forked_from_obstore = False


def _note_fork() -> None:
    """A fork does not copy the threads of obstore's runtime, so a request would wait for ever."""
    global _forked_from_obstore
    _forked_from_obstore = "obstore" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class BackendPool:
    """The back end for each bucket or host, made at the first request.

    Attributes:
        ready: Those that have been made, by origin.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        self.ready: dict[str, Backend] = {}
        self._made: list[Backend] = []
        self._chosen: dict[str, str] = {}
        self._reloaded: dict[str, float] = {}
        self._making = asyncio.Lock()

    async def connect(self, url: str) -> Backend:
        origin = _served_as(url)
        if origin not in self.ready:
            async with self._making:
                if origin not in self.ready:
                    name = self._choose(origin)
                    async with asyncio.timeout(max(60, self._access.transfer.stall_timeout)):
                        backend = await self._access.threads.run(self._make, name, origin)
                        self._made.append(backend)
                        await backend.start()
                    self.ready[origin] = backend
        return self.ready[origin]

    def adapt(self, url: str, backend: Backend | None, fault: Fault) -> bool:
        """Whether a request that met `fault` will be made in another way next time."""
        # When an instance's metadata service fails, botocore says only that it found no credentials.
        if fault.kind is FaultKind.EXPIRED or fault.detail == NO_CREDENTIALS:
            return self._reload(_served_as(url), backend)
        if fault.kind not in (FaultKind.UNSUPPORTED, FaultKind.ELSEWHERE):
            return False
        origin = origin_of(url)
        chosen = self._choose(origin)
        if chosen == _S3FS or (backend is not None and backend is not self.ready.get(origin)):
            return True  # Another request has met the same fault, and acted on it.
        if fault.kind is FaultKind.ELSEWHERE and chosen == _OBSTORE:
            self._chosen[origin] = _LOCATED
        elif self._access.transfer.engine == "auto":
            log.info("Using s3fs for %s, because %s.", redact(origin), fault.detail or fault.kind.value)
            self._chosen[origin] = _S3FS
        else:
            return False
        self.ready.pop(origin, None)
        return True

    async def aclose(self) -> None:
        made, self._made = self._made, []
        self.ready.clear()
        await asyncio.gather(*(backend.aclose() for backend in made))

    def _reload(self, origin: str, backend: Backend | None) -> bool:
        """A new back end looks for credentials afresh, and so finds those that another tool has renewed."""
        if backend is not None and backend is not self.ready.get(origin):
            return True
        if origin in self._reloaded and time.monotonic() < self._reloaded[origin] + RELOAD_SECONDS:
            return False
        self._reloaded[origin] = time.monotonic()
        self.ready.pop(origin, None)
        return True

    def _choose(self, origin: str) -> str:
        if is_local(origin):
            return "local.Local"
        name = self._chosen.get(origin) or _BY_ORIGIN.get(origin) or _BY_SCHEME.get(scheme_of(origin), _ANY)
        return _S3FS if name == _OBSTORE and self._access.transfer.engine == "fsspec" else name

    def _make(self, name: str, origin: str) -> Backend:
        if _forked_from_obstore and name in (_OBSTORE, _LOCATED):
            raise Fault(FaultKind.UNSUPPORTED, "this process was forked from one that had loaded obstore")
        module, _, attribute = name.partition(".")
        path = f"{__package__}.{module}"
        with nullcontext() if path in sys.modules else long_lived():
            kind: type[Backend] = getattr(importlib.import_module(path), attribute)
            return kind(origin, replace(self._access, options=options_for(origin, self._access.options)))


def _served_as(url: str) -> str:
    """The origin of `url`. All web servers count as one, since a list of URLs may name millions."""
    origin = origin_of(url)
    return _WEB if origin.lower().startswith(("http://", "https://")) else origin
