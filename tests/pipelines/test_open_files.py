"""Open files share a few threads, and what they decode counts against `memory`."""

import gzip
import json
import random
import threading
import warnings
from itertools import islice

import pytest

import asyncdata as ad
from asyncdata.formats import Jsonl, Parser
from asyncdata.formats.compression import Gzipped

ROWS = [{"n": n, "text": random.Random(n).randbytes(100).hex()} for n in range(12_000)]
LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS).encode()


def write(path):
    if path.suffix == ".parquet":
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        pq.write_table(pa.Table.from_pylist(ROWS), path, data_page_size=20_000, use_dictionary=False)
    else:
        path.write_bytes(gzip.compress(LINES, 1) if path.suffix == ".gz" else LINES)
    return path


def test_threads_do_not_grow_with_open_files(tmp_path):
    for n in range(8):
        (tmp_path / f"{n}.txt").write_text("a\n" * 50)
    before = threading.active_count()
    with ad.Loader(ad.mix([ad.read(tmp_path, shuffle_files=True) for _ in range(20)])) as loader:
        counts = [threading.active_count() for _ in loader]
    assert len(counts) == 20 * 8 * 50
    assert max(counts) - before < 100  # 160 files are open.


@pytest.mark.parametrize("wrap", [lambda format: format, Gzipped])
def test_each_parser_function_keeps_a_thread_of_its_own(tmp_path, wrap):
    files = 24
    for n in range(files):
        (tmp_path / f"{n}.bin").write_bytes(gzip.compress(b"x"))
    everyone = threading.Barrier(files, timeout=60)

    def parse(file):
        everyone.wait()
        for _ in range(20):
            yield threading.get_ident()

    found = list(ad.read(tmp_path, wrap(Parser(parse)), interleave=files))
    assert found == found[:files] * 20
    assert len(set(found)) == files


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_little_memory_makes_small_chunks_of_the_same_records(tmp_path, monkeypatch, name):
    from asyncdata.sources.parsers import Parsers

    sizes, record = [], Parsers.record
    monkeypatch.setattr(Parsers, "record", lambda *args: (sizes.append(len(args[2])), record(*args)))
    pipeline = ad.read(write(tmp_path / name))
    with ad.Loader(pipeline, memory="512KiB") as loader:
        assert list(islice(loader, 5000)) == ROWS[:5000]
        state = loader.state_dict()
    assert max(sizes) * 200 < 64 << 10
    for memory in "512KiB", "1GiB":
        with ad.Loader(pipeline, memory=memory) as loader:
            loader.load_state_dict(state)
            assert list(loader) == ROWS[5000:]


def test_what_a_skip_loses_to_a_corrupt_stream_does_not_depend_on_memory(tmp_path):
    import zlib

    packer = zlib.compressobj(1, wbits=31)
    sound = packer.compress(LINES) + packer.flush(zlib.Z_FULL_FLUSH)
    (tmp_path / "a.gz").write_bytes(sound + b"\xff" * 100)
    pipeline = ad.read(tmp_path, Gzipped(Jsonl()), on_error=ad.Skip())
    little, much = (list(ad.Loader(pipeline, memory=memory)) for memory in ("256KiB", "1GiB"))
    assert little == much
    assert 0 < len(much) < len(ROWS)


def test_a_parquet_file_that_changes_between_its_pages_is_not_skipped_as_damage(tmp_path):
    path = write(tmp_path / "a.parquet")
    with ad.Loader(ad.read(path, on_error=ad.Skip()) | ad.batch(10), memory="512KiB", prefetch=0) as loader:
        batches = iter(loader)
        next(batches)
        path.write_bytes(b"other")
        with pytest.raises(ad.StorageError):
            list(batches)


def test_an_order_that_cannot_fit_says_so_before_its_first_item(tmp_path):
    import lzma

    content = lzma.compress(random.Random(0).randbytes(600_000).hex("\n", 50).encode(), preset=0)
    for n in range(32):
        (tmp_path / f"{n}.txt.xz").write_bytes(content)
    pipeline = ad.read(tmp_path, interleave=32)
    with (
        ad.Loader(pipeline, memory="16MiB") as loader,
        pytest.warns(UserWarning, match=r"MiB more.*xz decoder.*Multiply Loader\(memory=\) by \d+") as said,
    ):
        next(iter(loader))
    assert [each.category for each in said if each.category is not ResourceWarning] == [UserWarning]
    with ad.Loader(pipeline, memory="512MiB") as loader, warnings.catch_warnings(action="error"):
        next(iter(loader))
