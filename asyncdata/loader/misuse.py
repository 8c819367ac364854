"""Refuses the uses of a loader in which Lightning or torch's distributed checkpoint would lose samples.

Neither has a hook for an object that it is merely given, so both are recognised by how they treat it.
"""

import codecs
import functools
import json
import sys
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any, Self, TypeVar

from asyncdata.errors import Error, StateError
from asyncdata.loader.engine import Engine
from asyncdata.loader.state_format import KEY

T = TypeVar("T")

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
_EVALUATE = (
    "To see each sample once, wrap the loader in asyncdata.integrations.lightning.LightningEvalLoader."
)


def checked_for_lightning(batches: Iterator[T], engine: Engine, caller: FrameType | None) -> Iterator[T]:
    """The batches of a pass that `caller` has asked for, unless that is Lightning and would go wrong."""
    if not (loop := lightning_loop(caller)):
        return batches
    trainer, settings = loop.trainer, engine.settings
    if loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop):
        if trainer.checkpoint_callbacks or trainer.ckpt_path:
            raise Error(
                "Lightning loses a batch or an epoch when it resumes a bare Loader. Write data = "
                "asyncdata.integrations.lightning.LightningLoader(loader), and Trainer(callbacks=[data])"
                ".fit(model, data). To train without checkpoints, pass enable_checkpointing=False."
            )
        return batches
    ending = None if settings.steps_per_epoch else settings.ending(settings.ranks.find())
    if ending == "stop":
        raise Error(f"uneven='stop' would leave samples out of Lightning's evaluation. {_EVALUATE}")
    return _unrepeated(batches, engine) if ending == "repeat" else batches


def lightning_loop(frame: FrameType | None) -> Any:
    """The loop that iterates the loader itself, and not through an adapter or the user's code."""
    while frame and (module := frame.f_globals.get("__name__") or "").startswith(_LIGHTNING):
        if module.endswith("_loop") and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _unrepeated(batches: Iterator[T], engine: Engine) -> Iterator[T]:
    for batch in batches:
        if engine.repeated:
            raise Error(f"uneven='repeat' would count samples twice in Lightning's evaluation. {_EVALUATE}")
        yield batch


def marked_if_local(state: dict[str, str]) -> dict[str, str]:
    """The same state, in a form that a distributed checkpoint cannot take for a copy of another rank's."""
    if "torch.distributed.checkpoint" not in sys.modules or json.loads(state[KEY])["rank"] is None:
        return state
    return {KEY: _LocalText(state[KEY])} if sys.modules["torch.distributed"].is_initialized() else state


class _LocalText(str):
    """The text of a local state. Of several ranks' values under one key, torch would keep any one."""

    def __create_write_items__(self, key: str, value: object) -> list[Any]:
        return [_write_item(key, json.loads(self)["rank"])]

    def __deepcopy__(self, memo: object) -> Self:
        return self  # `async_save` saves a copy.

    def __reduce__(self) -> tuple[Any, ...]:
        # A file must hold a plain str. `weights_only` forbids calling `str`, but allows `codecs.encode`,
        # whose one codec from text to text is this.
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


# `async_save` may hand the state to another process.
ForkingPickler.register(_LocalText, lambda text: (_LocalText, (str(text),)))


def _write_item(key: str, rank: int) -> Any:
    return _write_item_type()(key, rank)


@functools.cache
def _write_item_type() -> Callable[[str, int], Any]:
    """One rank gathers what all plan to write, and compares the indexes to find copies, before any write."""
    from torch.distributed.checkpoint.metadata import MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

    class RankIndex(MetadataIndex):
        rank: int

        def __hash__(self) -> int:
            return hash(MetadataIndex(self.fqn))

        def __eq__(self, other: object) -> bool:
            if isinstance(other, RankIndex) and other.fqn == self.fqn and other.rank != self.rank:
                raise StateError(
                    f"Ranks {self.rank} and {other.rank} each save a local state under {self.fqn!r}, and "
                    "only one would be kept. Give each rank a key of its own, or save the whole job's "
                    "state, which needs the process group and an uneven other than 'allow'."
                )
            return MetadataIndex(self.fqn) == other

        def __reduce__(self) -> tuple[Any, ...]:
            return MetadataIndex, (self.fqn,)  # The checkpoint's metadata must open without asyncdata.

    class RankItem(WriteItem):
        index: RankIndex

        def __init__(self, key: str, rank: int) -> None:
            super().__init__(RankIndex(key), WriteItemType.BYTE_IO)
            self.index.rank = rank

        def __reduce__(self) -> tuple[Any, ...]:
            return _write_item, (self.index.fqn, self.index.rank)

    return RankItem
