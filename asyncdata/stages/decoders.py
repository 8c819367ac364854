"""Which decoder each field of a sample gets, by its name, and the default ones."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from asyncdata.errors import Fatal, FormatError, StorageError, brief
from asyncdata.formats.json import load_json
from asyncdata.formats.npy import load_array
from asyncdata.formats.placeholders import refuse_pointer
from asyncdata.media.decoder import KINDS, MediaDecoder, kind_of
from asyncdata.media.images import Image
from asyncdata.order.randomness import uniforms
from asyncdata.runtime.seeds import Seed
from asyncdata.runtime.threads import with_turn
from asyncdata.storage import Blob, File
from asyncdata.storage.file import unsigned

Decoder: TypeAlias = Callable[[bytes], Any]
_Row: TypeAlias = Callable[[Any, tuple[int, ...]], Any]
"""Gives the place in its batch for a field of this shape, or None."""

_MOST_NAMES = 1024
_CELL = frozenset({"bytes", "path"})


def _text(data: bytes) -> str:
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _number(data: bytes) -> int:
    return int(data if data.isdigit() else _text(data))


_DEFAULTS: dict[str, Decoder] = {
    "image": Image(),
    "txt": _text,
    "text": _text,
    "json": load_json,
    "cls": _number,
    "npy": load_array,
}


@dataclass(frozen=True)
class Decoders:
    given: dict[str, Decoder | None]
    cores: threading.Semaphore | None = dataclasses.field(default=None, compare=False)
    """Bounds the media decoders at work, where more calls are in flight to wait for a store."""
    _keys: dict[Any, str | None] = dataclasses.field(default_factory=dict, compare=False)
    _quick: dict[Any, Decoder | None] = dataclasses.field(default_factory=dict, compare=False)
    """For the known names whose bytes stay, or need only a default function."""

    @property
    def own(self) -> dict[str, Decoder]:
        """The user's functions."""
        return {
            name: each for name, each in self.given.items() if each and not isinstance(each, MediaDecoder)
        }

    @property
    def reads_ranges(self) -> bool:
        """Whether any decoder takes a `File`."""
        return any(map(_reads_ranges, self.given.values()))

    def __call__(self, item: Any, seed: Seed | None = None, row: _Row | None = None) -> Any:
        if type(item) is not dict and not isinstance(item, Mapping):
            if isinstance(item, Blob):
                refuse_pointer(item.url, item.data)
                return self._decode(name := _file_name(item), self._key(name), item.data, seed, row)
            if isinstance(item, File):
                if key := self._file_key(name := _file_name(item), item):
                    return self._decode(name, key, item, seed, row)
                raise TypeError(f"{brief(item)} has no bytes yet, and no Video takes it: put fetch first.")
            raise TypeError(f"decode needs a dict or a Blob, not {brief(item)}.")
        decoded, quick = dict(item), self._quick
        for name, value in item.items():
            if type(value) is str:
                continue
            if type(value) is bytes and name in quick:
                try:
                    if decoder := quick[name]:
                        decoded[name] = decoder(value)
                    continue
                except Exception:
                    pass  # It fails again below, where the error is worded.
            if isinstance(value, bytes):
                decoded[name] = self._decode(name, self._key(name), value, seed, row)
            elif type(value) is dict or type(value) is File:
                decoded[name] = self._value(name, value, seed, row)
            elif type(value) is list:
                decoded[name] = self._list(name, value, seed)
        return decoded

    def files(self, item: Any) -> Iterator[tuple[Any, str | None]]:
        """The name of each of an item's files, and the key of its decoder."""
        if isinstance(item, Blob):
            yield (name := _file_name(item)), self._key(name)
        for name, value in item.items() if isinstance(item, Mapping) else ():
            found = self._sort(name, _first(value) if type(value) is list else value)
            if found and (self.reads_ranges or type(found[1]) is not File):
                yield name, found[0]

    def _sort(self, name: Any, value: Any) -> tuple[str | None, Any] | None:
        """If a value stands for a file: the key of its decoder, and what that is given."""
        if isinstance(value, bytes):
            return self._key(name), value
        if _is_cell(value):
            return self._cell_key(name, value), value["bytes"]
        if type(value) is File:
            return self._file_key(name, value), value
        return (key, value) if (key := self._other_key(name, value)) else None

    def _list(self, name: Any, values: list[Any], seed: Seed | None) -> list[Any]:
        if not (found := self._sort(name, first := _first(values))):
            return values
        if not isinstance(first, bytes):
            return [self._value(name, value, seed, None) for value in values]
        # No default applies: a list of bytes is as often one of tokens or ids, as in a TFRecord.
        if (key := found[0]) not in self.given:
            return values
        return [self._decode(name, key, v, seed, None) if isinstance(v, bytes) else v for v in values]

    def _value(self, name: Any, value: Any, seed: Seed | None, row: _Row | None) -> Any:
        key, data = self._sort(name, value) or (None, None)
        if key and self.given.get(key, True) is not None:
            return self._decode(name, key, data, seed, row)
        if type(value) is File and isinstance(decoder := self.given.get(self._key(name) or ""), MediaDecoder):
            raise Fatal(f"{name!r} is a File, and {decoder!r} takes only bytes. Put fetch first.")
        return value

    def _key(self, name: Any) -> str | None:
        """Among those given, or else among the defaults."""
        if name not in self._keys:
            extension = (whole := str(name).lower()).rpartition(".")[2]
            kind = KINDS.get(extension)
            default = kind or (extension if extension != "image" else None)
            default = default if default in _DEFAULTS else None
            key = next((key for key in (whole, extension, kind) if key in self.given), default)
            if len(self._keys) >= _MOST_NAMES:
                return key
            self._keys[name] = key
            if key is None or (key in self.given and self.given[key] is None):
                self._quick[name] = None
            elif key not in self.given and not isinstance(_DEFAULTS[key], MediaDecoder):
                self._quick[name] = _DEFAULTS[key]
        return self._keys[name]

    def _file_key(self, name: Any, file: File) -> str | None:
        """By its field, or else by its own name. Only a decoder that reads ranges is given a `File`."""
        key = self._key(name) or self._key(_file_name(file).rpartition(".")[2])
        return key if key and _reads_ranges(self.given.get(key)) else None

    def _cell_key(self, name: Any, cell: dict[str, Any]) -> str | None:
        if (whole := str(name).lower()) in self.given:
            return whole
        if key := self._key(str(cell.get("path")).rpartition(".")[2]):
            return key
        kind = kind_of(cell["bytes"])
        return kind if kind in self.given or kind in _DEFAULTS else None

    def _other_key(self, name: Any, cell: Any) -> str | None:
        """Of the media decoder that was given for a cell with only a path, or with decoded samples."""
        if type(cell) is not dict:
            return None
        is_sound = "sampling_rate" in cell and ("array" in cell or "bytes" in cell)
        if not (is_sound or ("path" in cell and cell.keys() <= _CELL)):
            return None
        keys = str(name).lower(), self._key(str(cell.get("path")).rpartition(".")[2]), is_sound and "audio"
        key = next((key for key in keys if key and key in self.given), None)
        return key if key and isinstance(self.given[key], MediaDecoder) else None

    def _decode(self, name: Any, key: str | None, data: Any, seed: Seed | None, row: _Row | None) -> Any:
        if key is None or (decoder := self.given[key] if key in self.given else _DEFAULTS[key]) is None:
            return data
        if key in self.given and not isinstance(decoder, MediaDecoder):
            return decoder(data)
        try:
            if not isinstance(decoder, MediaDecoder):
                return decoder(data)
            # Every file of a sample gets the same numbers, so that a photo and its mask stay aligned.
            draw, shape = seed and uniforms(*seed), decoder.shape
            if type(data) is dict:
                return decoder._other_cell(data, draw)
            out = row(name, shape) if row and shape else None
            if type(data) is File:
                with data.open() as file, with_turn(self.cores):  # It gives that up to wait for a range.
                    return decoder.decode(cast(Any, file), draw, out)
            with self.cores or nullcontext():
                return decoder.decode(data, draw, out)
        except (ImportError, MemoryError, StorageError, Fatal):
            raise
        except Exception as error:
            raise FormatError(f"{name!r} cannot be decoded: {error}") from error


def _reads_ranges(decoder: Any) -> bool:
    return isinstance(decoder, MediaDecoder) and decoder._reads_ranges


def _file_name(file: Blob | File) -> str:
    return unsigned(file.url).removesuffix("?...").rpartition("/")[2]


def _first(values: list[Any]) -> Any:
    """What stands for a list. A table's may begin with nulls, or with cells that have no bytes."""
    for value in values:
        if type(value) is dict and "bytes" in value and value.keys() <= _CELL:
            return next(filter(_is_cell, values), value)
        if value is not None:
            return value
    return None


def _is_cell(value: Any) -> bool:
    return type(value) is dict and isinstance(value.get("bytes"), bytes) and value.keys() <= _CELL
