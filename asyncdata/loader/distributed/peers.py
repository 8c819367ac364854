"""Talking to the other ranks through their process group's key-value store, never by a collective call.

A run opens with a handshake, and goes on in numbered exchanges. In each, every rank adds a line to one key
and casts a vote, and the last to vote publishes the tally. Methods that are not async block, but only for
some seconds.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from asyncdata.errors import Error
from asyncdata.loader.distributed.store import StoreConnections, StoreError, store_errors
from asyncdata.pipeline.chunks import Json
from asyncdata.runtime.threads import Threads

_LOOKS_A_SECOND = 8192
"""The most that all ranks together take at a handshake that lasts."""
_LEAVE_SECONDS, _LOOK_SECONDS, _STATE_SECONDS = 3.0, 2.0, 30.0
_ABSENT = b","
_MOST_COPIED_LINES = 1 << 14
"""The store sends so many in each exchange, to ranks that can then save the job's state without it."""

Lines: TypeAlias = Callable[[], dict[int, Json]]
"""Gives what each rank has said in an exchange."""
Tally: TypeAlias = Callable[[list[Json]], Json]
"""Makes the verdict, which is not text, of all ranks' votes."""


class Peers:
    """One run's channel. Ranks must make theirs in the same order, as they must call collectives."""

    def __init__(self, group: Any) -> None:
        self.rank: int = group.rank()
        self._size: int = group.size()
        self._connections = StoreConnections.of(group)
        self.timeout: float = self._connections.origin.timeout.total_seconds()
        self._run_key = f"asyncdata/{next(self._connections.runs)}"
        self._store: Any = None
        self._name: str | None = None
        self._oldest = 0  # The lines of earlier exchanges have been deleted.
        self._pid = os.getpid()
        self._turn = 0  # The exchange that has not been settled. 0 is the handshake.
        self._busy = threading.Lock()
        self._quitting = threading.RLock()  # A garbage collection may quit within a quit.
        self._reason: str | None = None
        self._waiting_since: float | None = None
        self._quit = self._left = False

    async def shake_hands(
        self, threads: Threads, line: Json, compare_terms: Callable[[dict[int, Json]], Json]
    ) -> Json:
        """Return what `compare_terms`, on rank 0, makes of its own line and those that differ from it."""
        self._waiting_since = time.monotonic()
        longest = max(0.1, self._size / _LOOKS_A_SECOND) if self.rank else 0.1
        pause = longest / 200
        try:
            while not (verdict := await threads.run(self._poll_handshake, line, compare_terms)):
                await asyncio.sleep(pause := min(1.5 * pause, longest))
        finally:
            self._waiting_since = None
        return verdict[0]

    @property
    def turn(self) -> int:
        """The number of the next exchange."""
        return self._turn

    async def exchange(
        self, threads: Threads, line: Json, vote: Json, tally: Tally, oldest: int
    ) -> tuple[Lines, Json]:
        """Return the lines and the tally. Lines before exchange `oldest` go: all ranks must say the same."""
        self._waiting_since, turn = time.monotonic(), self._turn
        try:
            verdict, text = await threads.run(self._vote, turn, line, vote, tally, oldest)
        finally:
            self._waiting_since = None
        if isinstance(verdict, str):
            raise Error(verdict)
        self._turn, self._oldest = turn + 1, oldest
        return partial(_parsed, text) if text else partial(self._lines_within, _STATE_SECONDS, turn), verdict

    @property
    def waited(self) -> float:
        """For how many seconds this rank has been waiting for the others."""
        return 0.0 if (since := self._waiting_since) is None else time.monotonic() - since

    def missing(self) -> list[int]:
        """The ranks that this one is waiting for, as far as the store tells."""
        if not (self.waited and self._store):
            return []
        if not self._name:
            return [0]
        heard = self._lines_within(_LOOK_SECONDS, self._turn).keys()
        silent = set(range(self._size)) - heard - {self.rank}
        return sorted(silent) or ([0] if self.rank and not self._turn else [])  # Rank 0 ends a handshake.

    def quit(self, reason: str | None = None) -> None:
        """Take no further part, and let nobody wait for this rank."""
        if self._pid != os.getpid():  # A forked child shares its parent's connections.
            return
        with self._quitting:
            if not self._quit:
                gone = f"Rank {self.rank} has left its loop or closed its loader, while this rank goes on."
                self._reason, self._quit = reason or gone, True
                if self._name:
                    self._attempt(self._publish_reason)

    def finish(self) -> None:
        """All ranks know that there will be no more exchanges."""
        self._quit = True

    def leave(self) -> None:
        """Give up the right to ask for lines. The last rank to leave removes the keys."""
        self.quit()
        if not self._left:
            self._attempt(self._leave)

    def close(self) -> None:
        """Leave. Rank 0, whose process may hold the store, gives the others a moment to leave too."""
        self.leave()
        if self._turn and not self.rank:
            self._attempt(self._outstay, more=_LOOK_SECONDS)

    @property
    def _copies_lines(self) -> bool:
        """Such ranks are spread over the hosts from the last on, as the store usually lies with the first."""
        stride = -(-self._size // max(2, _MOST_COPIED_LINES // self._size))
        return (self._size - 1 - self.rank) % stride == 0

    def _attempt(self, call: Callable[[], None], more: float = 0) -> None:
        with contextlib.suppress(StoreError):  # Without the store, the others fail by themselves.
            self._connections.within(_LEAVE_SECONDS + more, call)

    def _leave(self) -> None:
        with self._busy:
            first, self._left = not self._left, True
            if first and self._name and self._store.add(self._key("left", 0), 1) == self._size:
                keys = [self._key("lines", turn) for turn in range(self._oldest, self._turn + 3)]
                keys += [self._key("verdict", turn) for turn in range(max(0, self._turn - 2), self._turn + 3)]
                keys += [self._key(kind, turn) for kind in ("count", "votes") for turn in (0, 1)]
                _delete(self._store, [*keys, self._key("left", 0), self._run_key])

    def _outstay(self) -> None:
        deadline = time.monotonic() + _LEAVE_SECONDS
        while self._store.check([self._run_key]) and time.monotonic() < deadline:
            time.sleep(0.005)

    def _lines(self, turn: int) -> dict[int, Json]:
        return _parsed(_read(self._store, self._key("lines", turn)))

    def _lines_within(self, seconds: float, turn: int) -> dict[int, Json]:
        return self._connections.within(seconds, partial(self._lines, turn))

    def _poll_handshake(self, line: Json, compare_terms: Callable[[dict[int, Json]], Json]) -> list[Json]:
        """One look at the handshake, which gives the verdict in a list once there is one.

        A store outlives an elastic restart. So rank 0 names each run at random, and the others trust only a
        verdict that they did not find already there. Rank 0 adds a digest of its line, which spares the
        others sending the same.
        """
        with self._busy, store_errors():
            if self._quit:
                return []
            if not self._store:
                self._store = self._connections.shared()
                if not self.rank:
                    self._store.set(self._run_key, json.dumps([secrets.token_hex(8), _digest(line)]))
            if (text := _read(self._store, self._run_key)) == _ABSENT:
                return []
            name, digest, *verdict = json.loads(text)
            if name != self._name:
                if verdict:
                    return []
                self._name = name
                self._publish(self._store, 0, None if self.rank and digest == _digest(line) else line)
            if not self.rank and self._store.add(self._key("count", 0), 0) == self._size:
                verdict = [compare_terms({rank: said for rank, said in self._lines(0).items() if said})]
                self._store.set(self._run_key, json.dumps([name, digest, *verdict]))
            self._turn = 1 if verdict else 0
            if self._quit:  # It came during this look, perhaps before there was a name to tell it under.
                self._publish_reason()
            return list(verdict)

    def _vote(
        self, turn: int, line: Json, vote: Json, tally: Tally, oldest: int
    ) -> tuple[Json, bytes | None]:
        """The verdict, and the lines if this rank copies them."""
        with self._busy, store_errors(), self._connections.own() as store:
            if self._quit:
                return "The loader was closed.", None
            key, copied = self._key("verdict", turn), [self._key("lines", turn)] * self._copies_lines
            store.append(votes := self._key("votes", 1), _entry(vote))
            if self._publish(store, turn, line) < self._size:
                self._connections.wait(store, key)
                text, *lines = store.multi_get([key, *copied])
            else:
                verdict = tally(_entries(_read(store, votes)))
                store.set(self._key("count", 1), "0")  # Unlike a deletion, this waits for no answer.
                store.set(votes, "")
                text, lines = _settle(store, key, verdict), [_read(store, each) for each in copied]
                stale = [self._key("lines", old) for old in range(self._oldest, oldest)]
                _delete(store, [self._key("verdict", turn - 1), *stale])
            return json.loads(text), lines[0] if lines else None

    def _publish(self, store: Any, turn: int, line: Json) -> int:
        """Return how many ranks have done so."""
        store.append(self._key("lines", turn), _entry([self.rank, line]))
        return int(store.add(self._key("count", min(turn, 1)), 1))

    def _publish_reason(self) -> None:
        """Leave the reason for quitting wherever another rank may wait."""
        if not self._name:
            return
        turn = self._turn
        with contextlib.suppress(RuntimeError):
            if not (turn or self.rank):
                self._store.set(self._run_key, json.dumps([self._name, None, self._reason]))
            for late in (turn, turn + 1):  # The first may have been settled meanwhile.
                _settle(self._store, self._key("verdict", late), self._reason)

    def _key(self, kind: str, turn: int) -> str:
        return f"{self._run_key}/{self._name}/{kind}/{turn}"


def _settle(store: Any, key: str, verdict: Json) -> bytes:
    """Publish a verdict unless there is one, and return the one that holds."""
    text: bytes = store.compare_set(key, "", json.dumps(verdict))
    store.set(key, text)  # A TCPStore without libuv wakes those who wait only for this.
    return text


def _delete(store: Any, keys: Iterable[str]) -> None:
    for key in keys:
        store.delete_key(key)


def _read(store: Any, key: str) -> bytes:
    """Unlike `get`, this takes one round trip, and does not wait for an absent key. It changes nothing."""
    text: bytes = store.compare_set(key, _ABSENT.decode(), _ABSENT.decode())
    return text


def _digest(line: Json) -> str:
    return hashlib.blake2b(json.dumps(line).encode(), digest_size=16).hexdigest()


def _entry(value: Json) -> str:
    return json.dumps(value, separators=(",", ":")) + ","


def _entries(text: bytes) -> list[Json]:
    return list(json.loads(b"[" + text[:-1] + b"]"))


def _parsed(text: bytes) -> dict[int, Json]:
    return dict(_entries(text))
