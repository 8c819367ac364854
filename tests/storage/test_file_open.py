"""`File.open`, and the same seekable file in a user's parser."""

import asyncio
import dataclasses
import gc
import gzip
import io
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
import servers

import asyncdata as ad
from asyncdata.runtime import loop_calls

DATA = random.Random(0).randbytes(600_000)


@pytest.fixture(autouse=True)
def spare_loop(monkeypatch):
    """The loop for callers outside pipelines must end by itself."""
    monkeypatch.setattr(loop_calls, "IDLE_SECONDS", 0.02)
    before = set(threading.enumerate())
    yield
    deadline = time.monotonic() + 60
    while left := [t for t in set(threading.enumerate()) - before if t.name.startswith("asyncdata")]:
        assert time.monotonic() < deadline, left
        time.sleep(0.005)


def middle(file):
    with file.open() as opened:
        opened.seek(300_000)
        return opened.read(10)


MIDDLE = DATA[300_000:300_010]


def listed(store, data=DATA, **options):
    [file] = ad.files(store.put("a.bin", data), **(options or store.options))
    return file


@pytest.mark.quick_cases(1)
def test_a_kept_file_reads_like_one_on_disk(store_or_site):
    rng, model = random.Random(1), io.BytesIO(DATA)
    with listed(store_or_site).open() as file:
        assert (file.seekable(), file.readable(), file.writable()) == (True, True, False)
        for _ in range(12):
            place, size = rng.randrange(len(DATA) + 9), rng.choice([0, 1, 5000, 100_000])
            assert (file.seek(place), file.read(size)) == (model.seek(place), model.read(size))
        assert (file.seek(-5, os.SEEK_END), file.read(), file.read()) == (len(DATA) - 5, DATA[-5:], b"")
    with pytest.raises(ValueError, match="closed"):
        file.read(1)
    with listed(store_or_site, b"").open() as file:
        assert (file.read(), file.seek(0, os.SEEK_END)) == (b"", 0)


@pytest.mark.quick_cases(1)
def test_a_replaced_file_is_an_error(store):
    with closing(listed(store).open()) as file:
        assert file.read(10) == DATA[:10]
        store.put("a.bin", DATA[::-1])
        file.seek(400_000)
        if store.kind == "hf":  # While its redirect is kept, that still leads to the listed content.
            with suppress(ad.StorageError):
                assert file.read(10) == DATA[400_000:400_010]
            return
        with pytest.raises(ad.StorageError, match=r"a\.bin"):
            file.read(10)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("habits", ["unranged+unsized", "unversioned", "unranged", "gzip", "flaky"])
def test_a_server_with_bad_habits_gives_the_stored_bytes(web_server, habits):
    data = gzip.compress(DATA) if habits == "gzip" else DATA
    url = servers.Site(web_server, habits).put("a.bin", data)
    for file in ad.File(url), *ad.files(url):
        with file.open() as opened:
            assert (opened.seek(-9, os.SEEK_END), opened.read()) == (len(data) - 9, data[-9:])
            assert (opened.seek(0), opened.read()) == (0, data)


def test_a_file_without_a_version_is_read_in_one_reply(web_server):
    site = servers.Site(web_server, "unversioned")
    with listed(site).open() as file:
        site.put("a.bin", DATA[::-1])
        assert file.read() == DATA


def test_a_copy_that_cannot_be_written_is_a_storage_error(web_server, monkeypatch, tmp_path):
    file = listed(servers.Site(web_server, "unversioned"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(ad.StorageError, match=r"a\.bin.*temporary file"):
        file.open()


INTERRUPTED = """
import os, signal, sys, threading, asyncdata as ad
[file] = ad.files(sys.argv[1])
opened = file.open()
assert len(opened.read(100_000)) == 100_000
if not (child := os.fork()):
    os._exit(len(opened.read(100_000)) != 100_000)
assert os.waitpid(child, 0)[1] == 0
print(flush=True), input()
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
opened.read()
"""


@pytest.mark.slow
def test_an_open_file_survives_a_fork_and_ctrl_c_ends_its_wait(faulty_s3):
    command = [sys.executable, "-c", INTERRUPTED, faulty_s3.put("a.bin", DATA)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | faulty_s3.env, text=True, **pipes) as child:
        child.stdout.readline()
        faulty_s3.fail("stall", None)
        assert child.communicate("\n", timeout=20)[1].endswith("KeyboardInterrupt\n")


def test_a_file_made_by_hand_is_pinned_when_it_is_opened(s3, tmp_path, monkeypatch):
    with closing(ad.File(s3.put("a.bin", DATA)).open(**s3.options)) as file:
        s3.put("a.bin", DATA[::-1])
        with pytest.raises(ad.StorageError, match="replaced"):
            file.read(1)
    with pytest.raises(ad.StorageError, match="no such file"):
        ad.File(s3.url("b.bin")).open(**s3.options)
    with pytest.raises(ValueError, match="endpoint_url"):
        ad.File(s3.url("a.bin")).open(storage_options={"endpoint_ur": ""})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.bin").write_bytes(DATA)
    assert middle(ad.File("a.bin")) == MIDDLE


def test_a_signed_url_works_and_stays_hidden(site):
    [file] = ad.files(site.put("a.bin", DATA) + "?token=hush-hush")
    site.requests()
    with file.open() as opened:
        assert opened.read(3) == DATA[:3]
        assert "hush" not in repr(opened) + opened.name
    assert {request["path"].rpartition("?")[2] for request in site.requests()} == {"token=hush-hush"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"global_batch": 2},
        pytest.param({"workers": 2}, marks=pytest.mark.slow),
        pytest.param({"workers": 2, "global_batch": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_functions_open_files_with_the_options_of_their_source(s3, options):
    for number in range(4):
        s3.put(f"{number}.bin", DATA)
    rows = ad.files(s3.url(), **s3.options) | ad.map(lambda file: {"video": file})
    pipeline = rows | ad.map(lambda row: middle(row["video"]), concurrency=3)
    with ad.Loader(pipeline | ad.batch(2), **options) as loader:
        assert list(loader) == [[MIDDLE] * 2] * 2
        assert 0 < loader.stats().bytes < 4 * 20_000
        assert servers.SECRET not in str(loader.state_dict())


@pytest.mark.slow
def test_files_take_their_options_to_other_processes(s3):
    file = listed(s3)
    assert list(ad.items([file]) | ad.map(middle, executor="process")) == [MIDDLE]
    with ad.Loader(ad.files(file.url, **s3.options), workers=1) as loader:
        [from_worker] = loader
    assert middle(from_worker) == MIDDLE
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.raises(ad.StorageError, match="pickled without its storage_options"):
            pool.submit(middle_of_pickle, pickle.dumps(file)).result()
        assert pool.submit(middle, file).result() == MIDDLE


def middle_of_pickle(data):
    return middle(pickle.loads(data))


def test_credentials_stay_out_of_what_can_be_saved(s3):
    file = listed(s3)
    assert servers.SECRET.encode() not in pickle.dumps(file)
    assert servers.SECRET not in f"{file!r} {dataclasses.asdict(file)}"
    assert file == ad.File(file.url, file.name, file.size, file.version)
    assert middle(pickle.loads(pickle.dumps(file))) == MIDDLE


def test_faults_are_retried_and_the_disk_cache_is_used(faulty_s3, tmp_path):
    file = listed(faulty_s3, **faulty_s3.using("auto", cache_dir=tmp_path))
    faulty_s3.fail(503)
    assert middle(file) == MIDDLE
    assert faulty_s3.requests("get")
    assert middle(file) == MIDDLE
    assert not faulty_s3.requests("get")


def test_an_async_function_is_told_to_use_a_thread(tmp_path):
    files = ad.files(servers.Folder(tmp_path).put("a.bin", DATA))

    async def blocking(file):
        return middle(file)

    async def polite(file):
        return await asyncio.to_thread(middle, file)

    async def as_in_a_notebook():
        return [middle(file) async for file in files]

    with pytest.raises(RuntimeError, match=r"asyncio\.to_thread"):
        list(files | ad.map(blocking))
    assert list(files | ad.map(polite)) == asyncio.run(as_in_a_notebook()) == [MIDDLE]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("in_own_thread", [False, True])
def test_closing_the_loader_ends_a_wait(faulty_s3, in_own_thread):
    file, began, ended = listed(faulty_s3), threading.Event(), threading.Event()
    faulty_s3.fail("stall", None)

    def wait(item):
        try:
            if item:
                began.set()
                middle(item)
        finally:
            if item:
                ended.set()

    async def wait_aside(item):
        await asyncio.to_thread(wait, item)

    with ad.Loader(ad.items([None, file]) | ad.map(wait_aside if in_own_thread else wait)) as loader:
        next(batches := iter(loader))
        assert began.wait(60)
        assert not ended.wait(0.05)
    assert ended.wait(20)
    del batches


@pytest.mark.slow
def test_an_open_file_outlives_its_loader_and_need_not_be_closed(s3):
    def begun(file):
        (opened := file.open()).read(100_000)
        return opened

    [opened] = ad.items([listed(s3)]) | ad.map(begun)
    assert opened.read(200_000) == DATA[100_000:300_000]
    del opened
    gc.collect()


def hdf5(rows, names, **options):
    import h5py

    with h5py.File(data := io.BytesIO(), "w") as file:
        for name in names:
            values = np.random.default_rng(0).integers(0, 1 << 20, (rows // len(names), 1024), np.int32)
            file.create_dataset(name, data=values, **options)
        file["label"] = np.arange(rows // len(names))
    return data.getvalue()


def sums(binary):
    import h5py

    with h5py.File(binary) as file:
        columns = list(file.values())
        for row in range(len(file["label"])):
            yield sum(int(column[row].sum()) for column in columns)


def sums_of(file):
    with file.open() as opened:
        return list(sums(opened))


@pytest.mark.parametrize(
    ("rows", "names", "options"),
    [
        (1024, "abc", {}),
        pytest.param(4096, "abc", {}, marks=pytest.mark.slow),
        pytest.param(4096, "a", {}, marks=pytest.mark.slow),
        pytest.param(4096, "a", {"chunks": (1, 1024)}, marks=pytest.mark.slow),
        pytest.param(4096, "ab", {"chunks": True}, marks=pytest.mark.slow),
        pytest.param(4096, "ab", {"chunks": (16, 1024), "compression": "gzip"}, marks=pytest.mark.slow),
        pytest.param(40_000, "abc", {}, marks=pytest.mark.slow),
        pytest.param(40_000, "ab", {"chunks": (4, 1024)}, marks=pytest.mark.slow),
    ],
)
def test_hdf5_row_by_row_costs_little_more_than_its_bytes(site, rows, names, options):
    url = site.put("a.h5", data := hdf5(rows, names, **options))
    expected = list(sums(io.BytesIO(data)))
    for pipeline in ad.read(url, sums), ad.files(url) | ad.map(sums_of) | ad.unbatch():
        site.requests()
        assert list(pipeline) == expected
        asked = asked_of(site)
        assert sum(asked) <= 1.5 * len(data)
        assert len(asked) < 250


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("megabytes", [64, 16, 32, 128])
def test_hdf5_costs_little_more_with_little_memory_too(site, megabytes):
    url = site.put("a.h5", data := hdf5(4096, "abc"))
    with ad.Loader(ad.read(url, sums), memory=megabytes << 20) as loader:
        assert list(loader) == list(sums(io.BytesIO(data)))
    assert sum(asked_of(site)) <= 1.5 * len(data)


def asked_of(site):
    ranges = (request["range"].removeprefix("bytes=").split("-") for request in site.requests())
    return [int(last) + 1 - int(first) for first, last in ranges]


def mp4(path, size, moov_first):
    import av

    options = {"movflags": "faststart"} if moov_first else {}
    with av.open(str(path), "w", options=options) as container:
        rate = size * 8 // 60
        tuning = {"g": "50", "sc_threshold": "0", "preset": "ultrafast", "maxrate": str(rate)}
        stream = container.add_stream("libx264", 25, options={**tuning, "bufsize": str(rate // 2)})
        side = 64 if size < 4e6 else 192
        stream.width, stream.height, stream.bit_rate = side, side, rate
        noise = np.random.default_rng(0).integers(0, 256, (16, side, side, 3), np.uint8)
        for number in range(1500):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise[number % 16], "rgb24")))
        container.mux(stream.encode())
    return path.read_bytes()


def clip(binary, start):
    import av

    with av.open(binary) as container:
        container.seek(int(start * av.time_base))
        frames = []
        for frame in container.decode(video=0):
            if frame.time >= start + 2:
                break
            if frame.time >= start:
                frames.append(frame.to_ndarray().tobytes())
        return frames


@pytest.mark.slow
@pytest.mark.parametrize("moov_first", [False, True])
@pytest.mark.parametrize("size", [1_200_000, 5_000_000, 40_000_000])
def test_a_clip_costs_a_small_part_of_its_video(site, tmp_path, size, moov_first):
    file = listed(site, data := mp4(tmp_path / "a.mp4", size, moov_first))
    for start in 0, 30, 31, 57.5:
        site.requests()
        with file.open() as opened:
            frames = clip(opened, start)
        assert len(frames) == 50
        assert frames == clip(io.BytesIO(data), start)
        assert sum(asked_of(site)) <= 0.15 * len(data)


def four_frames(binary):
    import av

    with av.open(binary) as container:
        for second in 0, 16, 30, 46:
            container.seek(second * av.time_base)
            yield next(container.decode(video=0)).to_ndarray().tobytes()


@pytest.mark.slow
def test_four_frames_cost_about_what_the_decoder_asks_for(site, tmp_path):
    class Counting(io.BytesIO):
        count = 0

        def read(self, size):
            self.count += len(data := super().read(size))
            return data

    file = listed(site, data := mp4(tmp_path / "a.mp4", 37_000_000, False))
    expected = list(four_frames(bare := Counting(data)))
    site.requests()
    with file.open() as opened:
        assert list(four_frames(opened)) == expected
    assert sum(asked_of(site)) <= min(1.1 * bare.count, 350_000)
