"""One life of one rank, in a process of its own. It reports each batch and state as a line of JSON."""

import asyncio
import faulthandler
import gc
import json
import logging
import os
import re
import resource
import signal
import sys
import tempfile
import threading
import warnings
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import psutil
import torch.distributed as dist
from chaos_leaks import asyncio_complaints, holdings, left_over
from chaos_model import Shape, with_stage
from chaos_onlooker import onlooker
from chaos_payload import add_payload, strip_payload
from chaos_steps import StepJob, draw_any_job

import asyncdata as ad

HANG = 150
_EXPECTED = {
    "kill worker": "was killed by SIGKILL|has left its loop",
    "kill rank": "has waited|No batch came|has left its loop",
    "Ctrl-C": "has left its loop",
}
"""The only errors that an event may cause."""


class Life(NamedTuple):
    seed: int
    root: str
    options: dict
    shape: Shape
    state: dict | None
    asynchronous: bool
    payload: bool
    """Batches carry an array, which workers send through shared memory."""
    disk_full: bool
    event: str | None
    victim: int
    when: int
    """The victim's batch after which the event strikes."""
    saver: int
    port: int
    folder: Path
    onlooker: bool
    """The saver takes states from another thread too."""
    sought: int | None
    origins: bool


class _Rank:
    def __init__(self, life, rank, pipe):
        self.life, self.rank, self.pipe = life, rank, pipe
        self.struck = life.folder / "struck"
        self.count = 0
        self.cancelled = self.cleanup_cut = self.counted = False
        self.pids, self.looked, self.saying = [], None, threading.RLock()

    def say(self, *message):
        line = json.dumps(message).encode() + b"\n"
        with self.saying:
            while line:
                line = line[os.write(self.pipe.fileno(), line) :]

    def look(self, before, state, after):
        if (before, state) != self.looked:
            self.looked = before, state
            self.say("look", before, after, state)

    def run(self):
        life = self.life
        job = draw_any_job(life.seed, life.root, life.options)
        self.counted = isinstance(job, StepJob) and job.counted
        job = with_stage(job, ad.map(add_payload)) if life.payload else job
        loader = job.loader(
            life.shape,
            uneven=life.shape.uneven,
            timeout=1,
            origins=life.origins,
            **({"seed": -1} if life.state else {}),
        )
        if life.state:
            loader.load_state_dict(life.state)
        while life.sought is not None:
            with suppress(TimeoutError):  # The timeout is meant for a dead rank, and a seek can be repeated.
                loader.seek(life.sought)
                break
        looks = life.onlooker and self.rank == life.saver
        try:
            with onlooker(loader, lambda: self.count, self.look, 0.001) if looks else nullcontext():
                try:
                    signal.signal(signal.SIGINT, signal.default_int_handler)
                    self.say("ready")
                    if life.asynchronous:
                        asyncio.run(self.train_async(loader, job.epochs))
                    else:
                        self.train(loader, job.epochs)
                finally:
                    signal.signal(signal.SIGINT, signal.SIG_IGN)
            self.say("finished")
        except KeyboardInterrupt:
            # asyncio.run turns Ctrl-C into a cancellation. But if it is cleaning up already, it stops that,
            # and complains of the tasks. Nothing may be left over even then.
            self.cleanup_cut = life.asynchronous and not self.cancelled
            self.say("interrupted")
            self.save(loader)
        except ad.Error as error:
            expected = _EXPECTED.get(life.event, "$^") + "|has waited" * self.counted
            if not (self.struck.exists() and re.search(expected, str(error))):
                raise
            self.save(loader)
        finally:
            loader.close()

    def train(self, loader, epochs):
        while loader.epoch < epochs:
            batches = iter(loader)
            while True:
                try:
                    self.step(loader, next(batches))
                except TimeoutError as error:
                    self.timed_out(error)
                except StopIteration:
                    break
            self.save(loader)

    async def train_async(self, loader, epochs):
        while loader.epoch < epochs:
            batches = aiter(loader)
            while True:
                try:
                    self.step(loader, await anext(batches))
                except TimeoutError as error:
                    self.timed_out(error)
                except StopAsyncIteration:
                    break
                except asyncio.CancelledError:
                    self.cancelled = True
                    raise
            self.save(loader)

    def timed_out(self, error):
        """The timeout is short, so as to notice a dead rank soon. Otherwise the iterator is asked again."""
        # Ranks that count exchange nothing, so they miss one that has failed only at the next epoch's start.
        missed = self.counted and "has waited" in str(error)
        if (self.life.event == "kill rank" or missed) and self.struck.exists():
            raise error

    def step(self, loader, batch):
        batch = strip_payload(batch) if self.life.payload else batch
        self.say("batch", loader.epoch, loader.step, None if loader.repeated else repr(batch))
        self.save(loader)
        self.count += 1
        if self.life.event and (self.rank, self.count) == (self.life.victim, self.life.when):
            self.strike(self.life.event)

    def save(self, loader):
        if self.rank == self.life.saver:
            self.say("state", loader.epoch, loader.step, loader.state_dict())

    def strike(self, event):
        self.struck.touch()
        if event == "kill worker":
            for worker in psutil.Process().children()[:1]:
                worker.kill()
        elif event == "kill rank":
            os.kill(os.getpid(), signal.SIGKILL)
        elif event == "kill job":
            self.signal_all(signal.SIGKILL)
        else:  # A moment later, so that it may land anywhere.
            threading.Timer(self.life.seed % 5 / 1000, self.signal_all, [signal.SIGINT]).start()

    def signal_all(self, number):
        for pid in sorted(self.pids, key=lambda pid: pid == os.getpid()):
            with suppress(ProcessLookupError):
                os.killpg(pid, number)


def live(life, rank, pipe):
    gc.freeze()
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.dump_traceback_later(HANG, exit=True)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "asyncdata")
    warnings.simplefilter("error", ResourceWarning)
    os.environ["TMPDIR"] = tempfile.tempdir = str(life.folder / "tmp")
    me = _Rank(life, rank, pipe)

    def complain(report):
        if report.exc_type is not KeyboardInterrupt and not me.cleanup_cut:
            me.say("fault", f"{report.exc_type.__name__} outside the loop: {report.exc_value}")

    sys.unraisablehook = threading.excepthook = complain
    complaints = asyncio_complaints()
    me.pids = pipe.recv()
    before = holdings(True)
    store = dist.TCPStore("127.0.0.1", life.port, timeout=timedelta(seconds=HANG))
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=len(me.pids), timeout=timedelta(seconds=HANG)
    )
    dist.barrier()
    if life.disk_full:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    me.run()
    dist.destroy_process_group()  # Connections to its store last as long as it does.
    del store
    for _ in range(3):  # Tasks left on a closed loop refer to the group, and outlast one pass.
        gc.collect()
    if complaints and not me.cleanup_cut:
        me.say("fault", f"asyncio complains: {complaints}")
    if extra := left_over(before, True):
        me.say(
            "fault",
            f"Left over: {extra}. The store is at {life.port}. {psutil.Process().net_connections('all')}",
        )
