"""s3fs's options and AWS's settings, translated for obstore. Everything here may block."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from asyncdata.storage.faults import Fault, Kind, describe

NO_CREDENTIALS = "no AWS credentials were found; for a public bucket, pass storage_options={'anon': True}"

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
_SWITCHES = (
    "use_fips_endpoint",
    "use_dualstack_endpoint",
    "ignore_configured_endpoint_urls",
)


class Settings:
    """Where a bucket is and who asks. Raises `UNSUPPORTED` for a setting that only s3fs would honour."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        given = _flatten({**_fsspec_defaults(), **options})
        self.endpoint = given.get("endpoint_url") or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        self.region = given.get("region") or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
        self._payer = bool(given.get("requester_pays"))
        _check_aws_settings(self.endpoint is not None)
        bundle, plain = _variable("AWS_CA_BUNDLE"), (self.endpoint or "").startswith("http://")
        self.certificates = Path(bundle).read_bytes() if bundle and not plain else None
        self.renewable = False
        self._keys: Callable[[], tuple[str, str, str | None]] | None = None
        if given.get("anon"):
            return
        keys = given.get("key"), given.get("secret"), given.get("token")
        if not any(keys) and "profile" not in given:
            keys = (
                _variable("AWS_ACCESS_KEY_ID"),
                _variable("AWS_SECRET_ACCESS_KEY"),
                _variable("AWS_SESSION_TOKEN"),
            )
        key, secret, token = keys
        if key and secret:
            self._keys = lambda: (key, secret, token)
        elif key or secret:
            raise Fault(Kind.DENIED, "an access key needs both its id and its secret")
        else:
            self._ask_botocore(given.get("profile"))

    def config(self) -> dict[str, Any]:
        """The store's configuration, with credentials that hold for at least ten minutes."""
        config: dict[str, Any] = {"region": self.region or "us-east-1", "request_payer": self._payer}
        if self.endpoint:
            # obstore reads both from the environment, and the second wins.
            config["endpoint"] = config["aws_endpoint_url_s3"] = self.endpoint.rstrip("/")
        if self._keys is None:
            return {**config, "skip_signature": True}
        try:
            key, secret, token = self._keys()
        except Exception as error:  # The service that renews credentials has its bad moments too.
            raise Fault(Kind.UNREACHABLE, f"credentials could not be renewed: {describe(error)}") from None
        if not all(
            part.isascii() and part.isprintable() for part in (key, token or "")
        ):  # obstore would panic.
            raise Fault(Kind.DENIED, "the access key or token holds a line break or another stray character")
        if token:
            config["session_token"] = token
        elif "AWS_SESSION_TOKEN" in os.environ:  # obstore would send it along with keys that it is not for.
            raise Fault(Kind.UNSUPPORTED, "AWS_SESSION_TOKEN is set, but does not belong to the keys in use")
        return {**config, "access_key_id": key, "secret_access_key": secret}

    def locate(self, bucket: str, timeout: float) -> None:
        """Ask for the bucket's region. S3 tells anyone, even in a refusal."""
        import urllib.error
        import urllib.request

        url = f"{(self.endpoint or 'https://s3.amazonaws.com').rstrip('/')}/{bucket}"
        try:
            reply = urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=timeout)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        except OSError as error:
            raise Fault(Kind.UNREACHABLE, describe(error)) from None
        with reply:
            self.region = reply.headers.get("x-amz-bucket-region") or self.region

    def _ask_botocore(self, profile: str | None) -> None:
        from botocore.session import Session

        session = Session(profile=profile)
        if (credentials := session.get_credentials()) is None:
            raise Fault(Kind.DENIED, NO_CREDENTIALS)
        self.region = self.region or session.get_config_variable("region")
        self._keys = lambda: credentials.get_frozen_credentials()[:3]
        self.renewable = True


def _flatten(options: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in options.items():
        if name in ("client_kwargs", "config_kwargs", "s3_additional_kwargs") and isinstance(value, Mapping):
            flat.update({f"{name}.{inner}": part for inner, part in value.items()})
        elif (name, value) not in (("use_ssl", True), ("version_aware", False)):
            flat[name] = value
    flat = {name: value for name, value in flat.items() if value is not None}
    if others := sorted(flat.keys() - _HONOURED - _WITHOUT_EFFECT):
        raise Fault(Kind.UNSUPPORTED, f"storage_options has {', '.join(others)}")
    return {_SPELLINGS.get(name, name): value for name, value in flat.items()}


def _fsspec_defaults() -> Mapping[str, Any]:
    """What fsspec's own configuration says about S3. fsspec is imported only if it has any."""
    folder = Path(os.environ.get("FSSPEC_CONFIG_DIR", "~/.config/fsspec"))
    if not os.path.isdir(os.path.expanduser(folder)) and not any(
        name.startswith("FSSPEC_S3") for name in os.environ
    ):
        return {}
    from fsspec.config import conf

    return dict(conf.get("s3", {}))


def _check_aws_settings(has_endpoint: bool) -> None:
    text = ""
    with contextlib.suppress(OSError):
        text = Path(os.path.expanduser(_variable("AWS_CONFIG_FILE") or "~/.aws/config")).read_text(
            errors="replace"
        )
    for name in (*_SWITCHES, "ca_bundle", "addressing_style", *(() if has_endpoint else ("endpoint_url",))):
        if name in text or (
            name in _SWITCHES and os.environ.get(f"AWS_{name.upper()}", "").lower() == "true"
        ):
            raise Fault(Kind.UNSUPPORTED, f"the AWS configuration sets {name}")


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
