"""A thread that takes states while the loop runs."""

import sys
import threading
import time
from contextlib import contextmanager


@contextmanager
def onlooker(loader, progress, report, pause):
    """It calls `report(before, state, after)`, with what `progress()` was around each `state_dict()`."""
    done, errors, interval = threading.Event(), [], sys.getswitchinterval()

    def look():
        try:
            while not done.is_set():
                report(progress(), loader.state_dict(), progress())
                time.sleep(pause)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=look, daemon=True)
    sys.setswitchinterval(1e-5)  # So that the loop moves on in the middle of a call.
    try:
        thread.start()
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
        sys.setswitchinterval(interval)
    if errors:
        raise AssertionError("state_dict() has failed in another thread.") from errors[0]
