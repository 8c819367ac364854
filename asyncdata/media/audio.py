"""The audio decoder: decode, clip, mix down and resample in one call."""

import functools
import io
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdata import checks
from asyncdata.errors import FormatError, brief, require
from asyncdata.media.decoder import Draw, MediaDecoder
from asyncdata.media.sound_files import readable

Samples = NDArray[np.float32]

_LEAST_RATE, _MOST_RATE, _MOST_CHANNELS = 1000, 768_000, 64
_HOUR, _VALUES_A_SECOND = 3600.0, 192_000
_UNKNOWN = 2**63 - 1
"""The length that libsndfile gives for a FLAC that was written to a pipe."""
_EXACT_SEEKS = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
"""Subtypes, FLAC's among them. A lossy decoder gives other values after a seek."""
_FILTER_REACH = 256
"""In samples at the lower rate. A clip is resampled with that much around it, so its ends do not ring."""


@dataclass(frozen=True, repr=False)
class Audio(MediaDecoder):
    """Decodes a WAV, FLAC, MP3 or Ogg file into float32 samples, with full scale at -1 and 1.

    Args:
        rate: Samples a second in the result. A sound at another rate is resampled.
        mono: True gives the mean of the channels, with one axis. False gives channels by samples.
        seconds: Take a random clip of exactly `round(seconds * rate)` samples. A shorter sound is followed
            by silence.
        max_seconds: A longer file is refused before it is decoded, even for a clip.
    """

    rate: int
    _: KW_ONLY
    mono: bool = True
    seconds: float | None = None
    max_seconds: float = _HOUR

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", checks.whole("Audio's rate", self.rate, least=_LEAST_RATE))
        object.__setattr__(self, "max_seconds", checks.positive("Audio's max_seconds", self.max_seconds))
        if self.rate > _MOST_RATE:
            raise ValueError(f"Audio's rate must be at most {_MOST_RATE}, not {self.rate}.")
        if not isinstance(self.mono, bool):
            raise TypeError(f"Audio's mono must be True or False, not {brief(self.mono)}.")
        if self.seconds is not None:
            object.__setattr__(self, "seconds", checks.positive("Audio's seconds", self.seconds))
            if not 1 / self.rate <= self.seconds <= self.max_seconds:
                raise ValueError(
                    f"Audio's seconds must be from one sample to max_seconds, not {self.seconds}."
                )

    @property
    def random(self) -> bool:
        """Whether decoding needs random numbers."""
        return self.seconds is not None

    def decode(self, data: bytes, draw: Draw | None = None, out: NDArray[Any] | None = None) -> Samples:
        """The sound in `data`.

        Args:
            data: A whole file. Its format is told by these bytes.
            draw: Gives uniform numbers in [0, 1). A clip's place depends only on the first and on the
                sound's length, so a noisy and a clean recording stay aligned if they get the same.
            out: Unused, since only uint8 arrays have places in a batch.

        Raises:
            FormatError: The file is cut, corrupt, empty, too long or of another format.
        """
        draw = draw or self._no_draw()
        reader = _reader()
        data = readable(data if type(data) is bytes else bytes(memoryview(data)))
        try:
            with reader(io.BytesIO(data)) as file:
                if file.frames == _UNKNOWN:
                    samples = self._read_to_end(file)
                else:
                    self._check_size(file.frames, file.samplerate, file.channels)
                    if self.seconds is not None and file.subtype.startswith(_EXACT_SEEKS):
                        _read(file, file.frames - 1, file.frames)  # So that no draw lets a cut FLAC pass.
                        return self._convert(
                            functools.partial(_read, file), file.frames, file.samplerate, draw
                        )
                    samples = _read(file, None, file.frames)
                return self._convert(
                    lambda start, end: samples[start:end], len(samples), file.samplerate, draw
                )
        except _library("soundfile").LibsndfileError as error:
            raise FormatError(f"the sound is damaged or has an unknown codec: {error.error_string}") from None

    def _other_cell(self, cell: dict[str, Any], draw: Draw | None) -> Any:
        if isinstance(cell.get("bytes"), bytes):
            return self.decode(cell["bytes"], draw)
        if cell.get("array") is None:
            raise FormatError(
                f"its cell has no sound, only the path {brief(cell.get('path'))}. "
                "Fetch that file first, and decode its bytes"
            )
        rate = checks.whole("its sampling_rate", cell.get("sampling_rate"))
        array = np.asarray(cell["array"])
        if array.dtype.kind != "f" or array.ndim not in (1, 2):
            raise FormatError(
                f"its array must be floats, as samples or channels by samples, not {brief(array)}"
            )
        samples = np.atleast_2d(array).T
        self._check_size(len(samples), rate, samples.shape[1])
        return self._convert(
            lambda start, end: _finite(samples[start:end].astype(np.float32)),
            len(samples),
            rate,
            draw or self._no_draw(),
        )

    def _check_size(self, frames: int, rate: int, channels: int) -> None:
        if not (frames and channels):
            raise FormatError("the sound has no samples")
        if not _LEAST_RATE <= rate <= _MOST_RATE or channels > _MOST_CHANNELS:
            raise FormatError(
                f"the sound has {channels:,} channels at {rate:,} Hz, and Audio reads up to "
                f"{_MOST_CHANNELS} at {_LEAST_RATE:,} to {_MOST_RATE:,} Hz"
            )
        limit = f"Audio(max_seconds={self.max_seconds:g})"
        if (seconds := frames / rate) > self.max_seconds:
            raise FormatError(f"the sound lasts {seconds:,.2f} s or more, which is over {limit}")
        values = max(frames * channels, round(seconds * self.rate) * (1 if self.mono else channels))
        if values > max(self.max_seconds, _HOUR) * _VALUES_A_SECOND:
            raise FormatError(f"the sound has {values:,} values in all its channels, too many for {limit}")

    def _read_to_end(self, file: Any) -> Samples:
        blocks: list[Samples] = []
        frames = 0
        while not blocks or len(blocks[-1]):
            blocks.append(file.read(1 << 16, "float32", always_2d=True))
            frames += len(blocks[-1])
            self._check_size(frames, file.samplerate, file.channels)
        return np.concatenate(blocks)

    def _convert(self, read: Callable[[int, int], Samples], frames: int, rate: int, draw: Draw) -> Samples:
        """`read` gives a range of the sound's frames, as samples by channels."""
        if self.seconds is None:
            return np.ascontiguousarray(self._resampled(read(0, frames), rate))
        length = round(self.seconds * self.rate)
        needed = -(-length * rate // self.rate)
        start = int(draw() * (max(0, frames - needed) + 1))
        reach = 0 if rate == self.rate else _FILTER_REACH * -(-rate // self.rate)
        first = max(0, start - reach)
        around = self._resampled(read(first, min(frames, start + needed + reach)), rate)
        part = around[..., (start - first) * self.rate // rate :][..., :length]
        clip = np.zeros((*part.shape[:-1], length), np.float32)
        clip[..., : part.shape[-1]] = part
        return clip

    def _resampled(self, samples: Samples, rate: int) -> Samples:
        """With time as the last axis."""
        if self.mono:
            # NumPy's mean along a short axis takes longer than decoding does.
            channels = samples.shape[1]
            samples = functools.reduce(np.add, samples.T)
            if channels > 1:
                samples /= channels
        if rate != self.rate:
            samples = _library("soxr").resample(samples, rate, self.rate, "HQ")
        return samples.T


@functools.cache
def _library(module: str) -> Any:
    return require(module, "audio", "Decoding audio")


@functools.cache
def _reader() -> Any:
    """A `SoundFile` that does not seek after each read, which upsets MP3 and a FLAC of unknown length."""
    return type("Reader", (_library("soundfile").SoundFile,), {"seekable": lambda _: False})


def _read(file: Any, start: int | None, end: int) -> Samples:
    """A `start` of None is the beginning of a file that was just opened, which needs no seek."""
    if start is not None:
        file.seek(start)
    samples: Samples = file.read(wanted := end - (start or 0), "float32", always_2d=True)
    if len(samples) < wanted:
        reached = end - wanted + len(samples)
        raise FormatError(
            f"the sound is cut short or corrupt after {reached:,} of its {file.frames:,} samples"
        )
    return _finite(samples) if file.subtype in ("FLOAT", "DOUBLE") else samples


def _finite(samples: Samples) -> Samples:
    if not np.isfinite(samples).all():
        raise FormatError("the sound has samples that are NaN or infinite")
    return samples
