"""Both engines find, trust and follow a server as botocore does."""

import contextlib
import errno
import ipaddress
import json
import os
import ssl
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.exceptions import EndpointConnectionError
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from storage_harness import fetched, opened

import asyncdata as ad
from asyncdata.storage import descriptors
from asyncdata.storage.backends.base import Fault, FaultKind
from asyncdata.storage.backends.s3_settings import S3Settings, from_botocore

pytestmark = pytest.mark.anyio
engines = pytest.mark.parametrize("engine", ["obstore", "fsspec"])
URL, REGION = "s3://pets/a", "af-south-1"


class Handler(BaseHTTPRequestHandler):
    """Every object holds "a". The server's `refuse` may give a status, headers and a body instead."""

    def do_GET(self):
        self.server.seen.append(self.command)
        found = 200, {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}, "a"
        status, headers, body = self.server.refuse(self) or found
        if "list-type" in self.path and status == 200:
            body = "<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>"
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_PUT = do_GET

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(engine, refuse=lambda request: None, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.refuse, server.seen = refuse, []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.options = {"storage_options": {"endpoint_url": server.url}, "transfer": ad.Transfer(engine)}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(text, variable="AWS_CONFIG_FILE"):
        (tmp_path / variable).write_text(f"[default]\n{text}\n")
        monkeypatch.setenv(variable, str(tmp_path / variable))

    monkeypatch.delenv("AWS_DEFAULT_REGION")
    return write


@pytest.fixture
def tls(tmp_path):
    """A server's context, with a certificate from the new authority in `ca.pem`."""
    now, ca_key, key = datetime.now(UTC), *(ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def issue(subject, key, *extensions):
        names = [x509.Name.from_rfc4514_string(f"CN={name}") for name in ("authority", subject)]
        serial, times = x509.random_serial_number(), (now - timedelta(1), now + timedelta(1))
        builder = x509.CertificateBuilder(*names, key.public_key(), serial, *times)
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    signs = x509.KeyUsage(*[False] * 5, True, True, False, False)
    own = x509.SubjectKeyIdentifier.from_public_key(ca_key.public_key())
    (tmp_path / "ca.pem").write_bytes(issue("authority", ca_key, x509.BasicConstraints(True, 0), signs, own))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (tmp_path / "server.pem").write_bytes(issue("server", key, address, issuer) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    return context


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("", "pets.s3.amazonaws.com"),
        ("region=eu-west-1", "pets.s3.eu-west-1.amazonaws.com"),
        ("region=cn-north-1", "pets.s3.cn-north-1.amazonaws.com.cn"),
        ("region=us-east-2\nuse_fips_endpoint=true", "pets.s3-fips.us-east-2.amazonaws.com"),
        ("region=us-east-2\nuse_dualstack_endpoint=true", "pets.s3.dualstack.us-east-2.amazonaws.com"),
        ("region=us-east-2\ns3=\n  addressing_style=path", "s3.us-east-2.amazonaws.com/pets"),
        ("services=own\n[services own]\ns3=\n  endpoint_url=https://lab.test", "lab.test/pets"),
    ],
)
def test_addresses_are_computed_without_a_request(configure, monkeypatch, text, url):
    monkeypatch.setattr("botocore.endpoint.Endpoint.make_request", lambda *_: pytest.fail("It would send."))
    configure(text)
    config = S3Settings("pets", {}, 1).config()
    assert config["endpoint"] == f"https://{url}"
    assert config["region"] == (text.partition("region=")[2].partition("\n")[0] or "us-east-1")


@engines
async def test_the_endpoint_and_region_come_from_the_files(configure, engine):
    def refuse(request):
        return None if f"/{REGION}/s3/" in request.headers["Authorization"] else (403, {}, "")

    with serving(engine, refuse) as server:
        configure(f"region={REGION}")
        configure(f"endpoint_url={server.url}", "AWS_SHARED_CREDENTIALS_FILE")
        async with opened(transfer=ad.Transfer(engine)) as storage:
            # Checked first, so that no request can go astray.
            assert (await storage._backends.connect(URL)).endpoint() == server.url
            assert await storage.get(URL) == b"a"


@pytest.mark.quick_cases(4)
@engines
@pytest.mark.parametrize("method", ["get", "stat"])
@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "IllegalLocationConstraintException"),
        (400, "AuthorizationHeaderMalformed"),
        (301, "PermanentRedirect"),
        (307, "TemporaryRedirect"),
    ],
)
async def test_a_redirect_to_another_region_is_followed(engine, method, status, code):
    def refuse(request):
        if f"/{REGION}/s3/" not in request.headers["Authorization"]:
            body = f"<Error><Code>{code}</Code><Region>{REGION}</Region></Error>"
            return status, {"x-amz-bucket-region": REGION}, body

    with serving(engine, refuse) as server:
        async with opened(**server.options) as storage:
            found = await getattr(storage, method)(URL)
    assert found == b"a" if method == "get" else found.size == 1


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("way", ["REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE", "ca_bundle"])
@engines
def test_a_private_authority_is_trusted_once_named(engine, way, tls, configure, tmp_path, monkeypatch):
    with serving(engine, tls=tls) as server:
        with pytest.raises(ad.StorageError, match=r"TLS certificate is not accepted.*AWS_CA_BUNDLE") as error:
            fetched(URL, **server.options)
        assert "attempts" not in str(error.value) and not server.seen
        if way == "ca_bundle":
            configure(f"ca_bundle={tmp_path / 'ca.pem'}")
        else:
            monkeypatch.setenv(way, str(tmp_path / "ca.pem"))
        assert fetched(URL, **server.options) == [b"a"]


@pytest.mark.quick_cases(2)
@engines
@pytest.mark.parametrize("source", ["process", "instance"])
def test_a_first_lookup_that_fails_is_repeated(engine, source, configure, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    keys = {"AccessKeyId": "K", "SecretAccessKey": "s", "Token": "t", "Expiration": "2099-01-01T00:00:00Z"}
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, **keys}))
    (broken := tmp_path / "broken").touch()

    def metadata(request):
        if request.path.endswith("/security-credentials/a"):
            if not broken.exists():
                return 200, {}, json.dumps(keys)
            broken.unlink()
            return 503, {}, ""

    with serving(engine, metadata) as server:
        if source == "process":
            configure(f"credential_process=sh -c '! rm {broken} && cat {tmp_path / 'keys'}'")
        else:
            monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
            monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        assert fetched(URL, **server.options) == [b"a"]
    assert not broken.exists()


@engines
async def test_a_refusal_tells_how_long_to_wait(engine):
    with serving(engine, lambda request: (503, {"Retry-After": "60"}, "")) as server:
        async with opened(**server.options) as storage:
            backend = await storage._backends.connect(URL)
            for _ in range(3):
                with pytest.raises(Exception, match=r"503|busy") as error:
                    await backend.stat(URL)
                fault = error.value if isinstance(error.value, Fault) else backend.diagnose(error.value)
                assert fault.kind is FaultKind.BUSY and 0 < fault.wait <= 60
    assert len(server.seen) == (4 if engine == "obstore" else 3)


async def test_a_server_that_refuses_only_downloads_tells_how_long_to_wait():
    refusal = 429, {"Retry-After": "60"}, ""
    with serving("obstore", lambda request: request.command == "GET" and refusal) as server:
        async with opened(**server.options) as storage:
            with pytest.raises(Fault) as caught:
                await (await storage._backends.connect(URL)).get(ad.File(URL))
    assert 0 < caught.value.wait <= 60


def test_a_write_waits_as_long_as_it_is_told():
    times = []

    def refuse(request):
        if request.command == "PUT":
            times.append(time.monotonic())
            return (403, {}, "") if times[1:] else (503, {"Retry-After": "1"}, "")

    with serving("auto", refuse) as server, pytest.raises(ad.StorageError, match="denied"):
        ad.write([1], "s3://pets/b.jsonl", **server.options)
    assert times[1] >= times[0] + 1


def test_the_pools_of_many_buckets_leave_descriptors_free(monkeypatch):
    monkeypatch.setattr(descriptors, "connection_limit", lambda: 512)
    clients = [threading.Event() for _ in range(12)]
    sizes = list(map(descriptors.pool_size, clients))
    assert sum(sizes) < 300
    descriptors.close_pool(clients[0])
    assert descriptors.pool_size(clients[-1]) == sizes[0]


def test_a_shortage_of_descriptors_is_no_network_fault():
    error = EndpointConnectionError(endpoint_url="", error=OSError(errno.EMFILE, os.strerror(errno.EMFILE)))
    assert from_botocore(error).kind is FaultKind.EXHAUSTED


@pytest.mark.slow
@engines
async def test_a_request_without_a_free_descriptor(engine):
    resource = pytest.importorskip("resource")
    with serving(engine) as server:
        async with opened(**server.options) as storage:
            backend, limits = await storage._backends.connect(URL), resource.getrlimit(resource.RLIMIT_NOFILE)
            await backend.stat(URL)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                with pytest.raises(Exception, match=r"open files|connect") as error:
                    await backend.stat(URL)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert backend.diagnose(error.value).kind is FaultKind.EXHAUSTED
