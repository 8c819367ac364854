"""Train on two ranks under torchrun, kill one mid-epoch, and compare with an unbroken run.

torchrun restarts both ranks, and they resume from the checkpoint that rank 0 wrote alone. ddp_job.py is
what each rank runs. This exits with an error unless the weights are the same, bit for bit.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from demo import compare, digits_bucket, heading, say

RANKS = 2  # With more, the order in which gradients are summed can change at a restart.
KILL_AT = 60
# Keeps torch's traffic on this machine. Its store still listens on every interface.
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "RES_OPTIONS": "attempts:0",  # torch would ask a name server what 127.0.0.1 is called,
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # and warns when it gets no answer.
}


def torchrun(url: str, checkpoint: Path, kill_at: int | None = None) -> None:
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),  # This is `torchrun`.
        f"--nproc-per-node={RANKS}",
        f"--max-restarts={1 if kill_at else 0}",
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        f"--log-dir={checkpoint.parent}",
        *(Path(__file__).with_name("ddp_job.py"), url, f"--checkpoint={checkpoint}"),
        *([f"--kill-at={kill_at}"] if kill_at else []),
    ]
    settings = LOOPBACK | {
        "OMP_NUM_THREADS": "1",
        # A new store for each attempt. In the old one, gloo can find the addresses of the dead ranks.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            say(line.rstrip())
    if job.returncode:
        sys.exit(f"torchrun failed, with exit status {job.returncode}.")


def main() -> None:
    with digits_bucket() as url, tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = Path(folder, "unbroken.pt"), Path(folder, "resumed.pt")
        heading(f"Training on {RANKS} ranks without a break")
        torchrun(url, unbroken)
        heading(f"Training again. A rank is killed at step {KILL_AT}, so expect errors and a restart")
        torchrun(url, resumed, KILL_AT)
        compare(unbroken, resumed)


if __name__ == "__main__":
    main()
