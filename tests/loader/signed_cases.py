"""Pipelines over URLs with secrets. Run with an earlier release, it records their states."""

import json
import sys

import fsspec

import asyncdata as ad

ROOT = "signed://me:hunter2@host/"


class Signed(fsspec.AbstractFileSystem):
    """A store whose URLs never change, as a state knows its files by them. Its rows name this file."""

    protocol = "signed"

    def info(self, path, **options):
        return {"name": path, "type": "file", "size": len(self.cat_file(path)), "etag": "1"}

    def cat_file(self, path, start=None, end=None, **options):
        return b"".join(b'{"n": %d}\n' % n for n in range(6))[start:end]

    def ls(self, path, **options):
        return [self.info(f"{path}/{n}.jsonl?sig=hunter2") for n in range(4)]


def cases(**trust):
    fsspec.register_implementation("signed", Signed, clobber=True)
    rows = ad.read(ROOT + "a.jsonl") | ad.map(lambda row: {**row, "path": __file__})
    size = ad.map(lambda blob: len(blob.data))
    return {
        "rows": rows | ad.fetch("path", **trust) | ad.shuffle(3) | ad.map(lambda row: row["n"]),
        "files": ad.files(ROOT + "d/") | ad.fetch() | size,
        "list": ad.items(list(ad.files(ROOT + "d/"))) | ad.fetch() | size,
    }


if __name__ == "__main__":
    saved = {}
    for name, pipeline in cases().items():
        with ad.Loader(pipeline) as loader:
            next(items := iter(loader))
            saved[name] = {"state": loader.state_dict(), "rest": list(items)}
    json.dump(saved, sys.stdout)
