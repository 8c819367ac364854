"""`Video` in `decode`: where its files come from, what it reads of them, and how its clips resume."""

import asyncio
import functools
import io
import pickle
import tarfile
import threading
import time
from functools import partial

import numpy as np
import pytest
from videos import copied, make, numbers, picture

import asyncdata as ad
from asyncdata.media.timeline import Timeline
from asyncdata.stages import decode as decoding
from asyncdata.storage import Storage, opening
from asyncdata.testing import check_resume

FOUR, CLIP = ad.Video(4), ad.Video(2, size=(16, 48), seconds=0.08)
SPACED = [5, 15, 25, 35]


@functools.cache
def short():
    return make(count=40, gop=10)


def minute(folder, height=64, width=96, gop=50, moov="last"):
    """It counts to 300 five times."""
    draw = partial(picture, height=height, width=width, noise=255)
    part = make(count=300, gop=gop, draw=draw, options={"preset": "ultrafast", "bf": "2", "qp": "12"})
    return copied(part, folder, 5, moov)


@pytest.fixture
def folder(tmp_path):
    for number in range(8):
        (tmp_path / f"{number}.mp4").write_bytes(short())
    return tmp_path


def requested(proxy):
    ranges = [request["range"].removeprefix("bytes=").split("-") for request in proxy.requests("get")]
    return sum(int(last) + 1 - int(first) for first, last in ranges)


def test_every_kind_of_input(tmp_path):
    (path := tmp_path / "a.MP4").write_bytes(short())
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(path, "a.mp4")
    stage, files = ad.decode(video=FOUR), ad.files(path)
    cells = [{"clip": {"bytes": short(), "path": name}} for name in ("a.mp4", None)]
    found = [
        *(files | stage),
        *(files | ad.fetch() | stage),
        *(sample["mp4"] for sample in ad.read(tmp_path / "a.tar") | stage),
        *(sample["clip"] for sample in ad.items(cells) | stage),
        *(sample["clip"] for sample in files | ad.map(lambda file: {"clip": file}) | stage),
        *(sample["clip"] for sample in files | ad.map(lambda file: {"clip": file}) | ad.decode(clip=FOUR)),
        FOUR(io.BytesIO(short())),
    ]
    assert list(map(numbers, found)) == [SPACED] * 8


@pytest.mark.slow
def test_a_file_is_read_from_any_store(store):
    store.put("a.mp4", short())
    assert list(map(numbers, ad.files(store.url("a.mp4"), **store.options) | ad.decode(video=FOUR))) == [
        SPACED
    ]


def test_other_files_need_fetch(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    files = ad.files(tmp_path)
    with pytest.raises(TypeError, match="put fetch first"):
        list(files | ad.decode(video=FOUR))
    [sample] = files | ad.map(lambda file: {"notes": file, "mp4": short()}) | ad.decode(video=FOUR)
    assert isinstance(sample["notes"], ad.File)
    with pytest.raises(ad.Error, match="nothing in the first 1 samples"):
        list(files | ad.map(lambda file: {"notes": file}) | ad.decode(video=FOUR))


@pytest.mark.parametrize("moov", ["last", pytest.param("first", marks=pytest.mark.slow)])
def test_a_clip_reads_little_of_its_file(faulty_s3, moov, tmp_path):
    faulty_s3.put("a.mp4", data := minute(tmp_path, moov=moov))
    [file], clip = ad.files(faulty_s3.url("a.mp4"), **faulty_s3.options), ad.Video(50, seconds=2)
    for start in (99, 1450):  # The first needs two whole groups of frames.
        with file.open() as opened:
            frames = clip.decode(opened, partial(float, (start + 0.5) / 1451))
        assert numbers(frames) == list(range(start % 300, start % 300 + 50))
        assert requested(faulty_s3) <= 0.15 * len(data)


@pytest.mark.slow
@pytest.mark.parametrize(("gop", "most"), [(12, 6.5e6), (50, 20e6)])
def test_four_frames_of_four_large_videos(faulty_s3, tmp_path, gop, most):
    data = minute(tmp_path, 196, 192, gop)
    assert len(data) > 35e6
    for number in range(4):
        faulty_s3.put(f"{number}.mp4", data)
    videos = ad.files(faulty_s3.url("*.mp4"), **faulty_s3.options) | ad.decode(video=FOUR)
    assert list(map(numbers, videos)) == [[187, 262, 37, 112]] * 4
    assert requested(faulty_s3) <= most


def test_clips_are_random_and_resume(folder):
    clips = ad.files(folder) | ad.decode(video=CLIP) | ad.map(numbers)
    loader = ad.Loader(clips, seed=1)
    first, second = list(loader), list(loader)
    assert first != second and len(set(map(tuple, first))) > 4
    assert all(later == earlier + 1 for earlier, later in first)
    check_resume(clips | ad.take(3))


@pytest.mark.parametrize("global_batch", [None, 4])
@pytest.mark.slow
def test_clips_are_the_same_in_workers(folder, global_batch):
    batches = ad.files(folder) | ad.decode(video=CLIP) | ad.batch(4) | ad.collate()

    def epoch(workers):
        with ad.Loader(batches, seed=1, workers=workers, global_batch=global_batch) as loader:
            return [numbers(clip) for batch in loader for clip in np.asarray(batch)]

    assert len(alone := epoch(0)) == 8 and len(set(map(tuple, alone))) > 4
    assert epoch(2) == alone


def test_a_global_batch_has_the_same_clips_on_any_world_size(folder):
    def step(world_size):
        clips = ad.files(folder) | ad.decode(video=CLIP) | ad.map(numbers) | ad.batch(8 // world_size)
        ranks = [
            ad.Loader(clips, global_batch=8, rank=rank, world_size=world_size) for rank in range(world_size)
        ]
        return [clip for loader in ranks for batch in loader for clip in batch]

    assert len(whole := step(1)) == 8 and step(2) == whole


def test_damage_names_its_file_and_can_be_skipped(folder):
    (folder / "3.mp4").write_bytes(short()[:-20])
    with pytest.raises(ad.FormatError, match=r"'3\.mp4' cannot be decoded: the video is"):
        list(ad.files(folder) | ad.decode(video=FOUR))
    assert list(map(numbers, ad.files(folder) | ad.decode(video=FOUR, on_error=ad.Skip()))) == [SPACED] * 7


@pytest.mark.slow
def test_a_stores_failure_is_no_damage(faulty_s3, tmp_path):
    faulty_s3.put("a.mp4", minute(tmp_path))
    files = ad.items(list(ad.files(faulty_s3.url("a.mp4"), **faulty_s3.options)))
    faulty_s3.fail(403, None, skip=4)
    with pytest.raises(ad.StorageError, match=r"a\.mp4"):
        list(files | ad.decode(video=FOUR, on_error=ad.Skip(errors=ad.FormatError)))


@pytest.mark.parametrize(
    "options", [{}, {"global_batch": 2}, pytest.param({"workers": 2}, marks=pytest.mark.slow)]
)
def test_skip_passes_over_a_stores_failure_only_when_told_to(folder, options):
    files = ad.items(list(ad.files(folder)))
    (folder / "3.mp4").unlink()

    def count(skip):
        with ad.Loader(files | ad.decode(video=FOUR, on_error=skip) | ad.batch(2), **options) as loader:
            return sum(map(len, loader))

    with pytest.raises(ad.StorageError, match=r"(?s)3\.mp4.*Not skipped"):
        count(ad.Skip())
    assert count(ad.Skip(errors=(ad.FormatError, ad.StorageError))) == 7


def test_a_list_of_files_is_decoded(folder):
    views = ad.files(folder / "0.mp4") | ad.map(lambda file: {"views": [file, file], "notes": b""})
    [sample] = views | ad.decode(video=FOUR)
    assert list(map(numbers, sample["views"])) == [SPACED] * 2


def test_a_file_is_not_left_as_it_is_by_the_decoder_of_its_field(folder):
    rows = ad.files(folder / "0.mp4") | ad.map(lambda file: {"video": file, "audio": file})
    with pytest.raises(ad.Error, match=r"'audio'.*fetch"):
        list(rows | ad.decode(video=FOUR, audio=ad.Audio(8000), on_error=ad.Skip()))


def test_many_calls_wait_for_the_store_while_few_decode(folder, monkeypatch):
    monkeypatch.setattr(decoding, "rank_cores", lambda: 1)
    together, alone = asyncio.Barrier(8), threading.Lock()
    get_range, frame_at = Storage.get_range, Timeline.frame_at

    async def slow(self, file, start, stop):
        if not start and stop == file.size:
            await asyncio.wait_for(together.wait(), 30)
            waited.append(file)
        return await get_range(self, file, start, stop)

    def decode_alone(self, at):
        assert alone.acquire(blocking=False)
        time.sleep(0.002)
        alone.release()
        return frame_at(self, at)

    waited = []
    monkeypatch.setattr(
        opening, "_get", lambda file, start, stop, storage, _: slow(storage, file, start, stop)
    )
    monkeypatch.setattr(Timeline, "frame_at", decode_alone)
    assert list(map(numbers, ad.files(folder) | ad.decode(video=FOUR))) == [SPACED] * 8
    assert len(waited) == 8


def test_it_pickles_and_shows_its_arguments():
    assert repr(pickle.loads(pickle.dumps(CLIP))) == "Video(2, size=(16, 48), seconds=0.08)"
