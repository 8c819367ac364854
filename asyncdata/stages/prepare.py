"""Hidden maps that call a user's function for the stage that follows them."""

from collections.abc import Callable
from typing import Any

from asyncdata.pipeline.operator import Part, operator
from asyncdata.stages.map import Map


@operator
class Prepare(Part, Map):
    """Calls a function for the stage that follows, off the loop and with a `map`'s errors."""

    name = "prepare"
    needs_cores = False


@operator
class Measure(Prepare):
    """Gives `(fn(item), item)`."""

    def finish(self) -> Callable[[Any, Any], Any]:
        return lambda item, value: (value, item)
