"""A store's failure behind `File.open` is never taken for a bad sample, or for the end of a file."""

import asyncio
import gc
import io
import threading
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile

import numpy as np
import pytest

import asyncdata as ad

NAMED = ad.Skip(errors=(ValueError, ad.StorageError))
slow = pytest.mark.slow


@pytest.fixture
def files(tmp_path):
    """Four listed files, of which the third has been replaced since."""
    for number in range(4):
        (tmp_path / f"{number}.bin").write_bytes(b"%d" % number)
    listed = ad.items(list(ad.files(tmp_path / "*.bin")))
    (tmp_path / "2.bin").write_bytes(b"replaced")
    return listed


def plain(file, *_):
    with file.open() as binary:
        return binary.read()


def lenient(binary):
    with suppress(Exception):
        return binary.read()
    return b""


def swallowing(file, *_):
    return lenient(file.open())


def swallowing_within(file):
    with file.open() as binary:
        return lenient(binary)


def swallowing_aside(file):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lenient, file.open()).result()


async def swallowing_later(file):
    return await asyncio.to_thread(swallowing, file)


def misjudging(file):
    return b"%d" % int(swallowing(file))


def wrapping(file):
    try:
        return plain(file)
    except Exception:
        raise ValueError("a bad file") from None


def check(files, make, **options):
    def run(on_error):
        with ad.Loader(files | make(on_error) | ad.batch(2), **options) as loader:
            return [item for batch in loader for item in batch]

    for on_error in "raise", ad.Skip(), ad.Skip(errors=ValueError), ad.Skip(errors=(ValueError, Exception)):
        with pytest.raises(ad.StorageError, match=r"2\.bin"):
            run(on_error)
    assert len(run(NAMED)) == 3


@pytest.mark.parametrize(
    "fn", [plain, swallowing, swallowing_within, swallowing_aside, swallowing_later, misjudging, wrapping]
)
def test_whatever_the_function_makes_of_it(files, fn):
    check(files, lambda on_error: ad.map(fn, on_error=on_error))


STAGES = {
    "filter": lambda **options: ad.filter(swallowing, **options),
    "random_map": lambda **options: ad.random_map(swallowing, **options),
    "flat_map": lambda **options: ad.flat_map(lambda file: (yield swallowing(file)), **options),
    "collate": lambda **options: ad.batch(1) | ad.collate(lambda batch: swallowing(*batch), **options),
    "neighbours": lambda **options: ad.map(ad.File.open) | ad.map(lenient, concurrency=2, **options),
    "awaitable": lambda **options: ad.map(lambda file: swallowing_later(file), **options),
    "timeout": lambda **options: ad.map(swallowing, timeout=600, **options),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", STAGES)
def test_in_every_stage(files, name):
    check(files, lambda on_error: STAGES[name](on_error=on_error))


@pytest.mark.parametrize(
    ("stage", "loader"),
    [
        ({}, {"global_batch": 2}),
        pytest.param({}, {"workers": 2}, marks=slow),
        pytest.param({}, {"workers": 2, "global_batch": 2}, marks=slow),
        pytest.param({"executor": "process"}, {}, marks=slow),
    ],
    ids=str,
)
def test_wherever_the_call_is_made(files, stage, loader):
    check(files, lambda on_error: ad.map(swallowing, on_error=on_error, **stage), **loader)


@pytest.mark.parametrize("make", [list, lambda found: takewhile(bool, found), lambda found: map(int, found)])
def test_in_a_parser_that_opens_other_files(files, tmp_path, make):
    listed, given = list(files), []
    pipeline = ad.read(tmp_path / "0.bin", lambda _: make(map(swallowing, listed)), on_error=ad.Skip())
    with pytest.raises(ad.StorageError, match=r"2\.bin"):
        given.extend(pipeline)
    assert b"" not in given


def test_a_failed_file_keeps_no_frames_of_its_reader(files):
    """A C library that refers to the file from those would never be freed."""
    held, binary = [], list(files)[2].open()

    def read():
        local = threading.Event()
        held.append(weakref.ref(local))
        lenient(binary)

    read()
    read()
    gc.collect()
    assert [each() for each in held] == [None, None]
    with pytest.raises(ad.StorageError):
        binary.read()


@pytest.mark.parametrize("read", [plain, swallowing, misjudging, lambda file: int(plain(file)) // 0])
def test_a_failed_calls_objects_are_freed_in_its_own_thread(files, read):
    """The collector may run on the loop, where h5py's finalizers would wait for a read that needs it."""
    freed = []

    def call(file):
        local, thread = threading.Event(), threading.get_ident()
        weakref.finalize(local, lambda: freed.append(threading.get_ident() == thread))
        return read(file)

    errors = []
    skip = ad.Skip(1, errors=(Exception, ad.StorageError), callback=errors.append)
    list(files | ad.map(call, on_error=skip))
    assert errors and freed == [True] * 4


def test_in_a_datasets_lookups_and_a_stream(files):
    listed = list(files)

    class Single:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return swallowing(listed[index])

    class Bulk(Single):
        def __getitems__(self, indexes):
            return [self[index] for index in indexes]

    async def later():
        for file in listed:
            yield await swallowing_later(file)

    streams = [
        lambda: map(swallowing_within, listed),
        lambda: map(swallowing, listed),
        lambda: map(misjudging, listed),
        lambda: takewhile(bool, map(swallowing, listed)),
        later,
    ]
    for source in ad.items(Single()), ad.items(Bulk()), *map(ad.stream, streams):
        found = []
        with pytest.raises(ad.StorageError, match=r"2\.bin"):
            found.extend(source)
        assert b"" not in found


def test_a_file_that_cannot_be_opened_is_not_skipped(tmp_path):
    with pytest.raises(ad.StorageError, match=r"(?s)no such file.*must name StorageError"):
        list(ad.items([ad.File(str(tmp_path / "gone"))]) | ad.map(wrapping, on_error=ad.Skip()))


def test_a_function_may_handle_it_outside_with(files):
    def fallback(file):
        try:
            return swallowing_within(file)
        except ad.StorageError:
            return b"spare"

    assert list(files | ad.map(fallback)) == [b"0", b"1", b"spare", b"3"]


def test_a_handled_failure_does_not_hide_a_later_error(tmp_path):
    def with_optional_file(text):
        with suppress(ad.StorageError):
            text = plain(ad.File(str(tmp_path / "absent")))
        return int(text)

    texts = ad.items(["1", "bad", "3"])
    assert list(texts | ad.map(with_optional_file, on_error=ad.Skip())) == [1, 3]
    with pytest.raises(ValueError, match="bad"):
        list(texts | ad.map(with_optional_file))


def test_the_call_is_retried_and_its_result_is_not_journaled(faulty_s3, tmp_path):
    files = ad.items(list(ad.files(faulty_s3.put("a.bin", b"whole"), **faulty_s3.options)))
    faulty_s3.fail(404)
    assert list(files | ad.map(swallowing, retries=1)) == [b"whole"]
    journaled = files | ad.map(swallowing, journal=tmp_path / "journal", on_error=ad.Skip())
    faulty_s3.fail(404)
    with pytest.raises(ad.StorageError):
        list(journaled)
    assert list(journaled) == [b"whole"]


def test_blocking_the_loop_is_not_skipped(files):
    async def blocking(file):
        return plain(file)

    with pytest.raises(RuntimeError, match=r"asyncio\.to_thread"):
        list(files | ad.map(blocking, on_error=ad.Skip()))


NOISE = np.random.default_rng(0).integers(0, 256, (6, 96, 96, 3), np.uint8)


def by_zipfile(target):
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr("a", NOISE.tobytes())
    return lambda binary: zipfile.ZipFile(binary).read("a")


def by_h5py(target):
    import h5py

    with h5py.File(target, "w") as file:
        file["a"] = NOISE

    def read(binary):
        with h5py.File(binary) as file:
            return file.get("a", NOISE[:0])[:].tobytes()

    return read


def by_pillow(target):
    from PIL import Image, ImageSequence

    first, *rest = map(Image.fromarray, NOISE)
    first.save(target, "TIFF", save_all=True, append_images=rest)
    return lambda binary: [page.tobytes() for page in ImageSequence.Iterator(Image.open(binary))]


def by_pyav(target):
    import av

    with av.open(target, "w", "matroska") as container:
        stream = container.add_stream("ffv1", 25, width=96, height=96)
        for pixels in NOISE:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return lambda binary: [bytes(packet) for packet in av.open(binary).demux()]


def by_soundfile(target):
    import soundfile

    soundfile.write(target, NOISE.ravel() / 256, 8000, format="WAV")
    return lambda binary: soundfile.read(binary)[0].tobytes()


@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # soundfile's callbacks.
@pytest.mark.parametrize("fault", [403, 503])
@pytest.mark.parametrize("library", [by_soundfile, by_zipfile, by_h5py, by_pillow, by_pyav])
def test_behind_a_real_library(faulty_s3, library, fault):
    read = library(target := io.BytesIO())
    url, whole = faulty_s3.put("a.bin", target.getvalue()), read(io.BytesIO(target.getvalue()))
    files = ad.items(list(ad.files(url, **faulty_s3.using("auto", retry_for=0.01))))
    for passed in range(4):
        faulty_s3.heal()
        faulty_s3.fail(fault, None, skip=passed)
        try:
            found = list(files | ad.map(lambda file: read(file.open()), on_error=ad.Skip()))
        except ad.StorageError:
            continue
        assert passed and found == [whole]
