"""The usual ways into S3, with both engines."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import servers
from storage_harness import fetched, listed, opened

import asyncdata as ad
from asyncdata.storage import retry
from asyncdata.storage.backends import base

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("engine", ["obstore", "fsspec"])]


@pytest.fixture
def write_keys(tmp_path, monkeypatch):
    def write(key):
        text = f"[lab]\naws_access_key_id={key}\naws_secret_access_key=s\naws_session_token=token-of-{key}\n"
        (tmp_path / "credentials").write_text(text)

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return write


def options(bucket, engine, **more):
    return {"storage_options": {"endpoint_url": bucket.endpoint, **more}, "transfer": ad.Transfer(engine)}


@pytest.mark.quick_cases(1)
def test_keys_tokens_profiles_and_who_pays(faulty_s3, engine, write_keys, monkeypatch):
    def sent(**more):
        given = options(faulty_s3, engine, **more)
        fetched(*listed(faulty_s3.url(), **given), **given)
        (one,) = {
            (seen["key"], *map(seen["headers"].get, ("x-amz-security-token", "x-amz-request-payer")))
            for seen in faulty_s3.requests()
        }
        return one

    faulty_s3.put("a", b"a")
    write_keys("LAB")
    assert sent(requester_pays=True) == (servers.KEY, None, "requester")
    assert sent(key="GIVEN", secret="s", token="t") == ("GIVEN", "t", None)
    assert sent(profile="lab") == ("LAB", "token-of-LAB", None)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert sent() == ("LAB", "token-of-LAB", None)


@pytest.mark.quick_cases(1)
def test_a_token_that_expires_mid_epoch_is_replaced(faulty_s3, engine, tmp_path, monkeypatch):
    for key in ("OLD", "NEW"):  # Neither says when it expires.
        issued = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "SessionToken": "t"}
        (tmp_path / key).write_text(json.dumps(issued))
    command = f"sh -c 'cd {tmp_path} && cat OLD && cp NEW OLD'"
    (tmp_path / "config").write_text(f"[profile lab]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    urls = [faulty_s3.put(f"{n}", b"%d" % n) for n in range(3)]
    faulty_s3.fail("expired", None, skip=4, key="OLD")
    blobs = ad.items(urls * 6) | ad.fetch(concurrency=3, **options(faulty_s3, engine, profile="lab"))
    assert [int(blob.data) for blob in blobs] == [0, 1, 2] * 6
    seen = {(request["key"], request["fault"]) for request in faulty_s3.requests()}
    assert seen == {("OLD", None), ("OLD", "expired"), ("NEW", None)}


def test_a_token_that_nothing_renews_fails_at_once(faulty_s3, engine):
    url = faulty_s3.put("a", b"a")
    faulty_s3.fail("expired", None)
    with pytest.raises(ad.StorageError, match="credentials have expired"):
        fetched(url, **faulty_s3.using(engine))
    assert len(faulty_s3.requests()) == 2


@pytest.mark.quick_cases(1)
async def test_credentials_are_renewed_ahead_even_if_that_fails_once(
    faulty_s3, engine, tmp_path, monkeypatch
):
    url, issued, broken = faulty_s3.put("a", b"a"), tmp_path / "issued.json", tmp_path / "broken"
    command = f"sh -c '! rm {broken} && cat {issued}'"
    (tmp_path / "config").write_text(f"[profile lab]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setattr(base, "RENEW_SECONDS", 0)
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.002)
    soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    async with opened(**options(faulty_s3, engine, profile="lab")) as storage:
        for key in ("FIRST", "SECOND"):
            issued.write_text(
                json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Expiration": soon})
            )
            await storage.get(url)
            broken.touch()
    assert [request["key"] for request in faulty_s3.requests()] == ["FIRST", "SECOND"]


async def test_a_bucket_in_another_region_is_found(faulty_s3, engine):
    url = faulty_s3.put("a", b"a")
    faulty_s3.fail(301, 2 if engine == "obstore" else 1, on="any")  # obstore has to ask for the region.
    async with opened(**faulty_s3.using(engine)) as storage:
        assert await storage.get(url) == await storage.get(url) == b"a"
    for request in faulty_s3.requests()[-2:]:
        assert f"/{servers.REGION}/s3/" in request["headers"]["authorization"]
