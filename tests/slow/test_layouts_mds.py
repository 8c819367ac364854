"""MDS against Mosaic's own writer and reader. The nox session `mds` runs it."""

from decimal import Decimal

import numpy as np
import PIL.Image
import pytest

import asyncdata as ad
from benchmarks.mds import import_mosaic

streaming = import_mosaic()

SCALARS = [f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)]
SCALARS.remove("float8")


def values(n):
    """By encoding."""
    rng = np.random.default_rng(n)
    photo = PIL.Image.fromarray(rng.integers(256, size=(5 + n % 3, 9, 3), dtype="u1"))
    other = photo.convert(["1", "L", "LA", "RGB", "RGBA", "CMYK", "I", "F"][n % 8])
    jpeg = streaming.base.format.mds.encodings.mds_encode("jpeg", photo)
    return {
        **dict.fromkeys(SCALARS, n),
        "bytes": rng.bytes(n),
        "str": "é\0" * n,
        "int": -n,
        "json": {"a": [n, None, 2**70]},
        "str_int": 10**n,
        "str_float": n / 7,
        "str_decimal": Decimal(n) / 7,
        "ndarray": rng.integers(99, size=(1 + n % 2, 1 + 11 * n)).astype(SCALARS[n % len(SCALARS)]),
        "ndarray:uint8": np.full(70_000 if n == 3 else 1 + n, n, "u1"),
        "ndarray:float32:2,3": rng.random((2, 3), np.float32),
        "jpeg": photo,
        "png": photo,
        "pil": other,
        "list[pil]": [other, photo],
        "list[jpeg]": [photo] * (n % 3),
        "list[png]": [photo] * (n % 2),
        **dict.fromkeys(["jpeg_array", "jpegarray"], [jpeg] * (1 + n % 2)),
    }


def write(folder, numbers, **options):
    columns = {encoding: encoding for encoding in values(0)}
    with streaming.MDSWriter(out=str(folder), columns=columns, size_limit=100_000, **options) as writer:
        for n in numbers:
            writer.write(values(n))


def assert_same(ours, theirs):
    if isinstance(theirs, PIL.Image.Image):
        pixels, expected = ad.Image(mode="raw")(ours["bytes"]), np.atleast_3d(theirs)
        assert pixels.shape == expected.shape
        assert np.allclose(pixels, expected, rtol=0, atol=2 * (theirs.format == "JPEG"))
        return
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    else:
        assert ours == theirs


def test_every_encoding_is_compared():
    known = streaming.base.format.mds.encodings.get_mds_encodings()
    assert known - set(values(0)) == {"pkl"}


@pytest.mark.parametrize("compression", [None, "zstd", "zstd:16", "gz", "bz2:3", "br:4", "snappy"])
def test_samples_are_those_of_mosaics_reader(tmp_path, compression):
    write(remote := tmp_path / "remote", range(60), compression=compression, hashes=["sha1"])
    data = streaming.StreamingDataset(
        remote=str(remote), local=str(cache := tmp_path / "cache"), batch_size=1
    )
    theirs = [data[n] for n in range(60)]
    assert data.num_shards > 2
    for ours in (
        ad.dataset(remote),
        ad.read(remote / "shard.*"),
        ad.Records(cache, index=tmp_path / "index"),
    ):
        assert_same(list(ours), theirs)
    assert_same(sorted(ad.dataset(remote, shuffle=True, block_size=9000), key=lambda s: -s["int"]), theirs)


@pytest.mark.parametrize("name", ["xxh32", "xxh64", "xxh128", "xxh3_64", "xxh3_128", "sha3_256"])
def test_mosaics_hashes_are_checked(tmp_path, name):
    with import_mosaic().MDSWriter(out=str(tmp_path), columns={"text": "str"}, hashes=[name]) as writer:
        writer.write({"text": "right"})
    assert list(ad.dataset(tmp_path)) == [{"text": "right"}]
    shard = tmp_path / "shard.00000.mds"
    shard.write_bytes(shard.read_bytes().replace(b"right", b"wrong"))
    with pytest.raises(ad.FormatError, match=name):
        list(ad.dataset(tmp_path))


def test_merged_indexes_and_splits(tmp_path):
    for part in range(3):
        write(tmp_path / f"train/{part}", range(9 * part, 9 * part + 9), compression="zstd" if part else None)
    streaming.base.util.merge_index(
        [str(tmp_path / f"train/{part}/index.json") for part in (2, 0, 1)], str(tmp_path / "train")
    )
    write(tmp_path / "val", [40])
    data = streaming.StreamingDataset(local=str(tmp_path), split="train", batch_size=1, keep_zip=True)
    before = list(ad.dataset(tmp_path, split="train"))
    assert_same(before, theirs := [data[n] for n in range(27)])
    assert_same(list(ad.dataset(tmp_path, split="train")), theirs)  # Now it has both copies.
    with pytest.raises(ad.FormatError, match="one of 'train', 'val'"):
        list(ad.dataset(tmp_path))


def test_pickles_are_refused(tmp_path):
    with streaming.MDSWriter(out=str(tmp_path), columns={"thing": "pkl"}) as writer:
        writer.write({"thing": {1}})
    with pytest.raises(ad.FormatError, match=r"'thing'.*pickle"):
        list(ad.dataset(tmp_path))
