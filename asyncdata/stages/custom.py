"""Users' own async generators as stages."""

import asyncio
import functools
import inspect
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from time import monotonic
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from asyncdata import checks
from asyncdata.errors import StateError, blame, brief, name_sample, warn
from asyncdata.order.randomness import derive
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Mark, Origin, Position
from asyncdata.pipeline.context import Context, RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.origins import flattened
from asyncdata.pipeline.pipeline import Stage
from asyncdata.pipeline.upstream import Upstream
from asyncdata.runtime.functions import pull
from asyncdata.runtime.signals import Signal
from asyncdata.runtime.sizing import MOST_BYTES, weigh
from asyncdata.sources.copies import as_given

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)

_NUMBERS = (bool, int, float)
_MOST_PRELOADED = 16 * MOST_BYTES
_UNREPEATABLE = (
    "Restarted at its last save(), the generator does not give the same items again. It must call save() "
    "after yielding all that comes of the items it has read, and save all that it needs to go on. If its "
    "outputs depend on timing, it must save after each."
)


@dataclass(frozen=True, slots=True)
class _Restart:
    """A place at which the generator can start again."""

    saved: str | None
    """The JSON text of its value, or None at the start of the epoch."""
    input: Mark
    count: int
    """The inputs read before it."""


class Input(Generic[T_co]):
    """The items that a `@stage` generator reads, with `async for` or `anext`. A cancelled wait loses nothing.

    Attributes:
        saved: The value of the `save` at which the generator is being restarted, otherwise None.
        context: The seed, epoch and lane.
    """

    def __init__(self, source: Upstream, context: Context, saved: str | None) -> None:
        self.saved: Any = None if saved is None else json.loads(saved)
        self.context = context
        self._source = source
        self._items: list[Any] = []
        self._used = 0
        self._restart = _Restart(saved, source.mark(0), 0)
        self._read: list[Origin] = []  # Since the previous output, if the context asks for origins.
        self._last: Origin = ()
        self._refilling = asyncio.Lock()
        self._waiting = False
        """Whether the latest request for an item is pending, or was given up."""
        self._saved_at = monotonic()
        self._suspended = False
        """While the generator stands at a yield, its tasks get no item, which its next `save` would miss."""
        self._pause: tuple[int, float] | None = None
        """During a replay: the count at which the input had no more to give, and for how long at most."""
        self._change = Signal()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        if self._used == len(self._items) or self._suspended or self._pause:
            await self._wait()
        self._used += 1
        item: T_co = self._items[self._used - 1]
        if self._source.origins:
            self._last = self._source.origins[self._count - 1]
            self._read.append(self._last)
        return item

    def save(self, value: Any = None) -> None:
        """Declare that the generator, started afresh on the unread items, needs only `value` to go on.

        Call it after yielding everything that comes of the items read so far. `value` must be JSON, and is
        copied now.
        """
        text = checks.json_text("What a stage saves", value)
        self._restart = _Restart(text, self._source.mark(self._count), self._count)
        self._saved_at = monotonic()

    async def _wait(self) -> None:
        """Until an item may be given."""
        self._waiting = True
        async with self._refilling:
            if self._used == len(self._items):
                self._source.forget(self._source.count)
                if (items := await anext(self._source, None)) is None:
                    self._waiting = False
                    raise StopAsyncIteration
                self._items, self._used = items, 0
            if self._pause and self._pause[0] == self._count:
                await self._change.until(lambda: not self._pause, self._pause[1])
            await self._change.until(lambda: not self._suspended)
        self._waiting = False

    async def _replay(self, count: int, waited: int) -> None:
        """Give `count` items without a wait, and then pause, so that a timeout falls where it fell before.

        A generator that reads on after the pause does not repeat itself, and is refused.
        """
        self._pause, weight = (count, 1 + 2 * waited), 0
        while self._source.count < count and weight < _MOST_PRELOADED:
            if (items := await anext(self._source, None)) is None:
                return
            self._items += items
            weight += len(items) * weigh(items[0])

    def _waited(self) -> int:
        """If an output comes while an item is awaited: the whole seconds since the last save."""
        return max(1, math.ceil(monotonic() - self._saved_at)) if self._waiting else 0

    def _take_origin(self) -> Origin:
        """That of the output just yielded."""
        read, self._read = self._read, []
        return flattened(read) if len(read) > 1 else self._last

    @property
    def _count(self) -> int:
        return self._source.count - len(self._items) + self._used


def stage(fn: Callable[Concatenate[Input[T], P], AsyncIterator[U]]) -> Callable[P, Stage[T, U]]:
    """Turn an async generator function, whose first argument is its `Input`, into a maker of stages.

    A resume restarts the generator at its last `Input.save`, and drops what it had delivered since. One
    that never saves is replayed from the start of the epoch. It runs on the event loop, so it must not block.

    An output's `origins` are those of the inputs read since the previous output, or else of the last one that
    the generator has read since it was started or restarted.
    """
    if not inspect.isasyncgenfunction(fn):
        raise TypeError(f"@stage needs an `async def` function that yields, not {brief(fn)}.")
    signature = inspect.signature(fn)

    @functools.wraps(fn)
    def make(*args: P.args, **kwargs: P.kwargs) -> Stage[T, U]:
        try:
            signature.bind(None, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{brief(fn)}: {error}") from None
        return Stage(_Custom(make, args, kwargs))

    return make


@operator
class _Custom(Operator):
    """Its state is `[saved text, outputs delivered since, inputs read since]`.

    If a timeout has caused the last output, the seconds since the save follow.
    """

    name = "stage"
    kind = Kind.BUFFERING
    maker: Any
    """The decorated function, since that is what pickle finds under the generator's name."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    async def supply(self, ctx: RunContext, *inputs: Node) -> None:
        await super().supply(ctx, *inputs)  # A user's generator may yield without any input.

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        saved, delivered, read, *waited = state or (None, 0, 0)
        if saved is None and delivered and read > 1:  # A save follows the yields of the first input.
            warn(f"{self!r} has not called save() yet, so it is replayed from the start of the epoch.")
        given: Input[Any] = Input(source, ctx.public, saved)
        source.run_ahead(0)  # In a task of its own, which the generator's timeouts cannot cancel.
        if delivered == 1:
            await given._replay(read, sum(waited))
        outputs = self._outputs(given, delivered, read)
        async with aclosing(pull(outputs, ctx.resources.threads, quota=ctx.quota)) as lists:
            async for entries in lists:
                items, restarts, counts, reads, waits, checks, origins = zip(*entries, strict=True)
                after = functools.partial(_position, restarts, counts, reads, waits, checks)
                yield Chunk(list(items), after, list(origins) if ctx.origins else None)

    async def _outputs(
        self, given: Input[Any], drop: int, read: int
    ) -> AsyncGenerator[tuple[Any, ...], None]:
        restart, since = given._restart, 0
        try:
            async with aclosing(self.maker.__wrapped__(given, *self.args, **self.kwargs)) as items:
                async for item in items:
                    restart, since = given._restart, since + 1 if given._restart is restart else 1
                    origin = given._take_origin() if given._read else given._last
                    if not drop:
                        if not (given._used and item is given._items[given._used - 1]):
                            item = [item]
                            item = as_given(item)
                        count = given._count
                        check, given._suspended = given._source.check(restart.count, count), True
                        try:
                            yield item, restart, since, count, given._waited(), check, origin
                        finally:
                            given._suspended = False
                    elif not (drop := drop - 1) and given._count != read:
                        raise StateError(_UNREPEATABLE)
                    given._pause = None
                    given._change.notify()
        except Exception as error:
            if given._used:
                blame(error, f"{self!r}, after reading {name_sample(given._items[given._used - 1])}")
            raise
        if drop:
            raise StateError(_UNREPEATABLE)

    def describe(self, replayed: bool) -> dict[str, Json]:
        # Only numbers and flags: text may be a credential, or a path that has moved.
        numeric = {
            name: repr(value)
            for name, value in display.arguments(self).items()
            if _is_numeric(value) and value != ()
        }
        return {name: text if len(text) < 40 else f"{derive(text):x}" for name, text in numeric.items()}

    def witness(self, state: Json) -> Json:
        return state and state[1:3]

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        return [state[0], 0, 0] if state and changed else state


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if type(value) in (list, tuple) else type(value) in _NUMBERS


def _position(
    restarts: Sequence[_Restart],
    outputs: Sequence[int],
    inputs: Sequence[int],
    waits: Sequence[int],
    checks: Sequence[Mark],
    k: int,
) -> Position:
    restart = restarts[k - 1]
    state = [restart.saved, outputs[k - 1], inputs[k - 1] - restart.count, *filter(None, [waits[k - 1]])]
    return [state, restart.input(), *checks[k - 1]()]


@display.title.register
def _title(stage: _Custom) -> str:
    return brief(stage.maker)


@display.arguments.register
def _arguments(stage: _Custom) -> dict[str, Any]:
    bound = inspect.signature(stage.maker).bind(None, *stage.args, **stage.kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


@display.code.register
def _code(stage: _Custom, inputs: Sequence[str]) -> str:
    def show(value: Any) -> str:  # Text may be a credential, and this goes into errors.
        return brief(value) if value is None or callable(value) or type(value) in _NUMBERS else "..."

    shown = [*map(show, stage.args), *(f"{name}={show(value)}" for name, value in stage.kwargs.items())]
    return " | ".join([*inputs, f"{display.title(stage)}({', '.join(shown)})"])
