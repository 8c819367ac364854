"""Finds the frame that a video shows at a given time, with as little reading and decoding as it can."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from asyncdata.errors import FormatError
from asyncdata.media.containers import MOST_PIXELS, Container

MOST_FRAMES, MOST_WORK = 10_000, 20_000_000_000
"""How many frames, and pixels in all, may be decoded to reach one frame."""

_FAR = 10
"""Seconds. Without an index a seek is a search, which pays only over a longer way."""
_REORDERED = 4
"""How many packets after its own a frame usually takes to come out."""
_BUFFER = 40 << 10
"""FFmpeg and the file's buffer read so far beyond a packet."""
_HIDE_FRAMES = ("mpeg4", "vp8")
"""Codecs in which a sound packet may give no frame."""


class Timeline:
    """The video stream of a container. Times are ticks of the stream's `time_base`."""

    def __init__(self, container: Container) -> None:
        self._container, self._demuxer = container, container.demuxer
        self._stream = stream = container.video_stream()
        self._codec = codec = stream.codec_context
        codec.thread_count = 1  # The cores go to other samples.
        # H.264 marks the frames that it has patched up, and would explode on a sound open GOP after a seek.
        checks = "crccheck" if codec.name == "h264" else "crccheck+explode"
        codec.options = {"err_detect": checks, "max_pixels": str(MOST_PIXELS)}
        # AVI has only the times of decoding, so reordered frames must be counted from the first.
        self._counted = self._demuxer == "avi" and bool(codec.has_b_frames)

        self.second: Fraction = 1 / Fraction(stream.time_base)
        self.period: Fraction = self.second / (stream.guessed_rate or stream.average_rate or self.second)
        """The usual time between frames."""
        self._packets: Iterator[Any]
        self._reset()
        first = next((packet for packet in self._packets if packet.is_keyframe), None)
        if first is None:
            raise FormatError("the video has no key frame")
        self._packets = itertools.chain([first], self._packets)
        self._first = min(self._time(first), self._time(first) if first.dts is None else first.dts)
        # An edit list hides the frames from the key frame to its own start.
        self.start: int = (stream.start_time or 0) if first.is_discard else self._time(first)
        self.end: int = self._indexed_end() or self._measured_end()
        # An edit list drops frames from the index too, but then it shortens the duration.
        lacks_frames = self._demuxer == "mov" and len(stream.index_entries) < stream.frames
        if lacks_frames and (stream.duration or 0) - (self.end - self.start) > self.second / 2:
            raise self._damage("its index ends early", self.end)
        if self.end <= self.start:
            raise FormatError("the video's timestamps run backwards")
        if container.may_end_midway(stream):
            self.frame_at(self.end)
            self._reset()
            self._ended = True

    def _reset(self, from_start: bool = True) -> None:
        self._from_start = from_start
        self._packets = self._container.packets(self._stream)
        self._ended = False
        self._reached: int | None = None
        self._key: int | None = None
        """The time of the key frame at which decoding began."""
        self._due: list[int] = []
        """The times of the packets since then."""
        self._shown: Any = None
        self._ahead: deque[Any] = deque()
        self._delay = 0

    def ranges(self, times: list[int]) -> list[tuple[int, int]]:
        """About the bytes that the frames at these times need, if an index has every frame."""
        entries, ranges = self._stream.index_entries, list[tuple[int, int]]()
        for time in times if self._demuxer == "mov" and len(entries) else ():
            key = entries[max(0, entries.search_timestamp(time))]
            last = entries[min(entries.search_timestamp(time, any_frame=True) + _REORDERED, len(entries) - 1)]
            start = ranges.pop()[0] if ranges and ranges[-1][0] <= key.pos <= ranges[-1][1] else key.pos
            ranges.append((start, last.pos + last.size + _BUFFER))
        return ranges

    def frame_at(self, time: int) -> Any:
        """The frame on screen at `time`, which must not be before that of the last call."""
        if self._is_far(time):
            self._seek(time)
        margin = 0
        while True:
            self._decode_past(time, time - margin)
            if self._shown is not None:
                break
            # The seek has come down too late, or on a key frame that needs some frames to recover.
            if self._from_start and (margin or not self._due):
                break
            margin = 2 * margin + math.ceil(self.second)
            self._seek(time - margin)

        due = max((each for each in self._due if each <= time), default=None)
        self._due = [each for each in self._due if each > time]
        if self._shown is None and due is None and self._ahead:
            return self._ahead[0]  # An edit list may begin between two frames.
        if self._shown is None or (due is not None and self._shown.pts < due and not self._may_hide()):
            raise self._damage("a frame cannot be decoded", time)
        return self._shown

    def _may_hide(self) -> bool:
        return self._codec.name in _HIDE_FRAMES or self._shown.interlaced_frame  # A packet for each field.

    def _decode_past(self, time: int, latest_key: int) -> None:
        """Decode until a frame after `time` comes out, from the last key frame up to `latest_key`."""
        held: list[Any] = []  # Not decoded yet, since a later key frame may make them needless.
        while not self._ended and not (self._ahead and self._ahead[-1].pts > time):
            packet = next(self._packets, None)
            if packet is not None:
                at = self._reached = self._time(packet)
                skips = at <= latest_key and not (packet.is_discard or self._counted)
                if packet.is_keyframe and (self._key is None or skips):
                    if self._key is not None:
                        self._codec.flush_buffers()
                    self._key, self._shown, self._due, held = at, None, [], []
                    self._ahead.clear()
                if self._key is None:
                    if at > time:
                        return
                    continue
                held.append(packet)
                if at >= self._key and not packet.is_discard:
                    self._due.append(at)
                if len(held) > (most := self._most_frames()):
                    raise FormatError(f"the video needs more than {most:,} frames decoded to reach one")
                if at <= time or packet.is_discard:
                    continue
            else:
                held.append(None)
                self._ended = True
            for each in held:
                self._decode(each)
                self._show(time)
            held = []
        self._show(time)

    def _most_frames(self) -> int:
        return min(MOST_FRAMES, MOST_WORK // max(1, int(self._codec.width * self._codec.height)))

    def _show(self, time: int) -> None:
        while self._ahead and self._ahead[0].pts <= time:
            self._shown = self._ahead.popleft()

    def _decode(self, packet: Any) -> None:
        if packet is not None and packet.is_corrupt:
            raise self._damage("a packet is corrupt", self._time(packet))
        try:
            frames = self._codec.decode(packet)
        except ValueError:
            if self._codec.width:  # FFmpeg forgets a size that is over the limit.
                raise
            raise FormatError(f"the video's frames are damaged, or over {MOST_PIXELS:,} pixels") from None
        for frame in frames:
            before = self._ahead[-1] if self._ahead else self._shown
            if self._counted:
                # A frame comes out a fixed number of packets late, and the last ones with no packet.
                if before is None:
                    self._delay = (frame.dts or 0) - self.start
                if frame.dts is not None:
                    frame.pts = frame.dts - self._delay
                else:
                    frame.pts = before.pts + math.ceil(self.period) if before else self.start
            elif frame.pts is None:
                raise FormatError("the video has frames without timestamps")
            elif before is None and frame.pts < self._key:
                continue  # In an open GOP, it needs frames from before the key frame.
            if frame.is_corrupt:
                raise self._damage("a frame is corrupt", frame.pts)
            if before is not None and frame.pts < before.pts:
                raise self._damage("its timestamps run backwards", before.pts)
            self._ahead.append(frame)

    def _is_far(self, time: int) -> bool:
        if self._ended and self._key is None:  # The end has just been measured.
            return True
        if self._counted:
            return False
        reached = self.start if self._reached is None else self._reached
        entries = self._stream.index_entries
        if self._demuxer == "mpegts" or len(entries) < 2:
            return bool(time - reached > _FAR * self.second)
        key = entries.search_timestamp(time)
        return bool(key >= 0 and entries[key].timestamp > reached + self.second / 4)

    def _seek(self, time: int) -> None:
        """Go to about `time`. Only at the start is that sure to be a key frame, and not after `time`."""
        from_start = time <= self.start or self._counted
        self._container.av.seek(self._first if from_start else time, stream=self._stream)
        self._reset(from_start)

    def _time(self, packet: Any) -> int:
        time: int | None = packet.dts if self._demuxer == "avi" or packet.pts is None else packet.pts
        if time is None:
            raise FormatError("the video has frames without timestamps")
        return time

    def _indexed_end(self) -> int | None:
        """The end, if the header's duration agrees with an index of every frame."""
        stream, entries = self._stream, self._stream.index_entries
        if self._demuxer not in ("mov", "avi") or not len(entries):
            return None
        last = entries[len(entries) - 1]
        if last.pos + last.size > self._container.size:
            raise FormatError(f"the video is cut: its last frame is at byte {last.pos:,}, past the end")
        if last.is_discard or not stream.duration:
            return None
        first = next(entry for entry in entries if not entry.is_discard)
        if not 0 < stream.duration - (last.timestamp - first.timestamp) <= 1.5 * self.period:
            return None
        return int(self.start + stream.duration)

    def _measured_end(self) -> int:
        """The end of the last frame. A container's own duration may be its sound's, or a guess, or absent."""
        guess = self._stream.duration or (self._container.av.duration or 0) * self.second / 1_000_000
        margin = math.ceil(self.second / 4)
        while True:
            if guess:
                self._seek(self.start + int(guess) - margin)
            shown = (
                (self._time(packet), packet.duration)
                for packet in itertools.dropwhile(lambda packet: not packet.is_keyframe, self._packets)
                if not packet.is_discard
            )
            if last := max(shown, key=lambda pair: pair[0], default=None):
                self._ended = True
                return int(last[0] + (last[1] or math.ceil(self.period)))
            if self._from_start:
                raise FormatError("the video has no frames")
            margin *= 4

    def _damage(self, what: str, time: int) -> FormatError:
        seconds = float((time - self.start) / self.second)
        return FormatError(f"the video is damaged at {seconds:.2f} s: {what}")
