"""What only a server that checks signatures can show. Run by `nox -s minio`."""

import json

import boto3
import pytest
from real_servers import Minio

import asyncdata as ad


@pytest.fixture(params=["obstore", "fsspec"])
def bucket(request, minio_server):
    bucket = Minio(minio_server, request.param)
    bucket.put("d/a.txt", b"hello\n")
    return bucket


def lines(bucket, **options):
    options["endpoint_url"] = bucket.endpoint
    return list(ad.read(bucket.url("d/"), storage_options=options, transfer=ad.Transfer(bucket.engine)))


def test_a_wrong_secret_is_refused(bucket):
    with pytest.raises(ad.StorageError, match=r"denied.*SignatureDoesNotMatch"):
        lines(bucket, key=bucket.storage_options["key"], secret="the-wrong-secret")


def test_anonymous_access_needs_a_public_bucket(bucket):
    with pytest.raises(ad.StorageError, match="denied"):
        lines(bucket, anon=True)
    places = [f"arn:aws:s3:::{bucket.bucket}{rest}" for rest in ("", "/*")]
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": places,
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]}).encode()
    bucket.request("PUT", f"/{bucket.bucket}?policy=", policy)
    assert lines(bucket, anon=True) == ["hello"]


def test_temporary_credentials(bucket):
    issued = boto3.client("sts", endpoint_url=bucket.endpoint).assume_role(
        RoleArn="arn:minio:iam:::role/any", RoleSessionName="test"
    )["Credentials"]
    keys = {"key": issued["AccessKeyId"], "secret": issued["SecretAccessKey"]}
    assert lines(bucket, **keys, token=issued["SessionToken"]) == ["hello"]
    with pytest.raises(ad.StorageError, match="denied"):
        lines(bucket, **keys)
