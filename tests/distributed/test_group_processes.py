"""Real processes over gloo. Starting torch is slow, so one test is one launch with many checks."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from group_checks import write_files

HERE = Path(__file__).parent
PROGRAM = str(HERE / "group_program.py")

pytestmark = pytest.mark.timeout(300)


def start(stack, *arguments, **variables):
    path = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    process = subprocess.Popen(
        [sys.executable, *arguments],
        env=env | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def check_quiet(process, ranks):
    out, err = process.communicate()
    noise = [line for line in err.splitlines() if "hostname of the client socket" not in line]
    assert (process.returncode, noise, out.count("finished")) == (0, [], ranks), err


@pytest.mark.slow
def test_eight_ranks_under_torchrun(tmp_path):
    write_files(tmp_path)
    options = "--nproc-per-node=8 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    with ExitStack() as stack:
        check_quiet(
            start(stack, "-m", "torch.distributed.run", *options.split(), PROGRAM, "checks", tmp_path), 8
        )


@pytest.mark.slow
def test_exit_is_quiet_when_rank_0_holds_the_store():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    with ExitStack() as stack:
        for process in [start(stack, PROGRAM, "exit", RANK=str(rank), **job) for rank in range(2)]:
            check_quiet(process, 1)
