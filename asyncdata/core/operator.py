"""The stage contract: what every source and stage implements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, TypeVar, dataclass_transform

from asyncdata.core.chunk import Chunks, Json
from asyncdata.core.context import Scope, Survey
from asyncdata.core.resources import Resources
from asyncdata.core.wording import brief

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True, eq_default=False)
def operator(cls: _Class) -> _Class:
    """Make an `Operator` class immutable, with its arguments as fields. Instances compare by identity."""
    dataclass(frozen=True, eq=False, repr=False)(cls)
    return cls


@operator
class Operator:
    """One step of a pipeline. Only `run` is required."""

    name: ClassVar[str]
    transparent: ClassVar[bool] = False
    """It only tunes: it has no part in positions or the fingerprint."""
    listed: ClassVar[bool] = False
    """It has a `survey`."""
    downloads: ClassVar[bool] = False
    """It reads ahead, and so takes a part of the loader's `memory`."""
    costly: ClassVar[bool] = False
    """Doing its work twice is worth a warning."""
    hidden: ClassVar[bool] = False
    """It is the second half of the operator before it, and users see only that one."""

    def run(self, ctx: Scope, own: Json, *inputs: Any, **never: Any) -> Chunks:
        """The output of one lane, after the position whose own part is `own` (None at the start).

        Each input is an `Inlet`, open at its part of that position and closed afterwards. The loose
        signature lets a subclass name as many as it has.
        """
        raise NotImplementedError

    def describe(self, replayed: bool) -> dict[str, Json]:
        """The arguments that positions depend on. `replayed` says that a later stage counts the output."""
        return {}

    def length(self, ctx: Scope, *inputs: Any, **never: Any) -> int | None:
        """The exact number of items in a lane, where its input `Node`s tell it without reading."""
        return None

    def endless(self, inputs: Sequence[bool]) -> bool:
        return any(inputs)

    def dealt(self, inputs: Sequence[bool]) -> bool:
        """Whether lane l of L gives exactly every L-th item of the unsplit stream, from item l."""
        return False

    async def survey(self, resources: Resources) -> Survey:
        """Look at the data, once for all lanes and epochs. `run` finds it as `ctx.surveys[self]`."""
        raise NotImplementedError

    @property
    def replays(self) -> bool:
        """Whether a resume reads some of the input again, and so needs it to be the same."""
        return False

    @property
    def random(self) -> bool:
        """Whether the output differs between epochs."""
        return False

    @property
    def title(self) -> str:
        """The name that the user called it by."""
        return self.name

    def arguments(self) -> dict[str, Any]:
        """The arguments by name, without secrets."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.repr}
        if values.get("storage_options"):
            values["storage_options"] = dict.fromkeys(values["storage_options"], "...")
        return values

    def __repr__(self) -> str:
        defaults = {field.name: field.default for field in fields(self)}
        shown = []
        for name, value in self.arguments().items():
            if defaults[name] is MISSING:
                shown.append(brief(value))
            elif type(value) is not type(defaults[name]) or value != defaults[name]:
                shown.append(f"{name}={brief(value)}")
        return f"{self.title}({', '.join(shown)})"
