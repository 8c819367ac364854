"""Zip archives whose members could be dropped or halved."""

import io
import zipfile

from format_harness import Memory, clean, drain, read

import asyncdata as ad


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, b"x")
    return file.getvalue()


def test_scattered_members_are_refused_in_every_range():
    data = zipped("0.jpg", "1.jpg", "0.cls", "1.cls")
    for start in 0, 70:
        outcome = drain(ad.Zip().between(Memory(data), start, len(data)))
        assert (outcome.items, "not neighbours" in outcome.error) == ([], True)
    assert len(clean(read(ad.Zip(strict=False), data))) == 4


def test_a_file_without_an_extension_is_reported_in_its_place():
    data = zipped("IM0001", "README", "a.txt", "IM0002", "b.txt", "IM0003")
    spoilt = [(before, message.split("'")[1]) for before, message in read(ad.Zip(), data).spoilt]
    assert spoilt == [(0, "IM0001"), (1, "IM0002"), (2, "IM0003")]
    assert len(clean(read(ad.Zip(strict=False), data))) == 2
