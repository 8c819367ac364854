"""`Audio`: formats, resampling, clips, damage and limits, alone and in `decode`."""

import io
import pickle
import struct
import sys
import threading
import tracemalloc
from functools import cache, partial

import av
import numpy as np
import pytest
import soundfile
from resuming import check_every_save_point, walk
from samples import tar_of

import asyncdata as ad
from asyncdata.media import audio
from asyncdata.stages import decode as decoding

CODECS = {
    "wav": ("WAV", "PCM_16"),
    "rf64": ("RF64", "PCM_24"),
    "flac": ("FLAC", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
}
each_codec = pytest.mark.parametrize("codec", CODECS)
WHOLE = ad.Audio(24000)
ID3 = b"ID3\x04\0\0\0\0\x01\0" + bytes(128)


def sine(hertz, rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def encoded(samples, rate, format="WAV", subtype="FLOAT", **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **options)
    return file.getvalue()


@cache
def sound(codec):
    """Two seconds of a sweep. Its noisy start misleads an estimate of an MP3's length."""
    time = np.arange(48000) / 24000
    noise = np.random.default_rng(0).normal(0, 0.1, 48000) * (time < 0.2)
    return encoded(0.4 * np.sin(900 * time + 300 * time**2) + noise, 24000, *CODECS[codec])


def ramp(length, first=0):
    return encoded(np.arange(first, first + length, dtype=np.int16), 8000, subtype="PCM_16")


def counts(samples):
    return (np.asarray(samples) * 32768).astype(int).tolist()


@each_codec
def test_each_format_is_told_by_its_bytes_and_resampled(codec):
    stereo = np.stack([sine(440, 48000), sine(700, 48000)], axis=1)
    data = encoded(stereo, 48000, *CODECS[codec])
    [row] = ad.items([{"mp3": data, "both": data}]) | ad.decode(
        audio=ad.Audio(16000), both=ad.Audio(16000, mono=False)
    )
    wanted = np.stack([sine(440, 16000), sine(700, 16000)])
    tolerance = 1e-4 if codec in ("wav", "rf64", "flac") else 0.05
    for found, expected in (row["both"], wanted), (row["mp3"], wanted.mean(axis=0)):
        assert (found.shape, found.dtype) == (expected.shape, np.float32)
        assert found.flags.c_contiguous and found.flags.writeable
        assert np.abs(found - expected)[..., 500:-500].max() < tolerance


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 44101])
def test_resampling_keeps_a_sine_and_lets_no_high_tone_fold_back(rate):
    high = sine(9000, rate) if rate > 18000 else 0
    found = ad.Audio(16000)(encoded(sine(1000, rate) + high, rate))
    assert np.abs(found - sine(1000, 16000))[300:-300].max() < 1e-5


@each_codec
@pytest.mark.parametrize("draw", [0, 0.4, 1 - 2**-53])
def test_a_clip_is_a_part_of_the_whole(codec, draw):
    start = int(draw * 36001)
    clip = ad.Audio(24000, seconds=0.5).decode(sound(codec), lambda: draw)
    np.testing.assert_array_equal(clip, WHOLE(sound(codec))[start : start + 12000])


@pytest.mark.parametrize("rate", [8000, 44100])
def test_a_resampled_clip_has_its_length_and_clean_ends(rate):
    data = encoded(np.stack([sine(1000, rate)] * 2, axis=1), rate)
    for draw in np.linspace(0.1, 0.9, 7):
        clip = ad.Audio(16000, seconds=0.3333, mono=False).decode(data, lambda: draw)  # noqa: B023
        assert clip.shape == (2, 5333)
        # Any three samples in a row of this sine, whatever its phase.
        assert np.abs(clip[:, 2:] + clip[:, :-2] - 2 * np.cos(np.pi / 8) * clip[:, 1:-1]).max() < 1e-5
        assert clip.max() > 0.49


def test_a_short_sound_is_followed_by_silence():
    assert counts(ad.Audio(8000, seconds=0.001).decode(ramp(3, 1), lambda: 0.9)) == [1, 2, 3, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("codec", ["wav", "flac"])
def test_a_clip_decodes_little_of_a_lossless_file(codec):
    data = encoded(sine(440, 8000, 60), 8000, *CODECS[codec])
    (clip := partial(ad.Audio(8000, seconds=1).decode, data, lambda: 0.5))()
    tracemalloc.start()
    clip()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000 * 4 * 10


SAMPLES = [{"wav": ramp(500 + n), "clean.wav": ramp(500 + n)} for n in range(14)]
CLIPS = ad.decode(audio=ad.Audio(8000, seconds=0.001))


def starts(batch):
    assert batch["wav"].shape[1] == 8 and batch["wav"].equal(batch["clean.wav"])
    return counts(batch["wav"][:, 0])


def test_clips_are_aligned_within_a_sample_resume_exactly_and_change_each_epoch():
    pipeline = ad.items(SAMPLES) | CLIPS | ad.shuffle(4) | ad.batch(4) | ad.collate() | ad.map(starts)
    batches = check_every_save_point(pipeline)
    assert len({start for batch in batches for start in batch}) > 10
    with ad.Loader(pipeline) as loader:
        assert list(loader) == batches != list(loader)


def test_a_global_batch_has_the_same_clips_on_any_number_of_ranks():
    def steps(size):
        pipeline = ad.items(SAMPLES[:12], shuffle=True) | CLIPS | ad.batch(4 // size) | ad.collate()
        ranks = [ad.Loader(pipeline, global_batch=4, rank=rank, world_size=size) for rank in range(size)]
        return [sorted(n for batch in step for n in starts(batch)) for step in zip(*ranks, strict=True)]

    assert steps(1) == steps(2) and len(steps(1)) == 3


@pytest.mark.slow
def test_workers_give_the_same_clips_and_states():
    pipeline = ad.items(SAMPLES) | CLIPS | ad.batch(4) | ad.collate()
    with ad.Loader(pipeline) as plain, ad.Loader(pipeline, workers=2) as loader:
        (wanted, wanted_states), (batches, states) = walk(plain), walk(loader)
    assert (list(map(starts, batches)), states) == (list(map(starts, wanted)), wanted_states)


def test_sounds_use_the_ranks_cores(monkeypatch):
    together = threading.Barrier(3, timeout=30)
    monkeypatch.setattr(decoding, "rank_cores", lambda: 3)
    monkeypatch.setattr(ad.Audio, "decode", lambda *_: together.wait())
    assert len(list(ad.items([{"wav": b""}] * 3) | ad.decode(audio=WHOLE))) == 3


@each_codec
def test_a_cut_anywhere_is_refused_quietly_even_outside_the_clip(codec, capfd):
    data = sound(codec)
    # FLAC and MP3 frames and Ogg pages begin with these, and a cut just there leaves nothing broken.
    seams = [data.rfind(mark) for mark in (b"\xff\xf8", b"\xff\xf3", b"OggS") if mark in data]
    for end in [*range(60), *range(60, len(data), len(data) // 23), len(data) - 1, *seams]:
        for decoder in WHOLE, ad.Audio(24000, seconds=0.01):
            with pytest.raises(ad.FormatError):
                decoder.decode(data[:end], lambda: 0)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("codec", ["flac", "mp3", "ogg", "opus"])
def test_a_hole_is_refused(codec):
    data = sound(codec)
    half = len(data) * 2 // 3
    for damaged in data[:half] + bytes(700) + data[half + 700 :], data[:half] + data[half + 77 :]:
        with pytest.raises(ad.FormatError, match=r"corrupt|damaged|cut short"):
            WHOLE(damaged)


def test_a_missing_ogg_page_is_refused():
    pages = sound("opus").split(b"OggS")
    with pytest.raises(ad.FormatError, match="a page is missing"):
        WHOLE(b"OggS".join(pages[:-2] + pages[-1:]))


@each_codec
def test_joined_files_are_read_whole_or_refused(codec, capfd):
    if codec == "mp3":
        # Each has 86 frames. The second's header counts as one more, and the decoder drops its own delay.
        assert len(WHOLE(sound(codec) + ID3 + sound(codec))) == (2 * 86 + 1) * 576 - 529
        with pytest.raises(ad.FormatError):
            WHOLE(sound(codec) + encoded(sine(440, 44100), 44100, *CODECS[codec]))
    else:
        with pytest.raises(ad.FormatError, match=r"several|would be lost"):
            WHOLE(sound(codec) * 2)
    assert capfd.readouterr().err == ""


@each_codec
def test_tags_change_nothing(codec, capfd):
    np.testing.assert_array_equal(WHOLE(ID3 + sound(codec) + b"TAG" + b"x" * 125), WHOLE(sound(codec)))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("size", [0, 0x7FFF_F000, 0x7FFF_FFFF, 0xFFFF_FFFF])
def test_a_streamed_wav_is_read_to_its_end(size):
    data, told = ramp(3000), struct.pack("<I", size)
    assert counts(ad.Audio(8000)(data[:4] + told + data[8:40] + told + data[44:])) == list(range(3000))


def streamed(data, riff=b"\xff" * 4):
    return data[:4] + riff + data[8:40] + b"\xff" * 4 + data[44:]


def test_a_streamed_wav_is_refused_where_a_cut_shows():
    data = ramp(3000)
    told = streamed(data, riff=data[4:8])
    assert counts(ad.Audio(8000)(told)) == list(range(3000))
    for cut in told[:-1000], streamed(data)[:-1]:
        with pytest.raises(ad.FormatError, match="cut short"):
            WHOLE(cut)


def test_what_follows_the_samples_of_a_streamed_wav_is_no_sound():
    assert counts(ad.Audio(8000)(streamed(ramp(3000)) + b"LIST\4\0\0\0INFO")) == list(range(3000))
    padded = encoded(np.zeros(101), 8000, subtype="PCM_24")
    assert len(padded) == 44 + 303 + 1 and len(ad.Audio(8000)(streamed(padded))) == 101


@pytest.mark.parametrize("before", [b"", ID3], ids=["alone", "joined"])
@pytest.mark.parametrize("tag", ["Xing", "Info", "VBRI", "only frames", "only bytes"])
def test_an_mp3_that_tells_its_length_is_refused_if_cut_between_frames(tag, before):
    data = sound("mp3")
    at, second = data.index(b"Xing"), data.index(b"\xff\xf3", 4)
    header = {
        "VBRI": bytes(36 - at) + b"VBRI" + struct.pack(">6xII", len(data), 86),
        "only frames": b"Xing" + struct.pack(">II", 1, 86),
        "only bytes": b"Xing" + struct.pack(">II", 2, len(data)),
    }.get(tag, tag.encode() + data[at + 4 : second])
    data, before = (data[:at] + header).ljust(second, b"\0") + data[second:], before and data + before
    assert len(WHOLE(before + data)) >= (96000 if before else 48000)
    cut = data[: data.rindex(b"\xff\xf3", 0, -300)]
    for damaged in before + cut, before + cut + data * (tag != "only bytes"):
        with pytest.raises(ad.FormatError, match="cut short: it has"):
            WHOLE(damaged)


def test_a_trimmed_copy_of_joined_mp3s_keeps_a_stale_header():
    data = sound("mp3")
    joined = data + data[: data.rindex(b"\xff\xf3", 0, -300)]
    with av.open(io.BytesIO(joined)) as source, av.open(copy := io.BytesIO(), "w", "mp3") as target:
        stream = target.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    assert b"Xing" in copy.getvalue()[1000:]
    assert len(WHOLE(copy.getvalue())) > 90_000


def test_a_wav_may_end_with_other_chunks_but_not_with_uncounted_samples():
    data = ramp(3000)
    assert len(ad.Audio(8000)(data + b"LIST" + struct.pack("<I", 5000) + bytes(5000))) == 3000
    with pytest.raises(ad.FormatError, match="5,900 bytes more than its header tells"):
        WHOLE(data[:40] + struct.pack("<I", 100) + data[44:])


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_32", "DOUBLE", "ULAW", "IMA_ADPCM", "GSM610"])
def test_other_wavs_give_clips(subtype):
    data = encoded(sine(440, 8000), 8000, subtype=subtype, endian="BIG" if subtype == "PCM_32" else None)
    clip = ad.Audio(8000, seconds=0.5).decode(data, lambda: 0)
    assert np.abs(clip - sine(440, 8000, 0.5))[500:].max() < 0.15


def with_flac_length(frames):
    data = sound("flac")
    return data[:21] + ((data[21] & 0xF0) << 32 | frames).to_bytes(5, "big") + data[26:]


def test_a_streamed_flac_is_read_to_its_end_within_the_limit():
    np.testing.assert_array_equal(WHOLE(with_flac_length(0)), WHOLE(sound("flac")))
    with pytest.raises(ad.FormatError, match=r"max_seconds=1\)"):
        ad.Audio(8000, max_seconds=1)(with_flac_length(0))


def test_an_mp3_without_a_xing_header_is_read_to_its_end(capfd):
    data = sound("mp3")
    bare = data[data.index(b"\xff\xf3", 4) :]
    assert b"Xing" in data and b"Xing" not in bare
    assert soundfile.info(io.BytesIO(bare)).frames < 40000, "the estimate that must not be trusted"
    delay = 576
    np.testing.assert_allclose(WHOLE(bare)[delay : delay + 48000], WHOLE(data), atol=1e-5)
    with pytest.raises(ad.FormatError, match="cut short"):
        WHOLE(bare[:-5])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("format", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame"), ("ogg", "libopus")]
)
def test_what_ffmpeg_writes_is_read_whole(format, codec, piped, capfd):
    import av

    file = io.BytesIO()
    with av.open(type("Pipe", (), {"write": file.write})() if piped else file, "w", format) as container:
        stream = container.add_stream(codec, 48000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.float32([sine(440, 48000)] * 2), "fltp", "stereo")
        frame.sample_rate, frame.pts = 48000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    found = ad.Audio(48000)(file.getvalue())
    assert len(found) == 48000 or (piped and format == "mp3" and 48576 <= len(found) < 51000)
    assert np.square(found).sum() == pytest.approx(6000, rel=0.15)
    assert capfd.readouterr().err == ""


def with_wav_format(channels, rate):
    data = ramp(3000)
    return data[:22] + struct.pack("<HI", channels, rate) + data[28:]


def test_bad_sounds_are_refused_with_the_reason():
    many = bytearray(with_flac_length(2**30))
    many[18:21] = (600_000 << 4 | 0xE).to_bytes(3, "big")
    for data, reason in [
        (with_flac_length(2**35), r"lasts 1,431,655.77 s .* Audio\(max_seconds=3600\)"),
        (many, "8,589,934,592 values"),
        (with_wav_format(1, 1), "at 1 Hz"),
        (with_wav_format(1, 2**30), "at 1,073,741,824 Hz"),
        (with_wav_format(1000, 8000), "1,000 channels"),
        (encoded(np.float32([0, np.nan]), 8000), "NaN"),
        (ramp(0), "no samples"),
        (b"\0\0\0\x20ftypM4A \0\0", "it is MP4 or M4A, and Audio reads only"),
        (b"<html>", "no WAV, FLAC, MP3 or Ogg"),
    ]:
        with pytest.raises(ad.FormatError, match=reason):
            WHOLE(data)


def test_a_cut_sound_is_named_or_skipped(tmp_path):
    members = {f"{n}.wav": ramp(100, n)[: 99 if n == 3 else None] for n in range(6)}
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    (tmp_path / "b.m4a").write_bytes(b"\0\0\0\x20ftypM4A ")
    source, decoder = ad.read(tmp_path / "a.tar"), ad.Audio(8000)
    with pytest.raises(ad.FormatError, match=r"(?s)'wav' cannot be decoded: .* cut.*'3' of .*a\.tar"):
        list(source | ad.decode(audio=decoder))
    kept = source | ad.decode(audio=decoder, on_error=ad.Skip())
    assert [counts(sample["wav"])[0] for sample in kept] == [0, 1, 2, 4, 5]
    with pytest.raises(ad.FormatError, match=r"'b\.m4a' cannot be decoded: it is MP4 or M4A"):
        list(ad.files(tmp_path / "*.m4a") | ad.fetch() | ad.decode(audio=decoder))


def test_the_hubs_cells():
    array = {"array": sine(440, 8000).tolist(), "sampling_rate": 8000, "path": None}
    data, stage = encoded(sine(440, 8000), 8000), ad.decode(audio=ad.Audio(16000))
    row = {"a": {"bytes": data, "path": None}, "b": array, "c": [array], "d": {"path": "notes.txt"}}
    [found] = ad.items([row]) | stage
    for each in found["a"], found["b"], *found["c"]:
        np.testing.assert_array_equal(each, ad.Audio(16000)(data))
    assert found["d"] == row["d"]
    assert len(list(ad.items([{"b": array, "other": b"x"}]) | stage)) == 1
    for cell, reason in [
        ({"bytes": None, "path": "clips/a.mp3"}, "only the path 'clips/a.mp3'"),
        ({"array": [1, 2], "sampling_rate": 8000}, "must be floats"),
        ({"array": np.zeros((500, 2)), "sampling_rate": 8000}, "500 channels"),
    ]:
        with pytest.raises(ad.FormatError, match=f"'speech' cannot be decoded: .*{reason}"):
            list(ad.items([{"speech": cell}]) | stage)


def test_sounds_are_bucketed_by_seconds_and_padded():
    def listed(batch):
        lengths = batch["wav_lengths"].tolist()
        assert batch["wav"].numel() <= 0.5 * 8000 and batch["wav"].is_floating_point()
        assert counts(batch["wav"]) == [[*range(n), *[0] * (max(lengths) - n)] for n in lengths]
        return lengths

    sizes = [100 + n * 677 % 1900 for n in range(15)]
    batches = check_every_save_point(
        ad.items([{"wav": ramp(size)} for size in sizes])
        | ad.decode(audio=ad.Audio(8000))
        | ad.bucket(0.5, length=lambda sample: len(sample["wav"]) / 8000, buffer=8)
        | ad.collate(partial(ad.pad_collate, lengths=True))
        | ad.map(listed)
    )
    assert sorted(n for batch in batches for n in batch) == sorted(sizes) and len(batches) < 8


def test_bucket_takes_floats_of_any_type_but_no_nan():
    lengths = [1.5, np.float32(0.25), 1, 0.0]
    for budget in 2, 2.0, np.float32(2):
        pipeline = ad.items(lengths) | ad.bucket(budget, length=lambda n: n, padded=False)
        assert check_every_save_point(pipeline) == [[0, 0.25, 1], [1.5]]
    for bad in float("nan"), -0.5, float("inf"):
        with pytest.raises(ValueError, match="max_tokens must be above zero and finite"):
            ad.bucket(bad)
        with pytest.raises(ValueError, match=r"at least 0|cannot fit"):
            list(ad.items([bad]) | ad.bucket(2.0, length=float))


def test_arguments():
    decoder = ad.Audio(np.int64(8000), mono=False, seconds=2)
    assert repr(pickle.loads(pickle.dumps(decoder))) == "Audio(8000, mono=False, seconds=2.0)"
    with pytest.raises(ValueError, match="needs random numbers"):
        decoder(ramp(9))
    for bad in {"rate": 16}, {"rate": 16e3}, {"mono": 1}, {"seconds": 1e-9}, {"max_seconds": 0}:
        with pytest.raises((TypeError, ValueError), match=f"Audio's {next(iter(bad))}"):
            ad.Audio(**{"rate": 8000} | bad)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    audio._library.cache_clear()
    with pytest.raises(ImportError, match=r"asyncdata\[audio\]"):
        list(ad.items([{"wav": ramp(9)}]) | ad.decode(audio=WHOLE, on_error=ad.Skip()))
