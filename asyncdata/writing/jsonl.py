"""One JSON value to a line."""

import json
from collections.abc import Mapping
from typing import Any

from asyncdata.errors import brief
from asyncdata.writing.encoder import BytesEncoder

_NESTING = (dict, list, tuple)


class JsonlEncoder(BytesEncoder):
    def encode(self, sample: Any, index: int) -> tuple[list[bytes], int]:
        line = json_bytes(sample) + b"\n"
        return [line], len(line)


def json_bytes(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
    _check_keys(value)
    return text.encode("utf-8", "backslashreplace")  # For half a surrogate pair, that is JSON's own escape.


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        _check_keys(plain := dict(value))
        return plain
    if hasattr(value, "tolist") and not isinstance(value, memoryview):
        return value.tolist()
    raise TypeError(f"JSON cannot hold {brief(value)}")


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"JSON would turn the key {brief(key)} into a str")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for part in value:
            if isinstance(part, _NESTING):
                _check_keys(part)
