"""Calling a function on each item: `map`, `random_map`, `filter`, and the hidden maps of other stages."""

from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

import numpy as np

from asyncdata import checks
from asyncdata.errors import Error
from asyncdata.pipeline.chunks import Json
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.mapper import Mapper
from asyncdata.pipeline.operator import Part, operator
from asyncdata.pipeline.pipeline import Keeping, Stage
from asyncdata.pipeline.skip import OnError, check_on_error
from asyncdata.runtime.executor import DROPPED, Step
from asyncdata.runtime.functions import around, is_async
from asyncdata.runtime.seeds import Seed, seeder
from asyncdata.stages.call_wrappers import with_call_options
from asyncdata.stages.row_fields import get_field, with_field
from asyncdata.stages.seeding import ONLY_STAGE, Seeded, generator, with_seed

T = TypeVar("T")
U = TypeVar("U")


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


class Options(CallOptions, total=False):
    """All the options of `map`, which the other mapping stages take too."""

    field: Hashable
    into: Hashable


@overload
def map(fn: Callable[[T], Awaitable[U]], **options: Unpack[CallOptions]) -> Stage[T, U]: ...
@overload
def map(fn: Callable[[T], U], **options: Unpack[CallOptions]) -> Stage[T, U]: ...
@overload
def map(fn: Callable[[Any], Any], **options: Unpack[Options]) -> Stage[Any, Any]: ...
def map(fn: Callable[[Any], Any], **options: Unpack[Options]) -> Stage[Any, Any]:
    """Replace each item with `fn(item)`. A resume may call `fn` again for an item.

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
    """
    return Stage(Map.checked(fn, options))


@overload
def random_map(
    fn: Callable[[T, np.random.Generator], Awaitable[U]], **options: Unpack[CallOptions]
) -> Stage[T, U]: ...
@overload
def random_map(fn: Callable[[T, np.random.Generator], U], **options: Unpack[CallOptions]) -> Stage[T, U]: ...
@overload
def random_map(
    fn: Callable[[Any, np.random.Generator], Any], **options: Unpack[Options]
) -> Stage[Any, Any]: ...
def random_map(fn: Callable[..., Any], **options: Unpack[Options]) -> Stage[Any, Any]:
    """Replace each item with `fn(item, rng)`. It takes the options of `map`.

    `rng` is seeded by the loader's seed, the epoch and the item's place, so a resume draws the same.
    """
    return Stage(_RandomMap.checked(fn, options))


def filter(fn: Callable[[Any], object], **options: Unpack[Options]) -> Keeping:
    """Keep the items for which `fn(item)` is true. It takes the options of `map`, apart from `into`."""
    if options.get("into") is not None:
        raise TypeError("filter has no option 'into', as it gives items unchanged.")
    return Keeping(Filter.checked(fn, options))


@operator
class Map(Mapper):
    """The base of the mapping stages. They differ in the function that they call, and in `finish`."""

    name = "map"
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
        stage = self._seeded_as(fn, ctx)
        if stage is None and ctx.resources.in_worker and self.users_code is not None:
            fn = partial(seeder.acall if is_async(fn) else seeder.call, fn)
        if indexed := self.random or stage is not None:
            fn = Seeded(fn, self.random_argument, stage, self.seed_globals).function()
        fn, finish = with_call_options(fn, self, ctx) if self.has_call_options else fn, self.finish()
        if finish or self.field is not None:
            fn = around(fn, None if self.field is None else partial(get_field, field=self.field), finish)
        if indexed:
            fn = with_seed(fn, seed)
        return Step(id(self), self.name, fn, self.concurrency, indexed=indexed)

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
        return bool(self.retries or self.timeout or self.rate or self.executor == "process")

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


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "concurrency": checks.whole,
    "retries": partial(checks.whole, least=0),
    "timeout": checks.positive,
    "rate": checks.positive,
    "field": checks.key,
    "into": checks.key,
}


@operator
class _RandomMap(Map):
    name = "random_map"

    @property
    def random_argument(self) -> Callable[[Seed], Any]:
        return generator


@operator
class Filter(Map):
    name = "filter"
    drops = chooses = True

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
