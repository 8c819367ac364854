"""MinIO and Azurite on loopback. They must be on PATH, which `nox -s minio` and `nox -s azure` see to."""

import base64
import contextlib
import os
import socket
import subprocess
import time
from urllib.parse import quote

import servers

ACCOUNT, ACCOUNT_KEY = "testing", base64.b64encode(b"not-a-real-account-key").decode()


@contextlib.contextmanager
def _serve(command, folder, health, **env):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoint, log = f"http://127.0.0.1:{port}", folder / "log"
    with log.open("wb") as out:
        arguments = command.format(port=port).split()
        child = subprocess.Popen(arguments, cwd=folder, env={**os.environ, **env}, stdout=out, stderr=out)
    try:
        deadline = time.monotonic() + 90
        while not _answers(endpoint, health):
            assert child.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield endpoint
    finally:
        child.kill()
        child.wait()


def _answers(endpoint, path):
    try:
        return servers.send(endpoint, "GET", path)[0].status < 500
    except ConnectionError:
        return False


def minio(folder):
    return _serve(
        "minio server data --quiet --address 127.0.0.1:{port} --certs-dir certs",
        folder,
        "/minio/health/cluster",
        MINIO_ROOT_USER=servers.KEY,
        MINIO_ROOT_PASSWORD=servers.SECRET,
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        MINIO_CALLHOME_ENABLE="off",
    )


def azurite(folder):
    return _serve(
        "azurite-blob --blobHost 127.0.0.1 --blobPort {port} --disableTelemetry --inMemoryPersistence "
        "--skipApiVersionCheck --silent",
        folder,
        "/",
        AZURITE_ACCOUNTS=f"{ACCOUNT}:{ACCOUNT_KEY}",
    )


class Minio(servers.S3):
    def _signed(self, method, name, body=b"", **headers):
        self.request(method, f"/{self.bucket}/{quote(name)}", body, **headers)

    def request(self, method, path, body=b"", **headers):
        """Send a request with a true signature."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        request = AWSRequest(method, self.endpoint + path, headers, body)
        S3SigV4Auth(Credentials(servers.KEY, servers.SECRET), "s3", "us-east-1").add_auth(request)
        self._send(method, path, body, **dict(request.headers))


class Azure(servers.Bucket):
    kind = "azure"

    def __init__(self, endpoint):
        from azure.storage.blob import ContainerClient
        from fsspec.asyn import get_loop

        super().__init__("az", endpoint)
        get_loop()  # adlfs starts fsspec's one thread, which is no leak of ours.
        self.address = f"DefaultEndpointsProtocol=http;BlobEndpoint={endpoint}/{ACCOUNT}"
        text = f"{self.address};AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY}"
        self.options = {"storage_options": {"connection_string": text}}
        self.client = ContainerClient.from_connection_string(text, self.bucket)
        self.client.create_container()

    def put(self, name, data, **more):
        self.client.upload_blob(name, data, overwrite=True, **more)
        return self.url(name)

    def delete(self, name):
        self.client.delete_blob(name)
