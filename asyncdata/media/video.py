"""The video decoder: evenly spaced frames of a whole video or of a random clip."""

import io
import math
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import IO, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from asyncdata import checks
from asyncdata.errors import FormatError
from asyncdata.media.containers import library, opened
from asyncdata.media.crops import UPRIGHT, Orientation
from asyncdata.media.decoder import Draw, MediaDecoder
from asyncdata.media.images import checked_size, deliver
from asyncdata.media.timeline import Timeline
from asyncdata.storage.seekable import RawFile

MOST_BYTES = 4_000_000_000
"""Of a result whose size the file decides."""


@dataclass(frozen=True, repr=False)
class Video(MediaDecoder):
    """Decodes a video into uint8 RGB, as frames by height by width by channels.

    Args:
        frames: How many. The video or clip is cut into as many equal times, and each gives the frame that
            is on screen in its middle.
        size: The side of square frames, or their height and width. None keeps the video's own.
        seconds: The length of a clip to take at random. None, or a shorter video, gives the whole.
    """

    frames: int
    _: KW_ONLY
    size: int | tuple[int, int] | None = None
    seconds: float | None = None

    _reads_ranges: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "frames", checks.whole("Video's frames", self.frames))
        object.__setattr__(self, "size", checked_size("Video", self.size))
        if self.seconds is not None:
            object.__setattr__(self, "seconds", checks.positive("Video's seconds", self.seconds))

    @property
    def random(self) -> bool:
        """Whether decoding needs random numbers."""
        return self.seconds is not None

    @property
    def shape(self) -> tuple[int, int, int, int] | None:
        """The shape of every result, if there is a `size`."""
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        return size and (self.frames, *size, 3)

    def decode(
        self, data: bytes | IO[bytes], draw: Draw | None = None, out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """The frames of `data`, as a new array or in `out`.

        Args:
            data: A whole file, as bytes or open and seekable. Its container is told by its bytes.
            draw: Gives a uniform number in [0, 1), which places the clip.
            out: A uint8 array of `shape` to fill.

        Raises:
            FormatError: The file is cut, corrupt, too large or without video.
        """
        draw = draw or self._no_draw()
        with opened(io.BytesIO(data) if isinstance(data, bytes | bytearray | memoryview) else data) as video:
            timeline = Timeline(video)
            reformatter = library("av.video.reformatter").VideoReformatter()
            times = self._times(timeline, draw)
            if isinstance(raw := getattr(data, "raw", None), RawFile):
                raw.expect(timeline.ranges(times))
            for number, time in enumerate(times):
                frame = timeline.frame_at(time)
                turn = _turn(frame)
                if out is None:
                    out = np.empty(self.shape or self._own_shape(frame, turn), np.uint8)
                height, width = out.shape[2:0:-1] if turn[0] else out.shape[1:3]
                rgb = reformatter.reformat(frame, width, height, "rgb24", threads=1)
                deliver(rgb.to_ndarray(), turn, out[number])
        assert out is not None
        return out

    def _times(self, timeline: Timeline, draw: Draw) -> list[int]:
        start, span = Fraction(timeline.start), Fraction(timeline.end - timeline.start)
        if self.seconds is not None and (clip := Fraction(str(self.seconds)) * timeline.second) < span:
            # It begins with a frame, so that timestamps' rounding cannot repeat one and miss the next.
            starts = (span - clip) // timeline.period + 1
            start, span = start + int(draw() * starts) * timeline.period, clip
        return [math.floor(start + span * (2 * part + 1) / (2 * self.frames)) for part in range(self.frames)]

    def _own_shape(self, frame: Any, turn: Orientation) -> tuple[int, int, int, int]:
        height, width = (frame.width, frame.height) if turn[0] else (frame.height, frame.width)
        if self.frames * height * width * 3 > MOST_BYTES:
            raise FormatError(
                f"{self.frames:,} frames of {width} by {height} are more than {MOST_BYTES:,} bytes. "
                "Give Video a size"
            )
        return self.frames, height, width, 3


def _turn(frame: Any) -> Orientation:
    """By the display matrix, to the nearest quarter turn."""
    # `frame.side_data` would make a cycle, and leave the pixels to the garbage collector.
    matrix = library("av.sidedata.sidedata").SideDataContainer(frame).get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    # A stored pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)
