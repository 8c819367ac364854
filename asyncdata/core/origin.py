"""The position at which a stage was opened, which can learn from what happens later."""

from collections.abc import Callable

from asyncdata.core.chunk import Json, Position


class Origin:
    """Called, it gives the position.

    A replay must repeat the skips made since its starting point. Positions after an item look them up when
    they are asked for, and this does the same for the position before the first item. Only those
    who may still reopen here refer to it, since it keeps a record of everything since.
    """

    def __init__(self, position: Position) -> None:
        self.position = position
        self.own: Callable[[], Json] | None = None
        """Gives the stage's own part, if that can change."""
        self.inputs: list[Origin] = []
        self.transparent = False

    def follow(self, other: "Origin") -> None:
        """Give what `other` gives, for an input whose items are known without opening it."""
        self.transparent, self.inputs = True, [other]

    def __call__(self) -> Position:
        inputs = [origin() for origin in self.inputs]
        if self.transparent and inputs:
            return inputs[0]
        if not self.own and all(
            now is origin.position for now, origin in zip(inputs, self.inputs, strict=True)
        ):
            return self.position
        return [self.own() if self.own else self.position and self.position[0], *inputs]
