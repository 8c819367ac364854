"""Ranks that fill in names of their own are separate writes, which cannot replace each other's shards."""

import re
from collections.abc import Iterator, Mapping

from asyncdata.errors import redact
from asyncdata.storage.shard_names import NUMBER, ShardNames
from asyncdata.storage.write_record import WriteRecord
from asyncdata.writing.destinations import Destination

SHARE = 'Put "{rank}" into the url, as in "train-{rank:03}-{:05}.tar", and give all ranks the same one.'


def check_own_names(
    destination: Destination,
    present: Mapping[str, int],
    new: WriteRecord,
    earlier: list[WriteRecord],
    is_share: bool,
) -> None:
    """Refuse the `new` write if it would lose other ranks' rows, or be read along with an earlier run's."""
    folder, rank, size = destination.folder, new.ranks[0].rank, new.world_size
    url, first = redact(folder + new.pattern), new.names.shard(0, 0)
    for record in earlier:
        if size > 1 and record.world_size > 1 and record.ranks[0].rank != rank:
            raise FileExistsError(
                f"Rank {rank} would write to {url}, as rank {record.ranks[0].rank} has. {SHARE}"
            )
    numbers = re.findall(r"\d+", "/".join(NUMBER.sub("", url).split("/")[-2:]))
    is_own = rank in map(int, numbers) or any(record.world_size > 1 for record in earlier)
    if size > 1 and first in present and not is_own:
        raise FileExistsError(f"Rank {rank} would replace all of {url} with its share. {SHARE}")

    names = _Neighbours(destination, present, new)
    proven = first if any(record.world_size > size for record in earlier) else None
    # A single file keeps no record, so on one rank it could never be told from an old run's.
    is_rank = names.size > 1 or (is_share and new.names.numbered)
    guess = names.guessed() if is_rank and first in present and not earlier else None
    if shard := names.recorded() or proven or guess:
        found = (
            f"{redact(folder + shard)} {'is' if shard != guess else 'seems to be'} from a run on more than"
        )
        advice = "If it is other data, write to another folder or other names."
        if proven:
            advice = "Or first delete the shards of all that run's ranks."
        raise FileExistsError(
            f"{found} {names.size} ranks, and would be read along with the new shards. Let write "
            f"replace it: {SHARE} {advice}"
        )


class _Neighbours:
    """The writes in the folder whose names differ from ours where we have the rank or the world size."""

    def __init__(self, destination: Destination, present: Mapping[str, int], ours: WriteRecord) -> None:
        self._destination, self._present = destination, present
        self._rank, self.size = ours.writer
        self._parts = re.findall(r"\{[^}]*\}|[0-9]+|[^{0-9]+", ours.pattern)
        self._numbers = {at: int(part) for at, part in enumerate(self._parts) if re.match("[0-9]", part)}

    def recorded(self) -> str | None:
        """A shard whose record shows that it is from a rank that this job lacks."""
        for shard, changed in self._candidates():
            if record := self._record(changed):
                rank, size = record.writer
                meanings = {(self._rank, rank), (self.size, size)}
                pairs = {(self._numbers[at], int(text)) for at, text in changed.items()}
                if rank >= self.size and pairs <= meanings:
                    return shard
        return None

    def guessed(self) -> str | None:
        """A shard without a record, if a number that may be the rank counts from 0 to beyond this job's."""
        for at, number in self._numbers.items():
            if number == self._rank:
                ranks = [{at: str(rank).zfill(len(self._parts[at]))} for rank in range(self.size + 1)]
                shards = [self._names(changed).shard(0, 0) for changed in ranks]
                if all(shard in self._present for shard in shards) and not self._record(ranks[-1]):
                    return shards[-1]
        return None

    def _candidates(self) -> Iterator[tuple[str, dict[int, str]]]:
        """First shards with too high a number in place of the rank, and the numbers that are not ours."""
        places = [at for at, number in self._numbers.items() if number in (self._rank, self.size)]
        parts = (
            "([0-9]+)" if at in places else re.escape(part.format(0)) for at, part in enumerate(self._parts)
        )
        regex = re.compile("".join(parts))
        for match in filter(None, map(regex.fullmatch, sorted(self._present) if places else ())):
            found = zip(places, match.groups(), strict=True)
            changed = {at: text for at, text in found if text != self._parts[at]}
            if any(
                self._numbers[at] == self._rank and int(text) >= self.size for at, text in changed.items()
            ):
                yield match[0], changed

    def _names(self, changed: dict[int, str]) -> ShardNames:
        return ShardNames("".join(changed.get(at, part) for at, part in enumerate(self._parts)))

    def _record(self, changed: dict[int, str]) -> WriteRecord | None:
        names = self._names(changed)
        name = next((name for name in (names.finished, names.progress(0)) if name in self._present), None)
        return self._destination.load(name) if name else None
