"""The weights of a mixture, as users write them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from asyncdata import checks
from asyncdata.errors import brief
from asyncdata.order.phases import Phase, phases_of

Weights: TypeAlias = Sequence[float] | Mapping[str, float]


class Schedule:
    """Weights for `mix` that change as it goes, such as `Schedule({0: [9, 1], 10**9: [1, 1]})`.

    A state still loads, strictly and exactly, after an edit of the part that lies ahead of it.

    Args:
        weights: From each amount that the job's mixture has given, the weights that then hold, as a list
            or a dict. The first amount is 0. They count items, or units of `mix`'s `size`, and each lane
            changes at `amount / lanes`. They count on through `repeat` and `steps_per_epoch`, and
            otherwise restart each epoch.
    """

    def __init__(self, weights: Mapping[int, Weights] | Mapping[float, Weights]) -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(f"Schedule takes a dict from amounts to weights, not {brief(weights)}.")
        copies = {_amount(amount): _copy(amount, each) for amount, each in weights.items()}
        if 0 not in copies:
            raise ValueError(f"Schedule needs the weights to start with, at the amount 0: {brief(weights)}.")
        self._weights = dict(sorted(copies.items()))

    def __repr__(self) -> str:
        return f"Schedule({self._weights!r})"


def _amount(amount: Any) -> int:
    whole = isinstance(amount, float) and amount.is_integer()  # Such as 2e9.
    return checks.whole("An amount of a Schedule", int(amount) if whole else amount, least=0)


def _copy(amount: Any, weights: Any) -> Weights:
    named = isinstance(weights, Mapping)
    shares = checks.shares(f"Schedule's weights at {amount}", weights.values() if named else weights)
    return dict(zip(weights, shares, strict=True)) if named else list(shares)


def checked_phases(weights: Any, names: list[Any]) -> tuple[Phase, ...]:
    """Of `mix`'s weights, with each phase's in the order of its pipelines' names."""
    if not isinstance(weights, Schedule):
        return phases_of([(0, _in_order(weights, names, ""))])
    return phases_of((at, _in_order(each, names, f" at {at}")) for at, each in weights._weights.items())


def _in_order(weights: Any, names: list[Any], where: str) -> tuple[float, ...]:
    if isinstance(weights, Mapping):
        if set(weights) != set(names):
            raise ValueError(
                f"mix's weights{where} are for {brief(list(weights))}, but its pipelines are {brief(names)}."
            )
        weights = [weights[name] for name in names]
    if len(shares := checks.shares("mix's weights", weights)) != len(names):
        raise ValueError(f"mix has {len(names)} pipelines, but {len(shares)} weights{where}.")
    return shares
