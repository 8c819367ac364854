"""Records on files and indexes that are not what they were."""

import io
import os
import pickle
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pytest

import asyncdata as ad


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def write_tar(path, names):
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(b"x"))
    return str(path)


def test_a_wrong_border_gives_no_halves(tmp_path):
    names = [f"{n:02}.{kind}" for n in range(20) for kind in "ab"]
    names[6:8] = "02.c", "02.d"
    records = ad.Records(write_tar(tmp_path / "a.tar", names))
    (tmp_path / "a.tar.idx").write_bytes(struct.pack("<21Q", *range(0, 21 * 2048, 2048)))
    for index in 2, 3:
        with pytest.raises(ad.FormatError, match="does not match its index"):
            records[index]


def test_a_dali_index_that_lacks_a_sample_is_not_used(tmp_path):
    url = write_tar(tmp_path / "a.tar", [f"{n:02}.a" for n in range(40)])
    lines = [f"a {n * 1024 + 512} 1 {n:02}.a" for n in range(40) if n != 5]
    (tmp_path / "a.idx").write_text("\n".join(["v1.2 39", *lines]))
    assert len(ad.Records(url)) == 40


def test_a_state_survives_a_move_but_not_a_rewrite(tmp_path):
    def loader(url):
        return ad.Loader(ad.items(ad.Records(url), shuffle=True) | ad.batch(10))

    url = write_tar(tmp_path / "a.tar", [f"{n:02}.a" for n in range(40)])
    with loader(url) as first:
        next(iter(first))
        state = first.state_dict()
    (tmp_path / "moved").mkdir()
    with loader(shutil.copy(url, tmp_path / "moved")) as moved:
        moved.load_state_dict(state)
        assert sum(map(len, moved)) == 30
    write_tar(url, [f"{n:02}.a" for n in [*range(8), *range(39, 7, -1)]])
    with pytest.raises(ad.StateError), loader(url) as rewritten:
        rewritten.load_state_dict(state)
        next(iter(rewritten))


@pytest.mark.parametrize("name", ["a.txt", "a.jpg"])
def test_a_copy_refuses_another_version(tmp_path, name):
    (path := tmp_path / name).write_text("one\n")
    records = ad.Records(path)
    assert len(records) == 1
    os.utime(path, (1, 1))
    with pytest.raises(ad.StorageError, match="have changed"):
        len(pickle.loads(pickle.dumps(records)))


def test_a_replacement_with_the_same_time_raises_but_chmod_does_not(tmp_path):
    (path := tmp_path / "a.txt").write_text("aaa\nbbb\nccc\n")
    records, then = ad.Records(path), path.stat()
    expected = records[1]
    path.chmod(0o600)
    assert records[1] == expected
    (new := tmp_path / "new").write_text("x\nyyyyyyy\nz\n")
    os.utime(new, ns=(then.st_atime_ns, then.st_mtime_ns))
    new.replace(path)
    with pytest.raises(ad.StorageError, match="replaced"):
        records[1]


@pytest.mark.parametrize("folder", ["indexes", "."])
def test_indexes_may_lie_among_the_data(tmp_path, folder):
    (tmp_path / "a.txt").write_text("a\nb\n")
    assert [len(ad.Records(tmp_path, index=tmp_path / folder)) for _ in range(2)] == [2, 2]


def test_a_row_is_placed_at_its_start(tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros((3, 2), "<i4"))
    assert ad.Records(path).origin(1)[1] == 128 + 8


def test_an_element_and_a_zip_sample_are_placed_at_their_starts(tmp_path):
    (path := tmp_path / "a.json").write_text('[{"a":1},{"a":2}]')
    assert [ad.Records(path).origin(index)[1] for index in range(2)] == [1, 9]
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for name in "0.a", "0.b", "1.a", "1.b":
            archive.writestr(name, "x")
    assert [ad.Records(path).origin(index)[1] for index in range(2)] == [0, 2]
