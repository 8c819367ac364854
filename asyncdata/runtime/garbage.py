"""Keeps the import of a large library from setting off a full garbage collection."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def long_lived() -> Iterator[None]:
    """For code whose objects will last, which then do not count towards the next full collection.

    Python begins one when a quarter of its old objects are new, as they are after botocore's import. With
    torch loaded, that stops all threads for 0.2 s. Freezing and unfreezing moves the survivors of a young
    collection among the old ones uncounted. It changes no setting, and they are still collected in the end.
    """
    caller = os.getpid(), threading.get_ident()

    def promote(phase: str, _: Any) -> None:
        # What the program itself has frozen must stay so.
        if phase == "stop" and (os.getpid(), threading.get_ident()) == caller and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()

    if gc.get_freeze_count():  # It takes as long as there are frozen objects.
        yield
        return
    gc.callbacks.append(promote)
    try:
        yield
    finally:
        gc.callbacks.remove(promote)
