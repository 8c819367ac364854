"""Which back end serves which URL."""

import asyncio
import importlib
import logging

from asyncdata.core.errors import redact
from asyncdata.storage.backends.base import Access, Backend
from asyncdata.storage.faults import Fault, Kind
from asyncdata.storage.urls import is_local, origin_of, scheme_of

_OBSTORE = "s3_obstore.ObstoreS3"
_BY_SCHEME = {"s3": "s3_fsspec.FsspecS3", "s3a": "s3_fsspec.FsspecS3", "gs": "gcs.Gcs", "gcs": "gcs.Gcs"}

log = logging.getLogger("asyncdata")


class Backends:
    """The back end for each bucket or host, made at the first request.

    Attributes:
        ready: Those that have been made, by origin.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        self.ready: dict[str, Backend] = {}
        self._made: list[Backend] = []
        self._beyond_obstore: set[str] = set()
        self._making = asyncio.Lock()

    async def connect(self, url: str) -> Backend:
        origin = origin_of(url)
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
        if fault.kind is not Kind.UNSUPPORTED or self._access.transfer.engine != "auto":
            return backend is not None and backend.recover(fault)
        origin = origin_of(url)
        if origin not in self._beyond_obstore:
            log.info("Using s3fs for %s, because %s.", redact(origin), fault.detail)
            self._beyond_obstore.add(origin)
            self.ready.pop(origin, None)
        return True

    async def aclose(self) -> None:
        made, self._made = self._made, []
        self.ready.clear()
        await asyncio.gather(*(backend.aclose() for backend in made))

    def _choose(self, origin: str) -> str:
        if is_local(origin):
            return "local.Local"
        scheme, wanted = scheme_of(origin), self._access.transfer.engine != "fsspec"
        if scheme in ("s3", "s3a") and wanted and origin not in self._beyond_obstore:
            return _OBSTORE
        return _BY_SCHEME.get(scheme, "any_fsspec.AnyFsspec")

    def _make(self, name: str, origin: str) -> Backend:
        module, _, attribute = name.partition(".")
        kind: type[Backend] = getattr(importlib.import_module(f"{__package__}.{module}"), attribute)
        return kind(origin, self._access)
