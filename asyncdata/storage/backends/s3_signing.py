"""GET requests for S3, signed with AWS's Signature Version 4. It is pure."""

import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import Any

_NO_BODY = hashlib.sha256().hexdigest()


class Signer:
    """`config` is obstore's. What is the same for all the requests of one second is worked out once."""

    def __init__(self, host: str, config: Mapping[str, Any]) -> None:
        self._config, self._second = config, -1
        self._headers = {"host": host}
        if config.get("request_payer"):
            self._headers["x-amz-request-payer"] = "requester"
        if token := config.get("session_token"):
            self._headers["x-amz-security-token"] = token

    def request(self, path: str, etag: str | None, now: float) -> bytes:
        """`path` is percent-encoded already."""
        if int(now) != self._second:
            self._prepare(int(now))
        head = f"GET {path} HTTP/1.1\r\nuser-agent: asyncdata\r\n{self._lines}"
        if etag:
            head += f"if-match: {etag}\r\n"
        if self._config.get("skip_signature"):
            return f"{head}\r\n".encode()
        digest = hashlib.sha256(f"GET\n{path}\n\n{self._canonical}".encode()).hexdigest()
        mac = self._mac.copy()
        mac.update(digest.encode())
        return f"{head}{self._authorization}{mac.hexdigest()}\r\n\r\n".encode()

    def _prepare(self, second: int) -> None:
        config, stamp = self._config, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
        headers = sorted({**self._headers, "x-amz-content-sha256": _NO_BODY, "x-amz-date": stamp}.items())
        self._second, self._lines = second, "".join(f"{name}: {value}\r\n" for name, value in headers)
        if config.get("skip_signature"):
            return
        names = ";".join(name for name, _ in headers)
        self._canonical = "".join(f"{name}:{value}\n" for name, value in headers) + f"\n{names}\n{_NO_BODY}"
        scope, key = (
            f"{stamp[:8]}/{config['region']}/s3/aws4_request",
            f"AWS4{config['secret_access_key']}".encode(),
        )
        for part in scope.split("/"):
            key = hmac.digest(key, part.encode(), "sha256")
        self._mac = hmac.new(key, f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n".encode(), "sha256")
        self._authorization = (
            f"authorization: AWS4-HMAC-SHA256 Credential={config['access_key_id']}/{scope}, "
            f"SignedHeaders={names}, Signature="
        )
