"""A place of a loader that stays valid when the loader reads on. It is for adapters."""

import copy
from typing import Any

from asyncdata.loader.loader import Loader, engine_of


class Bookmark:
    """It is cheap: nothing is worked out before its state is asked for."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader, self._engine = loader, engine_of(loader)
        self._progress = copy.copy(self._engine.progress)
        self.repeated = loader.repeated
        self._engine.bookmarked = True

    @property
    def is_midway(self) -> bool:
        return self._progress.start.place.at is not None or bool(self._progress.last)

    def state_dict(self) -> dict[str, str]:
        return self._engine.save(self._progress, local=False)

    def end_epoch(self) -> None:
        """Move on to the start of the next epoch, unless that is where it is."""
        if self._progress.delivered:
            self._progress.data = self._engine.infos.summaries(self._engine.infos.whole)
            self._progress.end()

    def return_to(self) -> None:
        """Make the loader's next pass go on from here."""
        loader, mine = self._loader, self._progress
        if mine.delivered or (loader.step, loader.epoch) != (mine.step, mine.start.epoch):
            self._engine.load(mine.state(), "its trainer has left it")
