"""The part of S3's protocol that a reader needs: listings in pages, and ranges of objects."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple, Protocol
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

PAGE = 1000

_RANGE = re.compile(r"\r\nrange: *bytes=(?:(\d+)-(\d*)|-(\d+))")
_IF_MATCH = re.compile(r'\r\nif-match: *"?([^"\r]*)')
_LAST = "\U0010ffff"


class Object(NamedTuple):
    """`content` is the path of a file, or the bytes themselves. `etag` is in lower case, without quotes."""

    size: int
    etag: str
    content: str | bytes


class Bucket(Protocol):
    @property
    def keys(self) -> Sequence[str]:
        """Sorted."""

    def find(self, key: str) -> Object | None: ...


class Reply(NamedTuple):
    """The bytes `head`, and then the part `span` of `content`."""

    head: bytes
    content: str | bytes = b""
    span: range = range(0)


def answer(bucket: Bucket, request: str) -> Reply:
    """Reply to the head of a request. Every bucket's name means `bucket`, and no signature is checked."""
    method, target, headers = request.split(" ", 2)
    path, _, query = target.partition("?")
    key = unquote(path)[1:].partition("/")[2]
    if method not in ("GET", "HEAD"):
        reply = _error(405, "MethodNotAllowed")
    elif key:
        reply = _object(bucket.find(key), headers.lower())
    else:
        reply = _xml(200, _listing(bucket, dict(parse_qsl(query))))
    return Reply(b"".join(reply.head.partition(b"\r\n\r\n")[:2])) if method == "HEAD" else reply


def _object(found: Object | None, headers: str) -> Reply:
    if found is None:
        return _error(404, "NoSuchKey")
    if (wanted := _IF_MATCH.search(headers)) and wanted[1] != found.etag:
        return _error(412, "PreconditionFailed")
    status, span = 200, range(found.size)
    lines = f'ETag: "{found.etag}"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n'
    if bounds := _RANGE.search(headers):
        first, last, tail = bounds.groups()
        if tail:
            span = span[max(0, found.size - int(tail)) :]
        else:
            span = span[int(first) : int(last) + 1 if last else None]
        if not span:
            return _error(416, "InvalidRange")
        status, lines = 206, f"{lines}Content-Range: bytes {span[0]}-{span[-1]}/{found.size}\r\n"
    return Reply(_head(status, len(span), lines), found.content, span)


def _listing(bucket: Bucket, query: dict[str, str]) -> str:
    keys, prefix, delimiter = bucket.keys, query.get("prefix", ""), query.get("delimiter")
    if "continuation-token" in query:
        at = int(query["continuation-token"])
    else:
        at = max(bisect_left(keys, prefix), bisect_right(keys, query.get("start-after", "")))
    end, room = bisect_left(keys, prefix + _LAST), min(PAGE, int(query.get("max-keys", PAGE)))
    objects, folders = [], []
    while at < end and len(objects) + len(folders) < room:
        key = keys[at]
        if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
            folder = key[: cut + len(delimiter)]
            folders.append(f"<CommonPrefixes><Prefix>{escape(folder)}</Prefix></CommonPrefixes>")
            at = bisect_left(keys, folder + _LAST)
        else:
            size, etag, _ = bucket.find(key)
            objects.append(
                f'<Contents><Key>{escape(key)}</Key><Size>{size}</Size><ETag>"{etag}"</ETag>'
                "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
            )
            at += 1
    head = f"<KeyCount>{len(objects) + len(folders)}</KeyCount>"
    if at < end:
        head += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{at}</NextContinuationToken>"
    else:
        head += "<IsTruncated>false</IsTruncated>"
    return f"<ListBucketResult>{head}{''.join(objects + folders)}</ListBucketResult>"


def _error(status: int, code: str) -> Reply:
    return _xml(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")


def _xml(status: int, text: str) -> Reply:
    body = text.encode()
    return Reply(_head(status, len(body), "Content-Type: application/xml\r\n") + body)


def _head(status: int, length: int, lines: str) -> bytes:
    return f"HTTP/1.1 {status} \r\n{lines}Content-Length: {length}\r\n\r\n".encode()
