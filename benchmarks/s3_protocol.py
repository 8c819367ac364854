"""The part of S3's protocol that a reader needs: one listing call, and ranges of objects."""

import re
from datetime import UTC, datetime
from email.utils import formatdate
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


class Reply(NamedTuple):
    """A status and headers, then either `text` or the bytes `span` of `file`."""

    status: int
    headers: dict[str, str]
    text: bytes = b""
    file: Path | None = None
    span: range = range(0)


def answer(files: dict[str, Path], target: str, wanted_range: str | None, if_match: str | None) -> Reply:
    """Reply to a GET. Every bucket holds `files`, by flat keys, and no signature is checked."""
    url = urlsplit(target)
    key = unquote(url.path).removeprefix("/").partition("/")[2]
    if not key:
        return _listing(files, dict(parse_qsl(url.query)).get("prefix", ""))
    if key not in files:
        return _error(404, "NoSuchKey")
    file = files[key]
    stat = file.stat()
    if if_match and if_match.strip('"') != _etag(file).strip('"'):
        return _error(412, "PreconditionFailed")
    headers = {"ETag": _etag(file), "Last-Modified": formatdate(stat.st_mtime, usegmt=True)}
    span = range(stat.st_size)
    if not (bounds := re.fullmatch(r"bytes=(\d+)-(\d*)", wanted_range or "")):
        return Reply(200, headers, file=file, span=span)
    if not (span := span[int(bounds[1]) : int(bounds[2]) + 1 if bounds[2] else None]):
        return _error(416, "InvalidRange")
    headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{stat.st_size}"
    return Reply(206, headers, file=file, span=span)


def _listing(files: dict[str, Path], prefix: str) -> Reply:
    entries = [_entry(key, file) for key, file in sorted(files.items()) if key.startswith(prefix)]
    head = f"<KeyCount>{len(entries)}</KeyCount><IsTruncated>false</IsTruncated>"
    return _xml(200, f"<ListBucketResult>{head}{''.join(entries)}</ListBucketResult>")


def _entry(key: str, file: Path) -> str:
    stat = file.stat()
    modified = datetime.fromtimestamp(stat.st_mtime, UTC)
    return (
        f"<Contents><Key>{escape(key)}</Key><Size>{stat.st_size}</Size><ETag>{_etag(file)}</ETag>"
        f"<LastModified>{modified:%Y-%m-%dT%H:%M:%S}.000Z</LastModified></Contents>"
    )


def _etag(file: Path) -> str:
    return f'"{file.stat().st_mtime_ns:x}"'


def _error(status: int, code: str) -> Reply:
    return _xml(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")


def _xml(status: int, text: str) -> Reply:
    return Reply(status, {"Content-Type": "application/xml"}, text.encode())
