"""Short digests of samples, by which a state knows its data again.

Saved states hold them, so they must be the same in every process and release. They look at a bounded part
of a value, and run none of its own code.
"""

import hashlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import PurePath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from asyncdata.order.shares import spread
from asyncdata.storage import unmasked

_PARTS = 16
_ELEMENTS = 64
_BUDGET = 256
"""The most parts of one sample that are looked at. A container divides it among its own."""
_ENDS = slice(512), slice(-512, None)
_LONGEST_PATH = 8192
_ROOTED = re.compile(r"[/\\~]|\.\.?[/\\]|[a-zA-Z]:[/\\]")
_URL = re.compile(r"[a-zA-Z][\w+.:-]*://")


def digest(samples: Iterable[Any]) -> str:
    return _hash(_summary(sample, _BUDGET) for sample in samples)


def digest_together(samples: Sequence[Any]) -> str:
    """Like `digest`, but it also tells paths apart by their folders below the one that they all share."""
    columns: defaultdict[str, list[str]] = defaultdict(list)
    for sample in samples:
        for field, text in _texts(sample, "", 2):
            columns[field].append(text)
    return _hash([digest(samples), *(_hash(_below_common(columns[field])) for field in sorted(columns))])


def _texts(value: Any, field: str, depth: int) -> Iterator[tuple[str, str]]:
    """The strings and paths of a sample, each with the name of the field that holds it."""
    if type(value := unmasked(value)) is str or issubclass(type(value), PurePath):
        yield field, str(value)[:_LONGEST_PATH]
    elif depth and type(value) in (list, tuple):
        for place, part in enumerate(value[:_PARTS]):
            yield from _texts(part, f"{field}.{place}", depth - 1)
    elif depth and type(fields := _fields(value) or value) is dict and len(fields) <= _BUDGET:
        for name, part in fields.items():
            if type(name) is str:
                yield from _texts(part, f"{field}.{name}", depth - 1)


def _below_common(texts: Iterable[str]) -> list[str]:
    """The folders of paths, without those that all begin with."""
    folders = [re.split(r"[/\\]", re.split("[?#]", text, maxsplit=1)[0])[:-1] for text in texts]
    common = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    return ["/".join(each[common:]) for each in folders]


def _fields(value: Any) -> dict[str, Any] | None:
    """Of a record. Other objects may hold what differs between processes, such as handles."""
    if type(value) is SimpleNamespace:
        return vars(value)
    declared = inspect.getattr_static(type(value), "__dataclass_fields__", None)
    if not isinstance(declared, dict):
        return None
    found = {name: inspect.getattr_static(value, name, None) for name in declared if declared[name].compare}
    for name, slot in found.items():
        if isinstance(slot, MemberDescriptorType):
            with suppress(AttributeError):
                found[name] = slot.__get__(value)
    return found


def _hash(texts: Iterable[str]) -> str:
    joined = "".join(f"{len(text)}:{text}" for text in texts)
    return hashlib.blake2b(joined.encode(errors="surrogatepass"), digest_size=6).hexdigest()


def _summary(value: Any, budget: int) -> str:
    """It calls the base type's methods, since a subclass may have its own."""
    kind = type(value := unmasked(value))
    if issubclass(kind, str):
        if (size := str.__len__(value)) <= _LONGEST_PATH:
            return "s" + _without_folder(str.__str__(value))
        return f"s{size} " + "".join(str.__getitem__(value, end) for end in _ENDS)
    if issubclass(kind, int):
        return f"i{int.__mod__(value, (1 << 127) - 1)}"
    if issubclass(kind, float):
        return "f" + float.hex(value)
    if kind in (bytes, bytearray):
        return f"b{len(value)} " + "".join(value[end].hex() for end in _ENDS)
    if issubclass(kind, PurePath) and kind.__module__.startswith("pathlib"):
        return "s" + str(value.name)
    if issubclass(kind, np.generic) and kind.__module__ == "numpy":
        plain = value.item()
        return "tlongdouble" if type(plain) is kind else _summary(plain, budget)
    if issubclass(kind, np.ndarray):
        return _array(np.ndarray.view(value, np.ndarray), budget)
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return _tensor(value)
    for sequence in (list, tuple, range):
        if issubclass(kind, sequence):
            base: Any = sequence
            size = base.__len__(value)
            parts = [base.__getitem__(value, index) for index in spread(size, min(_PARTS, budget))]
            return f"l{size} " + _hash(_summaries(parts, budget))
    for unordered, members in ((dict, dict.items), (set, set.__iter__), (frozenset, frozenset.__iter__)):
        if issubclass(kind, unordered):
            base = unordered
            size = base.__len__(value)
            parts = list(members(value)) if size <= budget else []  # Any choice would depend on the order.
            if unordered is dict:
                share = budget // max(2, size)
                return f"d{size} " + _hash(sorted(_summary(k, 0) + _summary(v, share) for k, v in parts))
            return f"u{size} " + _hash(sorted(_summaries(parts, budget)))
    if budget and (fields := _fields(value)):
        return _summary(fields, budget)
    return "t" + str(type.__dict__["__name__"].__get__(kind))


def _summaries(parts: list[Any], budget: int) -> list[str]:
    return [_summary(part, budget // max(2, len(parts))) for part in parts]


def _without_folder(text: str) -> str:
    """Of a path or URL only the last component, so that data may move and URLs may be signed anew."""
    if "\n" in text:
        return text
    if _URL.match(text):
        text = re.split("[?#]", text, maxsplit=1)[0]
    elif " " in text and not _ROOTED.match(text):
        return text
    return re.split(r"[/\\]", text.rstrip("/\\"))[-1]


def _array(array: np.ndarray[Any, Any], budget: int) -> str:
    most = _ELEMENTS if array.dtype.kind in "biuf" else min(_PARTS, budget)
    parts = [array.flat[index] for index in spread(array.size, most)]
    return f"a{array.shape} " + _hash(_summaries(parts, budget))


def _tensor(tensor: Any) -> str:
    if tensor.is_meta or tensor.is_nested or str(tensor.layout) != "torch.strided":
        return "tTensor"
    shape, tensor = tuple(tensor.shape), tensor.detach()
    places = (np.unravel_index(index, shape) for index in spread(tensor.numel(), _ELEMENTS))
    return f"a{shape} " + _hash(_summary(tensor[tuple(map(int, place))].item(), 0) for place in places)
