"""The second half of a `read` with `Parquet(batch_rows=)`: runs of rows from any files into full batches.

The state is `[rows of the next run that lie before the window, the window's number, its batches given]`.
Without a shuffle, only the first of those counts.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from asyncdata.errors import redact
from asyncdata.formats.arrow_arrays import RowRun, from_numbers, to_arrays
from asyncdata.formats.arrow_sizes import pyarrow
from asyncdata.formats.base import Unreadable
from asyncdata.order.randomness import Ints, draw
from asyncdata.pipeline import display
from asyncdata.pipeline.chunks import Chunks, Json, Origin
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Kind, Operator, operator
from asyncdata.pipeline.upstream import Upstream

_WINDOW_BYTES = 32 << 20
"""States depend on it, so it cannot follow `memory`."""
_CHUNK_BATCHES = 64
_SPELLING = re.compile(r"large_|(?<=list<)\w+: | not null")


@operator
class RowBatches(Operator):
    """A window's whole batches are made of its first rows. The rest begin the next window."""

    name = "batch_rows"
    kind = Kind.BUFFERING
    chooses = False
    size: int
    shuffle: bool

    async def run(self, ctx: RunContext, state: Json, source: Upstream) -> Chunks:
        passed, number, given = state or (0, 0, 0)
        window, ended = _Window(0, passed), False
        runs: Iterator[RowRun] = iter(())
        while not ended:
            for run in runs:
                window.add(run)
                if self.shuffle and self._is_full(window):
                    break
            if not self._is_full(window):
                items = await anext(source, None)
                runs, ended = iter(items or ()), items is None
                if not ended:
                    continue
            rows = window.rows if ended else window.rows // self.size * self.size
            if not rows:
                return
            table, order = window.table(rows), None
            if self.shuffle:
                key = ctx.key("rows", ctx.lane, number)
                table, order = await ctx.resources.threads.run(_shuffled, table, key)
            places = window.places(order) if source.origins else None
            step = _CHUNK_BATCHES * self.size
            for start in range(given * self.size, rows, step):
                batches = await ctx.resources.threads.run(_batches, table.slice(start, step), self.size)
                origins: list[Origin] | None = None
                if places:
                    starts = range(start, min(start + step, rows), self.size)
                    origins = [tuple(places[at : at + self.size]) for at in starts]
                locate = partial(self._locate, window.first, window.borders(), number, start, rows)
                reach = partial(self._reach, window.first, window.borders(), start, rows)
                yield source.output(batches, locate, reach, origins)
            del table
            window, number, given = window.after(rows), number + 1, 0

    def _is_full(self, window: "_Window") -> bool:
        return window.rows >= self.size and (window.bytes >= _WINDOW_BYTES or not self.shuffle)

    def _locate(
        self, first: int, borders: Ints, number: int, start: int, rows: int, k: int
    ) -> tuple[Json, int]:
        done = min(start + k * self.size, rows)
        if self.shuffle and done < rows:
            return [-int(borders[0]), number, done // self.size], first
        run = int(borders.searchsorted(done, "right")) - 1
        return [done - int(borders[run]), (number + 1) * self.shuffle, 0], first + run

    def _reach(self, first: int, borders: Ints, start: int, rows: int, k: int) -> int:
        done = borders[-1] if self.shuffle else min(start + k * self.size, rows)
        return first + int(borders.searchsorted(done))

    def describe(self, replayed: bool) -> dict[str, Json]:
        return {"size": self.size, "shuffle": self.shuffle}


@display.code.register
def _code(stage: RowBatches, inputs: list[str]) -> str:
    """The user wrote only the `read`."""
    return inputs[0] if inputs else f"batch_rows({stage.size})"


class _Window:
    """Runs in the order of the input, from its count `first` on, less `passed` rows of the first."""

    def __init__(self, first: int, passed: int, model: tuple[Any, str] | None = None) -> None:
        self.first, self._passed = first, passed
        self._model = model
        """The schema that all runs must have, and the file that had it first."""
        self._runs: list[RowRun] = []
        self.rows = self.bytes = 0

    def add(self, run: RowRun) -> None:
        self._model = self._model or (run.table.schema, run.url)
        if not run.table.schema.equals(self._model[0]):
            run = _conformed(run, *self._model)
        rows = len(run.numbers) - (0 if self._runs else self._passed)
        self._runs.append(run)
        self.rows, self.bytes = self.rows + rows, self.bytes + rows * run.row_bytes

    def borders(self) -> Ints:
        """Where each run begins among its rows, and where the last ends."""
        return np.cumsum([-self._passed, *(len(run.numbers) for run in self._runs)])

    def table(self, rows: int) -> Any:
        return pyarrow().concat_tables([run.table for run in self._runs]).slice(self._passed, rows)

    def places(self, order: Ints | None) -> list[tuple[str, int]]:
        places = [(run.url, number) for run in self._runs for number in run.numbers.tolist()][self._passed :]
        return places if order is None else [places[index] for index in order.tolist()]

    def after(self, rows: int) -> "_Window":
        borders = self.borders()
        used = int(borders.searchsorted(rows, "right")) - 1
        window = _Window(self.first + used, rows - int(borders[used]), self._model)
        for run in self._runs[used:]:
            window.add(run)
        return window


def _conformed(run: RowRun, schema: Any, url: str) -> RowRun:
    """Writers may order the columns differently, and spell one type in several ways."""
    ours, theirs = (
        {field.name: _SPELLING.sub("", str(field.type)) for field in each}
        for each in (run.table.schema, schema)
    )
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise Unreadable(
                f"Parquet(batch_rows=) joins rows of several files, but column {name!r} is "
                f"{ours.get(name, 'missing')} in {redact(run.url)} and {theirs.get(name, 'missing')} in "
                f"{redact(url)}. Leave it out with columns=, or give each kind of file its own read."
            )
    return RowRun(run.table.select(schema.names).cast(schema), run.url, run.numbers, run.row_bytes)


def _shuffled(table: Any, key: int) -> tuple[Any, Ints]:
    """Random bits above each index are sorted several times as fast as `argsort` orders the bits alone."""
    indexes, low = np.arange(len(table), dtype=np.uint64), np.uint64((1 << len(table).bit_length()) - 1)
    order: Ints = (np.sort(draw(key, indexes) & ~low | indexes) & low).astype(np.int64)
    return table.take(from_numbers(order)), order


def _batches(table: Any, size: int) -> list[dict[str, Any]]:
    columns = []
    for field, column in zip(table.schema, table.columns, strict=True):
        try:
            columns.append(to_arrays(column, field, size))
        except (pyarrow().ArrowException, ValueError, OverflowError) as error:
            raise Unreadable(
                f"Parquet(batch_rows=) cannot make an array of column {field.name!r}, of type {field.type} "
                f"({error}). Store it as another type, or leave it out with columns=."
            ) from None
    names = table.schema.names
    return [dict(zip(names, arrays, strict=True)) for arrays in zip(*columns, strict=True)]
