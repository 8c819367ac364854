"""Scripts to run as `__main__`, and waiting for processes."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil

PRELUDE = "import gc, os, sys, time, threading\nimport numpy as np, psutil\nimport asyncdata as ad\n"


@contextlib.contextmanager
def started(script, *arguments):
    """A script in a process group of its own, which is gone afterwards."""
    command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(script, *arguments):
    """Run a script that must succeed in silence."""
    with started(script, *arguments) as process:
        errors = process.communicate(timeout=100)[1]
        assert not (errors or process.returncode), errors


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
