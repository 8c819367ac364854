"""Lists into tensors."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack, overload

from asyncdata.errors import require
from asyncdata.pipeline import display
from asyncdata.pipeline.operator import operator
from asyncdata.pipeline.pipeline import Stage
from asyncdata.stages.map import Map, Options

T = TypeVar("T")
U = TypeVar("U")


@overload
def collate(fn: None = None, **options: Unpack[Options]) -> Stage[Any, Any]: ...
@overload
def collate(fn: Callable[[T], U], **options: Unpack[Options]) -> Stage[T, U]: ...
def collate(fn: Callable[[Any], Any] | None = None, **options: Unpack[Options]) -> Stage[Any, Any]:
    """Turn each list of samples into one batch, with `fn` or else torch's `default_collate`."""
    return Stage(_Collate.checked(default_collate if fn is None else fn, options))


def default_collate(samples: Any) -> Any:
    if not isinstance(samples, list | tuple):
        raise TypeError(f"collate takes lists, not a {type(samples).__name__}. Put batch(size) before it.")
    return require("torch.utils.data", "torch", "collate()").default_collate(samples)


@operator
class _Collate(Map):
    name = "collate"
    fn: Callable[..., Any]

    @property
    def needs_cores(self) -> bool:
        """Sending samples to a helper would take as long as stacking them."""
        return self.fn is not default_collate and super().needs_cores


@display.arguments.register
def _arguments(stage: _Collate) -> dict[str, Any]:
    return {
        name: value for name, value in display.field_values(stage).items() if value is not default_collate
    }
