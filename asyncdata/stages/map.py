"""Calling a function on each item."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, TypedDict, TypeVar, Unpack, overload

from asyncdata.core import checks
from asyncdata.core.calls import Call, apply
from asyncdata.core.chunk import Chunks, Json
from asyncdata.core.context import Scope
from asyncdata.core.crew import DROPPED, then
from asyncdata.core.node import Inlet, Node
from asyncdata.core.operator import Operator, operator
from asyncdata.core.pipeline import Keeping, Stage
from asyncdata.core.skip import OnError, check_on_error

T = TypeVar("T")
U = TypeVar("U")


class Options(TypedDict, total=False):
    """The options of `map`, which the other mapping stages take too."""

    concurrency: int
    ordered: bool
    on_error: OnError


@overload
def map(fn: Callable[[T], Awaitable[U]], **options: Unpack[Options]) -> Stage[T, U]: ...
@overload
def map(fn: Callable[[T], U], **options: Unpack[Options]) -> Stage[T, U]: ...
def map(fn: Callable[[Any], Any], **options: Unpack[Options]) -> Stage[Any, Any]:
    """Replace each item with `fn(item)`. A resume may call `fn` again for an item.

    Args:
        fn: An async function runs in tasks. Any other runs in threads, never on the event loop.
        concurrency: The most calls in flight in one process. The default is 1.
        ordered: False lets results pass slower ones, wherever that cannot spoil a resume.
        on_error: "raise", or a `Skip`.
    """
    return Stage(Map.checked(fn, options))


def filter(fn: Callable[[Any], object], **options: Unpack[Options]) -> Keeping:
    """Keep the items for which `fn(item)` is true. It takes the options of `map`."""
    return Keeping(_Filter.checked(fn, options))


@operator
class Map(Operator):
    """The base of the mapping stages, which differ in their `function`."""

    name = "map"
    costly = True
    one_to_one: ClassVar[bool] = True
    fn: Callable[..., Any]
    concurrency: int = 1
    ordered: bool = True
    on_error: OnError = "raise"

    @classmethod
    def checked(cls, fn: Callable[..., Any], options: Options) -> "Map":
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{cls.name} has no option {min(unknown)!r}.")
        checks.function(f"{cls.name}'s fn", fn)
        concurrency = checks.whole(f"{cls.name}'s concurrency", options.get("concurrency", 1))
        check_on_error(cls.name, options.get("on_error", "raise"))
        return cls(fn, **{**options, "concurrency": concurrency})  # type: ignore[arg-type]

    def function(self) -> Callable[[Any], Any]:
        return self.fn

    def run(self, ctx: Scope, own: Json, source: Inlet) -> Chunks:
        return apply(
            Call(self, self.function(), self.concurrency, self.ordered, self.on_error), ctx, own, source
        )

    def length(self, ctx: Scope, source: Node) -> int | None:
        return source.length(ctx) if self.one_to_one and self.on_error == "raise" else None

    def dealt(self, inputs: Sequence[bool]) -> bool:
        return inputs[0] and self.one_to_one and self.on_error == "raise"

    @property
    def replays(self) -> bool:
        return not self.ordered


@operator
class _Filter(Map):
    name = "filter"
    one_to_one = False

    def function(self) -> Callable[[Any], Any]:
        return then(self.fn, lambda item, keep: item if keep else DROPPED)
