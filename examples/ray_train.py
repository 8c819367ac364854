"""The job of ddp_job.py on Ray Train: once unbroken, and once with a rank killed mid-epoch.

Ray restarts the ranks from the last checkpoint reported to it. This needs `pip install -e ".[dev-ray]"`, and
exits with an error unless the weights are the same, bit for bit.
"""

import tempfile
from pathlib import Path

import torch

import local_ray
from ddp import KILL_AT, RANKS
from ddp_job import fit
from demo import compare, digits_bucket, heading, say

FILE = "states.pt"


def run_rank(config: dict) -> None:
    """Ray has made the process group by now, and the loader finds its rank there."""
    import ray.train

    saved = None
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, FILE), weights_only=True)

    def keep(states: dict | None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            if states:
                torch.save(states, Path(folder, FILE))
            checkpoint = ray.train.Checkpoint.from_directory(folder) if states else None
            ray.train.report({"resumed": saved is not None}, checkpoint)  # Every rank must report.

    fit(config["url"], saved, keep, kill_at=config["kill_at"])


def train(url: str, folder: str, name: str, kill_at: int | None = None) -> Path:
    """Run the job, and return its last checkpoint."""
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    result = TorchTrainer(
        run_rank,
        train_loop_config={"url": url, "kill_at": kill_at},
        scaling_config=ScalingConfig(num_workers=RANKS),
        run_config=RunConfig(
            name=name, storage_path=folder, failure_config=FailureConfig(max_failures=1 if kill_at else 0)
        ),
    ).fit()
    say("It resumed from a checkpoint." if result.metrics["resumed"] else "It ran in one go.")
    return Path(result.checkpoint.path, FILE)


def main() -> None:
    # The bucket comes first, so that Ray's processes inherit its address.
    with digits_bucket() as url, tempfile.TemporaryDirectory() as folder, local_ray.cluster(cpus=RANKS):
        heading(f"Training on {RANKS} ranks without a break")
        unbroken = train(url, folder, "unbroken")
        heading(f"Training again. A rank is killed at step {KILL_AT}, so expect errors and a restart")
        resumed = train(url, folder, "resumed", KILL_AT)
        compare(unbroken, resumed)


if __name__ == "__main__":
    main()
