"""The stage that turns bytes into values."""

import dataclasses
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from asyncdata import checks
from asyncdata.errors import Error, brief
from asyncdata.media.decoder import MediaDecoder
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Chunk, Chunks, Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Kind, Part, operator
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.upstream import Upstream
from asyncdata.runtime.buffers import Rows
from asyncdata.runtime.cores import rank_cores
from asyncdata.runtime.executor import Step
from asyncdata.runtime.seeds import Seed, seeder
from asyncdata.stages.decoders import Decoders
from asyncdata.stages.map import Map, Options
from asyncdata.stages.row_fields import get_field

MOST_UNMATCHED = 100
_CALLS_A_CORE = 8
"""For a decoder that reads ranges: a clip takes about ten requests in a row, which outlast its decoding."""

_thread = threading.local()
"""Its `seeds` are for the fields of the sample that this thread is decoding."""


def decode(**by_extension: Any) -> Stage[Any, Any]:
    """Decode the bytes in each WebDataset sample by their extensions, or a `Blob` by its URL's.

    Images go through `Image()`, on this rank's share of the cores. `json`, `txt`, `cls` and `npy` become a
    value, text, a number and an array. Anything else stays bytes, pickles included. A cell of `bytes` and
    `path`, as the Hugging Face Hub stores files, counts as a file of that name. `Video` also takes a
    `File`, and reads only the ranges that it needs.

    Args:
        by_extension: A media decoder such as `Image` or a function of the bytes to use instead, or None to
            leave them. A key may be a field's whole name, and `image`, `audio` and `video` stand for every
            file of their kind. It takes the options of `map` too.
    """
    options: Any = {name: by_extension.pop(name) for name in Options.__annotations__ if name in by_extension}
    for extension, decoder in by_extension.items():
        if decoder is not None:
            checks.function(f"decode's {extension}", decoder)
        if isinstance(decoder, type) and issubclass(decoder, MediaDecoder):
            raise TypeError(f"decode's {extension} must be {decoder.__name__}(...), not the class itself.")
    decoders = Decoders({name.lower(): fn for name, fn in by_extension.items()})
    if options.get("resource") and not decoders.own:
        raise TypeError("decode's resource is for functions of your own, and it has been given none.")
    stage = _Decode.checked(decoders, options, elastic="concurrency" not in options)
    return Stage(MatchCheck(whole=stage), stage) if any(by_extension.values()) else Stage(stage)


@operator
class _Decode(Map):
    name = "decode"
    fn: Decoders
    elastic: bool = dataclasses.field(default=False, repr=False)
    """The user has not set `concurrency`."""

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        if self.has_call_options or self.resource or self.seed_globals:
            return super().step(ctx, seed)
        decoders, concurrency = self.fn, self.concurrency
        own, seeded, cores = decoders.own, self.seeds_items(ctx), None
        if self.elastic and (self._media or not own):
            concurrency = -(-ctx.resources.shared(rank_cores, rank_cores) // ctx.processes)
            if decoders.reads_ranges:
                cores = ctx.resources.shared((_Decode, "cores"), partial(threading.Semaphore, concurrency))
                concurrency *= _CALLS_A_CORE
            lock = ctx.resources.shared((_Decode, id(self)), threading.Lock)
            own = {name: partial(_locked, lock, decoder) for name, decoder in own.items()}
        if seeded:  # One by one, so that a media decoder takes no turn.
            own = {name: partial(_seeded, id(self), decoder) for name, decoder in own.items()}
        decoders = Decoders(decoders.given | own, cores)
        step = replace(self._step_with(decoders, ctx, seed), concurrency=concurrency, elastic=self.elastic)
        return _with_item_seeds(step, seed) if seeded else step

    def _step_with(self, decoders: Decoders, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        step = self.step_of(decoders, ctx, seed)
        if not ctx.demand.rows or self.field is not None or self.into is not None:
            return step
        rows, random = Rows(ctx.resources.buffers, ctx.demand.rows), self.random

        def into_batch(item: Any, index: int) -> Any:
            return decoders(item, seed(index) if random else None, partial(rows.row, index))

        return replace(step, fn=into_batch, indexed=True)

    def seeds_whole_calls(self, ctx: RunContext) -> bool:
        return bool(self.has_call_options or self.resource) and self.seeds_items(ctx)

    def passing_resource(self, fn: Any, bind: Callable[[Any], Any]) -> Any:
        return Decoders(fn.given | {name: bind(decoder) for name, decoder in fn.own.items()})

    @property
    def fails_alike(self) -> bool:
        return super().fails_alike or not (self.fn.own or self.timeout or self.fn.reads_ranges)

    @property
    def users_code(self) -> object:
        return (self.executor == "thread" and self.fn.own) or None

    def describe(self, replayed: bool) -> dict[str, Json]:
        # The keys of later random stages depend on how many come before them.
        return super().describe(replayed) | ({"random": True} if self.random_argument else {})

    @property
    def random_argument(self) -> Callable[[Seed], Any] | None:
        return tuple if any(each.random for each in self._media) else None

    @property
    def _media(self) -> list[MediaDecoder]:
        return [decoder for decoder in self.fn.given.values() if isinstance(decoder, MediaDecoder)]


def _locked(lock: threading.Lock, decoder: Any, data: bytes) -> Any:
    """Only media decoders use more than one core unasked."""
    with lock:
        return decoder(data)


def _with_item_seeds(step: Step, seed: Callable[[int], Seed]) -> Step:
    def decode_item(item: Any, index: int) -> Any:
        first, number = seed(index)
        _thread.seeds = ((key, number) for key in itertools.count(first))
        return step.fn(item, index) if step.indexed else step.fn(item)

    return replace(step, fn=decode_item, indexed=True)


def _seeded(stage: int, decoder: Any, data: bytes) -> Any:
    return seeder.call_seeded(stage, next(_thread.seeds), decoder, data)


@display.arguments.register
def _arguments(stage: _Decode) -> dict[str, Any]:
    options = {name: value for name, value in display.field_values(stage).items() if name != "fn"}
    return {**stage.fn.given, **options}


@operator
class MatchCheck(Part):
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
                items = [item for item in chunk.items if item is not None][: MOST_UNMATCHED - count]
                count += len(items)
                matched = self.look(items, undecoded)
                if undecoded and not matched and count == MOST_UNMATCHED:
                    raise self.refusal(undecoded, count)
                if matched or not undecoded:
                    ready, held = held, None if matched or count == MOST_UNMATCHED else []
                    while ready:
                        yield ready.pop(0)
            elif held:
                raise self.refusal(undecoded, count)
            else:
                return

    def look(self, items: list[Any], undecoded: dict[Any, None]) -> bool:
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

    def refusal(self, undecoded: dict[Any, None], count: int) -> Error:
        given = [name for name, decoder in self.whole.fn.given.items() if decoder]
        return Error(
            f"decode was given {brief(given)}, but nothing in the first {count} samples has such a name or "
            f"extension, and these stay bytes: {', '.join(map(brief, list(undecoded)[:50]))}. Name the "
            "decoder after its field, or give None for each field that should stay bytes."
        )
