"""One run of one contestant, in a process of its own."""

import gc
import importlib
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks.compare.corpus import Corpus
from benchmarks.compare.workloads import WORKLOADS, loader
from benchmarks.server import SPAWN

OURS = "asyncdata"

_PATIENCE = 120


class Run(NamedTuple):
    samples: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


class Trial(NamedTuple):
    """A run ends after the workload's samples, or with the first batch after `seconds`."""

    corpus: Corpus
    workload: str
    engine: str
    seconds: float

    def run(self, contestant: str) -> Run:
        receiver, sender = SPAWN.Pipe(duplex=False)
        process = SPAWN.Process(target=_measure, args=(self, contestant, sender))
        process.start()
        sender.close()
        try:
            with suppress(EOFError):
                if receiver.poll(self.seconds + _PATIENCE):
                    return receiver.recv()
            raise SystemExit(f"{self.workload}: {contestant} gave no result.")
        finally:
            with suppress(ProcessLookupError):  # Its workers must not take the cores from the next run.
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def _measure(trial: Trial, contestant: str, result: Connection) -> None:
    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)  # torch's workers start fastest so.
    importlib.import_module("torch")  # Any training script has done so.
    workload = WORKLOADS[trial.workload]
    if contestant == OURS:
        batches = loader(trial.workload, trial.corpus, trial.engine)
    else:
        batches = (workload.peers | workload.limits)[contestant](trial.corpus)
    if contestant in workload.limits:
        gc.disable()
    wanted, samples, began = trial.corpus.scaled(workload.samples), 0, time.perf_counter()
    for batch in batches:
        samples += len(batch)
        seconds = time.perf_counter() - began
        if samples >= wanted or seconds >= trial.seconds:
            result.send(Run(samples, seconds))
            time.sleep(_PATIENCE)  # The parent ends this process, so that no contestant has to wind down.
            return
    raise RuntimeError(f"{contestant} ended after {samples:,} of {wanted:,} samples.")
