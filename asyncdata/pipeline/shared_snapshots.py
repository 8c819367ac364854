"""How the copies of one object on a machine agree on the version of a table."""

import json
import os
import secrets
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from asyncdata.pipeline.chunks import Json


class SharedSnapshots:
    """Workers may be forked or given a pickle before the first use, so they meet in a temporary file."""

    def __init__(self) -> None:
        self._name = f"asyncdata-version-{secrets.token_hex(16)}"
        weakref.finalize(self, _remove, self._name, os.getpid())

    def get(self, key: str | int) -> Json:
        """The one that holds: the last to overrule, or else the first."""
        try:
            *lines, _ = Path(tempfile.gettempdir(), self._name).read_text().split("\n")
        except OSError:
            return None
        holding = None
        for its_key, snapshot, overrules in map(json.loads, lines):
            if its_key == key and (overrules or not holding):
                holding = snapshot
        return holding

    def propose(self, key: str | int, snapshot: Json, overrules: bool = False) -> Json:
        """Gives the one that holds."""
        if (holding := self.get(key)) and (holding == snapshot or not overrules):
            return holding
        with Path(tempfile.gettempdir(), self._name).open("a") as file:
            file.write(json.dumps([key, snapshot, overrules]) + "\n")
        return self.get(key) or snapshot


def _remove(name: str, pid: int) -> None:
    if pid == os.getpid():
        with suppress(OSError):
            Path(tempfile.gettempdir(), name).unlink()
