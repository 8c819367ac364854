"""Adapts what still fits of a state to a pipeline that has changed."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from asyncdata.errors import StateError
from asyncdata.loader.state import State, batch_sizes
from asyncdata.order.dealer import LaneState
from asyncdata.pipeline.chunks import Json, Position
from asyncdata.pipeline.context import SourceInfo, differ
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Operator, Part

_REFRAMING = frozenset({"repeat", "take", "skip", "deal"})
"""These choose their input's round or lane, so a position from below means nothing without them."""

_LATER = "Make the change with a state from the end of an epoch, or begin the data anew without a state."

log = logging.getLogger("asyncdata")

Move = Callable[[Position], Position]


def _restart(position: Position) -> Position:
    return None


@dataclass(frozen=True, eq=False)
class _SavedStage:
    """A stage of the pipeline that saved the state."""

    name: str
    arguments: dict[str, Json]
    inputs: list["_SavedStage"]
    data: Json
    content: str | None
    branch: tuple[str, ...]

    @classmethod
    def of(
        cls,
        fingerprint: Json,
        summaries: Iterator[Json],
        contents: Iterator[str | None],
        branch: tuple[str, ...] = (),
    ) -> "_SavedStage":
        name, arguments, *rest = fingerprint
        if not rest:
            data = next(summaries, None) if arguments.get("listed") else None
            return cls(name, arguments, [], data, next(contents, None), branch)
        stage = cls(name, arguments, [], None, None, branch)
        for each, input_name in zip(rest, stage.branches, strict=True):
            stage.inputs.append(cls.of(each, summaries, contents, (*branch, *filter(None, [input_name]))))
        return stage

    def sources(self) -> list["_SavedStage"]:
        return [source for each in self.inputs for source in each.sources()] or [self]

    def chain(self) -> list[str]:
        return [self.name, *(self.inputs[0].chain() if self.is_stage else ())]

    @property
    def is_stage(self) -> bool:
        return len(self.inputs) == 1 and self.branches == [""]

    @property
    def branches(self) -> list[str]:
        """A user's stage may have a number under the same name."""
        names = self.arguments.get("branches")
        return names if isinstance(names, list) else [""]


def adapt(state: State, node: Node, fingerprint: Json, infos: Mapping[Operator, SourceInfo]) -> State:
    position, matcher = state.position, _Matcher(infos)
    old = _SavedStage.of(state.pipeline, iter(position.data or ()), iter(position.contents or ()))
    new = _SavedStage.of(fingerprint, iter(()), iter(node.contents()))
    move, changed = matcher.match(old, new, node)
    if position.at is not None:
        matcher.refuse_rewinding(old, new, node)
    if changed and (ended := sum(not reached for reached in (position.at or {}).values())):
        matcher.notes.append(
            f"{ended} lanes have ended, and read no share of anything new until the next epoch."
        )
    recounted = position.counts_batches and (changed or state.batch_sizes != batch_sizes(node))
    if recounted:
        matcher.notes.append(
            "ranks had come unequally far in a lane that they shared, so some samples may repeat."
        )
    for note in matcher.notes:
        log.warning("Loading a state with strict=False: %s", note)
    try:
        at = position.at and {lane: _moved_lane(got, move, recounted) for lane, got in position.at.items()}
    except (LookupError, TypeError, ValueError) as error:
        raise StateError(
            f"The state is damaged: a position is not what its stage saves ({error!r})."
        ) from None
    data = [matcher.data.get(operator) or infos[operator].summary() for operator in node.listers()]
    return replace(state, pipeline=fingerprint).with_position(
        at=at, data=data, contents=None, fillers={} if changed else position.fillers
    )


def _moved_lane(lane: LaneState, move: Move, recounted: bool) -> LaneState:
    if not isinstance(lane, list):
        return None if lane is None else replace(lane, position=move(lane.position))
    reach = [] if recounted else [[given, move(position)] for given, position in lane[4:]]
    return [lane[0], move(lane[1]), *([] if recounted else lane[2:4]), *reach]


class _Matcher:
    def __init__(self, infos: Mapping[Operator, SourceInfo]) -> None:
        self._infos = infos
        self.notes: list[str] = []
        self.data: dict[Operator, Json] = {}
        self._kept: set[_SavedStage] = set()
        """The sources, old and new, that go on."""

    def refuse_rewinding(self, old: _SavedStage, new: _SavedStage, node: Node) -> None:
        """Raise if data that is still there would be read from its beginning."""
        lost = [source for source in old.sources() if source not in self._kept]
        for now, operator in zip(new.sources(), node.sources(), strict=True):
            if now not in self._kept and any(self._is_same_source(was, now, operator) for was in lost):
                raise StateError(
                    f"{operator!r} has the same data as in the state, but cannot keep its position after "
                    f"this change, and would repeat its samples: {' '.join(self.notes)} {_LATER}"
                )

    def _is_same_source(self, old: _SavedStage, new: _SavedStage, operator: Operator) -> bool:
        if old.name != new.name or old.arguments.get("length") != new.arguments.get("length"):
            return False
        known = old.data is not None or (old.content and new.content)
        return self._has_same_data(old, new, operator) if known else old.branch == new.branch

    def match(self, old: _SavedStage, new: _SavedStage, node: Node) -> tuple[Move, bool]:
        """How to turn a position of `old` into one of `new`, and whether anything differs."""
        while node.transparent:
            [node] = node.inputs
        if old.name == new.name and old.inputs and new.inputs:
            return self._same_stage(old, new, node)
        if (
            old.name == new.name
            and old.arguments == new.arguments
            and self._has_same_data(old, new, node.operator)
        ):
            self._kept |= {old, new}
            if old.data is not None:
                self.data[node.operator] = old.data
            own = partial(node.operator.adapt, before=old.arguments, changed=False)
            return partial(_moved, own, []), False
        was, now = old.chain(), new.chain()
        if new.is_stage and new.name not in _REFRAMING and (len(now) >= len(was) or new.name not in was):
            self.notes.append(f"{node.operator!r} is new.")
            move, _ = self.match(old, new.inputs[0], node.inputs[0])
            return _restart if move is _restart else lambda position: [None, move(position)], True
        if old.is_stage and old.name not in _REFRAMING:
            self.notes.append(f"{old.name} is gone.")
            move, _ = self.match(old.inputs[0], new, node)
            if move is _restart:
                return _restart, True
            return _unless_unsaved(old, lambda position: move(position and position[1])), True
        self.notes.append(f"{node!r} has changed, and starts from its beginning.")
        return _restart, True

    def _same_stage(self, old: _SavedStage, new: _SavedStage, node: Node) -> tuple[Move, bool]:
        was, now = old.branches, new.branches
        moves: list[tuple[int, Move] | None] = []
        changed = old.arguments != new.arguments
        for name, new_input, node_input in zip(now, new.inputs, node.inputs, strict=True):
            if name in was:
                move, differs = self.match(old.inputs[was.index(name)], new_input, node_input)
                moves.append(None if move is _restart else (1 + was.index(name), move))
                changed |= differs
            else:
                self.notes.append(f"the source {name!r} of {new.name} is new, and starts from its beginning.")
                moves.append(None)
        self.notes += [f"the source {name!r} of {old.name} is gone." for name in was if name not in now]
        if old.arguments != new.arguments:
            self.notes.append(f"{node.operator!r} has other arguments.")
        if changed and new.name == "deal" and any(moves):  # Items are paired or parted by their places.
            self.notes.append(f"{node!r} starts from its beginning, as places in it have moved.")
        if not any(moves) or (changed and new.name == "deal"):
            self._kept -= {*old.sources(), *new.sources()}
            return _restart, True
        if changed and node.operator.kind.replays and not isinstance(node.operator, Part):
            self.notes.append(f"{node.operator!r} may repeat or lose some of the items that it held.")
        kept = {name for name, move in zip(now, moves, strict=True) if move}
        before = {**old.arguments, "branches": [name if name in kept else None for name in was]}
        move = partial(_moved, partial(node.operator.adapt, before=before, changed=changed), moves)
        return _unless_unsaved(old, move) if changed else partial(_with_counts, node, move), changed

    def _has_same_data(self, old: _SavedStage, new: _SavedStage, operator: Operator) -> bool:
        if old.data is not None:
            try:
                self._infos[operator].matching(old.data)
            except StateError:
                return False
        return not differ([old.content], [new.content])


def _unless_unsaved(old: _SavedStage, move: Move) -> Move:
    """The input of a user's stage that has never called `save` stands at the start of the epoch."""

    def checked(position: Position) -> Position:
        if position and position[0] and position[0][0] is None and position[0][2] > 1:
            raise StateError(
                "A @stage had not called save(), so after this change its input would begin again, and "
                f"repeat its samples. {_LATER}"
            )
        return move(position)

    return checked if old.name == "stage" else move


def _with_counts(node: Node, move: Move, position: Position) -> Position:
    """A stage that has not changed still replays its mixtures as far as it has recorded."""
    moved, counts = move(position), node.recorded(position, "counts")
    return [*moved, {"counts": counts}] if counts else moved


def _moved(own: Callable[[Json], Json], moves: list[tuple[int, Move] | None], position: Position) -> Position:
    return position and [own(position[0]), *(move and move[1](position[move[0]]) for move in moves)]
