"""How many cores one rank may use."""

import os
import re
from contextlib import suppress
from pathlib import Path

from asyncdata.runtime.torch_hooks import imported

_RANKS_ON_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def rank_cores() -> int:
    """The host's or container's cores over its ranks, within those that this process is bound to."""
    host = os.cpu_count() or 1
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host
    with suppress(OSError, ValueError):  # There is no such file, or it says "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        host = min(host, -(-quota // period))
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _RANKS_ON_HOST)
    ranks = next((int(count[0]) for count in counts if count), 1)
    data = imported("torch.utils.data")
    worker = data and data.get_worker_info()  # A DataLoader's workers divide their rank's share.
    return max(1, min(bound, host // ranks) // (worker.num_workers if worker else 1))
