"""The steps of one write in its folder, ordered so that a kill between any two loses nothing.

1. Before a rank stores a shard, it notes that in its record.
2. The last rank to end creates the commit record. From then on the write only goes forward: whoever finds
   that record repeats its steps.
3. Hidden shards replace the earlier ones, the surplus goes, and the record is kept as finished.
"""

import contextlib
import os
from collections.abc import Callable, Mapping
from itertools import count, takewhile
from typing import IO

from msgspec import structs

from asyncdata.errors import StateError, StorageError, brief, redact
from asyncdata.pipeline.context import differ
from asyncdata.storage.shard_names import ShardNames, hidden
from asyncdata.storage.write_record import Checkpoint, RankRecord, WriteRecord, unfinished
from asyncdata.writing.destinations import Destination, NameTaken
from asyncdata.writing.own_names import SHARE, check_own_names

_START_OVER = "Start over with overwrite=True and without resume."


class Transaction:
    """One rank's side of a write.

    Attributes:
        done: How far it has come.
        old: The shards of an earlier run.
    """

    def __init__(
        self,
        destination: Destination,
        names: ShardNames,
        job: str,
        rank: int,
        world_size: int,
        process: tuple[int, int] | None,
    ) -> None:
        self._destination, self._names, self._job = destination, names, job
        self._rank, self._world_size, self._process = rank, world_size, process
        self._stale: list[str] = []
        self._shared = names.ranked and world_size > 1
        """Other ranks write to the same pattern."""
        self._name = names.progress(rank if names.ranked else 0)
        self._run = self._owner = os.urandom(8).hex()
        self._overwrite = self._partial = self._claimed = self._resume = False
        self._present: Mapping[str, int] = {}
        self.done = Checkpoint()
        self.old: list[str] = []

    @property
    def urls(self) -> list[str]:
        return [self._destination.folder + self._names.shard(self._rank, n) for n in range(self.done.shards)]

    @property
    def next_name(self) -> str:
        return self._names.shard(self._rank, self.done.shards)

    def begin(
        self, overwrite: bool, resume: bool, is_share: bool, made: Callable[[Checkpoint, set[str]], bool]
    ) -> bool:
        """Take up what is in the folder. False means that this write has been finished before."""
        destination, names, self._resume = self._destination, self._names, resume
        mine, finished = self._look(), self._load(names.finished)
        finished = finished if finished and _is_stored(finished, self._present) else None
        earlier = [record for record in (mine, finished) if record]
        self.old = self._earlier_shards(self._present, max([0, *(each.world_size for each in earlier)]))
        self._check_unrecorded()
        if not names.ranked:
            check_own_names(destination, self._present, self._record(self.done), earlier, is_share)
        if resume and mine:
            self._take_up(mine)
            return True
        if resume and finished and finished.job == self._job:
            part = finished.ranks[self._rank if names.ranked else 0]
            urls = {destination.folder + name for each in finished.ranks for name in finished.shards(each)}
            if made(part.done, urls):
                self.done = part.done
                return False
        if not overwrite:
            self._check_vacant(mine, finished)
        # Ranks start at different times, and must not take each other's new shards for a reason to differ.
        self._overwrite = overwrite and bool(self.old or self._shared)
        self._partial = not self._overwrite or bool(mine and mine.partial)
        self._stale = mine.ranks[0].stale if mine else []
        if mine or self._overwrite or self._shared:  # Otherwise a failure before any shard leaves nothing.
            self._save(self.done, replace=bool(mine))
        return True

    def spool(self) -> IO[bytes]:
        name = self.next_name
        return self._destination.spool(name, name if name in self._present else next(iter(self.old), None))

    def store(self, spool: IO[bytes], after: Checkpoint) -> None:
        first, name = not self._claimed, self.next_name
        self._note(self.done, after)
        try:
            self._destination.publish(spool, hidden(name, self._run) if self._overwrite else name)
        except NameTaken:
            if first:  # The record would keep readers from the other writer's shards.
                self._destination.remove(self._name)
            raise
        self.done = after

    def abandon(self) -> None:
        """Unless it is to be resumed, an overwrite that fails leaves no new shard."""
        destination, discard = self._destination, self._overwrite and not (self._resume or self._partial)
        if not (discard or self._shared):
            return
        with contextlib.suppress(StorageError, FileExistsError):
            destination.hurry()
            record = self._check_owner()
            if stale := self._other_runs() if self._shared else []:
                part = (self._record(Checkpoint()) if discard else record).ranks[0]
                record = structs.replace(record, ranks=[structs.replace(part, stale=stale)])
                destination.save(self._name, record, replace=True)
            elif discard:
                destination.remove(self._name)
            for number in range(self.done.shards + 1) if discard else ():
                destination.remove(hidden(self._names.shard(self._rank, number), self._run))

    def check_own_source(self, error: StorageError) -> None:
        """Name the way out, if the samples' `error` is that they would be read from this very write."""
        if unfinished(self._record(self.done), self._destination.folder) in str(error):
            raise StorageError(
                f"The write to {self._url} is unfinished, and cannot go on, as its source now takes in the "
                "shards that it has made. Give the source as names or a glob that leave those out, and run "
                "it again with resume=True."
            ) from None

    def finish(self, end: Checkpoint) -> None:
        """Commit, unless another rank has yet to end, and so will."""
        self.done = end
        if not (self._shared or end.shards):
            return self._give_up_empty()
        if not self._shared:
            self._check_owner()
        elif self._claimed:
            self._note(end)
        if not (parts := self._ended_parts()):
            return None
        if not self._resume and {run for part in parts for run in part.stale} & {part.run for part in parts}:
            return None  # A rank of the failed attempt has yet to start over.
        if any(differ(part.done.source, end.source) for part in parts):
            raise StateError(
                f"The ranks that write to {self._url} have read different data, so it is unfinished. "
                f"{_START_OVER}"
            )
        if self.old and not any(part.done.shards for part in parts):
            return self._give_up_empty()
        commit = self._plan(parts)
        try:
            self._destination.save(self._names.commit, commit, replace=False)
        except NameTaken:
            other = self._destination.load(self._names.commit) or self._destination.load(self._names.finished)
            if not other or _runs(other) != _runs(commit):  # Otherwise two ranks have ended at once.
                raise self._taken_over() from None
        return self._roll_forward(commit)

    def _look(self) -> WriteRecord | None:
        """List the folder once no commit is under way there, and give this rank's record."""
        while True:
            self._present = self._destination.list()
            if commit := self._load(self._names.commit):
                self._roll_forward(commit)
            mine = self._load(self._name)
            if self._names.commit not in self._present and (mine or self._name not in self._present):
                return mine

    def _give_up_empty(self) -> None:
        self._resume = self._shared = False
        self.abandon()
        if self.old:
            raise ValueError(
                f"There are no samples, so write keeps {brief(self._destination.folder + self.old[0])}."
            )
        if self._claimed:
            self._destination.remove(self._name)

    def _other_runs(self) -> list[str]:
        names = (
            name for name in self._destination.list() if self._names.rank_of(name) not in (None, self._rank)
        )
        return [record.ranks[0].run for record in map(self._destination.load, names) if record]

    def _ended_parts(self) -> list[RankRecord]:
        """Those of all ranks, or none."""
        parts = []
        for rank in range(self._world_size) if self._shared else [self._rank]:
            name = self._names.progress(rank)
            record = self._record(self.done) if rank == self._rank else self._destination.load(name)
            if not (record and record.job == self._job and record.ranks[0].done.ended):
                return []
            parts += record.ranks
        return parts

    def _plan(self, parts: list[RankRecord]) -> WriteRecord:
        commit = structs.replace(self._record(self.done), partial=True, ranks=parts)
        names, present = self._names, self._list_with(commit, _START_OVER)
        kept = {name for part in parts for pair in commit.shards(part).items() for name in pair}
        ranks = [rank + 1 for rank in map(names.rank_of, present) if rank is not None]
        old = [*self.old, *self._earlier_shards(present, max(ranks, default=0))] if self._overwrite else []
        left = [name for name in present if names.is_temporary(name) and not self._is_commit_spool(name)]
        return structs.replace(commit, remove=sorted({*old, *left} - kept))

    def _is_commit_spool(self, name: str) -> bool:
        """Where ranks share the names, another of them may be using it right now."""
        return name.startswith((f".{self._names.commit}.", f".{self._names.finished}."))

    def _roll_forward(self, commit: WriteRecord) -> None:
        destination, names = self._destination, self._names
        present = self._list_with(
            commit, f"Save what you need of the hidden files, and delete {names.commit}."
        )
        for part in commit.ranks:
            for name, stored in commit.shards(part).items():
                if stored != name and stored in present:
                    destination.move(stored, name)
        surplus = set(commit.remove)
        for name in present:
            if name in surplus or (self._is_commit_spool(name) and not self._shared):
                destination.remove(name)
        destination.abort_uploads(lambda name: names.is_shard(name) or names.is_temporary(name))
        if names.numbered or commit.world_size > 1 or self._resume:
            destination.save(names.finished, structs.replace(commit, partial=False, remove=[]), replace=True)
        elif names.finished in present:  # A single file is whole or absent, and needs no record.
            destination.remove(names.finished)
        runs = _runs(commit)
        for name in present:
            if (rank := names.rank_of(name)) is not None and (record := destination.load(name)):  # noqa: SIM102
                if record.ranks[0].run in runs or rank >= commit.world_size:  # Others are of the next run.
                    destination.remove(name)
        destination.remove(names.commit)

    def _list_with(self, commit: WriteRecord, advice: str) -> Mapping[str, int]:
        """The folder's files, which must include all new shards."""
        before, present = None, self._destination.list()
        while not _is_stored(commit, present):
            if present == before:  # Otherwise another rank was moving them while they were listed.
                raise StorageError(
                    f"The write to {self._url} is unfinished, and new shards are gone or changed. {advice}"
                )
            before, present = present, self._destination.list()
        return present

    def _take_up(self, record: WriteRecord) -> None:
        if record.job != self._job:
            raise self._other_job(record)
        (part,) = record.ranks
        for done in filter(None, (part.next, part.done)):
            stored = record.shards(structs.replace(part, done=done)).values()
            sizes = [self._present[name] for name in stored if name in self._present]
            if (len(sizes), sum(sizes)) == (done.shards, done.size):
                self._run, self._overwrite, self._partial = part.run, part.overwrite, record.partial
                self.done = done
                if not (self._shared and part.done.ended):  # Another rank may be committing that one.
                    self._save(done, replace=True)
                return
        raise StateError(f"write cannot resume, as shards of {self._url} are gone or changed. {_START_OVER}")

    def _earlier_shards(self, present: Mapping[str, int], world_size: int) -> list[str]:
        names, known = self._names, max(world_size, self._world_size)
        if not names.ranked:
            return names.consecutive(self._rank, present)
        beyond = takewhile(lambda rank: names.shard(rank, 0) in present, count(known))
        return [name for rank in (*range(known), *beyond) for name in names.consecutive(rank, present)]

    def _check_vacant(self, mine: WriteRecord | None, finished: WriteRecord | None) -> None:
        names, folder, old = self._names, self._destination.folder, self.old
        if mine:
            raise FileExistsError(unfinished(mine, folder))
        others = [name for name in sorted(self._present) if names.rank_of(name) is not None]
        if others and (other := self._load(others[0])) and other.job != self._job:
            raise self._other_job(other) if self._resume else FileExistsError(unfinished(other, folder))
        if self._shared and not finished:  # The ranks that began sooner have records, maybe too new to list.
            for rank in range(self._world_size):
                name, shards = names.progress(rank), set(names.consecutive(rank, self._present))
                if shards and (name in self._present or self._destination.load(name)):
                    old = [shard for shard in old if shard not in shards]
        if old:
            more = f", with {len(old) - 1:,} more like it" if old[1:] else ""
            why = " No record shows that this write made it, so there is nothing to resume." * self._resume
            raise FileExistsError(
                f"{redact(folder + old[0])} exists already{more}.{why} "
                "Choose other names, or pass overwrite=True to replace them all."
            )

    def _check_unrecorded(self) -> None:
        for name in sorted(self._present):
            if (shard := self._names.unrecorded(name)) and shard not in self._present:
                raise FileExistsError(
                    f"{redact(self._destination.folder + name)} is from an unfinished write that kept no "
                    f"record, and may be the only copy of {shard}. If an overwrite was cut short, give each "
                    "such file its shard's name, and delete the earlier shards. Otherwise delete such files."
                )

    def _note(self, done: Checkpoint, after: Checkpoint | None = None) -> None:
        if self._claimed:
            self._check_owner()
        self._save(done, after, replace=self._claimed)

    def _save(self, done: Checkpoint, after: Checkpoint | None = None, *, replace: bool) -> None:
        try:
            self._destination.save(self._name, self._record(done, after), replace)
        except NameTaken:
            raise self._taken_over() from None
        self._claimed = True

    def _check_owner(self) -> WriteRecord:
        record = self._destination.load(self._name)
        if not record or record.ranks[0].owner != self._owner:
            raise self._taken_over()
        return record

    def _record(self, done: Checkpoint, after: Checkpoint | None = None) -> WriteRecord:
        part = RankRecord(self._rank, self._run, self._owner, self._overwrite, done, after, self._stale)
        return WriteRecord(
            1, self._names.pattern, self._job, self._world_size, self._partial, [part], process=self._process
        )

    def _load(self, name: str) -> WriteRecord | None:
        return self._destination.load(name) if name in self._present else None

    @property
    def _url(self) -> str:
        return redact(self._destination.folder + self._names.pattern)

    def _taken_over(self) -> FileExistsError:
        advice = SHARE if self._world_size > 1 and not self._shared else "Give each writer its own names."
        return FileExistsError(f"Another write to {self._url} has appeared meanwhile. {advice}")

    def _other_job(self, record: WriteRecord) -> StateError:
        sizes = record.world_size, self._world_size
        how = (
            "on {} ranks, not {}".format(*sizes)
            if len(set(sizes)) > 1
            else "with another pipeline or settings, such as the seed or epoch"
        )
        return StateError(f"The unfinished write to {self._url} was begun {how}. {_START_OVER}")


def _runs(record: WriteRecord) -> set[str]:
    return {part.run for part in record.ranks}


def _is_stored(record: WriteRecord, present: Mapping[str, int]) -> bool:
    """Whether all its shards are there, hidden or not."""
    for part in record.ranks:
        sizes = [present.get(stored, present.get(name, -1)) for name, stored in record.shards(part).items()]
        if -1 in sizes or sum(sizes) != part.done.size:
            return False
    return True
