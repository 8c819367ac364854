"""A place of a loader that stays valid when the loader reads on. It is for adapters."""

import copy
from typing import Any

from asyncdata.loader.loader import Loader
from asyncdata.loader.progress import Progress


class Bookmark:
    """It is cheap: nothing is worked out before its state is asked for."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader, self._progress = loader, copy.copy(loader._progress)
        self.repeated = loader.repeated
        loader._engine.bookmarked = True

    @property
    def is_midway(self) -> bool:
        return self._progress.start.place.at is not None or bool(self._progress.last)

    def state_dict(self) -> dict[str, str]:
        return self._loader._encode(self._progress, local=False)

    def end_epoch(self) -> None:
        """Move on to the start of the next epoch, unless that is where it is."""
        if self._progress.delivered:
            self._progress.data = self._loader._surveys.summaries(self._loader._surveys.whole)
            self._progress.end()

    def return_to(self) -> None:
        """Make the loader's next pass go on from here."""
        loader, mine = self._loader, self._progress
        if mine.delivered or (loader.step, loader.epoch) != (mine.step, mine.start.epoch):
            loader._engine.stop(mine, "its trainer has left it")
            loader._progress = Progress(mine.state(), loaded=True)
