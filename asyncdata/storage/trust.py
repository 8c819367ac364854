"""Where a URL that was found in the data may lead, and where credentials may follow it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from asyncdata.errors import Fatal, StorageError, redact
from asyncdata.storage.file import absolute, as_folder, origin_of, scheme_of
from asyncdata.storage.options import is_built_in, is_token_unclear, options_for, store_of

_PORTS = {"http": 80, "https": 443}
_PINS_ACCOUNT = ("account_name", "account_host", "connection_string", "anon")


class _Unbound(StorageError, Fatal):
    """Headers were given, but no host that they are for."""


@dataclass(frozen=True)
class Trust:
    """The places that the user named.

    Attributes:
        origins: Each scheme, host and port. A scheme alone, as "https://", stands for all of its hosts.
        folders: The local folders in which rows from anywhere may name files.
    """

    origins: frozenset[str] = frozenset()
    folders: tuple[str, ...] = ()

    @classmethod
    def of(cls, urls: Iterable[str], folders: Iterable[str]) -> "Trust":
        origins = frozenset(map(_normal, set(map(origin_of, urls)) - {""}))
        return cls(origins, tuple(as_folder(absolute(folder)) for folder in folders))

    def check_local(self, url: str) -> None:
        """Raise unless a row from a remote source may name this local file."""
        if not absolute(url).startswith(self.folders):
            raise StorageError(
                f"Cannot read {redact(url)}: it is a local file, and the row that names it may come from a "
                "remote source. To allow that, name the folder, as in fetch(trust='/data/images')."
            )

    def options(self, url: str, given: Mapping[str, Any], remote: bool) -> Mapping[str, Any]:
        """The options with which a row may reach the origin of `url`, or an error if it may not at all."""
        origin, store = _normal(origin_of(url)), store_of(url)
        if origin in self.origins or f"{scheme_of(url)}://" in self.origins:
            return given
        named = any(store_of(each) == store for each in self.origins)
        if store == "https":
            return _without_headers(url, given, named)
        if not is_built_in(store):
            # It may be a way to local files, as zip:// and chained URLs are, or log in to any host.
            if remote or options_for(url, given):
                raise _refusal(url, "only the data names this filesystem")
        elif store == "az" and "@" in origin_of(url):
            if not any(map(options_for(url, given).get, _PINS_ACCOUNT)):
                raise _refusal(url, "only the data names this account, which would be sent your credentials")
        elif not named and is_token_unclear(store, given):
            raise _refusal(url, "only the data names this store, and the token may be meant for another")
        return given


def named_by_rows(origins: set[str]) -> set[str]:
    """Those among the origins in a list of rows that count as named by the user.

    The list may be a manifest that was loaded whole, so of several hosts of one kind, none is named.
    """
    hosts = {origin for origin in origins if _picks_host(origin)}
    counts = Counter(store for store, _ in {(store_of(host), _normal(host)) for host in hosts})
    return origins - {host for host in hosts if counts[store_of(host)] > 1}


def _picks_host(origin: str) -> bool:
    """Whether it chooses who is sent credentials. A bucket is reached at the user's own endpoint."""
    store = store_of(origin)
    return store == "https" or not is_built_in(store) or (store == "az" and "@" in origin)


def _without_headers(url: str, given: Mapping[str, Any], any_named: bool) -> Mapping[str, Any]:
    own = options_for(url, given)
    own = {**own.pop("client_kwargs", {}), **own}
    if not own.pop("headers", None):
        return given
    if not any_named:
        raise _Unbound(
            "fetch was given headers, but not the hosts that they are for, and sends them to none that only "
            f"the data names. Name them: fetch(trust={_shown(url)!r}), if that one is yours."
        )
    return own


def withheld(url: str) -> str:
    """What to add to the error of a request that went without the user's headers."""
    return f"The headers were not sent, as only the data names this host. fetch(trust={_shown(url)!r}) would."


def _refusal(url: str, reason: str) -> StorageError:
    return StorageError(f"Cannot read {redact(url)}: {reason}. To allow it: fetch(trust={_shown(url)!r}).")


def _shown(url: str) -> str:
    return origin_of(redact(url)).removesuffix("?...")


@lru_cache(maxsize=4096)
def _normal(origin: str) -> str:
    """One spelling for each scheme, host and port. A chained or malformed origin equals only itself."""
    with suppress(ValueError):
        parts = urlsplit(origin)
        if parts.hostname and ("::" not in origin or parts.scheme in _PORTS):
            port = _PORTS.get(parts.scheme) if parts.port is None else parts.port
            return f"{parts.scheme}://{parts.hostname}:{port or ''}"
    return origin
