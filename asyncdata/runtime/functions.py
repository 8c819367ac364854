"""Users' functions, which may be sync or async, or only turn out to be async when they are called."""

import inspect
from collections.abc import Awaitable, Callable, Hashable
from functools import lru_cache, partial
from typing import Any, cast


@lru_cache(maxsize=1024)
def _is_awaitable_type(kind: type) -> bool:
    return issubclass(kind, Awaitable)


def is_awaitable(value: Any) -> bool:
    return _is_awaitable_type(cast(Hashable, type(value)))


def is_async(fn: Any) -> bool:
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def around(
    fn: Callable[..., Any], before: Callable[[Any], Any] | None, after: Callable[[Any, Any], Any] | None
) -> Callable[..., Any]:
    """The function `after(item, fn(before(item)))`, which is async wherever `fn` is."""
    return partial(_awaiting if is_async(fn) else _calling, fn, before, after)


def _calling(fn: Callable[..., Any], before: Any, after: Any, item: Any, *rest: Any) -> Any:
    result = fn(before(item) if before else item, *rest)
    if after and is_awaitable(result):
        return _later(after, item, result)
    return after(item, result) if after else result


async def _awaiting(fn: Callable[..., Any], before: Any, after: Any, item: Any, *rest: Any) -> Any:
    return await _calling(fn, before, after, item, *rest)


async def _later(after: Callable[[Any, Any], Any], item: Any, call: Awaitable[Any]) -> Any:
    return after(item, await call)
