"""What botocore makes of s3fs's options, the environment and AWS's files, translated for obstore."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.loaders import JSONFileLoader, Loader, create_loader
from botocore.session import Session

from asyncdata.storage.backends.base import (
    NO_CREDENTIALS,
    Fault,
    FaultKind,
    describe,
    from_builtin,
    from_status,
    retry_after,
)

UNTRUSTED = (
    "the server's TLS certificate is not accepted: {}; if a private authority signed it, "
    "name that authority's PEM file in AWS_CA_BUNDLE"
)

_SPELLINGS = {
    "username": "key",
    "password": "secret",
    "client_kwargs.aws_access_key_id": "key",
    "client_kwargs.aws_secret_access_key": "secret",
    "client_kwargs.aws_session_token": "token",
    "client_kwargs.endpoint_url": "endpoint_url",
    "client_kwargs.region_name": "region",
    "config_kwargs.region_name": "region",
}
_HONOURED = {"anon", "key", "secret", "token", "endpoint_url", "profile", "requester_pays", *_SPELLINGS}
_WITHOUT_EFFECT = {
    "asynchronous",
    "cache_regions",
    "config_kwargs.max_pool_connections",
    "config_kwargs.retries",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "listings_expiry_time",
    "max_concurrency",
    "skip_instance_cache",
    "use_listings_cache",
}
_BUSY_CODES = ("Throttling", "ThrottlingException", "IDPCommunicationError")
"""The services that issue credentials send these with the status 400."""


class _PlainFiles(JSONFileLoader):  # type: ignore[misc]
    """Plain dicts are parsed twice as fast as ordered ones, and the garbage collector ignores most."""

    def _load_file(self, full_path: str, open_method: Callable[..., Any]) -> Any:
        if not os.path.isfile(full_path):
            return None
        with open_method(full_path, "rb") as file:
            return msgspec.json.decode(file.read())


class _Models(Loader):  # type: ignore[misc]
    FILE_LOADER_CLASS = _PlainFiles

    def list_available_services(self, type_name: str) -> list[str]:
        """Without a look into each of their 400 folders. A missing model still fails when it is loaded."""
        return [name for folder in filter(os.path.isdir, self.search_paths) for name in os.listdir(folder)]


@cache
def _loader(data_path: str | None) -> Loader:
    """Most of a client's cost is parsing botocore's data files, which a loader does once."""
    return _Models(create_loader(data_path).search_paths, include_default_search_paths=False)


class S3Settings:
    """Where a bucket is and who asks. Every call may block.

    Raises `UNSUPPORTED` for a setting that only s3fs would honour.

    Attributes:
        endpoint: The server as configured, which a redirect does not change.
        url: The bucket's address, with its name in the host or in the path.
        region: What requests are signed for.
        certificates: The CA bundle, if one is set.
    """

    def __init__(self, bucket: str, options: Mapping[str, Any], timeout: float) -> None:
        self._bucket, self._timeout = bucket, timeout
        self._given = given = _flatten({**_fsspec_defaults(), **options})
        self._payer = {"RequestPayer": "requester"} if given.get("requester_pays") else {}
        self._session = Session(profile=given.get("profile"))
        self._session.register_component(
            "data_loader", _loader(self._session.get_config_variable("data_path"))
        )
        self.region: str | None = given.get("region")
        with self._client(Credentials("unused", "unused")) as client:  # It sends nothing.
            self._resolve(client)
            self.endpoint: str = client.meta.endpoint_url.rstrip("/")
            bundle = client._endpoint.http_session._verify  # No public call counts REQUESTS_CA_BUNDLE in.
        self.certificates = None
        if bundle is not True and self.url.startswith("https:"):
            if not os.path.isfile(bundle):
                raise Fault(FaultKind.REFUSED, f"the CA bundle {bundle!r} is not a file")
            self.certificates = Path(bundle).read_bytes()
        self._credentials = None if given.get("anon") else self._find_credentials()

    def config(self) -> dict[str, Any]:
        """The store's configuration, with credentials that hold for at least ten minutes."""
        config: dict[str, Any] = {
            # obstore reads both from the environment, and the second wins.
            "endpoint": self.url,
            "aws_endpoint_url_s3": self.url,
            "virtual_hosted_style_request": True,  # To obstore: the endpoint names the bucket already.
            "region": self.region,
            "request_payer": bool(self._payer),
            "skip_signature": self._credentials is None,
        }
        if (keys := self._keys()) is None:
            return config
        # obstore would panic at such a character.
        if not all(part.isascii() and part.isprintable() for part in (keys.access_key, keys.token or "")):
            raise Fault(
                FaultKind.DENIED, "the access key or token holds a line break or another stray character"
            )
        if keys.token:
            config["session_token"] = keys.token
        elif "AWS_SESSION_TOKEN" in os.environ:  # obstore would send it along with keys that it is not for.
            raise Fault(
                FaultKind.UNSUPPORTED, "AWS_SESSION_TOKEN is set, but does not belong to the keys in use"
            )
        return {**config, "access_key_id": keys.access_key, "secret_access_key": keys.secret_key}

    def locate(self) -> None:
        """Let botocore follow the bucket's redirect, and take the address that it then uses."""
        with self._client(self._keys()) as client:
            try:
                # Unlike a HEAD's, this refusal has a body, where some servers name the region.
                client.list_objects_v2(Bucket=self._bucket, MaxKeys=1, **self._payer)
            except exceptions.ClientError as error:  # The redirect comes before any check of rights.
                if (fault := from_botocore(error)).kind is FaultKind.BUSY:
                    raise fault from None
            self._resolve(client)

    def ask_wait(self, key: str) -> float | None:
        """The `Retry-After` of a request for `key`, or without one for a listing, if that is refused."""
        try:
            with self._client(self._keys()) as client:
                if key:  # Not a HEAD, which some servers do not count.
                    reply = client.get_object(Bucket=self._bucket, Key=key, Range="bytes=0-0", **self._payer)
                    reply["Body"].close()
                else:
                    client.list_objects_v2(Bucket=self._bucket, MaxKeys=1, **self._payer)
        except Exception as error:
            return from_botocore(error).wait
        return None

    def _client(self, keys: Any) -> contextlib.closing[Any]:
        unsigned = {} if keys else {"signature_version": UNSIGNED}
        timeouts = {"connect_timeout": self._timeout, "read_timeout": self._timeout}
        client = self._session.create_client(
            "s3",
            region_name=self.region,
            endpoint_url=self._given.get("endpoint_url"),
            aws_access_key_id=keys and keys.access_key,
            aws_secret_access_key=keys and keys.secret_key,
            aws_session_token=keys and keys.token,
            config=Config(retries={"total_max_attempts": 1}, **timeouts, **unsigned),
        )
        follow_opt_in_regions(client)
        return contextlib.closing(client)

    def _resolve(self, client: Any) -> None:
        """Have `client` prepare a request, and stop it before it is signed or sent."""

        def note_region(builtins: Mapping[str, Any], **_: Any) -> None:
            self.region = builtins["AWS::Region"]

        def stop(params: Mapping[str, Any], context: Mapping[str, Any], **_: Any) -> None:
            signing = context.get("signing", {})
            if signing.get("signing_name", "s3") != "s3":
                raise Fault(FaultKind.UNSUPPORTED, "it is not an ordinary bucket")
            if client.meta.config.signature_version not in ("s3v4", "v4", UNSIGNED):
                raise Fault(FaultKind.UNSUPPORTED, "the AWS configuration sets signature_version")
            self.url: str = params["url"].rstrip("/")
            self.region = signing.get("region", self.region)  # An unsigned request has only the other.
            raise _Prepared

        client.meta.events.register_last("before-endpoint-resolution.s3", note_region)
        client.meta.events.register("before-call.s3.HeadBucket", stop)
        with contextlib.suppress(_Prepared):
            client.head_bucket(Bucket=self._bucket)

    def _find_credentials(self) -> Any:
        key, secret, token = map(self._given.get, ("key", "secret", "token"))
        if key and secret:
            return Credentials(key, secret, token)
        if key or secret:
            raise Fault(FaultKind.DENIED, "an access key needs both its id and its secret")
        if (credentials := self._session.get_credentials()) is None:
            raise Fault(FaultKind.DENIED, NO_CREDENTIALS)
        return credentials

    def _keys(self) -> Any:
        try:
            return self._credentials and self._credentials.get_frozen_credentials()
        except Exception as error:  # The service that renews credentials has its bad moments too.
            fault = from_botocore(error)
            if fault.kind is FaultKind.REFUSED:
                fault = Fault(FaultKind.UNREACHABLE, f"credentials could not be renewed: {describe(error)}")
            raise fault from None


class _Prepared(Exception):
    """botocore has worked out a request that is not to be sent."""


def follow_opt_in_regions(client: Any) -> None:
    """Older botocore and aiobotocore do not know these regions' name for a redirect."""

    def rename(response: Any, **_: Any) -> None:
        error = response[1].get("Error", {}) if response else {}
        if error.get("Code") == "IllegalLocationConstraintException":
            error["Code"] = "PermanentRedirect"

    client.meta.events.register_first("needs-retry.s3", rename)


def from_botocore(error: Exception) -> Fault:
    """The meaning of an error from botocore or aiobotocore, be it S3's or that of a source of credentials."""
    if isinstance(error, Fault):
        return error
    for cause in _causes(error):  # botocore calls both of these a failure to connect.
        if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE):
            return Fault(FaultKind.EXHAUSTED)
        if reason := re.search(r"certificate verify failed:? ?([^(\]]*)", str(cause)):
            return Fault(FaultKind.REFUSED, UNTRUSTED.format(reason[1].strip()))
    for cause in _causes(error):
        if isinstance(cause, exceptions.ClientError):
            reply = cause.response.get("ResponseMetadata", {})
            code = str(cause.response.get("Error", {}).get("Code") or "")
            fault = from_status(reply.get("HTTPStatusCode", 500), "" if code.isdigit() else code)
            if fault.kind is FaultKind.BUSY or code in _BUSY_CODES:
                return Fault(FaultKind.BUSY, fault.detail, wait=retry_after(reply.get("HTTPHeaders", {})))
            return fault
        if isinstance(cause, exceptions.ReadTimeoutError):
            return from_builtin(TimeoutError())
        if isinstance(cause, exceptions.NoCredentialsError):
            return Fault(FaultKind.DENIED, NO_CREDENTIALS)
        if isinstance(cause, exceptions.CredentialRetrievalError):
            busy = re.search(r"non 200 response \(?(429|5\d\d)", str(cause))  # From a container's agent.
            kind = FaultKind.BUSY if busy else FaultKind.UNREACHABLE
            return Fault(kind, f"credentials could not be loaded: {describe(cause)}")
        if isinstance(cause, exceptions.ConnectionError):
            return Fault(FaultKind.UNREACHABLE, describe(cause))
        if isinstance(cause, exceptions.HTTPClientError | exceptions.IncompleteReadError):
            return Fault(FaultKind.PASSING, describe(cause))
    return from_builtin(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that led to it. botocore keeps the one that it wraps among its arguments."""
    while isinstance(error, BaseException):
        yield error
        wrapped = error.kwargs.get("error") if isinstance(error, exceptions.BotoCoreError) else None
        error = error.__cause__ or wrapped


def _flatten(options: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in options.items():
        if name in ("client_kwargs", "config_kwargs", "s3_additional_kwargs") and isinstance(value, Mapping):
            flat.update({f"{name}.{inner}": part for inner, part in value.items()})
        elif (name, value) not in (("use_ssl", True), ("version_aware", False)):
            flat[name] = value
    flat = {name: value for name, value in flat.items() if value is not None}
    if others := sorted(flat.keys() - _HONOURED - _WITHOUT_EFFECT):
        raise Fault(FaultKind.UNSUPPORTED, f"storage_options has {', '.join(others)}")
    return {_SPELLINGS.get(name, name): value for name, value in flat.items()}


def _fsspec_defaults() -> Mapping[str, Any]:
    """What fsspec's own configuration says about S3. fsspec is imported only if it has any."""
    folder = os.path.expanduser(os.environ.get("FSSPEC_CONFIG_DIR", "~/.config/fsspec"))
    if not os.path.isdir(folder) and not any(name.startswith("FSSPEC_S3") for name in os.environ):
        return {}
    from fsspec.config import conf

    return dict(conf.get("s3", {}))
