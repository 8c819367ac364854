"""The options with which a `File` was listed, which travel with it, but not into users' pickles."""

import contextlib
import pickle
import uuid
from collections.abc import Mapping
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from asyncdata.runtime.pickling import Confidential
from asyncdata.storage.transfer import Transfer

_known: dict[str, "OpenOptions"] = {}
"""By their tokens. A process has few, and all Files of a source share one."""


class OpenOptions(Confidential):
    """How a store is reached. Its `options` are None where a pickle has left them behind."""

    def __init__(self, options: dict[str, Any] | None, transfer: Transfer | None, token: str) -> None:
        self.options, self.transfer, self._token = options, transfer, token

    @classmethod
    def of(cls, options: Mapping[str, Any] | None, transfer: Transfer | None) -> "OpenOptions":
        given = dict(options or {})
        for known in list(_known.values()):
            if known.options == given and known.transfer == transfer:
                return known
        token = uuid.uuid4().hex
        return _known.setdefault(token, cls(given, transfer, token))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.options == {}:
            return OpenOptions.of, (None, self.transfer)
        return _arrived, (self._token, self.transfer, None)

    def in_full(self) -> tuple[Any, ...]:
        return _arrived, (self._token, self.transfer, self._pickled)

    @cached_property
    def _pickled(self) -> bytes | None:
        with contextlib.suppress(Exception):  # As for an SSLContext. The File may never be opened over there.
            return None if self.options is None else bytes(cloudpickle.dumps(self.options))
        return None


def _arrived(token: str, transfer: Transfer | None, pickled: bytes | None) -> OpenOptions:
    if pickled is not None and token not in _known:
        _known[token] = OpenOptions(pickle.loads(pickled), transfer, token)
    return _known.get(token) or OpenOptions(None, transfer, token)


ForkingPickler.register(OpenOptions, OpenOptions.in_full)  # For a DataLoader's workers, and users' own pools.
