"""Files and their URLs. A local file's URL is its path."""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from asyncdata.errors import QUERY, brief, is_web, redact, without_password

if TYPE_CHECKING:
    from asyncdata.storage.open_options import OpenOptions
    from asyncdata.storage.transfer import Transfer

_SIGNING = re.compile(
    r"x-(?:amz|goog|oss)-.*|.*(?:signature|token|secret|passw(?:or)?d|credential|accesskeyid|accessid)s?"
    r"|expires|policy|key-pair-id|keyname|auth|authorization|hmac|jwt|pass|pwd?"
    r"|sig|s[eprstv]|s[ip]p|spr|srt|si|ses|sdd|sk(?:oid|tid|[tesv])",  # Azure's.
    re.IGNORECASE,
)
"""The parameters that say who may read a file and until when, and not which file it is."""
_HIDDEN_QUERY = re.compile(r"\.\.\.[0-9a-f]{16}")


class _Openable:
    """The options are no field, so that nothing which compares, prints or stores fields sees credentials."""

    __slots__ = ("_open_options",)
    _open_options: "OpenOptions"


@dataclass(slots=True, unsafe_hash=True, repr=False)  # Not frozen, which would triple the cost of making one.
class File(_Openable):
    """A file as it was when it was listed.

    Attributes:
        url: Its URL, or its absolute path. `files` leaves out a password or signature, but `fetch` uses it.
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

    def open(
        self, *, storage_options: Mapping[str, Any] | None = None, transfer: "Transfer | None" = None
    ) -> io.BufferedReader:
        """A seekable binary file that downloads only the ranges that are read, all of one version. It blocks.

        Args:
            storage_options: As in fsspec. By default, those that it was listed with.
            transfer: How bytes are moved, with the same default.
        """
        from asyncdata.storage.opening import open_file  # It builds on this module.

        return open_file(self, getattr(self, "_open_options", None), storage_options, transfer)


@dataclass(slots=True, unsafe_hash=True, repr=False)
class Blob:
    """The bytes of a file, and its URL without a password or signature."""

    url: str
    data: bytes

    def __repr__(self) -> str:
        return f"Blob({redact(self.url)!r}, <{len(self.data):,} bytes>)"


def public_url(url: str) -> str:
    """`url` as samples may carry it: without a password or signature, and the same when signed anew.

    What else a query holds may name the file or be a secret, so a digest stands for it.
    """
    if ("?" not in url and "@" not in url and "#" not in url) or is_local(url):
        return url
    url, web = without_password(url), is_web(url)
    address, *rest = url.partition("#")[0].split("?", 1) if web else QUERY.split(url, 1)
    parameters = rest[0].split("&") if rest else []
    naming = [each for each in parameters if each and not _SIGNING.fullmatch(each.partition("=")[0])]
    if not web and naming == parameters:  # In a bucket, that is part of a name.
        return url
    if not (query := "&".join(naming)):
        return address
    if not _HIDDEN_QUERY.fullmatch(query):
        query = "..." + hashlib.blake2b(query.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    return f"{address}?{query}"


class SavedVersion(str):
    """A version that comes from a manifest. Wherever its file is read, an error can then say so."""

    manifest: str


def saved_version(version: str, manifest: str) -> SavedVersion:
    saved = SavedVersion(version)
    saved.manifest = manifest
    return saved


class _MaskedUrl(str):
    """The public form of a URL or name. It remembers the whole, so that `fetch` works on any copy of it."""

    whole: str


def masked(file: File) -> File:
    """`file` as users get it: whatever prints or writes its URL or name shows no secret."""
    if (public := public_url(file.url)) == file.url:
        return file
    folder = public_url(file.url.removesuffix(file.name))
    url, name = (
        _MaskedUrl(public),
        _MaskedUrl(public.removeprefix(folder if folder.endswith("/") else folder_of(public))),
    )
    url.whole, name.whole = file.url, file.name
    return replace(file, url=url, name=name)


def handed_out(files: Iterable[File], opening: "OpenOptions") -> list[File]:
    """Files that nothing else holds, made fit for samples: `masked`, and opened with `opening`."""
    given = list(map(masked, files))
    if opening.options or opening.transfer:
        for file in given:
            file._open_options = opening  # type: ignore[misc]  # The slot is its base's.
    return given


def unmasked(value: Any) -> Any:
    """The whole of a URL or name that `masked` has shortened. Anything else stays as it is."""
    return value.whole if type(value) is _MaskedUrl else value


def unsigned(url: str) -> str:
    """`url` without its user, and on the web its query. States keep digests of it: never change it."""
    if is_web(url):
        address, mark, _ = re.sub(r"(?<=://)[^/]*@", "", url, count=1).partition("?")
        url = address + "?..." * bool(mark)
    url = re.sub(r"(?<=://)[^/\s]*@", "", url)
    return re.sub(r"(?i)(\bhttps?://[^\s?'\"]*)\?[^\s'\"]*", r"\1?...", url)


def check_urls(urls: Any) -> tuple[str, ...]:
    """A source's `urls` argument as strings, without looking at any file."""
    if isinstance(urls, str | os.PathLike):
        urls = [urls]
    if isinstance(urls, Set):
        raise TypeError("urls must not be a set, whose order differs between processes. Pass sorted(urls).")
    if isinstance(urls, bytes | Mapping) or not isinstance(urls, Iterable):
        raise TypeError(f"urls must be a path, a URL or a list of them, not {brief(urls)}.")
    checked = tuple(os.fspath(url) if isinstance(url, os.PathLike) else unmasked(url) for url in urls)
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
