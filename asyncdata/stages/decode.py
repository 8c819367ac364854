"""Bytes into values, by extension."""

import dataclasses
import io
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from asyncdata import checks
from asyncdata.errors import Error, FormatError, brief, redact
from asyncdata.media.images import EXTENSIONS, Image, is_image
from asyncdata.order.randomness import uniforms
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Chunk, Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Upstream
from asyncdata.pipeline.operator import Kind, Part, operator
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.segment import Seed
from asyncdata.runtime.buffers import Rows
from asyncdata.runtime.cores import rank_cores
from asyncdata.runtime.tasks import Step
from asyncdata.stages.map import Map, Options
from asyncdata.stages.rows import get_field
from asyncdata.storage import Blob

Decoder: TypeAlias = Callable[[bytes], Any]
_Row: TypeAlias = Callable[[Any, tuple[int, ...]], Any]
"""Gives the place in its batch for a field of this shape, or None."""

_MOST_UNMATCHED = 100
_MOST_NAMES = 1024
_CELL = frozenset({"bytes", "path"})


def decode(**by_extension: Any) -> Stage[Any, Any]:
    """Decode the bytes in each WebDataset sample by their extensions, or a `Blob` by its URL's.

    Images go through `Image()`, on this rank's share of the cores. `json`, `txt`, `cls` and `npy` become a
    value, text, a number and an array. Anything else stays bytes, pickles included. A cell of `bytes` and
    `path`, as the Hugging Face Hub stores files, counts as a file of that name.

    Args:
        by_extension: An `Image` or a function of the bytes to use instead, or None to leave them. A key may
            be a field's whole name, and `image` stands for every image. It takes the options of `map` too.
    """
    options: Any = {name: by_extension.pop(name) for name in Options.__annotations__ if name in by_extension}
    for extension, decoder in by_extension.items():
        if decoder is not None:
            checks.function(f"decode's {extension}", decoder)
    decoders = _Decoders({name.lower(): fn for name, fn in by_extension.items()})
    stage = _Decode.checked(decoders, options, elastic="concurrency" not in options)
    return Stage(_MatchCheck(whole=stage), stage) if any(by_extension.values()) else Stage(stage)


def _text(data: bytes) -> str:
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _number(data: bytes) -> int:
    return int(data if data.isdigit() else _text(data))


def _array(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


_DEFAULTS: dict[str, Decoder] = {
    "image": Image(),
    "txt": _text,
    "text": _text,
    "json": json.loads,
    "cls": _number,
    "npy": _array,
}


@dataclass(frozen=True)
class _Decoders:
    given: dict[str, Decoder | None]
    _keys: dict[Any, str | None] = dataclasses.field(default_factory=dict, compare=False)

    def __call__(self, item: Any, seed: Seed | None = None, row: _Row | None = None) -> Any:
        if isinstance(item, Blob):
            return self._decode(name := _file_name(item), self._key(name), item.data, seed, row)
        if type(item) is not dict and not isinstance(item, Mapping):
            raise TypeError(f"decode needs a dict or a Blob, not {brief(item)}.")
        decoded = dict(item)
        for name, value in item.items():
            if isinstance(value, bytes):
                decoded[name] = self._decode(name, self._key(name), value, seed, row)
            elif type(value) is dict:
                decoded[name] = self._cell(name, value, seed, row)
            elif type(value) is list and value and _is_cell(value[0]):
                decoded[name] = [self._cell(name, cell, seed, None) for cell in value]
        return decoded

    def files(self, item: Any) -> Iterator[tuple[Any, str | None]]:
        """The name of each of an item's files, and the key of its decoder."""
        if isinstance(item, Blob):
            yield (name := _file_name(item)), self._key(name)
        for name, value in item.items() if isinstance(item, Mapping) else ():
            if isinstance(value, bytes):
                yield name, self._key(name)
            elif _is_cell(cell := value[0] if type(value) is list and value else value):
                yield name, self._cell_key(name, cell)

    def _key(self, name: Any) -> str | None:
        """Among those given, or else among the defaults."""
        if name not in self._keys:
            extension = (whole := str(name).lower()).rpartition(".")[2]
            kind = "image" if extension in EXTENSIONS else None
            default = kind or (extension if extension in _DEFAULTS and extension != "image" else None)
            key = next((key for key in (whole, extension, kind) if key in self.given), default)
            if len(self._keys) >= _MOST_NAMES:
                return key
            self._keys[name] = key
        return self._keys[name]

    def _cell_key(self, name: Any, cell: dict[str, Any]) -> str | None:
        if (whole := str(name).lower()) in self.given:
            return whole
        return self._key(str(cell["path"]).rpartition(".")[2]) or (
            "image" if is_image(cell["bytes"]) else None
        )

    def _cell(self, name: Any, cell: Any, seed: Seed | None, row: _Row | None) -> Any:
        key = self._cell_key(name, cell) if _is_cell(cell) else None
        if key is None or (key in self.given and self.given[key] is None):
            return cell
        return self._decode(name, key, cell["bytes"], seed, row)

    def _decode(self, name: Any, key: str | None, data: bytes, seed: Seed | None, row: _Row | None) -> Any:
        if key is None or (decoder := self.given[key] if key in self.given else _DEFAULTS[key]) is None:
            return data
        if key in self.given and not isinstance(decoder, Image):
            return decoder(data)
        try:
            if not isinstance(decoder, Image):
                return decoder(data)
            # Every image of a sample gets the same numbers, so that a photo and its mask stay aligned.
            draw, shape = seed and uniforms(*seed), decoder.shape
            return decoder.decode(data, draw, row(name, shape) if row and shape else None)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise FormatError(f"{name!r} cannot be decoded: {error}") from error


def _file_name(blob: Blob) -> str:
    return redact(blob.url).removesuffix("?...").rpartition("/")[2]


def _is_cell(value: Any) -> bool:
    return type(value) is dict and value.keys() == _CELL and isinstance(value["bytes"], bytes)


@operator
class _Decode(Map):
    name = "decode"
    fn: _Decoders
    elastic: bool = dataclasses.field(default=False, repr=False)
    """The user has not set `concurrency`."""

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        if self.is_guarded or self.seed_globals:
            return super().step(ctx, seed)
        decoders, concurrency = self.fn, self.concurrency
        own = [name for name, decoder in decoders.given.items() if decoder and not isinstance(decoder, Image)]
        if self.elastic and (self._images or not own):
            concurrency = -(-ctx.resources.shared(rank_cores, rank_cores) // ctx.processes)
            lock = ctx.resources.shared((_Decode, id(self)), threading.Lock)
            decoders = _Decoders(
                decoders.given | {name: partial(_locked, lock, decoders.given[name]) for name in own}
            )
        step = replace(self.step_of(decoders, ctx, seed), concurrency=concurrency, elastic=self.elastic)
        if not ctx.demand.rows or self.field is not None or self.into is not None:
            return step
        rows, random = Rows(ctx.resources.buffers, ctx.demand.rows), self.random

        def into_batch(item: Any, index: int) -> Any:
            return decoders(item, seed(index) if random else None, partial(rows.row, index))

        return replace(step, fn=into_batch, indexed=True)

    def describe(self, replayed: bool) -> dict[str, Json]:
        # The keys of later random stages depend on how many come before them.
        return super().describe(replayed) | ({"random": True} if self.random_argument else {})

    @property
    def random_argument(self) -> Callable[[Seed], Any] | None:
        return tuple if any(image.random for image in self._images) else None

    @property
    def _images(self) -> list[Image]:
        return [decoder for decoder in self.fn.given.values() if isinstance(decoder, Image)]


def _locked(lock: threading.Lock, decoder: Any, data: bytes) -> Any:
    """Only `Image` uses more than one core unasked."""
    with lock:
        return decoder(data)


@display.arguments.register
def _arguments(stage: _Decode) -> dict[str, Any]:
    options = {name: value for name, value in display.field_values(stage).items() if name != "fn"}
    return {**stage.fn.given, **options}


@operator
class _MatchCheck(Part):
    """Refuses decoders under names that the data does not have. It holds items back until it can tell."""

    name = "decode"
    kind = Kind.TRANSPARENT
    whole: _Decode = dataclasses.field(kw_only=True)

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        # What a resume has left of a pass may rightly lack a field that only some samples have.
        held: list[Chunk] | None = [] if source.origin.position is None else None
        undecoded: dict[Any, None] = {}
        count = 0
        while True:
            try:
                chunk = await source.read()
            except Exception:
                for earlier in held or ():
                    yield earlier
                raise
            if held is None and chunk:
                yield chunk
            elif held is not None and chunk:
                held.append(chunk)
                items = [item for item in chunk.items if item is not None][: _MOST_UNMATCHED - count]
                count += len(items)
                matched = self._look(items, undecoded)
                if undecoded and not matched and count == _MOST_UNMATCHED:
                    raise self._refusal(undecoded, count)
                if matched or not undecoded:
                    ready, held = held, None if matched or count == _MOST_UNMATCHED else []
                    while ready:
                        yield ready.pop(0)
            elif held:
                raise self._refusal(undecoded, count)
            else:
                return

    def _look(self, items: list[Any], undecoded: dict[Any, None]) -> bool:
        """Whether a decoder of the user's matches. Otherwise note the names that have none."""
        stage = self.whole
        for item in items:
            with suppress(KeyError, TypeError):  # The stage itself reports a missing field.
                for name, key in stage.fn.files(
                    item if stage.field is None else get_field(item, stage.field)
                ):
                    if key is None:
                        undecoded[name] = None
                    elif stage.fn.given.get(key):
                        return True
        return False

    def _refusal(self, undecoded: dict[Any, None], count: int) -> Error:
        given = [name for name, decoder in self.whole.fn.given.items() if decoder]
        return Error(
            f"decode was given {brief(given)}, but nothing in the first {count} samples has such a name or "
            f"extension, and these stay bytes: {', '.join(map(brief, list(undecoded)[:50]))}. Name the "
            "decoder after its field, or give None for each field that should stay bytes."
        )
