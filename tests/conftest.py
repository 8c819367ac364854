"""Fixtures for every test, and an environment in which no client looks for a real cloud."""

import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))

import servers

for _name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "FSSPEC_"))]:
    del os.environ[_name]
os.environ.update(
    AWS_ACCESS_KEY_ID=servers.KEY,
    AWS_SECRET_ACCESS_KEY=servers.SECRET,
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    FSSPEC_CONFIG_DIR=os.devnull,
    NO_GCE_CHECK="true",
    RES_OPTIONS="attempts:0",  # torch's store would ask a name server what 127.0.0.1 is called.
    NO_PROXY="127.0.0.1,localhost",
    no_proxy="127.0.0.1,localhost",
)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def s3_server():
    with servers.serve("s3") as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def proxy_server(s3_server):
    with servers.serve("proxy", s3_server) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def gcs_server():
    with servers.serve("gcs") as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_server):
    """An empty bucket on moto's server."""
    return servers.S3(s3_server)


@pytest.fixture
def faulty_s3(s3_server, proxy_server):
    """An empty bucket behind a proxy that fails on request."""
    return servers.FaultyS3(s3_server, proxy_server)


@pytest.fixture
def gcs(gcs_server, monkeypatch):
    """An empty bucket on the Google Cloud Storage emulator."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_server)
    return servers.Gcs(gcs_server)


@pytest.fixture(params=["local", "s3-obstore", "s3-fsspec", "gcs"])
def store(request, tmp_path):
    """An empty store of each kind, with `url(name)`, `put(name, data)`, `delete(name)` and `options`."""
    kind, _, engine = request.param.partition("-")
    if kind == "local":
        return servers.Folder(tmp_path / "store")
    if kind == "s3":
        return servers.S3(request.getfixturevalue("s3_server"), engine)
    return request.getfixturevalue("gcs")
