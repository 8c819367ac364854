"""What workers have of the user's, and how their copies are kept up to date.

Its parts are `worker_init` and the operators. A part is sent again if its pickle has changed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncdata.errors import WorkerError
from asyncdata.pipeline.growth import Growth
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind
from asyncdata.pipeline.segment import Stateless
from asyncdata.runtime.changes import checksum, entangled
from asyncdata.runtime.pickling import parcel
from asyncdata.runtime.seeds import seeder
from asyncdata.sources.stream import Stream
from asyncdata.stages.repeat import Repeat
from asyncdata.storage import Listing
from asyncdata.storage.shared_listing import SharedListing

T = TypeVar("T")

_ATTEMPTS = 3


@dataclass(frozen=True, eq=False)
class WorkerInit:
    fn: Callable[[int], object] | None

    def __repr__(self) -> str:
        return "worker_init"


class Setup:
    def __init__(self, node: Node, init: Callable[[int], object] | None) -> None:
        self.node, self.init = node, WorkerInit(init)
        self.parts: list[Any] = [*dict.fromkeys(node.operators()), self.init]

    def checksums(self) -> tuple[int, ...]:
        apart = set(map(id, self.parts))
        return tuple(_pickled(part, checksum, part, apart) for part in self.parts)

    def update(self, before: Sequence[int] | None, now: Sequence[int]) -> tuple[list[int] | None, list[Any]]:
        """For a worker with the checksums `before`: the changed parts' numbers, and a parcel for `replace`.

        A new worker gets None and the whole setup.
        """
        if before is None:
            return None, _pickled(self.node, parcel, self)
        changed = [number for number, (old, new) in enumerate(zip(before, now, strict=True)) if old != new]
        parts = {number: self.parts[number] for number in sorted(entangled(self.parts, changed))}
        return changed, _pickled(self.node, parcel, parts)

    def replace(self, parts: Mapping[int, Any]) -> None:
        """In a worker. The parts keep their identity, by which meters, limits and listings are found."""
        kept = {id(new): self.parts[number] for number, new in parts.items()}
        for number, new in parts.items():
            fields = {name: kept.get(id(value), value) for name, value in vars(new).items()}
            object.__setattr__(self.parts[number], "__dict__", fields)

    def fits_open_lanes(self, changed: Sequence[int] | None) -> bool:
        """Whether open lanes should go on with these parts replaced, instead of reopening.

        Reopening drops what was made ahead, but is a resume: a `stream` or a changed `filter` may not replay.
        """
        nodes = list(self.node.nodes())
        fragile = any(isinstance(node.operator, Stream) for node in nodes) or any(
            each.chooses
            for node in nodes
            if node.operator.kind.replays
            for each in node.inputs[0].operators()
        )
        callers = [part for part in self.parts if isinstance(part, Stateless)]
        called = {*callers, *(getattr(part, "whole", None) for part in callers)}
        return fragile and changed is not None and all(self.parts[number] in called for number in changed)

    def capture_generators(self) -> None:
        """In a worker: have the generators that users' functions and datasets hold seeded."""
        roots = {
            id(part): part.users_code if isinstance(part, Stateless) else part
            for part in self.node.operators()
            if part.kind is not Kind.SOURCE
        }
        datasets = {getattr(part, "whole", None) for part in self.parts if isinstance(part, Stateless)}
        seeder.capture(roots, {part for part in self.node.operators() if id(part) not in roots} - datasets)

    @property
    def has_streams(self) -> bool:
        return any(isinstance(part, Stream) for part in self.parts)

    @property
    def last_stage(self) -> int | None:
        """See `Resources`. An operator may stand in several places."""
        node = self.node
        while isinstance(node.operator, Repeat) or node.operator.name == "prefetch":
            [node] = node.inputs
        return id(node.operator) if sum(each is node.operator for each in node.operators()) == 1 else None

    def affected(self, changed: Sequence[int]) -> list[Node]:
        """The nodes whose output may differ once these parts have changed."""
        parts = {self.parts[number] for number in changed}
        return [node for node in self.node.nodes() if parts & {self.init, *node.operators()}]


class SharedInfos:
    """What the sources have found, in a form that lets all workers map one copy of each listing."""

    def __init__(self) -> None:
        self._listings: dict[int, SharedListing] = {}
        """They are all kept, as a worker may not have opened an earlier one yet."""

    def of(self, infos: Sequence[Any]) -> list[Any]:
        return list(map(self._shared, infos))

    def _shared(self, info: Any) -> Any:
        if isinstance(info, Growth):
            earlier = tuple((until, self._shared(older)) for until, older in info.earlier)
            return Growth(earlier, self._shared(info.latest))
        return self._listings.setdefault(id(info), SharedListing(info)) if isinstance(info, Listing) else info


def _pickled(what: object, how: Callable[..., T], *args: Any, attempts: int = _ATTEMPTS) -> T:
    try:
        return how(*args)
    except Exception as error:
        if isinstance(error, RuntimeError) and attempts > 1:  # The training loop may have changed a dict.
            return _pickled(what, how, *args, attempts=attempts - 1)
        raise WorkerError(
            f"{what!r} cannot be sent to a worker: {error}. Make such objects inside your function or in "
            "worker_init, or use workers=0."
        ) from error
