"""Loads a state into a pipeline whose mixtures have other weights.

A lane's position holds under any weights that are the same up to the amount which the lane relies on: that
of its delivered batches, with all that later stages replay for them.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from asyncdata.errors import StateError, brief, warn
from asyncdata.loader.state import EpochPosition, State
from asyncdata.order.dealer import Ended, reach_of
from asyncdata.order.phases import Phase, awaited, first_difference, index_at
from asyncdata.pipeline.chunks import Json, Position
from asyncdata.pipeline.counts import counts_at, furthest, later_stages, with_states
from asyncdata.pipeline.mapper import Mapper, parts_of
from asyncdata.pipeline.node import Node
from asyncdata.pipeline.operator import Kind
from asyncdata.stages.mix import Mix, described_phases
from asyncdata.stages.repeat import Repeat, later_starts

_SAVE_AGAIN = "Go on with the earlier weights for a step, and load a state from after that."

log = logging.getLogger("asyncdata")


class UnknownAmount(StateError):
    """The state does not tell how far a mixture has come."""


@dataclass(frozen=True)
class Edit:
    """Other weights for one of a pipeline's `mixtures`."""

    number: int
    mix: Mix
    before: tuple[Phase, ...]
    start: int
    """The amount from which they differ."""


def edits_of(state: State, node: Node) -> tuple[State, list[Edit]]:
    """The state with the pipeline's weights in its fingerprint, and how they differ from its own."""
    fingerprint, edits = copy.deepcopy(state.pipeline), []
    saved = list(_saved_mixtures(fingerprint))
    if len(saved) != len(node.mixtures):
        return state, []
    for number, (arguments, mixture) in enumerate(zip(saved, node.mixtures, strict=True)):
        mix = mixture.operator
        assert isinstance(mix, Mix)
        # Without weights a mixture draws no random numbers, which gives later stages other ones.
        if not (arguments.get("weights") and mix.weighted and arguments.get("branches") == list(mix.names)):
            continue
        before = described_phases(arguments)
        if (start := first_difference(before, mix.phases)) is not None:
            edits.append(Edit(number, mix, before, start))
            arguments.pop("schedule", None)
            now = mix.describe(replayed=False)
            arguments.update({name: now[name] for name in ("weights", "schedule") if name in now})
    return replace(state, pipeline=fingerprint), edits


def _saved_mixtures(fingerprint: Json) -> Iterator[dict[str, Json]]:
    name, arguments, *inputs = fingerprint
    for each in inputs:
        yield from _saved_mixtures(each)
    if name == Mix.name:
        yield arguments


def reweighted(state: State, node: Node, edits: list[Edit], strict: bool) -> State:
    """A state whose positions hold under the new weights.

    If an edit has passed, `strict` refuses it. Otherwise each lane keeps the earlier weights for what it
    replays, and then takes the new ones.
    """
    position = state.position
    at = copy.deepcopy(dict(position.at or {}))
    try:
        lanes = [_Lane(node, position, each) for each in at.values() if strict or each]
        for edit in edits:
            reached = max((lane.reached(edit) for lane in lanes), default=0)
            if problem := _problem(edit, reached, lanes):
                if strict:
                    raise StateError(f"The state is from another pipeline: {problem}")
                log.warning(
                    "Loading a state with strict=False: mix changes its weights at %s.", f"{reached:,}"
                )
            for lane in lanes:
                (lane.hold if problem else lane.guard)(edit)
        for lane in lanes:
            lane.finish()
    except (LookupError, TypeError, ValueError) as error:
        raise StateError(
            f"The state is damaged: a position is not what its stage saves ({error!r})."
        ) from None
    if any(lane.lacks_earlier_rounds for lane in lanes):
        warn(
            "The state is from an earlier release, and does not say what mix gave before the present round "
            "of its repeat or steps_per_epoch. The schedule's amounts count from the start of that round."
        )
    return state.with_position(at=at) if at else state


def _problem(edit: Edit, reached: int, lanes: list["_Lane"]) -> str | None:
    """What keeps the new weights from giving the run so far, if anything."""
    unit = "units of its size" if edit.mix.size else "items"
    ways = f"Edit the Schedule from {max(1, reached):,} on, or let strict=False change the weights from here."
    if edit.start < max(1, reached):
        there, here = (
            list(each[index_at(each, edit.start)].weights) for each in (edit.before, edit.mix.phases)
        )
        return (
            f"mix's weights is {brief(there)} in the state, and {brief(here)} here, at the amount "
            f"{edit.start:,}. The mixture has reached {reached:,} {unit}, by its furthest lane and with "
            f"what later stages hold. {ways}"
        )
    if edit.mix.until == "all_exhausted" and any(lane.may_end_otherwise(edit) for lane in lanes):
        return (
            f"with until='all_exhausted', mix now waits for other sources, and may have ended elsewhere "
            f"before the {reached:,} {unit} that it has reached. Keep a weight for the same sources, or let "
            "strict=False change the weights from here."
        )
    return None


class _Lane:
    """One lane's state, which it changes in place."""

    def __init__(self, root: Node, position: EpochPosition, state: Json) -> None:
        if state is None:
            raise UnknownAmount(
                "mix has other weights, and the state does not say how much a lane gave before it ended. "
                "Load a state from the end of the epoch, or let strict=False change the weights from here."
            )
        self._root, self._state, self._lanes = root, state, position.lanes or 1
        self._places = [state.position] if isinstance(state, Ended) else _places(position, state)
        self._counts = counts_at(root, self._places[-1])
        self._held: dict[int, Callable[[Json], Json]] = {}
        self._unrecorded: list[tuple[Node, Position, int]] = []
        """The stages that replay, and do not say how far, as in a state from an earlier release."""
        for node, at, first in (each for place in self._places for each in _stages(root, place)):
            if isinstance(node.operator, Mapper):
                self._add_gaps(at[0], slice(first, first + len(node.mixtures)))
            elif node.operator.rereads and at[0] not in (None, 0, [0]) and not node.recorded(at, "counts"):
                self._unrecorded.append((node, at, first))

    def _add_gaps(self, state: Json, mine: slice) -> None:
        """A mapper knows the later inputs that it has delivered or skipped only by their places."""
        if parts_of(state)[1]:
            if not state[5:]:
                raise UnknownAmount(
                    "mix has other weights, and the state does not say how far it had come for the samples "
                    f"that were skipped or have overtaken others. {_SAVE_AGAIN}"
                )
            self._counts[mine] = furthest(self._counts[mine], state[5])

    def _amount(self, edit: Edit) -> int:
        amount, lanes, *_ = self._counts[edit.number]
        return int(amount * (lanes or self._lanes))

    def _may_have_seen_the_end(self, edit: Edit) -> bool:
        mixture = self._root.mixtures[edit.number]
        replays = any(each.operator.rereads for each in later_stages(self._root, mixture))
        return not mixture.endless and (replays or not self._state)

    def reached(self, edit: Edit) -> int:
        """The first amount at which the weights may change. Those in force also decide where a lane ends."""
        return self._amount(edit) + self._may_have_seen_the_end(edit)

    def may_end_otherwise(self, edit: Edit) -> bool:
        """Whether "all_exhausted" could have ended the mixture under only one of the two schedules."""
        passes = [source[2] for source in self._counts[edit.number][2]]
        for index in range(index_at(edit.before, self._amount(edit)) + 1):
            both = [
                awaited(each, index_at(each, edit.before[index].start))
                for each in (edit.before, edit.mix.phases)
            ]
            left = min(sum(not passes[i] for i in sources) for sources in both)
            if both[0] != both[1] and left <= self._may_have_seen_the_end(edit):
                return True
        return False

    @property
    def lacks_earlier_rounds(self) -> bool:
        return any(
            node.operator.kind is Kind.REPEATING
            and node.operator.round_of(at[0], number)
            and any(counts[0] and counts[1] is None for counts in counts_at(source, at[1 + number]))
            for node, at, _ in _stages(self._root, self._places[0])
            for number, source in enumerate(node.inputs)
        )

    def guard(self, edit: Edit) -> None:
        """For an edit that lies ahead. A stage that does not say how far it replays checks that later."""
        for node, at, first in self._unrecorded:
            if 0 <= (number := edit.number - first) < len(node.mixtures):
                if not (isinstance(at[-1], dict) and at[2:]):
                    at.append({})
                edits = at[-1].setdefault("edits", [None] * len(node.mixtures))
                edits[number] = min(edit.start, edits[number] or edit.start)
        self._withdraw_promises(edit)

    def hold(self, edit: Edit) -> None:
        """For an edit that has passed."""
        if any(0 <= edit.number - first < len(node.mixtures) for node, _, first in self._unrecorded):
            raise UnknownAmount(f"The state does not say how much of the mixture is replayed. {_SAVE_AGAIN}")
        self._withdraw_promises(edit)
        self._held[edit.number] = partial(edit.mix.holding, before=edit.before, amount=self.reached(edit))

    def finish(self) -> None:
        if self._held:
            changes = [self._held.get(number, copy.copy) for number in range(len(self._root.mixtures))]
            for place in filter(None, [self._state, reach_of(self._state)]):
                place[1] = with_states(self._root, place[1], changes)

    def _withdraw_promises(self, edit: Edit) -> None:
        """A mapper that has run ahead holds that those inputs succeed, but others will take their places."""
        relied = sum(source[0] for source in self._counts[edit.number][2])
        for node, at, first in (each for place in self._places for each in _stages(self._root, place)):
            number = edit.number - first
            if (
                isinstance(node.operator, Mapper)
                and isinstance(at[0], list)
                and 0 <= number < len(node.mixtures)
            ):
                given = sum(source[0] for source in counts_at(node, at)[number][2])
                at[0][2] = min(at[0][2], at[0][0] + max(0, relied - given))


def _places(position: EpochPosition, lane: list[Json]) -> list[Position]:
    """Where a lane reopens, and then where the furthest of its delivered batches ends, if that is later."""
    stops = [stop for _, stop, _ in lane[3]] if lane[2:] else []
    if not (stops or position.within):
        return [lane[1]]
    if not (reach := reach_of(lane)) or None in stops or reach[0] < max(stops, default=0):
        raise UnknownAmount(
            "mix has other weights, and the state does not say how far a lane had come within a step, or on "
            f"all ranks that share it. {_SAVE_AGAIN}"
        )
    return [lane[1], reach[1]]


def _stages(node: Node, position: Position, first: int = 0) -> Iterator[tuple[Node, Position, int]]:
    """The mixtures and the stages after them, also in the later rounds that a position knows of.

    Each comes with its position, and the number of its first mixture among all.
    """
    if not (node.mixtures and position):
        return
    stage, (state, *starts) = node.operator, node.parts(position)
    if not node.transparent:
        yield node, position, first
    for number, (source, start) in enumerate(zip(node.inputs, starts, strict=True)):
        round = state[number][3] if state and isinstance(stage, Mix) else isinstance(stage, Repeat) and state
        for each in [start, *later_starts(round)]:
            yield from _stages(source, each, first)
        first += len(source.mixtures)
