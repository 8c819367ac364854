"""Indexes that `Records` once made are still found by their names, and spare the scan.

Never change `saved_indexes/`, nor the store here, whose URLs and versions decide those names.
"""

import shutil
from pathlib import Path

import fsspec
import pytest

import asyncdata as ad
from asyncdata.sources.indexing import Indexer

SAVED = Path(__file__).parent / "saved_indexes" / "records-1"
FILES = Path(__file__).parents[1] / "loader/saved_states/files"
ENDINGS = ["tar", "jsonl", "csv"]


class Unchanging(fsspec.AbstractFileSystem):
    protocol = "unchanging"

    def info(self, path, **options):
        return {"name": path, "type": "file", "size": len(self.cat_file(path)), "etag": "1"}

    def cat_file(self, path, start=None, end=None, **options):
        return (FILES / path.rpartition("/")[2]).read_bytes()[start:end]


def urls(ending, numbers=(0, 1, 2)):
    fsspec.register_implementation("unchanging", Unchanging, clobber=True)
    return [f"unchanging://bucket/{number}.{ending}" for number in numbers]


@pytest.mark.parametrize("numbers", [(0, 1, 2), (2, 0)], ids=["the saved listing", "another listing"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_saved_indexes_spare_the_scan(ending, numbers, tmp_path, monkeypatch):
    def scan(*arguments):
        raise RuntimeError("scanned")

    monkeypatch.setattr(Indexer, "_scan", scan)
    with pytest.raises(RuntimeError, match="scanned"):
        len(ad.Records(urls(ending, numbers), index=tmp_path / "empty"))

    folder = shutil.copytree(SAVED, tmp_path / "saved")
    assert list(ad.Records(urls(ending, numbers), index=folder)) == list(ad.read(urls(ending, numbers)))
    # Another listing needs its own numbering of the files, and no more.
    assert len(list(folder.iterdir())) - len(list(SAVED.iterdir())) == (numbers != (0, 1, 2))
