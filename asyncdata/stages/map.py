"""Calling a function on each item: `map`, `random_map`, `filter`, and the hidden maps of other stages."""

import inspect
import json
import os
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import field as dataclass_field
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack, overload

import numpy as np

from asyncdata import checks
from asyncdata.errors import Error, brief
from asyncdata.journal.calls import Journal, JournaledCalls
from asyncdata.journal.database import Scope
from asyncdata.order.randomness import derive
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.mapper import Mapper
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Part, Summaries, operator
from asyncdata.pipeline.pipeline import Keeping, Stage
from asyncdata.pipeline.skip import OnError, check_on_error, skips
from asyncdata.pipeline.type_variables import In, Out
from asyncdata.runtime.executor import DROPPED, Step
from asyncdata.runtime.functions import around, is_async
from asyncdata.runtime.loop import Resources
from asyncdata.runtime.resource import ResourceUse
from asyncdata.runtime.seeds import Seed, seeder
from asyncdata.sources.files import FileSource
from asyncdata.sources.stream import Stream
from asyncdata.stages.call_wrappers import call_with_own_resource, with_call_options
from asyncdata.stages.row_fields import get_field, with_field
from asyncdata.stages.seeding import ONLY_STAGE, Seeded, generator, with_seed
from asyncdata.storage import public_url

Resource: TypeAlias = Callable[[], object]
"""Gives a context manager, sync or async."""


class CallOptions(TypedDict, total=False):
    """The options of `map` that say how calls are made."""

    concurrency: int
    ordered: bool
    on_error: OnError
    retries: int
    timeout: float | None
    rate: float | None
    executor: Literal["thread", "process"]
    seed_globals: bool
    journal: str | os.PathLike[str] | None


class FieldOptions(CallOptions, total=False):
    """Those, and the options that change the type of an output."""

    field: Hashable
    into: Hashable


class Options(FieldOptions, total=False):
    """All the options of `map`, which the other mapping stages take too."""

    resource: Resource | None


@overload
def map(
    fn: Callable[[In], Awaitable[Out]], *, resource: None = None, **options: Unpack[CallOptions]
) -> Stage[In, Out]: ...
@overload
def map(
    fn: Callable[[In], Out], *, resource: None = None, **options: Unpack[CallOptions]
) -> Stage[In, Out]: ...
@overload
def map(
    fn: Callable[[Any], Any], *, resource: None = None, **options: Unpack[FieldOptions]
) -> Stage[Any, Any]: ...
@overload
def map(
    fn: Callable[[In, Any], Awaitable[Out]], *, resource: Resource, **options: Unpack[CallOptions]
) -> Stage[In, Out]: ...
@overload
def map(
    fn: Callable[[In, Any], Out], *, resource: Resource, **options: Unpack[CallOptions]
) -> Stage[In, Out]: ...
@overload
def map(
    fn: Callable[[Any, Any], Any], *, resource: Resource, **options: Unpack[FieldOptions]
) -> Stage[Any, Any]: ...
def map(fn: Callable[..., Any], **options: Unpack[Options]) -> Stage[Any, Any]:
    """Replace each item with `fn(item)`. A resume may call `fn` again, unless there is a `journal`.

    Args:
        fn: An async function runs in tasks. Any other runs in threads, never on the event loop.
        concurrency: The most calls in flight in one process. The default is 1.
        ordered: False lets results pass slower ones, wherever that cannot spoil a resume.
        on_error: "raise", or a `Skip`.
        field: Call `fn` on this field of each row, and give a copy of the row with the result.
        into: The field for that result. The default is `field`.
        retries: How often a call that raises is made again, after growing pauses.
        timeout: The seconds after which a call raises `TimeoutError`. A thread cannot be stopped, so its
            call counts towards `concurrency` until it returns.
        rate: The most calls that start in a second in one process, retries included.
        executor: "process" makes the calls in `concurrency` fresh interpreters.
        seed_globals: Seed the global generators of Python, NumPy and torch for each item at any
            `concurrency`, by making one call at a time in each process. It needs `Loader(workers=...)`,
            which does so anyway for a plain function at `concurrency=1`, or `executor="process"`.
        resource: Gives a context manager, sync or async, whose value is `fn`'s last argument. It is opened
            once in each process, on the pipeline's event loop, and closed with the loader.
        journal: A local folder in which each result is kept before it is passed on. A resume replays those
            instead of calling `fn`. `prune_journal` drops the ones that are no longer needed.
    """
    return Stage(Map.checked(fn, options))


@overload
def random_map(
    fn: Callable[[In, np.random.Generator], Awaitable[Out]],
    *,
    resource: None = None,
    **options: Unpack[CallOptions],
) -> Stage[In, Out]: ...
@overload
def random_map(
    fn: Callable[[In, np.random.Generator], Out], *, resource: None = None, **options: Unpack[CallOptions]
) -> Stage[In, Out]: ...
@overload
def random_map(
    fn: Callable[[Any, np.random.Generator], Any], *, resource: None = None, **options: Unpack[FieldOptions]
) -> Stage[Any, Any]: ...
@overload
def random_map(
    fn: Callable[[In, np.random.Generator, Any], Awaitable[Out]],
    *,
    resource: Resource,
    **options: Unpack[CallOptions],
) -> Stage[In, Out]: ...
@overload
def random_map(
    fn: Callable[[In, np.random.Generator, Any], Out], *, resource: Resource, **options: Unpack[CallOptions]
) -> Stage[In, Out]: ...
@overload
def random_map(
    fn: Callable[[Any, np.random.Generator, Any], Any], *, resource: Resource, **options: Unpack[FieldOptions]
) -> Stage[Any, Any]: ...
def random_map(fn: Callable[..., Any], **options: Unpack[Options]) -> Stage[Any, Any]:
    """Replace each item with `fn(item, rng)`. It takes the options of `map`.

    `rng` is seeded by the loader's seed, the epoch and the item's place, so a resume draws the same.
    """
    return Stage(_RandomMap.checked(fn, options))


@overload
def filter(
    fn: Callable[[Any], object], *, resource: None = None, **options: Unpack[FieldOptions]
) -> Keeping: ...
@overload
def filter(
    fn: Callable[[Any, Any], object], *, resource: Resource, **options: Unpack[FieldOptions]
) -> Keeping: ...
def filter(fn: Callable[..., object], **options: Unpack[Options]) -> Keeping:
    """Keep the items for which `fn(item)` is true. It takes the options of `map`, apart from `into`."""
    if options.get("into") is not None:
        raise TypeError("filter has no option 'into', as it gives items unchanged.")
    return Keeping(Filter.checked(fn, options))


@operator
class Map(Mapper):
    """The base of the mapping stages. They differ in the function that they call, and in `finish`."""

    name = "map"
    reads_for_samples = True
    fn: Callable[..., Any]
    concurrency: int = 1
    ordered: bool = True
    on_error: OnError = "raise"
    field: Hashable = None
    into: Hashable = None
    retries: int = 0
    timeout: float | None = None
    rate: float | None = None
    executor: str = "thread"
    seed_globals: bool = False
    resource: Resource | None = None
    journal: str | None = None
    earlier_journals: int = dataclass_field(default=0, repr=False)
    """How many stages with a journal come before one that has its own."""

    @classmethod
    def checked(cls, fn: Callable[..., Any], options: Options, **more: Any) -> Self:
        name, given = cls.name, dict[str, Any](options)
        if unknown := given.keys() - Options.__annotations__.keys():
            raise TypeError(f"{name} has no option {min(unknown)!r}.")
        checks.function(f"{name}'s fn", fn)
        for option, check in _CHECKS.items():
            if given.get(option) is not None or (option in given and getattr(cls, option) is not None):
                given[option] = check(f"{name}'s {option}", given[option])
        check_on_error(name, given.get("on_error", "raise"))
        checks.choice(f"{name}'s executor", given.get("executor", "thread"), ("thread", "process"))
        made = cls(fn, **given, **more)
        if (made.seed_globals or made.executor == "process") and is_async(made.function()):
            raise TypeError(f"{name} needs a plain function for seed_globals or executor='process'.")
        return made

    def following(self, source: Node) -> "Map":
        earlier = sum(isinstance(each, Map) and bool(each.journal) for each in source.operators())
        return replace(self, earlier_journals=earlier) if self.journal and earlier else self

    def function(self) -> Callable[..., Any]:
        """What is called on each item or field."""
        return self.fn

    def finish(self) -> Callable[[Any, Any], Any] | None:
        """What makes the output from an item and its result, unless that is the result itself."""
        into = self.field if self.into is None else self.into
        return None if into is None else lambda row, result: with_field(row, into, result)

    def step(self, ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        return self.step_of(self.function(), ctx, seed)

    def step_of(self, fn: Callable[..., Any], ctx: RunContext, seed: Callable[[int], Seed]) -> Step:
        """A function as the stage's options want it called."""
        if self.seed_globals and not (ctx.resources.in_worker or self.executor == "process"):
            raise Error(
                "seed_globals would disturb the training loop's own random numbers. Use Loader(workers=...) "
                "or executor='process', or draw from the generator that random_map gives."
            )
        stage, resource = self._seeded_as(fn, ctx), None
        if self.resource and self.executor == "process":
            fn = self.passing_resource(fn, partial(partial, call_with_own_resource, self.resource))
        elif self.resource:
            resource = ResourceUse(ctx.resources, id(self), self.resource)
            fn = self.passing_resource(fn, resource.passed_to)
        if stage is None and ctx.resources.in_worker and self.users_code is not None:
            fn = partial(seeder.acall if is_async(fn) else seeder.call, fn)
        if indexed := self.random or stage is not None:
            fn = Seeded(fn, self.random_argument, stage, self.seed_globals).function()
        if self.has_call_options:
            fn = with_call_options(fn, self, ctx, resource)
        if self.journal:
            fn, indexed = self._journaled(fn, ctx, self.journal, seeded=indexed), True
        finish = self.finish()
        if finish or self.field is not None:
            fn = around(fn, None if self.field is None else partial(get_field, field=self.field), finish)
        if indexed:
            fn = with_seed(fn, seed)
        return Step(id(self), self.name, fn, self.concurrency, indexed=indexed)

    def passing_resource(self, fn: Any, bind: Callable[[Any], Any]) -> Any:
        """`fn`, with `bind` round whatever takes the resource."""
        return bind(fn)

    def _journaled(
        self, fn: Callable[..., Any], ctx: RunContext, folder: str, seeded: bool
    ) -> Callable[..., Any]:
        """The same async function, for an input and its seed, whose counter is the input's place."""
        journal = Journal.of(ctx.resources, folder)
        calls = JournaledCalls(fn, journal, self._scope(ctx), skips(self), ctx.shared)

        async def call(item: Any, seed: Seed) -> Any:
            return await (calls.call(seed[1], item, seed) if seeded else calls.call(seed[1], item))

        return call

    def journal_names(self, node: Node, branch: tuple[str, ...], summaries: Summaries) -> tuple[str, ...]:
        """One name outlasts a move of the files, and another their growth."""
        if not self.journal:
            return ()
        [source] = node.inputs
        stage = [self.name, _function_name(self.fn), self.earlier_journals, branch]
        choosers = [_function_name(each.fn) for each in source.operators() if isinstance(each, Filter)]
        streams = [_function_name(each.source) for each in source.sources() if isinstance(each, Stream)]
        pipeline = [json.dumps(source.describe(), sort_keys=True), source.first_contents, choosers, streams]
        listings = [summaries(each) or {} for each in source.listers()]
        data: list[Json] = []
        if listings and all(any(each.get("content") or ()) for each in listings):
            data.append(["files", [[each["hash"], each["content"]] for each in listings]])
        files = [each for each in source.sources() if isinstance(each, FileSource)]
        data.append(["urls", [[public_url(url) for url in each.urls] for each in files]])
        return tuple(f"{derive(stage, pipeline, each):016x}" for each in data)

    def journal_scope(self, ctx: RunContext) -> str | None:
        return self.journal and self._scope(ctx)

    def _scope(self, ctx: RunContext) -> str:
        return Scope(" ".join(ctx.journal_names), ctx.seed, ctx.epoch, ctx.rounds, ctx.lanes).text()

    async def commit_skips(self, resources: Resources, skipped: list[tuple[str, int]]) -> None:
        assert self.journal
        await Journal.of(resources, self.journal).skip(skipped.copy())
        skipped.clear()

    def _seeded_as(self, fn: Callable[..., Any], ctx: RunContext) -> int | None:
        """What the seeder knows the stage by, if each call is seeded for its item."""
        if self.executor == "process":
            return ONLY_STAGE
        return id(self) if self.seed_globals or (self.seeds_whole_calls(ctx) and not is_async(fn)) else None

    def seeds_items(self, ctx: RunContext) -> bool:
        """Whether a plain function's calls are seeded without being asked to be."""
        return ctx.resources.in_worker and self.concurrency == 1 and self.users_code is not None

    def seeds_whole_calls(self, ctx: RunContext) -> bool:
        """False for a stage that seeds only the user's part of a call."""
        return self.seeds_items(ctx)

    @property
    def users_code(self) -> object:
        return self.fn if self.executor == "thread" else None  # A process seeds its own copy.

    @property
    def has_call_options(self) -> bool:
        return bool(self.retries or self.timeout or self.rate or self.journal or self.executor == "process")

    @property
    def needs_cores(self) -> bool:
        return self.executor == "thread" and not is_async(self.function())

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"seed_globals": True} if self.seed_globals else {}

    @property
    def random_argument(self) -> Callable[[Seed], Any] | None:
        """Makes a second argument for the function."""
        return None

    @property
    def random(self) -> bool:
        return self.random_argument is not None or self.seed_globals


def _function_name(fn: Any) -> str:
    """It outlasts an edit of the function, as a state does. A lambda has only its code to be known by."""
    while isinstance(fn, partial):
        fn = fn.func
    name = str(getattr(fn, "__qualname__", type(fn).__qualname__))
    if not name.endswith("<lambda>"):
        return name
    code = inspect.unwrap(fn).__code__
    constants = [each for each in code.co_consts if not isinstance(each, CodeType | frozenset)]
    return repr((code.co_code, code.co_names, code.co_freevars, constants))


def check_resource(name: str, value: Any) -> Any:
    """A context manager may be callable too, as a decorator."""
    is_manager = hasattr(type(value), "__enter__") or hasattr(type(value), "__aenter__")
    if value is not None and (is_manager or not callable(value)):
        raise TypeError(
            f"{name} must be a class or function that gives a context manager, not {brief(value)}. "
            "Each process calls it to open its own."
        )
    return value


def _check_folder(name: str, value: Any) -> str:
    if not (isinstance(value, str | os.PathLike) and isinstance(path := os.fspath(value), str)):
        raise TypeError(f"{name} must be the path of a folder, not {brief(value)}.")
    if not path or "://" in path:
        raise ValueError(f"{name} must be a folder on this machine, not {brief(value)}.")
    return os.path.abspath(os.path.expanduser(path))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "concurrency": checks.whole,
    "retries": partial(checks.whole, least=0),
    "timeout": checks.positive,
    "rate": checks.positive,
    "field": checks.key,
    "into": checks.key,
    "resource": check_resource,
    "journal": _check_folder,
}


@operator
class _RandomMap(Map):
    name = "random_map"

    @property
    def random_argument(self) -> Callable[[Seed], Any]:
        return generator


def _truth(item: Any, keep: Any) -> bool:
    """All that a journal need keep of a filter's result, which may be any object."""
    return bool(keep)


@operator
class Filter(Map):
    name = "filter"
    drops = chooses = True

    def function(self) -> Callable[..., Any]:
        return around(self.fn, None, _truth) if self.journal else self.fn

    def finish(self) -> Callable[[Any, Any], Any]:
        return lambda item, keep: item if keep else DROPPED


@operator
class Prepare(Part, Map):
    """Calls a function for the stage that follows, off the loop and with a `map`'s errors."""

    name = "prepare"
    needs_cores = False
    users_code = None


@operator
class Measure(Prepare):
    """Gives `(fn(item), item)`."""

    def finish(self) -> Callable[[Any, Any], Any]:
        return lambda item, value: (value, item)
