"""The servers that tests read from, and handles for putting files there.

Each server is a child process on a loopback port, so a test that counts its own threads and sockets does
not see the server's. It ends when its standard input closes.
"""

import contextlib
import http.client
import ipaddress
import json
import logging
import os
import random
import ssl
import subprocess
import sys
import threading
import uuid
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, urlsplit

import web_server

KEY, SECRET = "AKIATESTINGONLY", "not-a-real-secret-key"
REGION = "eu-north-1"
"""Where the proxy's refusals say that the bucket is."""


@contextlib.contextmanager
def serve(kind, *arguments):
    """Start the "s3", "gcs", "web" or "proxy" server, and give its URL."""
    command = [sys.executable, __file__, kind, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield f"http://127.0.0.1:{int(child.stdout.readline())}"
        finally:
            child.kill()


def send(endpoint, method, path, body=b"", headers=None):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint).netloc, timeout=60)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response, response.read()


class Folder:
    """A store on the local disk. `options` are keyword arguments for `read` and `files`."""

    kind = "local"

    def __init__(self, path):
        self.path, self.options = Path(path), {}
        self.path.mkdir(exist_ok=True)

    def url(self, name=""):
        return f"{self.path}/{name}"

    def put(self, name, data):
        """Write or replace a file, and give its URL."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        before = path.stat().st_mtime_ns if path.exists() else 0
        path.write_bytes(data)
        if path.stat().st_mtime_ns <= before:  # The clock has not ticked since the last write.
            os.utime(path, ns=(before + 1000, before + 1000))
        return self.url(name)

    def delete(self, name):
        (self.path / name).unlink()


class Bucket:
    """A new, empty bucket."""

    def __init__(self, scheme, endpoint):
        self.scheme, self.endpoint, self.bucket = scheme, endpoint, f"test-{uuid.uuid4().hex[:12]}"
        self._server = endpoint

    def url(self, name=""):
        return f"{self.scheme}://{self.bucket}/{name}"

    def _send(self, method, path, body=b"", **headers):
        headers = {"Content-Type": "application/octet-stream", **headers}
        response, text = send(self._server, method, path, body, headers)
        assert response.status < 300, (response.status, text)
        return text


class S3(Bucket):
    kind = "s3"

    def __init__(self, endpoint, engine="auto"):
        super().__init__("s3", endpoint)
        self.engine = engine
        self._signed("PUT", "")

    @property
    def storage_options(self):
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    @property
    def options(self):
        return self.using(self.engine)

    @property
    def env(self):
        """The variables with which a process reaches this bucket without any options."""
        return {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    def using(self, engine, **transfer):
        """`options` with another engine, and other arguments for `Transfer`."""
        from asyncdata import Transfer

        return {"storage_options": self.storage_options, "transfer": Transfer(engine, **transfer)}

    def put(self, name, data, **headers):
        self._signed("PUT", name, data, **headers)
        return self.url(name)

    def delete(self, name):
        self._signed("DELETE", name)

    def _signed(self, method, name, body=b"", **headers):
        """moto wants a signature, but does not check it."""
        signature = f"AWS4-HMAC-SHA256 Credential={KEY}/20260101/us-east-1/s3/aws4_request, Signature=0"
        self._send(method, f"/{self.bucket}/{quote(name)}", body, Authorization=signature, **headers)


class Faults:
    """Orders for the proxy at `endpoint`, about the paths that begin with `bucket`."""

    def fail(self, fault, times=1, *, on="get", skip=0, after=None, key=None):
        """Spoil the next `times` requests (None for all of them), after letting `skip` pass.

        Args:
            fault: An HTTP status such as 503 or 403; "cut", to hang up; "stall", to fall silent; "short", to
                send a well-formed reply that lacks its end; "unconditional" or "unranged", to ignore the
                If-Match or the Range header; "expired", to refuse the token.
            key: Only requests signed with this key count.
            on: Which requests count: "get", "head", "list" or "any".
            after: How many bytes of the body get through. By default "stall" sends nothing, not even headers,
                and the others send half.
        """
        self._control({"fault": fault, "times": times, "on": on, "skip": skip, "after": after, "key": key})

    def spoil(self, shares, seed=0):
        """Spoil requests of every kind at random, as in `{503: 0.2, "cut": 0.1}`."""
        rule = {"fault": None, "times": None, "on": "any", "skip": 0, "after": None, "key": None}
        self._control({**rule, "shares": list(shares.items()), "seed": seed})

    def heal(self):
        self._control("heal")

    def requests(self, on="any"):
        """The requests since the last call, with "on", "path", "range", "key", "headers" and "fault"."""
        return [request for request in self._control("requests") if on in ("any", request["on"])]

    def _control(self, order):
        return json.loads(send(self.endpoint, "POST", f"/{self.bucket}", json.dumps(order).encode())[1])


class FaultyS3(S3, Faults):
    """A bucket that is read through a proxy. `put` and `delete` go around it."""

    def __init__(self, endpoint, proxy, engine="auto"):
        super().__init__(endpoint, engine)
        self.endpoint = proxy


class Site(Bucket):
    """A folder on a web server that has the given habits."""

    kind = "http"

    def __init__(self, endpoint, habits="plain"):
        super().__init__("http", endpoint)
        self.habits, self.options = habits, {}

    def url(self, name=""):
        return f"{self.endpoint}/web/{self.habits}/{self.bucket}/{quote(name)}"

    def put(self, name, data):
        self._send("PUT", f"/{self.bucket}/{quote(name)}", data)
        return self.url(name)

    def delete(self, name):
        self._send("DELETE", f"/{self.bucket}/{quote(name)}")

    def requests(self):
        """The "path" and the headers of each request since the last call."""
        return json.loads(self._send("POST", f"/{self.bucket}"))


class Hub(Site):
    """A private data set on a mock of the Hugging Face Hub."""

    kind = "hf"

    def __init__(self, endpoint):
        super().__init__(endpoint)
        self.storage_options = {"endpoint": endpoint, "token": web_server.TOKEN}
        self.options = {"storage_options": self.storage_options}

    def url(self, name=""):
        return f"hf://datasets/lab/{self.bucket}/{name}"


class Memory(Bucket):
    """A folder on one of fsspec's blocking filesystems."""

    kind = "memory"

    def __init__(self):
        import fsspec

        super().__init__("memory", None)
        self.options, self._fs = {}, fsspec.filesystem("memory")

    def put(self, name, data):
        self._fs.pipe_file(self.url(name), data)
        return self.url(name)

    def delete(self, name):
        self._fs.rm_file(self.url(name))


def tls_contexts(folder):
    """A server's context with a new certificate for 127.0.0.1, and a client's that trusts it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=test"),
        datetime.now(UTC),
    )
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    public = builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    (path := folder / "server.pem").write_bytes(
        public + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    serving, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    serving.load_cert_chain(path)
    trusting.load_verify_locations(cadata=public.decode())
    return serving, trusting


class Gcs(Bucket):
    kind = "gcs"

    def __init__(self, endpoint):
        super().__init__("gs", endpoint)
        self.storage_options = {"endpoint_url": endpoint, "token": "anon", "project": "test"}
        self.options = {"storage_options": self.storage_options}
        body = json.dumps({"name": self.bucket}).encode()
        self._send("POST", "/storage/v1/b?project=test", body, **{"Content-Type": "application/json"})

    def put(self, name, data):
        path = f"/upload/storage/v1/b/{self.bucket}/o?name={quote(name, safe='')}&uploadType="
        if data:
            self._send("POST", path + "media", data)
        else:  # The emulator takes an empty object only in this form.
            parts = [("application/json", json.dumps({"name": name})), ("application/octet-stream", "")]
            body = "".join(f"--part\r\nContent-Type: {kind}\r\n\r\n{text}\r\n" for kind, text in parts)
            headers = {"Content-Type": 'multipart/related; boundary="part"'}
            self._send("POST", path + "multipart", f"{body}--part--".encode(), **headers)
        return self.url(name)

    def delete(self, name):
        self._send("DELETE", f"/storage/v1/b/{self.bucket}/o/{quote(name, safe='')}")


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients hang up whenever they are cancelled.
            super().handle_error(request, client_address)


class _Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        bucket, answer = self.path[1:], None
        with self.server.lock:
            if order == "requests":
                answer = self.server.requests.pop(bucket, [])
            elif order == "heal":
                self.server.rules.pop(bucket, None)
            else:
                self.server.rules.setdefault(bucket, []).append(order)
        self._reply(200, [], json.dumps(answer).encode())

    def do_GET(self):
        fault, after = self._choose()
        if fault == "expired":
            return self._reply(400, [], b"<Error><Code>ExpiredToken</Code><Message>No</Message></Error>")
        if isinstance(fault, int):
            code = {301: "PermanentRedirect", 403: "AccessDenied", 503: "SlowDown"}.get(fault, "Failure")
            # As S3 does, the body echoes the credentials.
            echo = f"<AWSAccessKeyId>{self._key()}</AWSAccessKeyId>"
            body = f"<Error><Code>{code}</Code><Message>No</Message>{echo}</Error>"
            return self._reply(fault, [("x-amz-bucket-region", REGION)], body.encode())
        if fault != "stall" or after is not None:
            self._forward(fault, after)
        if fault == "stall":
            self.rfile.read()
        self.close_connection |= fault in ("cut", "stall")

    do_HEAD = do_GET

    def _forward(self, fault, after):
        ignored = {"unconditional": "if-match", "unranged": "range"}.get(fault)
        headers = {name: value for name, value in self.headers.items() if name.lower() != ignored}
        response, body = send(self.server.upstream, self.command, self.path, None, headers)
        own = ("connection", "content-length", "transfer-encoding", "date", "server")
        kept = [(name, value) for name, value in response.getheaders() if name.lower() not in own]
        size = response.getheader("Content-Length", 0) if self.command == "HEAD" else len(body)
        if fault in ("cut", "stall", "short"):
            body = body[: len(body) // 2 if after is None else after]
        self._reply(
            response.status, kept, body, None if fault == "short" and self.command != "HEAD" else size
        )

    def _reply(self, status, headers, body, size=None):
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(body) if size is None else size)]:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _key(self):
        return self.headers.get("Authorization", "").partition("Credential=")[2].partition("/")[0]

    def _choose(self):
        bucket, _, name = urlsplit(self.path).path[1:].partition("/")
        on = "head" if self.command == "HEAD" else "get" if name else "list"
        fault = after = None
        with self.server.lock:
            for rule in self.server.rules.get(bucket, ()):
                if (
                    rule["on"] not in ("any", on)
                    or rule["times"] == 0
                    or rule["key"] not in (None, self._key())
                ):
                    continue
                if rule["skip"]:
                    rule["skip"] -= 1
                else:
                    fault, after = rule["fault"], rule["after"]
                    rule["times"] = rule["times"] and rule["times"] - 1
                    if "shares" in rule:
                        faults, shares = zip(*rule["shares"], strict=True)
                        dice = rule.setdefault("dice", random.Random(rule["seed"]))
                        (fault,) = dice.choices([*faults, None], [*shares, 1 - sum(shares)])
                break
            seen = {"on": on, "path": self.path, "range": self.headers["Range"], "key": self._key()}
            seen["headers"] = {name.lower(): value for name, value in self.headers.items()}
            self.server.requests.setdefault(bucket, []).append({**seen, "fault": fault})
        return fault, after


def _make(kind, *arguments):
    address = ("127.0.0.1", 0)
    if kind == "s3":
        from moto.moto_server.werkzeug_app import MotoRequestHandler, create_backend_app
        from werkzeug.serving import make_server

        return make_server(*address, create_backend_app("s3"), True, request_handler=MotoRequestHandler)
    if kind == "gcs":
        from functools import partial

        from gcp_storage_emulator.server import RequestHandler
        from gcp_storage_emulator.storage import Storage

        return _Server(address, partial(RequestHandler, Storage(use_memory_fs=True)))
    if kind == "web":
        return _Server(address, web_server.Handler)
    server = _Server(address, _Proxy)
    (server.upstream,), server.rules, server.requests, server.lock = arguments, {}, {}, threading.Lock()
    return server


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    running = _make(*sys.argv[1:])
    threading.Thread(target=running.serve_forever, daemon=True).start()
    print(running.server_address[1], flush=True)
    sys.stdin.read()
    os._exit(0)
