"""Keeping credentials out of messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from asyncdata.errors import redact

_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|auth|cookie|connection_string", re.IGNORECASE)
_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CLIENT_SECRET",
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_SAS_TOKEN",
    "HF_TOKEN",
)
_INNER = re.compile(r"(?:AccountKey=|\bsig=|Bearer |Basic )([^;&\s]+)", re.IGNORECASE)
"""The part of a connection string, a signature or a header that may be quoted by itself."""
_SHORTEST = 8
"""Anything shorter is a placeholder such as "anon", which may well be part of an ordinary word."""


def scrub(text: str, options: Mapping[str, Any]) -> str:
    """`text` without the credentials that are in `options`, in the environment or in its URLs."""
    secrets = [*_secrets(options, False), *(os.environ.get(name, "") for name in _VARIABLES)]
    secrets += [inner for secret in secrets for inner in _INNER.findall(secret)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "...").replace(repr(secret)[1:-1], "...")
    return redact(text)


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _secrets(part, secret or _SECRET_NAME.search(str(name)) is not None)
    elif secret and isinstance(value, str):
        yield value
