"""Users' own iterables."""

import asyncio
import copy
import inspect
import json
import threading
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeVar

from asyncdata import checks
from asyncdata.errors import Error, StateError, brief
from asyncdata.pipeline.chunks import Chunk, Chunks, Json, Origin, Position
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.pipeline import Pipeline
from asyncdata.runtime.functions import afinishing, finishing, pull
from asyncdata.sources.copies import IMMUTABLE, Copier, as_given
from asyncdata.sources.digest import digest
from asyncdata.sources.handover import Handover
from asyncdata.sources.map_style import splits_itself
from asyncdata.sources.samplers import is_fixed, is_sampler
from asyncdata.sources.tables import is_a, is_frame

T = TypeVar("T")

_PATIENCE = 30.0
_COMPARED = (1, 8)
"""After so many items, the lanes and ranks that read the same source compare them."""
_COPIER = Copier()
_LIVE = "live"
"""Stands for the digest in a live stream's state."""
_SHORT = 4
"""The characters that a state keeps of each earlier digest."""
_USE_LIVE = (
    "For a queue or another source whose items come only once, pass live=True, which also loads this state."
)


def stream(
    source: Iterable[T] | AsyncIterable[T] | Callable[..., Iterable[T] | AsyncIterable[T]],
    *,
    split: Literal["deal", "self"] | None = None,
    stateful: bool = False,
    live: bool = False,
) -> Pipeline[T]:
    """The items of an iterable, sync or async. A resume reads it again and drops what was delivered.

    Containers and arrays that the source still refers to are given as copies, so it may refill them.

    Args:
        source: An iterable, or a function that returns one for each pass. The function may take the
            `Context`. An iterator serves one pass only. Several lanes each read a copy of an iterable.
        split: Needed with several lanes. With "deal", the source is the same everywhere and each lane
            keeps every n-th item. With "self", the function picks its share by the context's `lane`.
        stateful: Resume through the iterable's `state_dict` and `load_state_dict` instead. The state must
            be JSON, and is taken after each item.
        live: The items come only once, as from a queue. A resume goes on with the next that comes, and none
            is taken further ahead than `prefetch` and `concurrency` allow.
    """
    checks.choice("stream's split", split, (None, "deal", "self"))
    _check_source(source, split, stateful)
    if not (_is_iterable(source) or callable(source)):
        raise TypeError(f"stream needs an iterable or a function that returns one, not {brief(source)}.")
    if split == "self" and not _takes_context(source):
        raise TypeError("With split='self', stream needs a function of one argument, the Context.")
    if stateful and _is_iterable(source):
        _check_stateful(source)
    if live and stateful:
        raise ValueError(
            "A stateful stream goes back to its state, and a live one never does. Pass only one."
        )
    if live and split == "deal":
        raise ValueError(
            "With split='deal', each lane would throw away the others' items of a live stream. Pass "
            "split='self' with a function that gives each lane items of its own."
        )
    return Pipeline(Node(Stream(source, split, bool(stateful), bool(live))))


@dataclass
class _SourceHistory:
    """What passes have done to an iterable that was given as it is."""

    opened: bool = False
    first_state: str | None = None
    turn: threading.Lock = field(default_factory=threading.Lock)
    """A stopped pass's thread may still be inside the iterable, and would move it on after a reload."""
    handovers: dict[int, Handover] = field(default_factory=dict)
    """By lane, for a live source that blocks."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _SourceHistory, (self.opened, self.first_state)


@operator
class Stream(Operator):
    """Its state is `[items read, the source's state as text]`, or `[items read, None, digest, earlier]`.

    The digest is of some of the items read, and a replay must come to the same. `earlier` joins the starts
    of the digests on the way there, so that a replay that differs stops early. Either may be absent.
    """

    name = "stream"
    kind = Kind.SOURCE
    source: Any
    split: str | None = None
    stateful: bool = False
    live: bool = False
    use: _SourceHistory = field(default_factory=_SourceHistory, repr=False)

    def run(self, ctx: RunContext, state: Json) -> Chunks:
        return self._run_live(ctx, state) if self.live else self._run_replayed(ctx, state)

    async def _run_live(self, ctx: RunContext, state: Json) -> Chunks:
        if ctx.lanes > 1 and self.split is None:
            raise Error(
                f"stream does not know how to share a live source among {ctx.lanes} lanes. Pass split='self' "
                "with a function of the Context that gives each lane items of its own. They may all come "
                "from one queue."
            )
        if ctx.shared:
            raise Error(
                "Several lanes or ranks would need the same items of a live stream, and each would throw "
                "away the others' part. Use lanes that the world size divides, and with several lanes no "
                "take, skip or zip. Or give each rank a Loader with rank=0 and world_size=1."
            )
        read, stopped = state[0] if state else 0, threading.Event()
        opened = partial(self._open_live, ctx, stopped)
        async with aclosing(pull(opened, ctx.resources.threads, as_given, ctx.quota)) as lists:
            try:
                async for items in lists:
                    counts, read = range(read + 1, read + len(items) + 1), read + len(items)
                    origins: list[Origin] | None = [((None, n - 1),) for n in counts] if ctx.origins else None
                    yield Chunk(items, partial(_live_position, counts), origins)
            finally:
                stopped.set()
                if handover := self.use.handovers.get(ctx.lane):
                    handover.changed.notify()

    def _open_live(self, ctx: RunContext, stopped: threading.Event) -> Any:
        source = self.source
        if not _is_iterable(source):
            source = source(ctx.public) if _takes_context(source) else source()
        elif inspect.isgenerator(source) or inspect.isasyncgen(source):  # The end of a run closes it.
            _check_unread(source, self.use)
        if isinstance(source, AsyncIterable) or inspect.isawaitable(source):
            return source
        handovers = self.use.handovers
        handovers[ctx.lane] = (
            Handover.by_queue(self.source, ctx.lane)
            or handovers.get(ctx.lane)
            or Handover(continuous=isinstance(self.source, Iterator))
        )
        return handovers[ctx.lane].items(source, stopped)

    async def _run_replayed(self, ctx: RunContext, state: Json) -> Chunks:
        if ctx.lanes > 1 and self.split is None:
            raise Error(
                f"stream does not know how to share its source among {ctx.lanes} lanes. Pass split='deal' if "
                "it is the same everywhere, or split='self' with a function that picks a share."
            )
        delivered, saved, *promised = state or (0, None)
        if promised == [_LIVE]:
            raise StateError("The state is from a live stream, which cannot be replayed. Pass live=True.")
        lane, lanes = (ctx.lane, ctx.lanes) if self.split == "deal" else (0, 1)
        read = 0 if saved is None else delivered
        intake = _Intake(read, delivered, lane, lanes, None if self.stateful else [], *promised)
        opened = partial(self._open, ctx, saved)
        async with aclosing(pull(opened, ctx.resources.threads, intake.receive)) as lists:
            while items := await _next_items(lists, intake):
                first = max(read, delivered)
                first += (lane - first) % lanes
                kept, states = items[first - read :: lanes], None
                read += len(items)
                if ctx.audit and intake.digests and (lanes > 1 or ctx.shared):
                    for count in (n for n in _COMPARED if read - len(items) < n <= read):
                        where = [count, ctx.rounds, ctx.branch, self.split == "self" and ctx.lane]
                        report = [ctx.audit, json.dumps(where), _digest_at(intake.digests, count)]
                        ctx.meters.reports.append(report)
                if self.stateful:
                    kept, states = [item for item, _ in kept], [text for _, text in kept]
                if kept:
                    counts = range(first + 1, read + 1, lanes)
                    origins: list[Origin] | None = [((None, n - 1),) for n in counts] if ctx.origins else None
                    yield Chunk(kept, partial(_position, counts, states, intake.digests), origins)
        if read < delivered:
            raise StateError(
                f"The source ended after {read:,} items, but the state is from item {delivered:,}. "
                + _USE_LIVE
            )

    def _open(self, ctx: RunContext, saved: str | None) -> Any:
        use, source = self.use, self.source
        dealt = self.split == "deal" and ctx.lanes > 1
        if dealt:
            _check_same_everywhere(source)
        if _takes_context(source):
            source = source(ctx.public if self.split == "self" else replace(ctx.public, lane=0, lanes=1))
        elif not _is_iterable(source):
            source = source()
        elif (ctx.lanes > 1 or ctx.shared) and (self.stateful or _may_hold_a_cursor(source)):
            source, saved = _copy(source), saved or use.first_state
        elif not self.stateful:
            _check_unread(source, use)
        _check_source(source, self.split, self.stateful)
        if dealt:
            _check_same_everywhere(source)
        if not self.stateful:
            return source
        _check_stateful(source)
        read = _with_states_async if isinstance(source, AsyncIterable) else _with_states
        return read(source, saved, use if source is self.source else _SourceHistory())

    @property
    def is_live(self) -> bool:
        return self.live

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return self.split == "deal"

    @property
    def is_shuffled(self) -> bool:
        """Whether it is known to give another order in each pass."""
        return _changing_sampler(self.source) is not None

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"split": self.split or "deal", "stateful": self.stateful}

    def adapt(self, state: Json, before: Json, changed: bool) -> Json:
        if changed or not state or (state[2:] == [_LIVE] and not self.live):
            return None
        return state[:2] if self.stateful else [state[0], None, None, ""]  # Any replay will do.


@dataclass(slots=True)
class _Intake:
    """Sees each item before the source moves on, and before a stage can change it."""

    index: int
    delivered: int
    lane: int
    lanes: int
    digests: list[str] | None
    """Of the items 0, 1, 2, 4, 8 and so on, each with those before it. None for a stateful source."""
    promised: str | None = None
    earlier: str | None = None
    """With `promised`, what the state says of those digests."""

    def receive(self, held: list[Any]) -> Any:
        index = self.index
        self.index = index + 1
        if not index & (index - 1) and self.digests is not None:
            self.digests.append(digest([*self.digests[-1:], *held]))
            if self.promised and len(self.digests) <= (self.delivered - 1).bit_length() + 1:
                self._compare(self.digests)
        if type(held[0]) in IMMUTABLE or index < self.delivered or index % self.lanes != self.lane:
            return held[0]
        return _COPIER.unshared(held)[0]

    def _compare(self, digests: list[str]) -> None:
        number = len(digests) - 1
        is_last = number == (self.delivered - 1).bit_length()
        expected = self.promised if is_last else (self.earlier or "")[number * _SHORT :][:_SHORT]
        if not digests[number].startswith(expected or ""):
            raise StateError(
                f"The source's first {self.delivered:,} items are not those that it gave before the state "
                f"was saved, so going on would lose and repeat samples. {_USE_LIVE} Otherwise make it give "
                "the same items each time, or use stateful=True. With strict=False, as many items are passed "
                "over, whatever they are."
            )


async def _next_items(lists: AsyncIterator[list[Any]], intake: _Intake) -> list[Any] | None:
    """A replay that has begun, and that its state cannot check on the way, may be draining a queue."""
    if intake.earlier is not None or not 0 < intake.index < intake.delivered:
        return await anext(lists, None)
    try:
        async with asyncio.timeout(_PATIENCE) as patience:
            return await anext(lists, None)
    except TimeoutError:
        if not patience.expired():
            raise
    raise StateError(
        f"The source has given {intake.index:,} of the {intake.delivered:,} items that a resume passes over, "
        f"and none for {_PATIENCE:g} seconds. {_USE_LIVE} If it is only slow, load the state with "
        "strict=False."
    )


def _digest_at(digests: list[str] | None, count: int) -> str | None:
    return digests[(count - 1).bit_length()] if digests else None


def _is_iterable(source: Any) -> bool:
    indexed = hasattr(type(source), "__getitem__") and not callable(source)
    return isinstance(source, Iterable | AsyncIterable) or indexed


def _check_source(source: Any, split: str | None, stateful: bool) -> None:
    if isinstance(source, set | frozenset):
        raise TypeError("stream needs the same order in every process, which a set lacks. Use sorted(...).")
    if is_frame(source):
        raise TypeError("stream would give a table's columns. For its rows, use asyncdata.items(table).")
    frame = source.gi_frame if inspect.isgenerator(source) else None
    owner = frame.f_locals.get("self") if frame else source
    resumes_itself = stateful and not split
    if is_sampler(owner) and not (is_fixed(owner) or resumes_itself):
        raise TypeError(
            "This sampler may give other indexes in each process and after a resume. "
            "Use asyncdata.items(data, sampler=sampler). A state that was saved with stream(sampler) loads "
            "into stream(list(sampler)), which is exact if the sampler gives the same order again."
        )


def _changing_sampler(source: Any) -> Any:
    """That of a `DataLoader`, unless its order is fixed."""
    if not is_a(source, "torch", "DataLoader") or is_a(source.dataset, "torch", "IterableDataset"):
        return None
    sampler = getattr(source.batch_sampler, "sampler", source.sampler)
    return None if is_fixed(sampler) else sampler


def _check_same_everywhere(source: Any) -> None:
    """Refuse to deal out a source that is known to differ between processes."""
    if (sampler := _changing_sampler(source)) is not None:
        raise Error(
            f"split='deal' needs the same items everywhere, which a {type(sampler).__name__} may not "
            "give. In place of the DataLoader, use asyncdata.items(data, sampler=sampler)."
        )
    if is_a(source, "torch", "DataLoader"):
        source = source.dataset
    if splits_itself(source):
        raise Error(
            f"A {type(source).__name__} splits itself among ranks, so split='deal' would lose samples. Give "
            "each rank a Loader with rank=0 and world_size=1, and a state of its own."
        )


def _may_hold_a_cursor(source: Any) -> bool:
    """Whether lanes that read it side by side could disturb each other. An iterator serves only one."""
    plain = type(source).__module__ in ("builtins", "numpy", "torch")
    return not (plain or isinstance(source, Iterator | AsyncIterator))


def _copy(source: Any) -> Any:
    try:
        return copy.deepcopy(source)
    except Exception as error:
        raise Error(
            f"Each lane needs a source of its own, and this one cannot be copied: {error}. Give stream a "
            "function that makes one."
        ) from error


def _takes_context(source: Any) -> bool:
    if _is_iterable(source):
        return False
    try:
        inspect.signature(source).bind()
    except TypeError:
        return True
    except ValueError:  # Some built-in functions have no signature.
        pass
    return False


def _check_stateful(source: Any) -> None:
    if not (hasattr(source, "state_dict") and hasattr(source, "load_state_dict")):
        raise TypeError(f"stateful=True needs state_dict and load_state_dict, which {brief(source)} lacks.")


def _state_of(source: Any) -> str:
    return checks.json_text("The source's state_dict()", source.state_dict())


def _check_unread(source: Any, use: _SourceHistory) -> None:
    opened, use.opened = use.opened, True
    if opened and isinstance(source, Iterator | AsyncIterator):
        raise Error(
            "This iterator has been read before, and cannot start again. Give stream a function that "
            "returns a new one, such as the generator function itself."
        )


@contextmanager
def _restored(source: Any, saved: str | None, use: _SourceHistory, has_turn: bool) -> Iterator[None]:
    if not has_turn:
        raise Error("Another pass is still reading this source. Give stream a function that makes a new one.")
    try:
        saved, use.first_state = saved or use.first_state, use.first_state or _state_of(source)
        if saved:
            source.load_state_dict(json.loads(saved))
        yield
    finally:
        use.turn.release()


def _with_states(source: Any, saved: str | None, use: _SourceHistory) -> Iterator[tuple[Any, str]]:
    with _restored(source, saved, use, use.turn.acquire(timeout=_PATIENCE)), finishing(items := iter(source)):
        for item in items:
            item = [item]  # A variable that held it would make it look kept.
            yield item.pop(), _state_of(source)


async def _with_states_async(
    source: Any, saved: str | None, use: _SourceHistory
) -> AsyncGenerator[tuple[Any, str], None]:
    deadline = time.monotonic() + _PATIENCE
    while not (has_turn := use.turn.acquire(blocking=False)) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    with _restored(source, saved, use, has_turn):
        async with afinishing(items := aiter(source)):
            async for item in items:
                item = [item]
                yield item.pop(), _state_of(source)


def _position(counts: range, states: list[str] | None, digests: list[str] | None, k: int) -> Position:
    count = counts[k - 1]
    if states or not digests:
        return [[count, states and states[k - 1]]]
    *earlier, last = digests[: (count - 1).bit_length() + 1]
    return [[count, None, last, "".join(each[:_SHORT] for each in earlier)]]


def _live_position(counts: range, k: int) -> Position:
    return [[counts[k - 1], None, _LIVE]]
