"""An S3 server inside this process (moto), so that the examples need no cloud account."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from unittest.mock import patch

import boto3
from moto.server import ThreadedMotoServer


@contextmanager
def serving(bucket: str, objects: Mapping[str, bytes]) -> Iterator[str]:
    """Serve `objects` on loopback, and give the server's address.

    Meanwhile the environment sends every S3 client there, in this process and its children, and hides
    the user's own AWS settings from them.
    """
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        with patch.dict(os.environ, _environment(endpoint), clear=True):
            s3 = boto3.Session().client("s3")
            s3.create_bucket(Bucket=bucket)
            for key, data in objects.items():
                s3.put_object(Bucket=bucket, Key=key, Body=data)
            s3.close()
            yield endpoint
    finally:
        server.stop()


def _environment(endpoint: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "example",
        "AWS_SECRET_ACCESS_KEY": "example",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
