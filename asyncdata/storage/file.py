"""Files and their URLs. A local file's URL is its path."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from asyncdata.errors import brief, redact


@dataclass(slots=True, unsafe_hash=True, repr=False)  # Not frozen, which would triple the cost of making one.
class File:
    """A file as it was when it was listed.

    Attributes:
        url: Its URL, or its absolute path.
        name: Its path below the folder that the source's URLs have in common.
        size: Its length in bytes, if the store tells.
        version: The store's mark for these contents. Reading fails once the file has another.
    """

    url: str
    name: str = ""
    size: int | None = None
    version: str | None = None

    def __repr__(self) -> str:
        return f"File({redact(self.url)!r}, size={self.size})"


@dataclass(slots=True, unsafe_hash=True, repr=False)
class Blob:
    """The bytes of a file, and where they came from."""

    url: str
    data: bytes

    def __repr__(self) -> str:
        return f"Blob({redact(self.url)!r}, <{len(self.data):,} bytes>)"


def check_urls(urls: Any) -> tuple[str, ...]:
    """A source's `urls` argument as strings, without looking at any file."""
    if isinstance(urls, str | os.PathLike):
        urls = [urls]
    if isinstance(urls, Set):
        raise TypeError("urls must not be a set, whose order differs between processes. Pass sorted(urls).")
    if isinstance(urls, bytes | Mapping) or not isinstance(urls, Iterable):
        raise TypeError(f"urls must be a path, a URL or a list of them, not {brief(urls)}.")
    checked = tuple(os.fspath(url) if isinstance(url, os.PathLike) else url for url in urls)
    if not checked:
        raise ValueError("urls is an empty list.")
    for url in checked:
        if not isinstance(url, str):
            raise TypeError(f"Each of the urls must be a path or a URL, not {brief(url)}.")
        if not url or "\0" in url:
            raise ValueError(f"{brief(url)} is not a path or a URL.")
    return checked


def origin_of(url: str) -> str:
    """The scheme and the bucket or host, as in "s3://photos". It is empty for a path."""
    start = url.find("://")
    if start < 0 or url.find("/") < start:
        return ""
    end = url.find("/", start + 3)
    return url if end < 0 else url[:end]


def scheme_of(url: str) -> str:
    return origin_of(url).partition("://")[0].lower()


def is_local(url: str) -> bool:
    return scheme_of(url) in ("", "file", "local")


def absolute(url: str) -> str:
    """A local file's absolute path. Any other URL stays as it is."""
    if not is_local(url):
        return url
    path = os.path.expanduser(url.partition("://")[2] if origin_of(url) else url)
    # Shortening "link/.." by its spelling would lead to another folder than the system goes to.
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def as_folder(url: str) -> str:
    return url if url.endswith("/") else url + "/"


def folder_of(url: str) -> str:
    return url[: url.rfind("/") + 1]


def common_start(urls: Sequence[str]) -> str:
    return os.path.commonprefix(list(urls))  # noqa: RUF071  # A store's prefixes go by character.


def common_folder(urls: Sequence[str]) -> str:
    """The longest start that all of `urls` share, up to a slash."""
    return folder_of(common_start(urls))
