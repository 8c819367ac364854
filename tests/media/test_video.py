"""`Video` gives the frames that a plain decode gives, or an error."""

import functools
import io
import random
import re
import struct
from bisect import bisect_right
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
from videos import copied, decoded, make, numbers, packets, picture

import asyncdata as ad
from asyncdata.media import containers, timeline, video

OPEN = {"x264-params": "open-gop=1:bframes=3:b-pyramid=normal"}
X265 = {
    "x265-params": "log-level=none:keyint=25:min-keyint=25:pools=none:frame-threads=1",
    "preset": "ultrafast",
}
VPX = {"deadline": "realtime", "cpu-used": "8"}
KINDS = {
    "open GOPs": partial(make, options=OPEN),
    "an edit list": partial(make, count=160, first=-10),
    "ts": partial(make, "mpegts", first=1000, count=750, options=OPEN),
    "longer sound in mkv": partial(make, "matroska", sound=9),
    "avi with B-frames": partial(make, "avi"),
    "B-frames": make,
    "no B-frames": partial(make, options={"bf": "0"}),
    "one key frame": partial(make, gop=1000),
    "intra refresh": partial(make, options={"intra-refresh": "1"}),
    "a late start": partial(make, first=500),
    "no edit list": partial(make, muxer={"use_editlist": "0"}),
    "negative offsets": partial(make, muxer={"movflags": "negative_cts_offsets"}),
    "fragments": partial(make, muxer={"movflags": "frag_keyframe+empty_moov"}, live=True),
    "longer sound in mp4": partial(make, sound=9),
    "longer sound in ts": partial(make, "mpegts", sound=9),
    "longer sound in avi": partial(make, "avi", "mpeg4", sound=9),
    "10 bits": partial(make, pix_fmt="yuv420p10le"),
    "odd sides": partial(make, pix_fmt="yuv444p", draw=partial(picture, height=33, width=97)),
    "hevc": partial(make, codec="libx265", options=X265),
    "hevc in mkv": partial(make, "matroska", "libx265", options=X265),
    "mov": partial(make, "mov", "mjpeg", pix_fmt="yuvj420p"),
    "mkv": partial(make, "matroska", options=OPEN),
    "a late start in mkv": partial(make, "matroska", first=500),
    "29.97 a second": partial(make, "matroska", rate=Fraction(30000, 1001)),
    "vp9": partial(make, "webm", "libvpx-vp9", options=VPX),
    "vp8": partial(make, "webm", "libvpx", options=VPX),
    "no duration": partial(make, "webm", "libvpx", count=750, options=VPX, live=True),
    "no duration with B-frames": partial(make, "matroska", live=True),
    "avi": partial(make, "avi", "mpeg4"),
    "avi without an index": partial(make, "avi", "mpeg4", live=True),
    "mpeg4 with B-frames": partial(make, "avi", "mpeg4", options={"bf": "2"}),
    "mpeg2": partial(make, "mpegts", "mpeg2video", options={"bf": "2"}),
    "m2ts": partial(make, "mpegts", muxer={"mpegts_m2ts_mode": "1"}),
}


@functools.cache
def sample(kind):
    return KINDS[kind]()


def always(value):
    return lambda: value


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_those_of_a_full_decode(kind):
    data = sample(kind)
    every, rate = decoded(data), KINDS[kind].keywords.get("rate", 25) if kind != "B-frames" else 25
    count = len(every)
    assert count in (150, 750) and numbers(every) == [n + 10 * (kind == "an edit list") for n in range(count)]
    for frames in (1, 4, 8, count):
        if frames == 1 and rate != 25:  # Its time is between two frames, and rounded timestamps decide.
            continue
        wanted = every[[count * (2 * part + 1) // (2 * frames) for part in range(frames)]]
        found = ad.Video(frames)(data)
        assert numbers(found) == numbers(wanted)
        np.testing.assert_array_equal(found, wanted)
    clip, starts = ad.Video(5, seconds=float(5 / rate)), count - 4
    for start in [*range(20, 28), 0, 49, 73, 99, starts - 2]:
        found = clip.decode(data, always((start + 0.01) / starts))
        np.testing.assert_array_equal(found, every[start : start + 5], f"from frame {start}")


def test_every_clip_can_be_drawn():
    data, clip = make(count=10), ad.Video(5, seconds=0.2)
    draws = [0, 0.2, 0.4, 0.6, 0.8, 1 - 1e-16]
    assert [numbers(clip.decode(data, always(u))) for u in draws] == [[*range(n, n + 5)] for n in range(6)]


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
def test_a_variable_rate_is_sampled_by_time(format):
    times = [*range(40), *range(40, 140, 10), *range(300, 330)]
    wanted = [bisect_right(times, 330 * (part + 0.5) / 16) - 1 for part in range(16)]
    assert numbers(ad.Video(16)(make(format, times=times, options={"bf": "0"}))) == wanted
    assert numbers(ad.Video(16)(make(format, times=times))) == wanted


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts", "avi"])
def test_a_short_video_is_spread_over_the_frames(format):
    data = make(format, count=3)
    assert numbers(ad.Video(6)(data)) == [0, 0, 1, 1, 2, 2]
    assert numbers(ad.Video(3, seconds=2).decode(data, always(0.9))) == [0, 1, 2]
    assert numbers(ad.Video(2)(make(format, count=1))) == [0, 0]


def test_an_edit_list_may_end_early():
    data = bytearray(sample("B-frames"))
    at = data.index(b"elst") + 12
    data[at : at + 4] = (int.from_bytes(data[at : at + 4]) // 2).to_bytes(4)
    assert numbers(ad.Video(75)(data)) == numbers(decoded(bytes(data))) == list(range(75))


def test_a_broadcast_may_begin_between_key_frames():
    data = sample("ts")
    data = data[packets(data)[10][0] :]
    assert numbers(ad.Video(725)(data)) == list(range(25, 750))


def test_cover_art_is_no_video():
    def with_cover(count):
        file = io.BytesIO()
        with av.open(file, "w", "mp4") as container:
            cover = container.add_stream("mjpeg", width=96, height=32, pix_fmt="yuvj420p")
            cover.disposition = av.stream.Disposition.attached_pic.value
            film = container.add_stream("mpeg4", 25, width=96, height=32) if count else None
            sound = container.add_stream("aac", 16000, layout="mono")
            container.mux([*cover.encode(av.VideoFrame.from_ndarray(picture(99))), *cover.encode()])
            for number in range(count):
                container.mux(film.encode(av.VideoFrame.from_ndarray(picture(number))))
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 4000), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 16000, 0
            container.mux([*sound.encode(silence), *sound.encode()])
        with av.open(io.BytesIO(file.getvalue())) as container:
            assert len(container.streams.video) == 1 + bool(count)
        return file.getvalue()

    assert numbers(ad.Video(3)(with_cover(3))) == [0, 1, 2]
    with pytest.raises(ad.FormatError, match="no video stream"):
        ad.Video(3)(with_cover(0))


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_frames_are_turned_upright(quarters, mirror):
    def corner(number):
        return np.pad(np.full((8, 32, 3), 255, np.uint8), [(0, 24), (0, 64), (0, 0)])

    # Anticlockwise, and then mirrored. A phone that is held upright writes the last.
    a, b, c, d = [(1, 0, 0, 1), (0, -1, 1, 0), (-1, 0, 0, -1), (0, 1, -1, 0)][quarters]
    data, sign = bytearray(make(count=2, draw=corner)), -1 if mirror else 1
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, *(n << 16 for n in (sign * a, b, 0, sign * c, d)))
    wanted = np.rot90(corner(0), quarters)[:, :: -1 if mirror else 1] > 128
    np.testing.assert_array_equal(ad.Video(2)(data)[1] > 128, wanted)
    half = ad.Video(2, size=wanted[::2, ::2].shape[:2])(data)
    np.testing.assert_array_equal(half[1] > 128, wanted[::2, ::2])


@pytest.mark.parametrize("size", [None, 16])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("matrix", "red", "blue"), [("bt709", 0.2126, 0.0722), ("smpte170m", 0.299, 0.114)])
def test_colours_follow_the_matrix_and_range(matrix, red, blue, full, size):
    r, g, b = rgb = np.array([220, 140, 30])
    y = red * r + (1 - red - blue) * g + blue * b
    yuv = np.array([y, (b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)])
    yuv = np.add(yuv, (0, 128, 128)) if full else yuv * (219, 224, 224) / 255 + (16, 128, 128)
    planes = np.repeat(yuv.round().astype(np.uint8), [1024, 256, 256]).reshape(48, 32)
    file, tags = io.BytesIO(), f"colormatrix={matrix}:fullrange={'on' if full else 'off'}"
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", 25, {"x264-params": tags, "qp": "0"}, width=32, height=32)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
    assert np.abs(ad.Video(1, size=size)(file.getvalue()) - rgb).max() <= 3


def test_pixels_that_are_not_square_stay_as_stored():
    assert ad.Video(2)(make(count=2, options={"x264-params": "sar=2/1"})).shape == (2, 32, 96, 3)


def joined(first, second):
    """Two transport streams as one, with the counters of a single recording."""
    data, counts = bytearray(first + second), {}
    for at in range(0, len(data), 188):
        pid = int.from_bytes(data[at + 1 : at + 3]) & 0x1FFF
        counts[pid] = counts.get(pid, -1) + 1
        data[at + 3] = data[at + 3] & 0xF0 | counts[pid] % 16
    return bytes(data)


def test_a_change_of_size_is_scaled_away():
    larger = make("mpegts", count=25, first=125, draw=lambda number: picture(25 + number, 64, 192))
    frames = ad.Video(50)(joined(make("mpegts", count=25, first=100), larger))
    assert frames.shape == (50, 32, 96, 3) and numbers(frames) == list(range(50))


def test_timestamps_that_start_again_are_refused():
    with pytest.raises(ad.FormatError, match="backwards"):
        ad.Video(4)(joined(make("mpegts", count=50, first=100), make("mpegts", count=50, first=110)))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    "kind", ["moov first", "mkv", "avi", "B-frames", "fragments", "vp9", "m2ts", "mpeg2"]
)
def test_a_cut_file_is_refused_even_if_the_clip_is_whole(kind, tmp_path):
    data = copied(sample("B-frames"), tmp_path) if kind == "moov first" else sample(kind)
    for length in (0, 7, 50, packets(data)[60][0] + 9, packets(data)[-1][0] + 9):
        with pytest.raises(ad.FormatError):
            ad.Video(2, seconds=0.1).decode(data[:length], always(0))


def fragmented(folder, flags=""):
    """Twenty seconds in as many fragments, and where each begins."""
    path, options = folder / "a.mp4", {"movflags": "frag_keyframe+empty_moov" + flags}
    with av.open(io.BytesIO(make(count=500))) as source, av.open(path, "w", options=options) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    data = path.read_bytes()
    return data, [found.start() - 4 for found in re.finditer(b"moof", data)]


def with_total_duration(data, version, total=20_000):
    """FFmpeg writes no `mehd`. `total` is in milliseconds, and the box has the movie's own ticks."""
    total = total * struct.unpack_from(">I", data, data.index(b"mvhd") + 16)[0] // 1000
    box = struct.pack(">I4sB3x" + "IQ"[version], 16 + 4 * version, b"mehd", version, total)
    data = bytearray(data)
    for name in b"moov", b"mvex":
        at = data.index(name) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + len(box)).to_bytes(4)
    return bytes(data[: at + 8] + box + data[at + 8 :]), len(box)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("told_by", ["one sidx", "each sidx", "mehd 0", "mehd 1", "moof"])
def test_fragments_that_tell_their_length_are_refused_if_cut(told_by, tmp_path):
    flags = {"one sidx": "+dash+global_sidx", "each sidx": "+dash"}.get(told_by, "+default_base_moof")
    (data, starts), extra = fragmented(tmp_path, flags), 30 * (told_by == "moof")
    if told_by.startswith("mehd"):
        data, extra = with_total_duration(data, int(told_by[-1]))
    assert numbers(ad.Video(2)(data)) == [125, 375]
    for start in starts[2], starts[-1]:
        with pytest.raises(ad.FormatError, match="is cut"):
            ad.Video(2)(data[: start + extra])


def test_a_title_need_not_be_utf_8():
    data = make("matroska")
    assert b"Lavf" in data and ad.Video(2)(data.replace(b"Lavf", b"L\xe4vf")).shape[0] == 2


def test_fragments_with_their_trailer_are_whole_whatever_the_total(tmp_path):
    data, _ = with_total_duration(fragmented(tmp_path, "+default_base_moof")[0], 1, total=23_000)
    assert numbers(ad.Video(2)(data)) == [125, 375]


def test_a_transport_stream_whose_last_frame_is_tried_gives_the_same_frames(monkeypatch):
    data = make("mpegts", count=60)
    monkeypatch.setattr(containers.lengths, "ends_full", lambda *_: True)
    assert numbers(ad.Video(60)(data)) == list(range(60))


@pytest.mark.parametrize(("stride", "untold"), [(188, "0"), (192, "0"), (188, "1")])
def test_a_transport_stream_is_refused_if_cut_within_a_frame(stride, untold):
    muxer = {"omit_video_pes_length": untold, "mpegts_m2ts_mode": str(int(stride == 192))}
    data = make("mpegts", count=50, draw=partial(picture, noise=255), options={"qp": "5"}, muxer=muxer)
    assert numbers(ad.Video(2)(data)) == [12, 37]
    for start, size in packets(data)[30::9]:
        assert size > 2 * stride
        with pytest.raises(ad.FormatError, match="is damaged" if untold == "1" else "is cut"):
            ad.Video(1)(data[: (start // stride + 2) * stride])


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("mp4", "libx264"),
        ("matroska", "libx264"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("mpegts", "libx264"),
        ("mp4", "libx265"),
        ("mp4", "mpeg4"),
        ("webm", "libvpx-vp9"),
    ],
)
def test_lost_bytes_give_no_wrong_frame(format, codec):
    options = {"libx265": X265, "libvpx-vp9": VPX}.get(codec)
    data = make(format, codec, 75, draw=partial(picture, noise=255), options=options)
    places, rng = packets(data), random.Random(0)
    for _ in range(10):
        first = rng.randrange(1, 68)
        start, end = places[first][0] + rng.choice([0, 30]), places[first + rng.choice([2, 5])][0]
        with pytest.raises(ad.FormatError, match="damaged"):
            ad.Video(75)(data[:start] + bytes(end - start) + data[end:])


def test_a_transport_stream_that_has_lost_packets_is_refused():
    data = make("mpegts", count=75, draw=partial(picture, noise=255))
    places = packets(data)
    for first in range(1, 68, 5):
        with pytest.raises(ad.FormatError, match="damaged"):
            ad.Video(75)(data[: places[first][0]] + data[places[first + 2][0] :])


def test_an_index_that_ends_early_is_refused():
    data = bytearray(sample("B-frames"))
    data[data.index(b"stsz") + 16 + 4 * 100] = 0x7F
    with pytest.raises(ad.FormatError, match="index ends early"):
        ad.Video(4)(data)


def test_a_frame_that_was_patched_up_is_refused():
    data = make(count=25, draw=partial(picture, noise=255))
    start, size = packets(data)[0]
    spoiled = data[: start + size - 300] + b"\xff" * 300 + data[start + size :]
    assert len(decoded(spoiled)) == 25
    with pytest.raises(ad.FormatError, match="a frame is corrupt"):
        ad.Video(1)(spoiled)


@pytest.mark.parametrize("error", [ad.StorageError("gone"), EOFError(), KeyboardInterrupt()], ids=repr)
def test_a_failed_read_is_raised_as_itself(error, capfd):
    class Failing(io.BytesIO):
        def read(self, count):
            if next(reads) == fails_at:
                raise error
            return super().read(count)

    data = make("matroska", count=75, draw=partial(picture, noise=255), options={"qp": "5"})
    reads, fails_at = iter(range(1000)), None
    ad.Video(4)(Failing(data))
    count = next(reads)
    assert count > 4
    for fails_at in range(count):  # noqa: B007
        reads = iter(range(1000))
        with pytest.raises(type(error)) as caught:
            ad.Video(4)(Failing(data))
        assert caught.value is error
    assert not capfd.readouterr().err


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ts").write_bytes(make("mpegts", count=5))
    lists = {
        "concat": b"ffconcat version 1.0\nfile a.ts\n",
        "m3u8": b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n",
    }
    for extension, text in lists.items():
        (path := tmp_path / f"list.{extension}").write_bytes(text)
        with av.open(path.name) as container:
            assert next(container.decode(video=0))
        with path.open("rb") as file, pytest.raises(ad.FormatError, match="no MP4"):
            ad.Video(1)(file)


def test_limits(monkeypatch):
    data = sample("one key frame")
    with monkeypatch.context() as patch:
        patch.setattr(timeline, "MOST_FRAMES", 50)
        assert numbers(ad.Video(4)(data)) == [18, 56, 93, 131]
        with pytest.raises(ad.FormatError, match="more than 50 frames"):
            ad.Video(1)(data)
    with monkeypatch.context() as patch, pytest.raises(ad.FormatError, match="more than 10 frames"):
        patch.setattr(timeline, "MOST_WORK", 10 * 32 * 96)
        ad.Video(4)(data)
    with monkeypatch.context() as patch, pytest.raises(ad.FormatError, match="Give Video a size"):
        patch.setattr(video, "MOST_BYTES", 20_000)
        ad.Video(4)(data)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mov", "matroska", "avi"])
def test_too_many_pixels(format):
    data = make(format, "mjpeg", 1, pix_fmt="yuvj420p", draw=lambda _: np.zeros((6400, 6400, 3), np.uint8))
    with pytest.raises(ad.FormatError, match=f"{containers.MOST_PIXELS:,}"):
        ad.Video(1, size=8)(data)


@pytest.mark.parametrize(
    "arguments", [{"frames": 0}, {"frames": 1.5}, {"size": (1, 2, 3)}, {"size": 0}, {"seconds": 0}], ids=str
)
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=f"Video's {next(iter(arguments))}"):
        ad.Video(**{"frames": 2} | arguments)
