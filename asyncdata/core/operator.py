"""The stage contract: what every source and stage implements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, ClassVar, TypeVar, dataclass_transform

from asyncdata.core.chunk import Chunks, Json
from asyncdata.core.context import Scope, Survey
from asyncdata.core.resources import Resources
from asyncdata.core.wording import brief

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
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
    """It is a `Part`."""
    foreign: ClassVar[bool] = False
    """Its order and its lanes' shares are the user's doing, and nothing checks them."""

    def run(self, ctx: Scope, own: Json, *inputs: Any, **never: Any) -> Chunks:
        """The output of one lane, after the position whose own part is `own` (None at the start).

        Each input is an `Inlet`, open at its part of that position and closed afterwards. The loose
        signature lets a subclass name as many as it has.
        """
        raise NotImplementedError

    def describe(self, replayed: bool) -> dict[str, Json]:
        """The arguments that positions depend on. `replayed` says that a later stage counts the output."""
        return {}

    def carry(self, own: Json, before: Json, changed: bool) -> Json:
        """What is left of the own part under `strict=False`. `before` is what `describe` said then.

        `changed` says that this stage or an earlier one has changed since. Among the `branches` of
        `before`, None stands for one that is gone or begins again.
        """
        return None if changed else own

    def check(self, source: Any) -> None:
        """Raise if it cannot follow this `Node`."""

    def length(self, ctx: Scope, *inputs: Any, **never: Any) -> int | None:
        """The exact number of items in a lane, where its input `Node`s tell it without reading."""
        return inputs[0].length(ctx) if self.one_to_one else None

    def extent(self, ctx: Scope, own: Json) -> tuple[int, int] | None:
        """For a progress bar: about how many bytes of a lane's files it has passed, and their total."""
        return None

    def endless(self, inputs: Sequence[bool]) -> bool:
        return any(inputs)

    def dealt(self, inputs: Sequence[bool]) -> bool:
        """Whether lane l of L gives exactly every L-th item of the unsplit stream, from item l."""
        return self.one_to_one and inputs[0]

    async def survey(self, resources: Resources) -> Survey:
        """Look at the data, once for all lanes and epochs. `run` finds it as `ctx.surveys[self]`."""
        raise NotImplementedError

    def remedy(self, more_workers: str) -> str:
        """What to do if it is the bottleneck. `more_workers` is the advice to use more."""
        return more_workers

    @property
    def one_to_one(self) -> bool:
        """Whether it gives one item for each of its input's. That settles `length` and `dealt`."""
        return False

    @property
    def replays(self) -> bool:
        """Whether a resume reads some of the input again, and so needs it to be the same."""
        return False

    @property
    def random(self) -> bool:
        """Whether the output differs between epochs."""
        return False

    @property
    def repeats(self) -> bool:
        """Whether it may read an input more than once."""
        return False

    @property
    def skips(self) -> bool:
        return getattr(self, "on_error", "raise") != "raise"

    @property
    def branches(self) -> tuple[str, ...]:
        """The names of its inputs, if it combines pipelines."""
        return ()

    @property
    def title(self) -> str:
        """The name that the user called it by."""
        return self.name

    def arguments(self) -> dict[str, Any]:
        """The arguments by name, without secrets."""
        values = {_public(each): getattr(self, each.name) for each in fields(self) if each.repr}
        if values.get("storage_options"):
            values["storage_options"] = dict.fromkeys(values["storage_options"], "...")
        return values

    def show(self, inputs: Sequence[str] = ()) -> str:
        """The code that builds it, after the code of its inputs."""
        defaults = {_public(each): each.default for each in fields(self)}
        shown: list[str] = []
        for name, value in self.arguments().items():
            if (default := defaults.get(name, ...)) is MISSING:
                shown.append(brief(value))
            elif type(value) is not type(default) or value != default:
                shown.append(f"{name}={brief(value)}")
        return " | ".join([*inputs, f"{self.title}({', '.join(shown)})"])

    def __repr__(self) -> str:
        return self.show()


@operator
class Part(Operator):
    """Does some of the work of the `whole` beside it. Users see only that one."""

    hidden = True
    whole: Operator = field(kw_only=True)

    def show(self, inputs: Sequence[str] = ()) -> str:
        return inputs[0] if inputs else self.whole.show()


def _public(each: Field[Any]) -> str:
    """A field whose name is taken by a method ends in an underscore."""
    return each.name.removesuffix("_")
