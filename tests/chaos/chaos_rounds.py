"""A job's life story with real ranks, workers and signals, on an S3 server that keeps failing."""

import json
import multiprocessing
import os
import random
import re
import signal
import socket
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import servers
import torch
import torch.distributed as dist
from chaos_corpus import FAULTS
from chaos_datasets import fill
from chaos_model import NOTHING, Place, Shape
from chaos_rank import Life, live
from chaos_steps import StepJob, draw_any_job

import asyncdata as ad

EVENTS = ["kill worker", "kill rank", "kill job", "Ctrl-C"]
_CACHE = 2 << 20

# Ranks are forked from a process that has imported torch, which saves seconds for each.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["chaos_rank"])


@contextmanager
def setting(folder):
    with servers.serve("s3") as server, servers.serve("proxy", server) as proxy:
        fill(bucket := servers.FaultyS3(server, proxy))
        bucket.put("ballast", bytes(_CACHE - 8192))

        def run(seed):
            with tempfile.TemporaryDirectory(dir=folder) as name:
                return check(seed, bucket, Path(name))

        yield run


def check(seed, bucket, folder):
    rng, counts, cache = random.Random(seed), Counter(), folder / "cache"
    cached = {"cache_dir": cache, "cache_size": _CACHE} if rng.random() < 0.5 else {}
    options = bucket.using(rng.choice(["auto"] * 6 + ["obstore", "fsspec"]), stall_timeout=1, **cached)
    job, place, state = draw_any_job(seed, bucket.url(), options), Place(), None
    payload = rng.random() < 0.2
    for number, event in enumerate([*rng.choices(EVENTS, k=rng.randint(1, 2)), None]):
        shape = _draw_shape(rng, job, place, event)
        sought = None
        if not (state or number or isinstance(job, StepJob)) and rng.random() < 0.25:
            places = [each for epoch in job.course(place, shape) for each in epoch.places[:-2]]
            place = rng.choice(places or [place])
            sought = place.step if places else None
        if not (course := job.course(place, shape)):
            break
        trouble = rng.choice([None, "full cache", "corrupt cache", "full disk"]) if cached else None
        if trouble == "full disk" and re.search("journal=|/delta|manifest", repr(job.case.pipeline)):
            trouble = None  # These must write, and rightly raise.
        trouble = _trouble(trouble, shape, cache, bucket, options, rng)
        bucket.heal(), bucket.requests(), bucket.spoil(FAULTS, seed)
        (home := folder / str(number) / "tmp").mkdir(parents=True)
        steps, size = sum(len(epoch.steps) for epoch in course), shape.world_size
        life = Life(
            *(seed, bucket.url(), options, shape, state, rng.random() < 0.4, payload, trouble == "full disk"),
            *(
                event,
                rng.randrange(size),
                rng.randint(1, max(1, steps * 2 // 3)),
                rng.randrange(size),
                0,
                home.parent,
            ),
            *(rng.random() < 0.6, sought, rng.random() < 0.2),
        )
        try:
            reports = _run(life)
            struck = (life.folder / "struck").exists()
            counts["batches"] += _compare(reports, course, struck)
            looks = _looks(reports[life.saver], place)
            assert not list(home.iterdir()), "Temporary files are left."
        except AssertionError as error:
            error.add_note(f"{job}\n{life}\nFrom {place}")
            raise
        counts.update(filter(None, [struck and event, trouble, state and "resumes"]))
        counts["lives with global_batch"] += isinstance(job, StepJob)
        counts["store faults"] += sum(bool(request["fault"]) for request in bucket.requests())
        counts.update({"states from a thread": len(looks), "seeks": sought is not None})
        own = [line[1:] for line in reports[life.saver] if line[0] == "state"]
        counts["resumes from a thread's state"] += bool(looks and event)
        for epoch, step, saved in [random.Random(seed).choice(looks)] if looks else own[-1:]:
            places = {each[:2]: each for epoch in course[::-1] for each in epoch.places}
            places.update({epoch.places[-1][:2]: epoch.places[-1] for epoch in course})
            # A state that is saved before the first batch has this life's lanes, unless it brought its own.
            unmoved = place._replace(lanes=place.lanes or shape.own_lanes)
            place, state = (unmoved if (epoch, step) == place[:2] else places[epoch, step]), saved
        if not state:
            place = Place()
    return counts


def _looks(lines, start):
    """The epoch, step and state of each call in another thread, which must fit the batches around it."""
    found = []
    for before, after, state in [line[1:] for line in lines if line[0] == "look"]:
        saved = json.loads(state["asyncdata"])
        # The loader hands a batch over a moment before the loop counts it.
        assert before <= saved["step"] - start.step <= after + 1, (
            f"After {before} to {after} batches: {state}"
        )
        found.append((saved["epoch"], saved["step"], state))
    return found


def _draw_shape(rng, job, place, event):
    """`uneven="stop"` refuses an epoch in which some rank would get nothing."""
    workers = rng.choice([1, 1, 2] if event == "kill worker" else [0, 0, 0, 0, 1, 2])
    size = rng.choice([1, 2, 2, 3] if workers else [1, 2, 2, 3, 4, 5])
    shape = Shape(size, workers, rng.choice([None, None, 2, 3, 6]), rng.randint(0, 3), "stop")
    if isinstance(job, StepJob):
        return job.fitted(place, shape)
    can_stop = all(epoch.steps or epoch.places[0].given for epoch in job.course(place, shape))
    return shape if rng.random() < 0.3 and can_stop else shape._replace(uneven="repeat")


def _trouble(kind, shape, cache, bucket, options, rng):
    """Spoil the cache, and say what was done."""
    if kind == "full cache":
        bucket.heal()
        list(ad.files(bucket.url("ballast"), **options) | ad.fetch())
    elif kind == "corrupt cache":
        entries = sorted(path for path in cache.rglob("*") if path.is_file() and path.stat().st_size)
        for path in entries:
            data = bytearray(path.read_bytes())
            data[(at := rng.randrange(len(data)))] ^= 0x10
            path.write_bytes(data if rng.random() < 0.7 else data[:at])
        return entries and kind
    elif kind == "full disk" and shape.workers:  # The limit that stands for it would hit shared memory too.
        return None
    return kind


def _run(life):
    """Each rank's reports. The store lives here, as it does in torchrun's agent."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        life = life._replace(port=listener.getsockname()[1])
        store = dist.TCPStore(
            "127.0.0.1",
            life.port,
            is_master=True,
            master_listen_fd=listener.detach(),
            use_libuv=not torch.__version__.startswith("2.6."),  # There, that server takes no socket.
        )
    ranks, pipes = [], []
    try:
        for rank in range(life.shape.world_size):
            ours, theirs = _PROCESSES.Pipe()
            ranks.append(_PROCESSES.Process(target=live, args=(life, rank, theirs)))
            ranks[-1].start()
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            pipe.send([rank.pid for rank in ranks])
        with ThreadPoolExecutor(len(pipes)) as pool:
            reports = list(pool.map(_listen, pipes))
        for rank in ranks:
            rank.join()
        allowed = {0, -signal.SIGKILL} if life.event in ("kill rank", "kill job") else {0}
        assert {rank.exitcode for rank in ranks} <= allowed, "A rank failed or hung. See its output."
        deadline = time.monotonic() + 20
        while orphans := _members({rank.pid for rank in ranks}):
            assert time.monotonic() < deadline, f"Workers outlive their rank: {orphans}"
            time.sleep(0.01)
        return reports
    except BaseException:
        for pid in _members({rank.pid for rank in ranks}):
            os.kill(pid, signal.SIGKILL)
        raise
    finally:
        del store


def _listen(pipe):
    text = b""
    with pipe, suppress(ConnectionError):
        while data := os.read(pipe.fileno(), 1 << 16):
            text += data
    return [json.loads(line) for line in text.split(b"\n")[:-1]]


def _members(groups):
    found = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(pid) in groups and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def _compare(reports, course, struck):
    """Each rank has the model's batches on the model's steps: all of them, unless an event cut it short."""
    total = 0
    for rank, lines in enumerate(reports):
        assert not (faults := [line[1] for line in lines if line[0] == "fault"]), faults
        wanted = [
            [place.epoch, place.step, None if step[rank] is NOTHING else repr(step[rank])]
            for epoch in course
            for step, place in zip(epoch.steps, epoch.places[1:], strict=False)
        ]
        found = [line[1:] for line in lines if line[0] == "batch"]
        whole = ["finished"] in lines or not struck
        assert found == (wanted if whole else wanted[: len(found)]), f"Rank {rank}:\n{found}\n{wanted}"
        # Ctrl-C may land after the loader has handed a batch over, and before the loop has reported it.
        most = course[0].places[0].step + len(found) + (["interrupted"] in lines)
        assert all(line[2] <= most for line in lines if line[0] == "state"), (
            "A state is ahead of its batches."
        )
        total += len(found)
    return total
