"""What the tests of interrupted writes share."""

import contextlib

import pytest

import asyncdata as ad
from asyncdata.writing import destinations, s3


class Killed(BaseException):
    pass


def rows(count, tag="new"):
    return [{"n": n, "tag": tag} for n in range(count)]


def read(url, **options):
    return sorted(ad.read(url, **options), key=lambda row: row["n"])


def seen(url, **options):
    """The rows, "unfinished", or None where there are no files."""
    try:
        return read(url, **options)
    except ad.StorageError as error:
        if "unfinished" in str(error):
            return "unfinished"
        assert "no such file" in str(error) or "No file matches" in str(error)
        return None


def failing_at(count):
    def check(row):
        if row["n"] == count:
            raise KeyError("the model broke")
        return row

    return check


@contextlib.contextmanager
def before_each_change(hook):
    """Call `hook` before each call that changes a disk or S3. Those that only look change nothing."""

    def hooked(method):
        return lambda *arguments, **more: (hook(), method(*arguments, **more))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("_put", "move", "remove", "drop"):
            patch.setattr(
                destinations.LocalDestination, name, hooked(getattr(destinations.LocalDestination, name))
            )
        for name in ("_put", "move", "remove"):  # `move` calls `remove`, so a copy's two steps count apart.
            patch.setattr(s3.S3Destination, name, hooked(getattr(s3.S3Destination, name)))
        yield


def killed(changes, job):
    """Run `job`, which can change nothing after so many changes. False means that it got to its end."""
    left = iter(range(changes))

    def hook():
        if next(left, None) is None:
            raise Killed

    try:
        with before_each_change(hook):
            job()
    except Killed:
        return True
    return False
