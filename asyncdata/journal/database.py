"""The journal's SQLite file. Everything here blocks, and any number of processes may have the file open."""

import json
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple, Self

from asyncdata.errors import Fatal

FILE = "journal.sqlite"
VERSION = 1

_APPLICATION = int.from_bytes(b"adjn")
_BUSY_SECONDS = 60.0
_ROWS_AT_ONCE = 128
"""Old builds of SQLite take 999 values in a statement."""
_DROPPED_AT_ONCE = 10_000
_SCOPES_KEPT = 1024

_TABLE = """CREATE TABLE entries (
    scope TEXT NOT NULL, place INTEGER NOT NULL, input BLOB NOT NULL,
    status INTEGER NOT NULL, value BLOB NOT NULL, checksum INTEGER NOT NULL,
    PRIMARY KEY (scope, place, input)
)"""
_NAMES = "CREATE TABLE names (name TEXT PRIMARY KEY, stage TEXT NOT NULL)"


class Scope(NamedTuple):
    """One pass of one stage over its input, in all lanes."""

    stage: str
    """The stage's names, between spaces. Entries are stored under the first name that it ever had."""
    seed: int
    epoch: int
    rounds: tuple[int, ...]
    lanes: int

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> Self:
        stage, seed, epoch, rounds, lanes = json.loads(text)
        return cls(stage, seed, epoch, tuple(rounds), lanes)


class Key(NamedTuple):
    scope: str
    place: int
    """The count of the stage's earlier inputs in the lane, times the lanes, plus the lane."""
    input: bytes


class Status(IntEnum):
    ANSWERED = 0
    FAILED = 1
    """Nothing depends on that yet, so a resume calls again."""
    SKIPPED = 2


class Entry(NamedTuple):
    status: int
    value: bytes
    """The result, or the name of the exception's class."""


class Database:
    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, FILE)
        self._stored: dict[str, str] = {}
        with self.reporting():
            os.makedirs(folder, exist_ok=True)
            self._db = sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Round the use of the other methods."""
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise Fatal(f"The journal {self.path} cannot be used: {error}.") from error
        except (sqlite3.Error, ValueError, TypeError) as error:
            raise damaged(self.path, error) from error

    def stage_named(self, names: Sequence[str]) -> str | None:
        """What the entries of the stage with the first known of these names are stored under."""
        for name in names:
            for [stage] in self._db.execute("SELECT stage FROM names WHERE name = ?", [name]).fetchall():
                return str(stage)
        return None

    def _as_stored(self, text: str) -> str:
        """A scope with its stage's stored name. From now on each of its names leads there."""
        if text not in self._stored:
            scope = Scope.parse(text)
            names = scope.stage.split()
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                stage = self.stage_named(names) or names[0]
                self._db.executemany("REPLACE INTO names VALUES (?, ?)", [(name, stage) for name in names])
            if len(self._stored) >= _SCOPES_KEPT:
                self._stored.clear()
            self._stored[text] = scope._replace(stage=stage).text()
        return self._stored[text]

    def last_place(self, scope: str) -> int:
        scope = self._as_stored(scope)
        [[place]] = self._db.execute("SELECT max(place) FROM entries WHERE scope = ?", [scope])
        return -1 if place is None else int(place)

    def get(self, key: Key) -> Entry | None:
        query = "SELECT status, value, checksum FROM entries WHERE scope = ? AND place = ? AND input = ?"
        for status, value, checksum in self._db.execute(
            query, [self._as_stored(key.scope), *key[1:]]
        ).fetchall():
            if checksum != _checksum(key, value):
                raise damaged(self.path, "an entry's checksum does not match")
            return Entry(Status(status), value)
        return None

    def put(self, rows: Sequence[tuple[Key, Entry]]) -> list[Entry | None]:
        """Commit entries. An earlier answer stays, and is returned, so that all who ask go on with the same.

        Many go into one statement, since each statement must wait for the GIL several times.
        """
        earlier: list[Entry | None] = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            written = self._db.execute(
                f"INSERT INTO entries VALUES {','.join(['(?,?,?,?,?,?)'] * len(some))} "
                "ON CONFLICT (scope, place, input) DO UPDATE "
                "SET status = excluded.status, value = excluded.value, checksum = excluded.checksum "
                f"WHERE status != {Status.ANSWERED} AND excluded.status = {Status.ANSWERED}",
                [
                    part
                    for key, (status, value) in some
                    for part in (self._as_stored(key.scope), *key[1:], +status, value, _checksum(key, value))
                ],
            ).rowcount
            for key, entry in some:
                found = entry if written == len(some) else self.get(key)
                earlier.append(
                    found if found and found != entry and found.status == Status.ANSWERED else None
                )
        return earlier

    def skip(self, places: Sequence[tuple[str, int]]) -> None:
        """Make final the failures at these places of these scopes."""
        self._db.executemany(
            f"UPDATE entries SET status = {Status.SKIPPED} "
            f"WHERE scope = ? AND place = ? AND status = {Status.FAILED}",
            [(self._as_stored(scope), place) for scope, place in places],
        )

    def scopes(self) -> list[Scope]:
        return [Scope.parse(text) for [text] in self._db.execute("SELECT DISTINCT scope FROM entries")]

    def drop(self, scope: Scope, before: float) -> int:
        """Delete the entries before a place, in portions, so that a running loader can write in between."""
        some = "SELECT rowid FROM entries WHERE scope = ? AND place < ? LIMIT ?"
        query = f"DELETE FROM entries WHERE rowid IN ({some})"
        total = 0
        while count := self._db.execute(query, [scope.text(), before, _DROPPED_AT_ONCE]).rowcount:
            total += count
        return total

    def _prepare(self) -> None:
        db = self._db
        if self._is_new():
            db.execute("PRAGMA auto_vacuum = FULL")
            db.execute("BEGIN IMMEDIATE")
            if self._is_new():  # Another process may have come first.
                db.execute(_TABLE)
                db.execute(_NAMES)
                db.execute(f"PRAGMA application_id = {_APPLICATION}")
                db.execute(f"PRAGMA user_version = {VERSION}")
            db.execute("COMMIT")
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL").fetchall()
                break
            except sqlite3.OperationalError as error:  # This change does not wait for other processes.
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        db.execute(
            "PRAGMA synchronous = NORMAL"
        )  # A commit outlasts its process without a wait for the disk.

    def _is_new(self) -> bool:
        [[application, version, tables]] = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if not (application or version or tables):
            return True
        if application != _APPLICATION:
            raise Fatal(f"{self.path} is another program's database. Give journal= a folder of its own.")
        if version != VERSION:
            raise Fatal(
                f"The journal {self.path} has format version {version}, and this release reads version "
                f"{VERSION}. Upgrade asyncdata."
            )
        return False


def damaged(path: str, reason: object) -> Fatal:
    return Fatal(f"The journal {path} is damaged: {reason}. Delete its folder to make the calls again.")


def _checksum(key: Key, value: bytes) -> int:
    """SQLite does not notice a changed byte within a value."""
    return zlib.crc32(value, zlib.crc32(b"%d%b" % (key.place, key.input)))
