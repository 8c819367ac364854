"""A web server with bad habits, which also plays the Hugging Face Hub and GCS's decompression.

/web/HABITS/SITE/NAME serves a file. HABITS are joined by "+"; see `_file`.
"""

import gzip
import hashlib
import json
import re
from functools import lru_cache
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_not_a_real_token"
_PAGE = 5


@lru_cache(maxsize=4)
def _hashes(data):
    """git's hash of a file, and the one that large files go by."""
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest(), hashlib.sha256(data).hexdigest()


def _is_large(data):
    return len(data) > 1000


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    files, blobs, seen = {}, {}, {}

    def log_message(self, *arguments):
        pass

    def do_PUT(self):
        site, name = self.path[1:].split("/", 1)
        data = self.rfile.read(int(self.headers["Content-Length"]))
        self.files.setdefault(site, {})[unquote(name)] = data
        self._reply(200)

    def do_DELETE(self):
        site, name = self.path[1:].split("/", 1)
        del self.files[site][unquote(name)]
        self._reply(200)

    def do_POST(self):
        self._json(self.seen.pop(self.path[1:], []))

    def do_GET(self):
        _, _, path, query, _ = urlsplit(self.path)
        if not (found := re.search(r"test-\w{12}", path)):
            return self._reply(404)
        site, query = found[0], {name: values[0] for name, values in parse_qs(query).items()}
        files, seen = self.files.get(site, {}), self.seen.setdefault(site, [])
        seen.append({"path": self.path, **{name.lower(): value for name, value in self.headers.items()}})
        name = unquote(path[found.end() + 1 :])
        if path.startswith("/web/"):
            self._file(files.get(name), path.split("/")[2].split("+"), query, len(seen))
        elif path.startswith("/blobs/"):
            self._file(self.blobs[name], [], query, len(seen))
        elif "/storage/v1/" in path:
            self._gcs(files[name[2:]], name[2:], query)
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._reply(401, {"X-Error-Code": "RepoNotFound"})
        else:
            self._hub(site, files, path[found.end() + 1 :], query)

    def _file(self, data, habits, query, count):
        if "to" in query:
            return self._reply(302, {"Location": self.path if query["to"] == "itself" else query["to"]})
        if data is None or "denied" in habits:
            return self._reply(404 if data is None else 403)
        if "flaky" in habits and count % 3 == 1:
            return self._reply(503)
        status, headers = 200, {} if "unversioned" in habits else {"ETag": f'"cdn-{_hashes(data)[0]}"'}
        if "gzip" in habits:
            headers["Content-Encoding"] = "gzip"
        if (span := self.headers["Range"]) and "unranged" not in habits:
            first, last = span.removeprefix("bytes=").split("-")
            start, stop = int(first), min(int(last or len(data)) + 1, len(data))
            if start >= len(data):
                return self._reply(416, {"Content-Range": f"bytes */{len(data)}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            status, data = 206, data[start:stop]
        cut = "flaky" in habits and count % 3 == 2
        self._reply(status, headers, data, chunked="unsized" in habits, cut=cut)

    def _gcs(self, data, name, query):
        """Every object is labelled as gzip."""
        headers = {"X-Goog-Generation": "1"}
        if query.get("alt") != "media":
            self._json({"name": name, "size": str(len(data)), "generation": "1", "contentEncoding": "gzip"})
        elif "gzip" in self.headers.get("Accept-Encoding", ""):
            self._reply(200, {**headers, "Content-Encoding": "gzip"}, data)
        else:
            self._reply(200, headers, gzip.decompress(data), chunked=True)

    def _hub(self, site, files, rest, query):
        action, revision, name = map(unquote, (rest + "//").split("/", 2))
        name = name.rstrip("/")
        if action and revision not in ("main", "refs/convert/parquet"):
            self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif action == "tree":
            self._tree(files, name and name + "/", query)
        elif not action:
            self._json({"id": f"lab/{site}"})
        elif (data := files.get(name)) is None:
            self._reply(404, {"X-Error-Code": "EntryNotFound"})
        else:
            host = f"http://localhost:{self.server.server_address[1]}" if _is_large(data) else ""
            tag = _hashes(data)[_is_large(data)]
            self.blobs[tag] = data  # As on the hub, a redirect leads to contents that never change.
            self._reply(302, {"Location": f"{host}/blobs/{site}/{tag}", "X-Linked-Etag": f'"{tag}"'})

    def _tree(self, files, folder, query):
        rows = {}
        for name, data in sorted(item for item in files.items() if item[0].startswith(folder)):
            child, slash, _ = name[len(folder) :].partition("/")
            if slash:
                rows[child] = {"type": "directory", "path": folder + child, "size": 0, "oid": "0"}
            if not slash or query.get("recursive") == "true":
                small, large = _hashes(data)
                rows[f"/{name}"] = row = {"type": "file", "path": name, "size": len(data), "oid": small}
                if _is_large(data):
                    row["lfs"] = {"oid": large, "size": len(data), "pointerSize": 130}
        if folder and not rows:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        at = int(query.get("cursor", 0))
        link = (
            f'<http://{self.headers["Host"]}{self.path.split("&cursor")[0]}&cursor={at + _PAGE}>; rel="next"'
        )
        self._json(list(rows.values())[at : at + _PAGE], {"Link": link} if at + _PAGE < len(rows) else {})

    def _json(self, value, headers=None):
        self._reply(200, headers, json.dumps(value).encode())

    def _reply(self, status, headers=None, body=b"", chunked=False, cut=False):
        framing = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": len(body)}
        if chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        self.send_response(status)
        for name, value in {**(headers or {}), **framing}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection |= cut
