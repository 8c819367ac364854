"""The corpus in a real MinIO on loopback. It keeps its data, so each data set is uploaded once."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.compare.corpus import BUCKET, Corpus
from benchmarks.server import pointing_at

_INSTALLED = Path(__file__).resolve().parents[2] / ".nox/minio-server/bin"
_UPLOADS = 16


@contextmanager
def serving(corpus: Corpus, names: Iterable[str]) -> Iterator[None]:
    """Serve the data sets `names`, and point the environment's S3 settings at the server."""
    program = shutil.which("minio") or shutil.which("minio", path=_INSTALLED)
    if not program:
        raise SystemExit("There is no minio on PATH. `nox -s minio` installs one.")
    home = corpus.home / "minio"
    home.mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "server", "data", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", "certs"]
    with pointing_at(port), (home / "log").open("wb") as log:
        settings = {
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_SCANNER_SPEED": "slowest",
        }
        server = subprocess.Popen(command, cwd=home, env=os.environ | settings, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 90
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"MinIO did not start. See {log.name}.")
                time.sleep(0.1)
            _make_bucket()
            for name in names:
                if not (uploaded := home / f"{name}.uploaded").exists():
                    asyncio.run(_upload(corpus, name))
                    uploaded.touch()
            yield
        finally:
            server.kill()
            server.wait()


def _is_ready(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


def _make_bucket() -> None:
    """Its objects need no signature, as bare sockets and curl send none."""
    from botocore.session import Session

    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{BUCKET}/*",
    }
    with closing(Session().create_client("s3")) as client:
        with suppress(client.exceptions.BucketAlreadyOwnedByYou):
            client.create_bucket(Bucket=BUCKET)
        client.put_bucket_policy(
            Bucket=BUCKET, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        )


async def _upload(corpus: Corpus, name: str) -> None:
    from obstore.store import S3Store

    store = S3Store(BUCKET, unsigned_payload=True, client_options={"allow_http": True, "timeout": "300s"})
    keys = iter(corpus.keys(name))

    async def send() -> None:
        for key in keys:
            await store.put_async(key, (corpus.folder / key).read_bytes(), use_multipart=False)

    await asyncio.gather(*(send() for _ in range(_UPLOADS)))
