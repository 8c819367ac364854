"""Fixtures for every test."""

import math
import os
import signal
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))

import environment
import real_servers
import servers

# The sessions `minio` and `azure` of noxfile.py name other stores.
STORES = os.environ.get("ASYNCDATA_TEST_STORES", "local s3-obstore s3-fsspec gcs hf memory").split()
SITES = ["http-plain", "http-unranged", "http-unranged+unsized"]

environment.isolate()
# A shell has its background jobs ignore Ctrl-C, which some tests send to themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `quick_cases(n)`, all but n evenly spread cases are slow."""
    cases = {}
    for item in items:
        if (marker := item.get_closest_marker("quick_cases")) and not item.get_closest_marker("slow"):
            cases.setdefault((item.function, *marker.args), []).append(item)
    for (_, count), some in cases.items():
        quick = {place * len(some) // count for place in range(count)}
        for place, item in enumerate(some):
            if place not in quick:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def steady_requests():
    """No copy of a late request spoils a count, unless the test sets `NEVER_LATE_BEFORE` itself.

    And a pause ends with its test, since a later server may get the same port.
    """
    from asyncdata.storage import pauses, retry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retry, "NEVER_LATE_BEFORE", math.inf)
        yield
    pauses.current.clear()


@pytest.fixture
def patient_close(monkeypatch):
    """For tests that count threads. A close would give up on one that the system holds up for a second."""
    from asyncdata.runtime.threads import Threads

    aclose = Threads.aclose
    monkeypatch.setattr(Threads, "aclose", lambda self, patience: aclose(self, 60))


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


@pytest.fixture(scope="session")
def web_server():
    with servers.serve("web") as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    with real_servers.minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    with real_servers.azurite(tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


@pytest.fixture
def azure(azure_server):
    """An empty container on Azurite."""
    container = real_servers.Azure(azure_server)
    with container.client:
        yield container


@pytest.fixture
def site(web_server):
    """An empty folder on a web server."""
    return servers.Site(web_server)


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


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    """An empty store of each kind, with `url(name)`, `put(name, data)`, `delete(name)` and `options`."""
    return _store(request, tmp_path)


@pytest.fixture(params=[*STORES, *SITES])
def store_or_site(request, tmp_path):
    """Like `store`, but with web servers too, which cannot list folders."""
    return _store(request, tmp_path)


def _store(request, tmp_path):
    kind, _, variant = request.param.partition("-")
    fixture = request.getfixturevalue
    makers = {
        "local": lambda: servers.Folder(tmp_path / "store"),
        "memory": servers.Memory,
        "s3": lambda: servers.S3(fixture("s3_server"), variant),
        "minio": lambda: real_servers.Minio(fixture("minio_server"), variant),
        "http": lambda: servers.Site(fixture("web_server"), variant),
        "hf": lambda: servers.Hub(fixture("web_server")),
    }
    return makers[kind]() if kind in makers else fixture(kind)


@pytest.fixture
def hub_environment():
    """For the one example that downloads from the real hub, which needs name look-ups and no token."""
    return {name: value for name, value in os.environ.items() if name != "RES_OPTIONS"}
