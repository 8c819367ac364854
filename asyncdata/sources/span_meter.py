"""Counts how a lane reads its spans: from how many places, and how many bytes for its share."""

from asyncdata.formats import Format
from asyncdata.formats.compression import Compressed
from asyncdata.formats.parquet import Parquet
from asyncdata.pipeline.context import RunContext
from asyncdata.pipeline.operator import Operator
from asyncdata.runtime.metrics import PLACE_RECORDS
from asyncdata.sources.file_reader import FileReader

_FAR_MORE = 4
WASTED_BYTES = 32 << 20
"""What the whole job may read in vain in a pass, without a warning."""


class SpanMeter:
    """For one `Interleave`. It is told of files and chunks, never of single records."""

    def __init__(self, ctx: RunContext, source: Operator, from_start: bool) -> None:
        """`from_start` says that the spans are all of the lane's pass."""
        self._ctx, self._source, self._from_start = ctx, source, from_start
        self._records = self._share = self._needed = 0
        self._worst: tuple[int, Format] | None = None
        """The most bytes that a span has needed beyond its share, and its format."""
        self._warned = False

    def opened(self, reader: FileReader) -> None:
        meter = self._ctx.meter
        self._share += reader.share
        meter.share += reader.share
        meter.divisible += reader.format.blocks is not None
        self.count_bytes(reader)

    def count_bytes(self, reader: FileReader) -> None:
        """Some formats find out what they need only as they go."""
        needed = reader.needed
        new, reader.counted = needed - reader.counted, needed
        self._needed += new
        self._ctx.meter.needed += new
        if needed - reader.share > (self._worst[0] if self._worst else 0):
            self._worst = needed - reader.share, reader.format

    def count_places(self, before: int, after: int, count: int) -> None:
        """A span has given `count` records, and gone from so many of its file's records to so many."""
        self._ctx.meter.places += min(count, (after - 1) // PLACE_RECORDS - (before - 1) // PLACE_RECORDS)

    def count_chunk(self, records: int, width: int) -> None:
        """So many records have been taken from `width` spans in turn."""
        meter = self._ctx.meter
        self._records += records
        meter.records += records
        meter.widths += records * width
        if self._worst and not self._warned and self._needed >= _FAR_MORE * self._share:
            self._warned = (self._needed - self._share) * self._ctx.lanes >= WASTED_BYTES
            if self._warned:
                self._ctx.meters.warn(meter, self._warning(self._worst[1]))

    def finish(self) -> None:
        if self._from_start:
            self._ctx.meter.passes += 1
            self._ctx.meter.passed += self._records

    def _warning(self, format: Format) -> str:
        lanes = self._ctx.lanes
        more_files = f"write at least {lanes:,} files"
        if isinstance(format, Compressed):
            cause = "a compressed file must be read from its start"
            way_out = f"{more_files}, or do not compress them as a whole"
        elif isinstance(format, Parquet):
            cause, way_out = "a row group must be read whole", f"write at least {lanes:,} row groups or files"
        else:
            cause, way_out = "each lane that shares a file reads all of it", more_files
            if format.blocks and getattr(self._source, "shuffle", None) is False:
                way_out = f"use read(shuffle=True), which reads blocks, or {more_files}"
        return (
            f"With {lanes:,} lanes, this rank reads {self._needed / self._share:,.0f} times its share of "
            f"{self._source!r}, as {cause}. To avoid that, {way_out}."
        )
