"""Tells a video file's container, opens it for FFmpeg, and finds the damage that FFmpeg passes over."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from asyncdata.errors import FormatError, require
from asyncdata.media import lengths

MOST_PIXELS = 40_000_000
"""In one frame. 8K has 35 million."""

_MAGIC = re.compile(
    rb"""
      (?P<mov>      .{4} (?: ftyp | moov | mdat | wide | free | skip ) )
    | (?P<matroska> \x1a\x45\xdf\xa3 )
    | (?P<avi>      RIFF .{4} AVI\x20 )
    | (?P<mpegts>   (?: \x47 .{187} ){3} | (?P<stamped> (?: .{4} \x47 .{187} ){3} ) )
    """,
    re.VERBOSE | re.DOTALL,
)
"""By the name of FFmpeg's demuxer. It is not left to guess, as its playlists open other files and URLs."""

_HEAD = 3 * 192
_NO_CLUSTER = re.compile(
    rb"\x1c\x53\xbb\x6b|\x12\x54\xc3\x67|\x11\x4d\x9b\x74|\x19\x41\xa4\x69|\x10\x43\xa7\x70"
)
"""Matroska's cues, tags, seek head, attachments and chapters."""
_MOST_FRAMING = 128
"""Bytes between two of Matroska's blocks."""

_LEAST_PROBING = {"probesize": "32", "skip_frame": "all"}
"""For containers whose headers describe their streams."""
_PROBING = {"probesize": "2000000", "analyzeduration": "500000", "fpsprobesize": "0"}


@functools.cache
def library(module: str) -> Any:
    return require(module, "video", "Decoding video")


class _Input:
    """What FFmpeg reads. It would take a failed read for damage or the end, so the failure is kept here."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._position = file, 0
        self.size = file.seek(0, os.SEEK_END)
        self.failure: BaseException | None = None
        self.stride = 0
        """In a transport stream, the bytes from one sync byte to the next."""
        self.losses: dict[int, int] = {}
        """Where each of its streams lacks packets."""
        self._counters: dict[int, int] = {}
        self._rest, self._checked = b"", 0

    def read_at(self, position: int, count: int) -> bytes:
        if self.failure or position >= self.size:
            return b""
        try:
            self._file.seek(position)
            return self._file.read(count)
        except BaseException as error:
            self.failure = error
            return b""

    def read(self, count: int) -> bytes:
        data = self.read_at(self._position, count)
        if self.stride:
            self._check_transport(data)
        self._position += len(data)
        return data

    def _check_transport(self, data: bytes) -> None:
        """FFmpeg looks for the next sync byte in silence, and forgets a loss just after a seek."""
        if self._position != self._checked:
            self._rest, self._counters = b"", {}
        data, start = self._rest + data, self._position - len(self._rest)
        places = range((self.stride - 188 - start) % self.stride, len(data) - 5, self.stride)
        for at in places:
            sync, high, low, flags, extra, marks = data[at : at + 6]
            if sync != 0x47:
                self.failure = FormatError(f"the video is damaged at byte {start + at:,}")
            elif flags & 0x10:  # It has a payload, and so is counted.
                pid, announced = (high & 0x1F) << 8 | low, flags & 0x20 and extra and marks & 0x80
                if (flags - self._counters.get(pid, flags)) & 0xF > 1 and not announced:
                    self.losses[pid] = start + at
                self._counters[pid] = flags
        self._rest, self._checked = data[-5:], start + len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


class Container:
    """An open file. `av` is PyAV's container."""

    def __init__(self, av: Any, demuxer: str, source: _Input) -> None:
        self.av, self.demuxer, self.size, self._source = av, demuxer, source.size, source

    def video_stream(self) -> Any:
        """The default one, or else the first. Cover art and thumbnails are none."""
        flags = library("av.stream").Disposition
        stills = flags.attached_pic | flags.timed_thumbnails
        if not (streams := [each for each in self.av.streams.video if not each.disposition & stills]):
            raise FormatError("the file has no video stream")
        stream = max(streams, key=lambda each: bool(each.disposition & flags.default))
        if stream.codec_context is None or not stream.time_base:
            raise FormatError("PyAV has no decoder for the video's codec")
        return stream

    def may_end_midway(self, stream: Any) -> bool:
        """Whether only a decoder can tell that the last frame is whole."""
        source = self._source
        return bool(source.stride) and lengths.ends_full(source.read_at, self.size, source.stride, stream.id)

    def packets(self, stream: Any) -> Iterator[Any]:
        """From where the file stands. It raises where the demuxer has lost some."""
        packets = (packet for packet in self.av.demux() if packet.size)
        latest = None
        for packet in self._adjoining(packets) if self.demuxer == "matroska" else packets:
            if packet.stream_index != stream.index:
                continue
            if self.demuxer == "avi":
                entries = stream.index_entries
                entry = entries.search_timestamp(packet.dts, any_frame=True)
                if entry >= 0 and packet.pos > entries[entry].pos + entries[entry].size + 8:
                    raise FormatError(f"the video is damaged before byte {packet.pos:,}")
            elif lost := self._source.losses.get(stream.id):
                raise FormatError(f"the video is damaged: it has lost packets before byte {lost:,}")
            elif self.demuxer == "mpegts" and packet.dts is not None:
                if latest is not None and packet.dts < latest:
                    raise FormatError("the video's timestamps run backwards")
                latest = packet.dts
            yield packet

    def _adjoining(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Matroska's packets of all streams, which must leave no bytes unaccounted for."""

        def check(following: int) -> None:
            if block and following > end + _MOST_FRAMING:
                around = self._source.read_at(block, end + _MOST_FRAMING - block)
                if not _NO_CLUSTER.search(around):
                    raise FormatError(f"the video is damaged between bytes {end:,} and {following:,}")

        block = end = 0
        for packet in packets:
            if packet.pos is not None:
                if packet.pos != block:  # Laced packets share a block.
                    check(packet.pos)
                    block = end = packet.pos
                end += packet.size + 2 + sum(side.data_size for side in packet.iter_sidedata())
            yield packet
        check(self.size)


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Container]:
    """In the block, FFmpeg's errors become `FormatError`, and the file's stay its own."""
    av, source = library("av"), _Input(file)
    try:
        if not (magic := _MAGIC.match(source.read_at(0, _HEAD))):
            raise FormatError("the bytes are no MP4, MOV, Matroska, WebM, AVI or MPEG-TS video")
        demuxer = str(magic.lastgroup)
        if demuxer == "mpegts":
            source.stride = 192 if magic["stamped"] else 188
        size, seconds = lengths.declared(demuxer, source.read_at, source.size, source.stride)
        if size > source.size:
            raise FormatError(f"the video is cut: it has {source.size:,} bytes of at least {size:,}")
        options = {"protocol_whitelist": "none", "max_pixels": str(MOST_PIXELS)}
        options |= _LEAST_PROBING if demuxer in ("mov", "matroska") else _PROBING
        # A title in another encoding must not fail the video. PyAV 19 needs no telling.
        is_strict = int(av.__version__.partition(".")[0]) < 19
        lenient: dict[str, Any] = {"metadata_errors": "replace"} if is_strict else {}
        with av.open(source, "r", demuxer, options, **lenient) as container:
            if seconds and (found := max(map(_end_of, container.streams), default=0)) < seconds - 0.5:
                raise FormatError(f"the video is cut: it has {found:,.2f} s of {seconds:,.2f}")
            yield Container(container, demuxer, source)
    except av.FFmpegError as error:
        raise FormatError(f"the video is damaged ({error.strerror})") from None
    finally:
        if source.failure:
            raise source.failure from source.failure.__cause__


def _end_of(stream: Any) -> float:
    return float((max(0, stream.start_time or 0) + (stream.duration or 0)) * (stream.time_base or 0))
