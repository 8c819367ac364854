"""Videos whose frames show their own number, and a plain reading of them."""

import functools
import io
from fractions import Fraction

import av
import numpy as np

BITS = 12
X264 = {"preset": "veryfast", "sc_threshold": "0", "b_strategy": "0"}


def picture(number, height=32, width=96, noise=0):
    """Bars for the number's bits, above noise that makes the file large."""
    bits = np.array([number >> bit & 1 for bit in range(BITS)], np.uint8) * 200 + 20
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[...] = bits[np.arange(width) * BITS // width, None]
    if noise:
        rows = pixels[height // 2 :]
        rows[...] = np.random.default_rng(number).integers(0, noise, rows.shape)
    return pixels


def numbers(frames):
    _, height, width, _ = np.shape(frames)
    bars = np.asarray(frames)[:, height // 4, ((np.arange(BITS) + 0.5) * width / BITS).astype(int), 1]
    return ((bars > 120) @ (1 << np.arange(BITS))).tolist()


class Pipe:
    """An output that cannot seek, so that the header gets no duration."""

    def __init__(self, file):
        self.write = file.write


def make(
    format="mp4",
    codec="libx264",
    count=150,
    *,
    rate=25,
    gop=25,
    times=None,
    first=0,
    draw=picture,
    pix_fmt="yuv420p",
    options=None,
    muxer=None,
    sound=0,
    live=False,
):
    file = io.BytesIO()
    with av.open(Pipe(file) if live else file, "w", format, container_options=muxer) as container:
        stream = container.add_stream(
            codec, rate, options=(X264 if codec == "libx264" else {}) | (options or {})
        )
        stream.height, stream.width, _ = draw(0).shape
        stream.pix_fmt, stream.gop_size, stream.thread_count = pix_fmt, gop, 1
        audio = sound and container.add_stream("mp2" if format == "avi" else "aac", 16000, layout="mono")
        for number, time in enumerate(times or range(first, first + count)):
            frame = draw(number)
            frame = av.VideoFrame.from_ndarray(frame, "rgb24")
            frame.pts, frame.time_base = time, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, sound * 16000), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 16000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return file.getvalue()


def copied(data, folder, times=1, moov="first"):
    """An MP4's packets, so many times over. FFmpeg moves the index only in a named file."""
    path, options = folder / "copy.mp4", {"movflags": "faststart"} if moov == "first" else {}
    with av.open(path, "w", options=options) as target:
        for turn in range(times):
            with av.open(io.BytesIO(data)) as source:
                film = source.streams.video[0]
                stream = target.streams[0] if turn else target.add_stream_from_template(film)
                for packet in source.demux(film):
                    if packet.size:
                        packet.pts += turn * film.duration
                        packet.dts += turn * film.duration
                        packet.stream = stream
                        target.mux(packet)
    return path.read_bytes()


@functools.cache
def decoded(data):
    """Every frame, from the first to the last."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def packets(data):
    """Where each frame's bytes lie."""
    with av.open(io.BytesIO(data)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]
