"""What is particular to Azure. Run by `nox -s azure`."""

import gzip
import random
from datetime import UTC, datetime, timedelta

import pytest
import servers
from azure.storage.blob import ContentSettings, generate_container_sas
from real_servers import ACCOUNT, ACCOUNT_KEY

import asyncdata as ad
from asyncdata.storage.backends import base


def test_a_shared_access_signature(azure):
    azure.put("d/a.txt", b"hello\n")

    def lines(hours):
        expiry = datetime.now(UTC) + timedelta(hours=hours)
        sas = generate_container_sas(ACCOUNT, azure.bucket, ACCOUNT_KEY, permission="rl", expiry=expiry)
        text = f"{azure.address};SharedAccessSignature={sas}"
        url = f"abfss://{azure.bucket}@{ACCOUNT}.dfs.core.windows.net/d/"
        return list(ad.read(url, storage_options={"connection_string": text}))

    assert lines(1) == ["hello"]
    with pytest.raises(ad.StorageError, match="denied") as caught:
        lines(-1)
    assert "sig=" not in str(caught.value)


def test_folder_blobs_gzip_labels_and_many_pieces(azure, monkeypatch):
    monkeypatch.setattr(base, "_PIECE", 5000)
    rows = [random.Random(n).randbytes(20).hex() for n in range(1000)]
    azure.put("d", b"", metadata={"hdi_isfolder": "true"})
    data = gzip.compress("\n".join(rows).encode())
    azure.put("d/a.txt.gz", data, content_settings=ContentSettings(content_encoding="gzip"))
    for name in ("", "d"):
        assert list(ad.read(azure.url(name), **azure.options)) == rows


@pytest.mark.parametrize("fault", [503, "cut", "stall"])
def test_a_passing_fault_changes_nothing(azure, fault):
    azure.put("d/a.txt", b"hello\n" * 1000)
    with servers.serve("proxy", azure.endpoint) as proxy:
        text = azure.options["storage_options"]["connection_string"].replace(azure.endpoint, proxy)
        options = {"storage_options": {"connection_string": text}, "transfer": ad.Transfer(stall_timeout=1)}
        control = servers.Faults()
        control.endpoint, control.bucket = proxy, ACCOUNT
        control.fail(fault, 2, skip=1)
        assert list(ad.read(azure.url("d/"), **options)) == ["hello"] * 1000
        assert [request["fault"] for request in control.requests()] == [None, fault, fault, None]
        control.fail(503, None)
        options["transfer"] = ad.Transfer(retry_for=0)
        with pytest.raises(ad.StorageError, match="busy"):
            list(ad.read(azure.url("d/"), **options))
        assert len(control.requests()) == 1
